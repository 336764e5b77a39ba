"""Numbers a video's frames and measures their times, from its packets and without decoding any."""

from bisect import bisect_right
from fractions import Fraction
from itertools import pairwise
from statistics import median_low
from typing import Any

from ... import limits
from ...errors import RequestError
from ..host_memory import Lease
from .containers import packets

_LONGEST_PAUSE_SECONDS = 10  # in a broadcast format, FFmpeg and players take a longer one for a jump of the clock


class Timeline:
    """`numbers` has each packet's frame number, or -1 if it is not shown. `times` are seconds from the first frame."""

    def __init__(self, container: Any, stream: Any, lease: Lease) -> None:
        from av.format import Flags

        self.notices: list[str] = []
        self.largest_packet = 0
        broadcast = bool(container.format.flags & Flags.ts_discont.value)
        runs, keys, count = self._read(container, stream, broadcast, lease)
        if stream.frames and stream.frames != count:
            self.notices.append(f"declares {stream.frames:,} frames but holds {count:,}, which were used.")
        if not (runs := [sorted(run) for run in runs if run]):
            raise RequestError("is truncated or damaged: it holds no frames.")

        self.numbers = [-1] * count
        for number, (_, place) in enumerate(frame for run in runs for frame in run):
            self.numbers[place] = number
        # A key frame's number, and its place among the packets.
        self.keys = [(0, 0), *sorted((self.numbers[place], place) for place in keys if self.numbers[place] > 0)]

        tick, nominal = stream.time_base, stream.guessed_rate or Fraction(25)
        longest = _LONGEST_PAUSE_SECONDS / tick if broadcast else None
        stamps, jumped = _joined([[stamp for stamp, _ in run] for run in runs], round(1 / nominal / tick), longest)
        if jumped:
            self.notices.append("has time stamps that jump or start again; its parts were taken one after another.")
        self.times = [stamp * tick.numerator / tick.denominator for stamp in stamps]
        span, steps = stamps[-1] * tick, len(stamps) - 1
        # Stamps are rounded, in WebM to milliseconds. A nominal rate that they bear out is the more exact.
        self.rate = float(nominal if abs(span - steps / nominal) < tick or not span else steps / span)

    def key_before(self, number: int) -> int:
        """An index into `keys`."""
        return bisect_right(self.keys, number, key=lambda key: key[0]) - 1

    def _read(
        self, container: Any, stream: Any, broadcast: bool, lease: Lease
    ) -> tuple[list[list[tuple[int, int]]], list[int], int]:
        """Shown frames as (stamp, place), in one run for each start of the clock; key frames' places; the count."""
        runs: list[list[tuple[int, int]]] = [[]]
        keys, count, stamp, cut_off = [], 0, 0, False
        latest_shown = latest_decoded = None
        for count, packet in enumerate(packets(container, stream), 1):
            lease.check()
            if count > limits.VIDEO_FRAMES:
                raise RequestError(f"has more than the limit of {limits.VIDEO_FRAMES:,} frames.")
            pts, dts, cut_off = packet.pts, packet.dts, packet.is_corrupt
            self.largest_packet = max(self.largest_packet, packet.size)
            keys += [count - 1] * packet.is_keyframe
            stamp = next(known for known in (pts, dts, stamp) if known is not None)
            if packet.is_discard:  # trimmed away by an edit, though later frames build on it
                continue
            # Frames are reordered, but a key frame is never shown before those that were decoded ahead of it.
            if (packet.is_keyframe and _before(pts, latest_shown)) or (broadcast and _before(dts, latest_decoded)):
                runs.append([])
                latest_shown = None
            latest_shown = latest_shown if pts is None or _before(pts, latest_shown) else pts
            latest_decoded = latest_decoded if dts is None else dts
            runs[-1].append((stamp, count - 1))
        if cut_off:  # the file ends inside its last packet
            count -= 1
            runs[-1] = [(stamp, place) for stamp, place in runs[-1] if place < count]
            self.notices.append("is cut off; the frames before the cut were used.")
        return runs, [place for place in keys if place < count], count


def _before(stamp: int | None, other: int | None) -> bool:
    return stamp is not None and other is not None and stamp < other


def _joined(runs: list[list[int]], nominal_step: int, longest: Fraction | None) -> tuple[list[int], bool]:
    """One clock that starts at 0, with a usual step in place of each jump. Also whether there was any."""
    steps = [[later - earlier for earlier, later in pairwise(run)] for run in runs]
    usual = median_low([step for run in steps for step in run] or [nominal_step])
    stamps, jumped = list[int](), len(runs) > 1
    for run in steps:
        stamps.append(stamps[-1] + usual if stamps else 0)
        for step in run:
            is_jump = longest is not None and step > usual + longest
            stamps.append(stamps[-1] + (usual if is_jump else step))
            jumped |= is_jump
    return stamps, jumped
