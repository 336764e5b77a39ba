import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from support.accuracy import DTYPES, ON_GPU, each_width, needs_gpu, sized
from support.recurrent import (
    PUBLISHED,
    RAGGED,
    Recurrent,
    Span,
    assert_rows_as_accurate,
    lay_out,
    rows_of,
    with_snapshots,
)
from vergence_kernels.torch import delta_net
from vergence_kernels.torch.delta_net import FRESH
from vergence_kernels.triton import delta_net as delta_net_triton

SHAPE = sized(RAGGED, PUBLISHED)


def by_transformers(case):
    shape, convolution, a_log, dt_bias, gains, eps = case.net
    channels, z, b, a = case.projected[None].split([len(convolution), *shape.columns[3:]], 2)
    convolved = F.conv1d(F.pad(channels.mT, (shape.taps - 1, 0)), convolution[:, None], groups=len(convolution))
    q, k, v = F.silu(convolved).mT.split(shape.columns[:3], 2)
    owners = [(head + shape.grouping.offset) // shape.grouping.size for head in range(shape.value_heads)]
    q, k = (x.unflatten(2, (-1, shape.key_size))[:, :, owners] for x in (q, k))
    v, z = (x.unflatten(2, (-1, shape.value_size)) for x in (v, z))
    rule = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    read, _ = rule(q, k, v, -a_log.exp() * F.softplus(a + dt_bias), b.sigmoid(), use_qk_l2norm_in_kernel=True)
    norm = modeling_qwen3_5.Qwen3_5RMSNormGated(shape.value_size, eps)
    norm.weight.data = gains
    return norm(read, z)[0].flatten(1).detach()


def assert_as_transformers(case, kernel, steps, **options):
    """Chunks round queries and keys for the tensor cores. transformers rounds them too, so its error is the measure."""
    references = rows_of(steps, by_transformers(case)), rows_of(steps, case.exact())
    assert_rows_as_accurate(torch.cat(case.run(kernel, steps, **options)), *references)


@each_width
def test_token_by_token(dtype):
    middle, end = sized((5, 11), (40, 60))
    case = Recurrent(SHAPE, end, dtype)
    case.assert_accurate(delta_net_triton.delta_net, with_snapshots(middle, end), token_by_token=True, padding=1)


@pytest.mark.parametrize(
    ("dtype", "shape", "middle", "end"),
    [(torch.float16, RAGGED, 64, 135), *[(torch.bfloat16, PUBLISHED, 601, 1300)] * ON_GPU],
)
def test_chunks(dtype, shape, middle, end):
    assert_as_transformers(
        Recurrent(shape, end, dtype), delta_net_triton.delta_net, with_snapshots(middle, end), padding=3
    )


def test_chunks_of_nearly_equal_tokens_written_at_full_strength():
    """As in a picture's plain background. A chunk's triangular matrix is then all ones, and its powers overflow."""
    case = Recurrent(SHAPE, 130, DTYPES[-1])
    case.projected = case.projected[:1] + 0.05 * case.projected
    case.projected[:, -2 * SHAPE.value_heads : -SHAPE.value_heads] = 6
    assert_as_transformers(case, delta_net_triton.delta_net, [[Span(0, 130, FRESH, {})]])


@each_width
@pytest.mark.parametrize("kernel", [delta_net_triton.recurrent_delta_net, *[delta_net.delta_net] * (not ON_GPU)])
def test_bits_do_not_depend_on_the_chunk_the_batch_or_the_shard(dtype, kernel, one_thread):
    middle, end = sized((4, 9), (70, 150))
    Recurrent(SHAPE, end, dtype).assert_same_bits_however_cut(kernel, with_snapshots(middle, end))


@needs_gpu
def test_a_graph_replays_other_sequences():
    case, steps = Recurrent(SHAPE, 200, torch.bfloat16), with_snapshots(100, 200)
    projected = case.projected.new_zeros(256, sum(SHAPE.columns))
    slots, batch = lay_out([Span(0, 250, FRESH, {}), *[Span(0, 2, FRESH, {})] * 3])
    states, graph = torch.zeros(8, 2, *SHAPE.state, device="cuda")[:, 1], torch.cuda.CUDAGraph()
    delta_net_triton.delta_net(projected, case.net, states, slots, batch)
    with torch.cuda.graph(graph):
        out = delta_net_triton.delta_net(projected, case.net, states, slots, batch)

    def replay(rows, net, _, new_slots, new_batch):
        batch.table.zero_()
        for old, new in zip((projected, *slots, batch.table), (rows, *new_slots, new_batch.table), strict=True):
            old[: len(new)] = new
        graph.replay()
        return out.clone()

    assert_as_transformers(case, replay, steps)
