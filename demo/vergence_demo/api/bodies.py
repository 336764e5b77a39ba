"""Receives request bodies. They wait on disk, so that a slow upload holds no memory and keeps nobody else waiting."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.requests import Request

from vergence import Overloaded, TooLarge
from vergence.limits import GIB, MIB, in_units

BODY_BYTES = 128 * MIB  # so that media past its own limit is refused by Content-Length, without being read
ALL_BODIES_BYTES = 16 * GIB
_IN_MEMORY_BYTES = 16 * 1024
_WRITTEN_IN_PLACE_BYTES = 4 * MIB  # beyond this a thread writes, in case the disk falls behind


class Bodies:
    def __init__(self) -> None:
        self.arriving = 0  # requests
        self._stored = 0  # bytes
        self._writers = ThreadPoolExecutor(4, "vergence-bodies")

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[IO[bytes]]:
        """Yields the whole body. Raises `ClientDisconnect` if it never comes."""
        size = 0
        _check_size(int(request.headers.get("content-length", 0)))
        try:
            with SpooledTemporaryFile(_IN_MEMORY_BYTES, prefix="vergence-") as file:
                self.arriving += 1
                try:
                    async for chunk in request.stream():
                        size, self._stored = size + len(chunk), self._stored + len(chunk)
                        _check_size(size)
                        await self._write(file, chunk, size)
                finally:
                    self.arriving -= 1
                yield file
        finally:
            self._stored -= size

    async def _write(self, file: IO[bytes], chunk: bytes, size: int) -> None:
        if size > _WRITTEN_IN_PLACE_BYTES and self._stored > ALL_BODIES_BYTES:
            raise Overloaded("Too many large requests are arriving at once. Try again shortly.")
        try:
            if size > _WRITTEN_IN_PLACE_BYTES:
                await asyncio.wrap_future(self._writers.submit(file.write, chunk))
            else:
                file.write(chunk)
        except OSError as error:
            raise Overloaded(f"The server cannot store the body: {error.strerror}. Try again shortly.") from error


def _check_size(size: int) -> None:
    if size > BODY_BYTES:
        raise TooLarge(f"The body is larger than the limit of {in_units(BODY_BYTES)}.")
