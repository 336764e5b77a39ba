"""Runs the question through the serving code itself: freely, recorded, and batched. No cache is consulted."""

import platform
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Protocol

import numpy as np
import torch

from vergence_kernels.torch.patchify import patch_places

from ..errors import NotFinite
from ..generation_config import GenerationRules
from ..inputs.prompt import Prompt, View
from ..inputs.vision import VisionProcessor
from ..loaded import LoadedModel
from ..models.encoders.patches import PatchOrder
from ..replies import Reply, Stream
from ..runtime.request import Probe
from ..sampling import Sampling
from .question import Question
from .reference_side import Stages, Watch, describe_views
from .report import Side


class Submitter(Protocol):
    """The part of `Engine` that a comparison calls."""

    def prepare(self, messages: Any, *, min_pixels: int | None = None, max_pixels: int | None = None) -> Prompt: ...

    def prepare_completion(self, text_or_ids: list[int]) -> Prompt: ...

    def sampling(self, settings: Mapping[str, Any] | None = None) -> Sampling: ...

    def submit(self, prompt: Prompt, sampling: Sampling | None = None, probe: Probe | None = None) -> Stream: ...


class EngineRun:
    def __init__(self, engine: Submitter, model: LoadedModel, prompt: Prompt, question: Question, watch: Watch) -> None:
        """Starts with the free reply."""
        self.model, self.prompt = model, prompt
        self._engine, self._question, self._watch = engine, question, watch
        self.token_ids: list[int] = []
        probe = Probe()
        self._reply = self._run(probe, question.max_tokens, self.token_ids)
        self.failed = self._reply is None
        self.free_logits = self._logits(probe)
        self.paths: dict[str, np.ndarray] = {}  # logits for the forced reply
        self.stages: Stages = {}
        self.views: list[np.ndarray] = []

    def record(self, tokens: list[int]) -> Stages:
        """Forces a reply, and keeps its stages. Returns the experts that each router chose for each row."""
        self._watch("Recording the engine's stages", [])
        recorded = Probe(self._known(tokens), record=True)
        self._run(recorded, len(tokens))
        self._gather(recorded)
        self.paths["recorded"] = self._logits(recorded)
        return {stage: self.stages.pop(stage) for stage in list(self.stages) if stage.startswith("router.")}

    def force(self, tokens: list[int]) -> None:
        engine, model, tokens = self._engine, self.model, self._known(tokens)
        graphs = "graph-captured" if model.loaded[0].graphs else "serving"
        if "recorded" not in self.paths:
            self.record(tokens)
        pairs = enumerate(zip(self.token_ids, tokens, strict=False))
        shared = next((index + 1 for index, (ours, theirs) in pairs if ours != theirs), len(tokens))
        self.paths[graphs] = self.free_logits[:shared]

        self._watch("Running the engine's batched path", [])
        batched = Probe(tokens)
        with ExitStack() as company:
            if model.options.max_batch_size > 1:
                chunks = len(self.prompt.token_ids) // model.decisions.memory.capacity.step_tokens
                length = len(tokens) + len(self.prompt.spans) + chunks + 64
                other = engine.sampling({"max_tokens": length, "ignore_eos": True})
                company.enter_context(engine.submit(engine.prepare_completion(self.prompt.token_ids[-1:]), other))
            self._run(batched, len(tokens))
        self.paths[f"{graphs}, batched"] = self._logits(batched)

    def side(self) -> Side:
        model, setup, memory = self.model, self.model.decisions.setup, self.model.decisions.memory
        attention = ", ".join(dict.fromkeys(model.loaded[0].attention.values()))
        settings = {"model": model.checkpoint.name, "dtype": setup.dtype, "attention": attention}
        if views := [span.item.pixels for span in self.prompt.spans if isinstance(span.item, View)]:
            settings |= {"vision dtype": setup.vision_dtype, "resize": "Pillow", "views": describe_views(views)}
        settings |= {"quantization": own.kind} if (own := model.family.decoder.quantization) else {}
        settings |= {"ranks": str(model.options.tp), "deterministic": str(setup.deterministic)}
        settings |= {"hardware": model.hardware[0].name, "python": platform.python_version()}
        cached = memory.request_bytes(len(self.prompt.token_ids) + len(self.token_ids))
        return Side(
            name="Vergence",
            token_ids=self.token_ids,
            pieces=model.tokenizer.pieces(self.token_ids),
            prompt_tokens=len(self.prompt.token_ids),
            first_token_seconds=self._reply.first_token_seconds if self._reply else None,
            seconds=self._reply.seconds if self._reply else None,
            memory_bytes=model.options.tp * (memory.weights + cached),
            memory_measure="weights and this request's cache",
            settings=settings | _versions("torch", "triton", "transformers", "vergence"),
        )

    def _known(self, tokens: list[int]) -> list[int]:
        """Another checkpoint's reply may end with a token that this one does not have."""
        return [min(token, self.model.family.decoder.vocabulary - 1) for token in tokens]

    def _run(self, probe: Probe, length: int, tokens: list[int] | None = None) -> Reply | None:
        """None if the logits stopped being finite. What was recorded until then still says where."""
        probe.salt = secrets.token_hex(8)
        spans = [
            span._replace(item=replace(span.item, key=f"{probe.salt}-{index}", record=probe.record))
            for index, span in enumerate(self.prompt.spans)
        ]
        settings = {"temperature": 0, "repetition_penalty": self._question.repetition_penalty, "max_tokens": length}
        sampling = self._engine.sampling(settings | {"ignore_eos": bool(probe.forced)})
        sampling = replace(sampling, rules=GenerationRules())  # the reference runs without them too
        try:
            with self._engine.submit(replace(self.prompt, spans=spans), sampling, probe) as stream:
                for piece in stream:
                    if tokens is not None:
                        tokens += piece.token_ids
                        self._watch("engine", tokens)
                return piece.reply
        except NotFinite:
            return None

    def _logits(self, probe: Probe) -> np.ndarray:
        return np.stack(probe.logits) if probe.logits else np.empty((0, self.model.family.decoder.vocabulary))

    def _gather(self, probe: Probe) -> None:
        """Puts each stage's rows in the order that the published model has them."""
        vision = self.model.family.vision
        items = {f"{probe.salt}-{n}": span.item for n, span in enumerate(self.prompt.spans)}
        for stage, parts in probe.stages.items():
            if isinstance(vision, VisionProcessor) and stage.startswith(("pixels", "vision")):
                by_view = [(parts[key], item) for key, item in items.items() if isinstance(item, View) and key in parts]
                if stage == "pixels":
                    self.views = [_picture(vision, *view) for view in by_view]
                else:
                    ordered = [_row_by_row(vision, *view) if vision.rows_first else view[0] for view in by_view]
                    self.stages[stage] = np.concatenate(ordered)
            elif stage.startswith("audio"):
                [self.stages[stage]] = parts.values()
            else:  # after a preemption, runs overlap
                runs = [(int(start), rows) for start, rows in parts.items()]
                whole = np.empty((max(start + len(rows) for start, rows in runs), runs[0][1].shape[1]))
                for start, rows in runs:
                    whole[start : start + len(rows)] = rows
                self.stages[stage] = whole


def _row_by_row(vision: VisionProcessor, rows: np.ndarray, view: View) -> np.ndarray:
    """A class token stays in front."""
    order = PatchOrder(vision.spec, *view.size[::-1], torch.device("cpu"))
    patches = torch.arange(order.grid[0] * order.grid[1])
    down, across = patch_places(patches, order.grid[1], vision.spec.merge, order.tokens).T.numpy()
    return np.concatenate((rows[: -len(down)], rows[-len(down) :][np.lexsort((across, down))]))


def _picture(vision: VisionProcessor, rows: np.ndarray, view: View) -> np.ndarray:
    patch = vision.spec.patch
    across, down = (side // patch for side in view.size)
    grid = _row_by_row(vision, rows, view)[-down * across :].reshape(down, across, 3, -1, patch, patch)
    frames = grid.transpose(3, 0, 4, 1, 5, 2).reshape(-1, down * patch, across * patch, 3)
    return frames if view.pixels.ndim == 4 else frames[0]


def _versions(*packages: str) -> dict[str, str]:
    versions = {}
    for package in packages:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions
