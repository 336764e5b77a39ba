"""One request on its way through the engine: its tokens, its place in the cache, and its reply so far."""

import hashlib
import math
import secrets
import time
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from vergence_kernels.sample_params import NONE, SampleParams, in_slot, pack_draw

from ..drafts.drafter import Drafter
from ..inputs.prompt import Prompt
from ..inputs.text.streaming import TextStream
from ..replies import Mailbox, Piece, Reply, TokenLogprob
from ..sampling import Sampling
from ..structured.compiler import ConstrainedPrompt
from .prompt_scores import PromptScores
from .protocol import SlotFork, SlotSetup

_MOST_TOP_K = 2**31 - 1


@dataclass
class Probe:
    """Looks inside a request, for checks of accuracy."""

    forced: list[int] = field(default_factory=list)  # the reply's first tokens, whatever the logits say
    logits: list[np.ndarray] = field(default_factory=list)  # filled in: one row for each token of the reply
    salt: str = ""  # keeps the request apart from all others in the prefix cache
    record: bool = False
    # Filled in if `record`: each stage's rows, under the key of their view or the index of their first token.
    stages: dict[str, dict[str | int, np.ndarray]] = field(default_factory=dict)


class Draft(NamedTuple):
    """Tokens that a step feeds after the reply's last, in case they come next."""

    tokens: list[int]
    request_slots: list[int]  # this and the next have an entry for each row, and the first is the request's own
    matchers: list[Any]


