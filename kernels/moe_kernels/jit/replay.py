"""Makes a recorded call's launches again, with next to no Python between them."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from moe_kernels.jit.launch import SCRATCH, Device, borrow
from moe_kernels.recording import Recording


class Replay:
    """Only one thread at a time may call it.

    `addresses` are those of tensors that later calls may bring elsewhere. They have to be distinct, and no tensor map
    may describe them, so that each word of a launch's struct that equals one is a pointer to that tensor.
    """

    def __init__(self, device: Device, recording: Recording, addresses: Sequence[int]) -> None:
        self._device, self._launches, self._stream = device, recording.launches, -1
        self._calls: list[tuple[Any, ...]] = []
        self._structs = [
            memoryview(bytearray(params + bytes(0 if scratch is None else SCRATCH.size))).cast("Q")
            for _, _, params, *_, scratch in self._launches
        ]
        # The launches run in turn, so they can share their scratch memory.
        self._scratch_bytes = max(launch[-1] or 0 for launch in self._launches)
        self._with_scratch = [words for words, launch in zip(self._structs, self._launches, strict=True) if launch[-1]]
        self._pointers = [ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(s))) for s in self._structs]
        self._patches = [
            (words, index, addresses.index(word))
            for words in self._structs
            for index, word in enumerate(words)
            if word in addresses
        ]

    def __call__(self, stream: int, addresses: Sequence[int]) -> None:
        for words, index, which in self._patches:
            words[index] = addresses[which]
        if stream != self._stream:
            self._calls = [
                (*self._device.target(program, kernel, *sizes, stream), ctypes.addressof(pointer), 0)
                for (program, kernel, _, *sizes, _), pointer in zip(self._launches, self._pointers, strict=True)
            ]
            self._stream = stream
        if not self._scratch_bytes:
            return self._device.launch_all(self._calls)
        scratch = borrow(self._scratch_bytes, self._device.index, stream)
        try:
            for words in self._with_scratch:
                words[-SCRATCH.size // 8] = scratch
            self._device.launch_all(self._calls)
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
