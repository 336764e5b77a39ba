"""Collects the stages of the items and sequences that a comparison asked to see. The others cost nothing."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from torch import Tensor

from ..comparison.reference.fingerprint import fingerprint
from ..inputs.prompt import Item
from ..models.layers import Recorder
from ..runtime.protocol import Record, ScheduledBatch

_KEPT_WHOLE = ("pixels", "positions", "router.")


class Recording:
    def __init__(self) -> None:
        self._passes: list[tuple[Mapping[str | int, slice], dict[str, list[np.ndarray]]]] = []

    def of_item(self, item: Item) -> Recorder | None:
        return self._recorder({item.key: slice(None)} if item.record else {})

    def of_sequences(self, batch: ScheduledBatch) -> Recorder | None:
        rows = _spans(batch.extents[:, 1].tolist()) if batch.recorded else []
        return self._recorder({index: rows[index] for index in batch.recorded})

    def records(self) -> list[Record]:
        return [
            Record(stage, owner, np.concatenate(chunks)[rows])
            for owners, stages in self._passes
            for stage, chunks in stages.items()
            for owner, rows in owners.items()
        ]

    def _recorder(self, owners: Mapping[str | int, slice]) -> Recorder | None:
        if not owners:
            return None
        stages: dict[str, list[np.ndarray]] = {}
        self._passes.append((owners, stages))

        def record(stage: str, rows: Tensor) -> None:
            stages.setdefault(stage, []).append(
                rows.cpu().numpy().copy() if stage.startswith(_KEPT_WHOLE) else fingerprint(rows)
            )

        return record


def _spans(lengths: list[int]) -> list[slice]:
    return [slice(stop - length, stop) for length, stop in zip(lengths, accumulate(lengths), strict=True)]
