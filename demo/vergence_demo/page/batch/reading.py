"""One visitor's batch job. It shares the engine with chat, so it keeps only a few items in it."""

import asyncio
from pathlib import PurePosixPath

from pydantic import Field

from vergence import DOUBTFUL, Batch, BatchProgress, Engine, Record, RequestError

from ..controls import Numbers
from ..files import KEPT_SECONDS, File
from ..formats import Asked
from ..jobs import Job, on_thread
from ..shared import Shared
from ..visitors import Visitor

MOST_FILES, MOST_ITEMS = 2000, 10_000
JOBS_AT_ONCE = 2  # for all visitors. Together they leave half of the engine's batch to others
_WATCH_SECONDS = 0.2


class Order(Asked):
    files: list[File] = Field(min_length=1, max_length=MOST_FILES)
    prompt: str
    pages: str = ""
    reread: bool = False


class Reading(Job):
    """Another with the same `name` and `order` goes on where this one stopped."""

    kept_seconds, is_live = KEPT_SECONDS, False

    def __init__(self, shared: Shared, visitor: Visitor, name: str, order: Order, turns: asyncio.Semaphore) -> None:
        super().__init__()
        self._shared, self._visitor, self._turns = shared, visitor, turns
        self.name, self.order, self.files = name, order, by_id(order.files)
        self.status = "Waiting for other visitors' jobs" if turns.locked() else "Counting pages"
        self.generation: int | None = None  # of the engine that it ran on
        self.gave_way, self.arrivals = False, 0
        self._places = {id: place for place, id in enumerate(self.files)}
        self._records: dict[str, Record] = {}
        self._batch: Batch | None = None
        self._last_progress: BatchProgress | None = None

    @property
    def progress(self) -> BatchProgress | None:
        return batch.progress if (batch := self._batch) else self._last_progress

    @property
    def can_go_on(self) -> bool:
        """Rows from two models, or two dtypes, are not mixed."""
        has_rest = not (progress := self.progress) or progress.finished < progress.total
        return self.has_ended and has_rest and self.generation in (None, self._shared.host.generation)

    def take_over(self, earlier: "Reading") -> None:
        self._records, self._last_progress, self.generation = earlier._records, earlier.progress, earlier.generation

    def record(self, id: str) -> Record | None:
        return self._records.get(id)

    def records(self) -> list[Record]:
        """In the order of the files."""
        return sorted(self._records.copy().values(), key=lambda one: (self._places[file_id(one)], one.page or 0))

    async def run(self) -> None:
        host = self._shared.host
        async with self._turns, host.lease() as engine:
            if self.generation not in (None, host.generation):
                raise RequestError("The operator has changed the model, so this job cannot go on.")
            self.generation, self.status, self.interrupt = host.generation, "Counting pages", self._stop_batch
            reading = asyncio.create_task(on_thread(lambda: self._read(engine)))
            while not (await asyncio.wait([reading], timeout=_WATCH_SECONDS))[0]:
                if host.paused or host.draining:  # every other request would wait for this job's end
                    self.gave_way = True
                    self.stop()
            await reading

    def _read(self, engine: Engine) -> None:
        order, files, numbers = self.order, self._shared.files, Numbers(engine, self.order.numbers)
        with Batch(
            engine,
            {id: files.path(self._visitor, file) for id, file in self.files.items()},
            prompt=order.prompt,
            schema=order.format.read(),
            pages=order.pages.strip() or None,
            reread_below=DOUBTFUL if order.reread and order.format.mode != "text" else None,
            concurrency=items_at_once(engine),
            out=files.records(self._visitor, self.name),
            max_tokens=numbers["max_tokens"],
            **numbers.pixels() | order.thinking(engine.info.model),
        ) as batch:
            if (total := batch.progress.total) > MOST_ITEMS:
                remedy = "Choose some under “Pages”, or use the command vergence batch."
                raise RequestError(f"The files hold {total:,} pages, and this tab takes {MOST_ITEMS:,}. {remedy}")
            self._batch, self.status = batch, "Reading"
            try:
                self.check()
                for record in batch:
                    self._records[record.id] = record
                    self.arrivals += 1
            finally:
                self._last_progress, self._batch = batch.progress, None  # which lets go of the engine

    def _stop_batch(self) -> None:
        if batch := self._batch:
            batch.stop()


def items_at_once(engine: Engine) -> int:
    """A CPU takes seconds for each."""
    share = engine.info.options.max_batch_size // (2 * JOBS_AT_ONCE)
    return 1 if engine.info.device_type == "cpu" else max(1, share)


def keep_files(shared: Shared, visitor: Visitor, files: list[File]) -> None:
    """For as long as a job is kept. Raises if one is gone already."""
    if missing := [file.name for file in files if not shared.files.has(visitor, file)]:
        others = f", nor are {len(missing) - 1:,} more" * (len(missing) > 1)
        raise RequestError(f"{missing[0]} is no longer on the server{others}. Add the files again.")
    for file in files:
        shared.files.renew(shared.files.path(visitor, file))


def file_id(record: Record) -> str:
    return record.id.removesuffix(f"#page={record.page}")


def by_id(files: list[File]) -> dict[str, File]:
    """A file's id is its name, with a number if another has that too."""
    named: dict[str, File] = {}
    for file in dict.fromkeys(files):
        id, number, suffix = file.name, 1, PurePosixPath(file.name).suffix
        while id in named:
            id = f"{file.name.removesuffix(suffix)} ({(number := number + 1)}){suffix}"
        named[id] = file
    return named
