"""The batch job: lists its items, leaves out those that an earlier run did, reads the rest, and writes the outputs."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from .. import machine
from ..engine import Engine
from ..errors import RequestError
from ..info import ModelInfo
from ..options import Options
from ..structured.schemas import check_schema, plain_schema
from .cluster import ClusterReader
from .items import Item, Task, split_id
from .listing import Inputs, Listing, PathName, natural_order
from .markdown import markdown_files, to_markdown
from .output import Output
from .reader import Reader
from .records import BatchProgress, Record
from .tables import write_csv

log = logging.getLogger("vergence")

# The engine's options that change an answer by more than a batch's rounding does.
_DECISIVE_OPTIONS = ("dtype", "vision_dtype", "quantization", "min_pixels", "max_pixels", "random_weights")
_STAMPS_AT_ONCE = 256
_WORKBOOKS = (".xlsx", ".xls", ".ods")


class Batch:
    """Asks the same of many files. Iterating does the work, and yields a `Record` for each item as it finishes.

    `inputs` are files, folders and .jsonl files of OpenAI's batch requests; or a mapping from ids to media files.
    `settings` are the keywords of `Engine.chat`, but sampling is greedy unless they say otherwise. An item with a field
    under `reread_below` is read again without `max_pixels`. At most `concurrency` items are in the engine at once.

    With `out`, the records are also written there, and a later run does only what is missing, failed or changed; it
    yields the others first. `csv` and `markdown` are written from `out` once all is done.

    Given `Options` in place of an engine, it has `start` start one only if there is work left: here, or on each share
    of the Ray cluster at the address `ray`. Whatever is wrong with the job as a whole raises `RequestError`.
    """

    def __init__(
        self,
        engine: Engine | Options,
        inputs: Inputs,
        *,
        prompt: str | None = None,
        system: str | None = None,
        schema: Mapping[str, Any] | type | None = None,
        pages: str | int | list[int] | None = None,
        reread_below: float | None = None,
        concurrency: int | None = None,
        out: PathName | None = None,
        csv: PathName | None = None,
        markdown: PathName | None = None,
        ray: str | None = None,
        start: Callable[[Options], Engine] = Engine.from_options,
        **settings: Any,
    ) -> None:
        if schema is not None:
            check_schema(schema)
            settings["schema"] = plain_schema(schema, "schema")
        self._task = Task(prompt, system, {name: v for name, v in settings.items() if v is not None}, reread_below)
        self._engine, self._start, self._ray, self._concurrency = engine, start, ray, concurrency
        self._csv, self._markdown = (None if path is None else Path(path).expanduser() for path in (csv, markdown))
        self._check_arguments(out)
        listing = Listing(inputs, pages)
        self._items = listing.items
        self._options, model = self._inspect()
        self._check_inputs(listing, model)

        self._progress = BatchProgress(len(listing.items), listing.skipped)
        self._began: float | None = None
        self._stopped = False
        self._reader: Reader | ClusterReader | None = None
        self._output: Output | None = None
        self._held = ExitStack()
        try:
            if not isinstance(engine, Options):
                self._reader = self._held.enter_context(closing(self._reader_on(engine, stamps=out is not None)))
            if out is not None:
                self._output = self._held.enter_context(closing(Output(out, self._description(model))))
                self._resume(self._output)
        except BaseException:
            self.close()
            raise

    @property
    def progress(self) -> BatchProgress:
        """Safe from any thread."""
        began = self._began
        return replace(self._progress, seconds=time.monotonic() - began) if began else self._progress

    def __iter__(self) -> Iterator[Record]:
        try:
            if self._stopped:
                return
            left, output = dict(self._items), self._output
            for record in output or ():
                if item := left.pop(record.id, None):
                    yield replace(record, path=item.path, page=item.page)
            for record, stamp in self._read(left):
                if output:
                    output.append(record, self._stamp(record, stamp))
                self._progress = self._progress.counting(record)
                yield record
            self._stop_clock()
            if output and self._progress.finished == self._progress.total:
                self._finish(output)
        finally:
            self.close()

    def stop(self) -> None:
        """Cancels the items under way, after which the iteration ends. Safe from any thread."""
        self._stopped = True
        if self._reader:
            self._reader.stop()

    def close(self) -> None:
        """Also releases `out`, and an engine that the job started. The end of an iteration does this too."""
        self.stop()
        self._stop_clock()
        self._held.close()

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_arguments(self, out: PathName | None) -> None:
        below, concurrency = self._task.reread_below, self._concurrency
        if below is not None and not (isinstance(below, Real) and 0 < below <= 1):
            raise RequestError(f"reread_below is a confidence above 0 and up to 1, not {below!r:.60}.", "reread_below")
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise RequestError(f"concurrency must be a whole number of at least 1, not {concurrency!r}.", "concurrency")
        if (self._csv or self._markdown) and out is None:
            raise RequestError("csv and markdown are written from the records in out. Give that too.", "out")
        if out is not None and Path(out).suffix.lower() in (".csv", *_WORKBOOKS):
            raise RequestError(f"{out} would hold JSONL. Name a .jsonl file as out, and a table as csv.", "out")
        if self._csv and self._csv.suffix.lower() in _WORKBOOKS:
            raise RequestError(f"Excel would not open a CSV that is named {self._csv}. Name a .csv file.", "csv")
        if self._ray is not None and not (isinstance(self._engine, Options) and self._engine.model):
            raise RequestError("Ray's workers start their own engines, from options that must name the model.", "ray")

    def _inspect(self) -> tuple[Options, ModelInfo]:
        if not isinstance(engine := self._engine, Options):
            return engine.info.options, engine.info.model
        return engine, Engine.inspect(engine if self._ray is None else replace(engine, device="cpu"))

    def _check_inputs(self, listing: Listing, model: ModelInfo) -> None:
        task = self._task
        if not listing.asks_prompt:
            if task.prompt is not None or task.system is not None:
                log.warning("The requests have their own messages, so the prompt and the system prompt are not used.")
            self._task = replace(task, prompt=None, system=None)
        elif not isinstance(task.prompt, str):
            raise RequestError("There is no question. Give a prompt, which is asked of each file.", "prompt")
        elif not model.takes:
            raise RequestError(f"{model.family} takes text only. Choose another model, or give requests.", "inputs")
        elif task.reread_below and not task.settings.keys() & {"schema", "response_format", "structured_outputs"}:
            raise RequestError("reread_below goes by the confidence in each field, so it needs a schema.", "schema")

    def _description(self, model: ModelInfo) -> dict[str, Any]:
        """All that decides the answers. The longest reply does not: see `_stamp`."""
        task, options = self._task, self._options
        is_local = os.path.exists(os.path.expanduser(model.name))
        template = options.chat_template and Path(options.chat_template).expanduser().read_text(errors="replace")
        described = {
            "model": str(model.folder.resolve()) if is_local else f"{model.name} at {model.folder.name}",
            "prompt": task.prompt,
            "system prompt": task.system,
            "chat template": template,
            "reread_below": task.reread_below,
            **{name: value for name, value in sorted(task.settings.items()) if name != "max_tokens"},
            **{
                f"{name} for the engine": value
                for name in _DECISIVE_OPTIONS
                if (value := getattr(options, name)) != getattr(Options, name)
            },
        }
        return {name: value for name, value in described.items() if value is not None}

    def _stamp(self, record: Record, content: str) -> str:
        """A reply that was cut off stands only as long as the limits that cut it."""
        limits = (self._task.settings.get("max_tokens"), self._options.max_new_tokens, self._options.max_model_len)
        return f"{content} {limits}" if record.finish_reason == "length" else content

    def _resume(self, output: Output) -> None:
        """Keeps each answer whose file is as it was, and those for files that are not among the inputs this time."""
        documents = {split_id(item.id)[0]: item for item in self._items.values()}

        def content_now(record_id: str) -> str | None:
            """Another page of the same document tells as much."""
            item = self._items.get(record_id) or documents.get(split_id(record_id)[0])
            return item.stamp() if item else None

        kept, ids = [], output.ids
        with ThreadPoolExecutor(machine.cpus()) as threads:
            for at in range(0, len(ids), _STAMPS_AT_ONCE):
                some = ids[at : at + _STAMPS_AT_ONCE]
                for record, content in zip(output.records(some), threads.map(content_now, some), strict=True):
                    is_current = content is None or output.stamps.get(record.id) == self._stamp(record, content)
                    if is_current and not record.error:
                        kept.append(record.id)
                        if record.id in self._items:
                            self._progress = self._progress.counting(record)
        self._progress = replace(self._progress, resumed=self._progress.done)
        documents_to_write = markdown_files([*kept, *self._items], self._markdown) if self._markdown else {}
        for path in filter(None, (self._csv, *documents_to_write)):
            output.check_replaceable(path)
        output.keep(kept)
        if others := len(kept) - self._progress.resumed:
            log.info("%s also keeps its answers to %d items that are not among these inputs.", output.path.name, others)

    def _read(self, left: Mapping[str, Item]) -> Iterator[tuple[Record, str]]:
        if not left or self._stopped:
            return
        if isinstance(options := self._engine, Options):
            reader: Reader | ClusterReader
            if self._ray is None:
                engine = self._held.enter_context(self._start(options))
                reader = self._reader_on(engine, stamps=self._output is not None)
            else:
                reader = ClusterReader(self._ray, options, self._start, self._task, self._concurrency)
            self._reader = self._held.enter_context(closing(reader))
        if self._reader and not self._stopped:
            self._began = time.monotonic()
            yield from self._reader.read(left.values())

    def _reader_on(self, engine: Engine, stamps: bool) -> Reader:
        return Reader(engine, self._task, self._concurrency, stamps)

    def _stop_clock(self) -> None:
        self._progress, self._began = self.progress, None

    def _finish(self, output: Output) -> None:
        """The lines end in one order, however the job was interrupted or shared out."""
        holds_others = len(output.ids) > len(self._items)
        output.keep(sorted(output.ids, key=natural_order) if holds_others else list(self._items))
        if self._csv:
            with output.exporting(self._csv) as file:
                write_csv(output, file)
        for path, ids in (markdown_files(output.ids, self._markdown) if self._markdown else {}).items():
            if not all(record.error for record in output.records(ids)):
                with output.exporting(path) as file:
                    file.write(to_markdown(output.records(ids)))
