"""Reads the weights' values: their checksums, and whether they are numbers at all."""

import hashlib
import math
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from vergence.inspection import MIB, STORED_DTYPES, StoredTensor

from .findings import Finding, some_of
from .progress import Meter
from .values import Reader, raw

BLOCK = 16 * MIB
_SHA256 = re.compile(r"[0-9a-f]{64}")
_FLOAT16_OVERFLOW = 65520  # the least magnitude that rounds to infinity


@dataclass
class Scan:
    crcs: dict[str, str] = field(default_factory=dict)
    not_finite: list[str] = field(default_factory=list)
    zeros: list[str] = field(default_factory=list)  # matrices that hold nothing else
    beyond_float16: list[str] = field(default_factory=list)

    def faults(self, file: str) -> list[Finding]:
        again = "Download the file again. If the model is your own, its training may have diverged."
        found = []
        if self.not_finite:
            found.append(
                Finding("error", f"{file} has NaN or infinite values in {some_of(self.not_finite, 8)}.", again)
            )
        if self.zeros:
            message = f"{file} has only zeros in {some_of(self.zeros)}, as an unfinished download may leave."
            found.append(Finding("warning", message, "Download the file again, unless the model was made so."))
        return found


def scan(tensors: Iterable[StoredTensor], buffers: str, meter: Meter, activity: str) -> Scan:
    """Tensors that match `buffers` are no weights: a mask may well hold infinities."""
    result, reader = Scan(), Reader()
    for tensor in tensors:
        crc, peak = 0, 0.0
        is_weight = tensor.dtype in STORED_DTYPES and 0 not in tensor.shape and not re.search(buffers, tensor.name)
        for _, values in reader.chunks(tensor):
            crc = zlib.crc32(raw(values), crc)
            if is_weight:
                extremes = torch.stack(values.aminmax()).double()
                peak = max(peak, extremes.abs().nan_to_num(math.inf, math.inf).max().item())
            meter.advance(activity, values.nbytes)
        result.crcs[tensor.name] = f"{crc:08x}"
        if peak >= _FLOAT16_OVERFLOW:
            (result.not_finite if peak == math.inf else result.beyond_float16).append(tensor.name)
        elif is_weight and peak == 0 and sum(side > 1 for side in tensor.shape) > 1:
            result.zeros.append(tensor.name)
    return result


def sha256(path: Path, meter: Meter, activity: str) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
            meter.advance(activity, len(block))
    return digest.hexdigest()


def hub_checksum(folder: Path, file: str) -> str | None:
    """The hub's client names a large file in its cache by its SHA-256, and notes that down if it saves elsewhere."""
    path = (folder / file).resolve()
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):
        return path.name
    with suppress(OSError, ValueError):
        _, checksum, downloaded = (folder / ".cache/huggingface/download" / f"{file}.metadata").read_text().split()
        if _SHA256.fullmatch(checksum) and path.stat().st_mtime <= float(downloaded) + 1:  # not saved again since
            return checksum
    return None
