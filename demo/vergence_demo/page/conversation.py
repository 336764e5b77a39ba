"""One visitor's chat: what is shown and what the model is given come from the same list."""

from dataclasses import dataclass, field
from typing import Any

from vergence import Engine, Reply, RequestError
from vergence.inputs.media.sources import Access
from vergence.inputs.prompt import Prompt

from .attachments import Attachment

_REPLY_ROOM = 256  # old turns give way until this much of the context is left


@dataclass
class Exchange:
    question: str
    files: list[Attachment]
    answer: str = ""
    facts: str = ""  # set once the reply has ended
    notices: list[str] = field(default_factory=list)
    speech_url: str = ""

    def messages(self) -> list[dict[str, Any]]:
        words = [{"type": "text", "text": self.question}] if self.question else []
        asked = {"role": "user", "content": [file.part() for file in self.files] + words}
        return [asked, {"role": "assistant", "content": self.answer}]


@dataclass
class Conversation:
    exchanges: list[Exchange] = field(default_factory=list)
    editing: int | None = None  # the next message takes this turn's place, and ends the conversation there

    def kept(self) -> list[Exchange]:
        return self.exchanges[: self.editing]

    def attachments(self) -> list[Attachment]:
        return [file for exchange in self.kept() for file in exchange.files]


def messages_of(exchanges: list[Exchange], system: str) -> list[dict[str, Any]]:
    opening = [{"role": "system", "content": system}] if system.strip() else []
    return opening + [message for exchange in exchanges for message in exchange.messages()]


def fitted_prompt(
    engine: Engine, exchanges: list[Exchange], system: str, pixels: tuple[int | None, int | None]
) -> Prompt:
    """The prompt for the last exchange, without as many of the oldest as the context demands."""
    room = min(_REPLY_ROOM, engine.max_length // 4)
    for dropped in range(len(exchanges)):
        is_last = dropped == len(exchanges) - 1
        try:
            prompt = engine.input_processor.chat(messages_of(exchanges[dropped:], system)[:-1], Access(), *pixels)
        except RequestError:  # too many tokens or files, an upload that has expired, or one for an earlier model
            if is_last:
                raise
            continue
        if is_last or prompt.length + room <= engine.max_length:
            break
    earlier = [file.kind for exchange in exchanges[dropped:-1] for file in exchange.files]
    told_before = tuple(f"{kind.title()} {earlier[:end].count(kind)} " for end, kind in enumerate(earlier, 1))
    prompt.notices[:] = [notice for notice in prompt.notices if not notice.startswith(told_before)]
    if dropped:
        turns = "turn no longer fits" if dropped == 1 else f"{dropped} turns no longer fit"
        prompt.notices.append(f"The oldest {turns} within the limits, so the model was not shown that part.")
    return prompt


def summary(reply: Reply, dtype: str) -> str:
    facts = {"cancelled": ["Stopped"], "length": ["Cut off at the length limit"]}.get(reply.finish_reason, [])
    if reply.token_ids:
        facts.append(f"first token after {reply.first_token_seconds:.2f} s")
    if len(reply.token_ids) > 1:
        speed = (len(reply.token_ids) - 1) / (reply.seconds - reply.first_token_seconds)
        facts.append(f"{speed:.{int(speed < 10)}f} tokens/s")
    if reply.image_tokens:
        facts.append(f"{reply.image_tokens:,} image tokens")
    if reply.cached_tokens:
        facts.append(f"{reply.cached_tokens:,} of {len(reply.prompt_token_ids):,} prompt tokens cached")
    return " · ".join([*facts, dtype])
