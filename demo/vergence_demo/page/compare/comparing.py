"""The Compare tab's two kinds of job: running a comparison, and opening saved ones."""

import asyncio
from dataclasses import replace

from vergence import Comparison, ComparisonError, Engine, Lease

from ..controls import Numbers
from ..files import File
from ..jobs import Job, on_thread
from ..markup import banner, button, in_page_words
from ..shared import Shared
from ..turns import Conversation, Transcript
from ..visitors import Visitor
from . import view

_PARSING_BYTES = 6  # for each of a saved file's


class Question(Conversation):
    reference_dtype: str = "auto"
    reference_attention: str = "auto"


class Card(Job):
    """One entry of the tab. It shows what it was asked, whatever has been asked since."""

    patience = 60

    def __init__(self, shared: Shared, visitor: Visitor, heading: str) -> None:
        super().__init__()
        self._shared, self._visitor, self._heading = shared, visitor, heading
        self._status, self._result = "", ""

    def html(self, name: str) -> str:
        has_ended = self.has_ended  # read first, since this runs on another thread
        if self._result:
            return self._result
        if not has_ended:
            state = banner("busy", "Stopping…" if self.stopped.is_set() else f"{self._status}…")
            state += button("stop", "Stop", name)
        elif self.failure:
            state = banner("bad", in_page_words(self.failure), "No verdict")
        else:
            state = banner("", "The page was closed or out of reach." * self.was_abandoned, "Stopped")
        return view.card(self._heading, state, self._replies())

    def _replies(self) -> str:
        return ""

    def _show(self, comparison: Comparison, lease: Lease, source: str = "") -> None:
        self._result = view.result(comparison, source, self._shared.files, self._visitor, lease)


class Comparing(Card):
    def __init__(self, shared: Shared, visitor: Visitor, question: Question, turn: asyncio.Lock) -> None:
        last = question.turns[-1]
        super().__init__(shared, visitor, view.heading(last.text, last.files, shared.files))
        self.question, self._turn = question, turn
        self._status = "Waiting for an earlier comparison" if turn.locked() else "Starting"
        self._pieces: dict[str, list[str]] = {"engine": [], "reference": []}

    async def run(self) -> None:
        async with self._turn, self._shared.host.lease() as engine:
            with engine.host_memory.lease() as lease:
                self.interrupt, self._status = lease.cancel, "Vergence is answering"
                await on_thread(lambda: self._show(self._compare(engine), lease))

    def _compare(self, engine: Engine) -> Comparison:
        def watch(what: str, tokens: list[int]) -> None:
            self.check()
            if what in self._pieces:
                self._pieces[what] = engine.tokenizer.pieces(list(tokens))
            else:
                self._status = what

        question, host, site = self.question, self._shared.host, self._shared.site
        numbers = Numbers(engine, question.numbers)
        transcript = Transcript(question, self._shared.files, self._visitor, engine.info)
        with transcript.in_page_terms():
            comparison = engine.compare(
                transcript.messages(),
                max_tokens=numbers["compared_tokens"],
                **numbers.pixels(),
                # `--reference` is the counterpart of the model that the server started with.
                reference=site.reference if engine.info.model.name == host.first_model else None,
                reference_dtype=question.reference_dtype,
                reference_attention=question.reference_attention,
                reference_python=site.reference_python,
                watch=watch,
            )
        return replace(comparison, notes=comparison.notes + transcript.notices)

    def _replies(self) -> str:
        sides = dict(zip(("Vergence", "transformers"), self._pieces.values(), strict=True))
        return view.replies(list(sides.items())) if any(sides.values()) else ""


class Opening(Card):
    def __init__(self, shared: Shared, visitor: Visitor, saved: list[File]) -> None:
        self._saved, self._source = saved, " against ".join(file.name for file in saved)
        super().__init__(shared, visitor, view.heading(self._source, [], shared.files))
        self._status = "Reading"

    async def run(self) -> None:
        with self._shared.host.engine.host_memory.lease() as lease:
            self.interrupt = lease.cancel
            await on_thread(lambda: self._show(self._open(lease), lease, self._source))

    def _open(self, lease: Lease) -> Comparison:
        first, *others = (self._load(file, lease) for file in self._saved)
        if not others:
            return first
        both, names = first.against(others[0]), [file.name for file in self._saved]
        engine, reference = (
            replace(side, name=f"{side.name}, {name}")
            for side, name in zip((both.engine, both.reference), names, strict=True)
        )
        return replace(both, engine=engine, reference=reference)

    def _load(self, file: File, lease: Lease) -> Comparison:
        path = self._shared.files.path(self._visitor, file)
        lease.reserve(_PARSING_BYTES * path.stat().st_size)
        try:
            return Comparison.load(path)
        except ComparisonError as error:
            raise ComparisonError(str(error).replace(path.name, file.name)) from error
