"""What a checkpoint calls a decoder's tensors, and the table entries that a layer makes of them."""

from dataclasses import dataclass
from enum import Enum, auto

from ...errors import SetupError
from ..linear import PLAIN, Matrix
from ..loading.quantized import Quantization
from ..loading.source import Source
from ..loading.weights import Table, whole


class ExpertLayout(Enum):
    ONE_BY_ONE = auto()  # experts.0.gate_proj.weight, and so on
    FUSED = auto()  # experts.gate_up_proj and experts.down_proj, each [experts, outputs, inputs]
    FUSED_TRANSPOSED = auto()  # the same as [experts, inputs, outputs]


@dataclass(frozen=True)
class DecoderNames:
    """The defaults are Llama's. Names from `attention_norm` on are inside a layer."""

    body: str
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    positions: str = ""
    final_norm: str = "norm"
    layers: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one fused tensor
    qkv_by_group: bool = False  # the fused tensor holds, for each KV head in turn, its queries, its key and its value
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    branch_norms: tuple[str, str] = ("", "")  # after attention and after the MLP, in a model that has such
    layer_scale: str = ""
    delta_net: str = "linear_attn"
    experts: str = "mlp"
    expert_layout: ExpertLayout = ExpertLayout.ONE_BY_ONE
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]


@dataclass(frozen=True)
class LayerTables:
    """Writes the entries of one layer. `theirs` is a name inside the layer, and `ours` what the part loads."""

    names: DecoderNames
    index: int
    width: int
    quantization: Quantization | None

    def norm(self, ours: str, theirs: str, size: int, bias: bool = False) -> Table:
        return whole(ours, self.stored(theirs), (size,), bias)

    def column_parallel(
        self, ours: str, pieces: list[tuple[str, int, range]], bias: bool, gated: bool = False
    ) -> Table:
        """Ranks share the outputs. A piece is a stored matrix, its number of outputs, and this rank's."""
        table = self._matrix(ours, [self._source(name, (size, self.width), rows) for name, size, rows in pieces], gated)
        if bias:
            table[f"{ours}.bias"] = [Source(f"{self.stored(name)}.bias", (size,), rows) for name, size, rows in pieces]
        return table

    def row_parallel(self, ours: str, theirs: str, inputs: int, columns: range, bias: bool) -> Table:
        """Ranks share the inputs, and add up their products."""
        table = self._matrix(ours, [self._source(theirs, (self.width, inputs), None, columns)])
        if bias:
            table[f"{ours}.bias"] = [Source(f"{self.stored(theirs)}.bias", (self.width,))]
        return table

    def is_quantized(self, source: Source) -> bool:
        return bool(self.quantization and self.quantization.covers(source))

    def matrix(self, sources: list[Source], gated: bool = False) -> Matrix:
        by_kind = {self.is_quantized(source): source.name.removesuffix(".weight") for source in reversed(sources)}
        if len(by_kind) > 1:
            cause = f"The checkpoint leaves {by_kind[False]} unquantized but not {by_kind[True]}"
            raise SetupError(f"{cause}, and the two run as one matrix.", "Quantize both or neither.")
        return Matrix(sources, gated, self.quantization if self.quantization and True in by_kind else PLAIN)

    def stored(self, name: str) -> str:
        return f"{self.names.body}{self.names.layers}.{self.index}.{name}"

    def _source(self, theirs: str, shape: tuple[int, int], rows: range | None, columns: range | None = None) -> Source:
        transposed = self.names.transposed
        return Source(f"{self.stored(theirs)}.weight", shape[::-1] if transposed else shape, rows, columns, transposed)

    def _matrix(self, ours: str, sources: list[Source], gated: bool = False) -> Table:
        return {f"{ours}.weight": self.matrix(sources, gated)}
