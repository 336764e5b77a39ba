"""version_1/ is a copy as the first release prepared it. It is never regenerated."""

import shutil
from pathlib import Path

from support.checkpoints import of_level
from support.reference import Reference, assert_same
from vergence_ckpt import check

STORED = Path(__file__).with_name("version_1")


def test_it_verifies_and_runs(start):
    assert of_level(check(str(STORED), deep=True), "error", "warning") == []
    with start(STORED) as engine:
        assert_same(engine, Reference(STORED), "Once upon a time", tokens=4)


def test_its_checksums_still_name_a_damaged_tensor(tmp_path):
    file = shutil.copytree(STORED, tmp_path / "copy") / "model.safetensors"
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)
    (finding,) = of_level(check(str(file.parent), deep=True), "error")
    assert "wte.weight" in finding.message
