"""Float64 references and inputs that the tests of the Triton and the C kernels share."""

import torch
import torch.nn.functional as F

from support.accuracy import DEVICE, assert_as_accurate, randn
from vergence_kernels.torch import activation, norm, rotary
from vergence_kernels.torch.paged_attention import CAUSAL, Extent, Grouping, PagedBatch, Scope
from vergence_kernels.torch.quantized import Levels

EXACT = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    None: lambda x: x,
}


def exact_activation(x, kind, gated):
    if not gated:
        return EXACT[kind](x)
    gate, up = x.chunk(2, -1)
    return EXACT[kind](gate) * up


def exact_attention(q, k, v, causal):
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / q.shape[-1] ** 0.5
    if causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=bool).tril(len(k) - len(q)), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.double())


def exact_rotation(qkv, heads, cos_sin, slot_mapping, head_norm):
    """The rotated heads, and a cache with twice as many slots as tokens. The last token is padding."""
    (tokens, _, size), kv_heads = qkv.shape, (qkv.shape[1] - heads) // 2
    exact = qkv.double()
    if head_norm:
        for some, weight in zip((exact[:, :heads], exact[:, heads:-kv_heads]), head_norm, strict=False):
            some.copy_(F.rms_norm(some, (size,), weight.double() + head_norm.unit_offset, 1e-6))
        if head_norm.of_values:
            exact[:, -kv_heads:] = F.rms_norm(exact[:, -kv_heads:], (size,), None, 1e-6)
    turning = exact[:, :-kv_heads, : cos_sin.shape[1]]
    turned = torch.complex(*turning.chunk(2, -1)) * torch.complex(*cos_sin.double().chunk(2, -1))[:, None]
    turning.copy_(torch.cat((turned.real, turned.imag), -1))
    exact_cache = exact.new_zeros(2, 2 * tokens, kv_heads, size)
    exact_cache[0, slot_mapping[:-1]], exact_cache[1, slot_mapping[:-1]] = exact[:-1, heads:].chunk(2, 1)
    return exact, exact_cache


