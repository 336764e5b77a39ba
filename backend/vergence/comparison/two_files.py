"""Sets two saved comparisons' engines against each other: two GPUs, two dtypes, two attention back ends."""

from dataclasses import replace

import numpy as np

from ..errors import ComparisonError
from .measures import BAND, FLIP_SHARE, distance, first_difference
from .report import Comparison, Stage

FLIPPED = "flipped."  # before a stage's name: its rows if every near tie of experts had gone the other way


def against(first: Comparison, second: Comparison) -> Comparison:
    if any(getattr(first.inputs, name) != getattr(second.inputs, name) for name in ("turns", "images", "recordings")):
        raise ComparisonError("The two comparisons have different prompts or media, so their answers say nothing.")
    if not (first.fingerprints and second.fingerprints):
        raise ComparisonError("Only comparisons of the engine itself hold the stages that this needs.")
    other_noise = {stage.name: stage.noise for stage in second.stages}
    stages, beyond = [], None
    for stage in first.stages:
        if stage.name in first.fingerprints or stage.name in second.fingerprints:
            by_flips = (FLIP_SHARE * (_apart(one, one, stage.name, FLIPPED) or 0) for one in (first, second))
            noise = max(stage.noise or 0, other_noise.get(stage.name) or 0, *by_flips)
            stages.append(Stage(stage.name, _apart(first, second, stage.name), noise))
            if beyond is None and (stages[-1].error is None or stages[-1].error > BAND * noise):
                beyond = stage.name
    # The stages hold the prompt only. A fault in decoding shows in each file's own verdict.
    faulty = [one for one in (first, second) if one.verdict == "mismatch"]
    beyond = beyond or (faulty[0].first_stage if len(faulty) == 1 else None)

    shorter = min(first.inputs.max_tokens, second.inputs.max_tokens)
    parting = first_difference(first.engine.token_ids[:shorter], second.engine.token_ids[:shorter])
    ours, theirs = (
        one.engine.settings | {"repetition penalty": f"{one.inputs.repetition_penalty:g}"} for one in (first, second)
    )
    changed = [f"{name} ({ours.get(name)} and {theirs.get(name)})" for name in ours if ours[name] != theirs.get(name)]
    replies = "The replies are equal" if parting is None else f"The replies part at token {parting + 1}"
    if parting is not None and parting < len(first.positions):
        close = first.positions[parting]
        replies += f", where the two best are {close.margin:.2g} apart"
    outcome = f"{beyond} is the first stage beyond rounding" if beyond else "every stage is within rounding"
    return replace(
        first,
        verdict="mismatch" if beyond else "identical" if parting is None else "rounding",
        first_stage=beyond,
        summary=f"{replies}, and {outcome}. The runs differ in {', '.join(changed) or 'no recorded setting'}.",
        stages=stages,
        parting=parting,
        engine=replace(first.engine, name="First file"),
        reference=replace(second.engine, name="Second file"),
        positions=[],
        defaults=[],
        pixels=[],
        fingerprints={},
        notes=[f"First file against transformers: {first.summary}", f"Second file: {second.summary}"],
    )


def _apart(first: Comparison, second: Comparison, stage: str, prefix: str = "") -> float | None:
    try:
        ours, theirs = (
            np.array(rows, ndmin=2) for rows in (first.fingerprints[prefix + stage], second.fingerprints[stage])
        )
    except (KeyError, ValueError):
        return None
    return distance(ours, theirs) if ours.shape == theirs.shape else None
