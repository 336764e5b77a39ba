"""The least that a request must read, compute and keep. Set against a device's ceilings, that gives a speed limit."""

from typing import NamedTuple

import torch

from .ceilings import Ceilings, measure_ceilings
from .inputs.prompt import Prompt, View
from .loaded import LoadedModel


class Cost(NamedTuple):
    bytes: float  # read from the device's memory
    flop: float  # in matrix products

    def seconds(self, ceilings: Ceilings) -> float:
        """A device reads while it computes, so only the slower of the two counts."""
        return max(self.bytes / ceilings.bytes_a_second, self.flop / ceilings.flop_a_second)


class Costs:
    """For a model on one rank. What is left out (norms, the softmax, activations) only adds to the real cost."""

    def __init__(self, model: LoadedModel) -> None:
        spec, setup = model.family.decoder, model.decisions.setup
        self._device = model.device
        self._dtypes = {getattr(torch, name) for name in (setup.dtype, setup.vision_dtype)}
        size = getattr(torch, setup.dtype).itemsize
        attention = 2 * (spec.heads + spec.kv_heads) * spec.head_size
        embedding = spec.vocabulary * spec.width
        self._vision, self._memory = model.family.vision, model.decisions.memory
        self._weight_bytes = model.loaded[0].decoder_bytes - (0 if spec.tied else size * embedding)
        self._kv_bytes = 2 * spec.layers * spec.kv_heads * spec.head_size * size  # of one token
        self._token_flop = 2 * spec.layers * spec.width * (attention + (3 if spec.gated else 2) * spec.mlp_width)
        self._pair_flop = 4 * spec.layers * spec.heads * spec.head_size  # of one query with one key
        self._head_flop = 2 * embedding

    def ceilings(self) -> Ceilings:
        """Measures the device, in two seconds and up to 2 GiB of its memory. Best once the engine has closed."""
        return measure_ceilings(self._device, self._dtypes)

    def prefill(self, prompt: Prompt, requests: int = 1) -> Cost:
        """Of so many prompts like this one, with their pictures, up to their first tokens."""
        tokens = len(prompt.token_ids)
        flop = tokens * self._token_flop + tokens**2 / 2 * self._pair_flop + self._head_flop
        flop += sum(self._tower_flop(span.item) for span in prompt.spans if isinstance(span.item, View))
        return Cost(self._weight_bytes, requests * flop)

    def step(self, context: float, requests: int = 1) -> Cost:
        """Of one more token for each request, which has `context` tokens behind it."""
        flop = self._token_flop + context * self._pair_flop + self._head_flop
        return Cost(self._weight_bytes + requests * context * self._kv_bytes, requests * flop)

    def blocks(self, tokens: int) -> int:
        """Of the KV cache, for one request."""
        return -(-tokens // self._memory.capacity.block_size)

    @property
    def most_blocks(self) -> int:
        return self._memory.capacity.most_blocks

    def cache_bytes(self, prompt: Prompt) -> float:
        """What a prompt occupies in the KV cache and the encoder cache."""
        memory = self._memory
        row_bytes = memory.encoder_cache / max(1, memory.capacity.encoder_rows)
        return self.blocks(len(prompt.token_ids)) * memory.block_bytes + prompt.image_tokens * row_bytes

    def _tower_flop(self, view: View) -> int:
        assert self._vision
        tower = self._vision.spec
        patches = tower.rows(*view.size)
        whole = len(tower.whole_view_blocks) if tower.window else tower.layers
        attended = whole * patches + (tower.layers - whole) * min(patches, ((tower.window or 0) * tower.merge) ** 2)
        products = 8 * tower.width + (6 if tower.gated else 4) * tower.mlp_width
        return patches * tower.width * (tower.layers * products + 4 * attended)
