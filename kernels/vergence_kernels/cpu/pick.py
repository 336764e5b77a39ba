import torch
from torch import Tensor

from ..torch import pick
from .jobs import address, i64, pointer, run, struct

Picking = struct(
    "Picking",
    logits=pointer, temperatures=pointer, floors=pointer, keys=pointer, tokens=pointer,
    rows=i64, vocabulary=i64, mix_first=i64, mix_second=i64, not_finite=i64, threads=i64,
)  # fmt: skip


def pick_tokens(logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
    tokens = torch.empty(len(logits), dtype=torch.int32)
    logits, temperatures, floors = (x.float().contiguous() for x in (logits, temperatures, floors))
    job = Picking(
        logits=logits.data_ptr(),
        temperatures=temperatures.data_ptr(),
        floors=floors.data_ptr(),
        keys=address(keys),
        tokens=address(tokens),
        rows=logits.shape[0],
        vocabulary=logits.shape[1],
        mix_first=pick.MIX_FIRST,
        mix_second=pick.MIX_SECOND,
        not_finite=pick.NOT_FINITE,
    )
    run("pick_tokens", job)
    return tokens
