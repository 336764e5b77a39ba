import functools
import logging
import os
import shutil
import textwrap
from pathlib import Path

import pytest
import torch

from support import oracles
from vergence_demo.cli import main

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined, so before any is imported
os.environ.setdefault("VERGENCE_SHARE_GPU", "1")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a tiny random checkpoint."""
    from support.architectures import build

    @functools.cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        build(family, folder)
        return folder

    return folder_of


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    """The same, for a test to damage."""
    return lambda family: shutil.copytree(tiny(family), tmp_path / family)


@pytest.fixture(scope="session")
def start():
    """Starts an engine that leaves room on the device for others."""
    from vergence import Engine

    return functools.partial(Engine, dtype="float32", gpu_memory="4GiB")


@pytest.fixture(scope="session")
def qwen(start, tiny):
    with start(tiny("qwen2_vl")) as engine:
        yield engine


def published_files():
    if "VERGENCE_TEST_MODELS" not in os.environ:
        pytest.skip("VERGENCE_TEST_MODELS does not name the folder of published small files")
    return Path(os.environ["VERGENCE_TEST_MODELS"])


@pytest.fixture(scope="session")
def oracle_weights(tmp_path_factory):
    @functools.cache
    def file_of(name):
        oracles.write_weights(name, file := tmp_path_factory.mktemp("weights") / "model.safetensors")
        return file

    return file_of


@pytest.fixture(scope="session")
def oracle(tmp_path_factory, oracle_weights):
    """`oracle(name)` is the folder of the tiny checkpoint behind tests/oracles/NAME, in its published layout."""

    @functools.cache
    def folder_of(name):
        oracles.write_published_files(name, folder := tmp_path_factory.mktemp(name), published_files())
        os.link(oracle_weights(name), folder / "model.safetensors")
        return folder

    return folder_of


@pytest.fixture(scope="session")
def skeleton(tmp_path_factory):
    """`skeleton(name)` is a published checkpoint without its weights."""

    @functools.cache
    def folder_of(name):
        oracles.write_skeleton(name, folder := tmp_path_factory.mktemp(name), published_files())
        return folder

    return folder_of


@pytest.fixture
def with_fault(tmp_path, monkeypatch):
    """Runs some code first in rank 1's process."""

    def plant(code):
        script = f"import sys, time\nif sys.argv[2] == '1':\n{textwrap.indent(textwrap.dedent(code), ' ')}\n"
        (tmp_path / "faulty_rank.py").write_text(f"{script}from vergence.executor.rank_main import main\nmain()\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr("vergence.executor.process.ENTRY", "faulty_rank")

    return plant


@pytest.fixture
def vergence(capfd, monkeypatch):
    """Returns the exit status, standard output and standard error."""

    def call(*arguments):
        monkeypatch.setattr(logging.getLogger("vergence"), "handlers", [])
        monkeypatch.setattr(logging.getLogger("vergence"), "propagate", True)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code, *capfd.readouterr()

    return call
