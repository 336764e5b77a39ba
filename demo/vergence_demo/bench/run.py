"""Runs the benchmark. The engine, a server of our own and transformers take the device in turn."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from statistics import median

import torch

from vergence import Engine, SetupError
from vergence.checkpoint import Checkpoint
from vergence.errors import one_line
from vergence.families import family_of
from vergence.options import Options

from .ceilings import limits, measure_ceilings
from .endpoint_side import EndpointSide
from .engine_side import EngineSide
from .own_server import serving, with_weight_files
from .report import ROWS, Report
from .trials import Trial
from .workload import Workload

log = logging.getLogger("vergence")
_SECONDS_A_ROW = {True: 2.0, False: 8.0}  # by whether it is on a GPU


@dataclass
class Run:
    report: Report
    only: list[str]  # empty for every row that applies
    repeats: int | None
    on_gpu: bool = True

    def of_engine(self, options: Options, with_reference: bool, compiled_rows: tuple[str, ...]) -> None:
        with closing(Engine.from_options(options)) as engine:
            self.on_gpu, pixels = engine.device_type == "cuda", engine.decisions.pixels
            workload = Workload.suited_to(engine.family.vision, pixels.default.most if pixels else 0, self.on_gpu)
            ours = EngineSide(engine, workload)
            trials = ours.trials()
            rows = self._rows([*trials, "http", "ready"])
            prompts = {"first_token": ours.usual()}
            if "large_first_token" in rows:
                prompts["large_first_token"] = ours.large()
            usual = prompts["first_token"]
            self.report.facts |= {
                "model": engine.checkpoint.name,
                "device": engine.hardware[0].name,
                "engine": engine.describe(),
                "torch": torch.__version__,
                "workload": asdict(workload),
                "request": {"tokens": len(usual.token_ids), "image_tokens": usual.image_tokens},
            }
            for row in ROWS:
                if row in trials and (row in rows or (row == "files" and "http" in rows)):
                    self._measure(row, trials[row])

        self.report.facts["ceilings"] = ceilings = measure_ceilings(engine.device_type, engine.decisions.setup.dtype)
        torch.cuda.empty_cache()
        if options.tp == 1:
            with self._guard("The limits"):
                self.report.limits |= limits(engine, workload, prompts, ceilings)
        log.info("Limits: %s", ", ".join(f"{row} {limit:.4g}" for row, limit in self.report.limits.items()) or "none")
        if "files" in self.report.runs:
            self.report.limits["http"] = median(self.report.runs["files"])
        if "http" in rows or "ready" in rows:
            with self._guard("The server's rows"):
                self._of_own_server(engine, workload, rows)
        if with_reference and {"decode", "first_token", "batch", "large_first_token", "large_memory"} & set(rows):
            with self._guard("transformers' side", ours=False):
                self._of_transformers(engine, workload, rows, compiled_rows)

    def of_endpoint(self, options: Options, url: str, key: str | None, name: str | None) -> None:
        """`options` only choose the requests: those that the engine would get for that model and device."""
        self.on_gpu = options.device != "cpu"
        workload = Workload.for_any_model(self.on_gpu)
        if options.model:
            vision = family_of(Checkpoint(options.model)).vision
            workload = Workload.suited_to(vision, vision.own_range.most if vision else 0, self.on_gpu)
        server = EndpointSide(url, key, name, workload)
        trials = server.trials()
        rows = self._rows(trials)
        self.report.facts |= {
            **{"model": server.model, "device": server.address, "endpoint": server.address},
            **{"workload": asdict(workload), "request": {"tokens": server.prompt_tokens}},
        }
        for note in ("Times include the network, and decoding and resizing the file.", *server.notes):
            self.report.note(note)
        for row in rows:
            self._measure(row, trials[row])

    def _of_own_server(self, engine: Engine, workload: Workload, rows: list[str]) -> None:
        with ExitStack() as stack:
            log.info("Starting a server...")
            options = stack.enter_context(with_weight_files(engine)) if "ready" in rows else engine.options
            started = stack.enter_context(serving(options))
            if "ready" in rows:
                self.report.add("ready", [started.seconds])
            if "http" in rows:
                client = EndpointSide(started.url, started.key, None, workload, fresh=True)
                self._measure("http", client.trials()["http"])

    def _of_transformers(self, engine: Engine, workload: Workload, rows: list[str], compiled: tuple[str, ...]) -> None:
        import transformers

        from .transformers_side import TransformersSide, has_class

        if not has_class(engine.checkpoint):
            self.report.note(f"transformers has no class for {engine.family.title}, so it has no column.")
            return
        log.info("Loading the model in transformers...")
        theirs = TransformersSide(engine, workload)
        self.report.facts["reference"] = {"version": transformers.__version__, "dtype": theirs.dtype}
        if theirs.unquantized:
            self.report.note("transformers runs the same shapes unquantized, on random weights.")
        if self.on_gpu and (plain := [row for row in ("decode", "batch") if row in rows and row not in compiled]):
            self.report.note(f"transformers was not compiled for {' or '.join(plain)}; --compile all tries that too.")
        for row, variant, trial in theirs.trials(compiled):
            if row in rows:
                self._measure(row, trial, variant)

    def _rows(self, offered: Collection[str]) -> list[str]:
        if lacking := [row for row in self.only if row not in offered]:
            raise SetupError(f"The row {lacking[0]!r} does not apply here. These do: {', '.join(offered)}.")
        return [row for row in ROWS if row in (self.only or offered)]

    def _measure(self, row: str, trial: Trial, variant: str | None = None) -> None:
        with self._guard(f"{row} in transformers ({variant})" if variant else f"The row {row}", ours=not variant):
            self.report.add(row, trial.figures(self.repeats, _SECONDS_A_ROW[self.on_gpu]), variant)

    @contextmanager
    def _guard(self, what: str, ours: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a compiler, the memory or the disk may give out; the other figures still stand
            self.report.failed |= ours
            self.report.note(f"{what} failed ({type(error).__name__}): {one_line(error)[:600]}")
