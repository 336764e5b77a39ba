"""A tensor in a checkpoint, or one rank's slice of it."""

import math
from dataclasses import dataclass
from typing import Literal

Role = Literal["numbers", "levels", "zero_points", "scales"]  # the last three make up a quantized matrix

_STORED_TYPES: dict[Role, tuple[str, ...]] = {
    "numbers": ("F64", "F32", "F16", "BF16"),
    "levels": ("I32",),
    "zero_points": ("I32",),
    "scales": ("F16", "BF16"),
}


@dataclass(frozen=True)
class Source:
    """A stored tensor, or the part that one rank needs. Rows and columns are ours: counted after any transposition."""

    name: str
    shape: tuple[int, ...]  # as stored
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False
    role: Role = "numbers"

    @property
    def index(self) -> tuple[slice, ...]:
        spans = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        return tuple(slice(None) if s is None else slice(s.start, s.stop) for s in spans)[: len(self.shape)]

    @property
    def our_shape(self) -> tuple[int, ...]:
        """A convolution's kernel becomes a matrix, as does a table that was stored as a batch of one."""
        shape = self.shape[1:] if len(self.shape) == 3 and self.shape[0] == 1 else self.shape
        rows, *rest = shape[::-1] if self.transposed else shape
        rows = rows if self.rows is None else len(self.rows)
        return (rows, math.prod(rest) if self.columns is None else len(self.columns)) if rest else (rows,)

    @property
    def size(self) -> int:
        return math.prod(self.our_shape)

    @property
    def stored_types(self) -> tuple[str, ...]:
        """Those that a file may hold it in, as safetensors spells them."""
        return _STORED_TYPES[self.role]
