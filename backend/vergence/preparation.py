"""All that a request needs done on its caller's thread: its prompt, and the grammar that its reply must follow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from . import limits
from .errors import RequestError, TooLarge
from .inputs.host_memory import HostMemory, Lease
from .inputs.media.sources import Access
from .inputs.prompt import TOKEN_BYTES, Prompt
from .inputs.text.chat_options import CHAT_KEYWORDS
from .inputs.text.tokenizer import TOKENISING_BYTES
from .loaded import LoadedModel
from .structured.compiler import GrammarCompiler
from .structured.constraint import CONSTRAINT_KEYWORDS, parse_constraint

PREPARE_KEYWORDS = ("min_pixels", "max_pixels", "prediction", *CONSTRAINT_KEYWORDS, *CHAT_KEYWORDS)


class Preparation:
    """Safe from several threads. A call leaves `Prompt.nbytes` on its lease, or nothing if it fails."""

    def __init__(self, model: LoadedModel, memory: HostMemory, compiler: GrammarCompiler) -> None:
        self._inputs, self._tokenizer, self._memory = model.input_processor, model.tokenizer, memory
        self._vocabulary = model.family.decoder.vocabulary
        self._most_characters = model.decisions.memory.max_length * limits.CHARACTERS_PER_TOKEN
        self.compiler = compiler

    @property
    def under_way(self) -> int:
        return self._inputs.preparing + self.compiler.compiling

    def chat(self, messages: Any, access: Access, lease: Lease | None, asked: Mapping[str, Any]) -> Prompt:
        _refuse_unknown(asked, PREPARE_KEYWORDS)
        pixels = asked.get("min_pixels"), asked.get("max_pixels")
        options = {name: asked[name] for name in (*CHAT_KEYWORDS, "prediction") if name in asked}
        return self._constrained(
            lambda lease: self._inputs.chat(messages, access, *pixels, lease, **options), asked, lease
        )

    def completion(self, text_or_ids: str | Sequence[int], lease: Lease | None, asked: Mapping[str, Any]) -> Prompt:
        _refuse_unknown(asked, (*CONSTRAINT_KEYWORDS, "prediction"))
        prediction = asked.get("prediction")
        return self._constrained(lambda lease: self._inputs.completion(text_or_ids, lease, prediction), asked, lease)

    def tokenize(self, text: str, add_special_tokens: bool, given: Lease | None) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"The prompt must be a string, not {text!r:.60}.", "prompt")
        if len(text) > self._most_characters:
            raise TooLarge(f"The text has {len(text):,} characters; the limit is {self._most_characters:,}.", "prompt")
        encode = self._tokenizer.encode_plain if add_special_tokens else self._tokenizer.encode
        with self._leased(given) as lease, lease.scratch(TOKENISING_BYTES * len(text.encode(errors="replace"))):
            lease.charge(TOKEN_BYTES * len(ids := encode(text)))
        return ids

    def detokenize(self, ids: Sequence[int]) -> str:
        if not isinstance(ids, Sequence):
            raise RequestError(f"tokens must be a list of token ids, not {ids!r:.60}.", "tokens")
        if len(ids) > self._most_characters:
            raise TooLarge(f"There are {len(ids):,} tokens; the limit is {self._most_characters:,}.", "tokens")
        if not all(isinstance(token, Integral) and 0 <= int(token) < self._vocabulary for token in ids):
            raise RequestError(f"Token ids must be whole numbers between 0 and {self._vocabulary - 1}.", "tokens")
        return self._tokenizer.decode(list(map(int, ids)), skip_special_tokens=False)

    def _constrained(self, build: Callable[[Lease], Prompt], asked: Mapping[str, Any], given: Lease | None) -> Prompt:
        answer = parse_constraint(*map(asked.get, CONSTRAINT_KEYWORDS))
        with self._leased(given) as lease:
            checked = self.compiler.checked(answer, lease) if answer else None
            return self.compiler.constrain(build(lease), answer, checked, lease)

    @contextmanager
    def _leased(self, given: Lease | None) -> Iterator[Lease]:
        lease = given or self._memory.lease()
        kept = lease.kept
        try:
            yield lease
            kept = lease.kept if given else 0
        finally:
            lease.settle(kept)


def _refuse_unknown(asked: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := [name for name, value in asked.items() if name not in known and value is not None]:
        raise RequestError(
            f"A prompt cannot be prepared with {', '.join(unknown)}. It takes {', '.join(known)}.", unknown[0]
        )
