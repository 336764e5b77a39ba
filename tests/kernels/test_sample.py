import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from support.accuracy import DEVICE, sized
from support.sampling import assert_handles_edges, assert_samples_as_pytorch, sampled
from vergence_kernels.torch import sample
from vergence_kernels.triton import sample as sample_triton


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.6, 5, 1, 0), (1.5, 0, 0.7, 0), (1, 8, 0.8, 0), (1, 0, 0, 0), (0.8, 0, 0.9, 0.1)],
)
def test_draws_follow_the_distribution_that_transformers_would_sample(temperature, top_k, top_p, min_p):
    logits, count = torch.randn(1, 24) * 1.5, 3000
    scores = MinPLogitsWarper(min_p)(None, TemperatureLogitsWarper(float(temperature))(None, logits))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 24)(None, scores)).softmax(-1)[0].numpy()
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    settings["min_gap"] = temperature * math.log(min_p) if min_p else -math.inf
    tokens = sampled(sized(sample, sample_triton).sample, logits.to(DEVICE).repeat(count, 1), [settings] * count)[:, 0]
    share = np.bincount(tokens, minlength=24) / count
    assert (np.abs(share - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / count)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "vocabulary"), sized([(30, 333), (14, 9001)], [(256, 151_936), (256, 5003)]))
def test_the_kernels_draw_pytorchs_tokens_without_a_sort(rows, vocabulary):
    assert_samples_as_pytorch(sample_triton.sample, rows, vocabulary, DEVICE)


@pytest.mark.parametrize("module", [sample, sample_triton], ids=["torch", "triton"])
def test_ties_padding_forced_tokens_and_logits_that_are_not_finite(module):
    assert_handles_edges(module.sample, DEVICE)
