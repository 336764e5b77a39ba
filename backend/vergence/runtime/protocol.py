"""The typed messages between the scheduler and the workers. They are plain data, so they can cross a socket."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ..inputs.prompt import Item

Progress = Callable[[str, float], None]  # what is being done, and the share of it that is done
GRAPHED_TOKENS = 1536  # of a step with prompts. A longer one keeps the GPU busy for about as long as Python launches it
GRAPHED_PROMPTS = 32  # in such a step
TOKEN_BY_TOKEN_ROWS = 64  # the most that the decode graphs take of drafts or short prompts


@dataclass(frozen=True)
class Hardware:
    name: str
    total_bytes: int
    free_bytes: int
    native_dtypes: list[str]
    sharers: int  # ranks that draw on this memory
    why_not_c: str | None = "they are for CPUs"  # None where the C kernels load
    why_not_triton: str | None = "they are for GPUs"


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
    request_slots: int  # the most rows that a step samples
    block_size: int
    blocks: int
    encoder_rows: int
    encode_tokens: int  # image tokens that one rank encodes in one pass, unless a single view has more
    memory_cap: int | None
    c_kernels: bool = False  # only ever on a CPU
    step_tokens: int = 4096
    revision: str | None = None  # the hub's commit
    state_slots: int = 0  # for a model with recurrent state
    window_blocks: int = 0  # for the layers with a sliding window
    model_impl: str = "auto"
    quantization: str = "none"


@dataclass(frozen=True)
class Loaded:
    attention: dict[str, str]  # job: back end
    graphs: bool
    decoder_bytes: int
    fp8_arithmetic: bool = False


@dataclass(frozen=True)
class Splice:
    """Rows `first` onwards of an encoded item replace `count` embeddings of a step, from `row`."""

    key: str
    first: int
    count: int
    row: int


@dataclass(frozen=True, eq=False)
class SlotSetup:
    """What the sampler must know before a request first samples in a slot. See `SamplerState`."""

    request_slot: int
    counted_ids: np.ndarray | None = None
    counts: np.ndarray | None = None
    biased_ids: np.ndarray | None = None
    biases: np.ndarray | None = None


@dataclass(frozen=True)
class SlotFork:
    """Each slot after the first becomes a copy of the one before it, as if that had drawn the next of `tokens`."""

    request_slots: list[int]
    tokens: list[int]
    counts: bool  # which parts of a slot are in use
    biases: bool


@dataclass(frozen=True, eq=False)
class ScheduledBatch:
    """The decoder's share of a step. All arrays are int32, and sequences of one token come first."""

    tokens: np.ndarray  # [rows]; `-1 - slot` stands for the one that a slot drew last, which only the device knows yet
    positions: np.ndarray  # [axes, rows]
    slot_mapping: np.ndarray  # [rows]: where each row's key and value go
    extents: np.ndarray  # [sequences, 4]: first row, rows, tokens in the cache after this step, start in `blocks`
    blocks: np.ndarray  # all block tables, end to end
    splices: list[Splice]
    sampled_rows: np.ndarray  # those whose logits give a token
    sample_params: np.ndarray  # one row for each of those; see vergence_kernels.sample_params
    slot_setups: list[SlotSetup]
    kept_logits: list[int]  # places in `sampled_rows`
    recorded: list[int]  # sequences whose stages a comparison wants
    scored_rows: np.ndarray | None = None  # those that give a prompt's log-probabilities
    scored_params: np.ndarray | None = None  # for each of those, a row that forces the prompt's next token
    state_slots: np.ndarray | None = None  # [2, rows]: sources and targets; see vergence_kernels.torch.delta_net
    window_extents: np.ndarray | None = None  # `extents` and `slot_mapping` for the layers with a sliding window
    window_slots: np.ndarray | None = None
    slot_forks: list[SlotFork] = field(default_factory=list)  # for drafts; they follow `slot_setups`


@dataclass
class EncoderWork:
    forget: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)  # encoded whole
    sliced: Item | None = None  # starts the one job that takes several steps, in place of an unfinished one
    slice_until: float = 0.0  # how far this step takes that job. Its rows can be read once this is 1


@dataclass(frozen=True)
class Step:
    batch: ScheduledBatch | None
    encoder: EncoderWork = field(default_factory=EncoderWork)
    blocks: int = 0  # the pool grows to this first


@dataclass(frozen=True, eq=False)
class Masks:
    """Lets the step that was launched last sample."""

    rows: np.ndarray | None  # int32 [masks, words]: the tokens that may come


@dataclass(frozen=True)
class Reset:
    """Drop all cached state, and resize the pool."""

    blocks: int


@dataclass(frozen=True, eq=False)
class Record:
    """One stage's rows for a recorded item or sequence."""

    stage: str
    owner: str | int  # the item's key, or the sequence's place in its step
    values: np.ndarray


@dataclass
class StepOutput:
    sampled: np.ndarray | None = None  # the sampler's result, for each of the step's `sampled_rows`
    logits: list[np.ndarray] = field(default_factory=list)  # one for each of its `kept_logits`
    unencoded: list[str] = field(default_factory=list)  # items for which memory ran out; their rows are NaN
    records: list[Record] = field(default_factory=list)
    scored: np.ndarray | None = None  # the sampler's result, for each of its `scored_rows`


class Executor(Protocol):
    """The workers, as the engine's loop sees them."""

    def gather(self) -> list[Hardware]:
        """Starts the workers, and says what each one's device offers."""

    def load(self, setup: Setup, progress: Progress) -> list[Loaded]: ...

    def launch(self, step: Step) -> None:
        """Queues a step's forward pass. Steps run in order."""

    def sample(self, masks: Masks) -> None:
        """Queues the rest of that step. The masks can thus be worked out while the forward pass runs."""

    @property
    def overlaps(self) -> bool:
        """Whether the device works while this thread does, so that it pays to queue one step behind another."""

    def collect(self) -> StepOutput:
        """Waits for the oldest step."""

    def check(self) -> None:
        """Raises if a worker has failed while idle."""

    def reset(self, order: Reset) -> None:
        """Drops the steps in flight and all cached state. After a failure it makes the executor whole again."""

    def interrupt(self) -> None:
        """From another thread: stop waiting for the workers, for good."""

    def close(self) -> None: ...
