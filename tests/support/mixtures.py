"""A mixture of experts on random numbers, with its results in float64, for the Triton and the C kernels' tests."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from support.accuracy import DEVICE, assert_as_accurate, randn
from support.kernels import random_levels
from vergence_kernels.torch import experts
from vergence_kernels.torch.experts import Routes, Routing
from vergence_kernels.torch.quantized import pack

ROUTINGS = [Routing(256, 8, True, 1), Routing(128, 8, True), Routing(5, 2, False, 2), Routing(3, 3, False)]


def exact_routes(logits, routing):
    weights, ids = logits[:, : routing.experts].double().softmax(1).topk(routing.top_k)
    weights = weights / weights.sum(1, keepdim=True) if routing.normalized else weights
    shared = routing.experts + torch.arange(routing.shared, device=DEVICE).expand(len(ids), -1)
    return Routes(torch.cat((ids, shared), 1), torch.cat((weights, logits[:, -1:].double().sigmoid() + 0 * shared), 1))


def assert_routes(route, routing, rows):
    logits = randn(rows, routing.experts + bool(routing.shared), dtype=torch.float32, scale=3)
    ours, pytorch, exact = (function(logits, routing) for function in (route, experts.route, exact_routes))
    assert ours.ids.dtype == torch.int32
    assert ours.ids.tolist() == pytorch.ids.tolist() == exact.ids.tolist()
    assert_as_accurate(ours.weights, pytorch.weights, exact.weights)
    ties = (logits[:3] / 4).round()  # with zeros of either sign
    assert torch.equal(route(ties, routing).ids, experts.route(ties, routing).ids)
    logits[0], logits[1], logits[2, ::2] = -torch.nan, -torch.inf, torch.nan  # as padding may be
    for ids in route(logits[:3], routing).ids.tolist():
        assert len(set(ids) & set(range(routing.experts + routing.shared))) == routing.choices


class Mixture:
    def __init__(self, routing, rows, width, hidden, dtype):
        count, self.x = routing.experts + routing.shared, randn(rows, width, dtype=dtype)
        self.inputs = randn(2 * count * hidden, width, dtype=dtype, scale=width**-0.5)
        self.outputs = randn(count * width, hidden, dtype=dtype, scale=hidden**-0.5)
        logits = randn(rows, routing.experts + bool(routing.shared), dtype=torch.float32)
        logits[:, 1], logits[:, 2] = -99, logits[:, 2] + 2  # one expert is idle, and one is crowded
        self.routes = experts.route(logits, routing)

    def quantize(self, kind, group_size):
        """Draws quantized weights, for which the plain ones then stand."""
        (into, self.inputs), (out_of, self.outputs) = (
            random_levels(kind, *weight.shape, group_size) for weight in (self.inputs, self.outputs)
        )
        return pack(into), pack(out_of)

    def exact(self, x, routes, split_bounds):
        (rows, width), hidden = x.shape, self.outputs.shape[1]
        out = torch.zeros(len(split_bounds) - 1, rows, width, dtype=torch.float64, device=DEVICE)
        matrices = zip(*self.inputs.view(2, -1, hidden, width), self.outputs.split(width), strict=True)
        for expert, (gate, up, down) in enumerate(matrices):
            share = (routes.weights.double() * (routes.ids == expert)).sum(1, keepdim=True)
            activated = F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T) * share
            out += torch.stack([activated[:, a:b] @ down[:, a:b].double().T for a, b in pairwise(split_bounds)])
        return out

    def run(self, kernel, split_bounds, rows=slice(None), columns=slice(None)):
        """For some rows, on a rank that has some of each expert's columns."""
        inputs = self.inputs.unflatten(0, (-1, self.outputs.shape[1]))[:, columns].flatten(0, 1).contiguous()
        routes = Routes(*(part[rows].clone() for part in self.routes))
        return kernel(self.x[rows].clone(), routes, inputs, self.outputs[:, columns].contiguous(), "silu", split_bounds)

    def assert_accurate(self, kernel, split_bounds):
        reference = experts.experts if len(split_bounds) > 2 else experts.library_experts
        ours, pytorch = (self.run(function, split_bounds) for function in (kernel, reference))
        exact = self.exact(self.x, self.routes, split_bounds)
        assert ours.dtype == torch.float32
        assert_as_accurate(ours.to(self.x.dtype), pytorch.to(self.x.dtype), exact)

    def assert_same_bits_however_cut(self, kernel):
        hidden = self.outputs.shape[1]
        whole = self.run(kernel, (0, hidden // 4, hidden // 2, hidden))
        for rows in (slice(7, 8), slice(3, 20)):
            assert torch.equal(self.run(kernel, (0, hidden // 4, hidden // 2, hidden), rows), whole[:, rows])
        rest = hidden - hidden // 2
        last_rank = self.run(kernel, (0, rest, rest), slice(2, 5), slice(hidden // 2, None))
        assert torch.equal(last_rank[0], whole[2, 2:5])
        assert not last_rank[1].any()
