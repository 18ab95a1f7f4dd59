"""A real GPU, through the CUDA driver."""

import ctypes
import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cuda.bindings import driver as cu

from moe_kernels.jit.compiler import cached_binary, checked
from moe_kernels.jit.launch import SHARED_BYTES, Device
from moe_kernels.jit.programs import PROGRAMS


class CudaDevice(Device):
    """A program is compiled at its first launch, unless `load` has been asked for it."""

    def __init__(self, index: int) -> None:
        super().__init__(index, torch.cuda.get_device_properties(index).multi_processor_count)
        self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))
        self._context_id = int(self._context)
        self._modules: dict[str, Any] = {}
        self._function = functools.cache(self._find_function)

    def load(self, programs: Iterable[str]) -> None:
        """Compiles side by side, and loads, those that are not loaded yet."""
        if names := [name for name in dict.fromkeys(programs) if name not in self._modules]:
            with ThreadPoolExecutor(len(names)) as pool:
                for name, binary in zip(names, pool.map(cached_binary, names), strict=True):
                    self._modules[name] = self._call(cu.cuModuleLoadData, binary)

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
        if PROGRAMS[program].varies_shared_memory:  # two kernels share an SM only if they split its L1 alike
            split = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            self._call(cu.cuFuncSetAttribute, function, split, 100)
            shared_bytes = SHARED_BYTES
        if shared_bytes:  # any other has to ask for the same amount each time, since this replaces its limit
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

    def launch_all(self, calls: list[tuple[Any, ...]]) -> None:
        in_context = int(cu.cuCtxGetCurrent()[1]) == self._context_id
        for call in calls:
            if not in_context:
                self._call(cu.cuLaunchKernelEx, *call)
            elif (result := cu.cuLaunchKernelEx(*call))[0]:
                checked(result)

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
            [cu.cuuint32_t(size) for size in (box_floats or box_bytes, box_rows, 1)],
            [cu.cuuint32_t(1)] * 3,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_NONE
            if box_floats > 32 or box_bytes < 128
            else swizzles.CU_TENSOR_MAP_SWIZZLE_128B,
            fetches.CU_TENSOR_MAP_L2_PROMOTION_L2_256B if reads_ahead else fetches.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), 128)
