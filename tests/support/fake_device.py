"""Runs the launchers of `moe_kernels.native` on CPU tensors. It needs no GPU or cuda-bindings, and computes nothing.

    with fake_device() as device:
        moe_kernels.grouped_gemm(...)
    device.launches[-1].fields["out"]  # (address, group stride, row stride, column stride)

Only the driver is replaced, so recording and replaying are the real code. Replayed launches are listed like any other.
"""

import ctypes
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from moe_kernels import backend, launch_cache
from moe_kernels.formats import FP8, Quantized, blocks, empty_rows
from moe_kernels.jit import launch
from moe_kernels.jit.arguments import TENSOR_MAP, Struct
from moe_kernels.jit.programs import PROGRAMS
from moe_runtime.mlp import one_rank

SCRATCH_ADDRESS = 0x5C0000000000  # of all memory that a launch borrows
_CPU = -1  # `Tensor.get_device()`
_MAP = struct.Struct("11q40x")


class TensorMap(NamedTuple):
    """What stands in a fake TMA descriptor. Sizes and strides are in elements."""

    address: int
    groups: int
    rows: int
    columns: int
    group_stride: int
    row_stride: int
    itemsize: int
    box_rows: int
    box_floats: int
    reads_ahead: int
    box_bytes: int


def unpack(declared: type[Struct], params: bytes, prefix: str = "") -> dict[str, Any]:
    """The fields by their paths, such as "gemms.0.x.data". A view is a tuple, and a descriptor a `TensorMap`."""
    fields = {}
    for field in (*declared.FIELDS, *filter(None, [declared.SCRATCH])):
        for index, kind in enumerate(field.kinds):
            path = prefix + field.name + (f".{index}" if len(field.kinds) > 1 else "")
            offset = field.offset + index * field.nbytes // len(field.kinds)
            values = struct.unpack_from(f"={kind.format}", params, offset)
            if field.nested:
                fields.update(unpack(field.nested, values[0], f"{path}."))
            elif kind is TENSOR_MAP:
                fields[path] = TensorMap(*_MAP.unpack(values[0]))
            else:
                fields[path] = values if len(values) > 1 else values[0]
    return fields


class Launch(NamedTuple):
    """What the driver would have been given."""

    program: str
    kernel: str
    params: bytes  # the whole struct
    ctas: int
    threads: int
    shared_bytes: int

    @property
    def fields(self) -> dict[str, Any]:
        return unpack(PROGRAMS[self.program].kernels[self.kernel], self.params)


class FakeDevice(launch.Device):
    def __init__(self, sm_count: int) -> None:
        super().__init__(_CPU, sm_count)
        self.launches: list[Launch] = []
        self.programs: set[str] = set()  # that were loaded ahead of their launches

    def load(self, programs: Iterable[str]) -> None:
        self.programs.update(programs)

    def launch(self, program: str, kernel: str, params: bytes, *sizes: Any, **named: Any) -> None:
        declared = PROGRAMS[program].kernels[kernel]
        assert type(params) is declared, f"{kernel} takes {declared.__name__}, not {type(params).__name__}"
        super().launch(program, kernel, params, *sizes, **named)

    def _make_target(self, program: str, kernel: str, ctas: int, threads: int, shared_bytes: int, stream: int) -> Any:
        assert ctas > 0 and 0 < threads <= 1024, f"the driver refuses {ctas} CTAs of {threads} threads"
        return (ctas, threads, shared_bytes), (program, kernel)

    def launch_all(self, calls: list[tuple[Any, ...]]) -> None:
        for sizes, (program, kernel), pointer, _ in calls:
            address = ctypes.c_uint64.from_address(pointer).value
            params = ctypes.string_at(address, PROGRAMS[program].kernels[kernel].NBYTES)
            self.launches.append(Launch(program, kernel, params, *sizes))

    def _encode_map(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Any) -> bytes:
        return _MAP.pack(address, *(1, *shape)[-3:], *(0, *strides)[-3:-1], *rest)


def _forget() -> None:
    launch_cache.clear()
    for choice in (
        backend.kernels_for,
        backend.expert_kernels_for,
        backend.group_kernels_for,
        one_rank._pipeline,  # holds a backend
    ):
        choice.cache_clear()


@contextmanager
def fake_device(sm_count: int = 132) -> Iterator[FakeDevice]:
    """Inside, the backend of the CPU is `native`. The launch cache is emptied on the way in and out."""
    device = FakeDevice(sm_count)
    runtime = {
        "_cuda_getDevice": lambda: _CPU,
        "_cuda_getCurrentRawStream": lambda index: 0,
        "_cuda_cudaCachingAllocator_raw_alloc": lambda nbytes, stream: SCRATCH_ADDRESS,
        "_cuda_cudaCachingAllocator_raw_delete": lambda address: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch._C, create=True, **runtime))
        stack.enter_context(mock.patch.object(backend, "unsupported_reason", lambda device: None))
        stack.enter_context(mock.patch.dict(launch.devices, {_CPU: device, None: device}))  # None: `device.index`
        stack.callback(_forget)
        _forget()
        yield device


class NamedTensors(dict[str, Tensor]):
    """Makes a launcher's tensors, each under the names of the fields that have to point to it."""

    def __call__(self, names: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = empty_rows(shape, dtype, torch.device("cpu")) if dtype == FP8 else torch.empty(shape, dtype=dtype)
        self.update(dict.fromkeys(names.split(), tensor))
        return tensor

    def ints(self, names: str, *shape: int) -> Tensor:
        return self(names, *shape, dtype=torch.int32)

    def fp8(self, names: str, scale_names: str, *shape: int, block_rows: int = 1) -> Quantized:
        *lead, rows, columns = shape
        return self(names, *shape, dtype=FP8), self(scale_names, *lead, -(-rows // block_rows), blocks(columns))
