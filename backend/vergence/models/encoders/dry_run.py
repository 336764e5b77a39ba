"""Runs a model of transformers' on a CPU without its weights and nearly without arithmetic, to see what it does.

Weights, and all that is computed from them, are *hollow*: zeros that the system has not yet given any memory. An
operation on such tensors only works out the shape of its result. All else runs as usual, so code that looks at sizes,
masks or pixels takes its real course, which it could not on PyTorch's meta device.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
# The ways to put an image's rows among the text's embeddings that leave both as they are.
_PLACING = (_aten.masked_scatter, _aten.masked_scatter_, _aten.index_put, _aten.index_put_, _aten.where, _aten.copy_)


def hollow(like: Tensor) -> Tensor:
    """On the CPU, with the shape, the strides and the dtype of `like`."""
    room = np.zeros(max(like.untyped_storage().nbytes(), like.itemsize), np.uint8)
    return torch.from_numpy(room).view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())


class DryRun(TorchDispatchMode):
    """Afterwards it tells the most bytes that were alive at once, and which weights were read."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.peak_bytes = self._live_bytes = 0
        self.mixing: str | None = None  # an operation that computed with both the embeddings and the weights
        self._hollow = set(map(_storage, weights))
        self._known, self._read, self._embeddings = set(self._hollow), set[int](), set[int]()

    def has_read(self, weight: Tensor) -> bool:
        return _storage(weight) in self._read

    def follow(self, embeddings: Tensor) -> Tensor:
        """Whatever is done to these is really computed."""
        self._embeddings.add(_storage(embeddings))
        return embeddings

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = {_storage(one) for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)}
        self._read |= inputs
        is_hollow, is_followed = bool(inputs & self._hollow), bool(inputs & self._embeddings)
        if is_hollow and is_followed and func.overloadpacket not in _PLACING:
            self.mixing = func.overloadpacket.__name__
        result = self._shapes_alone(func, args, kwargs) if is_hollow and not is_followed else None
        marks = self._embeddings if is_followed else self._hollow if result is not None else set()
        result = func(*args, **kwargs) if result is None else result
        for output in (one for one in tree_leaves(result) if isinstance(one, Tensor)):
            marks.add(key := _storage(output))
            if key not in self._known and key not in inputs:
                self._known.add(key)
                self._live_bytes += (size := output.untyped_storage().nbytes())
                weakref.finalize(output.untyped_storage(), self._forget, key, size)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return result

    def _shapes_alone(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """None for an operation that costs nothing, or whose result the model may look at."""
        if func.is_view or func.overloadpacket is _aten._unsafe_view:
            return None
        if func._schema.is_mutable:
            return args[0] if isinstance(args[0], Tensor) and _storage(args[0]) in self._hollow else None
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        try:
            shapes = func(*args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))
        except (RuntimeError, NotImplementedError):  # its shape depends on the values
            return None
        if not all(isinstance(one, Tensor) and one.is_floating_point() for one in tree_leaves(shapes)):
            return None
        return tree_map_only(Tensor, hollow, shapes)

    def _forget(self, key: int, size: int) -> None:
        self._live_bytes -= size
        for keys in (self._known, self._hollow, self._embeddings):
            keys.discard(key)


def _storage(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
