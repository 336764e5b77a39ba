"""The engine on the C kernels, and without them."""

import functools
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.reference import Reference, assert_same
from support.requests import Started, ask, noise, run
from vergence_kernels import toolchain
from vergence_kernels.cpu import library as c_library
from vergence_kernels.cpu.graph import CpuGraph

needs_compiler = pytest.mark.skipif(toolchain.compiler() is None, reason="needs a C compiler")
PICTURE = ask(noise(140, 90), "What is it?")


@pytest.fixture
def on_cpu(start):
    return functools.partial(start, device="cpu")


@pytest.fixture
def nothing_built(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    c_library.library.cache_clear()
    yield tmp_path / "cache"
    c_library.library.cache_clear()


def store_as(folder, dtype_of):
    file = folder / "model.safetensors"
    save_file({name: x.to(dtype_of(name)) for name, x in load_file(file).items()}, file, {"format": "pt"})
    return folder


@needs_compiler
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "gpt2"])
@pytest.mark.slow
def test_16_bit_matrices_stay_so_in_float32_and_lose_nothing(on_cpu, tiny_copy, family, stored):
    folder, messages = tiny_copy(family), "Once upon a time" if family == "gpt2" else PICTURE
    logits, sizes = [], []
    for dtype in (stored, torch.float32):
        with on_cpu(store_as(folder, lambda _, dtype=dtype: dtype)) as engine:
            assert ", C kernels" in engine.info.summary[1]
            logits.append(run(engine, messages)[1])
            sizes.append(engine._model.decisions.memory.weights)
    assert np.array_equal(*logits)
    assert sizes[0] < 0.7 * sizes[1]


@needs_compiler
def test_a_matrix_joined_from_several_types_is_not_rounded(on_cpu, tiny_copy):
    folder = store_as(tiny_copy("qwen2_vl"), lambda name: torch.float32 if "k_proj" in name else torch.bfloat16)
    with on_cpu(folder) as engine:
        layer = engine._loop.executor.worker.decoder.layers[0]
        assert layer.mixer.qkv.weight.values.dtype == torch.float32
        assert layer.feed_forward.input.weight.values.dtype == torch.bfloat16
        assert_same(engine, Reference(folder), PICTURE)


@needs_compiler
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_plan_counts_the_bytes_that_are_held(on_cpu, tiny_copy, dtype):
    with on_cpu(store_as(tiny_copy("gpt2"), lambda _: torch.float16), dtype=dtype) as engine:
        assert engine._model.decisions.memory.weights == engine._model.loaded[0].decoder_bytes


@needs_compiler
@pytest.mark.parametrize(("family", "dtype"), [("qwen3_vl", "float32"), ("smolvlm", "bfloat16"), ("gpt2", "float16")])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.slow
def test_replayed_steps_have_the_bits_of_plain_ones(on_cpu, tiny, monkeypatch, family, dtype, deterministic):
    replays, replay, results = [], CpuGraph.replay, []
    monkeypatch.setattr(CpuGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr("vergence.runtime.memory._FIRST_CPU_TOKENS", 32)  # so that the cache moves meanwhile
    for most_rows in (0, 4):
        monkeypatch.setattr("vergence.models.decoder.cpu_graph._MOST_ROWS", most_rows)
        with on_cpu(tiny(family), dtype=dtype, deterministic=deterministic) as engine:
            running = [Started(engine, f"Count to {count}", max_tokens=count) for count in (20, 50, 90)]
            results.append([started.result()[1].tobytes() for started in running])
        assert len(replays) > 50 if most_rows else not replays
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("", "no C compiler was found"),
        ("absent-cc", "CC names absent-cc, which was not found"),
        (f"{sys.executable} -c 'exit(\"error: no headers\")'", "failed (error: no headers)"),
    ],
    ids=["none", "misnamed", "broken"],
)
@pytest.mark.slow
def test_without_a_compiler_pytorchs_kernels_serve(on_cpu, tiny, nothing_built, monkeypatch, compiler, reason):
    folder = tiny("qwen2_vl")
    monkeypatch.setenv("PATH", str(nothing_built))
    monkeypatch.setenv("CC", compiler)
    with on_cpu(folder) as engine:
        assert any(reason in note for note in engine.info.notes)
        assert "no C kernels" in engine.info.summary[1]
        assert_same(engine, Reference(folder), PICTURE)


@needs_compiler
@pytest.mark.slow
def test_start_up_compiles_and_the_result_is_kept(on_cpu, tiny, nothing_built, monkeypatch):
    for _ in range(2):
        c_library.library.cache_clear()
        with on_cpu(tiny("gpt2")) as engine:
            monkeypatch.setenv("CC", "absent-cc")
            assert engine.info.attention == {"prefill": "C", "decode": "C"}
            assert len(run(engine, "Go", max_tokens=3)[0].token_ids) == 3
    assert [file.suffix for file in (nothing_built / "vergence").iterdir()] == [".so"]


@needs_compiler
@pytest.mark.slow
def test_a_cache_that_cannot_be_written_only_costs_time(nothing_built):
    nothing_built.write_text("a file in the folder's place")
    assert c_library.why_not_c() is None
