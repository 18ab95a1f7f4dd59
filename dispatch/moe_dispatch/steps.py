"""Compares the ranks' tags over the process group, for the transports whose own kernels do not.

An all-to-all whose sizes differ between the ranks ends the process on gloo, and may hang on NCCL. So a header, which
has the same size whatever follows, goes ahead of it.
"""

from collections.abc import Callable, Sequence
from enum import IntFlag

import torch
from torch import Tensor

from moe_dispatch.communicator import PeerError, refusal
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.interface import Outgoing
from moe_dispatch.tags import Mismatch
from moe_kernels.backend import group_kernels_for
from moe_kernels.launch_cache import mark_not_replayable
from moe_kernels.peer_layout import SEQUENCE_BITS, TagCheck
from moe_scheduling.workspace import Arena

_HEADER_WORDS = 4  # the tag, the flags, and two sizes


class Says(IntFlag):
    """A header's flags, as in `Outgoing`."""

    MORE = 1
    REFUSED = 2
    OVERLAPPED = 4
    OVERSIZE = 8  # it has more tokens than the transport's own memory holds


class StepCheck:
    """One layer's means to compare tags. All layers on the process group share the record of a mismatch."""

    def __init__(self, ep_group: EPGroup, device: torch.device) -> None:
        self.communicator = communicator = ep_group.communicator
        self.device = device = communicator.device_near(device)
        self.mismatch = ep_group.shared((Mismatch, device), lambda: Mismatch(communicator.size, device))
        communicator.mismatches[device] = self.mismatch
        self.host_waits = not communicator.is_nccl(device)  # in every all-to-all, so it may as well read the tags
        self._no_rows = torch.empty(0, 8, dtype=torch.bfloat16, device=device)
        self._no_slots = torch.empty(0, 1, dtype=torch.int32, device=device)

    def failure(self) -> PeerError | None:
        """The communicator's failure, if any. A mismatch fails the communicator too."""
        return self.communicator.fail() if self.mismatch else self.communicator.failure

    def compare(self, tags: Tensor) -> None:
        """Records on the device if the ranks' tags differ."""
        check = TagCheck(tags, self.mismatch.words)
        group_kernels_for(self.device).sum_rows(self._no_rows, self._no_slots, self._no_rows, check)


class Unanswered:
    """The exchanges of all layers on a process group that have not begun to send their replies, oldest first."""

    def __init__(self) -> None:
        self._tickets: list[object] = []  # each stands for an exchange, and holds none of its memory

    def add(self, ticket: object) -> None:
        self._tickets.append(ticket)

    def remove(self, ticket: object) -> int:
        """Returns how many of the others began after it."""
        index = self._tickets.index(ticket)
        del self._tickets[index]
        return len(self._tickets) - index


def nan_on_mismatch(tags: Tensor, results: Tensor) -> None:
    """Makes the results NaN if the ranks' tags differ: the host learns of that only later."""
    results.masked_fill_((tags != tags[0]).any(), torch.nan)


class Header:
    """Sends each rank a header at once. The host reads the others' if it `waits` anyway, and else the device does.

    `outgoing` gives the sequence number, and with `says` the flags. Each of `sizes` has a number for each rank.
    With an `arena` on the check's device, a header that the host does not read can be part of a warm call. The kernel
    `write_headers` then writes it, with any `status`.
    """

    def __init__(
        self,
        check: StepCheck,
        tag: int,
        outgoing: Outgoing | None = None,
        sizes: Sequence[Tensor] = (),
        *,
        waits: bool = False,
        overlapped: bool = False,
        says: int = 0,
        status: tuple[Tensor, Tensor, int] | None = None,
        arena: Arena | None = None,
    ) -> None:
        if failure := check.failure():
            raise failure
        ranks, self._check, self._is_read = check.communicator.size, check, waits or check.host_waits
        shape, sequence = (2, ranks, _HEADER_WORDS), outgoing._sequence if outgoing else None
        self._both = (
            arena.rows(shape, torch.int64) if arena else torch.empty(shape, dtype=torch.int64, device=check.device)
        )
        if self._is_read or sizes or not arena:
            mark_not_replayable()
        sent, received = self._both
        tags, flags, *columns = sent.unbind(1)
        if arena:
            group_kernels_for(check.device).write_headers(sent, tag, status)
        else:
            sent.fill_(tag)
        if self._is_read:
            flags.fill_(outgoing.more + 2 * outgoing.refused + 4 * outgoing.overlapped + says if outgoing else 0)
        if sequence is not None:
            tags += sequence.to(check.device) & (1 << SEQUENCE_BITS) - 1
        for column, size in zip(columns, sizes, strict=False):
            column.copy_(size)
        self._columns: list[list[list[int]]] = []  # as sent and as received, once the host has read them
        self._wait: Callable[[], None] | None
        self._wait = check.communicator.start(received, sent, [1] * ranks, [1] * ranks, overlapped)
        if not overlapped:
            self.finish()

    def finish(self) -> None:
        """Compares the tags, once."""
        wait, check, self._wait = self._wait, self._check, None
        if wait is None:
            return
        wait()
        if not self._is_read:
            return check.compare(self._both[1, :, 0])
        self._columns = self._both.mT.tolist()
        if not check.communicator.failure and len(set(tags := self._columns[1][0])) > 1:
            check.mismatch.record(tags)
        if failure := check.failure():
            raise failure

    def nan_on_mismatch(self, results: Tensor) -> None:
        if not self._is_read:
            mark_not_replayable()
            nan_on_mismatch(self._both[1, :, 0], results)

    @property
    def received(self) -> Tensor:
        """[ranks, words], on the device: the tag, the flags and then the sizes or the status."""
        return self._both[1]

    @property
    def unread(self) -> Tensor | None:
        """`received`, unless the host has compared the tags."""
        return None if self._is_read else self.received

    def any_rank(self, flag: Says) -> bool:
        return bool(self._columns) and any(flags & flag.value for flags in self._columns[1][1])

    def raise_refusal(self) -> None:
        for rank, flags in enumerate(self._columns[1][1]):
            if flags & Says.REFUSED.value:
                raise refusal(rank)

    def sizes(self, index: int) -> tuple[list[int], list[int]]:
        """Those sent to each rank, and those received from each."""
        return self._columns[0][2 + index], self._columns[1][2 + index]
