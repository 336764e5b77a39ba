"""The speech thread, and the replies that wait for it. The engine's thread only hands text over."""

import functools
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from queue import PriorityQueue

import torch

from .. import limits
from ..errors import EngineError, OutOfService, Overloaded, VergenceError, one_line
from ..hardware import use_device, use_one_thread
from ..replies import Audio, Mail, Mailbox, Piece, Reply, opened
from .sentences import Sentences, seconds_to_say
from .voice import Voice

log = logging.getLogger("vergence")

_STOPPED = "The speech decoder did not end a sentence, and was stopped."


class Speaker:
    """Speaks one sentence at a time: of all replies', the one that a listener would reach first."""

    def __init__(self, voice: Voice, encode: Callable[[str], list[int]], one_thread: bool) -> None:
        self.voice, self.rate, self.encode, self._closed = voice, voice.rate, encode, False
        self.open: set[SpokenReply] = set()
        self._jobs: PriorityQueue[tuple[float, int, Callable[[], None]]] = PriorityQueue()
        self._tickets = itertools.count()
        self._thread = threading.Thread(target=self._run, args=(one_thread,), name="vergence-speech", daemon=True)
        self._thread.start()

    def reply(self, reader: Mailbox, seed: int, stop_text: Callable[[], None]) -> "SpokenReply":
        if len(self.open) >= limits.SPOKEN_REPLIES:
            raise Overloaded(f"{len(self.open)} replies are waiting to be spoken. Try again shortly.")
        self.open.add(reply := SpokenReply(self, reader, seed, stop_text))
        return reply

    def schedule(self, due: float, job: Callable[[], None]) -> None:
        self._jobs.put((due, next(self._tickets), job))

    def close(self) -> None:
        """Call it once the engine's thread has ended."""
        self._closed = True
        for reply in list(self.open):
            reply.fail(OutOfService("The engine is closed."))
        self.schedule(-math.inf, lambda: None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, one_thread: bool) -> None:
        use_device(self.voice.device)
        if one_thread:
            use_one_thread()
        while not self._closed:
            self._jobs.get()[2]()
        del self.voice  # the closed engine may be kept, but not its memory
        torch.cuda.empty_cache()


class SpokenReply(Mailbox):
    """Stands between a request and its reader. Text passes at once; the last piece waits for the speech."""

    def __init__(self, speaker: Speaker, reader: Mailbox, seed: int, stop_text: Callable[[], None]) -> None:
        super().__init__()
        self._speaker, self._reader, self._seed, self._stop_text = speaker, reader, seed % 2**64, stop_text
        self._rate, self._sentences, self._said = speaker.rate, Sentences(), 0
        self._due = time.monotonic()
        self._sound, self._notices = bytearray(), list[str]()
        self._stopped = False
        # Three threads may end the reply, one of them in the garbage collector, where no lock is safe. One pop wins.
        self._written: list[Reply] = []

    def put(self, mail: Mail) -> None:
        if isinstance(item := opened(mail), VergenceError):
            self.fail(item)
            return
        if item.text or item.token_ids:
            self._reader.put(replace(item, reply=None))
        for sentence in self._sentences.push(item.text, last=item.reply is not None):
            self._due += seconds_to_say(sentence)
            self._speaker.schedule(self._due, functools.partial(self._say, sentence))
        if item.reply:
            self._written.append(item.reply)
            if self._stopped:
                self._finish()
            else:
                self._speaker.schedule(self._due, self._finish)

    def cancel(self) -> None:
        self._stopped = True
        self._finish()

    def fail(self, error: VergenceError) -> None:
        self._stopped = True
        self._speaker.open.discard(self)
        self._reader.put(error)

    def _say(self, sentence: str) -> None:
        if not self._wanted():
            return
        self._said += 1
        try:
            tokens = self._speaker.encode(sentence)
            if not self._speaker.voice.say(tokens, (self._seed, self._said), self._wanted, self._send):
                self._notices.append(_STOPPED)
        except Exception as error:
            if not isinstance(error, EngineError):
                log.exception("Speech failed")
            self.fail(EngineError(f"Speech failed: {one_line(error)}"))
            self._stop_text()

    def _wanted(self) -> bool:
        if len(self._sound) >= 2 * self._rate * limits.SPEECH_SECONDS:
            self._notices.append(f"Only the first {limits.SPEECH_SECONDS} seconds of the reply were spoken.")
            return False
        return not self._stopped

    def _send(self, audio: Audio) -> None:
        self._sound += audio.pcm
        self._reader.put(Piece("", audio=audio))

    def _finish(self) -> None:
        with suppress(IndexError):
            reply = self._written.pop()
            reply = replace(
                reply,
                audio=Audio(bytes(self._sound), self._rate),
                notices=[*reply.notices, *dict.fromkeys(self._notices)],
                finish_reason="cancelled" if self._stopped else reply.finish_reason,
            )
            self._speaker.open.discard(self)
            self._reader.put(Piece("", reply=reply))
