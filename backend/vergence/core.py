"""One loaded model and its thread. `Engine`, the command line, the API and the page all go through this."""

import functools
import logging
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress as Bars
from rich.progress import TaskID

from .errors import SetupError, VergenceError, one_line
from .options import Options
from .prompt import Prompt, Prompter
from .ranks.cluster import Cluster
from .ranks.group import RankGroup
from .replies import Stream
from .runtime.crew import Crew, LocalCrew
from .runtime.loop import Loop
from .runtime.protocol import Loaded
from .runtime.request import Probe, Request
from .sampling import Sampling, checkpoint_defaults
from .speech.service import Speech
from .speech.speaker import SpokenReply
from .startup import Decisions, choose_device, decide, open_model
from .text.streaming import TextStream
from .text.tokenizer import Tokenizer
from .worker.hardware import is_out_of_memory
from .worker.worker import Progress

log = logging.getLogger("vergence")


class Core:
    def __init__(self, options: Options, cluster: Cluster | None = None, onlooker: Progress | None = None) -> None:
        """`onlooker` hears how loading goes, and may end it by raising."""
        self._onlooker = onlooker
        self.options, self.device_type = options, choose_device(options)
        self.checkpoint, self.family = open_model(options, self.device_type)
        self.sampling_defaults = checkpoint_defaults(self.checkpoint.fields("generation_config.json", optional=True))
        self.sampling_defaults["penalises_prompt"] = self.family.dialect.penalises_prompt
        self.tokenizer = Tokenizer(self.checkpoint, self.family.dialect)
        self._speech = Speech(options, self.checkpoint, self.family)

        alone = options.tp == 1 and cluster is None
        crew: Crew = LocalCrew(self.device_type) if alone else RankGroup(options, self.device_type, cluster)
        started: Future[Loop] = Future()
        self._abandoned = False
        thread = threading.Thread(target=_serve, args=(crew, [self._start], started), name="vergence", daemon=True)
        thread.start()
        try:
            self.loop = started.result()
        except BaseException:
            self._abandoned = True  # an interrupt: the thread notices at its next report of progress
            crew.interrupt()
            if started.exception() is None:
                started.result().stop()
            thread.join()
            raise
        self._stop = weakref.finalize(self, _stop, self.loop, thread, self._speech)  # at exit, too
        try:
            self._speech.load(self.device_type, self.tokenizer.encode)
        except BaseException as error:
            self.close()
            raise _as_setup_error(error) from None
        self._lending = threading.Lock()
        self.prompter = Prompter(
            self.family, self.tokenizer, self.max_length, self.decisions.pixels, options.audio_dither
        )
        for line in self.describe():
            log.info("%s", line)

    @property
    def max_length(self) -> int:
        return self.decisions.memory.max_length

    @property
    def speaks(self) -> bool:
        return self.why_mute is None

    @property
    def why_mute(self) -> str | None:
        """A sentence for users, if replies cannot be spoken."""
        return self._speech.why_mute

    def check_speaks(self, param: str = "speak") -> None:
        self._speech.check(param)

    def close(self) -> None:
        self._stop()

    def sampling(self, settings: Mapping[str, Any]) -> Sampling:
        return Sampling.parse(settings, self.sampling_defaults, self.family.decoder.vocabulary)

    def submit(self, prompt: Prompt, sampling: Sampling, probe: Probe | None = None, speak: bool = False) -> Stream:
        room = self.max_length - prompt.length
        most, notices = min(room, self.options.max_new_tokens or room), list(prompt.notices)
        if sampling.max_tokens and sampling.max_tokens > most:
            cause = "all that the context has left" if most == room else "the server's limit"
            notices.append(f"The reply was held to {most} tokens, {cause}.")
        stop_ids = frozenset(sampling.stop_token_ids) | (
            frozenset() if sampling.ignore_eos else self.tokenizer.stop_ids
        )
        text = TextStream(self.tokenizer.decode, sampling.stop)
        length = min(most, sampling.max_tokens or most)
        request = Request(prompt, sampling, length, stop_ids, text, notices, probe, self.tokenizer.notices)
        reader = request.mailbox
        spoken = self._speech.attach(request, functools.partial(self.loop.cancel, request)) if speak else None
        try:
            self.loop.submit(request)
        except VergenceError as error:
            if spoken:
                spoken.fail(error)
            raise
        return Stream(reader, functools.partial(self._cancel, request, spoken))  # which keeps this engine alive

    @contextmanager
    def lending_memory(self, size: int) -> Iterator[int]:
        """Shrinks the KV pool by up to `size` bytes on each rank, while serving goes on. Yields the bytes freed.

        Room for one full context always stays.
        """
        memory = self.decisions.memory
        all_blocks, least = memory.capacity.most_blocks, -(-self.max_length // memory.capacity.block_size)
        kept = max(least, all_blocks + (-size // memory.block_bytes))
        if kept >= all_blocks:
            yield 0
            return
        with self._lending:
            self.loop.resize(kept)
            try:
                yield (all_blocks - kept) * memory.block_bytes
            finally:
                self.loop.resize(all_blocks)

    def describe(self) -> list[str]:
        setup, loaded, pixels = self.decisions.setup, self.loaded[0], self.decisions.pixels
        ranks = f"{self.options.tp} ranks" if self.options.tp > 1 else "1 rank"
        weights = ", random weights" if setup.random_weights else ""
        jobs = ", ".join(f"{name} for {job}" for job, name in loaded.attention.items())
        images = f"; images of {pixels.default.least:,} to {pixels.default.most:,} pixels" if pixels else ""
        kernels = "" if self.device_type != "cpu" else ", C kernels" if setup.c_kernels else ", no C kernels"
        return [
            f"Model: {self.checkpoint.name} ({self.family.title}{weights})",
            f"Device: {self.hardware[0].name}, {ranks}{kernels}{', deterministic' if setup.deterministic else ''}",
            f"Dtype: {setup.dtype}" + (f", vision {setup.vision_dtype}" if pixels else ""),
            f"Attention: {jobs}{'; decode runs in CUDA graphs' if loaded.graphs else ''}",
            f"Memory{' of each rank' if self.options.tp > 1 else ''}: {self.decisions.memory}",
            f"Limits: a context of {self.max_length:,} tokens{images}",
        ]

    def _cancel(self, request: Request, spoken: SpokenReply | None) -> None:
        if spoken:
            spoken.cancel()
        self.loop.cancel(request)

    def _start(self, crew: Crew) -> Loop:
        self.hardware = crew.gather()
        self.decisions: Decisions = decide(
            self.options, self.checkpoint, self.family, self.device_type, self.hardware, self._speech.bytes
        )
        for note in self.decisions.notes:
            log.warning("%s", note)
        setup = self.decisions.setup
        with self._progress_bars() as progress:
            self.loaded: list[Loaded] = crew.load(setup, progress)
        advice = _not_finite_advice(setup.dtype, setup.vision_dtype)
        return Loop(crew, self.decisions.memory.capacity, self.options.max_queue, advice)

    @contextmanager
    def _progress_bars(self) -> Iterator[Progress]:
        console = Console(stderr=True)
        hidden = not (console.is_terminal or console.is_jupyter)
        tasks: dict[str, TaskID] = {}
        with Bars(console=console, transient=True, redirect_stdout=False, disable=hidden) as bars:

            def report(activity: str, share: float) -> None:
                if self._abandoned:
                    raise SetupError("Loading was interrupted.")
                if self._onlooker:
                    self._onlooker(activity, share)
                if activity not in tasks:
                    tasks[activity] = bars.add_task(activity, total=1)
                    if hidden:
                        log.info("%s...", activity)
                bars.update(tasks[activity], completed=share)

            yield report


def _serve(crew: Crew, start: list[Any], started: "Future[Loop]") -> None:
    """The engine's thread. It pops `start`, so that it holds nothing that would keep a dropped engine alive."""
    try:
        try:
            loop = start.pop()(crew)
        except BaseException as error:
            started.set_exception(_as_setup_error(error))
            return
        started.set_result(loop)
        loop.run()
    finally:
        crew.close()


def _as_setup_error(error: BaseException) -> BaseException:
    if is_out_of_memory(error):
        return SetupError(f"Memory ran out while loading ({one_line(error)[:120]}). Lower --gpu-memory, or free some.")
    if isinstance(error, VergenceError):
        return SetupError(str(error))
    return error


def _stop(loop: Loop, thread: threading.Thread, speech: Speech) -> None:
    loop.stop()
    if thread is not threading.current_thread():
        thread.join()
    speech.close()


def _not_finite_advice(dtype: str, vision_dtype: str) -> str:
    if "float16" in (dtype, vision_dtype):
        flag = "--dtype" if dtype == "float16" else "--vision-dtype"
        return f"float16 overflows at 65,504: try {flag} bfloat16, or float32."
    if "bfloat16" in (dtype, vision_dtype):
        return "Try --dtype float32; if it happens there too, the weights are damaged."
    return "No dtype is wider than this float32, so the weights are probably damaged."
