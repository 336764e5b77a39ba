"""What a caller gets back."""

import asyncio
import functools
import io
import struct
import time
import wave
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from queue import SimpleQueue
from typing import Any

from .errors import VergenceError
from .parsing.results import Box, ToolCall, ToolCallDelta

_LEAST_REST_SECONDS, _MOST_REST_SECONDS = 0.04, 0.2
_WAKEUPS_A_SECOND = 640  # of all an event loop's readers. Sending a chunk holds the GIL for some 0.15 ms


class _Pairs:
    """A field that reads as a list of (int, float), and may be set as their packed int32 and float32.

    As objects, long replies' pairs would be millions: each full collection would stall every thread to walk them, and
    their memory would never go back to the system.
    """

    def __get__(self, entry: Any, owner: type | None = None) -> list[tuple[int, float]]:
        pairs = entry._pairs  # on the class this raises, which tells `dataclass` that there is no default
        return list(struct.iter_unpack("if", pairs)) if isinstance(pairs, bytes) else pairs

    def __set__(self, entry: Any, pairs: list[tuple[int, float]] | bytes) -> None:
        object.__setattr__(entry, "_pairs", pairs)


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the raw logits, before penalties, temperature and truncation."""

    token_id: int
    logprob: float
    top: _Pairs = _Pairs()  # the likeliest (token id, log-probability) pairs, best first


@dataclass(frozen=True)
class Audio:
    """Speech: mono, in 16-bit little-endian samples."""

    pcm: bytes = field(repr=False)
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.pcm) / 2 / self.rate

    def wav(self) -> bytes:
        """The bytes of a WAV file."""
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, self.rate, 0, "NONE", ""))
            writer.writeframes(self.pcm)
        return file.getvalue()


@dataclass(frozen=True)
class Reply:
    text: str  # the answer alone, without thinking or tool calls
    token_ids: list[int]  # with the stop token, if one ended the reply
    prompt_token_ids: list[int]
    finish_reason: str  # "stop", "tool_calls", "length" or "cancelled"
    logprobs: list[TokenLogprob]
    notices: list[str]
    image_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    first_token_seconds: float  # both times run from when the prepared prompt was queued
    seconds: float
    audio: Audio | None = None  # all the speech, if it was asked for
    parsed: Any = None  # of a finished JSON answer: its value, or an instance of the pydantic class
    confidence: dict[str, float] | None = None  # from 0 to 1 for each leaf of that JSON, by its pointer
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    reasoning_tokens: int = 0
    boxes: list[Box] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob | None] | None = None  # None for the first token, and for those of media
    accepted_draft_tokens: int = 0  # guesses that came true, and so took no step of their own
    rejected_draft_tokens: int = 0

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the messages."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        others = {"tool_calls": calls, "reasoning_content": self.reasoning}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in others.items() if value}


@dataclass(slots=True)  # a frozen one takes four times as long to make, and there is one for each token
class Piece:
    """One token's news, or a stretch of speech. The text is empty while a character or a stop string is incomplete."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    reply: Reply | None = None  # on the last piece only
    audio: Audio | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
    prompt_logprobs: list[TokenLogprob | None] | None = None  # on the first piece only

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        """One piece in place of several in a row, none of which has audio."""
        calls: dict[int, ToolCallDelta] = {}
        for delta in (delta for piece in pieces for delta in piece.tool_calls):
            begun = calls.get(delta.index)
            calls[delta.index] = replace(begun, arguments=begun.arguments + delta.arguments) if begun else delta
        return Piece(
            "".join([piece.text for piece in pieces]),
            [token for piece in pieces for token in piece.token_ids],
            [entry for piece in pieces for entry in piece.logprobs],
            pieces[-1].reply,
            reasoning="".join([piece.reasoning for piece in pieces]),
            tool_calls=list(calls.values()),
            prompt_logprobs=pieces[0].prompt_logprobs,
        )


# Most pieces wait for their reader as a text and a token. The garbage collector passes over such a pair, whereas a
# piece is three objects for it to walk, with every thread stopped.
Mail = tuple[str, int] | Piece | VergenceError


def opened(mail: Mail) -> Piece | VergenceError:
    return Piece(mail[0], [mail[1]], []) if isinstance(mail, tuple) else mail


def _is_last(mail: Mail) -> bool:
    return not isinstance(mail, tuple) and (isinstance(mail, VergenceError) or mail.reply is not None)


