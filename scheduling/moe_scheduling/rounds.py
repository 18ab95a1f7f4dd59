"""Orders deliveries between ranks so that each rank holds at most one outgoing and one incoming message at a time."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Delivery(NamedTuple):
    item: Hashable
    sender: int
    receiver: int


def plan_rounds(holders: Mapping[Item, Sequence[int]], wanted: Sequence[tuple[Item, int]]) -> list[list[Delivery]]:
    """In a round a rank sends once and receives once at most. `wanted` pairs an item with a rank that needs it.

    A rank that holds an item delivers it to itself. Otherwise the holder that has sent the least does.
    """
    rounds: list[list[Delivery]] = []
    sent: Counter[int] = Counter()
    sending: defaultdict[int, int] = defaultdict(int)  # a bit for each round in which the rank does
    receiving: defaultdict[int, int] = defaultdict(int)
    for item, receiver in wanted:
        sender = receiver if receiver in holders[item] else min(holders[item], key=sent.__getitem__)
        taken = sending[sender] | receiving[receiver]
        first_free = ~taken & (taken + 1)
        sending[sender] |= first_free
        receiving[receiver] |= first_free
        sent[sender] += 1
        if first_free.bit_length() > len(rounds):
            rounds.append([])
        rounds[first_free.bit_length() - 1].append(Delivery(item, sender, receiver))
    return rounds
