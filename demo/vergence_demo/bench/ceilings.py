"""What the hardware allows: its measured bandwidth and arithmetic, set against what a request must read and compute."""

import time
from collections.abc import Callable

import torch

from vergence import Engine
from vergence.inputs.prompt import Prompt, View

from .workload import Workload


def measure_ceilings(device_type: str, dtype_name: str) -> dict[str, float]:
    on_gpu, dtype = device_type == "cuda", getattr(torch, dtype_name)

    def best_seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            for _ in range(10 if on_gpu else 1):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - began) / (10 if on_gpu else 1))
        return min(times)

    source, target = torch.ones(2, 2**27, device=device_type)
    side = 8192 if on_gpu else 1536
    matrix = torch.randn(side, side, device=device_type).to(dtype)
    copying = 2 * source.nbytes / best_seconds(lambda: target.copy_(source))
    return {
        "bytes_a_second": copying if on_gpu else max(copying, source.nbytes / best_seconds(source.sum)),
        "flop_a_second": 2 * side**3 / best_seconds(lambda: matrix @ matrix.T),
    }


def limits(
    engine: Engine, workload: Workload, prompts: dict[str, Prompt], ceilings: dict[str, float]
) -> dict[str, float]:
    """A decode step must read every weight and its context; a prompt must do its products. For one device."""
    spec, size = engine.family.decoder, getattr(torch, engine.decisions.setup.dtype).itemsize
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_size
    body = spec.layers * spec.width * (attention + (3 if spec.gated else 2) * spec.mlp_width)
    weight_bytes = engine.loaded[0].decoder_bytes - (0 if spec.tied else size * spec.vocabulary * spec.width)

    def prompt_seconds(prompt: Prompt) -> float:
        tokens = len(prompt.token_ids)
        flop = 2 * tokens * body + 2 * spec.layers * tokens**2 * spec.heads * spec.head_size
        for span in prompt.spans:
            assert engine.family.vision
            assert isinstance(span.item, View)
            tower = engine.family.vision.spec
            patches = tower.rows(*span.item.size)
            whole = len(tower.whole_view_blocks) if tower.window else tower.layers
            attended = whole * patches + (tower.layers - whole) * min(patches, ((tower.window or 0) * tower.merge) ** 2)
            products = 8 * tower.width + (6 if tower.gated else 4) * tower.mlp_width
            flop += patches * tower.width * (tower.layers * products + 4 * attended)
        return flop / ceilings["flop_a_second"]

    def step_seconds(requests: int) -> float:
        context = 2 * spec.layers * spec.kv_heads * spec.head_size * len(prompts["first_token"].token_ids)
        return (weight_bytes + size * requests * context) / ceilings["bytes_a_second"]

    batch = workload.batch * prompt_seconds(prompts["first_token"])
    return {row: 1000 * prompt_seconds(prompt) for row, prompt in prompts.items()} | {
        "decode": 1 / step_seconds(1),
        "batch": batch + (workload.reply_tokens - 1) * step_seconds(workload.batch),
    }
