"""The prompt for a conversation's last turn. A reply and the preview both get theirs here, so they agree."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from vergence import Engine, Lease, MediaInfo, Prompt, RequestError

from ..files import File
from ..turns import Transcript

_REPLY_ROOM = 256  # old turns give way until this much of the context is left


@dataclass(frozen=True)
class Fitted:
    prompt: Prompt
    dropped: int  # how many of the oldest turns it goes without
    has_room: bool  # for a reply of some length


def fit(engine: Engine, transcript: Transcript, asked: dict[str, Any], lease: Lease) -> Fitted:
    """`asked` are keywords of `Engine.prepare`."""
    longest, last = engine.info.max_length - min(_REPLY_ROOM, engine.info.max_length // 4), len(transcript.turns) - 1

    def prepared(dropped: int) -> Prompt:
        with transcript.in_page_terms(dropped):
            return engine.prepare(transcript.messages(dropped), **asked, lease=lease)

    def if_it_fits(dropped: int, keep: bool = False) -> Prompt | None:
        try:
            prompt = prepared(dropped)
        except RequestError:  # too many tokens, files or bytes; another fault goes with its turn, or shows below
            return None
        if prompt.length > longest or not keep:
            lease.release(prompt.nbytes)
        return prompt if prompt.length <= longest else None

    dropped, prompt = 0, if_it_fits(0, keep=True) if last else None
    if prompt is None:
        dropped = bisect_left(range(last), True, lo=min(1, last), key=lambda count: if_it_fits(count) is not None)
        prompt = prepared(dropped)
    return Fitted(replace(prompt, notices=_notices(prompt, transcript, dropped)), dropped, prompt.length <= longest)


def no_longer_fit(dropped: int) -> str:
    return "The oldest turn no longer fits" if dropped == 1 else f"The oldest {dropped} turns no longer fit"


def _notices(prompt: Prompt, transcript: Transcript, dropped: int) -> list[str]:
    """Those of the last turn's files, by name. The earlier turns have shown theirs."""
    files, of_media = transcript.files(dropped), {notice for media in prompt.media for notice in media.notices}
    own = [media for media in prompt.media if media.part >= len(files) - len(transcript.turns[-1].files)]
    notices = list(dict.fromkeys(_about(one, phrase, own, files[one.part]) for one in own for phrase in one.phrases))
    notices += [notice for notice in prompt.notices if notice not in of_media] + transcript.notices
    if dropped:
        notices.append(f"{no_longer_fit(dropped)} within the limits, so the model was not shown that part.")
    return notices


def _about(media: MediaInfo, phrase: str, others: list[MediaInfo], file: File) -> str:
    pages = [one for one in others if one.part == media.part]
    is_of_all = len(pages) > 1 and all(phrase in one.phrases for one in pages)
    which = "Each page of " if is_of_all else f"Page {media.page} of " if media.page else ""
    return f"{which}{file.name} {phrase}"
