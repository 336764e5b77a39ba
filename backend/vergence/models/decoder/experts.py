"""A mixture of experts as a feed-forward part. Every rank has all the experts, each cut as an MLP would be."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from vergence_kernels.ops import Ops
from vergence_kernels.torch.experts import Routing, scratch_bytes

from ..linear import Matrix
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

    def table(self, layer: LayerTables) -> Table:
        own, layout = layer.stored(layer.names.experts), layer.names.expert_layout
        width, hidden = self.each.width, self.each.hidden
        router = [Source(f"{own}.gate.weight", (self.count, width))]
        if layout is ExpertLayout.ONE_BY_ONE:
            experts = [self._mlp(f"{own}.experts.{index}", hidden) for index in range(self.count)]
        else:
            experts = [self._fused(f"{own}.experts", layout is ExpertLayout.FUSED_TRANSPOSED)]
        if self.shared_hidden:
            router.append(Source(f"{own}.shared_expert_gate.weight", (1, width)))
            starts = range(0, self.shared_hidden, hidden)
            experts += [self._mlp(f"{own}.shared_expert", self.shared_hidden, start) for start in starts]
        gates, ups, downs = map(list, zip(*experts, strict=True))
        return {
            "router.weight": Matrix(router),
            "experts_in.weight": Matrix(gates + ups, gated=True),
            "experts_out.weight": Matrix(downs),
        }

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

    def forward(self, stream: ResidualStream, record_routes: Callable[[Tensor], None] | None) -> None:
        routing, each, grouped = self.spec.routing, self.spec.each, self.input.products.experts
        experts = self.input.weight, self.output.weight, each.activation
        if fused := stream.one_row(self.input):
            logits = fused.experts_add(stream.values, stream.norm, self.router.weight, routing, *experts)
            stream.advance()
        else:
            assert grouped
            logits = self.router.logits(x := stream.normed())
            stream.add_k_splits(grouped(x, self.ops.route(logits, routing), *experts, each.split_bounds))
        if record_routes:
            record_routes(self.ops.route(logits, routing).ids[:, : routing.top_k])
