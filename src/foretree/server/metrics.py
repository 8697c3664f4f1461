"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foretree.runtime.request.results import Chunk

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
TOTALS = {
    "prompt_tokens": "Tokens of prompts",
    "reused_tokens": "Tokens of prompts that were found in the cache",
    "rounds": "Passes of the target that emitted tokens",
    "drafted": "Guesses that the target checked",
    "accepted": "Guesses that were right",
    "drafter_failures": "Drafters that failed, and were dismissed from a request",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "foretree_requests", "Requests to generate; 499 if the client left", ["status"], registry=registry
        )
        self.in_flight = Gauge("foretree_sequences", "Sequences that run or wait", registry=registry)
        self.generated = Counter("foretree_generated_tokens", "Tokens of output", registry=registry)
        self._totals = {name: Counter(f"foretree_{name}", text, registry=registry) for name, text in TOTALS.items()}
        self._first = Histogram(
            "foretree_first_token_seconds", "Time to a first token", buckets=SECONDS, registry=registry
        )
        self._whole = Histogram("foretree_sequence_seconds", "Time to a last token", buckets=SECONDS, registry=registry)

    def count(self, chunk: Chunk) -> None:
        self.generated.inc(len(chunk.tokens))
        if chunk.finish_reason:
            for name, total in self._totals.items():
                total.inc(getattr(chunk.stats, name))
            self._first.observe(chunk.stats.first_token_seconds)
            self._whole.observe(chunk.stats.seconds)
