"""The preview's two parts. One picture's follows a slider closely; the whole request's may take longer."""

from bisect import bisect_right
from typing import Any

from PIL import Image
from pydantic import BaseModel
from starlette.requests import Request

from vergence import Engine, Lease, RequestError

from ...controls import LABELS, ImageTokens, Numbers
from ...files import File, Size, named
from ...markup import banner, hint, in_page_words
from ...shared import Shared
from ...turns import Conversation, Transcript
from ...visitors import Caller, Visitor
from ..fitting import Fitted, fit, no_longer_fit
from . import view
from .magnifier import Spot
from .pictures import RecentPictures

_DRAWN_TO_SIZE = "Both parts come from the page at 144 dpi. For the model it is drawn straight at its size."


class PictureQuery(BaseModel):
    file: File
    page: int = 1
    numbers: dict[str, str] = {}
    spot: Spot | None = None


class RequestQuery(Conversation):
    chosen: File | None = None  # a video, a recording or a document to show


class Preview:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._files, self._pictures = shared, shared.files, RecentPictures()

    async def picture(self, visitor: Caller, request: Request, query: PictureQuery) -> dict[str, str]:
        return {"html": await self._shared.within_budget(request, lambda lease: self._picture(visitor, query, lease))}

    async def request(self, visitor: Caller, request: Request, query: RequestQuery) -> dict[str, Any]:
        return await self._shared.within_budget(request, lambda lease: self._request(visitor, query, lease))

    def _picture(self, visitor: Visitor, query: PictureQuery, lease: Lease) -> str:
        engine, file = self._shared.host.engine, query.file
        if not (vision := engine.info.model.vision):
            return ""
        numbers = Numbers(engine, query.numbers)
        with named(file):
            picture = self._pictures.open(self._files.path(visitor, file), query.page, lease)
        plan = engine.estimate.image(picture.whole.size, **numbers.pixels())
        if not (thumbnail := self._files.thumbnail(visitor, file, query.page)).is_file():
            self._files.draw_thumbnail(visitor, file, lease, query.page)
        with Image.open(thumbnail) as small:
            shown = view.picture(picture.whole, small, plan, vision.resample, query.spot)
        notes = [f"It {phrase}" for phrase in picture.phrases]
        notes += ["It is too thin for the model, and is padded with white."] * bool(plan.padding)
        notes += ["The model gets only its middle, which is not shown here."] * plan.cropped
        notes += [_DRAWN_TO_SIZE] * (bool(file.page_count) and file.name.lower().endswith(".pdf"))
        return shown + hint(*notes, _next_step(engine, numbers, picture.whole.size))

    def _request(self, visitor: Visitor, query: RequestQuery, lease: Lease) -> dict[str, Any]:
        engine = self._shared.host.engine
        try:
            transcript = Transcript(query, self._files, visitor, engine.info)
            asked = Numbers(engine, query.numbers).pixels() | query.thinking(engine.info.model)
            fitted = fit(engine, transcript, asked, lease)
        except RequestError as error:
            return {"html": banner("bad", in_page_words(str(error)), "It would be refused")}
        files = transcript.files(fitted.dropped)
        chosen = {media.page: media for media in fitted.prompt.media if files[media.part] == query.chosen}
        shown = view.recording(chosen.pop(None)) if None in chosen else ""
        return {
            "html": shown + _warning(engine, transcript, fitted) + view.cost(engine, fitted.prompt),
            "pages": [{"page": page, "tokens": media.tokens} for page, media in chosen.items()],
            "of": query.chosen and query.chosen.id,
        }


def _warning(engine: Engine, transcript: Transcript, fitted: Fitted) -> str:
    words = [f"{no_longer_fit(fitted.dropped)}, and would be left out."] * bool(fitted.dropped)
    if not fitted.has_room:
        words.append(f"Only {engine.info.max_length - fitted.prompt.length:,} tokens are left for the reply.")
    if words and any(file.kind != "audio" for file in transcript.files()):
        words.append(f"Lowering “{LABELS['most_tokens']}” makes room.")
    return banner("warning", " ".join(words)) if words else ""


def _next_step(engine: Engine, numbers: Numbers, size: Size) -> str:
    """A picture's shape allows only some grids, so a slider can move some way with no effect."""
    control, chosen = numbers.controls["most_tokens"], numbers["most_tokens"]
    assert isinstance(control, ImageTokens)

    def tokens_at(most: int) -> int:
        return engine.estimate.image(size, numbers.pixels()["min_pixels"], control.pixels(most)).tokens

    above = range(chosen + int(control.step), int(control.most) + 1, int(control.step))
    if (index := bisect_right(above, tokens_at(chosen), key=tokens_at)) == len(above):
        return "A higher maximum would add nothing." if above else ""
    return f"The next step up takes a maximum of {above[index]:,} tokens." * (control.step > 1)
