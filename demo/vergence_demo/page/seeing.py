"""Works out what the model's family makes of a file, by the code that prepares a request."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from vergence import Engine, RequestError
from vergence.inputs.media.sources import Access
from vergence.inputs.prompt import View
from vergence.inputs.vision import PixelRange, Size, VisionProcessor

from .attachments import Attachment, Pictures, fitted, kind_of
from .resolution import Steps

_FRAMES_SHOWN, _FRAME_SIDE = 8, 200


@dataclass(frozen=True)
class Seen:
    path: Path
    kind: str
    pixels: PixelRange
    engine: Engine
    tokens: int = 0
    largest_view: int = 0  # in tokens; of a picture, all its views
    size: Size = (0, 0)  # of a picture
    frames: tuple[Image.Image, ...] = ()  # some of a video's
    notices: tuple[str, ...] = ()
    fault: str = ""


def see(
    engine: Engine, path: Path, asked: tuple[int | None, int | None], pictures: Pictures, earlier: Seen | None
) -> Seen:
    """`earlier` is the same file, perhaps under other limits, and saves reading it again."""
    vision = vision_of(engine)
    pixels, _ = engine.input_processor.pixel_range(vision, *asked)
    if earlier and earlier.engine is engine and (earlier.pixels == pixels or earlier.kind == "audio"):
        return earlier
    seen = Seen(path, earlier.kind if earlier else kind_of(path), pixels, engine)
    try:
        if seen.kind != "image":
            return _prepared(seen)
        size = earlier.size if earlier and not earlier.fault else pictures.open(path).whole.size
    except RequestError as error:
        return replace(seen, fault=str(error))
    tokens = vision.plan(size, pixels).tokens
    return replace(seen, tokens=tokens, largest_view=tokens, size=size)


def next_step(engine: Engine, seen: Seen) -> str:
    """A picture's shape allows only some grids, so a slider can move some way with no effect."""
    vision, steps = vision_of(engine), Steps.of(engine)

    def tokens_at(count: int) -> int:
        return vision.plan(seen.size, PixelRange(seen.pixels.least, count * steps.pixels)).tokens

    above = range(seen.pixels.most // steps.pixels + 1, steps.most + 1)
    if (index := bisect_right(above, seen.tokens, key=tokens_at)) == len(above):
        return "A higher maximum would add nothing." if above else ""
    return f"The next step up takes a maximum of {above[index] * steps.tokens:,} tokens." * (steps.tokens > 1)


def vision_of(engine: Engine) -> VisionProcessor:
    assert engine.family.vision
    return engine.family.vision


def _prepared(seen: Seen) -> Seen:
    message = {"role": "user", "content": [Attachment(seen.path, seen.kind).part()]}
    prompt = seen.engine.input_processor.chat([message], Access(), *seen.pixels)
    views = [span.item for span in prompt.spans if isinstance(span.item, View)]
    shown = views[:: -(-len(views) // _FRAMES_SHOWN) or 1]
    frames = [Image.fromarray(view.pixels[0] if view.pixels.ndim == 4 else view.pixels) for view in shown]
    return replace(
        seen,
        tokens=sum(span.item.tokens for span in prompt.spans),
        largest_view=max((view.tokens for view in views), default=0),
        frames=tuple(frame.resize(fitted(frame.size, _FRAME_SIDE)) for frame in frames),
        notices=tuple(notice.replace(f"{seen.kind.title()} 1 ", "It ", 1) for notice in prompt.notices),
    )
