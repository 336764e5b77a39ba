import json
import os
import subprocess
import sys

import pytest

from support import targets


@pytest.mark.slow
def test_every_gpus_tiles_compile_and_fit_its_shared_memory():
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, targets.__file__], env=compiling, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    taken = json.loads(run.stdout)
    for capability, (_, limit) in targets.GPUS.items():
        assert not [(kernel, size) for kernel, size in taken[str(capability)] if size > limit], capability
    assert max(size for _, size in taken["90"]) > targets.GPUS[120][1], "a GPU with more memory should use it"
