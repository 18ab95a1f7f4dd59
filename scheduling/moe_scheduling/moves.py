"""The copies of weights that turn one placement into another."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moe_scheduling.placement import Placement


class Move(NamedTuple):
    from_rank: int
    from_index: int
    to_rank: int
    to_index: int


def moves_between(old: Placement, new: Placement, nodes: Sequence[int]) -> list[Move]:
    """A move for each position whose expert changes. Its source is the nearest copy, on the rank that has sent least.

    `nodes` has each rank's node.
    """
    copies, moves = old.copies(), []
    sent: Counter[int] = Counter()
    for rank, (before, after) in enumerate(zip(old.experts_by_rank, new.experts_by_rank, strict=True)):
        for index, expert in enumerate(after):
            if before[index] != expert:
                costs = [(nodes[r] != nodes[rank], r != rank, sent[r], r, i) for r, i in copies[expert]]
                *_, source, source_index = min(costs)
                sent[source] += source != rank
                moves.append(Move(source, source_index, rank, index))
    return moves
