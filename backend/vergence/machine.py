"""The RAM and the cores that this process may use. In a container or under systemd, that is less than the host has."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")
# A limit, the usage that counts against it, and how memory.stat begins the names of the whole subtree's figures.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
)
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # v2 and v1: microseconds in each period


class Memory(NamedTuple):
    total: int
    available: int


def memory() -> Memory:
    """In bytes."""
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                limit = int((group / limit_file).read_text())
                total = min(total, limit)
                available = min(available, limit - _unreclaimable(group, usage_file, prefix))
    return Memory(total, max(available, 0))


def cpus() -> int:
    """How many threads can run at once, by the affinity mask and by any CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        for files in _QUOTA_FILES:
            with suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def _unreclaimable(group: Path, usage_file: str, prefix: str) -> int:
    """Usage includes cached files, such as a checkpoint that was just downloaded. Linux drops those on demand."""
    try:
        figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        cached = sum(int(figures.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
        return int((group / usage_file).read_text()) - cached
    except OSError:  # some sandboxes show the limit alone
        return psutil.Process().memory_info().rss


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those around it, since each may set a limit."""
    try:
        memberships = [line.split(":", 2) for line in (_PROCESS / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError:  # not Linux
        return
    for _, controllers, path in memberships:
        for _, _, _, root, mount_point, *_, kind, _, mount_options in mounts:
            in_v1 = kind == "cgroup" and all(controller in names.split(",") for names in (controllers, mount_options))
            if in_v1 or (kind == "cgroup2" and not controllers):
                # A container has only its own subtree mounted, and may be told a path that lies outside it.
                own = PurePosixPath(path)
                inner = own.relative_to(root).parts if own.is_relative_to(root) and ".." not in own.parts else ()
                yield from (Path(mount_point, *inner[:depth]) for depth in range(len(inner) + 1))
