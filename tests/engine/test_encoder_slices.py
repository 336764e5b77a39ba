"""On a CPU, an encoder pauses inside attention, so that one large item does not hold up the other requests."""

from dataclasses import replace

import pytest
import torch

from support.requests import ask, noise
from vergence.models.encoders import slices
from vergence_kernels.cpu.library import why_not_c
from vergence_kernels.ops import Ops, c_ops
from vergence_kernels.torch.packed_attention import Packing


@pytest.mark.parametrize("name", ["sdpa", "C"])
def test_attention_in_slices_is_attention(name, monkeypatch):
    if name == "C" and (reason := why_not_c()):
        pytest.skip(reason)
    monkeypatch.setattr(slices, "_QUERIES", 100)
    q, k, v = torch.randn(3, 250, 2, 24, generator=torch.Generator().manual_seed(0))
    arguments = (c_ops(False) if name == "C" else Ops(), (q, k, v), Packing.of([250], q.device), 1, 4)
    assert list(slices.attend(*arguments)) == pytest.approx([0.25, 0.35, 0.45])
    weights = (torch.einsum("qhd,khd->hqk", q.double(), k.double()) / 24**0.5).softmax(2)
    exact = torch.einsum("hqk,khd->qhd", weights, v.double())
    assert (slices.finish(slices.attend(*arguments)) - exact).abs().max() < 1e-5


def test_no_step_takes_much_of_a_large_view(start, tiny, monkeypatch):
    monkeypatch.setattr(slices, "_QUERIES", 256)
    with start(tiny("qwen2_vl"), device="cpu", max_pixels=896 * 896) as engine:
        loop, queries = engine._loop, []
        launch, attend = loop.executor.launch, slices.attend

        def counted(ops, *arguments):
            def attention(q, *others):
                queries[-1] += len(q)
                return ops.packed_attention(q, *others)

            return attend(replace(ops, packed_attention=attention), *arguments)

        monkeypatch.setattr("vergence.models.encoders.vision.attend", counted)
        monkeypatch.setattr(loop.executor, "launch", lambda step: (queries.append(0), launch(step)))
        engine.chat(ask(noise(896, 896), "?"), max_tokens=1)
    assert sum(queries) == 2 * 4096 and max(queries) <= 512
