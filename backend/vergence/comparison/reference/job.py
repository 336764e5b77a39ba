"""One comparison's work on the reference side: a free reply, then one reply traced in each dtype."""

import platform
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .built_in import BuiltIn
from .model import Job, ReferenceModel
from .network import Network
from .published import own_code
from .routing import Arrays, Routing, near_ties

Emit = Callable[..., None]
Ask = Callable[..., dict[str, Any]]  # emits, and waits for the answer


class Timer:
    """A streamer, in transformers' terms: it is given the prompt, and then each token."""

    def __init__(self, emit: Emit) -> None:
        self.times: list[float] = []
        self.tokens: list[int] = []
        self._emit = emit

    def put(self, tokens: torch.Tensor) -> None:
        if self.times:
            self.tokens.append(int(tokens.item()))
            self._emit(token=self.tokens[-1])
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


@torch.no_grad()
def run_job(job: Job, emit: Emit, ask: Ask) -> dict[str, Any]:
    """Arrays go to files in the job's `out` folder; all else is returned."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # float32 must mean float32
    if job["device"] != "cpu":
        torch.cuda.set_device(job["device"])
        total = torch.cuda.get_device_properties(job["device"]).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, job["memory"] / total))
    emit(status="Loading the reference")
    reference = own_code(job) if job["own_code"] else BuiltIn(job)
    network, own_settings = Network(reference), getattr(reference.model, "generation_config", None)
    own_settings = own_settings.to_diff_dict() if own_settings else {}

    emit(status="The reference is answering")
    with network.running_in(*job["dtypes"]["shown"]), network.scoring(1):
        facts = _reply(job, reference, network, emit)
    forced = job["forced_ids"] or facts["token_ids"]
    # The last token is only scored. So it may be one that a side cannot read: a placeholder, or an unknown id.
    placeholders = {getattr(reference.model.config, f"{kind}_token_id", None) for kind in ("image", "video")}
    unreadable = (n for n, token in enumerate(forced) if token in placeholders or token >= job["vocabulary"])
    forced = forced[: next(unreadable, len(forced)) + 1]

    routes = dict(np.load(ask(routes_for=forced)["file"])) if network.routers else {}
    files = _traces(job, reference, network, Routing(network.routers, routes), forced, emit)
    np.savez(Path(job["out"], "views.npz"), *reference.views())
    return facts | {
        "prompt_token_ids": reference.prompt_ids,
        "forced": forced,
        "files": files,
        "mean_and_std": reference.mean_and_std,
        "resize": reference.resize,
        "generation_config": own_settings,
        "habits": list(dict.fromkeys(reference.habits)),
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
        "notes": list(dict.fromkeys(reference.notes)),
    }


def _traces(
    job: Job, reference: ReferenceModel, network: Network, routing: Routing, forced: list[int], emit: Emit
) -> dict[str, str]:
    """The file for each role. If experts nearly tie, the role `flipped` is the narrow run with all those reversed."""
    roles = {role: tuple(dtypes) for role, dtypes in job["dtypes"].items()}
    files = {role: str(Path(job["out"], "-".join(dtypes) + ".npz")) for role, dtypes in roles.items()}

    def trace(role: str, near: dict[str, float]) -> Arrays:
        """Returns the routers' logits."""
        dtypes = roles[role]
        emit(status=f"Tracing the reference in {dtypes[0]}")
        if job["attention"] == "flash_attention_2" and {"float32", "float64"} & set(dtypes):
            reference.model.set_attn_implementation("sdpa")
        if network.routers and dtypes[0] == "float64":  # which the grouped products do not take
            reference.model.set_experts_implementation("eager")
        rounding = (
            network.rounding_inputs(job["rounds_inputs"]) if job["rounds_inputs"] and role != "wide" else nullcontext()
        )
        with network.running_in(*dtypes), rounding, routing.followed(near) as logits:
            arrays: dict[str, Any] = network.trace(forced, role == "wide") | logits
        np.savez(files[role], **arrays)
        return logits

    # The widest comes last, so that the views which are read back afterwards have not been rounded.
    narrower = {dtypes: role for role, dtypes in roles.items() if dtypes != roles["wide"]}
    rounded = [trace(narrower[dtypes], {}) for dtypes in sorted(narrower, key=lambda one: "float32" in one)]
    if near := near_ties(trace("wide", {}), *rounded):
        roles["flipped"], files["flipped"] = roles["narrow"], str(Path(job["out"], "flipped.npz"))
        trace("flipped", near)
    return files


def _reply(job: Job, reference: ReferenceModel, network: Network, emit: Emit) -> dict[str, Any]:
    timer = Timer(emit)
    # In place of the checkpoint's, whose beams or n-gram rules would otherwise fill in whatever is left unset.
    reference.decoder.generation_config = transformers.GenerationConfig(
        max_new_tokens=job["max_tokens"],
        repetition_penalty=job["repetition_penalty"],
        eos_token_id=job["stop_ids"] or None,
        pad_token_id=next(iter(job["stop_ids"]), 0),
    )
    began = time.perf_counter()
    reference.generate(timer)
    return {
        "token_ids": timer.tokens,
        "first_token_seconds": timer.times[1] - began,
        "seconds": timer.times[-1] - began,
        "memory": _peak_memory(network.device),
        "used": dict(network.used),
        "attention": reference.decoder.config._attn_implementation,
        "hardware": torch.cuda.get_device_name() if network.device.type == "cuda" else f"{platform.machine()} CPU",
    }


def _peak_memory(device: torch.device) -> tuple[int | None, str]:
    """The bytes, and what they count."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(), "peak allocated"
    try:
        import resource
    except ImportError:  # Windows
        return None, ""
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "peak of its process"
