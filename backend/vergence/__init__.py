"""Vergence's inference engine. The names in `__all__` are its whole public interface; submodules are internal."""

import importlib
from typing import TYPE_CHECKING, Any

from . import limits
from .batch.records import BatchProgress, Record
from .batch.tables import write_csv
from .comparison.report import Comparison, Stage
from .errors import (
    Cancelled,
    ComparisonError,
    ContextOverflow,
    EngineError,
    HostMemoryExceeded,
    MediaError,
    OutOfService,
    Overloaded,
    RequestError,
    SetupError,
    TooLarge,
    VergenceError,
)
from .info import EngineInfo, Health, ModelInfo, Stats, Tokens, VisionInfo
from .options import Options
from .parsing.results import Box, ToolCall, ToolCallDelta
from .replies import Audio, Piece, Reply, Stream, TokenLogprob
from .structured.confidence import DOUBTFUL
from .structured.schemas import check_schema, read_schema
from .tuning.report import Setting, Tuning

if TYPE_CHECKING:
    from .batch.job import Batch
    from .comparison.endpoint import compare_endpoint
    from .comparison.reference_side import ReferenceOptions
    from .engine import Engine
    from .executor.cluster import Cluster, run_agent
    from .inputs.files import count_pages, media_kind, read_media, read_picture
    from .inputs.host_memory import HostMemory, Lease
    from .inputs.media.sources import Access
    from .inputs.prompt import MediaInfo, Prompt
    from .inputs.vision import ImagePlan
    from .random_checkpoint import write_random_checkpoint
    from .runtime.request import Probe
    from .sampling import Sampling
    from .tuning.job import tune

# PyTorch takes seconds to import. `--help` should not wait for it, and a rank must watch its parent meanwhile.
_ON_FIRST_USE = {
    "Access": ".inputs.media.sources",
    "Batch": ".batch.job",
    "Cluster": ".executor.cluster",
    "Engine": ".engine",
    "HostMemory": ".inputs.host_memory",
    "ImagePlan": ".inputs.vision",
    "Lease": ".inputs.host_memory",
    "MediaInfo": ".inputs.prompt",
    "Probe": ".runtime.request",
    "Prompt": ".inputs.prompt",
    "ReferenceOptions": ".comparison.reference_side",
    "Sampling": ".sampling",
    "compare_endpoint": ".comparison.endpoint",
    "count_pages": ".inputs.files",
    "media_kind": ".inputs.files",
    "read_media": ".inputs.files",
    "read_picture": ".inputs.files",
    "run_agent": ".executor.cluster",
    "tune": ".tuning.job",
    "write_random_checkpoint": ".random_checkpoint",
}

__all__ = [
    "DOUBTFUL",
    "Access",
    "Audio",
    "Batch",
    "BatchProgress",
    "Box",
    "Cancelled",
    "Cluster",
    "Comparison",
    "ComparisonError",
    "ContextOverflow",
    "Engine",
    "EngineError",
    "EngineInfo",
    "Health",
    "HostMemory",
    "HostMemoryExceeded",
    "ImagePlan",
    "Lease",
    "MediaError",
    "MediaInfo",
    "ModelInfo",
    "Options",
    "OutOfService",
    "Overloaded",
    "Piece",
    "Probe",
    "Prompt",
    "Record",
    "ReferenceOptions",
    "Reply",
    "RequestError",
    "Sampling",
    "Setting",
    "SetupError",
    "Stage",
    "Stats",
    "Stream",
    "TokenLogprob",
    "Tokens",
    "TooLarge",
    "ToolCall",
    "ToolCallDelta",
    "Tuning",
    "VergenceError",
    "VisionInfo",
    "check_schema",
    "compare_endpoint",
    "count_pages",
    "limits",
    "media_kind",
    "read_media",
    "read_picture",
    "read_schema",
    "run_agent",
    "tune",
    "write_csv",
    "write_random_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name], __name__), name)
