import torch
from torch import Tensor

from ..sample_params import RESULT_WORDS, ROW_WORDS, mask_words
from ..torch.sample import MIX_FIRST, MIX_SECOND, SamplerState
from .jobs import address, empty, i64, pointer, run, struct

Sampling = struct(
    "Sampling",
    logits=pointer, params=pointer, results=pointer,
    last_tokens=pointer, counts=pointer, biases=pointer, masks=pointer,
    rows=i64, row_stride=i64, vocabulary=i64, slots=i64, mask_rows=i64, mix_first=i64, mix_second=i64, threads=i64,
)  # fmt: skip


def sample(logits: Tensor, params: Tensor, state: SamplerState) -> Tensor:
    """Raises `IndexError` for a request slot, a mask or a forced token that is out of range."""
    (rows, vocabulary), slots = logits.shape, len(state.last_tokens)
    assert logits.dtype is torch.float32 and logits.stride(1) == 1 and params.shape == (rows, ROW_WORDS)
    assert state.counts.shape == state.biases.shape == (slots, vocabulary)
    assert state.masks.shape[1] == mask_words(vocabulary)
    results = empty(rows, RESULT_WORDS, dtype=torch.int32)
    job = Sampling(
        logits=logits.data_ptr(),
        params=address(params),
        results=address(results),
        last_tokens=address(state.last_tokens),
        counts=address(state.counts),
        biases=address(state.biases, torch.float32),
        masks=address(state.masks),
        rows=rows,
        row_stride=logits.stride(0),
        vocabulary=vocabulary,
        slots=slots,
        mask_rows=len(state.masks),
        mix_first=MIX_FIRST,
        mix_second=MIX_SECOND,
    )
    run("sample", job)
    return results
