"""Orders the users of one piece of memory, whichever streams they are on."""

import torch
from torch import Tensor


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class StreamOrder:
    """`block` is the memory that the users share, if it comes from torch's allocator."""

    def __init__(self, device: torch.device, block: Tensor | None = None) -> None:
        self._device, self._index, self._block = device, device.index, block
        self.on_gpu = device.type == "cuda"
        self._stream: torch.cuda.Stream | None = None  # of the last user
        self._raw_stream: int | None = None  # its handle, which is quicker to get

    def follow(self) -> int:
        """Makes the current stream wait for the last user's. Returns its handle, which is 0 for the default stream."""
        if not self.on_gpu:
            return 0
        raw_stream = torch._C._cuda_getCurrentRawStream(self._index)
        if raw_stream == self._raw_stream:
            return raw_stream
        stream, capturing = torch.cuda.current_stream(self._device), torch.cuda.is_current_stream_capturing()
        if self._stream is not None:
            if _is_capturing(self._stream) == capturing:  # a capture cannot wait for work outside it
                stream.wait_stream(self._stream)
            if self._block is not None and not capturing:
                self._block.record_stream(stream)
        self._stream, self._raw_stream = stream, raw_stream
        return raw_stream
