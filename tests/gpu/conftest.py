"""Checks at the published Qwen2-VL-2B shape, on random weights. They need a GPU with some 40 GB."""

import functools

import pytest
import torch

from vergence import Engine


@pytest.fixture(scope="session")
def start_2b(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    folder = request.getfixturevalue("skeleton")("qwen2-vl-2b")
    return functools.partial(Engine, folder, random_weights=True, dtype="bfloat16", num_blocks=4096)
