"""What an engine tells about itself. All of it is plain data, which stays valid once the engine has closed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from .errors import RequestError
from .options import Options


@dataclass(frozen=True)
class VisionInfo:
    """How a model takes pictures. A view is a picture, or a tile of one, that the encoder takes whole."""

    min_pixels: int  # both are the checkpoint's own
    max_pixels: int
    smallest_view: tuple[int, int]  # width and height
    token_pixels: int  # the area that one token stands for
    tiled: bool  # whether every view has the smallest size
    resample: int  # Pillow's filter
    adapted: bool = False  # whether transformers' own processor and tower do the work

    @property
    def smallest_view_pixels(self) -> int:
        return self.smallest_view[0] * self.smallest_view[1]

    @property
    def smallest_view_tokens(self) -> int:
        return self.smallest_view_pixels // self.token_pixels


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a checkpoint before it loads."""

    name: str
    folder: Path
    family: str
    context: int  # the positions that the model has
    vocabulary: int
    takes: tuple[str, ...]  # of "image", "video" and "audio"
    vision: VisionInfo | None
    has_voice: bool  # the family speaks, if the checkpoint has the files for it
    why_mute: str | None  # a sentence for users, if replies cannot be spoken
    has_tools: bool = False  # its template writes tools
    thinks: bool = False
    thinking_switch: bool = False  # its template can turn thinking off
    thinks_by_default: bool = False
    grounds: bool = False  # it can point at things with boxes

    def check_speaks(self, param: str = "speak") -> None:
        """`param` is what asked for speech."""
        if self.why_mute:
            raise RequestError(f"{self.why_mute} Leave out {param}.", param)


@dataclass(frozen=True)
class EngineInfo:
    """What start-up settled. `options` is what it was asked for."""

    model: ModelInfo
    options: Options
    device_type: str
    device_name: str
    native_dtypes: tuple[str, ...]  # those that the device does not merely emulate
    dtype: str
    vision_dtype: str | None
    attention: Mapping[str, str]  # the back end for each job
    cuda_graphs: bool
    max_length: int  # tokens of prompt and reply together
    max_requests: int  # that may be open at once
    min_pixels: int | None  # of one image
    max_pixels: int | None
    memory_budget: int  # bytes of each rank
    notes: tuple[str, ...]  # where the outcome is not what a user might assume
    summary: tuple[str, ...]  # the lines that start-up logs


@dataclass(frozen=True)
class Stats:
    """The load at one moment, and totals since the engine started."""

    preparing: int  # this and the next two count requests
    waiting: int
    running: int
    kv_blocks: Mapping[str, int]  # "used", "cached" and "free"
    encoder_cache_tokens: int
    memory_held: int  # bytes of weights, KV cache and recurrent state, on each rank
    preemptions: int
    encoded_views: int
    failed_requests: int
    restarts: int


@dataclass(frozen=True)
class Health:
    trouble: str | None = None  # why requests cannot be served just now

    @property
    def ok(self) -> bool:
        return self.trouble is None


class Tokens(Protocol):
    """The model's tokenizer, as far as it is public."""

    def encode(self, text: str) -> list[int]:
        """A typed control token stays text."""

    def decode(self, ids: list[int], skip_special_tokens: bool | None = None) -> str:
        """None skips the control tokens alone."""

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's share of the text."""

    def token_bytes(self, token: int) -> bytes:
        """One token may hold only part of a character."""

    def spelling(self, token: int) -> str: ...
