"""The typed messages between the scheduler and the workers. They are plain data, so they can cross a socket."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ..inputs.prompt import Item

Progress = Callable[[str, float], None]  # what is being done, and the share of it that is done

LAST_SAMPLED = (
    -1
)  # in `ScheduledChunk.tokens`: the token that this seat drew in the step before, which only the device knows yet


@dataclass(frozen=True)
class Hardware:
    name: str
    total_bytes: int
    free_bytes: int
    native_dtypes: list[str]
    runs_triton: bool
    sharers: int  # ranks that draw on this memory
    why_not_c: str | None = "they are for CPUs"  # None where the C kernels load


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to load. The app has settled every "auto" but attention's."""

    model: str
    folder: str  # where the app found it; another machine may have to fetch its own copy
    random_weights: bool
    dtype: str
    vision_dtype: str
    attention: str
    deterministic: bool
    max_length: int
    request_slots: int
    block_size: int
    blocks: int
    encoder_rows: int
    encode_tokens: int  # image tokens that one rank encodes in one pass, unless a single view has more
    memory_cap: int | None
    c_kernels: bool = False  # only ever on a CPU


@dataclass(frozen=True)
class Loaded:
    attention: dict[str, str]  # job: back end
    graphs: bool
    decoder_bytes: int


@dataclass(slots=True)
class Splice:
    """Rows `first` onwards of an encoded view replace `count` embeddings from a run's token `at`."""

    key: str
    first: int
    count: int
    at: int


@dataclass(slots=True)
class SampleParams:
    """How to pick the token after a run."""

    temperature: float  # 0 is greedy
    noise_key: int  # 64 bits
    top_k: int = 0
    top_p: float = 1.0
    penalties: list[float] | None = None  # repetition, presence, frequency
    history: list[list[int]] | None = None  # the prompt's and the reply's tokens, for a seat that lacks their counts
    top_logprobs: int | None = None
    forced: int | None = None
    keep_logits: bool = False


@dataclass(slots=True)
class ScheduledChunk:
    """One request's share of a step."""

    request_slot: int
    start: int  # tokens already in the cache
    tokens: list[int]
    positions: np.ndarray | int  # [axes, tokens]; or, past the prompt, the first token's position on every axis
    blocks: np.ndarray  # int32
    splices: list[Splice]
    draw: SampleParams | None  # None while the prompt is unfinished
    record: bool = False


@dataclass
class Step:
    runs: list[ScheduledChunk] = field(default_factory=list)  # those of one token first
    forget: list[str] = field(default_factory=list)
    encode: list[Item] = field(default_factory=list)  # the encoder's new job, which replaces an unfinished one
    encode_share: float = 0.0  # how far this step takes that job. Its rows can be read once this is 1
    blocks: int = 0  # the pool grows to this first


@dataclass(frozen=True)
class Reset:
    """Drop all cached state, and resize the pool."""

    blocks: int


@dataclass(slots=True)
class SampledToken:
    token: int  # negative if the logits were not finite
    logprob: float | None = None
    top_ids: list[int] | None = None
    top_logprobs: list[float] | None = None
    logits: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Record:
    """One stage's rows for a recorded view or run."""

    stage: str
    owner: str | int  # the view's key, or the run's place in its step
    values: np.ndarray


@dataclass
class StepOutput:
    drawn: list[SampledToken] = field(default_factory=list)  # one for each run with a draw
    unencoded: list[str] = field(default_factory=list)  # views for which memory ran out; their rows are NaN
    records: list[Record] = field(default_factory=list)


class Executor(Protocol):
    """The workers, as the engine's loop sees them."""

    def gather(self) -> list[Hardware]:
        """Starts the workers, and says what each one's device offers."""

    def load(self, setup: Setup, progress: Progress) -> list[Loaded]: ...

    def launch(self, step: Step) -> None:
        """Queues a step. Steps run in order."""

    def ready(self) -> bool:
        """Whether the oldest step has ended, or would gain nothing from another being queued behind it."""

    def collect(self) -> StepOutput:
        """Waits for the oldest step."""

    def check(self) -> None:
        """Raises if a worker has failed while idle."""

    def reset(self, order: Reset) -> None:
        """Drops the steps in flight and all cached state. After a failure it makes the executor whole again."""

    def interrupt(self) -> None:
        """From another thread: stop waiting for the workers, for good."""

    def close(self) -> None: ...
