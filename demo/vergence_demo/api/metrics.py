"""Prometheus metrics. Those of the engine count the page's requests as well as the API's."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from vergence import Reply

from ..host import Host
from ..request_log import CLIENT_LEFT, Entry
from .intake import Intake

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, host: Host, intake: Intake) -> None:
        self._host, self._intake = host, intake
        self.registry = registry = CollectorRegistry()
        self._replies = Counter("vergence_replies", "Replies, by how they ended", ["reason"], registry=registry)
        self._tokens = Counter("vergence_tokens", "Tokens of finished replies", ["kind"], registry=registry)
        drafts = Counter("vergence_draft_tokens", "Drafted tokens that were checked", ["fate"], registry=registry)
        self._accepted, self._rejected = map(drafts.labels, ("accepted", "rejected"))
        self._first = Histogram("vergence_first_token_seconds", "From the queue", buckets=_SECONDS, registry=registry)
        self._whole = Histogram("vergence_reply_seconds", "From the queue", buckets=_SECONDS, registry=registry)
        self._prepared = Histogram(
            "vergence_prepare_seconds", "From a whole body to the queue", buckets=_SECONDS, registry=registry
        )
        self._responses = Counter("vergence_responses", "API requests that ended", ["status"], registry=registry)
        self._refusals = Counter("vergence_refusals", "Requests that were turned away", ["reason"], registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)
        host.engine.observe(self._count_reply)
        host.observers.append(lambda engine: engine.observe(self._count_reply))

    def collect(self) -> Iterator[Metric]:
        stats, memory = self._host.engine.stats(), self._host.engine.host_memory
        requests = {
            "receiving": self._intake.bodies.arriving,
            "preparing": len(self._intake.parsing) + stats.preparing,
            "waiting": self._host.waiting + stats.waiting,
            "running": stats.running,
        }
        for name, text, states in (
            ("requests", "Open requests", requests),
            ("kv_blocks", "Blocks of the KV cache", stats.kv_blocks),
            ("host_memory_bytes", "Of --host-memory", {"used": memory.used, "free": max(0, memory.size - memory.used)}),
        ):
            gauge = GaugeMetricFamily(f"vergence_{name}", text, labels=["state"])
            for state, count in states.items():
                gauge.add_metric([state], count)
            yield gauge
        yield GaugeMetricFamily("vergence_host_memory_waiting", "Requests that wait for it", memory.waiting)
        yield GaugeMetricFamily(
            "vergence_encoder_cache_tokens", "Image tokens kept encoded", stats.encoder_cache_tokens
        )
        for name, text, count in (
            ("preemptions", "Requests sent back to the queue for lack of blocks", stats.preemptions),
            ("encoded_views", "Pictures and tiles that the encoder ran on", stats.encoded_views),
            ("failed_requests", "Accepted requests that failed", stats.failed_requests),
            ("restarts", "Recoveries from a failed step or rank", stats.restarts),
        ):
            yield CounterMetricFamily(f"vergence_{name}", text, count)

    def count_request(self, entry: Entry) -> None:
        self._responses.labels(entry.status).inc()
        if entry.error and entry.status not in (CLIENT_LEFT, 500):
            self.count_refusal(entry.error)
        if "prepared" in entry.seconds:
            self._prepared.observe(entry.seconds["prepared"] - entry.seconds["received"])

    def count_refusal(self, reason: str) -> None:
        self._refusals.labels(reason).inc()

    def _count_reply(self, reply: Reply) -> None:
        self._replies.labels(reply.finish_reason).inc()
        if reply.token_ids:
            self._first.observe(reply.first_token_seconds)
            self._whole.observe(reply.seconds)
            self._tokens.labels("prompt").inc(len(reply.prompt_token_ids))
            self._tokens.labels("image").inc(reply.image_tokens)
            self._tokens.labels("cached").inc(reply.cached_tokens)
            self._tokens.labels("generated").inc(len(reply.token_ids))
            self._accepted.inc(reply.accepted_draft_tokens)
            self._rejected.inc(reply.rejected_draft_tokens)
