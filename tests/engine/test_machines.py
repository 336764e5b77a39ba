"""Machines other than this one: containers, old GPUs, several GPUs, no compiler. Their facts are stubbed."""

import os
import sys
import sysconfig
import threading
from types import SimpleNamespace

import pytest
import torch

from vergence import Options, SetupError, hardware, machine
from vergence.executor.create import create_executor
from vergence.executor.rank_main import check_gpu_count
from vergence.limits import GIB
from vergence.startup import select_device
from vergence_kernels import ops, toolchain

V2_MOUNT = "30 24 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "40 36 0:36 {root} {folder}/memory rw - cgroup cgroup rw,memory\n"
    "41 36 0:37 {root} {folder}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "42 36 0:38 {root} {folder}/cpu rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
)


@pytest.fixture
def limited(tmp_path, monkeypatch):
    """A host of 64 cores and 256 GiB, with 200 available. Writes a process's control groups and their files."""
    host = SimpleNamespace(total=256 * GIB, available=200 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)

    def write(memberships, mounts, files, root="/"):
        (tmp_path / "cgroup").write_text(memberships)
        other = "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        (tmp_path / "mountinfo").write_text(other + mounts.format(root=root, folder=tmp_path / "fs"))
        for name, content in files.items():
            (file := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")

    return write


def test_without_control_groups_the_host_counts(limited):
    assert (machine.memory(), machine.cpus()) == ((256 * GIB, 200 * GIB), 64)


def test_the_tightest_of_nested_limits_counts_and_cached_files_do_not(limited):
    files = {
        **{"pod/app/memory.max": "max", "pod/app/memory.high": 12 * GIB, "pod/app/memory.current": GIB},
        **{"pod/app/memory.stat": "anon 5", "pod/app/cpu.max": "max 100000"},
        **{"pod/memory.max": 16 * GIB, "pod/memory.current": 15 * GIB, "pod/cpu.max": "250000 100000"},
        "pod/memory.stat": f"anon {9 * GIB}\nactive_file {2 * GIB}\ninactive_file {4 * GIB}",
        **{"pod/other/memory.max": GIB, "pod/other/cpu.max": "100000 100000"},
    }
    limited("0::/pod/app\n", V2_MOUNT, files)
    assert (machine.memory(), machine.cpus()) == ((12 * GIB, 7 * GIB), 3)


@pytest.mark.parametrize(("root", "own"), [("/", "slurm/job/"), ("/slurm/job", ""), ("/elsewhere", "")])
def test_version_1_on_the_host_and_in_a_container(limited, root, own):
    files = {"memory/memory.limit_in_bytes": 9223372036854771712, "cpu/cpu.cfs_quota_us": -1}
    files |= {"cpu/cpu.cfs_period_us": 100000, f"cpu/{own}cpu.cfs_period_us": 50000}
    files |= {f"memory/{own}memory.limit_in_bytes": 8 * GIB, f"memory/{own}memory.usage_in_bytes": 3 * GIB}
    files |= {f"memory/{own}memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}"}
    files |= {f"cpu/{own}cpu.cfs_quota_us": 200000}
    limited("5:cpuset:/\n4:memory:/slurm/job\n2:cpu,cpuacct:/slurm/job\n0::/\n", V1_MOUNTS, files, root)
    assert (machine.memory(), machine.cpus()) == ((8 * GIB, 6 * GIB), 4)


def test_the_plan_and_the_threads_follow_a_container(limited, start, tiny, monkeypatch):
    files = {"memory.max": 4 * GIB, "memory.current": GIB, "memory.stat": "anon 1", "cpu.max": "300000 100000"}
    limited("0::/\n", V2_MOUNT, files)
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with start(tiny("gpt2"), device="cpu", gpu_memory=None) as engine:
        assert 1.5 * GIB < engine.info.memory_budget < 3 * GIB
        assert engine._model.decisions.host_bytes == pytest.approx(0.75 * GIB, rel=0.01)
    hardware.fit_threads(sharers=2)
    monkeypatch.setenv("OMP_NUM_THREADS", "32")
    hardware.fit_threads(sharers=2)
    assert counts == [3, 1, 16]


@pytest.fixture
def gpus(monkeypatch):
    def pretend(*capabilities, built="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"):
        for name, stub in {
            "is_available": lambda: True,
            "is_initialized": lambda: False,
            "device_count": lambda: len(capabilities),
            "get_arch_list": built.split,
            "get_device_capability": capabilities.__getitem__,
            "get_device_name": lambda index: f"card {index}",
        }.items():
            monkeypatch.setattr(torch.cuda, name, stub)

    return pretend


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((7, 0), "sm_75 sm_80 compute_120", False),
        ((7, 5), "sm_70", True),
        ((8, 9), "sm_80 sm_90", True),
        ((8, 0), "sm_86", False),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 compute_90", True),
        ((10, 3), "sm_100a", False),
        ((10, 3), "sm_100f", True),
        ((9, 0), "sm_90a", True),
    ],
)
def test_a_gpu_is_used_only_if_pytorch_has_code_for_it(gpus, capability, built, runs):
    gpus(capability, built=built)
    assert select_device(Options(device="cpu")).type == "cpu"
    if runs:
        assert select_device(Options()) == torch.device("cuda:0")
    else:
        with pytest.raises(SetupError, match=r"no code for this card 0 \(sm_\d+\).*Install.*--device cpu"):
            select_device(Options())


