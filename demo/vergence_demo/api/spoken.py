"""Spoken replies in OpenAI's form, and their way back as history."""

import base64
import secrets
import threading
import time
from collections import OrderedDict
from typing import Any

from vergence import Audio, Piece, RequestError

from .formats import ChatFormat
from .schemas import Json

_KEPT_SECONDS, _KEPT_REPLIES, _KEPT_CHARACTERS = 3600, 16_384, 32_000_000
_UNPADDED_BYTES = 6  # whole samples whose base64 needs no "=", at which a client that joins the chunks would stop
_UNKNOWN_SIZE = b"\xff" * 4


class Transcripts:
    """A client may send a spoken reply back as only its id. The model needs the words, so they are kept a while."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[int, str]] = OrderedDict()
        self._characters, self._lock = 0, threading.Lock()

    def keep(self, name: str, text: str) -> int:
        """Returns when it expires."""
        now = int(time.time())
        with self._lock:
            self._kept[name] = (now + _KEPT_SECONDS, text)
            self._characters += len(text)
            while (
                next(iter(self._kept.values()))[0] < now
                or len(self._kept) > _KEPT_REPLIES
                or self._characters > _KEPT_CHARACTERS
            ):
                self._characters -= len(self._kept.popitem(last=False)[1][1])
        return now + _KEPT_SECONDS

    def as_text(self, messages: Any) -> Any:
        """`messages`, with each spoken reply as its words."""
        if not isinstance(messages, list):
            return messages
        return [self._written(message, f"messages[{index}].audio") for index, message in enumerate(messages)]

    def _written(self, message: Any, where: str) -> Any:
        if not (isinstance(message, dict) and message.get("role") == "assistant"):
            return message
        if not isinstance(audio := message.get("audio"), dict):
            return message
        content = message.get("content") or audio.get("transcript")
        if content is None:
            expires, content = self._kept.get(str(audio.get("id")), (0, ""))
            if expires < time.time():
                raise RequestError(f"{where}.id is unknown or has expired. Send its transcript as content.", where)
        return message | {"content": content, "audio": None}


class SpokenFormat(ChatFormat):
    """One choice, whose words are in `content` as well as in `audio.transcript`."""

    def __init__(self, transcripts: Transcripts, encoding: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transcripts, self._id = transcripts, f"audio_{secrets.token_hex(16)}"
        self._lacks_header, self._unsent = encoding == "wav", b""

    def _message(self, piece: Piece, streaming: bool, first: bool) -> Json:
        audio: Json = {"id": self._id} if first else {}  # clients join the strings of successive chunks
        if piece.text or first:
            audio["transcript"] = piece.text
        if piece.audio:
            self._unsent += self._encoded(piece.audio, streaming)
        if piece.reply:
            audio["expires_at"] = self._transcripts.keep(self._id, piece.reply.text)
            if self._lacks_header and piece.reply.audio:  # there was nothing to say
                self._unsent = piece.reply.audio.wav()
        if piece.audio or piece.reply:
            cut = len(self._unsent) - (0 if piece.reply else len(self._unsent) % _UNPADDED_BYTES)
            audio["data"], self._unsent = base64.b64encode(self._unsent[:cut]).decode(), self._unsent[cut:]
        return super()._message(piece, streaming, first) | {"audio": audio}

    def _encoded(self, audio: Audio, streaming: bool) -> bytes:
        if not self._lacks_header:
            return audio.pcm
        self._lacks_header, file = False, audio.wav()
        return file[:4] + _UNKNOWN_SIZE + file[8:40] + _UNKNOWN_SIZE + file[44:] if streaming else file
