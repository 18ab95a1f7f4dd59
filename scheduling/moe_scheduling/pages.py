"""GPU memory that can be given back to the driver while its addresses stay reserved, as CUDA graphs need."""

import weakref
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from moe_kernels.formats import round_up
from moe_kernels.jit.compiler import checked


class _Range:
    """Reserved addresses, with or without memory behind them."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._device, self.is_mapped = device, False
        self._kind, self._access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        self._kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        torch.cuda.synchronize(device)  # starts the driver, if nothing has
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.nbytes = round_up(nbytes, checked(cu.cuMemGetAllocationGranularity(self._kind, least)))
        self.address = int(checked(cu.cuMemAddressReserve(self.nbytes, 0, 0, 0)))

    def map(self) -> None:
        if self.is_mapped:
            return
        made = cu.cuMemCreate(self.nbytes, self._kind, 0)
        if made[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            torch.cuda.empty_cache()
            if (made := cu.cuMemCreate(self.nbytes, self._kind, 0))[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise torch.OutOfMemoryError(
                    f"{self._device} has too little memory for a workspace of {self.nbytes} bytes"
                )
        memory = checked(made)
        try:
            checked(cu.cuMemMap(self.address, self.nbytes, 0, memory, 0))
        finally:
            cu.cuMemRelease(memory)  # the mapping alone keeps it
        self.is_mapped = True
        checked(cu.cuMemSetAccess(self.address, self.nbytes, [self._access], 1))

    def unmap(self) -> None:
        if self.is_mapped:
            torch.cuda.synchronize(self._device)
            checked(cu.cuMemUnmap(self.address, self.nbytes))
            self.is_mapped = False

    def free(self) -> None:
        self.unmap()
        checked(cu.cuMemAddressFree(self.address, self.nbytes))


class Pages:
    """Lives as long as a tensor over it does."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.range, self._device = _Range(nbytes, device), device
        weakref.finalize(self, self.range.free).atexit = False
        self.range.map()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.range.nbytes,), "typestr": "|u1", "data": (self.range.address, False), "version": 2}

    @torch.inference_mode(False)
    def tensor(self) -> Tensor:
        return torch.as_tensor(self, device=self._device)
