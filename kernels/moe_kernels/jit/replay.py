"""Makes a recorded call's launches again, with next to no Python between them."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moe_kernels.jit.launch import SCRATCH, Device, borrow
from moe_kernels.launch_cache import Recording

_SCRATCH_WORD = -SCRATCH.size // 8


def replay_of(recording: Recording) -> Callable[[Sequence[int]], None]:
    """A function of the moving tensors' addresses, which launches on the current stream.

    Their recorded addresses are distinct, and no TMA descriptor describes them. So each word of a launch's struct that
    equals one is a pointer to that tensor, and gets its new address.
    """
    device: Device = recording.device
    launches, index, lock = recording.launches, device.index, threading.Lock()
    structs = [
        memoryview(bytearray(params + bytes(-len(params) % 8 if scratch is None else SCRATCH.size))).cast("Q")
        for _, _, params, *_, scratch in launches
    ]
    # Each stands beside its struct, to keep that alive.
    pointers = [(ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(words))), words) for words in structs]
    moving = {address: which for which, address in enumerate(recording.moving)}
    patches = [
        (words, at, moving[word]) for words in structs if moving for at, word in enumerate(words) if word in moving
    ]
    # The launches run in turn, so they can share their scratch memory.
    scratch_bytes = max(launch[-1] or 0 for launch in launches)
    with_scratch = [words for words, launch in zip(structs, launches, strict=True) if launch[-1]]
    latest: tuple[int, list[tuple[Any, ...]]] = -1, []  # a stream, and the calls for it

    def calls_for(stream: int) -> list[tuple[Any, ...]]:
        nonlocal latest
        calls = [
            (*device.target(program, kernel, *sizes, stream), ctypes.addressof(pointer), 0)
            for (program, kernel, _, *sizes, _), (pointer, _) in zip(launches, pointers, strict=True)
        ]
        latest = stream, calls
        return calls

    def replay(addresses: Sequence[int]) -> None:
        stream, (last_stream, calls) = torch._C._cuda_getCurrentRawStream(index), latest
        if stream != last_stream:
            calls = calls_for(stream)
        if not (patches or scratch_bytes):
            return device.launch_all(calls)
        with lock:  # until the launches have copied their structs
            for words, at, which in patches:
                words[at] = addresses[which]
            if not scratch_bytes:
                return device.launch_all(calls)
            scratch = borrow(scratch_bytes, index, stream)
            try:
                for words in with_scratch:
                    words[_SCRATCH_WORD] = scratch
                device.launch_all(calls)
            finally:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)

    return replay
