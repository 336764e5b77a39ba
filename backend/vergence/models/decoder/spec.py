"""A decoder's shape, as a family reads it from a config, and the typed layers that one rank makes of it."""

from dataclasses import dataclass, replace

import torch

from vergence_kernels.torch.activation import Activation
from vergence_kernels.torch.paged_attention import Scope

from ...errors import SetupError
from ..linear import PLAIN, Matrix
from ..loading.quantized import Quantization
from ..loading.source import Source
from ..loading.weights import Table, whole
from .attention import AttentionSpec
from .delta_net import DeltaNetSpec
from .experts import ExpertsSpec
from .mlp import MlpSpec
from .names import DecoderNames as DecoderNames
from .names import LayerTables
from .parts import K_SPLITS, FeedForwardSpec, KVCacheSpec, LayerSpec, MixerSpec, Placement, StateSpec, StepSize
from .per_layer_inputs import PerLayerInputsSpec
from .rope import RopeSpec

_VOCABULARY_ALIGNMENT = 16
_STREAM_COPIES = 2 + K_SPLITS  # float32 rows that a layer holds at once: the stream, its norm, and a product's parts
_GATHERED_COPIES = 2 * K_SPLITS  # more, for the parts of all ranks


@dataclass(frozen=True)
class DeltaNetSizes:
    layers: frozenset[int]  # those that have one in place of attention
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int


@dataclass(frozen=True)
class ExpertSizes:
    layers: frozenset[int]  # those that have experts in place of an MLP
    count: int
    top_k: int
    width: int
    normalized: bool
    shared_width: int = 0


@dataclass(frozen=True)
class SlidingLayers:
    """Those whose attention keeps to a window. The decoder's own heads and rotary positions are those of the others."""

    layers: frozenset[int]
    window: int
    kv_heads: int
    head_size: int
    rope: RopeSpec


@dataclass(frozen=True)
class DecoderSpec:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    context: int
    activation: Activation
    eps: float
    tied: bool
    gated: bool = True
    centered_norm: bool = False  # LayerNorm with a bias, not RMSNorm
    unit_offset: bool = False  # an RMSNorm multiplies by 1 + weight
    qkv_bias: bool = False
    output_bias: bool = False  # of attention's last product
    mlp_bias: bool = False
    rope: RopeSpec | None = None  # None: learned positions
    head_norm: bool = False  # queries and keys pass an RMSNorm, head by head
    gated_attention: bool = False
    attention_scale: float | None = None  # in place of 1 / sqrt(head size)
    normed_values: bool = False
    values_from_keys: bool = False  # in the layers without a window
    sliding: SlidingLayers | None = None
    two_way_layers: frozenset[int] = frozenset()  # those in which the tokens of one picture all see each other
    shared_layers: int = 0  # so many at the end read the keys and values of the last earlier layer of their kind
    shared_mlp_width: int = 0  # of those
    per_layer_inputs: PerLayerInputsSpec | None = None
    delta_net: DeltaNetSizes | None = None
    experts: ExpertSizes | None = None
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the model's dtype
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    spare_rows: int = 0  # stored in the embedding and the head beyond `vocabulary`, and never used
    overflows_float16: bool = False  # its published weights are reported to
    quantization: Quantization | None = None

    @property
    def axes(self) -> int:
        return len(self.rope.sections) if self.rope and self.rope.sections else 1


@dataclass(frozen=True)
class Shard:
    """One rank's share of a decoder."""

    width: int
    ranks: int
    layers: tuple[LayerSpec, ...]
    vocabulary: range
    vocabulary_stride: int  # the last rank's share is padded to this for the gather
    per_layer_inputs: PerLayerInputsSpec | None = None

    def token_bytes(self, dtype: torch.dtype, windowed: bool = False) -> int:
        """In the KV cache of the layers without a sliding window, or of those with one."""
        caches = (mixer.cache for mixer, _ in self.layers if isinstance(mixer.cache, KVCacheSpec))
        return sum(cache.token_bytes(dtype) for cache in caches if bool(cache.window) == windowed)

    @property
    def state_bytes(self) -> int:
        """Of one request's recurrent state, or one snapshot of it."""
        return sum(mixer.cache.nbytes for mixer, _ in self.layers if isinstance(mixer.cache, StateSpec))

    def working_bytes(self, step: StepSize) -> int:
        layers = (sum(part.working_bytes(step) for part in layer) for layer in set(self.layers))
        copies = _STREAM_COPIES + (_GATHERED_COPIES if self.ranks > 1 else 0)
        vectors = self.per_layer_inputs.working_bytes(step) if self.per_layer_inputs else 0
        return step.tokens * copies * 4 * self.width + max(layers) + vectors

    def flop(self, tokens: int) -> int:
        """Of the layers, for a prompt of so many tokens."""
        vectors = self.per_layer_inputs.flop(tokens) if self.per_layer_inputs else 0
        return sum(part.flop(tokens) for layer in self.layers for part in layer) + vectors


