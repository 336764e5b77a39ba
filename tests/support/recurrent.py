"""A gated delta net on random numbers, with its results in float64, for the tests of the Triton and the C kernels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from support.accuracy import DEVICE, randn
from vergence_kernels.torch import delta_net
from vergence_kernels.torch.delta_net import CONTINUED, FRESH, DeltaNet, DeltaShape, StateSlots
from vergence_kernels.torch.paged_attention import Extent, Grouping, PagedBatch

PUBLISHED = DeltaShape(16, 32, 128, 128, 4, Grouping(2))
RAGGED = DeltaShape(2, 2, 24, 40, 4, Grouping(3, offset=2))


class Span(NamedTuple):
    """Some tokens of the one text. `targets` has a slot for each length after which the state is stored."""

    start: int
    stop: int
    source: int
    targets: dict[int, int]


class Recurrent:
    def __init__(self, shape, tokens, dtype):
        self.projected, heads = randn(tokens, sum(shape.columns), dtype=dtype), shape.value_heads
        convolution = randn(sum(shape.columns[:3]), shape.taps, dtype=dtype, scale=0.5)
        a_log = torch.linspace(-5, 1.5, heads, device=DEVICE)  # memories from hundreds of tokens down to none
        dt_bias, gains = (randn(size, dtype=torch.float32, scale=0.3) for size in (heads, shape.value_size))
        self.net = DeltaNet(shape, convolution, a_log, dt_bias, 1 + gains, 1e-6)

    def exact(self):
        shape, convolution, a_log, dt_bias, gains, eps = self.net
        channels, z, b, a = self.projected.double().split([len(convolution), *shape.columns[3:]], 1)
        padded = F.pad(channels.T, (shape.taps - 1, 0))
        q, k, v = F.silu((padded.unfold(1, shape.taps, 1) * convolution[:, None]).sum(2)).T.split(shape.columns[:3], 1)
        owners = [(head + shape.grouping.offset) // shape.grouping.size for head in range(shape.value_heads)]
        q, k = (x.unflatten(1, (-1, shape.key_size))[:, owners] for x in (q, k))
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        decays, strengths = torch.exp(-a_log.double().exp() * F.softplus(a + dt_bias)), b.sigmoid()
        v, matrix, reads = v.unflatten(1, (len(owners), -1)), 0 * k[0, :, :, None], []
        for query, key, value, decay, strength in zip(q, k, v, decays, strengths, strict=True):
            matrix = decay[:, None, None] * matrix
            matrix = matrix + (strength[:, None] * key)[:, :, None] * (value[:, None] - key[:, None] @ matrix)
            reads.append(query[:, None] @ matrix / shape.key_size**0.5)
        return F.rms_norm(torch.stack(reads), gains.shape, gains.double(), eps).flatten(1) * F.silu(z)

    def run(self, kernel, steps, token_by_token=False, padding=0):
        """The rows of every span of every step. Slots that were never written hold NaN, and lie apart."""
        states, results = torch.full((8, 2, *self.net.shape.state), torch.nan, device=DEVICE)[:, 1], []
        for spans in steps:
            projected = torch.cat([self.projected[span.start : span.stop] for span in spans])
            arguments = lay_out(spans, token_by_token, padding)
            out = kernel(F.pad(projected, (0, 0, 0, padding), value=torch.nan), self.net, states, *arguments)
            results += out[: len(projected)].split([span.stop - span.start for span in spans])
        return results

    def assert_accurate(self, kernel, steps, **options):
        results = (torch.cat(self.run(function, steps, **options)) for function in (kernel, delta_net.delta_net))
        assert_rows_as_accurate(*results, rows_of(steps, self.exact()))

    def assert_same_bits_however_cut(self, kernel, steps):
        """Into steps, and between ranks: the second has all but the first value head."""
        (whole,) = self.run(kernel, [[Span(0, len(self.projected), FRESH, {})]])
        for span, part in zip([span for spans in steps for span in spans], self.run(kernel, steps), strict=True):
            assert torch.equal(part, whole[span.start : span.stop]), span
        shape, convolution, a_log, dt_bias, *norm = self.net
        keys, offset = divmod(shape.grouping.offset + 1, shape.grouping.size)
        dropped = [keys * shape.key_size] * 2 + [shape.value_size] * 2 + [1, 1]
        spans = torch.arange(sum(shape.columns), device=DEVICE).split(shape.columns)
        columns = [span[first:] for span, first in zip(spans, dropped, strict=True)]
        shape = DeltaShape(shape.key_heads - keys, len(a_log) - 1, *shape[2:5], Grouping(shape.grouping.size, offset))
        self.net = DeltaNet(shape, convolution[torch.cat(columns[:3])], a_log[1:].clone(), dt_bias[1:].clone(), *norm)
        self.projected = self.projected[:, torch.cat(columns)]
        assert torch.equal(self.run(kernel, [[Span(0, len(whole), FRESH, {})]])[0], whole[:, shape.value_size :])


def assert_rows_as_accurate(kernel, reference, exact):
    """`assert_as_accurate` for the mean row. The worst one is a matter of chance, even between two right versions:
    where a query nearly misses the keys, the norm magnifies what rounding left of it.
    """
    assert (kernel.shape, kernel.dtype) == (reference.shape, reference.dtype)
    ours, theirs = ((result - exact).norm(dim=1) / exact.norm(dim=1) for result in (kernel, reference))
    unit = torch.finfo(kernel.dtype).eps
    assert theirs.mean() <= 8 * unit, "the reference itself is wrong"
    assert ours.mean() <= 2 * theirs.mean() + unit
    assert ours.max() <= 8 * theirs.max()


def rows_of(steps, whole):
    return torch.cat([whole[span.start : span.stop] for spans in steps for span in spans])


def lay_out(spans, token_by_token=False, padding=0):
    """The state slots and the batch, padded as for a graph."""
    sources, targets, extents = [], [], []
    for start, stop, source, stored in spans:
        extents.append(Extent(len(sources), stop - start, stop, 0))
        sources += [source] + [CONTINUED] * (stop - start - 1)
        targets += [stored.get(length, -1) for length in range(start + 1, stop + 1)]
    if token_by_token:
        extents = [Extent(row, 1, 1, 0) for row in range(len(sources) + padding)]
    elif padding:
        extents.append(Extent(0, 0, 0, 0))
    table, *slots = (
        torch.tensor(x, dtype=torch.int32, device=DEVICE)
        for x in (extents, sources + [-1] * padding, targets + [-1] * padding)
    )
    return StateSlots(*slots), PagedBatch(extents, table, table, 16, sum(e.queries == 1 for e in extents), 0)


def with_snapshots(middle, end):
    """Steps that leave snapshots at a sequence's first rows and at two neighbours, and go on from each of them."""
    return [
        [Span(0, 1, FRESH, {1: 0}), Span(0, end - 3, FRESH, {2: 1, middle: 2, middle + 1: 3, end - 3: 4})],
        [Span(end - 3, end - 2, 4, {end - 2: 4}), Span(1, 3, 0, {2: 5, 3: 0}), Span(2, 5, 1, {})],
        [Span(3, 4, 0, {}), Span(end - 2, end, 4, {}), Span(2, 4, 5, {}), Span(middle + 1, middle + 3, 3, {})],
        [Span(middle, end, 2, {})],
    ]
