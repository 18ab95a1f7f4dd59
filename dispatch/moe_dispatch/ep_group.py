"""What the layers of a model share on an expert-parallel group."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch.distributed import ProcessGroup

from moe_dispatch.communicator import Communicator
from moe_dispatch.missing import MissingRanks
from moe_dispatch.topology import Topology, discover_topology

Made = TypeVar("Made")

_in_use: weakref.WeakValueDictionary[tuple[int, float], "EPGroup"] = weakref.WeakValueDictionary()
_resources: weakref.WeakKeyDictionary[ProcessGroup, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class EPGroup:
    """Owns a process group's communicator, its topology and the transports' buffers.

    All of a model's layers hold the same one, so there is one watchdog thread and all learn of a failure. After a
    failure it is unusable, like the process group: a new process group gets a new one, with new buffers.
    """

    def __init__(self, group: ProcessGroup, timeout: float) -> None:
        self.communicator = Communicator(group, timeout)
        # The ranks make these together. They last as long as the process group, since ranks drop their layers at
        # different moments: some would make a buffer again, and some not.
        self._resources = _resources.setdefault(group, {})
        # Threads take turns with whole calls, so that no exchange is mixed with another's on the way.
        self.lock = self._resources.setdefault("lock", threading.RLock())
        self.layer_numbers = self._resources.setdefault("layer numbers", itertools.count())

    @classmethod
    def of(cls, group: ProcessGroup, timeout: float) -> "EPGroup":
        """The one that other layers on this process group and with this timeout hold, or else a new one."""
        return _in_use.get((id(group), timeout)) or _in_use.setdefault((id(group), timeout), cls(group, timeout))

    def shared(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """A buffer or other resource that all ranks make together, once. It may not refer to the process group."""
        if key not in self._resources:
            self._resources[key] = make()
        return self._resources[key]

    def new_missing_ranks(self, device: torch.device) -> MissingRanks:
        """For the barriers of a buffer, so that `break_off` reaches them."""
        made: list[MissingRanks] = self.shared(MissingRanks, list)
        made.append(MissingRanks(device))
        return made[-1]

    def topology(self, device: torch.device) -> Topology:
        """All ranks call it together."""
        return self.shared((Topology, device), lambda: discover_topology(self.communicator, device))


def break_off(group: ProcessGroup) -> None:
    """Refuses further exchanges, and ends this rank's waits in shared memory, as aborting the group does not."""
    for ep_group in list(_in_use.values()):
        if (communicator := ep_group.communicator).group is group:
            communicator.fail()
    for missing in _resources.get(group, {}).get(MissingRanks, ()):
        missing.break_off()
