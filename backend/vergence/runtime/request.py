"""One request on its way through the engine: its tokens, its place in the cache, and its reply so far."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..inputs.prompt import Prompt
from ..inputs.text.streaming import TextStream
from ..replies import Mailbox, Piece, Reply, TokenLogprob
from ..sampling import Sampling
from .protocol import SampledToken, SampleParams


@dataclass
class Probe:
    """Looks inside a request, for checks of accuracy."""

    forced: list[int] = field(default_factory=list)  # the reply's first tokens, whatever the logits say
    logits: list[np.ndarray] = field(default_factory=list)  # filled in: one row for each token of the reply
    salt: str = ""  # keeps the request apart from all others in the prefix cache
    record: bool = False
    # Filled in if `record`: each stage's rows, under the key of their view or the index of their first token.
    stages: dict[str, dict[str | int, np.ndarray]] = field(default_factory=dict)


class Request:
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
    ) -> None:
        """`opening_notices` are for replies that start with one of these tokens."""
        self.prompt, self.sampling, self.max_tokens, self.probe = prompt, sampling, max_tokens, probe
        self.mailbox = Mailbox()
        self.tokens = [max(token, 0) for token in prompt.token_ids]  # and then the reply's
        self.position_lag = len(self.tokens) - 1 - int(prompt.positions.max())
        self.pixel_bytes = sum(span.item.nbytes for span in prompt.spans)
        self.finished = False

        self.request_slot: int | None = None
        self.blocks = np.empty(0, np.int32)
        self.scheduled = 0  # tokens that are in the cache, or will be once the steps in flight have run
        self.in_flight = 0  # tokens being drawn that have not been read back
        self.published = 0  # blocks offered to the prefix cache
        self.slot_knows_history = False
        self.cached_tokens: int | None = None

        self._stop_ids, self._text, self._notices = stop_ids, text, notices
        self._opening_notices = opening_notices or {}
        self._digests: list[bytes] = []
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._queued_at = time.perf_counter()
        self._first_token_seconds = 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.token_ids)

    @property
    def unscheduled(self) -> int:
        """Tokens that still have to be fed; none once the last draw is under way."""
        if self.generated + self.in_flight >= self.max_tokens:
            return 0
        return len(self.tokens) + self.in_flight - self.scheduled

    def digests(self, blocks: int, block_size: int) -> list[bytes]:
        """A block's digest covers every token and every picture up to its end."""
        for index in range(len(self._digests), blocks):
            start, stop = index * block_size, (index + 1) * block_size
            views = [(at, item.key, time) for at, item, time in self.prompt.spans if start <= at < stop]
            content = repr((self._digests[-1:], self.probe.salt if self.probe else "", self.tokens[start:stop], views))
            self._digests.append(hashlib.sha256(content.encode()).digest())
        return self._digests[:blocks]

    def next_draw(self) -> SampleParams:
        settings, index = self.sampling, self.generated + self.in_flight
        draw = SampleParams(temperature=0.0, noise_key=0)
        if not settings.greedy:
            noise = hashlib.blake2b(f"{settings.seed},{index}".encode(), digest_size=8).digest()
            draw = SampleParams(settings.temperature, int.from_bytes(noise), max(settings.top_k, 0), settings.top_p)
        if settings.penalised:
            draw.penalties = [settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty]
            if not self.slot_knows_history:
                prompt = self.prompt.token_ids if settings.penalises_prompt else []
                draw.history = [prompt, self.tokens[len(self.prompt.token_ids) :]]
                self.slot_knows_history = True
        if settings.logprobs:
            draw.top_logprobs = settings.top_logprobs
        if self.probe:
            draw.keep_logits = True
            draw.forced = self.probe.forced[index] if index < len(self.probe.forced) else None
        return draw

    def accept(self, drawn: SampledToken) -> Piece:
        """Takes a drawn token. The piece carries the reply if that was the last."""
        self.tokens.append(drawn.token)
        if self.generated == 1:
            self._first_token_seconds = time.perf_counter() - self._queued_at
            self._notices += filter(None, [self._opening_notices.get(drawn.token)])
        if self.probe and drawn.logits is not None:
            self.probe.logits.append(drawn.logits)
        logprobs = []
        if drawn.logprob is not None:
            top = list(zip(drawn.top_ids or [], drawn.top_logprobs or [], strict=True))
            logprobs.append(TokenLogprob(drawn.token, drawn.logprob, top))
            self._logprobs += logprobs
        is_stop = drawn.token in self._stop_ids
        text = "" if is_stop else self._text.push(drawn.token)
        reason = "stop" if is_stop or self._text.stopped else "length" if self.generated >= self.max_tokens else None
        if reason:
            text += self._text.flush()
        self._pieces.append(text)
        return Piece(text, [drawn.token], logprobs, self.reply(reason) if reason else None)

    def reply(self, finish_reason: str) -> Reply:
        return Reply(
            text="".join(self._pieces),
            token_ids=self.tokens[len(self.prompt.token_ids) :],
            prompt_token_ids=list(self.prompt.token_ids),
            finish_reason=finish_reason,
            logprobs=self._logprobs,
            notices=self._notices,
            image_tokens=self.prompt.image_tokens,
            cached_tokens=self.cached_tokens or 0,
            first_token_seconds=self._first_token_seconds,
            seconds=time.perf_counter() - self._queued_at,
        )
