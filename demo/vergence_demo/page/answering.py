"""Runs one reply into its exchange, apart from the page's redrawing, which may end at any moment."""

import asyncio
from collections.abc import Callable

from vergence import Engine, Stream, VergenceError

from ..host import Host
from .conversation import Exchange, summary
from .voice import Recital


class Answering:
    def __init__(self, host: Host, exchange: Exchange, recital: Recital, submit: Callable[[Engine], Stream]) -> None:
        self._host, self._exchange, self._recital, self._submit = host, exchange, recital, submit
        self._stream: Stream | None = None
        self._stopped = False
        self.accepted: asyncio.Future[None] = asyncio.Future()  # raises if the request is refused
        self.task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._stopped = True
        if self._stream:
            self._stream.close()

    async def _run(self) -> None:
        try:
            async with self._host.lease() as engine:
                with await asyncio.to_thread(self._submit, engine) as self._stream:
                    self.accepted.set_result(None)
                    if self._stopped:
                        self.stop()
                    await self._read(engine, self._stream)
        except Exception as error:
            if self.accepted.done():
                raise
            self.accepted.set_exception(error)

    async def _read(self, engine: Engine, stream: Stream) -> None:
        exchange = self._exchange
        try:
            async for piece in stream:
                exchange.answer += piece.text
                if piece.audio:
                    self._recital.add(piece.audio)
                if reply := piece.reply:
                    if reply.audio and reply.audio.pcm:
                        exchange.speech_url = self._recital.url_of(reply.audio)
                    exchange.facts, exchange.notices = summary(reply, dtypes_of(engine)), reply.notices
        except VergenceError as error:
            exchange.facts = f"The reply failed. {error}"


def dtypes_of(engine: Engine) -> str:
    setup = engine.decisions.setup
    differ = engine.family.vision is not None and setup.vision_dtype != setup.dtype
    return f"{setup.dtype}, vision {setup.vision_dtype}" if differ else setup.dtype
