"""A vision tower that is transformers' own: its whole model, run as far as the call of its language model.

The embeddings that this call would get hold the image's rows. So nothing need be known of how a model makes them.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...transfers import upload
from ..layers import Recorder
from .protocol import Encoding

# Not cuDNN's, which plans anew for each size of picture.
_ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Inputs(Protocol):
    @property
    def inputs(self) -> Mapping[str, Any]: ...

    @property
    def places(self) -> np.ndarray: ...


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """On the meta device."""
    import transformers

    with torch.device("meta"):
        loader = transformers.AutoModelForImageTextToText
        return loader.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False).eval()


def fill(model: Any, weights: Mapping[str, Tensor], device: torch.device) -> None:
    """Gives it these weights. The others take no memory, and transformers computes the tables that are not stored."""
    stored = model.state_dict().keys()
    for prefix, module in model.named_modules():
        for tensors in (module._parameters, module._buffers):
            for key, empty in tensors.items():
                if empty is None:
                    continue
                if (name := f"{prefix}.{key}".lstrip(".")) in weights:
                    values = weights[name].view(empty.shape)
                elif name in stored:
                    values = torch.zeros((), dtype=empty.dtype, device=device).expand(empty.shape)
                else:
                    values = torch.zeros_like(empty, device=device)
                tensors[key] = nn.Parameter(values, requires_grad=False) if isinstance(empty, nn.Parameter) else values
                tensors[key]._is_hf_initialized = name in stored
    for module in (*model.get_decoder().modules(), model.get_output_embeddings()):
        module._is_hf_initialized = True
    model.initialize_weights()


def stub_language_model(model: Any, embed: Callable[[Tensor], Tensor], forward: Callable[..., Any]) -> None:
    """Each of its tables then gives what `embed` makes of rows of ones."""

    def look_up(table: nn.Embedding, ids: Tensor) -> Tensor:
        return embed(torch.ones(*ids.shape, table.embedding_dim, dtype=table.weight.dtype, device=ids.device))

    model.get_decoder().forward = forward
    for table in model.get_decoder().modules():
        if isinstance(table, nn.Embedding):
            table.forward = partial(look_up, table)  # type: ignore[method-assign]


def as_tensors(inputs: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    def converted(array: np.ndarray) -> Tensor:
        tensor = upload(array, device)
        return tensor.to(dtype, copy=True) if tensor.is_floating_point() else tensor.clone()  # a model may write to it

    return {name: converted(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()}


class _Reached(Exception):
    """Ends the model's run, with the embeddings."""


def _reach(*_: Any, inputs_embeds: Tensor, **__: Any) -> None:
    raise _Reached(inputs_embeds)


class TransformersTower:
    packs, attention = False, "transformers"

    def __init__(self, config: Any, weights: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = empty_model(config, dtype), dtype, device
        fill(self.model, weights, device)
        stub_language_model(self.model, lambda ones: ones, _reach)
        self.row_width: int = self.model.get_input_embeddings().embedding_dim

    def encode_items(self, items: Sequence[Inputs], records: Sequence[Recorder | None]) -> Encoding:
        (item,) = items
        yield 0.0
        try:
            with sdpa_kernel(_ATTENTIONS):
                self.model(**as_tensors(item.inputs, self.dtype, self.device), use_cache=False)
        except _Reached as reached:
            return reached.args[0][0, upload(item.places, self.device)]
        raise AssertionError("the dry run reached the language model")

    def warm_up(self) -> None:
        """PyTorch's kernels need no compiler."""

    def capture(self, most_tokens: int) -> None:
        """Its code may read values back, which a graph cannot."""
