"""Draws what a family makes of a file."""

import base64

from PIL import Image

from vergence import Engine, ImagePlan, MediaInfo, Prompt, limits

from ...files import encoded, fitted
from ...markup import hint, in_page_words
from .magnifier import Box, Spot, busiest_spot, resized_part, window

_OVERVIEW_HEIGHT, _CROP_HEIGHT = 200, 130
_FRAMES_SHOWN, _FRAME_SIDE = 8, 200


def picture(whole: Image.Image, small: Image.Image, plan: ImagePlan, resample: int, spot: Spot | None) -> str:
    fed, (columns, rows) = plan.resizes[-1], plan.tiles
    sizes = "{:,} × {:,} → {}{:,} × {:,}".format(*whole.size, "about " * plan.approximate, *fed)
    if len(plan.views) > 1:
        sizes += f", in {columns} × {rows} tiles" + " and an overview" * (len(plan.views) > columns * rows)
    facts = f'<p><strong class="tokens">{plan.tokens:,} tokens</strong> · {sizes}</p>'
    if plan.padding:  # there is nothing to magnify
        canvas = Image.new("RGB", fitted(fed), "white")
        shares = zip(canvas.size, whole.size, plan.padding, strict=True)
        width, height = (max(1, round(side * own / padded)) for side, own, padded in shares)
        canvas.paste(small.resize((width, height)))
        return _overview(canvas, plan, (0, 0, 0, 0)) + facts
    in_original, in_fed = window(whole.size, fed, spot or busiest_spot(small))
    original = whole.crop(in_original)
    crops = {
        "Yours, at full size": original,
        "What the model gets": resized_part(whole, plan.resizes, resample, in_fed),
    }
    shape = _shape(*original.size, _CROP_HEIGHT)  # for both, so that each pixel of one lies where the other's does
    figures = [
        f"<figure>{_image(crop, name, 'PNG', shape)}<figcaption>{name}</figcaption></figure>"
        for name, crop in crops.items()
    ]
    return f'{_overview(small, plan, in_fed)}<div class="crops">{"".join(figures)}</div>{facts}'


def recording(media: MediaInfo) -> str:
    """A video, with some of the frames that are used, or sound."""
    views = [item.pixels for item in media.items if hasattr(item, "pixels")]  # sound has none
    shown = views[:: -(-len(views) // _FRAMES_SHOWN) or 1]
    frames = [Image.fromarray(pixels[0] if pixels.ndim == 4 else pixels) for pixels in shown]
    pictures = [_image(one.resize(fitted(one.size, _FRAME_SIDE)), "A frame as the model gets it") for one in frames]
    facts = f'<p><strong class="tokens">{media.tokens:,} tokens</strong> · {media.kind}</p>'
    return f'<div class="frames">{"".join(pictures)}</div>{facts}' + hint(
        *(f"It {in_page_words(phrase)}" for phrase in media.phrases)
    )


def cost(engine: Engine, prompt: Prompt) -> str:
    info, of_files = engine.info, sum(media.tokens for media in prompt.media)
    pictures = [media.tokens for media in prompt.media if media.kind == "image"]
    frames = [view.tokens for media in prompt.media if media.kind == "video" for view in media.items]
    needed = engine.estimate.memory(max(pictures + frames, default=0), prompt.length)
    share = f", {of_files:,} of them for its files" * bool(of_files)
    words = f"The request takes {prompt.length:,} of the context's {info.max_length:,} tokens{share}."
    meter = f'<meter value="{needed / info.memory_budget:.4f}" aria-label="Share of the memory budget"></meter>'
    memory = f"Needs up to {limits.in_units(needed)} of {limits.in_units(info.memory_budget)}"
    return f'{hint(words)}<p class="memory">{meter}{memory}</p>'


def _overview(small: Image.Image, plan: ImagePlan, magnified: Box) -> str:
    (width, height), (columns, rows), (left, top, right, bottom) = plan.resizes[-1], plan.tiles, magnified
    lines = [f"M{width * column // columns} 0V{height}" for column in range(1, columns)]
    lines += [f"M0 {height * row // rows}H{width}" for row in range(1, rows)]
    return (
        f'<div class="overview" tabindex="0" title="A click or an arrow key moves the magnifier" '
        f'style="{_shape(width, height, _OVERVIEW_HEIGHT)}">'
        + _image(small.resize(fitted((width, height))), "The picture, resized for the model")
        + f'<svg viewBox="0 0 {width} {height}" preserveAspectRatio="none"><path class="tiles" d="{"".join(lines)}"/>'
        + f'<rect x="{left}" y="{top}" width="{right - left}" height="{bottom - top}"/></svg></div>'
    )


def _shape(width: int, height: int, tallest: int) -> str:
    return f"width:min(100%,{tallest * width / height:.1f}px);aspect-ratio:{width}/{height}"


def _image(picture: Image.Image, name: str, form: str = "JPEG", style: str = "") -> str:
    content = base64.b64encode(encoded(picture, form)).decode()
    return f'<img alt="{name}" style="{style}" src="data:image/{form.lower()};base64,{content}">'
