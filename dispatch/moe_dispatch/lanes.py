"""A group's shared memory. Each exchange in flight takes a lane of it, and all of the group's layers take turns."""

import torch

from moe_dispatch.fault import Fault
from moe_dispatch.link import Link, PeerError, is_capturing
from moe_dispatch.symmetric import share
from moe_kernels.mailbox import BACK, HEADER_BYTES, OUT, STATE_WORDS, Mailbox, MailSizes
from moe_scheduling.streams import StreamOrder

MOST_IN_FLIGHT = 4


class Lane:
    def __init__(self, link: Link, sizes: MailSizes, missing: torch.Tensor) -> None:
        self.busy, self.order = False, StreamOrder(missing.device)
        self._rank, self._missing, self._room = link.rank, missing, (sizes.nbytes(OUT), sizes.nbytes(BACK))
        self._state = torch.zeros(STATE_WORDS, dtype=torch.int32, device=missing.device)
        self._memory = share(link, missing.device, HEADER_BYTES + sum(self._room))
        self._boxes: dict[MailSizes, Mailbox] = {}

    def fits(self, sizes: MailSizes) -> bool:
        return sizes in self._boxes or (sizes.nbytes(OUT) <= self._room[OUT] and sizes.nbytes(BACK) <= self._room[BACK])

    def mailbox(self, sizes: MailSizes) -> Mailbox:
        if sizes not in self._boxes:
            start = HEADER_BYTES + self._room[OUT]
            with torch.inference_mode(False):
                self._boxes[sizes] = Mailbox(sizes, self._rank, self._memory, start, self._state, self._missing)
        return self._boxes[sizes]


class Lanes:
    """They last as long as the group. So no graph outlives one, and every rank always picks the same."""

    def __init__(self, device: torch.device) -> None:
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.missing_on_host = Fault(device)
        self._missing = torch.zeros(1, dtype=torch.int32, device=device)
        self._lanes: list[Lane] = []
        self._failure: str | None = None

    def idle_lane(self, link: Link, sizes: MailSizes) -> Lane:
        """All ranks call it together, since it may have to allocate."""
        for lane in self._lanes:
            if not lane.busy and lane.fits(sizes):
                return lane
        if sum(lane.busy for lane in self._lanes) >= MOST_IN_FLIGHT:
            raise RuntimeError(f"{MOST_IN_FLIGHT} calls are in flight, which is the most; finish one before the next")
        if is_capturing(self._missing.device):
            raise RuntimeError("a capture needs more shared memory; call warmup(), or make the same calls, before it")
        with torch.inference_mode(False):
            self._lanes.append(Lane(link, sizes, self._missing))
        return self._lanes[-1]

    def failure(self, link: Link) -> PeerError | None:
        """Once a wait has given up, it is the link's too."""
        if mask := self.missing_on_host.take():
            *others, last = (str(rank) for rank in range(link.size) if mask >> rank & 1)
            self._failure = f": nothing came from rank{'s' * bool(others)} {', '.join([*others, last])}"
        return link.fail(self._failure) if self._failure else link.failure
