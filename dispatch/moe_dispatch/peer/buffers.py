"""A group's symmetric buffers. Each exchange in flight holds one, and all of the group's layers share them."""

import torch

from moe_dispatch.communicator import Communicator, PeerError, is_capturing
from moe_dispatch.missing import MissingRanks
from moe_dispatch.peer.symmetric import share
from moe_kernels.peer_layout import COMBINE, DISPATCH, HEADER_BYTES, STATE_WORDS, BufferLayout, BufferSizes
from moe_scheduling.streams import StreamOrder

MOST_IN_FLIGHT = 4


class SymmetricBuffer:
    """A block of memory on each rank, which all ranks can write. It carries one exchange at a time."""

    def __init__(self, communicator: Communicator, sizes: BufferSizes, missing: torch.Tensor) -> None:
        self.busy, self.order = False, StreamOrder(missing.device)
        self._rank, self._missing = communicator.rank, missing
        self._capacity = sizes.nbytes(DISPATCH), sizes.nbytes(COMBINE)  # the capacity in bytes, by phase
        self._state = torch.zeros(STATE_WORDS, dtype=torch.int32, device=missing.device)
        self.epoch = self._state[:1]  # the number of its latest exchange, graph replays included
        self._memory = share(communicator, missing.device, HEADER_BYTES + sum(self._capacity))
        self._layouts: dict[BufferSizes, BufferLayout] = {}

    def fits(self, sizes: BufferSizes) -> bool:
        return sizes in self._layouts or (
            sizes.nbytes(DISPATCH) <= self._capacity[DISPATCH] and sizes.nbytes(COMBINE) <= self._capacity[COMBINE]
        )

    def layout_for(self, sizes: BufferSizes) -> BufferLayout:
        if sizes not in self._layouts:
            start = HEADER_BYTES + self._capacity[DISPATCH]
            with torch.inference_mode(False):
                self._layouts[sizes] = BufferLayout(sizes, self._rank, self._memory, start, self._state, self._missing)
        return self._layouts[sizes]


class BufferPool:
    """Buffers last as long as the process group. So no graph outlives one, and all ranks always pick the same."""

    def __init__(self, device: torch.device, missing_on_host: MissingRanks) -> None:
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.missing_on_host = missing_on_host
        self._missing = torch.zeros(1, dtype=torch.int32, device=device)
        self._buffers: list[SymmetricBuffer] = []

    def number_of(self, buffer: SymmetricBuffer) -> int:
        return self._buffers.index(buffer)

    def first_buffer(self, sizes: BufferSizes) -> SymmetricBuffer:
        """The one that `idle_buffer` gives for as long as it is not busy."""
        return next(buffer for buffer in self._buffers if buffer.fits(sizes))

    def idle_buffer(self, communicator: Communicator, sizes: BufferSizes) -> SymmetricBuffer:
        """All ranks call it together, since it may have to allocate."""
        for buffer in self._buffers:
            if not buffer.busy and buffer.fits(sizes):
                return buffer
        if sum(buffer.busy for buffer in self._buffers) >= MOST_IN_FLIGHT:
            raise RuntimeError(f"{MOST_IN_FLIGHT} calls are in flight, which is the most; finish one before the next")
        if is_capturing(self._missing.device):
            raise RuntimeError("a capture needs more shared memory; call warmup(), or make the same calls, before it")
        with torch.inference_mode(False):
            self._buffers.append(SymmetricBuffer(communicator, sizes, self._missing))
        return self._buffers[-1]

    def failure(self, communicator: Communicator) -> PeerError | None:
        """The communicator's failure, if any. A barrier that has given up or met another tag fails it too."""
        if self.missing_on_host:
            return communicator.fail(self.missing_on_host.describe(range(communicator.size)))
        return communicator.failure
