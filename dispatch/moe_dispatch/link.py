"""All-to-all over a process group, with a time limit."""

import json
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_dispatch.watchdog import Watchdog

_SETTINGS_BYTES = 1024


class PeerError(RuntimeError):
    """Another rank refused its input, died or did not answer in time."""


class Link:
    """A process group as the transports use it. After a failure it is unusable, like the group."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.failure: PeerError | None = None
        self._group, self._timeout = group, timeout
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._watchdog: Watchdog | None = None

    def check_device(self, device: torch.device) -> None:
        if device.type not in self._backends:
            raise ValueError(f"the experts are on {device}; the group carries only {' and '.join(self._backends)}")
        if self._backends[device.type] == "nccl" and self._watchdog is None:
            nccl: Any = self._group._get_backend(device)
            self._watchdog = Watchdog(
                device, self._timeout, weakref.WeakMethod(self._abort), lambda: nccl.get_error().name != "SUCCESS"
            )

    def _fail(self, detail: str = "") -> PeerError:
        message = f"a peer of rank {self.rank} is gone, or did not answer within {self._timeout:g} s{detail}"
        self.failure = self.failure or PeerError(message)
        return self.failure

    def _abort(self) -> None:
        self._fail()
        self._group.abort()  # ends NCCL's kernels, and so any wait for the device

    def all_to_all(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> None:
        """Sends `sent[r]` rows of `outbox` to rank r. On NCCL the host does not wait."""
        if self.failure:
            raise self.failure
        try:
            if self._watchdog and self._backends[inbox.device.type] == "nccl":
                with self._watchdog.watching():
                    dist.all_to_all_single(inbox, outbox, received, sent, self._group)
            else:
                options = dist.AllToAllOptions()
                options.timeout = timedelta(seconds=self._timeout)
                self._group.alltoall_base(inbox, outbox, received, sent, options).wait(options.timeout)
        except RuntimeError as error:
            raise self._fail(f": {error}") from error

    def exchange_lists(self, rows: Tensor) -> list[list[list[int]]]:
        """Sends row r to rank r, and waits. Returns the rows sent and the rows received."""
        both = torch.stack([rows, torch.zeros_like(rows)])
        self.all_to_all(both[1], both[0], [1] * self.size, [1] * self.size)
        lists = both.tolist()
        if self.failure:
            raise self.failure
        return lists

    def agree(self, settings: dict[str, Any], device: torch.device) -> None:
        """Raises on every rank unless all have the same settings."""
        if "cpu" in self._backends:
            device = torch.device("cpu")
        elif device.type not in self._backends:
            device = torch.device("cuda", torch.cuda.current_device())
        self.check_device(device)
        text = list(json.dumps(settings).encode().ljust(_SETTINGS_BYTES))
        _, texts = self.exchange_lists(torch.tensor([text] * self.size, dtype=torch.uint8, device=device))
        first, *others = (json.loads(bytes(text)) for text in texts)
        for rank, other in enumerate(others, 1):
            for field in {**first, **other}:
                if first.get(field) != other.get(field):
                    raise ValueError(
                        f"{field} is {first.get(field)!r} on rank 0 and {other.get(field)!r} on rank {rank}; "
                        "it must be the same on every rank of the group"
                    )


# A model's layers share one link, so one watchdog thread, and all of them learn of a failure.
_links: weakref.WeakValueDictionary[tuple[int, float], Link] = weakref.WeakValueDictionary()


def link_to(group: dist.ProcessGroup, timeout: float) -> Link:
    link = Link(group, timeout)
    return _links.setdefault((id(group), timeout), link)
