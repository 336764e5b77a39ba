"""Shows on standard error how a long job goes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("vergence")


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
