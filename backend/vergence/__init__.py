"""Vergence's inference engine. The names in `__all__` are its whole public interface; submodules are internal."""

from typing import TYPE_CHECKING, Any

from .comparison.report import Comparison
from .errors import ComparisonError, EngineError, Overloaded, RequestError, SetupError, VergenceError
from .replies import Audio, Piece, Reply, Stream, TokenLogprob

if TYPE_CHECKING:
    from .engine import Engine

__all__ = [
    "Audio",
    "Comparison",
    "ComparisonError",
    "Engine",
    "EngineError",
    "Overloaded",
    "Piece",
    "Reply",
    "RequestError",
    "SetupError",
    "Stream",
    "TokenLogprob",
    "VergenceError",
]


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import. `--help` should not wait for it, and a rank must watch its parent meanwhile.
    if name == "Engine":
        from .engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
