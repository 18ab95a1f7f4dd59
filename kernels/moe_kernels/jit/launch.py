"""Loads the kernels into a device and launches them on torch's current stream.

Each kernel takes one struct, which its caller packs with `struct` from the pieces made here.
"""

import ctypes
import functools
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from moe_kernels import launch_cache
from moe_kernels.jit.compiler import LAYER_PROGRAMS, cached_binary, checked

VIEW = "Q3q"  # the struct format of View in common.cuh
SCRATCH = struct.Struct("Q56x")  # ends a struct, on a boundary of 64 bytes
SHARED_BYTES = 227 * 1024  # all that an SM gives one CTA
TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.float8_e4m3fn: 3, torch.uint8: 3}


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def view(tensor: Tensor | None, in_bytes: bool = False) -> tuple[int, ...]:
    """The fields of a View of a 2-D or 3-D tensor."""
    if tensor is None:
        return 0, 0, 0, 0
    unit = tensor.itemsize if in_bytes else 1
    group, row, column = (0, *tensor.stride())[-3:]
    return tensor.data_ptr(), group * unit, row * unit, column * unit


def borrow(nbytes: int, index: int, stream: int) -> int:
    """The address of memory from torch's allocator, which knows of graphs. A tensor would take three times as long."""
    if torch._C._cuda_getDevice() == index:
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)
    with torch.cuda.device(index):
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)


class Device:
    """The kernels, loaded into one GPU. A layer's are compiled at once, and the others at their first launch."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.sm_count = torch.cuda.get_device_properties(index).multi_processor_count
        self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))
        self._context_id = int(self._context)
        self._modules: dict[str, Any] = {}
        self.load(LAYER_PROGRAMS)
        self._function = functools.cache(self._find_function)
        self.target = functools.lru_cache(1024)(self._make_target)
        self._encoded_map = functools.lru_cache(4096)(self._encode_map)

    def load(self, programs: Iterable[str]) -> None:
        """Compiles side by side, and loads, those that are not loaded yet."""
        if names := [name for name in programs if name not in self._modules]:
            with ThreadPoolExecutor(len(names)) as pool:
                for name, binary in zip(names, pool.map(cached_binary, names), strict=True):
                    self._modules[name] = self._call(cu.cuModuleLoadData, binary)

    def sms(self, limit: int | None) -> int:
        return min(self.sm_count, limit or self.sm_count)

    def _call(self, function: Any, *args: Any) -> Any:
        """A driver call in this device's context, whichever the calling thread has."""
        if int(cu.cuCtxGetCurrent()[1]) == self._context_id:
            return checked(function(*args))
        checked(cu.cuCtxPushCurrent(self._context))
        try:
            return checked(function(*args))
        finally:
            cu.cuCtxPopCurrent()

    def _find_function(self, program: str, kernel: str, shared_bytes: int) -> Any:
        self.load([program])
        function = self._call(cu.cuModuleGetFunction, self._modules[program], kernel.encode())
        if shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(cu.cuFuncSetAttribute, function, limit, shared_bytes)
        return function

    def _make_target(self, program: str, kernel: str, ctas: int, threads: int, shared_bytes: int, stream: int) -> Any:
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, cu.CUstream(stream)
        config.attrs, config.numAttrs = [overlap], 1
        return config, self._function(program, kernel, shared_bytes)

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

    def launch_all(self, calls: list[tuple[Any, ...]]) -> None:
        """Each call is a `target`'s two parts, the address of a pointer to the kernel's struct, and 0."""
        in_context = int(cu.cuCtxGetCurrent()[1]) == self._context_id
        for call in calls:
            if not in_context:
                self._call(cu.cuLaunchKernelEx, *call)
            elif (result := cu.cuLaunchKernelEx(*call))[0]:
                checked(result)

    def tensor_map(self, tensor: Tensor, box_rows: int, box_floats: int = 0, reads_ahead: bool = True) -> bytes:
        """Describes an aligned 2-D or 3-D tensor as bytes, to be copied in swizzled boxes of `box_rows` x 128.

        With `box_floats` it is described as FP32, in boxes that wide; only those of 128 bytes are swizzled.
        With `reads_ahead` a miss in L2 fetches 256 bytes, and else 128.
        """
        layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize
        return self._encoded_map(*layout, box_rows, box_floats, reads_ahead)

    def _encode_map(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        itemsize: int,
        box_rows: int,
        box_floats: int,
        reads_ahead: bool,
    ) -> bytes:
        types, swizzles, fetches = cu.CUtensorMapDataType, cu.CUtensorMapSwizzle, cu.CUtensorMapL2promotion
        groups, rows, columns = (1, *shape)[-3:]
        group_stride = strides[0] if groups > 1 else strides[-2] * rows
        encoded = self._call(
            cu.cuTensorMapEncodeTiled,
            types.CU_TENSOR_MAP_DATA_TYPE_FLOAT32 if box_floats else types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            3,
            address,
            [cu.cuuint64_t(size) for size in (columns if box_floats else columns * itemsize, rows, groups)],
            [cu.cuuint64_t(stride * itemsize) for stride in (strides[-2], group_stride)],
            [cu.cuuint32_t(size) for size in (box_floats or 128, box_rows, 1)],
            [cu.cuuint32_t(1)] * 3,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_NONE if box_floats > 32 else swizzles.CU_TENSOR_MAP_SWIZZLE_128B,
            fetches.CU_TENSOR_MAP_L2_PROMOTION_L2_256B if reads_ahead else fetches.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), 128)


@functools.cache
def loaded(index: int) -> Device:
    return Device(index)
