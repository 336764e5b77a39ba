"""Tuning's routes and topics. tune.js holds the form."""

import asyncio
from typing import Any

from vergence import Options, RequestError

from ..batch.reading import keep_files
from ..controls import ImageTokens, Numbers
from ..jobs import on_thread
from ..shared import Shared
from ..visitors import Caller, Visitor
from . import view
from .job import TuneJob, TuneOrder, needs_reload, serve

_NAME = "tuning"  # a visitor has one at a time


class TunePanel:
    def __init__(self, shared: Shared, turns: asyncio.Semaphore) -> None:
        self._shared, self._host, self._jobs, self._turns = shared, shared.host, shared.jobs, turns
        shared.topics.update(tuning=self._card, triable=self._triable)
        shared.routes.post("/tuning")(self._start)
        shared.routes.post("/tuning/apply")(self._apply)
        shared.routes.post("/tuning/delete")(self._delete)

    async def _start(self, visitor: Caller, order: TuneOrder) -> None:
        await on_thread(order.format.read)
        job = await on_thread(lambda: TuneJob(self._shared, visitor, order, self._turns))
        if (earlier := self._job(visitor)) and not earlier.has_ended:
            raise RequestError("Your last tuning is still running. Let it end, or stop it.")
        keep_files(self._shared, visitor, [*order.files, *filter(None, [order.expected])])
        self._jobs.forget(visitor.id, _NAME)
        self._jobs.start(visitor.id, _NAME, job)

    async def _apply(self, visitor: Caller) -> dict[str, Any]:
        """Reloads the engine if the recommendation needs that. Returns what the sliders are to show."""
        if not ((job := self._job(visitor)) and job.has_ended and job.found):
            raise RequestError("The server no longer has this tuning.")
        options = job.found.recommended.options
        if needs_reload(self._host, options):
            if not visitor.is_operator:
                raise RequestError("That reloads the engine, which only the operator may do.")
            await on_thread(lambda: serve(self._host, self._host.engine.info.options, vars(job.baseline) | options))
        control = Numbers(self._host.engine, {}).controls.get("most_tokens")
        if not (isinstance(control, ImageTokens) and (pixels := options.get("max_pixels"))):
            return {}
        return {"model": self._shared.model_name, "tokens": str(control.tokens(pixels))}

    async def _delete(self, visitor: Caller) -> None:
        if (job := self._job(visitor)) and job.has_ended:
            self._jobs.forget(visitor.id, _NAME)

    def _job(self, visitor: Visitor) -> TuneJob | None:
        return self._jobs.follow(visitor.id, _NAME, TuneJob)

    def _card(self, visitor: Visitor, chosen: str) -> str:
        """`chosen` is the number of the setting whose changed answers are shown."""
        job = self._job(visitor)
        return view.card(job, int(chosen[:9]) if chosen.isdecimal() else None, self._shared.files) if job else ""

    def _triable(self, visitor: Visitor, _: str) -> dict[str, Any] | None:
        if self._host.fixed or not visitor.is_operator:
            return None
        towers = {"vision_dtype": Options.DTYPES} if self._host.engine.info.vision_dtype else {}
        return {"quantization": Options.QUANTIZATIONS, "dtype": Options.DTYPES} | towers
