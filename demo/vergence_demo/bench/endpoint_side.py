"""Times any OpenAI-compatible server. The clock starts when an encoded request is sent.

With many streams the client only gathers bytes, and parses them once the clock has stopped, so that it keeps up.
"""

import base64
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from itertools import count, pairwise, repeat
from typing import Any
from urllib.parse import urlsplit

from vergence import RequestError, SetupError

from .trials import WARM_UP_TOKENS, Trial
from .workload import GREEDY, TOP_P, Messages, Workload

KEY_VARIABLE = "VERGENCE_ENDPOINT_KEY"
_BUSY_CLIENT = 0.8  # of one core
_NOTICEABLE_SECONDS = 0.2  # a shorter run is mostly the making of connections
_TIMEOUT_SECONDS = 600
_RUNNING_TOKENS = 8192  # for a reply that must outlast the intake of a large image
_ADVICE = {401: f" Put its key in {KEY_VARIABLE}.", 404: " Check the address and --endpoint-model."}


@dataclass(frozen=True)
class Streamed:
    arrivals: list[float]  # of each event that brings a token, in seconds from the request
    tokens: int
    prompt_tokens: int | None


class EndpointSide:
    def __init__(
        self,
        url: str,
        key: str | None,
        model: str | None,
        workload: Workload,
        note: Callable[[str], None],
        fresh: bool = False,
    ) -> None:
        """A `fresh` server has seen no request, so it gets the very files that the engine's side got."""
        self.workload, self._note = workload, note
        self._crowds = count() if fresh else repeat(None)
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        try:
            address = urlsplit(url)
            self._kind = {"http": HTTPConnection, "https": HTTPSConnection}[address.scheme]
            self._host, self._port = address.hostname or "", address.port
        except (ValueError, KeyError) as error:
            raise SetupError("--endpoint must be an address such as http://127.0.0.1:8000/v1.") from error
        self.address = address.netloc.rpartition("@")[2]
        self._root = address.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
        self.model = model or self._first_model()
        self.prompt_tokens = self._settle_extensions().prompt_tokens

    def trials(self) -> dict[str, Trial]:
        runs = {"decode": self.decode, "first_token": self.first_token, "http": self.crowd}
        if self.workload.picture:
            runs["follow_up"] = self.follow_up
        if self.workload.small_picture:
            runs["small_first_token"] = lambda: self._first_token_ms(self._body(self.workload.small(), 1))
        if self.workload.large_picture:
            runs |= {"large_first_token": self.large_first_token, "large_pause": self.large_pause}
        text = Trial(partial(self.text, self.workload.text_reply_tokens), partial(self.text, WARM_UP_TOKENS))
        return {name: Trial(run) for name, run in runs.items()} | {"text_http": text}

    def decode(self) -> float:
        reply = self._stream(self._body(self.workload.usual(), self.workload.reply_tokens))
        if len(reply.arrivals) < 2 or reply.tokens < 2:
            raise SetupError("The reply came in one piece, which shows no speed of decoding.")
        return (reply.tokens - 1) / (reply.arrivals[-1] - reply.arrivals[0])

    def first_token(self) -> float:
        return self._first_token_ms(self._body(self.workload.usual(), 1))

    def crowd(self) -> float:
        crowd = self.workload.crowd(self.workload.batch, next(self._crowds))
        return self._tokens_a_second([self._body(messages, self.workload.reply_tokens) for messages in crowd])

    def text(self, tokens: int) -> float:
        crowd = [self._text_request() for _ in range(self.workload.text_batch)]
        return self._tokens_a_second([self._body(messages, tokens, sampling=TOP_P) for messages in crowd])

    def follow_up(self) -> float:
        self._stream(self._body(first := self.workload.usual(), 1))
        return self._first_token_ms(self._body(self.workload.follow_up(first), 1))

    def large_first_token(self) -> float:
        return self._first_token_ms(self._body(self.workload.large(), 1, large=True))

    def large_pause(self) -> float:
        large, usual = self._body(self.workload.large(), 1, True), self._body(self.workload.usual(), _RUNNING_TOKENS)
        flowing, enough = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as reader:
            running = reader.submit(self._stream, usual, flowing, enough)
            running.add_done_callback(lambda _: flowing.set())
            try:
                flowing.wait()
                self._stream(large)
                outlasted = not running.done()
            finally:
                enough.set()
        arrivals = running.result().arrivals
        if not outlasted:
            raise SetupError("The running reply ended before the large image was taken in.")
        return 1000 * max(later - earlier for earlier, later in pairwise(arrivals))

    @cached_property
    def _text_request(self) -> Callable[[], Messages]:
        def tokens_of(messages: Messages) -> int:
            reported = self._stream(self._body(messages, 1)).prompt_tokens
            return reported or sum(len(message["content"].split()) for message in messages)

        return self.workload.text_requests(tokens_of)

    def _tokens_a_second(self, bodies: list[bytes]) -> float:
        """Each body has a thread and a connection of its own. The clock starts once all the threads have."""
        began: list[float] = []
        gate = threading.Barrier(len(bodies), lambda: began.extend((time.perf_counter(), time.process_time())))

        def gather(body: bytes) -> bytes:
            gate.wait()
            with self._reply(body) as response:
                return response.read()

        with ThreadPoolExecutor(len(bodies)) as clients:
            replies = list(clients.map(gather, bodies))
            seconds, busy = time.perf_counter() - began[0], time.process_time() - began[1]
        if seconds > _NOTICEABLE_SECONDS and busy > _BUSY_CLIENT * seconds:
            self._note("The benchmark's own client was busy most of the time, so the server may be faster than shown.")
        return sum(_read([(seconds, line) for line in reply.splitlines()]).tokens for reply in replies) / seconds

    def _first_token_ms(self, body: bytes) -> float:
        return 1000 * self._stream(body).arrivals[0]

    def _first_model(self) -> str:
        with closing(self._ask("GET", "/models")) as response:
            try:
                return str(json.load(response)["data"][0]["id"])
            except (ValueError, LookupError, TypeError) as error:
                raise SetupError("The server lists no model. Name one with --endpoint-model.") from error

    def _settle_extensions(self) -> Streamed:
        """Asks for vLLM's extensions, and for fewer each time that the server refuses."""
        ladder: list[dict[str, Any]] = [{"ignore_eos": True}, {}]
        more = {"repetition_penalty": 1, "top_k": -1, "return_token_ids": True, "mm_processor_kwargs": {}}
        ladder.insert(0, ladder[0] | more)
        for self._extensions in ladder:
            try:
                reply = self._stream(self._body(self.workload.usual(), 1))
                break
            except RequestError:
                if not self._extensions:
                    raise
        if refused := [name for name in ladder[0] if name not in self._extensions]:
            self._note(f"The server took the requests only without {', '.join(refused)}.")
        if reply.prompt_tokens is None:
            self._note("The server reports no usage, so each event counts as one token.")
        return reply

    def _body(
        self, messages: Messages, tokens: int, large: bool = False, sampling: Mapping[str, Any] = GREEDY
    ) -> bytes:
        def part(given: dict[str, Any]) -> dict[str, Any]:
            if given["type"] == "text":
                return given
            url = f"data:image/jpeg;base64,{base64.b64encode(given['image']).decode()}"
            return {"type": "image_url", "image_url": {"url": url}}

        turns = [m if isinstance(m["content"], str) else m | {"content": [*map(part, m["content"])]} for m in messages]
        body = {"model": self.model, "messages": turns, "max_tokens": tokens, **self._extensions}
        body |= {name: value for name, value in sampling.items() if name != "top_k" or name in body}
        if "mm_processor_kwargs" in body and self.workload.max_pixels and not large:
            body["mm_processor_kwargs"] = {"max_pixels": self.workload.max_pixels}
        return json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()

    def _stream(
        self, body: bytes, flowing: threading.Event | None = None, enough: threading.Event | None = None
    ) -> Streamed:
        lines, began = [], time.perf_counter()
        with self._reply(body) as response:
            for line in response:
                if line.startswith(b"data:"):
                    lines.append((time.perf_counter() - began, line))
                if flowing and len(lines) > 2:
                    flowing.set()
                if enough and enough.is_set():
                    break
        return _read(lines)

    @contextmanager
    def _reply(self, body: bytes) -> Iterator[HTTPResponse]:
        with closing(self._ask("POST", "/chat/completions", body)) as response:
            try:
                yield response
            except (OSError, HTTPException) as error:
                raise SetupError(f"The server's reply broke off: {error!r:.200}") from error

    def _ask(self, method: str, path: str, body: bytes | None = None) -> HTTPResponse:
        try:
            connection = self._kind(self._host, self._port, timeout=_TIMEOUT_SECONDS)
            connection.request(method, self._root + path, body, self._headers | {"connection": "close"})
            response = connection.getresponse()
        except (OSError, HTTPException, ValueError) as error:
            cause = "the key or the address holds a character that HTTP forbids" if type(error) is ValueError else error
            raise SetupError(f"The server cannot be reached: {cause}. Check --endpoint.") from error
        if response.status == 200:
            return response
        with closing(response):
            words = " ".join(response.read(2000).decode(errors="replace").split())[:300]
        kind = RequestError if response.status in (400, 422) else SetupError
        raise kind(f"The server answered {response.status}: {words}{_ADVICE.get(response.status, '')}")


def _read(lines: list[tuple[float, bytes]]) -> Streamed:
    arrivals, usage, pieces = [], dict[str, int](), 0
    try:
        for seconds, line in lines:
            field, _, data = line.partition(b":")
            event = json.loads(data) if field == b"data" and data.strip() != b"[DONE]" else {}
            if "error" in event:
                raise SetupError(f"The server's reply ended with an error: {event['error']!s:.300}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                brings = choice.get("token_ids") or any(value for key, value in delta.items() if key != "role")
                pieces += bool(brings)
                if brings or choice.get("finish_reason"):
                    arrivals.append(seconds)
        if not arrivals:
            raise SetupError("The server's reply is not a stream of OpenAI chat chunks.")
        return Streamed(arrivals, int(usage.get("completion_tokens", pieces)), usage.get("prompt_tokens"))
    except (ValueError, TypeError, AttributeError) as error:
        raise SetupError("The server's reply is not a stream of OpenAI chat chunks.") from error
