"""Makes a recorded call's launches again, with next to no Python between them."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch

from moe_kernels.jit.launch import SCRATCH, Device, borrow
from moe_kernels.launch_cache import Recording


class Replay:
    """Launches on the current stream.

    The moving tensors' recorded addresses are distinct, and no TMA descriptor describes them. So each word of a
    launch's struct that equals one is a pointer to that tensor, and gets its new address.
    """

    def __init__(self, recording: Recording) -> None:
        self._device: Device = recording.device
        self._launches, self._stream, self._lock = recording.launches, -1, threading.Lock()
        self._calls: list[tuple[Any, ...]] = []
        structs = [
            bytearray(params + bytes(-len(params) % 8 if scratch is None else SCRATCH.size))
            for _, _, params, *_, scratch in self._launches
        ]
        self._structs = [memoryview(struct).cast("Q") for struct in structs]
        # The launches run in turn, so they can share their scratch memory.
        self._scratch_bytes = max(launch[-1] or 0 for launch in self._launches)
        self._with_scratch = [words for words, launch in zip(self._structs, self._launches, strict=True) if launch[-1]]
        self._pointers = [ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(s))) for s in self._structs]
        moving = {address: which for which, address in enumerate(recording.moving)}
        self._patches = [
            (words, index, moving[word])
            for words in (self._structs if moving else ())
            for index, word in enumerate(words)
            if word in moving
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        device = self._device
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        with self._lock:  # a launch copies its struct
            for words, index, which in self._patches:
                words[index] = addresses[which]
            if stream != self._stream:
                self._calls = [
                    (*device.target(program, kernel, *sizes, stream), ctypes.addressof(pointer), 0)
                    for (program, kernel, _, *sizes, _), pointer in zip(self._launches, self._pointers, strict=True)
                ]
                self._stream = stream
            if not self._scratch_bytes:
                return device.launch_all(self._calls)
            scratch = borrow(self._scratch_bytes, device.index, stream)
            try:
                for words in self._with_scratch:
                    words[-SCRATCH.size // 8] = scratch
                device.launch_all(self._calls)
            finally:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
