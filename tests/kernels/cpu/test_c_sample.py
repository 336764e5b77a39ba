"""The sampler, in the CPU's C kernels."""

import pytest
import torch

from support.accuracy import randn
from support.c_kernels import F32
from support.sampling import assert_handles_edges, assert_samples_as_pytorch, sampled
from vergence_kernels import sample_params
from vergence_kernels.cpu import sample as c_sample
from vergence_kernels.torch import sample


@pytest.mark.parametrize(("rows", "vocabulary"), [(120, 21), (120, 333), (60, 5003), (12, 151_936)])
def test_the_sampler_draws_pytorchs_tokens(rows, vocabulary):
    assert_samples_as_pytorch(c_sample.sample, rows, vocabulary, "cpu")


def test_the_sampler_at_its_edges():
    assert_handles_edges(c_sample.sample, "cpu")


@pytest.mark.parametrize("top_k", [0, 1, 3, 40, 10**6])
@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 1])
def test_the_cut_falls_where_a_sort_puts_it_among_ties_and_at_any_scale(top_k, top_p):
    """With many keys on few candidates, a token on the wrong side of the cut would be drawn."""
    rows = []
    for scale, offset, temperature in ((1, 0, 1), (1e-3, -50, 1e-3), (1, 0, 100), (1e4, 3e6, 1e-5), (0, 0, 1)):
        logits = (randn(70, dtype=F32, scale=3).round() * scale + offset).expand(16, -1)
        settings = [{"temperature": temperature, "top_k": top_k, "top_p": top_p}] * 16
        ours, theirs = (sampled(module.sample, logits.contiguous(), settings)[:, 0] for module in (c_sample, sample))
        rows += ours.tolist()
        assert ours.tolist() == theirs.tolist(), (scale, offset)
    assert len(set(rows)) > 5


def test_the_samplers_bits_do_not_depend_on_the_threads_or_the_stride(use_threads):
    wide = randn(9, 9000, dtype=F32, scale=3)
    settings = [{"temperature": 0.8, "top_p": 0.9, "top_logprobs": 5}] * 9
    use_threads(1)
    expected = sampled(c_sample.sample, wide[:, :8191].contiguous(), settings)
    use_threads(3)
    assert (sampled(c_sample.sample, wide[:, :8191], settings) == expected).all()


@pytest.mark.parametrize(
    ("slot", "mask_row", "forced", "cause"), [(2, -1, -1, "slot"), (0, 2, -1, "mask"), (0, -1, 50, "forced")]
)
def test_the_sampler_refuses_an_index_out_of_range(slot, mask_row, forced, cause):
    params = sample_params.as_array(
        sample_params.SampleParams(slot).pack() + sample_params.pack_draw(mask_row, forced, 0)
    )
    with pytest.raises(IndexError, match=cause):
        c_sample.sample(torch.zeros(1, 50), torch.from_numpy(params), sample.SamplerState.empty(2, 50, "cpu"))