class Request:
    # With over 30 attributes, CPython gives each instance a dict of its own, which slows every step of a large batch.
    __slots__ = (
        *("prompt", "sampling", "probe", "mailbox", "on_end", "tokens", "prompt_length", "position_lag", "scores"),
        *("salt", "allowed_logprobs", "finished", "grammar", "matcher", "unmatched", "bans_tokens", "needs_masks"),
        *("drafter", "draft", "drafted_tokens", "accepted_draft_tokens", "request_slot", "slot_is_set_up", "blocks"),
        *("block_hashes", "scheduled", "in_flight", "published", "most_tokens", "_stop_ids", "_text", "_notices"),
        *("_streamed", "_opening_notices", "_rules", "_parser", "_seed_hash", "_params", "_cached_tokens"),
        *("_image_tokens", "_pieces", "_logprobs", "_queued_at", "_first_token_seconds"),
    )

    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        max_tokens: int,
        stop_ids: frozenset[int],
        text: TextStream,
        notices: list[str],
        probe: Probe | None = None,
        opening_notices: Mapping[int, str] | None = None,
        streamed: bool = True,
    ) -> None:
        """`opening_notices` are for replies that start with one of these tokens.

        Unless it is `streamed`, its reader is woken only for the last piece.
        """
        self.prompt, self.sampling, self.probe = prompt, sampling, probe
        self.mailbox = Mailbox()
        self.on_end: Callable[[], None] | None = None  # called before the last piece, whether or not anyone reads it
        self.tokens = [token if token > 0 else 0 for token in prompt.token_ids]  # and then the reply's
        self.prompt_length = len(self.tokens)
        self.position_lag = self.prompt_length - 1 - int(prompt.positions.max())
        self.scores = None if sampling.prompt_logprobs is None else PromptScores(prompt, sampling.prompt_logprobs)
        # A token that the prefix cache supplies gets no logits, so a prompt that is to be scored shares nothing.
        self.salt = secrets.token_hex(16) if self.scores else probe.salt if probe else ""
        self.allowed_logprobs: list[float] = []  # each token's among those that its mask allowed, for confidence
        self.finished = False

        constrained = prompt if isinstance(prompt, ConstrainedPrompt) else None
        self.grammar = constrained.matcher if constrained else None  # it may still be compiling
        self.matcher: Any = None  # this reply's copy, once it has compiled
        self.unmatched: list[int] = []  # tokens of the reply that the matcher has yet to take
        self.bans_tokens = sampling.rules.bans_tokens or sampling.min_tokens > 0
        self.needs_masks = self.bans_tokens or constrained is not None

        self.drafter: Drafter | None = None
        self.draft: Draft | None = None  # while the step that checks it is in flight
        self.drafted_tokens = self.accepted_draft_tokens = 0

        self.request_slot: int | None = None
        self.slot_is_set_up = False
        self.blocks = array("i")
        self.block_hashes: list[bytes] = []
        self.scheduled = 0  # tokens that are in the cache, or will be once the steps in flight have run
        self.in_flight = 0  # tokens being drawn that have not been read back
        self.published = 0  # blocks offered to the prefix cache

        self.most_tokens = self.prompt_length + max_tokens
        self._stop_ids, self._text, self._notices, self._streamed = stop_ids, text, notices, streamed
        self._opening_notices = opening_notices or {}
        self._rules = replace(sampling.rules, min_new_tokens=max(sampling.rules.min_new_tokens, sampling.min_tokens))
        answer = constrained.answer if constrained else None
        self._parser = prompt.reply_format.parser(answer=answer is not None) if prompt.reply_format else None
        self._seed_hash = None if sampling.greedy else hashlib.blake2b(b"%d," % sampling.seed, digest_size=8)
        self._params = b""
        self._cached_tokens: int | None = None
        self._image_tokens = prompt.image_tokens
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._queued_at = time.perf_counter()
        self._first_token_seconds = 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unscheduled(self) -> int:
        """Tokens that still have to be fed; none once the last draw is under way."""
        known = len(self.tokens) + self.in_flight
        return known - self.scheduled if known < self.most_tokens else 0

    def admitted(self) -> None:
        self.slot_is_set_up = False
        if self._cached_tokens is None:
            self._cached_tokens = self.scheduled

    def next_input(self) -> int:
        """What a decode step feeds: see `ScheduledBatch.tokens`."""
        return -1 - (self.request_slot or 0) if self.in_flight else self.tokens[-1]

    def set_up_slot(self) -> SlotSetup | None:
        """Comes before the first `sample_row` in a slot."""
        settings, slot = self.sampling, self.request_slot
        assert slot is not None
        self.slot_is_set_up = True
        self._params = SampleParams(
            request_slot=slot,
            temperature=0.0 if settings.greedy else settings.temperature,
            top_p=settings.top_p,
            top_k=min(max(settings.top_k, 0), _MOST_TOP_K),
            min_gap=settings.temperature * math.log(settings.min_p) if settings.min_p else -math.inf,
            repetition_penalty=settings.repetition_penalty,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            penalized=settings.penalised,
            biased=bool(settings.logit_bias),
            top_logprobs=settings.top_logprobs if settings.logprobs or settings.confidence else NONE,
        ).pack()
        setup = SlotSetup(slot)
        if settings.logit_bias:
            biased, biases = zip(*settings.logit_bias, strict=True)
            setup = replace(setup, biased_ids=np.array(biased, np.int32), biases=np.array(biases, np.float32))
        if settings.penalised:
            prompt = np.unique(np.array(self.prompt.token_ids if settings.penalises_prompt else [], np.int32))
            prompt, reply = prompt[prompt >= 0], np.array(self.tokens[self.prompt_length :], np.int32)
            ids, counts = np.unique(np.concatenate((prompt, reply, reply)), return_counts=True)
            setup = replace(setup, counted_ids=ids, counts=counts.astype(np.int32))
        return setup if settings.logit_bias or settings.penalised else None

    def sample_row(self, mask_row: int, ahead: int = 0) -> bytes:
        """How to draw the next token, or one further `ahead`. Its noise follows from the seed and its place alone."""
        if not (self._seed_hash or self.probe):
            return self._params + pack_draw(mask_row, NONE, 0)
        index, key, forced = len(self.tokens) - self.prompt_length + self.in_flight + ahead, 0, NONE
        if self._seed_hash:
            hashed = self._seed_hash.copy()  # twice as quick as a new one
            hashed.update(b"%d" % index)
            key = int.from_bytes(hashed.digest())
        if self.probe and index < len(self.probe.forced):
            forced = self.probe.forced[index]
        return self._params + pack_draw(mask_row, forced, key)

    def sample_rows(self, mask_row: int) -> bytes:
        """`sample_row`, and one more for each token of any draft."""
        return b"".join(
            in_slot(self.sample_row(mask_row + ahead * (mask_row != NONE), ahead), slot)
            for ahead, slot in enumerate(self.draft.request_slots if self.draft else [self.request_slot or 0])
        )

    def fork_slot(self) -> SlotFork | None:
        settings = self.sampling
        if not (self.draft and (settings.penalised or settings.logit_bias)):
            return None
        return SlotFork(self.draft.request_slots, self.draft.tokens, settings.penalised, bool(settings.logit_bias))

    def move_to(self, request_slot: int) -> None:
        self.request_slot, self._params = request_slot, in_slot(self._params, request_slot)

    def current_matcher(self) -> Any:
        """Once it has taken every token that was read back."""
        if self.unmatched:
            self.matcher.consume_token(self.unmatched.pop())
        return self.matcher

    def banned(self, ahead: int = 0) -> list[int]:
        """By the checkpoint's rules and `min_tokens`: what may not follow the reply and so much of its draft."""
        if self.generated >= self.sampling.min_tokens and not self.sampling.rules.bans_tokens:
            self.bans_tokens, self.needs_masks = False, self.matcher is not None
        tokens = self.tokens + self.draft.tokens[:ahead] if self.draft else self.tokens
        return self._rules.banned(tokens, self.prompt_length, self._stop_ids)

    def accept(self, token: int, logprob: TokenLogprob | None = None) -> Piece | None:
        """Takes a drawn token. Returns the last piece, if that ends the reply; an earlier one goes to the reader."""
        self.tokens.append(token)
        if len(self.tokens) == self.prompt_length + 1:
            self._first_token_seconds = time.perf_counter() - self._queued_at
            self._notices += filter(None, [self._opening_notices.get(token)])
        if logprob:
            self._logprobs.append(logprob)
        is_stop = token in self._stop_ids
        text = "" if is_stop else self._text.push(token)
        if is_stop or self._text.stopped or len(self.tokens) >= self.most_tokens:
            piece = self._piece(text + self._text.flush(), [token], logprob, last=True)
            return replace(piece, reply=self._reply("stop" if is_stop or self._text.stopped else "length"))
        if self._parser or self.scores:
            piece = self._piece(text, [token], logprob)
            if self._streamed:
                self.mailbox.put(piece)
        else:  # most tokens, so they take the shortest way
            self._pieces.append(text)
            if self._streamed:
                self.mailbox.put(Piece(text, [token], [logprob]) if logprob else (text, token))
        return None

    def cancelled(self) -> Piece:
        """The last piece of a reply that ends now."""
        return replace(self._piece("", [], None, last=True), reply=self._reply("cancelled"))

    def finish(self) -> None:
        """A reply that nobody reads keeps its request alive, which should not keep the pixels."""
        self.finished, self.prompt = True, Prompt([], self.prompt.positions[:, :0])
        self.grammar, self.matcher, self.drafter, self.bans_tokens = None, None, None, False
        self.unmatched.clear()
        if self.on_end:
            self.on_end()

    def _piece(self, text: str, token_ids: list[int], logprob: TokenLogprob | None, last: bool = False) -> Piece:
        logprobs = [logprob] if logprob else []
        scores = self.scores.logprobs if self.scores and token_ids and self.generated == 1 else None
        if not self._parser:
            self._pieces.append(text)
            return Piece(text, token_ids, logprobs, prompt_logprobs=scores)
        delta = self._parser.finish(text) if last else self._parser.push(text)
        self._pieces.append(delta.text)
        return Piece(delta.text, token_ids, logprobs, None, None, delta.reasoning, delta.tool_calls, scores)

    def _reply(self, finish_reason: str) -> Reply:
        parser = self._parser
        calls = parser.tool_calls if parser else []
        return Reply(
            text="".join(self._pieces),
            token_ids=self.tokens[self.prompt_length :],
            prompt_token_ids=list(self.prompt.token_ids),
            finish_reason="tool_calls" if calls and finish_reason == "stop" else finish_reason,
            logprobs=self._logprobs,
            notices=self._notices,
            image_tokens=self._image_tokens,
            cached_tokens=self._cached_tokens or 0,
            first_token_seconds=self._first_token_seconds,
            seconds=time.perf_counter() - self._queued_at,
            tool_calls=calls,
            reasoning=parser.reasoning if parser else None,
            reasoning_tokens=parser.reasoning_tokens if parser else 0,
            prompt_logprobs=self.scores.logprobs if self.scores else None,
            accepted_draft_tokens=self.accepted_draft_tokens,
            rejected_draft_tokens=self.drafted_tokens - self.accepted_draft_tokens,
        )
