"""The preview's two parts. One picture's follows a slider closely; the whole request's may take longer."""

from bisect import bisect_right

from PIL import Image
from pydantic import BaseModel
from starlette.requests import Request

from vergence import Engine, Lease, RequestError

from ...controls import LABELS, ImageTokens, Numbers
from ...files import File, named
from ...markup import banner, hint, in_page_words
from ...shared import Shared
from ...turns import Conversation, Transcript
from ...visitors import Caller, Visitor
from ..fitting import Fitted, fit, no_longer_fit
from . import view
from .magnifier import Size, Spot
from .pictures import RecentPictures


class PictureQuery(BaseModel):
    file: File
    numbers: dict[str, str] = {}
    spot: Spot | None = None


class RequestQuery(Conversation):
    chosen: File | None = None  # a video or a recording to show


class Preview:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._files, self._pictures = shared, shared.files, RecentPictures()

    async def picture(self, visitor: Caller, request: Request, query: PictureQuery) -> dict[str, str]:
        return {"html": await self._shared.within_budget(request, lambda lease: self._picture(visitor, query, lease))}

    async def request(self, visitor: Caller, request: Request, query: RequestQuery) -> dict[str, str]:
        return {"html": await self._shared.within_budget(request, lambda lease: self._request(visitor, query, lease))}

    def _picture(self, visitor: Visitor, query: PictureQuery, lease: Lease) -> str:
        engine, file = self._shared.host.engine, query.file
        if not (vision := engine.info.model.vision):
            return ""
        numbers = Numbers(engine, query.numbers)
        with named(file):
            picture = self._pictures.open(self._files.path(visitor, file), lease)
        plan = engine.estimate.image(picture.whole.size, **numbers.pixels())
        with Image.open(self._files.thumbnail(visitor, file)) as small:
            shown = view.picture(picture.whole, small, plan, vision.resample, query.spot)
        notes = [f"It {phrase}" for phrase in picture.phrases]
        notes += ["It is too thin for the model, and is padded with white."] * bool(plan.padding)
        return shown + hint(*notes, _next_step(engine, numbers, picture.whole.size))

    def _request(self, visitor: Visitor, query: RequestQuery, lease: Lease) -> str:
        engine = self._shared.host.engine
        try:
            transcript = Transcript(query, self._files, visitor, engine.info)
            fitted = fit(engine, transcript, Numbers(engine, query.numbers).pixels(), lease)
        except RequestError as error:
            return banner("bad", in_page_words(str(error)), "It would be refused")
        media = dict(zip(transcript.files(fitted.dropped), fitted.prompt.media, strict=True))
        shown = view.recording(media[query.chosen]) if query.chosen in media else ""
        return shown + _warning(engine, transcript, fitted) + view.cost(engine, fitted.prompt)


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
