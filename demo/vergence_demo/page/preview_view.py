"""Draws what a family makes of a file."""

import base64

from PIL import Image

from vergence import Engine, RequestError
from vergence.inputs.vision import ImagePlan
from vergence.limits import in_units

from .attachments import Picture, Pictures, encoded, fitted
from .magnifier import Box, Spot, busiest_spot, resized_part, window
from .markup import banner, escaped
from .seeing import Seen, next_step, vision_of

_OVERVIEW_HEIGHT = 250


def selector(files: list[Seen], chosen: Seen) -> str:
    buttons = [
        f'<button value="{index}" aria-pressed="{str(one is chosen).lower()}">{escaped(one.path.name)}</button>'
        for index, one in enumerate(files)
    ]
    return f'<div class="files">{"".join(buttons)}</div>' if len(files) > 1 else ""


def details(engine: Engine, seen: Seen, pictures: Pictures, spot: Spot | None) -> str:
    if seen.fault:
        return banner("bad", seen.fault)
    if seen.kind != "image":
        frames = "".join(_image(frame, "A frame as the model gets it", "JPEG") for frame in seen.frames)
        facts = f'<p><strong class="tokens">{seen.tokens:,} tokens</strong> · {seen.kind}</p>'
        return f'<div class="frames">{frames}</div>{facts}{_hint(list(seen.notices))}'
    try:
        return _picture(engine, seen, pictures.open(seen.path), spot)
    except RequestError as error:  # it has expired
        return banner("bad", str(error))


def _picture(engine: Engine, seen: Seen, picture: Picture, spot: Spot | None) -> str:
    vision = vision_of(engine)
    plan = vision.plan(seen.size, seen.pixels)
    fed, (columns, rows) = plan.resizes[-1], plan.tiles
    in_original, in_fed = window(seen.size, fed, spot or busiest_spot(picture.small))
    sizes = "{:,} × {:,} → {:,} × {:,}".format(*seen.size, *fed)
    if len(plan.views) > 1:
        sizes += f", in {columns} × {rows} tiles" + " and an overview" * (len(plan.views) > columns * rows)
    notes = [f"It {phrase}" for phrase in picture.notices]
    if plan.padding:  # there is nothing to magnify
        shown = _overview(vision.resized(picture.whole, fed, plan.padding), plan, (0, 0, 0, 0))
        notes.append("It is too thin for the model, and is padded with white.")
    else:
        crops = {
            "Yours, at full size": picture.whole.crop(in_original),
            "What the model gets": resized_part(picture.whole, plan.resizes, vision.filter, in_fed),
        }
        figures = [
            f"<figure>{_image(crop, name)}<figcaption>{name}</figcaption></figure>" for name, crop in crops.items()
        ]
        shown = f'{_overview(picture.small, plan, in_fed)}<div class="crops">{"".join(figures)}</div>'
    facts = f'<p><strong class="tokens">{seen.tokens:,} tokens</strong> · {sizes}</p>'
    return shown + facts + _hint([*notes, next_step(engine, seen)])


def _overview(picture: Image.Image, plan: ImagePlan, magnified: Box) -> str:
    (width, height), (columns, rows), (left, top, right, bottom) = plan.resizes[-1], plan.tiles, magnified
    lines = [f"M{width * column // columns} 0V{height}" for column in range(1, columns)]
    lines += [f"M0 {height * row // rows}H{width}" for row in range(1, rows)]
    return (
        f'<div class="overview" tabindex="0" title="A click or an arrow key moves the magnifier" '
        f'style="width:min(100%,{_OVERVIEW_HEIGHT * width / height:.0f}px);aspect-ratio:{width}/{height}">'
        + _image(picture.resize(fitted((width, height))), "The picture, resized for the model", "JPEG")
        + f'<svg viewBox="0 0 {width} {height}" preserveAspectRatio="none"><path class="tiles" d="{"".join(lines)}"/>'
        + f'<rect x="{left}" y="{top}" width="{right - left}" height="{bottom - top}"/></svg></div>'
    )


def cost(engine: Engine, files: list[Seen]) -> str:
    """Of a request with these files."""
    total, budget = sum(seen.tokens for seen in files), engine.decisions.memory.budget
    if not total:
        return ""
    needed = engine.decisions.planner.need(max(seen.largest_view for seen in files), total, engine.max_length)
    notes = [f"All files together take {total:,} of the context's {engine.max_length:,} tokens."] * (len(files) > 1)
    if total >= engine.max_length:
        notes.append("That is too many: lower the slider, or the oldest turns will be left out.")
    meter = f'<meter value="{needed / budget:.4f}" aria-label="Share of the memory budget"></meter>'
    return f'{_hint(notes)}<p class="memory">{meter}Needs up to {in_units(needed)} of {in_units(budget)}</p>'


def _hint(sentences: list[str]) -> str:
    return f'<p class="hint">{escaped(" ".join(sentences))}</p>' if any(sentences) else ""


def _image(picture: Image.Image, name: str, form: str = "PNG") -> str:
    content = base64.b64encode(encoded(picture, form)).decode()
    return f'<img alt="{name}" src="data:image/{form.lower()};base64,{content}">'
