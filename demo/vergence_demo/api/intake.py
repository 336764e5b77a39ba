"""Sees a request through, whatever it asks: within the limits, in its turn, and no longer than its client stays.

Its body is received, then parsed and prepared on a thread of its own, then answered. From parsing to the last byte
sent, it draws on the engine's budget for the host's memory.
"""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import IO

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from vergence import Engine, Lease, Overloaded, RequestError, VergenceError

from ..host import Host
from ..request_log import CLIENT_LEFT, Entry, entry_of
from .answering import Answer, Lookup
from .bodies import Bodies
from .errors import ErrorResponse, describe
from .json_body import memory_to_parse, parse_object
from .schemas import Json
from .translation import Job

LOGPROB_ENTRIES = 200_000  # over all of a request's choices

Translate = Callable[[Engine, Json, Lease], Job | Json]


class Intake:
    def __init__(self, host: Host) -> None:
        self._host, self.bodies = host, Bodies()
        self.unanswered = 0  # requests whose body has come, and whose reply has not all been sent
        self.parsing: set[Lease] = set()  # of requests that the engine does not know of yet
        # A thread for each place in the queue. A large request then waits for memory, and a small one passes it.
        self._threads = ThreadPoolExecutor(2 * host.engine.info.max_requests, "vergence-prepare")

    async def serve(self, translate: Translate, scope: Scope, receive: Receive, send: Send) -> None:
        entry = entry_of(scope)
        try:
            self._host.check_open()
            self._check_room(self._host.engine)
            async with self.bodies.receive(Request(scope, receive)) as body:
                entry.mark("received")
                answering = asyncio.create_task(self._answer(translate, body, entry, send))
                watching = asyncio.create_task(_until_disconnect(receive, answering))
                self.unanswered += 1
                try:
                    await answering
                finally:
                    self.unanswered -= 1
                    watching.cancel()
        except VergenceError as error:
            await ErrorResponse(*describe(error))(scope, receive, send)
        except ClientDisconnect:
            entry.end(CLIENT_LEFT)
        except asyncio.CancelledError:
            if not (task := asyncio.current_task()) or task.cancelling():
                raise
            entry.end(CLIENT_LEFT)

    async def _answer(self, translate: Translate, body: IO[bytes], entry: Entry, send: Send) -> None:
        with ExitStack() as held:
            async with self._host.lease() as engine:  # a reload waits for generation, but not for a slow reader
                self._check_room(engine)
                lease = held.enter_context(engine.host_memory.lease())
                answer = await self._started(engine, lease, translate, body, entry)
                delivery = asyncio.create_task(answer.deliver(send, self._threads))
                held.callback(delivery.cancel)
                await answer.collect()
            await delivery

    async def _started(self, engine: Engine, lease: Lease, *request: object) -> Answer | Lookup:
        self.parsing.add(lease)
        starting = asyncio.wrap_future(self._threads.submit(_without_frames, self._start, engine, lease, *request))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            lease.cancel()
            with suppress(VergenceError):  # its memory is in use until the thread has stopped
                (await starting).close()
            raise
        finally:
            self.parsing.discard(lease)

    def _start(
        self, engine: Engine, lease: Lease, translate: Translate, body: IO[bytes], entry: Entry
    ) -> Answer | Lookup:
        parsed_bytes = memory_to_parse(body)
        with body, lease.scratch(parsed_bytes, keep=parsed_bytes):
            parsed = parse_object(body, lease.check)
        job = translate(engine, parsed, lease)
        del parsed
        if not isinstance(job, Job):
            lookup = Lookup(job)
            lease.release(parsed_bytes)
            lease.settle()
            return lookup

        job = _within_limits(engine, job)
        tokens = job.choices * len(job.prompts) * _longest_reply(engine, job)
        lease.reserve(job.form.memory_for_logprobs(job.sampling, tokens))
        self.parsing.discard(lease)
        prompts = [prepare(lease=lease) for prepare in job.prompts]
        job.prompts.clear()  # and with them the parsed body
        lease.release(parsed_bytes)
        if repeated_bytes := job.form.take_prompts(prompts, job.sampling):
            self.parsing.add(lease)
            lease.reserve(repeated_bytes)
            lease.settle()
        entry.mark("prepared")

        answer = Answer(job.form, prompts, lease, entry)
        try:
            for prompt in prompts:
                noted = replace(prompt, notices=[*prompt.notices, *job.notices])
                for choice in range(job.choices):
                    lease.check()
                    sampling = replace(job.sampling, seed=job.sampling.seed + choice)
                    answer.streams.append(engine.submit(noted, sampling, speak=job.speak, streamed=job.form.streams))
        except BaseException:
            answer.close()
            raise
        return answer

    def _check_room(self, engine: Engine) -> None:
        stats = engine.stats()
        if (count := len(self.parsing) + stats.preparing + stats.waiting + stats.running) >= engine.info.max_requests:
            raise Overloaded(f"The queue is full: {count} requests are open. Try again shortly.")


def _within_limits(engine: Engine, job: Job) -> Job:
    info, sampling = engine.info, job.sampling
    if (choices := job.choices * len(job.prompts)) > info.max_requests:
        raise RequestError(f"{choices} choices are more than the {info.max_requests} that the queue holds.", "n")
    most = LOGPROB_ENTRIES // (choices * (sampling.top_logprobs + 1))
    if not sampling.logprobs or _longest_reply(engine, job) <= most:
        return job
    notice = f"Each choice was held to {most} tokens, since a reply lists {LOGPROB_ENTRIES:,} logprobs at most."
    return replace(job, sampling=replace(sampling, max_tokens=most), notices=[*job.notices, notice])


def _longest_reply(engine: Engine, job: Job) -> int:
    return min(filter(None, (job.sampling.max_tokens, engine.info.options.max_new_tokens, engine.info.max_length)))


def _without_frames(start: Callable[..., Answer | Lookup], *arguments: object) -> Answer | Lookup:
    """A refusal's traceback would keep the body and its media alive, after their memory has been given back."""
    try:
        return start(*arguments)
    except VergenceError as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        error.__cause__ = error.__context__ = None
        raise error.with_traceback(None) from None


async def _until_disconnect(receive: Receive, answering: asyncio.Task[None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    answering.cancel()