def assert_gated_heads(rotate_and_cache, sigmoid_gate, dtype, tokens, size, rotary_size):
    """As in Qwen3.5: gates follow the heads in each row, norms multiply by 1 + weight, and part of a head turns.

    Where all of it does, values are normed too, as in Gemma 4.
    """
    projected, angles = randn(tokens, 12, size, dtype=dtype), randn(tokens, rotary_size // 2, dtype=torch.float32)
    cos_sin, slots = torch.cat((angles.cos(), angles.sin()), -1), torch.arange(tokens, device=DEVICE).int()
    slots[-1] = -1
    head_norm = rotary.HeadNorm(
        *randn(2, size, dtype=dtype, scale=0.3), 1e-6, unit_offset=True, of_values=rotary_size == size
    )
    exact, exact_cache = exact_rotation(projected[:, :8], 4, cos_sin, slots, head_norm)
    rows, caches = [projected.clone() for _ in "ab"], [torch.zeros_like(exact_cache, dtype=dtype) for _ in "ab"]
    for function, row, cache in zip((rotate_and_cache, rotary.rotate_and_cache), rows, caches, strict=True):
        function(row[:, :8], 4, cos_sin, cache, slots, head_norm)
    assert_as_accurate(*rows, torch.cat((exact, projected[:, 8:]), 1))
    assert_as_accurate(*caches, exact_cache)
    x, gates = randn(tokens, 4 * size, dtype=dtype), (5 * projected)[:, 8:].flatten(1)
    assert_as_accurate(sigmoid_gate(x, gates), activation.sigmoid_gate(x, gates), x * gates.double().sigmoid())


def assert_add_norm(module, dtype, centered, k_splits, scaled, rows, width, unit_offset=False):
    weight, bias = 1 + randn(width, dtype=dtype, scale=0.1), randn(width, dtype=dtype) if centered else None
    # The decoder keeps a float32 residual and gets float32 k-splits; a vision tower stays in its own dtype.
    stream = torch.float32 if k_splits == 4 else dtype
    residual = randn(rows, width, dtype=stream) + 0.5
    branch = randn(k_splits, rows, width, dtype=stream) if k_splits else None
    scale = randn(width, dtype=stream) if scaled else None
    added = branch.double().sum(0) + (bias.double() if centered else 0) if k_splits else 0
    total = residual.double() + added * (scale.double() if scaled else 1)
    if centered:
        exact = F.layer_norm(total, (width,), weight.double(), bias.double(), 1e-6)
    else:
        exact = F.rms_norm(total, (width,), weight.double() + unit_offset, 1e-6)
    ours, theirs = residual.clone(), residual.clone()
    arguments = (norm.Norm(weight, bias, 1e-6, centered, unit_offset), branch, bias, scale)
    assert_as_accurate(module.add_norm(ours, *arguments), norm.add_norm(theirs, *arguments), exact)
    assert_as_accurate(ours, theirs, total)


def assert_norms_a_branch_and_scales_the_sum(module, dtype, rows, width):
    residual, branch = randn(rows, width, dtype=torch.float32), randn(2, rows, width, dtype=torch.float32, scale=40)
    after, before = (norm.Norm(randn(width, dtype=dtype, scale=0.3), None, 1e-6, False, True) for _ in "ab")
    scale = torch.tensor([0.7], device=DEVICE)
    total = (residual + F.rms_norm(branch.double().sum(0), (width,), before.weight.double() + 1, 1e-6)) * scale
    streams = residual.clone(), residual.clone()
    results = [
        m.add_norm(x, after, branch, None, None, None, before, scale)
        for m, x in zip((module, norm), streams, strict=True)
    ]
    assert_as_accurate(*results, F.rms_norm(total, (width,), after.weight.double() + 1, 1e-6))
    assert_as_accurate(*streams, total)


def assert_keeps_to_its_scope(attention, pytorch, dtype, size, length, window, same_bits):
    """Slots behind the window hold NaN, and a picture's 30 tokens lie in the last chunk."""
    paged, chunk, at = Paged([length], 4, 1, size, dtype, 16), length - 70, torch.arange(length, device=DEVICE)
    ahead = torch.where((at >= length - 50) & (at < length - 20), length - 21 - at, 0).int()
    scope, (q, k, v) = Scope(0.7 / size**0.5, window, True), paged.qkv[0].double().split([4, 1, 1], 1)
    visible = (at <= (at + ahead)[:, None]) & (at > at[:, None] - (window or length))
    scores = (torch.einsum("qhd,kd->hqk", q, k[:, 0]) * scope.scale).masked_fill(~visible, -torch.inf)
    exact = torch.einsum("hqk,kd->qhd", scores.softmax(-1), v[:, 0])

    def attended(start, stop):
        ours, theirs = (paged.run(f, [(0, start, stop)], Grouping(4), scope, ahead)[0] for f in (attention, pytorch))
        assert_as_accurate(ours, theirs, exact[start:stop])
        return ours

    whole = attended(0, length)
    for start in (chunk, length - 1):
        passed = at[: start - window + 1 if window else 0]
        paged.cache[:, paged.blocks[passed // 16] * 16 + passed % 16] = torch.nan
        assert torch.equal(attended(start, length), whole[start:]) or not same_bits


class Paged:
    """Sequences scattered over a cache whose unused slots hold NaN."""

    def __init__(self, lengths, heads, kv_heads, size, dtype, block_size):
        self.heads, self.block_size = heads, block_size
        counts = [-(-length // block_size) for length in lengths]
        self.blocks = torch.randperm(sum(counts) + 2, device=DEVICE)[: sum(counts)].int()
        self.first_blocks = [sum(counts[:index]) for index in range(len(counts))]
        self.qkv = [randn(length, heads + 2 * kv_heads, size, dtype=dtype) for length in lengths]
        self.cache = torch.full((2, (sum(counts) + 2) * block_size, kv_heads, size), torch.nan).to(DEVICE, dtype)
        for qkv, first in zip(self.qkv, self.first_blocks, strict=True):
            position = torch.arange(len(qkv), device=DEVICE)
            slot_mapping = self.blocks[first + position // block_size] * block_size + position % block_size
            self.cache[0, slot_mapping], self.cache[1, slot_mapping] = qkv[:, heads:].chunk(2, 1)

    def run(self, attention, spans, grouping, scope=CAUSAL, ahead=None):
        """Attends for the tokens `start:stop` of each (sequence, start, stop)."""
        extents, row = [], 0
        for index, start, stop in spans:
            extents.append(Extent(row, stop - start, stop, self.first_blocks[index]))
            row += stop - start
        table = torch.tensor(extents, dtype=torch.int32, device=DEVICE)
        decodes = sum(extent.queries == 1 for extent in extents)
        ahead = None if ahead is None else torch.cat([ahead[start:stop] for _, start, stop in spans])
        longest = max(extent.length for extent in extents)
        batch = PagedBatch(extents, table, self.blocks, self.block_size, decodes, longest, ahead)
        qkv = torch.cat([self.qkv[index][start:stop] for index, start, stop in spans])
        return attention(qkv, self.heads, self.cache, batch, grouping, scope).split([e.queries for e in extents])


def random_levels(kind, rows, depth, group_size):
    """A quantized matrix with every level in it, and what it stands for in float64."""
    shape = (rows, depth // group_size)
    levels = torch.randint(16 if kind == "int4" else 256, (*shape, group_size), device=DEVICE).byte()
    scales, zeros = randn(*shape, dtype=torch.float16, scale=0.15 * depth**-0.5).float(), None
    if kind == "int4":
        zeros = torch.randint(16, shape, device=DEVICE)
    else:  # two of FP8's bytes are NaN
        levels = (
            levels.view(torch.int8)
            if kind == "int8"
            else levels.where(levels % 128 != 127, 0).view(torch.float8_e4m3fn)
        )
        scales = scales / 16
    exact = (levels.double() - (0 if zeros is None else zeros[..., None])) * scales.double()[..., None]
    return Levels(levels, scales, zeros), exact.flatten(1)


def assert_same_when_overlapped(layers, residual):
    """`layers(after_each)` leaves the same `residual` from a CUDA graph as with a wait after each kernel."""
    layers(torch.cuda.synchronize)
    expected, graph = residual.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layers(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(residual, expected)
