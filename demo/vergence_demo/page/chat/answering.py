"""One reply, from its preparation to its last token."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vergence import Audio, Engine, Prompt, Reply, Stream

from ...request_log import log_page_reply
from ..controls import Numbers
from ..files import File
from ..findings import Boxes, Labelled
from ..jobs import Job, on_thread
from ..markup import in_page_words
from ..shared import Shared
from ..status import dtypes_of
from ..turns import Answer, Conversation, Transcript
from ..visitors import Visitor
from .doubts import Doubts
from .fitting import fit
from .view import render

_REST_PER_RENDERING = 10  # rendering shares the GIL with the engine, so a long reply is rendered less often


class Answering(Job):
    patience = 10  # long enough for a reload

    def __init__(self, shared: Shared, visitor: Visitor, conversation: Conversation) -> None:
        super().__init__()
        self._shared, self._visitor = shared, visitor
        self._unread = [conversation]  # the job is kept for a while, but this is not
        self._answer: Answer | None = None  # once the engine has accepted the request
        self._playlist: dict[str, Any] | None = None
        self._rendered, self._rests_until = (Answer(), ""), 0.0

    async def run(self) -> None:
        conversation = self._unread.pop()
        async with self._shared.host.lease() as engine:
            numbers = Numbers(engine, conversation.numbers)
            schema = await on_thread(conversation.format.read)
            sampling = engine.sampling(numbers.sampling() | {"logprobs": schema is None})  # for the doubtful words
            asked = numbers.pixels() | conversation.thinking(engine.info.model) | {"schema": schema}
            transcript = Transcript(conversation, self._shared.files, self._visitor, engine.info)
            with engine.host_memory.lease() as lease:
                self.interrupt = lease.cancel
                fitted = await on_thread(lambda: fit(engine, transcript, asked, lease))
                self.check()
                speak = conversation.speak and not engine.info.model.why_mute
                with engine.submit(fitted.prompt, sampling, speak=speak) as stream:
                    self.interrupt, self._answer = stream.close, Answer(is_json=schema is not None)
                    boxes = partial(_boxes, fitted.prompt, transcript.files(fitted.dropped))
                    await self._read(engine, stream, self._answer, boxes)

    def news(self) -> dict[str, Any]:
        """For conversations.js."""
        has_ended = self.has_ended  # read first, since this runs on another thread
        if not self._answer:
            return {"refusal": in_page_words(self.failure) or "It was stopped."} if has_ended else {"isWaiting": True}
        answer = self._answer.model_copy()
        if has_ended and not answer.facts:
            answer.facts = f"Cut off. {in_page_words(self.failure)}"
        if answer != self._rendered[0] and (answer.facts or time.monotonic() > self._rests_until):
            start = time.thread_time()
            self._rendered = answer, render(answer, self._shared.files, self._visitor)
            self._rests_until = time.monotonic() + _REST_PER_RENDERING * (time.thread_time() - start)
        answer, html = self._rendered
        return {"reply": answer.model_dump(), "html": html, "playlist": self._playlist}

    async def _read(
        self, engine: Engine, stream: Stream, answer: Answer, boxes: Callable[[Reply], list[Boxes]]
    ) -> None:
        doubts = Doubts(engine.tokenizer)
        async for piece in stream:
            answer.text += piece.text
            answer.reasoning += piece.reasoning
            doubts.add(piece)
            if piece.audio:  # each stretch is a file, which speaker.js plays as soon as it hears of it
                earlier = self._playlist["files"] if self._playlist else []
                self._playlist = {"rate": piece.audio.rate, "files": [*earlier, self._keep(piece.audio).model_dump()]}
            if reply := piece.reply:
                log_page_reply(reply)
                answer.speech = self._keep(reply.audio) if reply.audio and reply.audio.pcm else None
                answer.notices = list(map(in_page_words, reply.notices))
                answer.confidence, answer.doubts, answer.boxes = reply.confidence, doubts.found, boxes(reply)
                answer.facts = " · ".join([*self._ending(reply), *_figures(reply), dtypes_of(engine.info)])

    def _keep(self, speech: Audio) -> File:
        return self._shared.files.add(self._visitor, "speech.wav", [speech.wav()])

    def _ending(self, reply: Reply) -> list[str]:
        stopped = "Cut off, because the page was closed or out of reach" if self.was_abandoned else "Stopped"
        return {"cancelled": [stopped], "length": ["Cut off at the length limit"]}.get(reply.finish_reason, [])


def _boxes(prompt: Prompt, files: list[File], reply: Reply) -> list[Boxes]:
    drawn = []
    for index, picture in enumerate(media for media in prompt.media if media.kind == "image"):
        boxes = [Labelled(label=one.label, box=one.box) for one in reply.boxes if one.image == index]
        if boxes and picture.size:
            drawn.append(Boxes(file=files[picture.part], page=picture.page or 1, size=picture.size, boxes=boxes))
    return drawn


def _figures(reply: Reply) -> list[str]:
    facts = [f"first token after {reply.first_token_seconds:.2f} s"] if reply.token_ids else []
    if len(reply.token_ids) > 1 and reply.seconds > reply.first_token_seconds:
        speed = (len(reply.token_ids) - 1) / (reply.seconds - reply.first_token_seconds)
        facts.append(f"{speed:.{int(speed < 10)}f} tokens/s")
    if reply.image_tokens:
        facts.append(f"{reply.image_tokens:,} image tokens")
    if reply.cached_tokens:
        facts.append(f"{reply.cached_tokens:,} of {len(reply.prompt_token_ids):,} prompt tokens cached")
    if drafted := reply.accepted_draft_tokens + reply.rejected_draft_tokens:
        facts.append(f"{reply.accepted_draft_tokens:,} of {drafted:,} drafted tokens accepted")
    return facts
