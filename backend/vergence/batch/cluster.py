"""Reads a job's items on a Ray cluster. The records come back to the one process that writes them."""

import logging
import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..engine import Engine
from ..errors import EngineError, SetupError, VergenceError, one_line
from ..options import Options
from .items import Item, Task
from .reader import Reader, Result, default_concurrency

log = logging.getLogger("vergence")

_MOST_IN_A_BLOCK = 16  # items that travel together, and are lost together with a worker
_BLOCKS_AN_ENGINE = 8  # at least, so that a small job is shared out too
_FRUITLESS_ROUNDS = 3


class Placement(NamedTuple):
    engines: int
    cpus: int  # this and the next for each engine
    gpus: int


class ClusterReader:
    """Does what `Reader` does. Every node must see the inputs, and a model's folder, under the same paths."""

    def __init__(
        self, address: str, options: Options, start: Callable[[Options], Engine], task: Task, concurrency: int | None
    ) -> None:
        try:
            import ray.data
        except ImportError as error:
            raise SetupError("--ray needs Ray Data.", "Install it with `pip install 'ray[data]'`.") from error
        files = {name: getattr(options, name) for name in ("model", "chat_template")}
        paths = {name: os.path.abspath(path) for name, path in files.items() if path and os.path.exists(path)}
        self._options, self._start, self._task = replace(options, **paths), start, task
        self._concurrency = concurrency
        self._stopped, self._disconnects = False, not ray.is_initialized()
        try:
            ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise SetupError(f"There is no Ray cluster at {address}: {one_line(error)}") from error

    def read(self, items: Iterable[Item]) -> Iterator[Result]:
        """What a dead worker held is read in a further round, by the nodes that are left."""
        from ray.exceptions import RayError

        left, fruitless, cause = {item.id: item for item in items}, 0, "its workers keep dying"
        while left and not self._stopped:
            if fruitless == _FRUITLESS_ROUNDS:
                raise EngineError(f"The cluster could not read the last {len(left):,} items: {cause}.")
            fruitless += 1
            try:
                for result in self._round(list(left.values())):
                    if left.pop(result.record.id, None):
                        fruitless = 0
                        yield result
            except RayError as error:
                cause = one_line(error)
            if left and not self._stopped:
                log.warning("A worker was lost. Starting again on the %d items that are left.", len(left))

    def stop(self) -> None:
        self._stopped = True

    def close(self) -> None:
        import ray

        self.stop()
        if self._disconnects:
            ray.shutdown()

    def _round(self, items: list[Item]) -> Iterator[Result]:
        import ray.data

        engines, cpus, gpus = placement([node["Resources"] for node in ray.nodes() if node["Alive"]], self._options)
        engines, concurrency = (
            min(engines, len(items)),
            self._concurrency or default_concurrency(self._options, gpus > 0),
        )
        log.info("Reading on %d engine%s.", engines, "s" * (engines > 1))
        size = max(1, min(_MOST_IN_A_BLOCK, math.ceil(concurrency / 4), len(items) // (_BLOCKS_AN_ENGINE * engines)))
        blocks = [{"items": pickle.dumps(items[at : at + size])} for at in range(0, len(items), size)]
        # One block more than fills the engine, since each waits for its slowest item; but no more than its share.
        calls = min(math.ceil(concurrency / size) + 1, math.ceil(len(blocks) / engines))
        dataset = ray.data.from_items(blocks, override_num_blocks=len(blocks))
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        results = dataset.map_batches(
            _Worker,
            fn_constructor_args=(self._options, self._start, self._task, concurrency),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(
                size=engines,
                max_concurrent_calls_per_actor=calls,
                max_tasks_in_flight_per_actor=calls,
                enable_true_multi_threading=True,
            ),
            num_cpus=cpus,
            num_gpus=gpus,
            max_restarts=0,  # Ray would wait for ever to restart a worker whose node is gone
        )
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            for outcome in map(pickle.loads, batch["results"]):
                if isinstance(outcome, VergenceError):
                    raise outcome
                yield from outcome
            if self._stopped:
                return


def placement(nodes: list[dict[str, float]], options: Options) -> Placement:
    """One engine to each `tp` GPUs of a node; or, on CPUs, to each node."""
    if options.device_type == "cpu" or not any(node.get("GPU") for node in nodes):
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        if not cores or options.device_type == "cuda":
            raise SetupError(f"The Ray cluster offers no {'GPU' if cores else 'CPU'}.")
        return Placement(len(cores), min(cores), 0)
    shares = [(count, node.get("CPU", 0)) for node in nodes if (count := int(node.get("GPU", 0)) // options.tp)]
    if not shares:
        raise SetupError(f"No node of the Ray cluster has the {options.tp} GPUs that --tp asks for.")
    return Placement(sum(count for count, _ in shares), min(int(cpus // count) for count, cpus in shares), options.tp)


class _Worker:
    """A Ray actor with one engine. It returns our errors, since Ray would bury a raised one in tracebacks."""

    def __init__(self, options: Options, start: Callable[[Options], Engine], task: Task, concurrency: int) -> None:
        self._refusal: VergenceError | None = None
        try:
            self._reader = Reader(start(options), task, concurrency, stamps=True)
        except VergenceError as error:
            self._refusal = SetupError(str(error))

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        items = [item for block in batch["items"] for item in pickle.loads(block)]
        outcome = self._refusal or list(self._reader.read(items))
        return {"results": np.array([pickle.dumps(outcome)], dtype=object)}
