"""Runs the benchmark. The engine, servers of our own and transformers take the device in turn."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import cache_from_source
from itertools import groupby
from pathlib import Path

import torch

from vergence import Engine, Options, RequestError, SetupError

from .endpoint_side import EndpointSide
from .engine_side import EngineSide, Load
from .own_server import serving, with_weight_files
from .report import Report
from .rows import ROWS
from .trials import Trial
from .workload import Workload

log = logging.getLogger("vergence")
_SECONDS_A_ROW = {True: 2.0, False: 8.0}  # by whether it is on a GPU
_STARTS = ("ready", "first_start")
_THROUGH_HTTP = ("http", "text_http")
_NO_BYTECODE = (
    "Python has kept no bytecode for PyTorch, so each start compiles the libraries anew. "
    "Run `python -m compileall` on site-packages."
)
OF_TRANSFORMERS = ("decode", "first_token", "small_first_token", "batch", "large_first_token", "large_memory")


@dataclass
class Run:
    report: Report
    only: list[str]  # empty for every row that applies
    repeats: int | None
    on_gpu: bool = True

    def of_engine(self, options: Options, reference_rows: list[str], compiled_rows: tuple[str, ...]) -> None:
        with Engine.from_options(options) as engine:
            info = engine.info
            self.on_gpu = info.device_type == "cuda"
            workload = Workload.suited_to(info.model.vision, info.max_pixels or 0, self.on_gpu)
            ours = EngineSide(engine, workload)
            trials, usual = ours.trials(), ours.usual()
            self.report.facts |= {
                "model": info.model.name,
                "device": info.device_name,
                "engine": list(info.summary),
                "torch": torch.__version__,
                "workload": asdict(workload),
                "request": {"tokens": len(usual.token_ids), "image_tokens": usual.image_tokens},
            }
            rows, loads = self._feasible(ours, self._rows([*trials, *_THROUGH_HTTP, *_STARTS]))
            if text := loads.get("text") or loads.get("wide_text"):
                self.report.facts["request"]["text_tokens"] = len(text.prompt.token_ids)
            # Rows take turns with their baseline, so that a drift in the machine's speed does not show as a share.
            for _, group in groupby((row for row in rows if row in trials), lambda row: ROWS[row].baseline or row):
                self._measure({row: trials[row] for row in group})

        with self._guard("The limits"):
            self.report.set_limits(*ours.limits(loads))
            if info.model.vision and info.model.vision.adapted:
                self.report.note("The limits leave out the vision tower, since its arithmetic is not known.")
        if any(row in rows for row in (*_THROUGH_HTTP, *_STARTS)):
            with self._guard("The server's rows"):
                self._of_own_servers(ours, rows)
        if theirs := [row for row in rows if row in reference_rows]:
            with self._guard("transformers' side", ours=False):
                self._of_transformers(engine, workload, theirs, compiled_rows)

    def of_endpoint(self, options: Options, url: str, key: str | None, name: str | None) -> None:
        """`options` only choose the requests: those that the engine would get for that model and device."""
        self.on_gpu = options.device != "cpu"
        workload = Workload.for_any_model(self.on_gpu)
        if options.model:
            vision = Engine.inspect(replace(options, device="cpu", random_weights=True)).vision  # needs no weights
            workload = Workload.suited_to(vision, vision.max_pixels if vision else 0, self.on_gpu)
        server = EndpointSide(url, key, name, workload, self.report.note)
        trials = server.trials()
        rows = self._rows(trials)
        self.report.facts |= {
            **{"model": server.model, "device": server.address, "endpoint": server.address},
            **{"workload": asdict(workload), "request": {"tokens": server.prompt_tokens}},
        }
        self.report.note("Times include the network, and decoding and resizing the file.")
        for row in rows:
            self._measure({row: trials[row]})

    def _of_own_servers(self, ours: EngineSide, rows: list[str]) -> None:
        options = replace(ours.engine.info.options, draft="off")
        with ExitStack() as stack:
            if any(row in rows for row in _STARTS):
                options = stack.enter_context(with_weight_files(options))
                if not Path(cache_from_source(torch.__file__)).exists():
                    self.report.note(_NO_BYTECODE)
            if any(row in rows for row in (*_THROUGH_HTTP, "ready")):
                log.info("Starting a server...")
                with serving(options) as started:
                    if "ready" in rows:
                        self.report.add("ready", [started.seconds])
                    for row in (row for row in _THROUGH_HTTP if row in rows):
                        client = EndpointSide(started.url, started.key, None, ours.workload, self.report.note, True)
                        self._measure({row: client.trials()[row]})
            if "first_start" in rows:
                log.info("Starting a server that has no compiled kernels...")
                with serving(options, compiled_kernels=False) as started:
                    self.report.add("first_start", [started.seconds])

    def _of_transformers(self, engine: Engine, workload: Workload, rows: list[str], compiled: tuple[str, ...]) -> None:
        import transformers

        from .transformers_side import TransformersSide, has_class

        if not has_class(engine.info.model):
            self.report.note(f"transformers has no class for {engine.info.model.family}, so it has no column.")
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
                self._measure({row: trial}, variant)

    def _rows(self, offered: Collection[str]) -> list[str]:
        """Those asked for, and their baselines."""
        if lacking := [row for row in self.only if row not in offered]:
            apply = ", ".join(row for row in ROWS if row in offered)
            raise SetupError(f"The row {lacking[0]!r} does not apply here. These do: {apply}.")
        wanted = {needed for row in self.only or offered for needed in _with_baselines(row)}
        return [row for row in ROWS if row in wanted and row in offered]

    def _feasible(self, ours: EngineSide, rows: list[str]) -> tuple[list[str], dict[str, Load]]:
        """The rows that the engine has room for, and the loads of those that have a limit."""
        loads = {}
        for row in list(rows):
            try:
                load = ours.load(row)
                reason = ours.why_not(row, load) if load else None
            except RequestError as refusal:
                load, reason = None, str(refusal).rstrip(".")
            if reason:
                skipped = [other for other in rows if row in _with_baselines(other)]
                rows = [other for other in rows if other not in skipped]
                self.report.note(f"Skipped {', '.join(skipped)}: {reason}.")
            elif load:
                loads[row] = load
        return rows, loads

    def _measure(self, trials: Mapping[str, Trial], variant: str | None = None) -> None:
        """The trials take turns, a run at a time."""
        running = {row: trial.figures(self.repeats, _SECONDS_A_ROW[self.on_gpu]) for row, trial in trials.items()}
        figures: dict[str, list[float]] = {row: [] for row in trials}
        while running:
            for row in list(running):
                runs = running.pop(row)
                with self._guard(f"{row} in transformers ({variant})" if variant else f"The row {row}", not variant):
                    if (figure := next(runs, None)) is None:
                        self.report.add(row, figures[row], variant)
                    else:
                        figures[row].append(figure)
                        running[row] = runs

    @contextmanager
    def _guard(self, what: str, ours: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a compiler, the memory or the disk may give out; the other figures still stand
            self.report.failed |= ours
            gist = str(error).strip().partition("\n")[0]
            self.report.note(f"{what} failed ({type(error).__name__}): {gist[:600]}")


def _with_baselines(row: str) -> list[str]:
    baseline = ROWS[row].baseline
    return [row, *(_with_baselines(baseline) if baseline else ())]
