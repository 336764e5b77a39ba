"""Makes glibc's malloc give freed memory back to the system. With another C library, this does nothing.

Left alone, it keeps up to 64 MiB at the end of each thread's heap, and every hole before that. Reusing them is what
makes a model's steps fast, so its thresholds are lowered only while large requests are being prepared.
"""

import ctypes
import os
import platform
import threading
import time
from weakref import WeakSet

from ..limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_EAGER, _USUAL = MIB // 2, 32 * MIB  # the second is where glibc's own threshold climbs to
_LINGER_SECONDS = 0.5

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_tuned_by_user = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
_reasons: WeakSet[object] = WeakSet()
_lock = threading.Lock()
_eager = False


def return_eagerly(reason: object) -> None:
    """Lasts until a moment after every `reason` has been passed to `relax`, or dropped."""
    global _eager
    with _lock:
        _reasons.add(reason)
        if _libc and not _eager:
            _eager = True
            _set_thresholds(_EAGER)
            threading.Thread(target=_end_when_quiet, name="vergence-allocator", daemon=True).start()


def relax(reason: object) -> None:
    with _lock:
        _reasons.discard(reason)


def trim() -> None:
    """Gives back the holes."""
    if _libc:
        _libc.malloc_trim(0)


def _end_when_quiet() -> None:
    global _eager
    quiet = False
    while True:
        time.sleep(_LINGER_SECONDS)
        with _lock:
            was_quiet, quiet = quiet, not _reasons
            if was_quiet and quiet:
                _eager = False
                _set_thresholds(_USUAL)
                break
    trim()


def _set_thresholds(size: int) -> None:
    if _libc and not _tuned_by_user:
        _libc.mallopt(_M_MMAP_THRESHOLD, size)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
