"""What tuning found: a row for each setting, and the one to take."""

import shlex
from dataclasses import asdict, dataclass, field
from typing import Any

from ..limits import in_units

VERSION = 1
_IDS_SHOWN = 8


@dataclass(frozen=True)
class Setting:
    options: dict[str, Any]  # those that were tried, by Python keyword
    score: float
    changed: list[str]  # the items whose answer is not the baseline's
    seconds: float
    image_tokens: int  # of all items
    memory: int  # the bytes that the largest of them needs, weights included
    verdict: str = "same"  # or "worse", "better", "within chance"
    near_ties: list[str] = field(default_factory=list)  # those of `changed` that rounding explains
    answers: dict[str, str] = field(default_factory=dict)  # to those of `changed`; the baseline has its own to all such

    @property
    def flags(self) -> str:
        given = {name: value for name, value in self.options.items() if value is not None}
        return shlex.join(word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", str(value)))


@dataclass(frozen=True)
class Tuning:
    baseline: Setting
    settings: list[Setting]
    recommended: Setting
    notes: list[str]

    @property
    def has_worse_model(self) -> bool:
        """Whether another checkpoint, with all else as in the baseline, scores worse beyond chance."""
        usual = self.baseline.options.items()
        return any(
            one.verdict == "worse" and dict(one.options.items() - usual).keys() == {"model"} for one in self.settings
        )

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)

    def __str__(self) -> str:
        lines = ["| setting | score | against the baseline | seconds | image tokens | memory |", "| --- " * 6 + "|"]
        for one in (self.baseline, *self.settings):
            verdict = "the baseline" if one is self.baseline else one.verdict
            cost = f"{one.seconds:,.1f} | {one.image_tokens:,} | {in_units(one.memory)}"
            lines.append(f"| {one.flags or 'as given'} | {one.score:.3f} | {verdict} | {cost} |")
        lines.append("")
        for one in (one for one in self.settings if one.changed):
            ids = [f"{name!r}{' (a near tie)' * (name in one.near_ties)}" for name in one.changed[:_IDS_SHOWN]]
            more = f" and {len(one.changed) - _IDS_SHOWN:,} more" * (len(one.changed) > _IDS_SHOWN)
            lines.append(f"Changed by {one.flags}: {', '.join(ids)}{more}.")
        advice = (
            "the baseline, since nothing cheaper keeps its score."
            if self.recommended is self.baseline
            else self.recommended.flags
        )
        return "\n".join([*lines, *self.notes, f"Recommended: {advice}"])
