"""Compiles a request's grammar, with the GIL released.

Each prompt gets a compilation of its own, since replies that share one also share a lock, and their masks would come
one after another. Only the verdict is kept: a grammar that has compiled before does so again in the background.
"""

import functools
import hashlib
import json
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from ..errors import HostMemoryExceeded, RequestError
from ..inputs.host_memory import Lease
from ..inputs.prompt import Prompt
from ..inputs.text.tokenizer import Tokenizer
from ..inputs.turns import taking_turn
from .constraint import Constraint, JsonConstraint
from .library import LONG_GRAMMAR, Grammar, compile_matcher, fault_of, refusal, serialised
from .schemas import Schema, as_written, enforceable, plain_schema
from .trial import SHORT_REGEX, fault_in_trial
from .vocabulary import GrammarVocabulary, grammar_vocabulary

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_GRAMMAR_BYTES, _CHARACTER_BYTES = 2**18, 256  # of the host's memory, once compiled
_REMEMBERED = 16  # grammars


@dataclass(frozen=True, kw_only=True)
class ConstrainedPrompt(Prompt):
    matcher: "Future[Any]"  # an LLMatcher before the reply's first token; each reply takes a copy
    answer: Constraint | None  # None if the grammar binds only tool calls
    grammar_bytes: int

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.grammar_bytes

    @property
    def param(self) -> str:
        return self.answer.param if self.answer else "tools"


class GrammarCompiler:
    """Safe from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer, self._size = tokenizer, vocabulary_size
        self._vocabulary: GrammarVocabulary | None = None
        self._building, self._long_turn = threading.Lock(), threading.Semaphore()
        self._under_way: set[Lease] = set()
        self._sound: deque[bytes] = deque(maxlen=_REMEMBERED)  # hashes of grammars that have compiled

    @property
    def compiling(self) -> int:
        """How many calls are under way."""
        return len(self._under_way)

    def vocabulary(self) -> GrammarVocabulary:
        with self._building:
            self._vocabulary = self._vocabulary or grammar_vocabulary(self._tokenizer, self._size)
            return self._vocabulary

    def checked(self, answer: Constraint, lease: Lease) -> Grammar:
        """Refuses what cannot be enforced. It comes before the request's files are decoded."""
        if isinstance(answer, JsonConstraint):
            return self._json(answer.schema, answer.param, lease)
        grammar = {"lark_grammar": answer.lark}
        with self._working(lease, answer.lark):
            is_risky = answer.kind == "grammar" or len(answer.lark) > SHORT_REGEX
            if fault := fault_in_trial(serialised(grammar)) if is_risky else fault_of(grammar):
                raise refusal(answer.kind, fault, answer.param)
        return grammar

    def constrain(self, prompt: Prompt, answer: Constraint | None, checked: Grammar | None, lease: Lease) -> Prompt:
        """Puts the answer's grammar inside that of the prompt's thinking and tools. Its bytes stay on `lease`."""
        whole = prompt.reply_format and prompt.reply_format.grammar(answer is not None)
        if not (whole or checked):
            return prompt
        parts = {"answer": checked} if checked else {}
        for name, arguments in whole.schemas.items() if whole else ():
            parts[name] = self._arguments(arguments.schema, arguments.param, arguments.strict, lease)
        vocabulary = self.vocabulary()
        top = {"lark_grammar": vocabulary.header + (whole.lark if whole else "start: @answer")}
        text = serialised(top, *(part | {"name": name} for name, part in parts.items()))
        with self._working(lease, text, keep=True) as size:
            if whole and len(whole.lark) > SHORT_REGEX and (fault := fault_in_trial(text)):  # a tool's patterns
                raise refusal("grammar", fault, "tools")
            matcher = compile_matcher(text, vocabulary.tokens)
            constrained = ConstrainedPrompt(**vars(prompt), matcher=matcher, answer=answer, grammar_bytes=size)
            if (digest := hashlib.sha256(text.encode()).digest()) not in self._sound:
                if matcher.result().is_error():
                    raise refusal("grammar", matcher.result().get_error(), constrained.param)
                self._sound.append(digest)
        return constrained

    def _json(self, schema: Schema, param: str, lease: Lease) -> Grammar:
        with self._working(lease, text := json.dumps(schema)):
            return _enforceable(text, param)

    def _arguments(self, schema: Any, param: str, strict: bool, lease: Lease) -> Grammar:
        """Only a strict tool's schema has to be enforced."""
        try:
            return self._json(plain_schema(schema, param), param, lease)
        except RequestError as error:
            if strict or isinstance(error, HostMemoryExceeded):
                raise
            return as_written({"type": schema["type"]} if schema.get("type") in _TYPES else {})

    @contextmanager
    def _working(self, lease: Lease, grammar: str, keep: bool = False) -> Iterator[int]:
        """Yields the bytes reserved. Long grammars take turns, or a few dozen would leave no core for anything else."""
        size = _GRAMMAR_BYTES + _CHARACTER_BYTES * len(grammar)
        memory = lease.scratch(0, keep=size) if keep else lease.scratch(size)
        turn = taking_turn(self._long_turn, lease) if len(grammar) > LONG_GRAMMAR else nullcontext()
        self._under_way.add(lease)
        try:
            # Memory first: whoever has the turn must not wait for the memory of those who wait for it.
            with memory, turn:
                yield size
        finally:
            self._under_way.discard(lease)


@functools.lru_cache(_REMEMBERED)
def _enforceable(schema: str, param: str) -> Grammar:
    return enforceable(json.loads(schema), param)
