"""A comparison of the engine with transformers, from the question to the report."""

import base64
import hashlib
import io
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

from vergence_kernels.torch.matmul import FEW_ROWS

from .. import machine
from ..checkpoint import Checkpoint
from ..families.quantization import quantization_of
from ..inputs.prompt import Prompt
from ..inputs.vision import VisionProcessor
from ..limits import GIB
from ..loaded import LoadedModel
from .defaults import differing_defaults
from .engine_side import EngineRun, Submitter
from .question import read_question
from .reference.fingerprint import fingerprint
from .reference_files import for_reference
from .reference_side import ReferenceOptions, ReferenceRun, Watch, refuse_untrusted, wider_than
from .report import Comparison
from .sharing import share_settings
from .two_files import FLIPPED
from .verdict import Judge

_KEPT_ROWS = 48  # of each stage, in a saved file
_ACTIVATIONS = 2 * GIB
_CUDA_CONTEXT = 0.6 * GIB


def compare_engine(
    engine: Submitter,
    messages: Any,
    options: ReferenceOptions,
    max_tokens: int | None = None,
    pixels: tuple[int | None, int | None] = (None, None),
    watch: Watch = lambda what, tokens: None,
    *,
    model: LoadedModel,
    lend_memory: Callable[[int], AbstractContextManager[int]],
) -> Comparison:
    penalty, trust = engine.sampling({}).repetition_penalty, model.options.trust_remote_code
    question = read_question(messages, model.family.takes, max_tokens, penalty, model.tokenizer)
    prompt = engine.prepare(question.messages(), min_pixels=pixels[0], max_pixels=pixels[1])
    room = model.decisions.memory.max_length - prompt.length
    question.max_tokens = min(question.max_tokens, room, model.options.max_new_tokens or room)
    share_settings(model, question, pixels)
    other = Checkpoint(options.model) if options.model else None
    refuse_untrusted(other or model.checkpoint, trust)

    ours = EngineRun(engine, model, prompt, question, watch)
    with TemporaryDirectory(prefix="vergence-") as folder, ExitStack() as loan:
        setup = model.decisions.setup
        checkpoint = for_reference(
            other or model.checkpoint, Path(folder, "checkpoint"), trust, None if other else model
        )
        dtypes = (setup.dtype, setup.vision_dtype if prompt.spans else setup.dtype)
        grant = _grant_memory(model, checkpoint, wider_than(dtypes), lambda size: loan.enter_context(lend_memory(size)))
        settings = grant | {"trust_remote_code": trust, "vocabulary": model.family.decoder.vocabulary}
        settings["may_lack_weights"] = setup.random_weights and not other  # only those that we run are drawn
        settings["rounds_inputs"] = rounding = None if other else _rounding_of_inputs(model, len(prompt.token_ids))
        reference = ReferenceRun(checkpoint, options, question, dtypes, watch, Path(folder), ours.record, **settings)
    ours.force(reference.forced)

    judge = Judge(ours, reference, question)
    verdict, first_stage, summary = judge.verdict()
    if other and verdict == "mismatch":
        summary += _what_else_differs(model, other)
    pixels_differ = any(finding.fault and finding.stage.name == "pixels" for finding in judge.findings)
    moved = ["The GPU had no room to spare, so transformers ran on the CPU."] * (
        grant["device"] == "cpu" != model.device.type
    )
    theirs = quantization_of(other) if other else model.family.decoder.quantization
    unpacked = [f"The reference ran the {theirs.kind[-1]}-bit weights, dequantized."] if theirs else []
    unpacked += ["The engine rounds each product's input to 8 bits here, which counts as rounding."] * bool(rounding)
    return Comparison(
        verdict=verdict,
        first_stage=first_stage,
        summary=summary,
        stages=[finding.stage for finding in judge.findings],
        parting=judge.parting,
        engine=ours.side(),
        reference=reference.side(model.tokenizer.pieces),
        positions=judge.positions,
        defaults=differing_defaults(reference, question),
        notes=prompt.notices + moved + unpacked + judge.notes() + reference.facts["notes"],
        inputs=question.inputs(),
        pixels=_most_different_views(ours, reference) if pixels_differ else [],
        fingerprints=_kept_rows(ours, reference, prompt),
    )


