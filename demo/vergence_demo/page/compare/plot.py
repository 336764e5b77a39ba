"""The plot of error by stage against the band that rounding explains, as SVG."""

import html
import math

from vergence import Comparison, Stage

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 270, 52, 36, 10, 66
_BAND = Comparison.BAND
_FINE, _BEYOND = "#6366f1", "#dc2626"


def stage_plot(stages: list[Stage], first_stage: str | None) -> str:
    """On a log scale. An error of zero sits on the floor; one that could not be measured is left out."""
    sizes = [size for stage in stages for size in (stage.error, _BAND * (stage.noise or 0)) if size and size > 0]
    if not sizes:
        return ""
    low, high = math.floor(math.log10(min(sizes)) - 0.3), math.ceil(math.log10(max(sizes)) + 0.1)
    floor, step = _HEIGHT - _BOTTOM, (_WIDTH - _LEFT - _RIGHT) / len(stages)

    def y(size: float | None) -> float:
        return floor - (floor - _TOP) * (math.log10(size) - low) / (high - low) if size and size > 0 else floor

    shapes = []
    for power in range(low, high + 1, math.ceil((high - low) / 8)):
        level = floor - (floor - _TOP) * (power - low) / (high - low)
        shapes.append(f'<path d="M{_LEFT} {level:.1f}H{_WIDTH - _RIGHT}" stroke="currentColor" opacity=".15"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{level + 4:.1f}" text-anchor="end">1e{power}</text>')
    labelled_at = -math.inf
    for index, stage in enumerate(stages):
        x, top, name = _LEFT + (index + 0.5) * step, y(_BAND * (stage.noise or 0)), html.escape(stage.name)
        box = f'x="{x - step / 2:.1f}" y="{top:.1f}" width="{step:.1f}" height="{floor - top:.1f}"'
        shapes.append(f'<rect {box} fill="#16a34a" opacity=".22" shape-rendering="crispEdges"/>')
        if stage.error is not None:
            colour = _BEYOND if stage.error > _BAND * (stage.noise or 0) else _FINE
            tip = f"<title>{name}: error {stage.error:.2g}, noise {stage.noise or 0:.2g}</title>"
            shapes.append(f'<circle cx="{x:.1f}" cy="{y(stage.error):.1f}" r="4" fill="{colour}">{tip}</circle>')
        if stage.name == first_stage:
            shapes.append(f'<path d="M{x:.1f} {_TOP}V{floor}" stroke="{_BEYOND}" stroke-dasharray="4 3"/>')
        if x - labelled_at >= (15 if "." not in stage.name else 40):
            labelled_at = x
            place = f"translate({x + 3:.1f} {floor + 14}) rotate(-45)"
            shapes.append(f'<text transform="{place}" text-anchor="end">{name}</text>')
    caption = (
        f"Dots: the error at each stage. Green: what rounding explains, up to {_BAND} times the reference's own error."
    )
    return (
        f'<p class="hint">{caption}</p><div class="wide" tabindex="0"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Error by stage" font-size="11" fill="currentColor">{"".join(shapes)}</svg></div>'
    )
