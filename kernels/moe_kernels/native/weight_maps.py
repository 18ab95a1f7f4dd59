"""Describes a GEMM's weights to TMA."""

from collections.abc import Sequence

from torch import Tensor

from moe_kernels.formats import BLOCK, Fp8RowWeight, Fp8Weight, StoredWeight, with_aligned_rows
from moe_kernels.four_bit import Int4
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.sm90 import GroupMaps

_NO_GROUPS = GroupMaps(scales=b"", zeros=b"")
_ROOM_ROWS, _LEAST_BOX = 32, 16  # mirror in_place.cuh and operands.cuh
_STREAMED_BOX = 32  # mirrors kScaleBox in operands.cuh


class WeightMaps:
    """For gate and up, or for one weight. Unaligned rows are copied, and this object keeps the copies alive."""

    def __init__(self, halves: Sequence[StoredWeight], streamed: bool = False) -> None:
        """`streamed` is for fused_mlp.cu and slot_gemms.cu, which take 4-bit weights two blocks of K at a time."""
        self._streamed = streamed
        self._device, self._kept = loaded(halves[0][0].get_device()), [with_aligned_rows(half[0]) for half in halves]
        self.pitch = self._kept[0].stride(-2)
        self.is_packed = not isinstance(halves[0], Fp8Weight | Fp8RowWeight)
        self.scales = (halves[0][1], halves[-1][1]) if isinstance(halves[0], Fp8Weight) else (None, None)
        groups = [*map(self._group_maps, halves)] if self.is_packed else [_NO_GROUPS]
        self.groups = groups[0], groups[-1]

    def values(self, half: int, box_rows: int, reads_ahead: bool) -> bytes:
        """4-bit weights that are expanded in place have boxes of their own size."""
        if self.is_packed and not self._streamed:
            return self._device.tensor_map(self._kept[half], _ROOM_ROWS, 0, reads_ahead, BLOCK // 2)
        return self._device.tensor_map(self._kept[half], box_rows, 0, reads_ahead)

    def _group_maps(self, weight: StoredWeight) -> GroupMaps:
        zeros = weight.zeros if isinstance(weight, Int4) else None
        scales = self._group_map(weight[1], _STREAMED_BOX if self._streamed else _LEAST_BOX)
        return GroupMaps(scales=scales, zeros=b"" if zeros is None else self._group_map(zeros))

    def _group_map(self, tensor: Tensor, box_bytes: int = _LEAST_BOX) -> bytes:
        self._kept.append(aligned := with_aligned_rows(tensor))
        return self._device.tensor_map(aligned, BLOCK, 0, False, box_bytes)
