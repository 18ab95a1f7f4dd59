"""Launches kernels on torch's current stream. Each takes one struct, which `params` declares."""

import ctypes
import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moe_kernels import launch_cache

SCRATCH = struct.Struct("Q56x")  # ends a struct, on a boundary of 64 bytes
SHARED_BYTES = 227 * 1024  # all that an SM gives one CTA


def borrow(nbytes: int, index: int, stream: int) -> int:
    """The address of memory from torch's allocator, which knows of graphs. A tensor would take three times as long."""
    if torch._C._cuda_getDevice() == index:
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)
    with torch.cuda.device(index):
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)


class Device(ABC):
    """The kernels, loaded into one GPU. `driver.CudaDevice` has all that needs the CUDA driver."""

    def __init__(self, index: int, sm_count: int) -> None:
        self.index, self.sm_count = index, sm_count
        self.target = functools.lru_cache(1024)(self._make_target)
        self._encoded_map = functools.lru_cache(4096)(self._encode_map)

    @abstractmethod
    def load(self, programs: Iterable[str]) -> None:
        """Makes these programs ready to launch."""

    def sms(self, limit: int | None) -> int:
        return min(self.sm_count, limit or self.sm_count)

    @abstractmethod
    def _make_target(self, program: str, kernel: str, ctas: int, threads: int, shared_bytes: int, stream: int) -> Any:
        """A launch's configuration and its function."""

    def launch(
        self,
        program: str,
        kernel: str,
        params: bytes,
        ctas: int,
        threads: int,
        shared_bytes: int = 0,
        scratch_bytes: int | None = None,
    ) -> None:
        """Launches a kernel on the current stream.

        With `scratch_bytes` the struct's last field is left out of `params`. It points to that much memory, with any
        contents, which torch's allocator lends to each launch; for 0 bytes it is null.
        """
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        scratch = borrow(scratch_bytes, self.index, stream) if scratch_bytes else 0
        try:
            whole = params if scratch_bytes is None else params + SCRATCH.pack(scratch)
            pointers = ctypes.c_char_p(whole)  # read as an array of one
            target = self.target(program, kernel, ctas, threads, shared_bytes, stream)
            self.launch_all([(*target, ctypes.addressof(pointers), 0)])
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
        if recording := launch_cache.current.get():
            recording.device = self
            recording.launches.append((program, kernel, params, ctas, threads, shared_bytes, scratch_bytes))

    @abstractmethod
    def launch_all(self, calls: list[tuple[Any, ...]]) -> None:
        """Each call is a `target`'s two parts, the address of a pointer to the kernel's struct, and 0."""

    def tensor_map(
        self, tensor: Tensor, box_rows: int, box_floats: int = 0, reads_ahead: bool = True, box_bytes: int = 128
    ) -> bytes:
        """Describes an aligned 2-D or 3-D tensor as bytes, for TMA to copy in boxes of `box_rows` x `box_bytes`.

        With `box_floats` it is described as FP32, in boxes that wide. Only boxes of 128 bytes are swizzled.
        With `reads_ahead` a miss in L2 fetches 256 bytes, and else 128.
        """
        memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize
        return self._encoded_map(*memory, box_rows, box_floats, reads_ahead, box_bytes)

    @abstractmethod
    def _encode_map(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        itemsize: int,
        box_rows: int,
        box_floats: int,
        reads_ahead: bool,
        box_bytes: int,
    ) -> bytes:
        """The 128 bytes of a TMA descriptor."""


devices: dict[int, Device] = {}  # by their indices


def loaded(index: int) -> Device:
    if index not in devices:
        from moe_kernels.jit.driver import CudaDevice

        devices[index] = CudaDevice(index)
    return devices[index]
