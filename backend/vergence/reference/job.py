"""One comparison's work on the reference side: a free reply, then one reply traced in each dtype."""

import platform
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .inputs import Inputs
from .network import Network

Emit = Callable[..., None]


class Timer:
    """A streamer, in transformers' terms: it is given the prompt, and then each token."""

    def __init__(self, emit: Emit) -> None:
        self.times: list[float] = []
        self._emit = emit

    def put(self, tokens: torch.Tensor) -> None:
        if self.times:
            self._emit(token=int(tokens.item()))
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


@torch.no_grad()
def run_job(job: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """Arrays go to files in the job's `out` folder; all else is returned."""
    notes: list[str] = []
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # float32 must mean float32
    if job["device"] == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, job["memory"] / total))
    emit(status="Loading the reference")
    inputs = Inputs(job, notes)
    network, prompt = Network(job, inputs.sees, notes), inputs.tensors["input_ids"][0].tolist()
    own_settings = network.model.generation_config.to_diff_dict()

    emit(status="The reference is answering")
    with network.running_in(*job["dtypes"]["shown"]):
        facts = _reply(job, inputs, network, emit)
    forced = job["forced_ids"] or facts["token_ids"]
    placeholders = {getattr(network.model.config, f"{kind}_token_id", None) for kind in ("image", "video")}
    forced = forced[: next((n + 1 for n, token in enumerate(forced) if token in placeholders), len(forced))]

    files: dict[str, str] = {}
    for role, dtypes in job["dtypes"].items():
        files[role] = str(Path(job["out"], "-".join(dtypes) + ".npz"))
        if not Path(files[role]).exists():
            emit(status=f"Tracing the reference in {dtypes[0]}")
            with network.running_in(*dtypes):
                if dtypes[0] == "float64":  # flash attention, for one, has no such kernel
                    getattr(network.model, "set_attn_implementation", lambda _: None)("sdpa")
                arrays: dict[str, Any] = network.trace(inputs.followed_by(forced[:-1]), len(forced))
            np.savez(files[role], **arrays)
    np.savez(Path(job["out"], "views.npz"), *inputs.views())
    images = getattr(inputs.processor, "image_processor", None)
    return facts | {
        "prompt_token_ids": prompt,
        "forced": forced,
        "files": files,
        "mean_and_std": [list(getattr(images, name, None) or ()) for name in ("image_mean", "image_std")],
        "resize": [inputs.default_resize, inputs.resize],
        "generation_config": own_settings,
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
        "notes": list(dict.fromkeys(notes)),
    }


def _reply(job: dict[str, Any], inputs: Inputs, network: Network, emit: Emit) -> dict[str, Any]:
    model, timer = network.model, Timer(emit)
    # In place of the checkpoint's, whose beams or n-gram rules would otherwise fill in whatever is left unset.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=job["max_tokens"],
        repetition_penalty=job["repetition_penalty"],
        eos_token_id=job["stop_ids"] or None,
        pad_token_id=next(iter(job["stop_ids"]), 0),
    )
    began = time.perf_counter()
    output = model.generate(**network.on_device(inputs.tensors), streamer=timer)
    if network.device.type == "cuda":
        memory, measure = torch.cuda.max_memory_allocated(), "peak allocated"
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        memory, measure = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "peak of its process"
    return {
        "token_ids": output[0, inputs.tensors["input_ids"].shape[1] :].tolist(),
        "first_token_seconds": timer.times[1] - began,
        "seconds": timer.times[-1] - began,
        "memory": [memory, measure],
        "used": dict(network.used),
        "attention": model.config._attn_implementation,
        "hardware": torch.cuda.get_device_name() if network.device.type == "cuda" else f"{platform.machine()} CPU",
    }
