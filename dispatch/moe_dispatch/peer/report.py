"""The word in which a barrier reports an error: see `PhaseEnd.report`."""

from collections.abc import Sequence

from moe_dispatch.communicator import PeerError, refusal
from moe_kernels.peer_layout import Flag


def report_of(flags: int, rank: int) -> int:
    return int(flags) << 40 | rank << 32


def clash() -> PeerError:
    return PeerError("a call above max_tokens on one rank met a captured or masked one on another, which cannot follow")


def error_of(report: int, ranks: Sequence[int], max_rows: int | None) -> Exception:
    """`ranks` are those that meet at the barrier."""
    flags, rank, rows = report >> 40, ranks[report >> 32 & 255], report & 0x7FFFFFFF
    if flags & Flag.CLASH:
        return clash()
    if flags & Flag.OVER_CAPACITY:
        is_limit = max_rows and rows > max_rows
        why = f"max_rows allows {max_rows}" if is_limit else "its masked call has no capacity for them"
        return ValueError(f"the experts of rank {rank} got {rows} rows; {why}. That call's results are NaN")
    if flags & Flag.ABANDONED:
        return PeerError(f"rank {rank} failed before it replied; the error raised there says why")
    return refusal(rank)
