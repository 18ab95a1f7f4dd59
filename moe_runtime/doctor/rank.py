"""One rank's part in the examination."""

import time
from typing import Any, NamedTuple

import torch

from moe_dispatch.ep_group import EPGroup
from moe_dispatch.hierarchical.routes import Routes
from moe_dispatch.topology import Topology
from moe_runtime.doctor.machine import Machine, describe, sent_bytes
from moe_runtime.testing.conformance import conform
from moe_runtime.testing.subject import Subject

_TIMEOUT, _SMALL_BYTES, _SMALL_REPEATS, _LARGE_REPEATS = 120.0, 256, 50, 10


class Link(NamedTuple):
    """One rank's measurement of all-to-alls with some of the others."""

    seconds: float  # for a small one
    large_seconds: float
    large_bytes: int  # that this rank sends in a large one
    interface: str  # that sent the most meanwhile
    through_interface: float  # its bytes, for each that this rank sent
    through_rdma: float  # the same, for the RDMA ports


class DoctorRank:
    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device, self._ep_group = group, device, EPGroup.of(group, _TIMEOUT)

    def describe(self) -> tuple[Machine, Topology]:
        return describe(self._device), self._ep_group.topology(self._device)

    def time_links(self, between_nodes: bool) -> Link:
        """To the other ranks of its node, or to its relays on the other nodes."""
        communicator = self._ep_group.communicator
        routes = Routes(self._ep_group.topology(self._device).nodes, communicator.rank)
        partners = (routes.relays, routes.sources) if between_nodes else (routes.neighbours,) * 2
        sent, received = (
            [int(r in ranks and r != communicator.rank) for r in range(communicator.size)] for ranks in partners
        )
        most_partners = len(routes.members) if between_nodes else max(map(len, routes.members))
        large = (256 << 20 if self._device.type == "cuda" else 4 << 20) // (most_partners - 1) // 256 * 256
        seconds = self._seconds(sent, received, _SMALL_BYTES, _SMALL_REPEATS)
        (interfaces, rdma), total = sent_bytes(), max((1 + _LARGE_REPEATS) * large * sum(sent), 1)
        large_seconds = self._seconds(sent, received, large, _LARGE_REPEATS)
        interfaces_after, rdma_after = sent_bytes()
        grown, name = max((count - interfaces.get(name, count), name) for name, count in interfaces_after.items())
        return Link(seconds, large_seconds, large * sum(sent), name, grown / total, (rdma_after - rdma) / total)

    def unavailable(self, dispatcher: str) -> str | None:
        """Why these ranks cannot use a transport. All ranks raise these errors together."""
        try:
            self._warm_layer(dispatcher)
        except (ValueError, ImportError) as reason:
            return str(reason)
        return None

    def automatic(self) -> str:
        return self._warm_layer("auto").dispatcher

    def conform(self, dispatcher: str) -> None:
        conform(self._group, self._device, dispatcher)

    def _warm_layer(self, dispatcher: str) -> Any:
        subject = Subject(self._group, self._device, dispatcher)
        layer = subject.layer(subject.weights())
        layer.warmup()
        return layer

    def _seconds(self, sent: list[int], received: list[int], nbytes: int, repeats: int) -> float:
        """The mean of some all-to-alls, after one that connects the ranks."""
        communicator = self._ep_group.communicator
        outbox, inbox = (
            torch.zeros(sum(rows), nbytes, dtype=torch.uint8, device=self._device) for rows in (sent, received)
        )
        for count in (1, repeats):
            communicator.gather(None, self._device)
            start = time.perf_counter()
            for _ in range(count):
                communicator.all_to_all(inbox, outbox, received, sent)
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            seconds = (time.perf_counter() - start) / count
        return seconds
