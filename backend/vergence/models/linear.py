"""Weight matrices. A `LinearMethod` knows one way to store them, so that no layer has to ask which it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.ops import Ops, Products
from vergence_kernels.torch.activation import Activation

from .loading.source import Source

Stack = Callable[[list[Source], torch.dtype], Tensor]  # reads sources to the device, one below the other


class InputOrder(NamedTuple):
    """For a matrix whose columns are held in another order than its inputs come in."""

    inputs: Tensor  # int32: the input that meets each column, counted over all ranks
    own: range  # the inputs that this rank computes
    width: int


class LinearMethod(ABC):
    def stored(self, matrix: "Matrix") -> list[Source]:
        """The tensors that a checkpoint holds for it."""
        return matrix.sources

    @abstractmethod
    def held_bytes(self, matrix: "Matrix", dtype: torch.dtype) -> int: ...

    def expanded_bytes(self, matrix: "Matrix", dtype: torch.dtype) -> int:
        """Of the plain copy that a product of many rows makes first, if it makes one."""
        return 0

    @abstractmethod
    def load(self, matrix: "Matrix", stack: Stack, dtype: torch.dtype) -> Any:
        """The weight, in the form that its `products` take."""

    def input_order(self, matrix: "Matrix", stack: Stack) -> InputOrder | None:
        return None

    @abstractmethod
    def nbytes(self, weight: Any) -> int: ...

    @abstractmethod
    def products(self, ops: Ops) -> Products: ...

    def padded(self, projection: "Projection", outputs: int, inputs: int, gated: bool) -> "Projection":
        """With so many more rows and columns of zeros, if that makes this method's products faster."""
        return projection


class PlainMethod(LinearMethod):
    def held_bytes(self, matrix: "Matrix", dtype: torch.dtype) -> int:
        return matrix.rows * matrix.columns * dtype.itemsize

    def load(self, matrix: "Matrix", stack: Stack, dtype: torch.dtype) -> Tensor:
        return stack(matrix.sources, dtype)

    def nbytes(self, weight: Tensor) -> int:
        return weight.nbytes

    def products(self, ops: Ops) -> Products:
        return ops.plain

    def padded(self, projection: "Projection", outputs: int, inputs: int, gated: bool) -> "Projection":
        def taller(rows: Tensor) -> Tensor:
            halves = rows.unflatten(0, (1 + gated, -1))
            return F.pad(halves, (0, 0) * (rows.ndim - 1) + (0, outputs)).flatten(0, 1)

        bias = None if projection.bias is None else taller(projection.bias)
        return replace(projection, weight=F.pad(taller(projection.weight), (0, inputs)), bias=bias)


PLAIN = PlainMethod()


@dataclass(frozen=True)
class Matrix:
    """A table's entry for a weight that a `LinearMethod` holds. Iterating gives the tensors that are stored."""

    sources: list[Source]  # of its plain form, one below the other
    gated: bool = False  # the gate's rows come first, then as many others
    method: LinearMethod = PLAIN
    of_experts: bool = False

    @property
    def rows(self) -> int:
        return sum(source.our_shape[0] for source in self.sources)

    @property
    def columns(self) -> int:
        return self.sources[0].our_shape[1]

    def __iter__(self) -> Iterator[Source]:
        return iter(self.method.stored(self))


@dataclass(frozen=True)
class Projection:
    """A loaded matrix with its bias and its kernels."""

    weight: Any
    bias: Tensor | None
    method: LinearMethod
    products: Products
    order: InputOrder | None = None

    def __call__(self, x: Tensor, activation: Activation | None = None, gated: bool = False) -> Tensor:
        """Under `--deterministic`, a row's bits do not depend on the other rows."""
        return self.products.linear(self._ordered(x), self.weight, self.bias, activation, gated)

    def bulk(self, x: Tensor, activation: Activation | None = None, gated: bool = False) -> Tensor:
        """For the encoders, whose rows are many and always come in the same company."""
        return self.products.bulk_linear(self._ordered(x), self.weight, self.bias, activation, gated)

    def k_splits(self, x: Tensor, split_bounds: tuple[int, ...]) -> Tensor:
        """Partial products, without the bias, whose sum is the product. With an `order`, `x` is all ranks'."""
        return self.products.k_splits(self._ordered(x), self.weight, split_bounds)

    def logits(self, x: Tensor) -> Tensor:
        """The product in float32, without the bias."""
        if direct := self.products.logits:
            return direct(self._ordered(x), self.weight)
        return self.k_splits(x, (0, x.shape[1]))[0].float()

    def look_up(self, rows: Tensor) -> Tensor:
        return self.products.look_up(rows, self.weight)

    def padded(self, outputs: int = 0, inputs: int = 0, gated: bool = False) -> "Projection":
        return self.method.padded(self, outputs, inputs, gated)

    def _ordered(self, x: Tensor) -> Tensor:
        return self.products.take_columns(x, self.order.inputs) if self.order else x
