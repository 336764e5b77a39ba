"""Whatever happens to `prepare`, the source stays whole and the target appears whole or not at all."""

import json
import os
import resource
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import INDEX, fingerprint, split, write_sparse
from support.tiny import edit_json
from vergence import SetupError
from vergence_ckpt import Cancelled, check, plan, prepare

MIB = 2**20


@pytest.fixture
def out(tmp_path):
    (tmp_path / "place").mkdir()
    return tmp_path / "place" / "out"


@pytest.mark.slow
def test_killed_runs_leave_no_half_made_target_and_memory_stays_below_the_size_of_one_tensor(tiny, tmp_path, out):
    source, large = tiny("qwen2_vl"), tmp_path / "large"
    before = fingerprint(source)
    shapes = {name: list(tensor.shape) for name, tensor in load_file(tiny("gpt2") / "model.safetensors").items()}
    shapes["transformer.wte.weight"][0] = 2 * MIB  # 640 MiB
    for form in ("pickled", "safetensors"):
        shutil.copytree(tiny("gpt2"), large / form, ignore=shutil.ignore_patterns("*.safetensors"))
        edit_json(large / form / "config.json", vocab_size=2 * MIB)
    write_sparse(large / "safetensors" / "model.safetensors", shapes, "F32")
    with torch.serialization.skip_data():
        torch.save({name: torch.empty(shape) for name, shape in shapes.items()}, large / "pickled/pytorch_model.bin")

    script = Path(__file__).with_name("interrupted.py")
    one_thread = os.environ | {
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }  # threads do not survive a fork
    printed = subprocess.check_output([sys.executable, script, source, large, out], env=one_thread)
    seen = json.loads(printed)
    assert "absent" in seen["killed"]
    assert "half-made" not in seen["killed"]
    assert fingerprint(source) == before
    assert all(grown < 400 * MIB and size > 320 * MIB for grown, size in seen["growth"]), seen

    (left := out.with_name(".out.vergence-partial")).mkdir(exist_ok=True)
    (left / "model-00009-of-00009.safetensors").write_text("from a killed run")
    prepare(plan(str(source), out))
    assert os.listdir(out.parent) == ["out"]
    assert [file.name for file in out.glob("*.safetensors")] == ["model.safetensors"]
    assert check(str(out), deep=True).ok


def test_a_disk_that_is_full_or_fills_up(tiny, out, monkeypatch):
    planned, written = plan(str(tiny("qwen2_vl")), out, dtype="bfloat16"), []
    with (
        monkeypatch.context() as patch,
        pytest.raises(SetupError, match=r"needs 2\.\d MiB of disk space.* 1\.0 MiB free"),
    ):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MIB))
        prepare(planned, progress=lambda activity, _: written.append(activity))
    assert (written, os.listdir(out.parent)) == ([], [])

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # a write past it fails, as on a full disk
    try:
        with pytest.raises(SetupError, match="was not written: File too large"):
            prepare(planned)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(out.parent) == []
    prepare(planned)
    assert check(str(out), deep=True).ok


def test_progress_rises_to_one_and_cancelling_leaves_nothing(tiny, out):
    planned, cancel, shares = plan(str(tiny("gpt2")), out), threading.Event(), []
    with pytest.raises(Cancelled):
        prepare(planned, progress=lambda _, share: share > 0.5 and cancel.set(), cancel=cancel)
    assert os.listdir(out.parent) == []
    prepare(planned, progress=lambda _, share: shares.append(share))
    assert shares == sorted(shares)
    assert shares[0] < 0.1 < 0.9 < shares[-2] <= shares[-1] == 1


def test_a_target_is_never_overwritten_nor_put_inside_the_source(tiny_copy, out):
    folder = tiny_copy("gpt2")
    (out.parent / "link").symlink_to(folder)
    for target, cause in ((folder, "exists"), (out.parent / "link", "exists"), (out.parent / "link/new", "inside")):
        with pytest.raises(SetupError, match=cause):
            plan(str(folder), target)
    with pytest.raises(SetupError, match="exists already"):
        prepare(plan(str(folder), out), progress=lambda *_: out.mkdir(exist_ok=True))
    assert (os.listdir(out), sorted(os.listdir(out.parent))) == ([], ["link", "out"])


def test_a_second_run_does_not_disturb_the_first(tiny, out):
    planned, refusals = plan(str(tiny("gpt2")), out), []

    def start_another(*_):
        with pytest.raises(SetupError, match="Another") as refusal:
            prepare(planned)
        refusals.append(refusal)

    prepare(planned, progress=start_another)
    assert refusals
    assert check(str(out), deep=True).ok


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_without_fcntl_as_on_windows(tiny, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    writing = runpy.run_module("vergence_ckpt.writing")
    planned = plan(str(tiny("gpt2")), out)

    def start_another(*_):
        with pytest.raises(SetupError, match=r"Another .* if it was killed, delete"):
            writing["prepare"](planned)

    writing["prepare"](planned, progress=start_another)
    assert (os.listdir(out.parent), check(str(out), deep=True).ok) == (["out"], True)


def test_a_source_that_changes_meanwhile_is_noticed(tiny_copy, out):
    folder = tiny_copy("gpt2")
    with pytest.raises(SetupError, match=r"model\.safetensors changed after the plan"):
        prepare(plan(str(folder), out), progress=lambda *_: os.utime(folder / "model.safetensors", (1, 1)))
    assert os.listdir(out.parent) == []


@pytest.mark.parametrize("pickled", [False, True])
def test_an_index_that_names_a_file_outside_the_folder_is_refused(tiny_copy, out, pickled):
    folder = tiny_copy("gpt2")
    file = split(folder, 2, pickled)[1]
    file.rename(folder.parent / file.name)
    index = folder / ("pytorch_model.bin.index.json" if pickled else INDEX)
    index.write_text(index.read_text().replace(file.name, f"../{file.name}"))
    with pytest.raises(SetupError, match="outside the checkpoint's folder"):
        plan(str(folder), out)
