"""Which rank takes whose tokens into a node."""

from collections.abc import Sequence


class Routes:
    """A rank's tokens enter a node through their *relay*: the rank there with the same index within its node.

    On a smaller node the indices wrap around. On its own node a rank is its own relay.
    """

    def __init__(self, nodes: Sequence[int], rank: int) -> None:
        """`nodes` has each rank's, numbered from 0. A node's ranks need not be consecutive."""
        ranks = range(len(nodes))
        self.members = [[other for other in ranks if nodes[other] == node] for node in range(max(nodes) + 1)]
        self._index = [self.members[nodes[other]].index(other) for other in ranks]
        self.node, self.index = nodes[rank], self._index[rank]
        self.neighbours = self.members[self.node]  # this rank is one of them
        self.relays = sorted(self.relay_of(rank, node) for node in range(len(self.members)))
        self.sources = [other for other in ranks if self.relay_of(other, self.node) == rank]
        self.relay_indices = [self.relays.index(self.relay_of(rank, node)) for node in nodes]  # by destination rank

    def relay_of(self, rank: int, node: int) -> int:
        return self.members[node][self._index[rank] % len(self.members[node])]

    def most_sources(self, node: int) -> int:
        """The most ranks for which one rank of that node relays. Its first has that many."""
        return sum(-(-len(others) // len(self.members[node])) for others in self.members)
