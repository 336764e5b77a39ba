"""A mixture of experts as a feed-forward part. Every rank has all the experts, each cut as an MLP would be."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.experts import Routes, Routing, scratch_bytes

from ..linear import Matrix, Projection
from ..loading.source import Source
from ..loading.weights import Table, Weights
from .mlp import MlpSpec
from .names import ExpertLayout, LayerTables
from .parts import StepSize
from .residual import ResidualStream

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class ExpertsSpec:
    each: MlpSpec
    count: int
    top_k: int
    normalized: bool  # the chosen experts' weights add up to 1
    shared_hidden: int  # of an expert that every token takes, or 0

    @functools.cached_property
    def routing(self) -> Routing:
        """The shared expert runs as one or more of the others' size, the last of them filled up with zeros."""
        return Routing(self.count, self.top_k, self.normalized, -(-self.shared_hidden // self.each.hidden))

    @property
    def most_ranks(self) -> int:
        return self.each.most_ranks

    def table(self, layer: LayerTables) -> Table:
        own, layout = layer.stored(layer.names.experts), layer.names.expert_layout
        width, hidden = self.each.width, self.each.hidden
        router = [Source(f"{own}.gate.weight", (self.count, width))]
        if layout is ExpertLayout.ONE_BY_ONE:
            experts = [self._mlp(f"{own}.experts.{index}", hidden) for index in range(self.count)]
        else:
            experts = [self._fused(f"{own}.experts", layout is ExpertLayout.FUSED_TRANSPOSED)]
        groups = {"experts": experts}
        if self.shared_hidden:
            router.append(Source(f"{own}.shared_expert_gate.weight", (1, width)))
            starts = range(0, self.shared_hidden, hidden)
            shared = [self._mlp(f"{own}.shared_expert", self.shared_hidden, start) for start in starts]
            alike = layer.is_quantized(shared[0][0]) == layer.is_quantized(experts[0][0])
            groups = {"experts": experts + shared} if alike else {"experts": experts, "shared": shared}
        table: Table = {"router.weight": Matrix(router)}
        for name, group in groups.items():
            gates, ups, downs = map(list, zip(*group, strict=True))
            for end, matrix in (("in", layer.matrix(gates + ups, True)), ("out", layer.matrix(downs))):
                table[f"{name}_{end}.weight"] = replace(matrix, of_experts=True)
        return table

    def working_bytes(self, step: StepSize) -> int:
        return scratch_bytes(step.tokens, self.routing, self.each.width, len(self.each.columns), step.dtype, step.fused)

    def flop(self, tokens: int) -> int:
        return self.routing.choices * self.each.flop(tokens) + 2 * tokens * self.each.width * self.count

    def unread_parameters(self, tokens: int) -> float:
        """Those of the experts that none of so many tokens chooses, if they choose evenly."""
        return self.count * (1 - self.top_k / self.count) ** tokens * 3 * self.each.width * len(self.each.columns)

    def build(self, weights: Weights, ops: Ops) -> "Experts":
        return Experts(self, weights, ops)

    def _mlp(self, name: str, hidden: int, start: int = 0) -> list[Source]:
        (gate, up, down), width = (f"{name}.{one}.weight" for one in _PROJECTIONS), self.each.width
        share = self._share(start)
        return [
            *(Source(one, (hidden, width), share) for one in (gate, up)),
            Source(down, (width, hidden), None, share),
        ]

    def _fused(self, name: str, transposed: bool) -> list[Source]:
        def source(tensor: str, shape: tuple[int, int], rows: range | None, columns: range | None) -> Source:
            stored = (self.count, *(shape[::-1] if transposed else shape))
            return Source(f"{name}.{tensor}", stored, rows, columns, transposed, stacked=True)

        width, hidden = self.each.width, self.each.hidden
        halves = [source("gate_up_proj", (2 * hidden, width), self._share(start), None) for start in (0, hidden)]
        return [*halves, source("down_proj", (width, hidden), None, self.each.columns)]

    def _share(self, start: int) -> range:
        return range(start + self.each.columns.start, start + self.each.columns.stop)


class Experts:
    def __init__(self, spec: ExpertsSpec, weights: Weights, ops: Ops) -> None:
        self.spec, self.ops, self.router = spec, ops, weights.projection("router", ops)
        self.input, self.output = weights.projection("experts_in", ops), weights.projection("experts_out", ops)
        self.shared = None  # the shared expert's matrices, if only it or only the others are quantized
        if "shared_in.weight" in weights.matrices:
            self.shared = weights.projection("shared_in", ops), weights.projection("shared_out", ops)

    def forward(self, stream: ResidualStream, record_routes: Callable[[Tensor], None] | None) -> None:
        routing = self.spec.routing
        if not self.shared and (fused := stream.one_row(self.input)):
            experts = self.input.weight, self.output.weight, self.spec.each.activation
            logits = fused.experts_add(stream.values, stream.norm, self.router.weight, routing, *experts)
            stream.advance()
        else:
            logits = self.router.logits(x := stream.normed())
            stream.add_k_splits(self._mix(x, self.ops.route(logits, routing)))
        if record_routes:
            record_routes(self.ops.route(logits, routing).ids[:, : routing.top_k])

    def _mix(self, x: Tensor, routes: Routes) -> Tensor:
        def mix(ids: Tensor, shares: Tensor, into: Projection, out_of: Projection) -> Tensor:
            grouped, own = into.products.experts, Routes(ids.contiguous(), shares.contiguous())
            assert grouped
            return grouped(x, own, into.weight, out_of.weight, spec.each.activation, spec.each.split_bounds)

        spec = self.spec
        if not self.shared:
            return mix(*routes, self.input, self.output)
        (ids, last_ids), (shares, last_shares) = (one.tensor_split([spec.top_k], 1) for one in routes)
        return mix(ids, shares, self.input, self.output) + mix(last_ids - spec.count, last_shares, *self.shared)
