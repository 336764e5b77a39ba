"""The engine, for Python programs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .comparison.reference_side import ReferenceOptions
from .comparison.report import Comparison
from .comparison.run import compare_engine
from .core import Core
from .errors import RequestError
from .media.sources import Access
from .options import Options
from .replies import Reply, Stream

Messages = str | Sequence[Mapping[str, Any]]


class Engine:
    """A loaded model. It is safe from several threads, whose requests it batches.

    `model` is a hub id or a folder. The keywords are the command line's engine flags, such as `tp=2`,
    `dtype="float32"` or `max_pixels=1_000_000`. Raises `SetupError` if it cannot start.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._core = Core(Options.parse(model=model, **options))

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
        core = self._core
        sampling = core.sampling(settings)
        if not isinstance(speak, bool):
            raise RequestError(f"speak must be True or False, not {speak!r:.60}.", "speak")
        if speak:
            core.check_speaks()
        core.loop.check_room()
        return core.submit(core.prompter.chat(messages, Access(), min_pixels, max_pixels), sampling, speak=speak)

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
        return compare_engine(self._core, messages, options, max_tokens, (min_pixels, max_pixels))

    def close(self) -> None:
        """Ends open requests, stops the ranks and frees the device."""
        self._core.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
