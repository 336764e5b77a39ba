"""A tensor in a checkpoint, or one rank's slice of it."""

import math
from dataclasses import dataclass
from typing import Literal

# All but the first belong to quantized matrices. `levels` and `zero_points` are packed into words.
Role = Literal["numbers", "levels", "zero_points", "int8", "fp8", "scales", "wide_scales", "indices"]

_STORED_TYPES: dict[Role, tuple[str, ...]] = {
    "numbers": ("F64", "F32", "F16", "BF16"),
    "levels": ("I32",),
    "zero_points": ("I32",),
    "int8": ("I8",),
    "fp8": ("F8_E4M3",),
    "scales": ("F16", "BF16"),
    "wide_scales": ("F32", "F16", "BF16"),
    "indices": ("I64", "I32"),
}


@dataclass(frozen=True)
class Source:
    """A stored tensor, or the part that one rank needs. Rows and columns are ours: counted after any transposition.

    Those beyond the stored matrix are zeros.
    """

    name: str
    shape: tuple[int, ...]  # as stored
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False
    role: Role = "numbers"
    stacked: bool = False  # it is a matrix for each expert. All of the above is said of each, and they are joined
    float32: bool = False  # held so, whatever the model's dtype

    @property
    def index(self) -> tuple[slice, ...]:
        spans = [None] * self.stacked + [self.rows, self.columns][:: -1 if self.transposed else 1]
        return tuple(
            slice(None) if span is None else slice(min(span.start, size), min(span.stop, size))
            for span, size in zip(spans, self.shape, strict=False)
        )

    @property
    def our_shape(self) -> tuple[int, ...]:
        """A convolution's kernel becomes a matrix, as does a table that was stored as a batch of one."""
        if not self.shape:
            return (1,)
        is_batch = self.stacked or (len(self.shape) == 3 and self.shape[0] == 1)
        count, *shape = self.shape if is_batch else (1, *self.shape)
        rows, *rest = shape[::-1] if self.transposed else shape
        rows = count * (rows if self.rows is None else len(self.rows))
        return (rows, math.prod(rest) if self.columns is None else len(self.columns)) if rest else (rows,)

    @property
    def size(self) -> int:
        return math.prod(self.our_shape)

    @property
    def stored_types(self) -> tuple[str, ...]:
        """Those that a file may hold it in, as safetensors spells them."""
        return _STORED_TYPES[self.role]
