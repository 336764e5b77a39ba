"""Shows on standard error how a long job goes."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from vergence import BatchProgress

log = logging.getLogger("vergence")

_LINE_SECONDS = 10


@contextmanager
def progress_bar(shown: bool = True, lines: int = 10) -> Iterator[Callable[[str, float], None]]:
    """Where standard error is no terminal: a line for each of `lines` parts of the work, or if 0 for each activity."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console, logged = Console(stderr=True), set[int | str]()
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=1)

    def report(activity: str, share: float) -> None:
        if shown and console.is_terminal:
            bar.update(task, description=activity, completed=share)
            bar.start()  # only now, since a download before this draws its own
        elif shown and (part := int(lines * share) if lines else activity) not in logged:
            logged.add(part)
            log.info("%s", f"{int(100 * share):3d}% {activity}" if lines else f"{activity}...")

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def batch_progress() -> Iterator[Callable[[BatchProgress], None]]:
    """Where standard error is no terminal: a line every ten seconds at most."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, due = Console(stderr=True), 0.0
    columns = (BarColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2)
    task = bar.add_task("")

    def show(progress: BatchProgress) -> None:
        nonlocal due
        if not (rate := progress.rate):  # an engine may yet start, and draw a bar of its own
            return
        pace = f"{rate:,.1f} a second" if rate >= 1 else f"{1 / rate:,.1f} s each"
        left = timedelta(seconds=round(progress.seconds_left or 0))
        failed = f", {progress.failed:,} failed" if progress.failed else ""
        line = f"{progress.finished:,} of {progress.total:,}{failed}, {pace}, {left} left"
        if console.is_terminal:
            bar.update(task, description=line, completed=progress.finished, total=progress.total)
            bar.start()
        elif time.monotonic() >= due:
            due = time.monotonic() + _LINE_SECONDS
            log.info("%s", line)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
