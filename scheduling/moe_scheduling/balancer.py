"""The search behind `plan_placement`.

It edits the placement in use, since every expert that changes its rank costs a copy of weights. One edit gives a hot
expert another replica, and the other swaps two experts between the busiest rank and some other. Whether another edit
helps depends only on the placement, not on the earlier edits. So planning again for the same load changes nothing.

A position is the memory for one expert copy on a rank. A rank's load is the sum of its positions' loads.
"""

import numpy as np

# The busiest rank's load is left alone if it is this near the mean, or if a plan would lower it by less.
TOLERANCE = 0.01
# A swap has to lower that load by this part of the mean.
LEAST_GAIN = 0.001
# The price of weights from another node, where those from another rank of the same node cost 1.
REMOTE_PRICE = 4
# Loads become integers up to this, so that sums are exact and every rank finds the same plan.
RESOLUTION = 2**32
VACANT = -1


def balance(load: list[float], start: list[list[int]], new_positions: int, nodes: int) -> list[list[int]]:
    """Each rank's experts, in its positions of `start` and its share of the new ones."""
    positions = [list(experts) for experts in start]
    for _ in range(new_positions):
        min(positions, key=len).append(VACANT)
    search = _Search(load, positions, nodes)
    before = search.max_load()
    while (search.expert_in == VACANT).any():
        search.fill_vacancy()
    while not search.is_level() and (search.move_replica() or search.swap()):
        pass
    if not new_positions and search.max_load() >= before * (1 - TOLERANCE):
        return start
    return [_in_place(old, search.expert_in[search.rank_of == rank].tolist()) for rank, old in enumerate(positions)]


def _in_place(old: list[int], new: list[int]) -> list[int]:
    """`new`, ordered so that the experts it shares with `old` keep their indices."""
    arrivals = (expert for expert in new if expert not in old)
    return [expert if expert in new else next(arrivals) for expert in old]


class _Search:
    """A placement under edit, as flat arrays over all positions."""

    def __init__(self, load: list[float], positions: list[list[int]], nodes: int) -> None:
        self.ranks = len(positions)
        self.load = np.rint(np.array(load) / (max(load) or 1) * RESOLUTION)
        self.mean = self.load.sum() / self.ranks
        self.expert_in = np.array([expert for experts in positions for expert in experts])
        self.rank_of = np.repeat(np.arange(self.ranks), [len(experts) for experts in positions])
        taken = self.expert_in != VACANT
        self.holds = np.zeros((len(load), self.ranks), bool)
        self.holds[self.expert_in[taken], self.rank_of[taken]] = True
        self.copies = self.holds.sum(1)
        on_node = self.holds.reshape(len(load), nodes, -1).any(2).repeat(self.ranks // nodes, 1)
        self.price = np.where(self.holds, 0, np.where(on_node, 1, REMOTE_PRICE))  # [E, ranks]
        self._weigh()

    def _weigh(self) -> None:
        self.share = np.floor(self.load / self.copies)
        self.position_load = np.where(self.expert_in == VACANT, 0, self.share[self.expert_in])
        self.rank_load = np.bincount(self.rank_of, self.position_load, self.ranks)

    def _put(self, expert: int, position: int) -> None:
        rank, old = self.rank_of[position], self.expert_in[position]
        if old != VACANT:
            self.holds[old, rank] = False
            self.copies[old] -= 1
        self.expert_in[position] = expert
        self.holds[expert, rank] = True
        self.copies[expert] += 1

    def max_load(self) -> float:
        return float(self.rank_load.max())

    def is_level(self) -> bool:
        return bool(self.max_load() <= self.mean * (1 + TOLERANCE))

    def fill_vacancy(self) -> None:
        """Replicates the hottest expert that some rank with a vacant position lacks."""
        vacant = np.flatnonzero(self.expert_in == VACANT)
        lacking = ~self.holds[:, self.rank_of[vacant]]
        expert = int(np.where(lacking.any(1), self.share, -1).argmax())
        self._replicate(expert, vacant[lacking[expert]])

    def move_replica(self) -> bool:
        """Gives the hottest expert the position of the least needed replica, if that lowers the larger share."""
        expert = int(np.where(self.copies < self.ranks, self.share, -1).argmax())
        others = self.copies[self.expert_in] - 1
        can_go = (others > 0) & ~self.holds[expert, self.rank_of]
        share_after = np.where(can_go, self.load[self.expert_in] / np.maximum(others, 1), np.inf)
        if share_after.min() >= self.share[expert] * (1 - TOLERANCE):
            return False
        self._replicate(expert, np.flatnonzero(share_after == share_after.min()))
        return True

    def _replicate(self, expert: int, positions: np.ndarray) -> None:
        """Into the cheapest of `positions`, and among those onto the idlest rank."""
        ranks = self.rank_of[positions]
        best = np.lexsort((self.rank_load[ranks] - self.position_load[positions], self.price[expert, ranks]))[0]
        self._put(expert, positions[best])
        self._weigh()

    def swap(self) -> bool:
        """Makes the swap that takes most off the busiest rank for its price, if there is any."""
        busiest = int(self.rank_load.argmax())
        own = np.flatnonzero(self.rank_of == busiest)
        leaving, max_load = self.expert_in[own], self.rank_load[busiest]
        # From here on, rows are the busiest rank's positions and columns are all positions.
        shift = self.position_load[own, None] - self.position_load
        gain = np.minimum(shift, max_load - self.rank_load[self.rank_of] - shift)
        twice = self.holds[leaving][:, self.rank_of] | self.holds[self.expert_in, busiest]
        allowed = (gain > self.mean * LEAST_GAIN) & ~twice
        if not allowed.any():
            return False
        price = self.price[leaving][:, self.rank_of] - self.price[leaving, busiest, None]
        price += self.price[self.expert_in, busiest] - self.price[self.expert_in, self.rank_of]
        worth = np.minimum(gain, max_load - self.mean) / (1 + np.maximum(price, 0))
        row, position = divmod(int(np.where(allowed, worth, 0).argmax()), len(self.expert_in))
        self._put(int(self.expert_in[position]), own[row])
        self._put(int(leaving[row]), position)
        self._weigh()
        return True
