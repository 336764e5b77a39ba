"""A comparison of the engine with transformers, from the question to the report."""

import base64
import hashlib
import io
import math
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..checkpoint import Checkpoint
from ..core import Core
from ..families.quantization import quantization_of
from ..limits import GIB
from ..media.sources import Access
from ..prompt import Prompt
from ..reference.fingerprint import fingerprint
from ..worker.hardware import inspect_device
from .defaults import differing_defaults
from .engine_side import EngineRun
from .question import read_question
from .reference_files import for_reference
from .reference_side import ReferenceOptions, ReferenceRun, Watch, refuse_untrusted, wider_than
from .report import Comparison
from .sharing import share_settings
from .verdict import Judge

_KEPT_ROWS = 48  # of each stage, in a saved file
_ACTIVATIONS = 2 * GIB
_CUDA_CONTEXT = 0.6 * GIB


def compare_engine(
    core: Core,
    messages: Any,
    options: ReferenceOptions,
    max_tokens: int | None = None,
    pixels: tuple[int | None, int | None] = (None, None),
    watch: Watch = lambda what, tokens: None,
) -> Comparison:
    penalty, trust = core.sampling({}).repetition_penalty, core.options.trust_remote_code
    question = read_question(messages, core.family.takes, max_tokens, penalty, core.tokenizer)
    prompt = core.prompter.chat(question.messages(), Access(), *pixels)
    room = core.max_length - prompt.length
    question.max_tokens = min(question.max_tokens, room, core.options.max_new_tokens or room)
    share_settings(core, question, pixels)
    other = Checkpoint(options.model) if options.model else None
    refuse_untrusted(other or core.checkpoint, trust)

    engine = EngineRun(core, prompt, question, watch)
    with TemporaryDirectory(prefix="vergence-") as folder, ExitStack() as loan:
        setup = core.decisions.setup
        checkpoint = for_reference(other or core.checkpoint, Path(folder, "checkpoint"), trust, None if other else core)
        dtypes = (setup.dtype, setup.vision_dtype if prompt.spans else setup.dtype)
        grant = _grant_memory(core, checkpoint, wider_than(dtypes), loan)
        settings = grant | {"trust_remote_code": trust, "vocabulary": core.family.decoder.vocabulary}
        reference = ReferenceRun(checkpoint, options, question, dtypes, watch, Path(folder), **settings)
    engine.force(reference.forced)

    judge = Judge(engine, reference, question)
    verdict, first_stage, summary = judge.verdict()
    if other and verdict == "mismatch":
        summary += _what_else_differs(core, other)
    pixels_differ = any(finding.fault and finding.stage.name == "pixels" for finding in judge.findings)
    moved = ["The GPU had no room to spare, so transformers ran on the CPU."] * (grant["device"] != core.device_type)
    unpacked = ["The reference ran the 4-bit weights, dequantized."] * bool(quantization_of(other or core.checkpoint))
    return Comparison(
        verdict=verdict,
        first_stage=first_stage,
        summary=summary,
        stages=[finding.stage for finding in judge.findings],
        parting=judge.parting,
        engine=engine.side(),
        reference=reference.side(core.tokenizer.pieces),
        positions=judge.positions,
        defaults=differing_defaults(reference, question),
        notes=prompt.notices + moved + unpacked + reference.facts["notes"],
        inputs=question.inputs(),
        pixels=_most_different_views(engine, reference) if pixels_differ else [],
        fingerprints=_kept_rows(engine, prompt),
    )


def _grant_memory(core: Core, checkpoint: Checkpoint, wide: str, loan: ExitStack) -> dict[str, Any]:
    """On a GPU: what the plan leaves unused, and as much of the KV pool as the reference needs besides."""
    if core.device_type == "cuda":
        sizes = [math.prod(tensor.shape) * getattr(torch, wide).itemsize for tensor in checkpoint.tensors.values()]
        plan = core.decisions.memory
        room, wanted = plan.budget - plan.used - _CUDA_CONTEXT, 2 * sum(sizes) + _ACTIVATIONS
        if room < wanted:
            room += loan.enter_context(core.lending_memory(int(wanted - room)))
        if room > 3 * max(sizes) + _ACTIVATIONS / 2:  # the embedding and the head stay while blocks come and go
            return {"device": "cuda", "memory": int(room)}
    return {"device": "cpu", "memory": inspect_device(torch.device("cpu")).free_bytes}


def _what_else_differs(core: Core, other: Checkpoint) -> str:
    if core.decisions.setup.random_weights:
        return " The engine runs random weights."
    if bool(quantization_of(core.checkpoint)) != bool(quantization_of(other)):
        return " Only one side is quantized, so this is expected: the errors and the KL divergence show what it costs."
    ours, theirs = ({name: t.shape for name, t in core.family.stored(c).items()} for c in (core.checkpoint, other))
    if differing := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        name = differing[0]
        return f" The checkpoints differ in shape: {name} is {list(ours[name])} here and {list(theirs[name])} there."
    return ""


def _most_different_views(engine: EngineRun, reference: ReferenceRun) -> list[str]:
    """Both are turned back into pictures by the reference's mean and std, so that a wrong one shows as a tint."""

    def gap(pair: tuple[np.ndarray, np.ndarray]) -> float:
        return float(np.abs(pair[0] - pair[1]).mean()) if pair[0].shape == pair[1].shape else math.inf

    sight = engine.core.family.sight
    assert sight
    ours = (sight.spec.mean, sight.spec.std)  # for code that does not tell
    mean, std = (np.array(theirs or own) for theirs, own in zip(reference.facts["mean_and_std"], ours, strict=True))
    encoded = []
    for view in max(zip(engine.views, reference.views, strict=False), key=gap, default=()):
        file, frame = io.BytesIO(), view.reshape(-1, *view.shape[-3:])[0]
        Image.fromarray(np.rint((frame * std + mean).clip(0, 1) * 255).astype(np.uint8)).save(file, "PNG")
        encoded.append(base64.b64encode(file.getvalue()).decode())
    return encoded


def _kept_rows(engine: EngineRun, prompt: Prompt) -> dict[str, list[list[float]]]:
    """Evenly spread rows of the prompt, which another run of the same question has too."""
    length = len(prompt.token_ids)
    stages = {
        name: rows if name.startswith(("vision", "audio")) else rows[:length] for name, rows in engine.stages.items()
    }
    embeddings = stages.pop("embeddings")
    if prompt.spans:
        stages["projector"] = np.concatenate([embeddings[span.start : span.stop] for span in prompt.spans])
    if engine.views:
        stages["pixels"] = np.concatenate([fingerprint(torch.from_numpy(view).flatten(-2)) for view in engine.views])
    for name, exact in (("tokens", np.array(prompt.token_ids)), ("positions", stages["positions"])):
        stages[name] = np.frombuffer(hashlib.sha256(exact.astype("<i8").tobytes()).digest(), np.uint8)[None] + 1.0
    if len(first_logits := engine.paths["recorded"][:1]):
        stages["logits"] = fingerprint(torch.from_numpy(first_logits))
    spread = {
        name: rows[np.unique(np.linspace(0, len(rows) - 1, _KEPT_ROWS, dtype=int))] for name, rows in stages.items()
    }
    return {name: rows.tolist() for name, rows in spread.items() if np.isfinite(rows).all()}
