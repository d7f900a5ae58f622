"""What /metrics shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "By how they ended.", "model", "outcome")
        self.errors = self._counter("errors", "Replies with an error status.", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens read.", "model")
        self.generated_tokens = self._counter("generation_tokens", "Tokens written.", "model")
        self.queued = self._gauge("queue_size", "Completions and tasks that wait or run.")
        self.pages_used = self._gauge("kv_pages_used", "KV cache pages in use.", "model")
        self.pages = self._gauge("kv_pages", "KV cache pages in all.", "model")
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "With the wait in the queue."
        )
        self.duration = self._histogram("request_duration_seconds", "Of those that finished.")

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(name, about, labels, namespace="strop", registry=self.registry)

    def _gauge(self, name: str, about: str, *labels: str) -> Gauge:
        return Gauge(name, about, labels, namespace="strop", registry=self.registry)

    def _histogram(self, name: str, about: str) -> Histogram:
        return Histogram(
            name, about, ["model"], namespace="strop", registry=self.registry, buckets=_SECONDS
        )