def _joined(mails: list[Any]) -> list[Piece]:
    if all(isinstance(mail, tuple) for mail in mails):  # as they mostly are, so no piece is made for each
        return [Piece("".join([text for text, _ in mails]), [token for _, token in mails])] if mails else []
    pieces: list[Any] = list(map(opened, mails))
    runs = groupby(pieces, lambda piece: piece.audio is not None)
    return [piece for is_audio, run in runs for piece in (run if is_audio else [Piece.join(list(run))])]


class _Wakeups:
    """Wakes an event loop's readers from other threads. A call into it gives up the GIL, so one serves them all."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._called = False
        self.readers = 0  # that are waiting

    @property
    def rest_seconds(self) -> float:
        return min(max(self.readers / _WAKEUPS_A_SECOND, _LEAST_REST_SECONDS), _MOST_REST_SECONDS)

    def wake(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._called:
            self._called = True
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._called = False
        while self._due:
            self._due.popleft().set()


_WAKEUPS: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Wakeups] = weakref.WeakKeyDictionary()


@dataclass(slots=True)
class _Waiter:
    wake: Callable[[], None]
    will_wake: bool  # by an alarm, or by a call that is under way


class Mailbox:
    """Carries pieces from the engine's thread to one reader, which may be a coroutine.

    An event loop shares the GIL with the engine, so a coroutine rests between pieces, longer the more there are,
    and then finds all that has gathered. The first piece and the last never wait.
    """

    def __init__(self) -> None:
        self.items: SimpleQueue[Mail] = SimpleQueue()
        self._waiter: _Waiter | None = None
        self._rests_until = 0.0

    def put(self, mail: Mail) -> None:
        self.items.put(mail)
        if (waiter := self._waiter) and (not waiter.will_wake or _is_last(mail)):
            waiter.will_wake = True
            waiter.wake()

    async def take(self) -> Mail:
        if self.items.empty():
            await self._arrival()
        return self.items.get_nowait()

    async def _arrival(self) -> None:
        loop, arrived, rest = asyncio.get_running_loop(), asyncio.Event(), self._rests_until - time.monotonic()
        wakeups = _WAKEUPS.get(loop) or _WAKEUPS.setdefault(loop, _Wakeups())
        waiter = self._waiter = _Waiter(functools.partial(wakeups.wake, loop, arrived), rest > 0)
        alarm = loop.call_later(rest, arrived.set) if rest > 0 else None
        wakeups.readers += 1
        try:
            while self.items.empty():
                await arrived.wait()
                arrived.clear()
                waiter.will_wake = False
        finally:
            wakeups.readers -= 1
            self._waiter = None
            if alarm:
                alarm.cancel()
        self._rests_until = time.monotonic() + wakeups.rest_seconds


class Stream:
    """The pieces of one reply, for `for` or `async for`. Closing it, or dropping it, ends the generation."""

    def __init__(
        self, mailbox: Mailbox, cancel: Callable[[], None], complete: Callable[[Reply], Reply] | None = None
    ) -> None:
        """`complete` adds to the reply what is worked out on the reader's thread."""
        self._mailbox, self._complete, self._ended = mailbox, complete, False
        self._cancel = weakref.finalize(self, cancel)

    def close(self) -> None:
        """Safe from any thread. A reader still gets a last piece, whose reply says "cancelled"."""
        self._cancel()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Piece:
        if self._ended:
            raise StopIteration
        mail = self._mailbox.items.get()
        return Piece(mail[0], [mail[1]], []) if isinstance(mail, tuple) else self._deliver(mail)

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Piece:
        if self._ended:
            raise StopAsyncIteration
        return self._deliver(opened(await self._mailbox.take()))

    async def batches(self) -> AsyncIterator[list[Piece]]:
        """All that has gathered each time, with consecutive tokens as one piece. That costs less than `async for`."""
        waiting = self._mailbox.items
        while not self._ended:
            mails = [await self._mailbox.take()]
            while not (waiting.empty() or _is_last(mails[-1])):
                mails.append(waiting.get_nowait())
            last = opened(mails.pop()) if _is_last(mails[-1]) else None
            pieces = _joined(mails)
            if pieces and isinstance(last, VergenceError):
                yield pieces
            yield [*pieces, self._deliver(last)] if last else pieces

    def _deliver(self, item: Piece | VergenceError) -> Piece:
        if isinstance(item, VergenceError) or item.reply:
            self._ended = True
            self._cancel.detach()
        if isinstance(item, VergenceError):
            raise item
        return replace(item, reply=self._complete(item.reply)) if item.reply and self._complete else item
