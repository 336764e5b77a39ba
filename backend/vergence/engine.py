"""The engine: the one door for Python programs, the command line, the API and the page."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from .comparison.reference_side import ReferenceOptions, Watch
from .comparison.report import Comparison
from .comparison.run import compare_engine
from .drafts.drafter import Drafter
from .errors import RequestError, VergenceError
from .estimates import Estimator
from .executor.cluster import Cluster
from .info import EngineInfo, Health, ModelInfo, Stats
from .inputs.host_memory import HostMemory, Lease
from .inputs.media.sources import Access
from .inputs.prompt import Prompt
from .inputs.text.tokenizer import Tokenizer
from .launch import Launch
from .loaded import engine_info, model_info
from .options import Options
from .preparation import PREPARE_KEYWORDS, Preparation
from .replies import Reply, Stream
from .results import ResultReader
from .runtime.protocol import Progress
from .runtime.request import Probe, Request
from .sampling import Sampling
from .speech.service import Speech
from .speech.speaker import SpokenReply
from .startup import open_model, select_device
from .structured.compiler import ConstrainedPrompt

log = logging.getLogger("vergence")

Messages = str | Sequence[Mapping[str, Any]]


class Engine:
    """A loaded model. It is safe from several threads, whose requests it batches.

    `model` is a hub id or a folder. The keywords are the command line's engine flags, such as `tp=2`,
    `dtype="float32"` or `max_pixels=1_000_000`. Raises `SetupError` if it cannot start.
    """

    info: EngineInfo
    host_memory: HostMemory
    estimate: Estimator

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._start(Options.parse(model=model, **options))

    @classmethod
    def from_options(
        cls, options: Options, cluster: Cluster | None = None, progress: Progress | None = None
    ) -> "Engine":
        """`progress(activity, share)` hears how loading goes, and may end it by raising."""
        engine = cls.__new__(cls)
        engine._start(options, cluster, progress)
        return engine

    @staticmethod
    def inspect(options: Options) -> ModelInfo:
        """Reads a checkpoint without loading it. Raises `SetupError` for the faults that show so early."""
        checkpoint, family = open_model(options, select_device(options).type)
        tokenizer = Tokenizer(checkpoint, family.chat_format)
        return model_info(checkpoint, family, tokenizer, Speech(options, checkpoint, family).why_mute)

    def chat(self, messages: Messages, **settings: Any) -> Reply:
        """The whole reply. It takes what `stream` takes."""
        with self.stream(messages, streamed=False, **settings) as pieces:
            return next(piece.reply for piece in pieces if piece.reply)

    def stream(self, messages: Messages, *, speak: bool = False, streamed: bool = True, **settings: Any) -> Stream:
        """Starts a reply, and returns its pieces as they come. A request at fault raises `RequestError` at once.

        `messages` are OpenAI's, or a string for one user message. An image is a data URL, a web address, a path,
        bytes or a PIL image; `{"type": "video", "video": ...}` and `{"type": "audio", "audio": ...}` take all but the
        last. With `speak`, pieces of speech come between those of text, and the reply holds all of it as `audio`.

        The settings are the keywords of `prepare`, such as `schema` and `tools`, and the fields of `Sampling`, such as
        `max_tokens` and `temperature`. Unless it is `streamed`, only the last piece comes.
        """
        asked = {name: settings.pop(name) for name in PREPARE_KEYWORDS if name in settings}
        sampling = self.sampling(settings)
        if not isinstance(speak, bool):
            raise RequestError(f"speak must be True or False, not {speak!r:.60}.", "speak")
        if speak:
            self.info.model.check_speaks()
        self._loop.check_room()
        lease = self.host_memory.lease()
        try:
            prompt = self.prepare(messages, lease=lease, **asked)
            return self._submit(prompt, sampling, None, speak, streamed, on_end=lease.close)
        except BaseException:
            lease.close()
            raise

    def sampling(self, settings: Mapping[str, Any] | None = None) -> Sampling:
        """Checks the settings for drawing tokens, and fills in the checkpoint's defaults."""
        return Sampling.parse(settings or {}, self._sampling_defaults, self.info.model.vocabulary)

    def prepare(
        self, messages: Messages, *, access: Access | None = None, lease: Lease | None = None, **asked: Any
    ) -> Prompt:
        """Decodes the media, tokenises the text and compiles the grammar, all on the caller's thread.

        What may be `asked`: min_pixels, max_pixels and mm_processor_kwargs; one of schema, response_format and
        structured_outputs; tools, tool_choice and parallel_tool_calls; reasoning_effort, chat_template_kwargs,
        continue_final_message and add_generation_prompt; prediction, a text that the reply is expected to follow.

        `access` limits the addresses and paths that may be named. The call waits its turn for `host_memory`. The
        prompt's bytes stay on `lease`, if one is given, and cancelling that ends the work with `Cancelled`.
        """
        return self._preparation.chat(messages, access or Access(), lease, asked)

    def prepare_completion(self, text_or_ids: str | Sequence[int], lease: Lease | None = None, **asked: Any) -> Prompt:
        """A prompt to be continued with no chat template. It takes a prediction, and a schema in any form."""
        return self._preparation.completion(text_or_ids, lease, asked)

    def tokenize(self, text: str, add_special_tokens: bool = True, lease: Lease | None = None) -> list[int]:
        """A typed control token stays text, as in a prompt."""
        return self._preparation.tokenize(text, add_special_tokens, lease)

    def detokenize(self, ids: Sequence[int]) -> str:
        """Special tokens are spelled out."""
        return self._preparation.detokenize(ids)

    def warm_up(self) -> None:
        """Indexes the vocabulary for grammars now. Otherwise the first constrained request does, while all wait."""
        with suppress(RequestError):  # such a request will be told
            self._preparation.compiler.vocabulary()

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        probe: Probe | None = None,
        speak: bool = False,
        streamed: bool = True,
    ) -> Stream:
        """Queues a prepared prompt, which may be submitted any number of times. It does not block.

        Unless it is `streamed`, only the last piece comes, with the whole reply, which costs the engine less.
        """
        return self._submit(prompt, sampling or self.sampling(), probe, speak, streamed)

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
        watch: Watch = lambda what, tokens: None,
    ) -> Comparison:
        """Answers greedily here and in transformers, and finds the stage where the two part, if they do.

        Raises `ComparisonError` if transformers cannot run the model. Other requests are served meanwhile.
        `watch` hears a side's name and its token ids so far, or a status and no ids. It may end the run by raising.
        """
        model, python = (None if path is None else os.fspath(path) for path in (reference, reference_python))
        options = ReferenceOptions(model, reference_dtype, reference_attention, python)
        return compare_engine(
            self,
            messages,
            options,
            max_tokens,
            (min_pixels, max_pixels),
            watch,
            model=self._model,
            lend_memory=self.lending_memory,
        )

    def stats(self) -> Stats:
        scheduler, totals, memory = self._loop.scheduler, self._loop.totals, self._model.decisions.memory
        running, cache = len(scheduler.running), scheduler.cache
        pools = (one.pool.size if one else 0 for one in (cache, cache.states, cache.windows))
        return Stats(
            preparing=self._preparation.under_way,
            waiting=max(0, self._loop.open_requests - running),
            running=running,
            kv_blocks=scheduler.cache.pool.counts(),
            encoder_cache_tokens=scheduler.encoder_cache.rows,
            memory_held=memory.weights + memory.cache_bytes(*pools),
            preemptions=scheduler.totals["preemptions"],
            encoded_views=scheduler.totals["encoded_views"],
            failed_requests=totals["failed"],
            restarts=totals["restarts"],
        )

    def health(self) -> Health:
        return Health(self._loop.trouble)

    def observe(self, on_reply: Callable[[Reply], None]) -> None:
        """`on_reply` gets every later reply as it ends. It runs on the engine's thread, so it must be quick."""
        self._loop.observers.append(on_reply)

    def close(self, wait: bool = True) -> None:
        """Ends open requests, stops the ranks and frees the device. Without `wait` it is safe in a signal handler."""
        if wait:
            self._stop()
        else:
            self._loop.stop()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, options: Options, cluster: Cluster | None = None, progress: Progress | None = None) -> None:
        launch = Launch(options, cluster, progress)
        self._stop = weakref.finalize(self, launch.stop)  # at exit, too
        self._model, self._loop, self._speech = launch.model, launch.loop, launch.speech
        self.host_memory = launch.host_memory
        self._preparation = Preparation(self._model, self.host_memory, launch.compiler)
        self._sampling_defaults, self._lending = launch.sampling_defaults, threading.Lock()
        self.info = engine_info(self._model, self._speech.why_mute)
        self.tokenizer, self.estimate = self._model.tokenizer, Estimator(self._model)
        for line in self.info.summary:
            log.info("%s", line)

    def _submit(
        self,
        prompt: Prompt,
        sampling: Sampling,
        probe: Probe | None,
        speak: bool,
        streamed: bool,
        on_end: Callable[[], None] | None = None,
    ) -> Stream:
        results = ResultReader(prompt, sampling, self._model.tokenizer.token_bytes)
        if results.gives_confidence:
            sampling = replace(sampling, confidence=True)
        request = self._request(prompt, sampling, probe, streamed or speak)
        reader = request.mailbox
        spoken = self._speech.attach(request, functools.partial(self._loop.cancel, request)) if speak else None
        request.on_end = on_end
        try:
            self._loop.submit(request)
        except VergenceError as error:
            if spoken:
                spoken.fail(error)
            raise
        cancel = functools.partial(self._cancel, request, spoken)  # which keeps this engine alive
        return Stream(reader, cancel, functools.partial(results.complete, request.allowed_logprobs))

    def _request(self, prompt: Prompt, sampling: Sampling, probe: Probe | None, streamed: bool) -> Request:
        tokenizer, room = self._model.tokenizer, self.info.max_length - prompt.length
        most, notices = min(room, self.info.options.max_new_tokens or room), list(prompt.notices)
        if max(sampling.max_tokens or 0, sampling.min_tokens) > most:
            cause = "all that the context has left" if most == room else "the server's limit"
            notices.append(f"The reply was held to {most} tokens, {cause}.")
        stop_ids = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else tokenizer.stop_ids)
        # A grammar takes a special token for the text that it spells, so that text has to stay.
        skip = None if isinstance(prompt, ConstrainedPrompt) and prompt.answer else sampling.skip_special_tokens
        text = tokenizer.text_stream(
            sampling.stop_strings,
            skip,
            include_stop=sampling.include_stop_str_in_output,
            min_tokens=sampling.min_tokens,
        )
        length = min(most, sampling.max_tokens or most)
        request = Request(prompt, sampling, length, stop_ids, text, notices, probe, tokenizer.notices, streamed)
        # Drafts change a step's rounding as a batch does, and a seed is given so that a reply repeats.
        may_draft = not sampling.is_seeded or self.info.options.deterministic or prompt.prediction is not None
        if may_draft and "off" not in (sampling.draft, self.info.options.draft):
            request.drafter = Drafter(prompt, only_prediction=sampling.draft == "prediction")
        return request

    def _cancel(self, request: Request, spoken: SpokenReply | None) -> None:
        if spoken:
            spoken.cancel()
        self._loop.cancel(request)

    @contextmanager
    def lending_memory(self, size: int) -> Iterator[int]:
        """Shrinks the KV pool by up to `size` bytes on each rank, while serving goes on. Yields the bytes freed.

        Room for one full context always stays.
        """
        memory = self._model.decisions.memory
        all_blocks, least = memory.capacity.most_blocks, memory.context_blocks
        kept = max(least, all_blocks + (-size // memory.block_bytes))
        if kept >= all_blocks:
            yield 0
            return
        with self._lending:
            self._loop.resize(kept)
            try:
                yield (all_blocks - kept) * memory.block_bytes
            finally:
                self._loop.resize(all_blocks)
