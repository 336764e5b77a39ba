"""Draws a tuning: score against cost, a row for each setting, and the answers that changed."""

from vergence import Setting, Tuning, limits

from ..files import Files
from ..markup import banner, button, escaped, hint, in_page_words
from .job import TuneJob

_MOST_CHANGES, _LONGEST_ANSWER = 50, 2000
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 230, 44, 24, 20, 40
_COLOURS = {"worse": "#dc2626", "within chance": "#d97706"}


def card(job: TuneJob, chosen: int | None, files: Files) -> str:
    heading = f'<h3 dir="auto">Tuning: {escaped(job.order.prompt)}</h3>'
    if not job.has_ended:
        words = "Stopping after this item" if job.stopped.is_set() else job.status
        return heading + banner("busy", f"{words}…", share=job.share) + _tools(button("stop", "Stop"))
    delete = button("delete", "Delete")
    if not (found := job.found):
        cause = in_page_words(job.failure)
        return heading + (banner("bad", cause, "Not tuned") if cause else banner("", "", "Stopped")) + _tools(delete)
    rows, best = [found.baseline, *found.settings], found.recommended
    if chosen not in range(1, len(rows)):
        chosen = next((at for at, one in enumerate(rows) if one.changed and one is best), None)
        chosen = chosen or next((at for at, one in enumerate(rows) if one.changed), 0)
    if best is found.baseline:
        advice = banner("", "Nothing cheaper keeps its score.", "Keep the baseline") + _tools(delete)
    else:
        advice = banner("good", f"Setting {rows.index(best) + 1}: {best.flags}", "Recommended")
        advice += _tools(button("apply", "Apply it", primary=True), delete)
    failure = banner("bad", in_page_words(job.failure)) if job.failure else ""
    evidence = _plot(rows, best) + _table(rows, chosen or 0) + hint(*found.notes)
    return heading + failure + advice + evidence + (_changes(job, found, chosen, files) if chosen else "")


def _tools(*buttons: str) -> str:
    return f'<div class="tools">{"".join(buttons)}</div>'


def _plot(rows: list[Setting], best: Setting) -> str:
    """The cost is in image tokens where only they differ, since the clock also counts other visitors' work."""
    by_tokens = rows[0].options.keys() == {"max_pixels"}
    costs = [one.image_tokens if by_tokens else one.seconds for one in rows]
    most, floor, right = max(costs) or 1, _HEIGHT - _BOTTOM, _WIDTH - _RIGHT
    unit = "image tokens" if by_tokens else "seconds"
    shapes = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">Cost: {unit} for all items</text>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = _LEFT + share * (right - _LEFT), floor - share * (floor - _TOP)
        shapes.append(f'<path d="M{_LEFT} {y}H{right}" stroke="currentColor" opacity=".15"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{share:.0%}</text>')
        shapes.append(f'<text x="{x}" y="{floor + 16}" text-anchor="middle">{share * most:,.{int(most < 20)}f}</text>')
    for number, (one, cost) in enumerate(zip(rows, costs, strict=True), 1):
        x, y = _LEFT + cost / most * (right - _LEFT), floor - one.score * (floor - _TOP)
        colour = "#16a34a" if one is best else _COLOURS.get(one.verdict, "#6366f1")
        tip = f"<title>{escaped(one.flags)}: {one.score:.1%}</title>"
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{7 if one is best else 5}" fill="{colour}">{tip}</circle>')
        shapes.append(f'<text x="{x:.1f}" y="{y - 10:.1f}" text-anchor="middle">{number}</text>')
    return (
        f'<div class="wide" tabindex="0"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Score against cost" font-size="11" fill="currentColor">{"".join(shapes)}</svg></div>'
    )


def _table(rows: list[Setting], chosen: int) -> str:
    headings = ("", "Setting", "Score", "Against the baseline", "Seconds", "Image tokens", "Memory", "Changed")
    lines = ["".join(f'<th scope="col">{one}</th>' for one in headings)]
    for at, one in enumerate(rows):
        cells = (at + 1, one.flags, f"{one.score:.1%}", one.verdict if at else "the baseline", f"{one.seconds:,.1f}")
        costs = f"{one.image_tokens:,}", limits.in_units(one.memory)
        count = f"{len(one.changed):,}"
        changed = button("choose", f"Show {count}", str(at)) if one.changed and at != chosen else count
        lines.append("".join(f"<td>{escaped(str(cell))}</td>" for cell in (*cells, *costs)) + f"<td>{changed}</td>")
    return f'<div class="fields"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _changes(job: TuneJob, found: Tuning, chosen: int, files: Files) -> str:
    setting = found.settings[chosen - 1]
    lines = [f'<th scope="col">Item</th><th scope="col">The baseline</th><th scope="col">Setting {chosen + 1}</th>']
    for id in setting.changed[:_MOST_CHANGES]:
        name, _, page = (id, "", "1") if id in job.files else id.rpartition("#page=")
        url = files.thumbnail_url(job.files[name], int(page), large=True)
        picture = f'<a href="{url}" target="_blank"><img src="{url}" alt="" loading="lazy"></a>'
        tie = hint("A near tie, which rounding explains." * (id in setting.near_ties))
        answers = (escaped(one.answers[id][:_LONGEST_ANSWER]) for one in (found.baseline, setting))
        cells = "".join(f'<td dir="auto">{answer}</td>' for answer in answers)
        lines.append(f'<th scope="row">{picture}{escaped(id)}{tie}</th>{cells}')
    more = hint(f"The first {_MOST_CHANGES} are shown." * (len(setting.changed) > _MOST_CHANGES))
    table = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<h4>What setting {chosen + 1} changed</h4><div class="fields changes"><table>{table}</table></div>{more}'
