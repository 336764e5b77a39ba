"""Takes a request in: reads its body within the limits, prepares it off the event loop, and queues it."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from starlette.requests import ClientDisconnect, Request

from vergence import Access, Engine, Overloaded, RequestError, TooLarge
from vergence.limits import GIB, MIB, in_units

from ..site import Site
from .answering import Answer
from .errors import UnknownModel
from .formats import ChatFormat, CompletionFormat, Format
from .schemas import ChatRequest, CompletionRequest
from .spoken import SpokenFormat, Transcripts

BODY_BYTES = 128 * MIB  # so that media past its own limit is refused by Content-Length, without being read
ALL_BODIES_BYTES = GIB
BODY_PAUSE_SECONDS = 60
LOGPROB_ENTRIES = 200_000  # over all of a request's choices; each takes some 500 bytes


class Intake:
    def __init__(self, engine: Engine, site: Site) -> None:
        self.model_name = site.served_model_name or engine.info.model.name
        self._engine, self._access = engine, Access(site.media_hosts, site.media_folders)
        self._threads = ThreadPoolExecutor(64, "vergence-prepare")
        self._preparing = self._buffered = 0
        self._transcripts = Transcripts()

    async def answer(self, request: Request, schema: type[ChatRequest | CompletionRequest]) -> Answer:
        body = bytearray()
        try:
            self._check_room()
            await self._read(request, body)
            self._check_room()
            self._preparing += 1
            try:
                return await asyncio.get_running_loop().run_in_executor(self._threads, self._start, schema, body)
            finally:
                self._preparing -= 1
        finally:
            self._buffered -= len(body)

    def _check_room(self) -> None:
        stats = self._engine.stats()
        if (count := self._preparing + stats.waiting + stats.running) >= self._engine.info.max_requests:
            raise Overloaded(f"The queue is full: {count} requests are open. Try again shortly.")

    async def _read(self, request: Request, body: bytearray) -> None:
        declared, chunks = int(request.headers.get("content-length", 0)), request.stream()
        try:
            while max(declared, len(body)) <= BODY_BYTES:
                if (chunk := await asyncio.wait_for(anext(chunks, None), BODY_PAUSE_SECONDS)) is None:
                    return
                body += chunk
                self._buffered += len(chunk)
                if self._buffered > ALL_BODIES_BYTES:
                    raise Overloaded("Too many large requests are arriving at once. Try again shortly.")
        except (ClientDisconnect, TimeoutError) as error:
            raise RequestError("The body stopped before its end.") from error
        raise TooLarge(f"The body is larger than the limit of {in_units(BODY_BYTES)}.")

    def _start(self, schema: type[ChatRequest | CompletionRequest], body: bytearray) -> Answer:
        engine, request = self._engine, schema.parse(body)
        if request.model not in (None, self.model_name, engine.info.model.name):
            raise UnknownModel(f"This server runs {self.model_name!r}, not {request.model!r:.100}.", "model")
        sampling = engine.sampling(request.settings())
        form: Callable[..., Format]
        speak = False
        if isinstance(request, ChatRequest):
            form = ChatFormat
            if encoding := request.audio_format():
                engine.info.model.check_speaks("modalities")
                form, speak = functools.partial(SpokenFormat, self._transcripts, encoding), True
            messages, pixels = self._transcripts.as_text(request.conversation()), request.mm_processor_kwargs
            prompts = [engine.prepare(messages, **pixels.model_dump(), access=self._access)]
        else:
            prompts, form = list(map(engine.prepare_completion, request.prompts())), CompletionFormat
        if (choices := len(prompts) * request.n) > (room := engine.info.max_requests):
            raise RequestError(f"{choices} choices are more than the {room} that the queue holds.", "n")
        most = LOGPROB_ENTRIES // (choices * (sampling.top_logprobs + 1))
        if sampling.logprobs and most < min(sampling.max_tokens or engine.info.max_length, engine.info.max_length):
            notice = f"Each choice was held to {most} tokens, since a reply lists {LOGPROB_ENTRIES:,} logprobs at most."
            prompts = [replace(prompt, notices=[*prompt.notices, notice]) for prompt in prompts]
            sampling = replace(sampling, max_tokens=most)
        streams = []
        try:
            for prompt in prompts:
                for choice in range(request.n):
                    streams.append(engine.submit(prompt, replace(sampling, seed=sampling.seed + choice), speak=speak))
        except BaseException:
            for stream in streams:
                stream.close()
            raise
        return Answer(streams, form(request, self.model_name, prompts, engine.tokenizer))