def _rounding_of_inputs(model: LoadedModel, prompt_tokens: int) -> str | None:
    """The kind of number to which the engine rounds the inputs of quantized products, if it does."""
    if not (quantization := model.family.decoder.quantization):
        return None
    if model.computes_in_fp8 and prompt_tokens > FEW_ROWS:
        return "fp8"
    return "int8" if quantization.rounds_to_int8 and model.decisions.setup.c_kernels else None


def _grant_memory(
    model: LoadedModel, checkpoint: Checkpoint, wide: str, borrow: Callable[[int], int]
) -> dict[str, Any]:
    """On a GPU: what the plan leaves unused, and as much of the KV pool as the reference needs besides."""
    if model.device.type == "cuda":
        sizes = [math.prod(tensor.shape) * getattr(torch, wide).itemsize for tensor in checkpoint.tensors.values()]
        plan = model.decisions.memory
        room, wanted = plan.budget - plan.used - _CUDA_CONTEXT, 2 * sum(sizes) + _ACTIVATIONS
        if room < wanted:
            room += borrow(int(wanted - room))
        if room > 3 * max(sizes) + _ACTIVATIONS / 2:  # the embedding and the head stay while blocks come and go
            return {"device": str(model.device), "memory": int(room)}
    return {"device": "cpu", "memory": machine.memory().available}


def _what_else_differs(model: LoadedModel, other: Checkpoint) -> str:
    if model.decisions.setup.random_weights:
        return " The engine runs random weights."
    if bool(model.family.decoder.quantization) != bool(quantization_of(other)):
        return " Only one side is quantized, so this is expected: the errors and the KL divergence show what it costs."
    ours, theirs = ({name: t.shape for name, t in model.family.stored(c).items()} for c in (model.checkpoint, other))
    if differing := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        name = differing[0]
        return f" The checkpoints differ in shape: {name} is {list(ours[name])} here and {list(theirs[name])} there."
    return ""


def _most_different_views(engine: EngineRun, reference: ReferenceRun) -> list[str]:
    """Both are turned back into pictures by the reference's mean and std, so that a wrong one shows as a tint."""

    def gap(pair: tuple[np.ndarray, np.ndarray]) -> float:
        return float(np.abs(pair[0] - pair[1]).mean()) if pair[0].shape == pair[1].shape else math.inf

    vision = engine.model.family.vision
    assert isinstance(vision, VisionProcessor)
    ours = (vision.spec.mean, vision.spec.std)  # for code that does not tell
    mean, std = (np.array(theirs or own) for theirs, own in zip(reference.facts["mean_and_std"], ours, strict=True))
    encoded = []
    for view in max(zip(engine.views, reference.views, strict=False), key=gap, default=()):
        file, frame = io.BytesIO(), view.reshape(-1, *view.shape[-3:])[0]
        Image.fromarray(np.rint((frame * std + mean).clip(0, 1) * 255).astype(np.uint8)).save(file, "PNG")
        encoded.append(base64.b64encode(file.getvalue()).decode())
    return encoded


def _kept_rows(engine: EngineRun, reference: ReferenceRun, prompt: Prompt) -> dict[str, list[list[float]]]:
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
    if (flipped := reference.flipped) and reference.facts["prompt_token_ids"] == prompt.token_ids:
        for name in [name for name in stages if name.startswith(("decoder.", "logits")) and name in flipped]:
            change = (flipped[name] - reference.narrow[name])[: len(stages[name])]
            stages[FLIPPED + name] = stages[name] + (
                fingerprint(torch.from_numpy(change)) if name == "logits" else change
            )
    spread = {
        name: rows[np.unique(np.linspace(0, len(rows) - 1, _KEPT_ROWS, dtype=int))] for name, rows in stages.items()
    }
    return {name: rows.tolist() for name, rows in spread.items() if np.isfinite(rows).all()}
