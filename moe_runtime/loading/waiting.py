"""Lets the ranks of a group take very different times to read a model."""

import contextlib
import time
import weakref
from collections.abc import Iterator, MutableMapping

import torch
import torch.distributed as dist

from moe_dispatch.communicator import Communicator, PeerError, together

_READING_SECONDS = 3600.0  # how much longer one rank's download and reading may take than another's
_POLL_SECONDS = 0.05
_barriers: MutableMapping[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def _has_own_time_limit(group: dist.ProcessGroup) -> bool:
    """NCCL ends the process when an exchange outlasts the group's timeout. Over gloo each exchange can have its own."""
    return "cpu:" not in dist.get_backend_config(group)


def _barrier_at_store(group: dist.ProcessGroup) -> None:
    """Waits for all ranks without an exchange."""
    store, deadline = dist.distributed_c10d._get_process_group_store(group), time.monotonic() + _READING_SECONDS
    _barriers[group] = number = _barriers.get(group, 0) + 1
    keys = [f"moe_runtime/loaded/{number}/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], "1")
    while not store.check(keys):
        if time.monotonic() > deadline and (late := [rank for rank, key in enumerate(keys) if not store.check([key])]):
            raise PeerError(f"rank {late[0]} is gone, or did not load the model within {_READING_SECONDS:g} s")
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def loading_together(group: dist.ProcessGroup | None, device: torch.device) -> Iterator[None]:
    """All ranks leave the block together, whatever the group's timeout. If it raises on one, it raises on all."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if group is not None and _has_own_time_limit(group):
        _barrier_at_store(group)
    with together(None if group is None else Communicator(group, _READING_SECONDS), device, "load the model"):
        if failure:
            raise failure
