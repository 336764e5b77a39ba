"""VITA's speech decoder: a small Llama that reads a sentence's embeddings and writes the codec's codes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vergence_kernels.torch.matmul import library_linear
from vergence_kernels.torch.norm import Norm, add_norm
from vergence_kernels.torch.rotary import rotate_and_cache

from ..errors import NotFinite
from ..models.layers import Recorder, linear
from ..models.loading.weights import Source, Table, Weights, whole

MOST_CODES = 1000  # for one sentence, as in the published code
_MOST_ROWS = 1024  # of a sentence, which sentences.py keeps short
_EPS, _ROPE_THETA = 1e-6, 10_000.0
_OPENING, _START, _END, _MARKS = 0, 1, 2, 4  # the ids after the codec's own


@dataclass(frozen=True)
class SpeechDecoderSpec:
    layers: int
    width: int
    heads: int
    mlp_width: int
    codes: int

    @property
    def stacks(self) -> dict[str, int]:
        """The blocks that only read the text, and those that go on to write codes."""
        return {"layers_pre_nn": self.layers // 2, "layers": self.layers}

    @property
    def working_bytes(self) -> int:
        cache = 2 * self.layers * (_MOST_ROWS + MOST_CODES) * self.width
        return 4 * (cache + _MOST_ROWS * (12 * self.width + 4 * self.mlp_width))

    def table(self) -> Table:
        width, ids = self.width, self.codes + _MARKS
        table = whole("embedding", "embedding", (ids, width), bias=False)
        table |= whole("norm", "norm", (width,), bias=False) | whole("head", "out_fnn", (ids, width), bias=True)
        parts: dict[str, tuple[list[str], tuple[int, ...]]] = {
            "attention_norm": (["input_layernorm"], (width,)),
            "qkv": ([f"self_attn.{x}_proj" for x in "qkv"], (width, width)),
            "attention_out": (["self_attn.o_proj"], (width, width)),
            "mlp_norm": (["post_attention_layernorm"], (width,)),
            "mlp_in": (["mlp.gate_proj", "mlp.up_proj"], (self.mlp_width, width)),
            "mlp_out": (["mlp.down_proj"], (width, self.mlp_width)),
        }
        for block in (f"{stack}.{index}" for stack, count in self.stacks.items() for index in range(count)):
            for ours, (theirs, shape) in parts.items():
                table[f"{block}.{ours}"] = [Source(f"{block}.{name}.weight", shape) for name in theirs]
        return table


class SpeechDecoder:
    def __init__(self, spec: SpeechDecoderSpec, weights: Weights) -> None:
        self.spec, self._weights, self._embedding = spec, weights, weights["embedding.weight"]
        self._size = spec.width // spec.heads
        self._frequencies = (1 / _ROPE_THETA ** (torch.arange(0, self._size, 2) / self._size)).to(self._embedding)

    def codes(
        self, text: Tensor, most: int, top_k: int, chance: np.random.Generator, record: Recorder | None = None
    ) -> Iterator[int]:
        """`text` holds the language model's embedding of each token, which makes several of our narrower rows."""
        spec, embedding = self.spec, self._embedding
        rows = text.to(embedding, copy=True).view(-1, spec.width)
        places = torch.arange(len(rows) + 1 + most, device=rows.device)
        angles = places[:, None] * self._frequencies
        cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
        cache = rows.new_empty(spec.layers, 2, spec.heads, len(places), self._size)
        self._run("layers_pre_nn", rows, 0, cos_sin, cache)
        if record:
            record("text", rows)
        self._run("layers", torch.cat((embedding[spec.codes + _OPENING, None], rows)), 0, cos_sin, cache)

        # The published code can also draw the other marks, and then fails, since the codec has no sound for them.
        allowed, code = np.array([*range(spec.codes), spec.codes + _END]), spec.codes + _START
        for place in range(len(rows) + 1, len(places)):
            row = embedding[code, None].clone()
            self._run("layers", row, place, cos_sin, cache)
            logits = library_linear(self._normed(row, "norm.weight"), *linear(self._weights, "head"))[0].cpu()
            if record:
                record("logits", logits)
            if not np.isfinite(scores := logits.numpy()[allowed]).all():
                raise NotFinite("The speech decoder's logits are not finite, so its weights are probably damaged.")
            best = np.argsort(-scores, kind="stable")[:top_k]
            code = int(allowed[best[np.argmax(scores[best] + chance.gumbel(size=top_k))]])
            if code >= spec.codes:
                return
            yield code

    def _run(self, stack: str, rows: Tensor, start: int, cos_sin: Tensor, cache: Tensor) -> None:
        """Works on `rows` in place. They attend to all before them and to each other, in both directions."""
        heads, stop, weights = self.spec.heads, start + len(rows), self._weights
        for index in range(self.spec.stacks[stack]):
            block = f"{stack}.{index}."
            x = library_linear(self._normed(rows, block + "attention_norm"), weights[block + "qkv"])
            rotate_and_cache(x := x.unflatten(1, (3 * heads, -1)), heads, cos_sin[start:stop])
            qkv = x.unflatten(1, (3, heads)).permute(1, 2, 0, 3)
            cache[index, :, :, start:stop] = qkv[1:]
            x = F.scaled_dot_product_attention(qkv[:1], *cache[index, :, None, :, :stop])
            rows += library_linear(x[0].transpose(0, 1).flatten(1), weights[block + "attention_out"])
            x = library_linear(self._normed(rows, block + "mlp_norm"), weights[block + "mlp_in"], None, "silu", True)
            rows += library_linear(x, weights[block + "mlp_out"])

    def _normed(self, rows: Tensor, name: str) -> Tensor:
        return add_norm(rows, Norm(self._weights[name], None, _EPS, centered=False))
