"""Which rank holds which expert."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Placement:
    experts_by_rank: list[list[int]]  # a rank stores its experts in this order

    def copies(self) -> list[list[tuple[int, int]]]:
        """For each expert, the rank and the index there of each of its copies."""
        found = defaultdict(list)
        for rank, experts in enumerate(self.experts_by_rank):
            for index, expert in enumerate(experts):
                found[expert].append((rank, index))
        return [found[expert] for expert in range(len(found))]

    def experts_per_rank(self, shared: int) -> int:
        """The most that a rank has, with a shared expert's pieces after its own."""
        return max(map(len, self.experts_by_rank)) + shared

    def address_table(self, rank: int, shared: int) -> list[list[int]]:
        """What `address_slots` takes on `rank`. Its shape depends only on the numbers of experts and ranks."""
        each, ranks = self.experts_per_rank(shared), len(self.experts_by_rank)
        pieces = [[(rank, len(self.experts_by_rank[rank]) + piece)] for piece in range(shared)]
        return [
            [len(copies), *(owner * each + index for owner, index in copies), *[-1] * (ranks - len(copies))]
            for copies in self.copies() + pieces
        ]


def even_placement(experts: int, ranks: int) -> Placement:
    """Consecutive experts on each rank; the first `experts % ranks` ranks get one more."""
    share, extra = divmod(experts, ranks)
    starts = [rank * share + min(rank, extra) for rank in range(ranks + 1)]
    return Placement([list(range(starts[rank], starts[rank + 1])) for rank in range(ranks)])


def chunk_of(size: int, chunks: int, index: int) -> range:
    """The indices that a DTensor's shard has: as `torch.chunk` cuts, with empty shards at the end."""
    step = -(-size // chunks)
    return range(size)[index * step : (index + 1) * step]


def resolve_placement(
    placement: Any, experts: int, ranks: int, name: str = "placement", replicas: bool = False
) -> Placement:
    """A checked placement from None, a list of expert ids for each rank, or an object with `experts_by_rank`."""
    if placement is None:
        return even_placement(experts, ranks)
    lists = getattr(placement, "experts_by_rank", placement)
    if not isinstance(lists, list | tuple) or not all(isinstance(ids, list | tuple | range) for ids in lists):
        raise TypeError(f"{name} is {placement!r}; it must hold a list of expert ids for each rank")
    if len(lists) != ranks:
        raise ValueError(f"{name} lists {len(lists)} ranks; it must list the group's {ranks}")
    for rank, ids in enumerate(lists):
        for expert in ids:
            if not isinstance(expert, int) or not 0 <= expert < experts:
                raise ValueError(f"{name} names expert {expert!r}; ids must be integers from 0 to {experts - 1}")
        if len(set(ids)) < len(ids):
            raise ValueError(f"{name} gives rank {rank} the experts {ids}; a rank may hold each only once")
    times = Counter(expert for ids in lists for expert in ids)
    for expert in range(experts):
        if not times[expert] or (times[expert] > 1 and not replicas):
            allowed = "at least once" if replicas else "once"
            raise ValueError(f"{name} names expert {expert} {times[expert]} times; it must name each expert {allowed}")
    return Placement([list(ids) for ids in lists])
