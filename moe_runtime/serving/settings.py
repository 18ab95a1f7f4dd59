"""The options of `serve`. It imports nothing heavy, since the command's help reads its defaults."""

from dataclasses import dataclass

RECOVERIES = "in-place", "restart"


@dataclass(frozen=True)
class ServerSettings:
    model: str
    ranks: int = 1
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    address: str | None = None
    min_ranks: int | None = None
    max_batch: int = 32
    max_queue: int = 256
    max_length: int | None = None
    max_body_bytes: int = 1 << 20
    timeout: float = 60.0
    step_timeout: float = 300.0
    rebalance_every: float | None = None
    spare_slots: int = 0
    grace: float = 20.0
    prefill_tokens: int = 2048
    graphs: bool = True
    recovery: str = "in-place"
