"""Runs an implementation of the sampler on given logits, and holds it to the one in PyTorch."""

import math
import random

import numpy as np
import torch

from vergence_kernels import sample_params as layout
from vergence_kernels.sample_params import NONE, SampleParams
from vergence_kernels.torch import sample as reference
from vergence_kernels.torch.sample import SamplerState


def sampled(sample, logits, settings, state=None, seed=0):
    """`settings` has, for each row, fields of `SampleParams`, and perhaps a `mask_row` or a `forced` token."""
    chance, rows = random.Random(seed), b""
    for slot, given in enumerate(map(dict, settings)):
        draw = given.pop("mask_row", NONE), given.pop("forced", NONE), chance.getrandbits(64)
        rows += SampleParams(**{"request_slot": slot} | given).pack() + layout.pack_draw(*draw)
    state = state or SamplerState.empty(len(logits), logits.shape[1], logits.device)
    return sample(logits, torch.from_numpy(layout.as_array(rows)).to(logits.device), state).cpu()


def random_case(rows, vocabulary, device, seed):
    """Flat and peaked rows, some full of ties, under every mixture of settings."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, vocabulary, generator=generator)
    logits *= torch.tensor([chance.choice([0.5, 2, 6]) for _ in range(rows)])[:, None]
    logits[::3], logits[1::7] = logits[::3].bfloat16().float(), logits[1::7].round()
    words = layout.mask_words(vocabulary)
    masks = torch.randint(-(2**31), 2**31, (rows, words), dtype=torch.int32, generator=generator)
    masks[::2, 1:] = 0  # fewer tokens than some top-k
    counts = torch.randint(-20, 8, (rows, vocabulary), dtype=torch.int32, generator=generator).clamp(min=0)
    state = torch.zeros(rows, dtype=torch.int32), counts, torch.randn(rows, vocabulary, generator=generator), masks

    def settings(row):
        temperature = chance.choice([0, 0.3, 0.7, 0.7, 1, 2.5])
        return {
            "temperature": temperature,
            "top_k": chance.choice([0, 0, 0, 2, 20, 50, 700, 4500, 2**31 - 1]),
            "top_p": chance.choice([1, 1, 0.95, 0.8, 0.3, 0.01, 0]),
            "min_gap": chance.choice([-math.inf] * 3 + [temperature * math.log(0.05)]),
            "top_logprobs": chance.choice([NONE, NONE, 0, 5, 20]),
            "mask_row": chance.choice([NONE] * 3 + [rows - 1 - row]),
            **{"repetition_penalty": 1.3, "presence_penalty": 1.5, "frequency_penalty": -0.1},
            **{name: chance.random() < 0.3 for name in ("penalized", "biased")},
        }

    return logits.to(device), [settings(row) for row in range(rows)], SamplerState(*(t.to(device) for t in state))


def assert_samples_as_pytorch(sample, rows, vocabulary, device, seed=0):
    logits, settings, state = random_case(rows, vocabulary, device, seed)
    other_state = SamplerState(*(tensor.clone() for tensor in state))
    ours, theirs = sampled(sample, logits, settings, state), sampled(reference.sample, logits, settings, other_state)
    differing = [settings[row] for row in range(rows) if ours[row, layout.TOKEN] != theirs[row, layout.TOKEN]]
    assert not differing
    assert torch.equal(state.last_tokens, other_state.last_tokens)
    assert torch.equal(state.counts, other_state.counts)
    for result, exact, given in zip(ours, logits.cpu().double().log_softmax(1), settings, strict=True):
        if (top := given["top_logprobs"]) != NONE:
            numbers, ids = result.view(torch.float32), result[layout.TOP_IDS :][:top]
            assert abs(numbers[layout.LOGPROB] - exact[result[layout.TOKEN]]) < 1e-5
            if given["mask_row"] != NONE:
                bits = np.unpackbits(state.masks[given["mask_row"]].cpu().numpy().view(np.uint8), bitorder="little")
                among = exact[result[layout.TOKEN]] - exact[torch.from_numpy(bits[:vocabulary] > 0)].logsumexp(0)
                assert abs(numbers[layout.ALLOWED_LOGPROB] - among) < 1e-5
            assert torch.equal(exact[ids], exact.topk(top).values)
            assert len(set(ids.tolist())) == top
            assert torch.allclose(numbers[layout.TOP_VALUES :][:top].double(), exact[ids], rtol=0, atol=1e-5)


def assert_handles_edges(sample, device):
    logits = torch.randn(8, 5003, generator=torch.Generator().manual_seed(0)).to(device)
    logits[0, 2100] = logits[0, 4000] = logits[1, 5002] = logits[7, 3] = 9
    logits[2, 7], logits[3, 3000], logits[4, 5002], logits[6] = torch.nan, torch.inf, -torch.inf, 1
    cut = {"temperature": 1, "top_k": 3, "top_p": 0.5, "top_logprobs": 3}
    settings = [{}, {}, cut | {"forced": 5}, cut, {}, cut | {"forced": 77}, cut, {"request_slot": NONE}]
    state = SamplerState.empty(*logits.shape, device)
    tokens = sampled(sample, logits, settings, state)[:7, layout.TOKEN].tolist()
    assert tokens[:6] == [2100, 5002, *[layout.NOT_FINITE] * 3, 77]
    assert tokens[6] == sampled(reference.sample, logits, settings)[6, layout.TOKEN]  # all tie, so all may come
    assert state.last_tokens.tolist() == [*(max(token, 0) for token in tokens), 0]
