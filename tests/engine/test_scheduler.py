"""The scheduler and the loop alone, over a worker that keeps what each cache slot holds instead of computing."""

import random
import zlib
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from vergence.drafts.drafter import Proposal
from vergence.inputs.prompt import Prompt, Span, View
from vergence.runtime.loop import Loop
from vergence.runtime.protocol import StepOutput
from vergence.runtime.request import Request
from vergence.runtime.scheduler import Capacity
from vergence.runtime.window_cache import blocks_for_window
from vergence.sampling import Sampling
from vergence_kernels import sample_params
from vergence_kernels.torch.delta_net import CONTINUED, FRESH

LARGEST_PICTURE = 20


def following(context):
    """The model: any wrong token, row of an image or position in the context changes it."""
    return zlib.crc32(repr(context).encode()) % 50


def alone(prompt, length):
    inputs = list(prompt.token_ids)
    for span in prompt.spans:
        inputs[span.start : span.stop] = [(span.item.key, row) for row in range(span.item.tokens)]
    context = list(zip(inputs, prompt.positions[0].tolist(), strict=True))
    for _ in range(length):
        context.append((following(context), context[-1][1] + 1))
    return [token for token, _ in context[len(inputs) :]]


class Bookkeeper:
    def __init__(self, capacity, chance):
        self.capacity, self.chance, self.steps = capacity, chance, []
        self.reset(None)

    def reset(self, order):
        self.slots, self.last, self.encoded, self.sliced, self.outputs = {}, {}, {}, None, deque()
        self.states, self.window_slots = {}, {}

    def launch(self, step):
        self.steps.append(step)
        work, batch, size = step.encoder, step.batch, self.capacity.block_size
        for key in work.forget:
            del self.encoded[key]
            self.sliced = None if self.sliced == key else self.sliced
        for item in filter(None, [work.sliced, *work.items]):
            assert item.key not in self.encoded
            self.encoded[item.key] = item.tokens
        assert not (work.sliced and self.sliced)
        self.sliced = work.sliced.key if work.sliced else self.sliced
        assert self.sliced or not work.slice_until
        self.sliced = None if work.slice_until == 1 else self.sliced
        assert sum(self.encoded.values()) <= self.capacity.encoder_rows
        self.outputs.append(output := StepOutput())
        if not batch:
            return
        assert len(batch.tokens) <= self.capacity.step_tokens + LARGEST_PICTURE * self.capacity.whole_spans
        tables = len(batch.blocks) if batch.window_extents is None else batch.window_extents[0, 3]
        assert batch.blocks[:tables].max() < step.blocks <= self.capacity.most_blocks
        assert len(set(batch.slot_mapping.tolist())) == len(batch.tokens)
        assert (np.diff(batch.extents[:, 1] > 1) >= 0).all()
        inputs = [self.last[-1 - token] if token < 0 else token for token in batch.tokens.tolist()]
        for splice in batch.splices:
            assert splice.key != self.sliced and splice.first + splice.count <= self.encoded[splice.key]
            assert splice.count == self.encoded[splice.key] or not self.capacity.whole_spans
            inputs[splice.row : splice.row + splice.count] = [
                (splice.key, splice.first + n) for n in range(splice.count)
            ]
        self.slots |= zip(
            batch.slot_mapping.tolist(), zip(inputs, batch.positions[0].tolist(), strict=True), strict=True
        )
        ends = {
            first + row: (length - count + row + 1, table)
            for first, count, length, table in batch.extents.tolist()
            for row in range(count)
        }
        if batch.window_extents is not None:
            self.look_through_windows(batch)
        states = None if batch.state_slots is None else self.recur(batch)
        tokens, request_slots = [], batch.sample_params[:, sample_params.word_of("request_slot")].tolist()
        assert len(set(request_slots)) == len(request_slots)
        for row, slot in zip(batch.sampled_rows, request_slots, strict=True):
            length, table = ends[row]
            context = [self.slots[batch.blocks[table + at // size] * size + at % size] for at in range(length)]
            assert states is None or states[row] == context
            tokens.append(self.last.__setitem__(slot, following(context)) or self.last[slot])
        output.sampled = np.array(tokens, np.int32).reshape(-1, 1)

    def look_through_windows(self, batch):
        """Every row finds in its window what the other layers hold for those tokens."""
        size, window = self.capacity.block_size, self.capacity.window
        assert batch.window_slots.max() < self.capacity.most_window_blocks * size
        self.window_slots |= zip(batch.window_slots.tolist(), map(self.slots.get, batch.slot_mapping), strict=True)
        for extents in zip(batch.extents.tolist(), batch.window_extents.tolist(), strict=True):
            seen = min(extents[0][1] + window - 1, extents[0][2])
            full, windowed = (
                [slots[batch.blocks[table + at // size] * size + at % size] for at in range(length - seen, length)]
                for slots, (_, _, length, table) in zip((self.slots, self.window_slots), extents, strict=True)
            )
            assert full == windowed and extents[1][2] >= seen

    def recur(self, batch):
        """Recurrent state after each row: all that led up to it."""
        sources, targets = batch.state_slots.tolist()
        states, written = [], [target for target in targets if target >= 0]
        assert len(set(written)) == len(written) and max(written) < self.capacity.most_states
        for first, count, _, _ in batch.extents.tolist():
            assert sources[first] not in written or sources[first] == targets[first + count - 1]
            assert sources[first] not in written or sources.count(sources[first]) == 1
        for source, target, slot in zip(sources, targets, batch.slot_mapping.tolist(), strict=True):
            before = [] if source == FRESH else states[-1] if source == CONTINUED else self.states[source]
            states.append([*before, self.slots[slot]])
            self.states[target] = states[-1]
        return states

    def sample(self, masks):
        assert masks.rows is None

    @property
    def overlaps(self):
        return self.chance.random() < 0.7

    def collect(self):
        return self.outputs.popleft()

    def check(self):
        pass


class NoText:
    stopped = False

    def push(self, token):
        return ""

    def flush(self):
        return ""


class Guesser:
    """It knows the reply, and gets some of its tokens wrong."""

    rests_until = 0

    def __init__(self, whole, chance):
        self.whole, self.chance, self.right = whole, chance, chance.choice([0, 0.7, 1])

    def propose(self, tokens, matcher):
        ahead = [*self.whole[len(tokens) :], 1, 2, 3][: self.chance.randrange(12)]
        return Proposal([token + (self.chance.random() >= self.right) for token in ahead], [1.0] * len(ahead))


def prompt_of(*parts):
    """A list is text, and (name, tokens) a picture, which takes one position."""
    ids, positions, spans = [], [], []
    for part in parts:
        at = positions[-1] + 1 if positions else 0
        if isinstance(part, tuple):
            spans.append(Span(len(ids), View(repr(part), np.zeros((1, 1, 3), np.uint8), part[1])))
        positions += [at] * part[1] if isinstance(part, tuple) else range(at, at + len(part))
        ids += [0] * part[1] if isinstance(part, tuple) else part
    return Prompt(ids, np.array([positions], np.int32), spans)


def submit(loop, prompt, length):
    loop.submit(request := Request(prompt, Sampling(), length, frozenset(), NoText(), []))
    return request


def loop_of(chance, **sizes):
    usual = {"request_slots": 4, "step_tokens": 16, "block_size": 4, "first_blocks": 200, "most_blocks": 200}
    capacity = Capacity(**usual | {"encoder_rows": 64, "encode_tokens": 8, "slice_tokens": 8} | sizes)
    return Loop(Bookkeeper(capacity, chance), capacity, 1000, "")


def run_until(loop, condition, turns=5000):
    for _ in range(turns):
        if condition():
            return
        loop._turn()
    pytest.fail("the scheduler made no progress")


@pytest.mark.parametrize("seed", range(150))
def test_every_reply_is_the_one_it_would_be_alone(seed, monkeypatch):
    monkeypatch.setattr("vergence.runtime.loop._IDLE_POLL_SECONDS", 0)
    chance = random.Random(seed)
    size, slots = chance.choice([1, 3, 8]), chance.choice([1, 3, 12])
    blocks = -(-chance.choice([110, 160, 600]) // size)
    sizes = {"step_tokens": chance.choice([1, 7, 24, 200]), "encoder_rows": chance.choice([20, 45, 200])}
    sizes |= {"first_states": 2, "most_states": chance.choice([4, 7, 40])} if seed % 3 == 1 else {}
    if seed % 3 == 2:
        window, chunks = chance.choice([1, 5, 16]), -(-2 * (sizes["step_tokens"] + LARGEST_PICTURE) // size)
        most = chunks + chance.choice([1, 2, 20]) * blocks_for_window(window, 1000, size)
        sizes |= {"window": window, "first_window_blocks": 2, "most_window_blocks": most}
        sizes |= {"chunk_window_blocks": chunks, "whole_spans": bool(seed % 2)}
    monkeypatch.setattr("vergence.runtime.scheduler.GRAPHED_TOKENS", 20)
    sizes["prefers_graphs"] = seed % 5 == 0
    if drafts := seed >= 90:
        sizes |= {"draft_rows": 32, "draft_slots": chance.choice([0, 15])}
    if kept := chance.choice([1, 8]) if drafts and "most_states" in sizes else 0:
        sizes |= {"draft_states": kept, "most_states": sizes["most_states"] + kept}
    loop = loop_of(chance, request_slots=slots, block_size=size, first_blocks=2, most_blocks=blocks, **sizes)
    stock = [[chance.randrange(50) for _ in range(chance.randint(1, 20))] for _ in range(4)]
    stock += [(name, chance.choice([1, 4, 9, LARGEST_PICTURE])) for name in "abcd"]
    started, cancelled = [], set()
    for _ in range(25):
        prompt, length = prompt_of(*chance.choices(stock, k=chance.randint(1, 4))), chance.randint(1, 30)
        started.append((request := submit(loop, prompt, length), reply := alone(prompt, length)))
        request.drafter = Guesser(prompt.token_ids + reply, chance) if drafts else None
        for _ in range(chance.choice([0, 0, 1, 5])):
            loop._turn()
        if chance.random() < 0.15:
            cancelled.add(victim := chance.choice(started)[0])
            loop.cancel(victim)
        if chance.random() < 0.03:
            loop._reset()
    run_until(loop, lambda: not loop.open_requests)
    for request, expected in started:
        reply = request.tokens[request.prompt_length :]
        assert reply == (expected[: len(reply)] if request in cancelled else expected)
    for cache in filter(None, (loop.scheduler.cache, loop.scheduler.cache.states, loop.scheduler.cache.windows)):
        unused = cache.pool.counts()["free"] + cache.pool.counts()["cached"]
        assert unused == cache.pool.size - kept * (cache is loop.scheduler.cache.states)


def test_recurrent_state_is_resumed_after_a_picture_at_the_last_turn_and_where_prompts_have_parted():
    loop = loop_of(random.Random(0), step_tokens=512, first_states=20, most_states=20)

    def cached(*parts):
        """The last three tokens are a turn that the next prompt rewrites."""
        prompt, steps = prompt_of(*parts, [7, 8, 9]), len(loop.executor.steps)
        submit(loop, replace(prompt, last_turn=len(prompt.token_ids) - 3), 1)
        run_until(loop, lambda: not loop.open_requests)
        [step] = loop.executor.steps[steps:]  # snapshots cost no step of their own
        return len(prompt.token_ids) - len(step.batch.tokens)

    system, picture = [1] * 41, ("a", 8)
    assert cached(system, picture, [2] * 13) == 0
    assert cached(system, picture, [2] * 13, [3] * 9) == 60
    assert cached(system, picture, [4] * 13) == 48
    assert [cached(system, [question] * 9) for question in (5, 6)] == [0, 40]


@pytest.mark.parametrize(
    ("length", "prefers_graphs", "first_step"),
    [(100, True, (1500, 15)), (10, True, (320, 32)), (1000, True, (4096, 5)), (100, False, (4096, 41))],
)
def test_a_crowd_of_short_prompts_is_taken_in_steps_that_fit_a_graph(length, prefers_graphs, first_step):
    blocks = {"block_size": 64, "first_blocks": 800, "most_blocks": 800}
    loop = loop_of(random.Random(0), step_tokens=4096, request_slots=48, prefers_graphs=prefers_graphs, **blocks)
    prompts = [prompt_of([number] * length) for number in range(48 if length < 1000 else 5)]
    requests = [submit(loop, prompt, 2) for prompt in prompts]
    run_until(loop, lambda: not loop.open_requests)
    batch = loop.executor.steps[0].batch
    assert (len(batch.tokens), len(batch.extents)) == first_step
    assert [request.tokens[length:] for request in requests] == [alone(prompt, 2) for prompt in prompts]


def test_replies_to_one_prompt_prefill_it_once():
    loop = loop_of(random.Random(0), step_tokens=512)
    prompt = prompt_of([1] * 30, ("a", 8), [2] * 4)
    for _ in range(4):
        submit(loop, prompt, 1)
    run_until(loop, lambda: not loop.open_requests)
    assert sum(len(step.batch.tokens) for step in loop.executor.steps) == 42 + 3 * 2  # the last block is not full


@pytest.mark.parametrize("long", [[[1] * 400], [("large", 40)], [(tile, 8) for tile in "abcdefghijkl"]])
@pytest.mark.parametrize("short", [[[2, 3]], [("small", 3), [2]]])
def test_a_short_prompt_passes_a_long_one_which_still_ends(long, short):
    loop = loop_of(random.Random(0))
    first, second = (submit(loop, prompt_of(*parts), 2) for parts in (long, short))
    run_until(loop, lambda: second.finished, turns=5)
    assert not first.generated
    for number in range(60):  # however many follow
        submit(loop, prompt_of((number, 3), [2]), 1)
        loop._turn()
    assert first.finished
