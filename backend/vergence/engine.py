"""The engine: the one door for Python programs, the command line, the API and the page."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress as Bars
from rich.progress import TaskID

from .comparison.reference_side import ReferenceOptions
from .comparison.report import Comparison
from .comparison.run import compare_engine
from .errors import RequestError, SetupError, VergenceError, is_out_of_memory, one_line
from .executor.cluster import Cluster
from .executor.distributed import DistributedExecutor
from .executor.local import LocalExecutor
from .inputs.media.sources import Access
from .inputs.processor import InputProcessor
from .inputs.prompt import Prompt
from .inputs.text.streaming import TextStream
from .inputs.text.tokenizer import Tokenizer
from .options import Options
from .replies import Reply, Stream
from .runtime.loop import Loop
from .runtime.protocol import Executor, Loaded, Progress
from .runtime.request import Probe, Request
from .sampling import Sampling, checkpoint_defaults
from .speech.service import Speech
from .speech.speaker import SpokenReply
from .startup import Decisions, choose_device, decide, open_model

log = logging.getLogger("vergence")

Messages = str | Sequence[Mapping[str, Any]]


class Engine:
    """A loaded model. It is safe from several threads, whose requests it batches.

    `model` is a hub id or a folder. The keywords are the command line's engine flags, such as `tp=2`,
    `dtype="float32"` or `max_pixels=1_000_000`. Raises `SetupError` if it cannot start.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._load(Options.parse(model=model, **options), None, None)

    @classmethod
    def from_options(
        cls, options: Options, cluster: Cluster | None = None, onlooker: Progress | None = None
    ) -> "Engine":
        """`onlooker` hears how loading goes, and may end it by raising."""
        engine = cls.__new__(cls)
        engine._load(options, cluster, onlooker)
        return engine

    def _load(self, options: Options, cluster: Cluster | None, onlooker: Progress | None) -> None:
        self._onlooker = onlooker
        self.options, self.device_type = options, choose_device(options)
        self.checkpoint, self.family = open_model(options, self.device_type)
        self.sampling_defaults = checkpoint_defaults(self.checkpoint.fields("generation_config.json", optional=True))
        self.sampling_defaults["penalises_prompt"] = self.family.chat_format.penalises_prompt
        self.tokenizer = Tokenizer(self.checkpoint, self.family.chat_format)
        self._speech = Speech(options, self.checkpoint, self.family)

        alone = options.tp == 1 and cluster is None
        executor: Executor = (
            LocalExecutor(self.device_type) if alone else DistributedExecutor(options, self.device_type, cluster)
        )
        started: Future[Loop] = Future()
        self._abandoned = False
        thread = threading.Thread(target=_serve, args=(executor, [self._start], started), name="vergence", daemon=True)
        thread.start()
        try:
            self.loop = started.result()
        except BaseException:
            self._abandoned = True  # an interrupt: the thread notices at its next report of progress
            executor.interrupt()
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
        self.input_processor = InputProcessor(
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

    def chat(self, messages: Messages, **settings: Any) -> Reply:
        """The whole reply. It takes what `stream` takes."""
        with self.stream(messages, **settings) as pieces:
            return next(piece.reply for piece in pieces if piece.reply)

    def stream(
        self,
        messages: Messages,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        speak: bool = False,
        **settings: Any,
    ) -> Stream:
        """Starts a reply, and returns its pieces as they come. A request at fault raises `RequestError` at once.

        `messages` are OpenAI's, or a string for one user message. An image is a data URL, a web address, a path,
        bytes or a PIL image; `{"type": "video", "video": ...}` and `{"type": "audio", "audio": ...}` take all but the
        last. With `speak`, pieces of speech come between those of text, and the reply holds all of it as `audio`.

        The settings are max_tokens, temperature, top_k, top_p, repetition_penalty, presence_penalty,
        frequency_penalty, seed, stop, stop_token_ids, ignore_eos, logprobs and top_logprobs.
        """
        sampling = self.sampling(settings)
        if not isinstance(speak, bool):
            raise RequestError(f"speak must be True or False, not {speak!r:.60}.", "speak")
        if speak:
            self.check_speaks()
        self.loop.check_room()
        return self.submit(self.input_processor.chat(messages, Access(), min_pixels, max_pixels), sampling, speak=speak)

    def compare(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        reference: str | os.PathLike[str] | None = None,
        reference_dtype: str = "auto",
        reference_attention: str = "auto",
        reference_python: str | os.PathLike[str] | None = None,
    ) -> Comparison:
        """Answers greedily here and in transformers, and finds the stage where the two part, if they do.

        Raises `ComparisonError` if transformers cannot run the model. Other requests are served meanwhile.
        """
        model, python = (None if path is None else os.fspath(path) for path in (reference, reference_python))
        options = ReferenceOptions(model, reference_dtype, reference_attention, python)
        return compare_engine(self, messages, options, max_tokens, (min_pixels, max_pixels))

    def close(self) -> None:
        """Ends open requests, stops the ranks and frees the device."""
        self._stop()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def _start(self, executor: Executor) -> Loop:
        self.hardware = executor.gather()
        self.decisions: Decisions = decide(
            self.options, self.checkpoint, self.family, self.device_type, self.hardware, self._speech.bytes
        )
        for note in self.decisions.notes:
            log.warning("%s", note)
        setup = self.decisions.setup
        with self._progress_bars() as progress:
            self.loaded: list[Loaded] = executor.load(setup, progress)
        advice = _not_finite_advice(setup.dtype, setup.vision_dtype)
        return Loop(executor, self.decisions.memory.capacity, self.options.max_queue, advice)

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


def _serve(executor: Executor, start: list[Any], started: "Future[Loop]") -> None:
    """The engine's thread. It pops `start`, so that it holds nothing that would keep a dropped engine alive."""
    try:
        try:
            loop = start.pop()(executor)
        except BaseException as error:
            started.set_exception(_as_setup_error(error))
            return
        started.set_result(loop)
        loop.run()
    finally:
        executor.close()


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
