"""The Batch tab's layout and routes. batch.js holds the form."""

import asyncio
import io
import secrets
from typing import Annotated, Literal
from urllib.parse import quote
from weakref import WeakKeyDictionary

import gradio as gr
from fastapi import Body
from starlette.requests import Request
from starlette.responses import Response

from vergence import Lease, Record, RequestError, media_kind, write_csv

from ..controls import Numbers
from ..files import File, name_for
from ..findings import Boxes
from ..jobs import on_thread
from ..markup import hint
from ..shared import Shared
from ..tune.panel import TunePanel
from ..visitors import Caller, Visitor
from ..widgets import elements, number_controls
from . import view
from .reading import JOBS_AT_ONCE, MOST_FILES, Order, Reading, file_id, keep_files

_MOST_KEPT = 10  # of one visitor's jobs
_FORM = f"""
<batch-files most="{MOST_FILES}"></batch-files><batch-form><label>Prompt<textarea name="prompt" rows="2" dir="auto"
 placeholder="What is asked of each picture and page"></textarea></label><reply-format scope="batch"></reply-format>
<thinking-switch scope="batch" hidden></thinking-switch>{number_controls("batch", "most_tokens", "max_tokens")}
<label class="beside">Pages of each document<input name="pages" placeholder="all, or 1-3,7" autocomplete="off"></label>
<label><input type="checkbox" name="reread"> Read doubtful items again, at the highest resolution</label>
<div class="tools"></div></batch-form><page-note place="batch" id="batch-note"></page-note><tune-form></tune-form>
""".replace("\n", "")


class BatchTab:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._jobs, self._files = shared, shared.jobs, shared.files
        self._turns = asyncio.Semaphore(JOBS_AT_ONCE)
        self._drawn = WeakKeyDictionary[Reading, tuple[object, str]]()
        with gr.Row(elem_id="batch"):
            with gr.Column(scale=2, min_width=300):
                elements(_FORM, elem_classes="stack")
            with gr.Column(scale=5, min_width=320):
                elements("<tune-job></tune-job><batch-jobs></batch-jobs><batch-item></batch-item>")
        TunePanel(shared, self._turns)
        shared.topics.update(batches=self._names, batch=self._card)
        routes = shared.routes
        routes.post("/batches")(self._start)
        routes.post("/batches/item")(self._item)
        routes.post("/batches/{name}/resume")(self._resume)
        routes.post("/batches/{name}/delete")(self._delete)
        routes.get("/batches/{name}/records.{form}")(self._download)

    async def _start(self, visitor: Caller, order: Order) -> str:
        numbers = Numbers(self._shared.host.engine, order.numbers)
        numbers.sampling(), numbers.pixels(), await on_thread(order.format.read)  # refused now, beside the form
        self._run(visitor, Reading(self._shared, visitor, name := secrets.token_hex(8), order, self._turns))
        for oldest in self._names(visitor)[_MOST_KEPT:]:
            self._jobs.forget(visitor.id, oldest)
        return name

    async def _resume(self, visitor: Caller, name: str) -> None:
        if (earlier := self._job(visitor, name)).can_go_on:
            (job := Reading(self._shared, visitor, name, earlier.order, self._turns)).take_over(earlier)
            self._run(visitor, job)

    def _run(self, visitor: Visitor, job: Reading) -> None:
        if not all(one.has_ended for one in self._jobs.of(visitor.id, Reading).values()):
            raise RequestError("Another job of yours is running. Let it end, or stop it.")
        keep_files(self._shared, visitor, job.order.files)
        self._jobs.forget(visitor.id, job.name)
        self._jobs.start(visitor.id, job.name, job)

    async def _delete(self, visitor: Caller, name: str) -> None:
        if self._job(visitor, name).has_ended:
            self._jobs.forget(visitor.id, name)
            self._files.records(visitor, name).unlink(missing_ok=True)

    def _download(self, visitor: Caller, name: str, form: Literal["csv", "jsonl"]) -> Response:
        job, content = self._job(visitor, name), io.BytesIO()
        if form == "csv":
            write_csv(job.records(), content)
        else:
            content.writelines(map(Record.line, job.records()))
        saved_as = f"attachment; filename*=UTF-8''{quote(name_for(job.order.prompt, f'.{form}'))}"
        return Response(
            content.getvalue(), headers={"content-disposition": saved_as}, media_type="application/octet-stream"
        )

    async def _item(
        self, visitor: Caller, request: Request, name: Annotated[str, Body()], id: Annotated[str, Body()]
    ) -> dict[str, str]:
        job = self._job(visitor, name)
        if not (record := job.record(id)):
            raise RequestError("The job has no such item.")
        file = job.files[file_id(record)]
        picture = await self._shared.within_budget(request, lambda lease: self._picture(visitor, file, record, lease))
        return {"html": view.item(record, picture)}

    def _picture(self, visitor: Visitor, file: File, record: Record, lease: Lease) -> str:
        if not self._files.has(visitor, file):
            return hint(f"{file.name} is no longer on the server.")
        if (kind := media_kind(self._files.path(visitor, file))) != "image":
            return f'<{kind} src="{self._files.url(file)}" controls></{kind}>'
        try:
            size = self._files.draw_thumbnail(visitor, file, lease, page := record.page or 1, large=True)
        except RequestError:
            return hint("There is no picture to show.")
        boxes = Boxes.model_validate({"file": file, "size": size, "boxes": record.boxes or []})
        return boxes.figure(self._files.thumbnail_url(file, page, large=True))

    def _job(self, visitor: Visitor, name: str) -> Reading:
        if not (job := self._jobs.follow(visitor.id, name, Reading)):
            raise RequestError("The server no longer has this job.")
        return job

    def _names(self, visitor: Visitor, _: str = "") -> list[str]:
        """The newest first."""
        return [*reversed(self._jobs.of(visitor.id, Reading))]

    def _card(self, visitor: Visitor, argument: str) -> str:
        """The argument is "NAME/FIRST ROW/all" or "NAME/FIRST ROW/flagged"."""
        match argument.split("/"):
            case name, first, which if first.isdecimal() and (job := self._jobs.follow(visitor.id, name, Reading)):
                state = (argument, job.arrivals, job.status, job.has_ended, job.stopped.is_set(), job.can_go_on)
                if (drawn := self._drawn.get(job)) is None or drawn[0] != state:  # a poll may come every 50 ms
                    url = f"{self._shared.site.prefix}/page/batches/{name}"
                    drawn = self._drawn[job] = state, view.card(job, int(first[:9]), which == "flagged", url)
                return drawn[1]
        return ""
