"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"moe_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.latency = seconds("request", "From a sequence's acceptance to its last token")
        self.first_token = seconds("first_token", "From a sequence's acceptance to its first token")
        self.waiting = Gauge("moe_waiting_sequences", "In the queue", registry=registry)
        self.running = Gauge("moe_running_sequences", "In the ranks' batches", registry=registry)
        self.ranks = Gauge("moe_ranks", "That are serving; 0 during a recovery", registry=registry)
        self.tokens = Counter("moe_generated_tokens", "New tokens", registry=registry)
        self.non_finite = Counter("moe_non_finite_sequences", "Ended by NaN or infinite logits", registry=registry)
        self.recoveries = Counter("moe_recoveries", "Failures of a rank", registry=registry)
        self.restarts = Counter("moe_restarts", "Failures after which all ranks started anew", registry=registry)
        self._prefilled = Counter("moe_prefilled_tokens", "Also a second time, after a fault", registry=registry)
        self._replayed = Counter("moe_replayed_steps", "From CUDA graphs, on all ranks together", registry=registry)
        self._rebalances = Counter("moe_rebalances", "Of all layers together", registry=registry)
        self._rows = Counter("moe_expert_rows", "That each expert has computed", ["layer", "expert"], registry=registry)

    def count(self, prefilled_tokens: int, replayed_steps: int, loads: list[list[int]], rebalances: int) -> None:
        """What a rank has done since it last said."""
        self._prefilled.inc(prefilled_tokens)
        self._replayed.inc(replayed_steps)
        self._rebalances.inc(rebalances)
        for layer, load in enumerate(loads):
            for expert, rows in enumerate(load):
                self._rows.labels(layer, expert).inc(rows)
