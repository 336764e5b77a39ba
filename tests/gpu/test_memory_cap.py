import numpy as np
import torch

from support.requests import Started, ask, noise, run
from vergence.limits import GIB
from vergence.models.encoders import connectors, vision

FORCED = [1000, 2000, 3000, 4000]


def test_eight_of_the_largest_images_within_eight_gibibytes(start_2b, monkeypatch):
    requests = [ask(noise(224, 224, seed).resize((3584, 3584)), "Read this.") for seed in range(9)]
    settings = {"forced": FORCED, "max_tokens": len(FORCED)}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with start_2b(gpu_memory="8GiB", num_blocks=None) as engine:
        print(*engine.info.summary, sep="\n")
        results = [run(engine, requests[0], **settings)]
        results += [started.result() for started in [Started(engine, request, **settings) for request in requests[1:]]]
    allocated, reserved = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
    print(f"peak: {allocated:.2f} GiB allocated, {reserved:.2f} GiB reserved")
    assert reserved <= 8
    assert all(reply.image_tokens == 16384 and reply.token_ids == FORCED and not reply.notices for reply, _ in results)

    for module in (vision, connectors):
        monkeypatch.setattr(module, "CHUNK", 2**16)
    unchunked = {"max_step_tokens": 2**15, "max_batch_size": 1}
    with start_2b(**unchunked) as engine:
        whole = [run(engine, requests[index], **settings)[1] for index in (0, 8)]
    with start_2b(**unchunked, dtype="float16") as engine:  # eight times finer, so it shows what rounding amounts to
        finer = [run(engine, requests[index], **settings)[1] for index in (0, 8)]
    for (_, capped), uncapped, yardstick in zip(results[::8], whole, finer, strict=True):
        apart, rounding = np.linalg.norm(capped - uncapped), np.linalg.norm(uncapped - yardstick)
        print(f"capped and uncapped logits are {apart / rounding:.2f} of bfloat16's own error apart")
        assert apart <= 2**0.5 * rounding  # two independent roundings
