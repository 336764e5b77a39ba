"""Calls into llguidance, which checks and compiles a grammar with the GIL released."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any

from ..errors import RequestError

Grammar = dict[str, Any]  # in llguidance's form: a "json_schema" or a "lark_grammar", and perhaps a "name"

_QUOTED = 200  # characters from each end of the library's message
_STACK_BYTES = 2**29  # of addresses; only what is touched takes memory
LONG_GRAMMAR = 20_000  # characters
_starting = threading.Lock()
_threads = ThreadPoolExecutor(thread_name_prefix="vergence-grammar")


def llguidance() -> ModuleType:
    try:
        import llguidance
        import llguidance.gbnf_to_lark
        import llguidance.numpy
    except ImportError as error:
        raise RequestError("Constrained replies need llguidance: pip install llguidance.") from error
    return llguidance


def serialised(*grammars: Grammar) -> str:
    """The first is the whole reply's, and may refer to the others by name."""
    return json.dumps({"grammars": grammars})


def fault_of(grammar: Grammar) -> str:
    """Why it cannot be enforced, or ""."""
    return _on_deep_stack(llguidance().LLMatcher.validate_grammar, serialised(grammar)).result()


def compile_matcher(text: str, tokens: Any) -> "Future[Any]":
    """An LLMatcher, which may be in error. Its first mask has been tried, which shows some faults early."""
    library = llguidance()

    def build(text: str) -> Any:
        matcher = library.LLMatcher(tokens, text, log_level=0, limits=library.LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        return matcher

    return _on_deep_stack(build, text)


def refusal(what: str, fault: str, param: str) -> RequestError:
    cause = fault.partition(". Enable '")[0]  # an option of the library's, which would let invalid replies through
    cause = " ".join(cause.split()).rstrip(".")
    if len(cause) > 2 * _QUOTED:
        cause = f"{cause[:_QUOTED]} ... {cause[-_QUOTED:]}"
    return RequestError(f"The {what}{'' if what == param else f' in {param}'} cannot be enforced: {cause}.", param)


def _on_deep_stack(work: Callable[[str], Any], grammar: str) -> "Future[Any]":
    """llguidance follows references by recursion, and a long chain would overflow a usual stack and end the process."""
    # A thread keeps what it has touched of its stack, so a long grammar gets one that ends with it.
    threads = ThreadPoolExecutor(1, "vergence-grammar") if len(grammar) > LONG_GRAMMAR else _threads
    with _starting:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return threads.submit(work, grammar)
        finally:
            threading.stack_size(usual)
