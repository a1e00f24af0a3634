"""Collects the Prometheus metrics that `/metrics` reports. With several workers, any one of them reports for all."""

import os
from functools import cache

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

from ti_loader.registry import Registry
from ti_loader.registry.registry import reader_of
from ti_loader.serving.settings import METRICS_VARIABLE

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST
_SECONDS = (0.0005, 0.001, 0.0025, *prometheus.Histogram.DEFAULT_BUCKETS)


class Metrics:
    """The counters and timers of one worker. No label names a tenant, because every key may read them."""

    def __init__(self, registry: Registry) -> None:
        self._reader, self._stale_seen = reader_of(registry)[0], 0
        self._collected = own = prometheus.CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"ti_loader_{name}", text, labels, registry=own)

        def seconds(name: str, text: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"ti_loader_{name}_seconds", text, buckets=_SECONDS, registry=own)

        self.answered = cache(counter("requests", "Requests answered", "status").labels)
        self._hits = cache(counter("cache_hits", "Embeddings and windows that were in memory", "cache").labels)
        self._misses = cache(counter("cache_misses", "Embeddings and windows that were not", "cache").labels)
        self._stale = counter("stale_answers", "References resolved from an old record, as the store did not answer")
        self.request_seconds = seconds("request", "Time to answer a request")
        self.registry_seconds = seconds("registry", "Time to get the embeddings that were not in memory")
        self.encoder_seconds = seconds("encoder", "Time in the encoders, for each batch")
        self.batch_size = prometheus.Summary("ti_loader_batch_size", "Size of each request's batch", registry=own)
        self.queue_length = prometheus.Gauge(
            "ti_loader_queue_length", "Requests not yet encoded", registry=own, multiprocess_mode="livesum"
        )
        for name in ("embeddings", "results"):
            self._hits(name), self._misses(name)  # So they are reported from the start.
        if METRICS_VARIABLE in os.environ:
            self._collected = prometheus.CollectorRegistry()
            MultiProcessCollector(self._collected)  # type: ignore[no-untyped-call]

    def looked_up(self, hits: int, misses: int, cache: str = "embeddings") -> None:
        """Count hits and misses in the named cache."""
        if hits:
            self._hits(cache).inc(hits)
        if misses:
            self._misses(cache).inc(misses)

    def count_stale(self) -> None:
        """Add to the counter of stale answers those that the registry has given since the last call."""
        total = self._reader.stale_answers
        self._stale.inc(total - self._stale_seen)
        self._stale_seen = total

    def text(self) -> bytes:
        self.count_stale()
        return prometheus.generate_latest(self._collected)
