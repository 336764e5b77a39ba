"""Each family at its published shape, in its own dtype, on random weights."""

import numpy as np
import pytest

from support.accuracy import needs_gpu
from support.requests import CAT, ask, run
from vergence import Engine

DTYPES = {
    "qwen2.5-vl-3b": "bfloat16",
    "qwen3-vl-2b": "bfloat16",
    "minicpm-v-2": "bfloat16",
    "minicpm-v-2.6": "bfloat16",
    "internvl2-8b": "bfloat16",
    "vita-1.5": "float16",
}


@needs_gpu
@pytest.mark.parametrize("name", DTYPES)
def test_an_image_is_answered_with_finite_logits(skeleton, name):
    with Engine(skeleton(name), random_weights=True, num_blocks=512, max_batch_size=2) as engine:
        (loaded,) = engine._model.loaded
        assert loaded.graphs and set(loaded.attention.values()) <= {"triton", "cuda"}
        assert engine._model.decisions.setup.dtype == DTYPES[name]
        reply, logits = run(engine, ask(CAT, "What is this?"))
        _, unseen = run(engine, ask("What is this?"))
    assert reply.image_tokens and len(reply.token_ids) == 8
    assert np.isfinite(logits).all()
    assert not np.allclose(logits[0], unseen[0], atol=0.01)
