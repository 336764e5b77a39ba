"""Errors meant for users. Each message names the cause and, where there is one, the remedy."""


class VergenceError(Exception):
    """The base of all the others."""


class SetupError(VergenceError):
    """The engine cannot start with these options, this checkpoint or this hardware."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause, self.remedy = cause, remedy


class RequestError(VergenceError, ValueError):
    """A request was refused before it ran. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflow(RequestError):
    """The prompt leaves no room for a reply. If it was refused before all was tokenised, counts are lower bounds."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        context: int = 0,
        text_tokens: int = 0,
        image_tokens: int = 0,
        video_tokens: int = 0,
        audio_tokens: int = 0,
        remedy: str = "",
    ) -> None:
        super().__init__(f"{message} {remedy}".strip(), param)
        self.cause, self.context = message, context  # `cause` is the message without its remedy
        self.text_tokens, self.image_tokens = text_tokens, image_tokens
        self.video_tokens, self.audio_tokens = video_tokens, audio_tokens


class MediaError(RequestError):
    """A file cannot be used. `number` counts its `kind` from 1, pages too; `index` counts the media parts from 0."""

    def __init__(self, kind: str, number: int, index: int, phrase: str, param: str | None = None) -> None:
        super().__init__(f"{kind.title()} {number} {phrase}", param)
        self.kind, self.number, self.index, self.phrase = kind, number, index, phrase

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.kind, self.number, self.index, self.phrase, self.param)


class TooLarge(RequestError):
    """The request as a whole is past a limit on size."""


class HostMemoryExceeded(TooLarge):
    """The request needs more of the host's memory than it could get alone. Both sizes are in bytes."""

    def __init__(self, message: str, param: str | None = None, *, needed: int = 0, limit: int = 0) -> None:
        super().__init__(message, param)
        self.needed, self.limit = needed, limit


class Cancelled(VergenceError):
    """The request was cancelled while it was being prepared."""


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