def shard(spec: DecoderSpec, rank: int, ranks: int, deterministic: bool) -> Shard:
    placement, group = Placement(rank, ranks, deterministic), spec.quantization.group_size if spec.quantization else 1
    attention = AttentionSpec(
        width=spec.width,
        total_heads=spec.heads,
        total_kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        head_norm_eps=spec.eps if spec.head_norm else None,
        unit_offset=spec.unit_offset,
        gated=spec.gated_attention,
        scope=Scope(spec.attention_scale),
        normed_values=spec.normed_values,
        values_from_keys=spec.values_from_keys,
        column_group=group,
        placement=placement,
    )
    mlp = MlpSpec(spec.width, spec.mlp_width, spec.activation, spec.gated, spec.mlp_bias, group, placement)
    if deterministic and ranks > K_SPLITS:
        raise SetupError(
            f"--deterministic cuts each sum into {K_SPLITS} fixed parts, which {ranks} ranks cannot share.",
            f"Use --tp {K_SPLITS} or less, or drop the flag.",
        )
    unit = _VOCABULARY_ALIGNMENT
    stride = spec.vocabulary if ranks == 1 else -(-spec.vocabulary // (unit * ranks)) * unit
    if stride * (ranks - 1) >= spec.vocabulary:
        raise SetupError(f"--tp {ranks} is too many for a vocabulary of {spec.vocabulary} tokens.", "Lower it.")
    vocabulary = range(rank * stride, min((rank + 1) * stride, spec.vocabulary))
    mixers = _attentions(spec, attention) | _delta_nets(spec, group, placement)
    mlps = dict.fromkeys(_shared(spec), replace(mlp, hidden=spec.shared_mlp_width or mlp.hidden)) | _experts(spec, mlp)
    layers = tuple(LayerSpec(mixers[index], mlps.get(index, mlp)) for index in range(spec.layers))
    if spec.quantization and ranks > (most := min(part.most_ranks for layer in layers for part in layer)):
        raise SetupError(
            f"--tp {ranks} would split a quantization group of {group} columns.", f"Use --tp {most} or less."
        )
    return Shard(spec.width, ranks, layers, vocabulary, stride, spec.per_layer_inputs)


def _shared(spec: DecoderSpec) -> range:
    return range(spec.layers - spec.shared_layers, spec.layers)


def _attentions(spec: DecoderSpec, full: AttentionSpec) -> dict[int, MixerSpec]:
    mixers: dict[int, MixerSpec] = {}
    last_of_kind: dict[int, int] = {}
    for index in range(spec.layers):
        own, window = full, 0
        if (sliding := spec.sliding) and index in sliding.layers:
            own = replace(full, total_kv_heads=sliding.kv_heads, head_size=sliding.head_size, values_from_keys=False)
            window = sliding.window
        if index in _shared(spec):
            own = replace(own, reads_layer=last_of_kind[window])
        else:
            last_of_kind[window] = index
        mixers[index] = replace(own, scope=Scope(spec.attention_scale, window, index in spec.two_way_layers))
    return mixers


def _delta_nets(spec: DecoderSpec, group: int, placement: Placement) -> dict[int, MixerSpec]:
    if (sizes := spec.delta_net) is None:
        return {}
    heads = sizes.value_heads, sizes.key_heads, sizes.value_size
    return dict.fromkeys(
        sizes.layers, DeltaNetSpec(*heads, group, placement, spec.width, sizes.key_size, sizes.taps, spec.eps)
    )


def _experts(spec: DecoderSpec, mlp: MlpSpec) -> dict[int, FeedForwardSpec]:
    if (sizes := spec.experts) is None:
        return {}
    each = replace(mlp, hidden=sizes.width)
    return dict.fromkeys(
        sizes.layers, ExpertsSpec(each, sizes.count, sizes.top_k, sizes.normalized, sizes.shared_width)
    )


def decoder_table(spec: DecoderSpec, names: DecoderNames, part: Shard) -> Table:
    def by_vocabulary(theirs: str) -> list[Source]:
        return [Source(f"{theirs}.weight", (spec.vocabulary + spec.spare_rows, spec.width), rows=part.vocabulary)]

    def head(sources: list[Source]) -> Matrix:
        return Matrix(sources, method=spec.quantization.for_head(sources[0]) if spec.quantization else PLAIN)

    embedding = by_vocabulary(names.body + names.embedding)
    table: Table = {"embedding.weight": head(embedding) if spec.tied else embedding}
    if spec.rope is None:
        table |= whole("positions", names.body + names.positions, (spec.context, spec.width), bias=False)
    for index, (mixer, feed_forward) in enumerate(part.layers):
        layer = LayerTables(names, index, spec.width, spec.quantization)
        entries = layer.norm("mixer_norm", names.attention_norm, spec.width, spec.centered_norm) | mixer.table(layer)
        entries |= layer.norm("feed_forward_norm", names.mlp_norm, spec.width, spec.centered_norm)
        for ours, theirs in zip(("mixer", "feed_forward"), names.branch_norms, strict=True):
            entries |= layer.norm(f"{ours}_branch_norm", theirs, spec.width) if theirs else {}
        if names.layer_scale:
            entries["scale"] = [Source(layer.stored(names.layer_scale), (1,), float32=True)]
        entries |= spec.per_layer_inputs.layer_table(layer) if spec.per_layer_inputs else {}
        table |= {f"{index}.{name}": entry for name, entry in (entries | feed_forward.table(layer)).items()}
    if spec.per_layer_inputs:
        table |= spec.per_layer_inputs.table(names.body, spec.vocabulary, part.vocabulary)
    table |= whole("final_norm", names.body + names.final_norm, (spec.width,), spec.centered_norm)
    return table if spec.tied else table | {"head.weight": head(by_vocabulary(names.head))}
