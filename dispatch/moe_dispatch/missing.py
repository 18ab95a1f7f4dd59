"""The word of host memory in which barriers name the ranks that they have given up on."""

from collections.abc import Sequence

from moe_kernels.checks import Fault
from moe_kernels.peer_layout import MOST_RANKS

_BROKEN_OFF = 1 << MOST_RANKS  # no rank's bit


class MissingRanks(Fault):
    """For `PhaseEnd.missing`. It is never cleared, since barriers that the device has yet to run have to see it too."""

    def break_off(self) -> None:
        """Makes a barrier that is waiting give up. Any thread may call it, and it does not touch the device."""
        self._view[0] = self._view[0] or _BROKEN_OFF

    def describe(self, ranks: Sequence[int]) -> str:
        """For `Communicator.fail`. `ranks` are those that meet at the barriers."""
        if (mask := self._view[0]) == _BROKEN_OFF:
            return ": the group's exchanges were broken off"
        *others, last = (str(rank) for bit, rank in enumerate(ranks) if mask >> bit & 1)
        return f": nothing came from rank{'s' * bool(others)} {', '.join([*others, last])}"
