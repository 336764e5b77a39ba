"""Loads a model on the engine's own thread, which then runs the loop until it is stopped."""

import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress

from .errors import RequestError, SetupError, VergenceError, is_out_of_memory, one_line
from .executor.cluster import Cluster
from .executor.create import create_executor
from .families.family import Family
from .inputs.adapted import AdaptedVision
from .inputs.host_memory import HostMemory
from .inputs.native import NativeProcessor
from .inputs.processor import InputProcessor
from .inputs.protocol import MediaProcessor
from .inputs.text.tokenizer import Tokenizer
from .inputs.vision import VisionProcessor
from .loaded import LoadedModel
from .options import Options
from .runtime.loop import Loop
from .runtime.protocol import Executor, Progress
from .sampling import checkpoint_defaults
from .speech.service import Speech
from .startup import decide, open_model, select_device
from .structured.compiler import GrammarCompiler

log = logging.getLogger("vergence")


class Launch:
    """A running model and its threads. None of them holds the `Engine`, so a dropped one can be collected."""

    model: LoadedModel
    loop: Loop
    host_memory: HostMemory

    def __init__(self, options: Options, cluster: Cluster | None, progress: Progress | None) -> None:
        device = select_device(options)
        checkpoint, family = open_model(options, device.type)
        self.sampling_defaults = checkpoint_defaults(checkpoint.generation_config)
        self.sampling_defaults |= {"penalises_prompt": family.chat_format.penalises_prompt, "rules": family.generation}
        tokenizer = Tokenizer(checkpoint, family.chat_format)
        self.compiler = GrammarCompiler(tokenizer, family.decoder.vocabulary)
        self.speech = Speech(options, checkpoint, family)
        self._progress, self._abandoned = progress or _log_each_activity(), False

        def load(executor: Executor) -> None:
            hardware = executor.gather()
            decisions = decide(options, checkpoint, family, device.type, hardware, self.speech.bytes)
            for note in decisions.notes:
                log.warning("%s", note)
            setup, memory = decisions.setup, decisions.memory
            loaded = executor.load(setup, self._report)
            self.host_memory = HostMemory(decisions.host_bytes)
            media, drafts = _media_processor(family, options), options.draft != "off"
            inputs = InputProcessor(
                media,
                tokenizer,
                family.decoder.vocabulary,
                memory.max_length,
                decisions.pixels,
                self.host_memory,
                drafts,
            )
            self.model = LoadedModel(
                options, device, checkpoint, family, tokenizer, inputs, decisions, hardware, loaded
            )
            self.loop = Loop(
                executor, memory.capacity, options.max_queue, decisions.not_finite_advice, memory.context_blocks
            )

        self._start(create_executor(options, device, cluster), load, device.type == "cuda")
        try:
            self.speech.load(str(device), tokenizer.encode)
        except BaseException as error:
            self.stop()
            raise _as_setup_error(error) from None

    def stop(self) -> None:
        self.loop.stop()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self.speech.close()

    def _start(self, executor: Executor, load: Callable[[Executor], None], on_gpu: bool) -> None:
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(executor, load, started), name="vergence", daemon=True
        )
        self._thread.start()
        try:
            if on_gpu:  # which loads and compiles for seconds, while this thread would only wait
                with suppress(RequestError):
                    self.compiler.vocabulary()
            started.result()
        except BaseException:
            self._abandoned = True  # an interrupt: the thread notices at its next report of progress
            executor.interrupt()
            if started.exception() is None:
                self.loop.stop()
            self._thread.join()
            raise

    def _serve(self, executor: Executor, load: Callable[[Executor], None], started: "Future[None]") -> None:
        with closing(executor), ExitStack() as frozen:
            try:
                load(executor)
            except BaseException as error:
                started.set_exception(_as_setup_error(error))
                return
            if self.model.device.type == "cuda":
                gc.collect()
                gc.freeze()  # a full collection of PyTorch's and transformers' objects would last a hundred steps
                frozen.callback(gc.unfreeze)
            started.set_result(None)
            with closing(self.model.input_processor):  # which ends the requests that are being prepared
                self.loop.run()

    def _report(self, activity: str, share: float) -> None:
        if self._abandoned:
            raise SetupError("Loading was interrupted.")
        self._progress(activity, share)


def _media_processor(family: Family, options: Options) -> MediaProcessor:
    if isinstance(vision := family.vision, AdaptedVision):
        return vision
    assert isinstance(vision, VisionProcessor | None)
    return NativeProcessor(vision, family.audio, family.decoder.axes, options.audio_dither)


def _log_each_activity() -> Progress:
    logged = set()

    def report(activity: str, share: float) -> None:
        if activity not in logged:
            logged.add(activity)
            log.info("%s...", activity)

    return report


def _as_setup_error(error: BaseException) -> BaseException:
    if is_out_of_memory(error):
        return SetupError(f"Memory ran out while loading ({one_line(error)[:120]}). Lower --gpu-memory, or free some.")
    if isinstance(error, VergenceError):
        return SetupError(str(error))
    return error
