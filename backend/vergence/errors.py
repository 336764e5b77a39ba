"""Errors meant for users. Each message names the cause and, where there is one, the remedy."""


class VergenceError(Exception):
    """The base of all the others."""


class SetupError(VergenceError):
    """The engine cannot start with these options, this checkpoint or this hardware."""


class RequestError(VergenceError, ValueError):
    """A request was refused before it ran. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflow(RequestError):
    """The prompt leaves no room for a reply."""


class Overloaded(VergenceError):
    """The queue is full. The same request may succeed later."""


class EngineError(VergenceError):
    """An accepted request failed, or the engine cannot serve."""


class NotFinite(EngineError):
    """A request's logits held NaN or an infinity."""


class OutOfService(EngineError):
    """The engine is closed, or its ranks are down."""


class ComparisonError(VergenceError):
    """A comparison reached no verdict, or a saved one cannot be opened."""


def one_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator, and cuBLAS, raise a plain RuntimeError."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    kinds = {kind.__name__ for kind in type(error).__mro__}  # by name, since this module does not import PyTorch
    return bool(kinds & {"MemoryError", "OutOfMemoryError"}) or any(sign in str(error) for sign in signs)
