"""Sets the two runs against each other, stage by stage, and says in words what that shows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .engine_side import EngineRun
from .measures import BAND, EPSILON, FLIP_SHARE, distance, first_difference, penalised, position
from .question import Question
from .reference.routing import margins, router_noise
from .reference_side import ReferenceRun, describe_views
from .report import Position, Stage

_REMEDIES = {
    "vision": "Look at that block's weights, activation and attention; in block 0, at the embeddings too.",
    "audio": "Look at that block's weights and attention; in block 0, at the subsampling too.",
    "audio_features": "Look at the resampling, the filter bank's settings and the dither.",
    "projector": "The encoder agrees, so look at the last norm, the merge and the connector's weights.",
    "adapter": "It stands for the processor and the tower too. Look at their settings and weights.",
    "decoder": "Look at that layer's weights, and whether --tp 1 or --attention sdpa changes it.",
}


@dataclass
class Finding:
    stage: Stage
    fault: str = ""  # in words, if the stage is beyond rounding


class Judge:
    def __init__(self, engine: EngineRun, reference: ReferenceRun, question: Question) -> None:
        self._engine, self._reference, self._question = engine, reference, question
        self._setup, self._tokenizer = engine.model.decisions.setup, engine.model.tokenizer
        self._wider_range = engine.model.decisions.wider_range
        self._last_noise = 0.0
        self.aligned = engine.prompt.token_ids == reference.facts["prompt_token_ids"]
        self.parting = first_difference(engine.token_ids, reference.facts["token_ids"])
        self.positions = self._positions()
        self.findings = self._findings()

    def verdict(self) -> tuple[str, str | None, str]:
        """The verdict, the first stage beyond rounding, and the explanation."""
        if fault := next((finding for finding in self.findings if finding.fault), None):
            same = " The replies are equal all the same." if self.parting is None else ""
            return "mismatch", fault.stage.name, fault.fault + same
        if self.parting is None:
            count = len(self._engine.token_ids)
            return "identical", None, f"Both sides wrote the same {count} tokens, and every stage is within rounding."
        words = f"They part at token {self.parting + 1}"
        if self.parting < len(self.positions):
            words += self._close_call(self.parting)
        finer = "" if self._setup.dtype == self._reference.facts["used"]["decoder"] == "float32" else _FLOAT32
        return "rounding", None, f"{words}. Every stage is within rounding, so neither side is wrong.{finer}"

    def notes(self) -> list[str]:
        return [_ADAPTED] * (self._question.adapted and bool(self._engine.prompt.spans)) + self._routing_notes()

    def _routing_notes(self) -> list[str]:
        routers = [logits for stage, logits in self._reference.wide.items() if stage.startswith("router.")]
        if not routers or any(finding.fault for finding in self.findings):
            return []
        flips = np.concatenate([margins(logits) < 0 for logits in routers])
        return [
            f"transformers was traced with Vergence's choice of experts. In {self._reference.wide_dtype} it would "
            f"have made {flips.sum():,} of the {len(flips):,} choices otherwise. Each is a near tie, which is rounding."
        ] * bool(flips.any())

    def _close_call(self, index: int) -> str:
        ours, theirs = self._engine.token_ids[index], self._reference.facts["token_ids"][index]
        return (
            f", where {self._tokenizer.spelling(ours)!r} and {self._tokenizer.spelling(theirs)!r} are "
            f"{abs(self._lead(index)):.2g} apart in {self._reference.wide_dtype}, "
            f"and rounding moves logits by {self.positions[index].rounding:.2g}"
        )

    def _lead(self, index: int) -> float:
        """Where the replies part: how much better the engine's token is than the reference's, in the wider run."""
        ours, theirs = self._engine.token_ids[index], self._reference.facts["token_ids"][index]
        exact = self._penalised(self._reference.wide["logits"][index], index)
        return float(exact[ours] - exact[theirs])

    def _penalised(self, logits: np.ndarray, index: int) -> np.ndarray:
        earlier = self._question.penalised_ids(self._engine.prompt.token_ids, self._engine.token_ids[:index])
        return penalised(logits, earlier, self._question.repetition_penalty)

    def _positions(self) -> list[Position]:
        reference, ours = self._reference, self._engine.paths["recorded"]
        shown, wide = reference.shown["logits"], reference.wide["logits"]
        if ours.shape[1] != wide.shape[1] or not (np.isfinite(shown).all() and np.isfinite(wide).all()):
            return []
        rounded = reference.narrow, reference.shown
        return [
            position(token, row, shown[n], reference.rounding_shift(n, *rounded), self._tokenizer.spelling)
            for n, (token, row) in enumerate(zip(reference.forced, ours, strict=False))
        ]

    def _findings(self) -> list[Finding]:
        def blocks(kind: str) -> list[str]:
            names = {name for name in (*self._engine.stages, *self._reference.wide) if name.startswith(f"{kind}.")}
            return [f"{kind}.{index}" for index in range(len(names))]

        # Whatever a reference encodes besides is a dummy, which it then discards.
        has_images, has_audio = bool(self._engine.views), "audio_features" in self._engine.stages
        findings = [self._tokens(), *([self._pixels()] if has_images else [])]
        findings += map(self._block, ["audio_features"] * has_audio)
        if "positions" in self._reference.wide:
            findings.append(self._position_ids())
        encoded = blocks("vision") * has_images + blocks("audio") * has_audio
        encoded += ["projector"] * bool(self._engine.prompt.spans)
        return [*findings, *map(self._block, encoded + blocks("decoder")), self._logits()]

    def _tokens(self) -> Finding:
        ours, theirs = self._engine.prompt.token_ids, self._reference.facts["prompt_token_ids"]
        if (at := first_difference(ours, theirs)) is None:
            return Finding(Stage("tokens", 0.0, 0.0))
        here, there = (
            "".join(self._tokenizer.spelling(n) if n >= 0 else "[media]" for n in ids[at : at + 4])
            for ids in (ours, theirs)
        )
        cause = "Look at the chat template, the tokenizer's special tokens and the pictures' sizes."
        if self._question.typed_control:
            cause = "The text holds a control token, which transformers obeys and Vergence keeps as text."
        return Finding(
            Stage("tokens", 1 - at / max(len(ours), len(theirs)), 0.0),
            f"The prompts differ from token {at + 1}: Vergence has {here!r} and transformers {there!r} "
            f"({len(ours)} and {len(theirs)} tokens in all). {cause}",
        )

    def _pixels(self) -> Finding:
        ours, theirs, noise = self._engine.views, self._reference.views, 2 * EPSILON["float32"]
        if [view.shape for view in ours] != [view.shape for view in theirs]:
            sizes = map(describe_views, (ours, theirs))
            return Finding(Stage("pixels", None, noise), "The views differ in size: {} against {}.".format(*sizes))
        differences = np.concatenate([(a - b).reshape(-1, 3) for a, b in zip(ours, theirs, strict=True)])
        error = float(np.sqrt(np.mean(np.square(differences), dtype=np.float64)))
        if error <= BAND * noise:
            return Finding(Stage("pixels", error, noise))
        uniform = differences.std(axis=0, dtype=np.float64).max() < error / 10
        cause = (
            "by the same amount everywhere: look at the mean" if uniform else "look at the resize filter and the std"
        )
        words = f"The pixels differ by {error:.2g} of a standard deviation{', ' if uniform else ': '}{cause}"
        return Finding(Stage("pixels", error, noise), f"{words} in the image processor's settings.")

    def _position_ids(self) -> Finding:
        ours, theirs = self._engine.stages["positions"], self._reference.wide["positions"]
        if not self.aligned:
            return Finding(Stage("positions", None, 0.0))
        theirs = theirs[: len(ours), -ours.shape[1] :]  # some releases put an axis of plain indices first
        wrong = np.flatnonzero((ours != theirs).any(axis=1))
        stage = Stage("positions", len(wrong) / len(ours), 0.0)
        if not len(wrong):
            return Finding(stage)
        cause = "the times of the frames" if self._question.video else "how positions go on after each image"
        return Finding(
            stage,
            f"Token {wrong[0] + 1} is at position {ours[wrong[0]].astype(int).tolist()} in Vergence and "
            f"{theirs[wrong[0]].tolist()} in transformers. Look at {cause}.",
        )

    def _block(self, name: str) -> Finding:
        reference, kind = self._reference, name.partition(".")[0]
        runs = [
            self._rows(run, name) for run in (self._engine.stages, reference.shown, reference.narrow, reference.wide)
        ]
        ours, shown, narrow, wide = runs
        in_encoder = kind.startswith(("vision", "audio"))
        if not self.aligned and not in_encoder:
            return Finding(Stage(name, None, None))
        if ours is None or shown is None or narrow is None or wide is None:
            return Finding(Stage(name, None, None), f"Only one side has a {_title(name)}. The checkpoints differ.")
        if in_encoder and len(ours) != len(wide):
            words = f"The runs part in {_title(name)}: it has {len(ours)} rows here and {len(wide)} there."
            return Finding(Stage(name, None, None), words)
        finding = self._measured(name, ours, shown, narrow, wide)
        remedy = _REMEDIES["adapter" if name == "projector" and self._question.adapted else kind]
        finding.fault = finding.fault or _beyond(finding.stage, _title(name), remedy) or self._wrong_experts(name)
        return finding

    def _wrong_experts(self, layer: str) -> str:
        """The reference took the engine's routes, so a wrong choice shows only in its router's logits."""
        reference, router = self._reference, layer.replace("decoder", "router")
        if not router.startswith("router.") or router not in reference.wide:
            return ""
        logits = reference.wide[router]
        noise = max(router_noise(logits, reference.narrow[router]), EPSILON[self._setup.dtype] * np.abs(logits).max())
        row = int(np.argmin(ahead := margins(logits)))
        if -ahead[row] <= BAND * noise:
            return ""
        return (
            f"The runs part in {_title(layer)}: for token {row + 1}, Vergence passed over an expert that is "
            f"{-ahead[row]:.2g} ahead, where rounding moves the router's logits by {noise:.2g}. Look at the router."
        )

    def _rows(self, stages: dict[str, np.ndarray], name: str) -> np.ndarray | None:
        if name != "projector" or not self.aligned:
            return stages.get(name)
        return np.concatenate([stages["embeddings"][span.start : span.stop] for span in self._engine.prompt.spans])

    def _measured(
        self, name: str, ours: np.ndarray, shown: np.ndarray, narrow: np.ndarray, wide: np.ndarray
    ) -> Finding:
        """The error and the noise, with words for a run that is not finite."""
        in_tower = name.startswith(("vision", "audio", "projector"))
        dtype = "float32" if name == "audio_features" else self._setup.vision_dtype if in_tower else self._setup.dtype
        if not np.isfinite(wide).all():
            words = f"transformers is not finite in {_title(name)}, even in {self._reference.wide_dtype}"
            return Finding(Stage(name, None, None), f"{words}: the weights are damaged.")
        error, noise = distance(ours, wide), distance(narrow[: len(ours) or None], wide)
        self._last_noise = max(noise if math.isfinite(noise) else self._last_noise, EPSILON[dtype] / 2)
        stage = Stage(name, error if math.isfinite(error) else None, self._last_noise)
        half = "the vision tower (--vision-dtype)" if in_tower else "the language model (--dtype)"
        if stage.error is None and dtype == "float16":
            return Finding(stage, f"float16 overflows in {_title(name)}: choose {self._wider_range} for {half}.")
        if stage.error is None:
            return Finding(stage, f"Vergence gives NaN or infinity in {_title(name)}, where transformers does not.")
        if not np.isfinite(shown).all():
            return Finding(
                stage, f"transformers overflows in {_title(name)}: choose --reference-dtype {self._wider_range}."
            )
        return Finding(stage)

    def _logits(self) -> Finding:
        reference = self._reference
        shown, narrow, wide = (stages["logits"] for stages in (reference.shown, reference.narrow, reference.wide))
        if not self.aligned:
            return Finding(Stage("logits", None, None))
        if self._engine.free_logits.shape[1] != wide.shape[1]:
            return Finding(Stage("logits", None, None), "The vocabularies differ in size. The checkpoints differ.")
        worst: Finding | None = None
        for path, ours in self._engine.paths.items():
            failed = len(ours) < len(wide) and (path == "recorded" or path.endswith("batched") or self._engine.failed)
            finding = self._measured("logits", np.full((1, 1), np.nan) if failed else ours, shown, narrow, wide)
            if path != "recorded" and reference.flipped:  # the routes of these paths are not known
                by_flips = FLIP_SHARE * distance(reference.flipped["logits"][: len(ours) or None], wide)
                if (finding.stage.error or 0) > BAND * self._last_noise and self._last_noise < by_flips < math.inf:
                    finding.stage = replace(finding.stage, noise=by_flips)
            finding.fault = finding.fault or _beyond(finding.stage, "the logits", "Look at the last norm and the head.")
            if finding.fault and path != "recorded":
                finding.fault = f"Only the {path} path is wrong: every stage agrees when run alone and without graphs."
                finding.fault += " Try --attention sdpa or --max-batch-size 1, and report it."
            if finding.fault:
                return finding
            worst = finding if worst is None or (finding.stage.error or 0) > (worst.stage.error or 0) else worst
        assert worst
        return Finding(worst.stage, self._wrong_choice())

    def _wrong_choice(self) -> str:
        """Right logits are not enough: each side must also have picked the best of them."""
        engine = self._engine
        for index, (token, logits) in enumerate(zip(engine.token_ids, engine.free_logits, strict=True)):
            scores = self._penalised(logits, index)
            if scores.max() - scores[token] > BAND * EPSILON["float32"] * abs(scores.max()):
                return f"The logits agree, but at token {index + 1} the sampler did not pick the best. Report it."
        if self.parting is not None and self.parting < min(len(self.positions), len(engine.token_ids)):
            shift = max(position.rounding for position in self.positions) * max(1, self._question.repetition_penalty)
            if (lead := self._lead(self.parting)) > BAND * shift:
                return (
                    f"The logits agree, but at token {self.parting + 1} transformers' generate() passed over the best "
                    f"by {lead:.2g}: it disagrees with its own forward pass. Try another --reference-attention, "
                    "or another release through --reference-python."
                )
        return ""


_ADAPTED = (
    "Both sides ran transformers' processor and tower, on the pictures as any pixel limit left them. "
    "The stage 'projector' compares their result."
)
_FLOAT32 = " For equal replies, run both in float32."


def _title(stage: str) -> str:
    kind, _, index = stage.partition(".")
    return f"{kind} {'layer' if kind == 'decoder' else 'block'} {index}" if index else f"the {kind.replace('_', ' ')}"


def _beyond(stage: Stage, title: str, remedy: str) -> str:
    if stage.error is None or stage.noise is None or stage.error <= BAND * stage.noise:
        return ""
    return (
        f"The runs part in {title}: its error is {stage.error:.2g}, {stage.error / stage.noise:,.0f} times what "
        f"rounding causes ({stage.noise:.2g}), and every stage before it agrees. {remedy}"
    )
