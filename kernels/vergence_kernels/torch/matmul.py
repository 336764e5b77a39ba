"""Matrix products `x @ weight.T`: the library's, and ones whose order of summation is fixed.

With a fixed order, an output element depends on its own row of `x` and its own row of `weight` and on nothing else:
not on the batch, and not on how the weight's rows are shared between ranks. Where ranks share the summed axis, it is
cut into *k-splits*. Each is summed from zero, and `norm.add_norm` adds them in order, in float32.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .activation import Activation, activate

# Up to this many rows a product on a GPU is bound by reading its weight, and ours is faster than cuBLAS.
FEW_ROWS = 64
_TILE = 16


def library_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """`activation(x @ weight.T + bias)`. A gated weight holds all the gate's rows, then all the others."""
    y = F.linear(x, weight, bias)
    return activate(y, activation, gated) if activation else y


def library_k_splits(x: Tensor, weight: Tensor, split_bounds: tuple[int, ...]) -> Tensor:
    """`k_splits` for callers that need only their sum: the whole product as one."""
    return F.linear(x, weight)[None]


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """`library_linear` in a fixed order."""
    return finish(_tiled_product(x, weight), bias, activation, gated).to(x.dtype)


def finish(y: Tensor, bias: Tensor | None, activation: Activation | None, gated: bool) -> Tensor:
    """What follows a fixed-order product, in float32."""
    y = y if bias is None else y + bias
    return activate(y, activation, gated, position_free=True) if activation else y


def k_splits(x: Tensor, weight: Tensor, split_bounds: tuple[int, ...]) -> Tensor:
    """float32 `[splits, rows, columns]`: the product over each span between two bounds. An empty one gives zeros."""
    return torch.stack(
        [_tiled_product(x[:, start:stop], weight[:, start:stop]) for start, stop in pairwise(split_bounds)]
    )


def _tiled_product(x: Tensor, weight: Tensor) -> Tensor:
    # BLAS picks its order from the shape and the thread count. So it is only ever shown one shape of tile,
    # and the caller runs on one thread.
    (rows, depth), columns = x.shape, weight.shape[0]
    if depth == 0:
        return x.new_zeros(rows, columns, dtype=torch.float32)
    weight_tiles = _whole_tiles(weight)
    products = [
        torch.bmm(weight_tiles, tile.T.expand(len(weight_tiles), depth, _TILE)).view(-1, _TILE).T
        for tile in _whole_tiles(x)
    ]
    return torch.cat(products)[:rows, :columns].contiguous()


def _whole_tiles(matrix: Tensor) -> Tensor:
    missing = -len(matrix) % _TILE
    matrix = F.pad(matrix, (0, 0, 0, missing)) if missing else matrix
    return matrix.float().contiguous().view(-1, _TILE, matrix.shape[1])


def take_columns(x: Tensor, columns: Tensor) -> Tensor:
    return x.index_select(1, columns)
