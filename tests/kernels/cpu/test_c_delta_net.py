"""The gated delta net, in the CPU's C kernels."""

import pytest
import torch

from support.c_kernels import F32, each_dtype
from support.recurrent import PUBLISHED, RAGGED, Recurrent, Span, lay_out, with_snapshots
from vergence_kernels.cpu import delta_net as c_delta_net
from vergence_kernels.torch.delta_net import CONTINUED, FRESH


@each_dtype
@pytest.mark.parametrize("shape", [PUBLISHED._replace(key_heads=2, value_heads=4), RAGGED, RAGGED._replace(taps=2)])
def test_delta_net(dtype, shape, use_threads):
    use_threads(2)
    case = Recurrent(shape, 50, dtype)
    case.assert_accurate(c_delta_net.delta_net, with_snapshots(20, 50), padding=2)
    case.assert_same_bits_however_cut(c_delta_net.delta_net, with_snapshots(20, 50))


@pytest.mark.parametrize(("source", "target"), [(2, 0), (0, 2), (-3, 0), (CONTINUED, 0)])
def test_a_state_slot_out_of_range_is_refused_before_any_is_written(source, target):
    case, states = Recurrent(RAGGED, 2, F32), torch.zeros(2, *RAGGED.state)
    batch = lay_out([Span(0, 1, source, {1: target}), Span(0, 1, FRESH, {1: 1})])
    with pytest.raises(IndexError, match="slot"):
        c_delta_net.delta_net(case.projected, case.net, states, *batch)
    assert not states.any()