def test_such_a_gpu_is_refused_before_the_model_is_looked_for(gpus, start):
    gpus((7, 0))
    with pytest.raises(SetupError, match=r"sm_70.*CUDA 12\.6"):
        start("./not-there")


def test_the_first_gpu_can_be_chosen(gpus, monkeypatch):
    gpus((7, 0), (8, 6), (8, 6))
    monkeypatch.delenv("VERGENCE_SHARE_GPU")
    assert select_device(Options(device="cuda:2")) == torch.device("cuda:2")
    with pytest.raises(SetupError, match="no GPU cuda:3: PyTorch finds 3"):
        select_device(Options(device="cuda:3"))
    check_gpu_count(1, 2)
    with pytest.raises(SetupError, match="2 ranks need 2 GPUs on this machine from cuda:2 on"):
        create_executor(Options(tp=2), torch.device("cuda:2"), None)


def test_the_engines_thread_takes_the_chosen_gpu_before_it_asks_anything(monkeypatch):
    seen = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: seen.append((threading.current_thread(), device)))
    monkeypatch.setattr("vergence.executor.local.inspect_device", lambda device: list(seen))
    device = torch.device("cuda:1")
    assert create_executor(Options(), device, None).gather() == [[(threading.current_thread(), device)]]


@pytest.mark.skipif(toolchain.compiler() is None, reason="needs a C compiler")
def test_triton_needs_a_compiler_and_pythons_headers(tmp_path, monkeypatch):
    why_not = toolchain.why_triton_cannot_build.__wrapped__
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "Python.h: No such file" in why_not() or "'Python.h' file not found" in why_not()
    (tmp_path / "Python.h").write_text("#include <stdio.h>\n")
    assert why_not() is None
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no C compiler was found" in why_not()
    assert f"apt install build-essential python3.{sys.version_info.minor}-dev" in why_not()


@pytest.mark.parametrize("attention", ["auto", "sdpa"])
def test_on_a_gpu_without_a_compiler_no_triton_kernel_is_chosen(monkeypatch, attention):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(toolchain, "why_triton_cannot_build", lambda: "no compiler")
    assert ops.select_ops(torch.device("cuda:0"), torch.bfloat16, attention, False) == ops.Ops()
    with pytest.raises(ops.Unavailable, match="no compiler"):
        ops.select_ops(torch.device("cuda:0"), torch.bfloat16, "triton", False)


def test_several_ranks_on_windows_are_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr("vergence.executor.distributed.os", SimpleNamespace(name="nt"))
    with pytest.raises(SetupError, match="WSL"):
        create_executor(Options(tp=2), torch.device("cpu"), None)
