"""The least that a request must read, compute and keep. Set against a device's ceilings, that gives a speed limit."""

from typing import NamedTuple

import torch

from .ceilings import Ceilings, measure_ceilings
from .inputs.prompt import Prompt, View
from .inputs.vision import VisionProcessor
from .loaded import LoadedModel
from .models.decoder.experts import ExpertsSpec
from .models.decoder.spec import shard
from .models.linear import Matrix
from .models.loading.weights import held_bytes


class Cost(NamedTuple):
    bytes: float  # read from the device's memory
    flop: float  # in matrix products

    def seconds(self, ceilings: Ceilings) -> float:
        """A device reads while it computes, so only the slower of the two counts."""
        return max(self.bytes / ceilings.bytes_a_second, self.flop / ceilings.flop_a_second)


class Costs:
    """For a model on one rank. What is left out (norms, the softmax, an adapted tower) only adds to the cost."""

    def __init__(self, model: LoadedModel) -> None:
        spec, setup = model.family.decoder, model.decisions.setup
        self._device = model.device
        self._dtypes = {getattr(torch, name) for name in (setup.dtype, setup.vision_dtype)}
        if model.computes_in_fp8:
            self._dtypes.add(torch.float8_e4m3fn)
        dtype = getattr(torch, setup.dtype)
        self._vision, self._memory = model.family.vision, model.decisions.memory
        self._part = part = shard(spec, 0, 1, False)
        self._kv_bytes, self._head_flop = part.token_bytes(dtype), 2 * spec.vocabulary * spec.width
        looked_up = 0 if spec.tied else spec.vocabulary * spec.width  # the embedding, of which a token reads one row
        if vectors := spec.per_layer_inputs:
            looked_up += spec.vocabulary * vectors.layers * vectors.size
        self._window_bytes = part.token_bytes(dtype, windowed=True)
        self._weight_bytes = model.loaded[0].decoder_bytes - looked_up * dtype.itemsize
        self._experts = [one for _, one in part.layers if isinstance(one, ExpertsSpec)]
        table = model.family.tables(part)[0]
        of_experts = [entry for name, entry in table.items() if ".experts_" in name and isinstance(entry, Matrix)]
        held = sum(one.method.held_bytes(one, dtype) for one in of_experts) * model.loaded[0].decoder_bytes
        numbers = sum(one.rows * one.columns for one in of_experts) * held_bytes(table, dtype)
        self._expert_weight_bytes = held / max(1, numbers)  # a CPU may hold all in a narrower type than `dtype`

    def ceilings(self) -> Ceilings:
        """Measures the device, in two seconds and up to 2 GiB of its memory. Best once the engine has closed."""
        return measure_ceilings(self._device, self._dtypes)

    def prefill(self, prompt: Prompt, requests: int = 1) -> Cost:
        """Of so many prompts like this one, with their pictures, up to their first tokens."""
        tokens = len(prompt.token_ids)
        flop = self._part.flop(tokens) + self._head_flop
        flop += sum(self._tower_flop(span.item) for span in prompt.spans if isinstance(span.item, View))
        return Cost(self._read_for(requests * tokens), requests * flop)

    def step(self, context: float, requests: int = 1) -> Cost:
        """Of one more token for each request, which has `context` tokens behind it."""
        shorter, longer = (self._part.flop(round(context) + change) for change in (-1, 1))
        flop = (longer - shorter) / 2 + self._head_flop  # the slope of a prompt's cost
        cached = context * self._kv_bytes + 2 * self._part.state_bytes  # recurrent state is also written back
        cached += min(context, self._memory.capacity.window) * self._window_bytes
        return Cost(self._read_for(requests) + requests * cached, requests * flop)

    def blocks(self, tokens: int) -> int:
        """Of the KV cache, for one request."""
        return -(-tokens // self._memory.capacity.block_size)

    @property
    def most_blocks(self) -> int:
        return self._memory.capacity.most_blocks

    def cache_bytes(self, prompt: Prompt) -> float:
        """What a prompt occupies in the KV cache and the encoder cache, and as recurrent state."""
        memory = self._memory
        row_bytes = memory.encoder_cache / max(1, memory.capacity.encoder_rows)
        return memory.request_bytes(len(prompt.token_ids)) + prompt.image_tokens * row_bytes

    def _read_for(self, tokens: int) -> float:
        """The bytes of weights, without those of the experts that none of so many tokens chooses."""
        return self._weight_bytes - self._expert_weight_bytes * sum(
            one.unread_parameters(tokens) for one in self._experts
        )

    def _tower_flop(self, view: View) -> int:
        assert isinstance(self._vision, VisionProcessor)
        tower = self._vision.spec
        patches = tower.rows(*view.size)
        whole = len(tower.whole_view_blocks) if tower.window else tower.layers
        attended = whole * patches + (tower.layers - whole) * min(patches, ((tower.window or 0) * tower.merge) ** 2)
        products = 8 * tower.width + (6 if tower.gated else 4) * tower.mlp_width
        return patches * tower.width * (tower.layers * products + 4 * attended)
