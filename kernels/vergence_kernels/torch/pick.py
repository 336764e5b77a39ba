"""Picks one token from each row of logits.

Adding Gumbel noise and taking the largest samples from the softmax. The noise is a hash of a row's key and the token
id, so a seeded request draws the same token whatever shares its batch, on every rank.
"""

import torch
from torch import Tensor

NOT_FINITE = -1
MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97  # odd multipliers that spread every input bit over 32 output bits
_LOW_32 = 0xFFFFFFFF


def pick_tokens(logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
    """int32 token ids; `NOT_FINITE` for a row that holds NaN or an infinity.

    Logits below a row's floor are left out. Temperature 0 takes the largest logit, the first among equals.
    `keys` is int32 `[rows, 2]`.
    """
    tokens = logits.argmax(-1)
    for row in temperatures.nonzero().flatten().tolist():
        first, second = keys[row].long() & _LOW_32
        bits = _mix(_mix(torch.arange(logits.shape[1], device=logits.device) ^ first) ^ second)
        uniform = ((bits >> 9).float() + 0.5) / 2**23
        scores = logits[row] - temperatures[row] * torch.log(-torch.log(uniform))
        tokens[row] = scores.masked_fill(logits[row] < floors[row], -torch.inf).argmax()
    return tokens.masked_fill(~logits.isfinite().all(-1), NOT_FINITE).int()


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST & _LOW_32
    bits = (bits ^ (bits >> 15)) * MIX_SECOND & _LOW_32
    return bits ^ (bits >> 15)
