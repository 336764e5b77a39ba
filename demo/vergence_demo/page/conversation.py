"""One visitor's chat: what is shown and what the model is given come from the same list."""

import io
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vergence import Reply, RequestError
from vergence.core import Core
from vergence.media.images import open_image, room_to_decode, upright_rgb
from vergence.media.sources import Access, read_source
from vergence.prompt import Prompt

from .markup import as_markdown, as_text

_THUMBNAIL = (640, 640)
_REPLY_ROOM = 256  # old turns give way until this much of the context is left


@dataclass
class Exchange:
    question: str
    pictures: list[Path]
    thumbnails: list[Path]
    answer: str = ""
    footnotes: list[str] = field(default_factory=list)

    def messages(self) -> list[dict[str, Any]]:
        asked = {"role": "user", "content": [*self.pictures, self.question]}
        return [asked, {"role": "assistant", "content": self.answer}]

    def bubbles(self) -> list[dict[str, Any]]:
        asked: list[Any] = [{"path": str(path), "alt_text": "Your picture"} for path in self.thumbnails]
        asked += [as_text(self.question)] if self.question else []
        answered = [as_markdown(self.answer)] if self.answer.strip() else []
        answered += [as_text("\n".join(self.footnotes), "footnote")] if self.footnotes else []
        return [{"role": "user", "content": asked}] + ([{"role": "assistant", "content": answered}] if answered else [])


def thumbnail(path: Path) -> bytes:
    """The picture as we read it, in a format that every browser shows."""
    file = io.BytesIO()
    try:
        with closing(open_image(read_source(path, Access()))) as image, room_to_decode(image):
            picture, _ = upright_rgb(image)
            picture.thumbnail(_THUMBNAIL)
            picture.save(file, "JPEG", quality=85)
    except RequestError as error:
        raise RequestError(f"{path.name} {error}") from error
    return file.getvalue()


def fitted_prompt(core: Core, exchanges: list[Exchange], system: str, pixels: tuple[int | None, int | None]) -> Prompt:
    """The prompt for the last exchange, without as many of the oldest as the context demands."""
    opening = [{"role": "system", "content": system}] if system.strip() else []
    room = min(_REPLY_ROOM, core.max_length // 4)
    for dropped in range(len(exchanges)):
        is_last = dropped == len(exchanges) - 1
        messages = [message for exchange in exchanges[dropped:] for message in exchange.messages()][:-1]
        try:
            prompt = core.prompter.chat(opening + messages, Access(), *pixels)
        except RequestError:  # too many tokens or pictures, or an upload that has expired
            if is_last:
                raise
            continue
        if is_last or len(prompt.token_ids) + room <= core.max_length:
            break
    earlier = sum(len(exchange.pictures) for exchange in exchanges[dropped:-1])
    told_before = tuple(f"Image {number} " for number in range(1, earlier + 1))
    prompt.notices[:] = [notice for notice in prompt.notices if not notice.startswith(told_before)]
    if dropped:
        turns = "turn no longer fits" if dropped == 1 else f"{dropped} turns no longer fit"
        prompt.notices.append(f"The oldest {turns} within the limits, so the model was not shown that part.")
    return prompt


def summary(reply: Reply) -> str:
    facts = {"cancelled": ["Stopped"], "length": ["Cut off at the length limit"]}.get(reply.finish_reason, [])
    if reply.token_ids:
        facts.append(f"first token after {reply.first_token_seconds:.2f} s")
    if len(reply.token_ids) > 1:
        facts.append(f"{(len(reply.token_ids) - 1) / (reply.seconds - reply.first_token_seconds):.0f} tokens/s")
    if reply.image_tokens:
        facts.append(f"{reply.image_tokens:,} image tokens")
    if reply.cached_tokens:
        facts.append(f"{reply.cached_tokens:,} of {len(reply.prompt_token_ids):,} prompt tokens cached")
    return " · ".join(facts)
