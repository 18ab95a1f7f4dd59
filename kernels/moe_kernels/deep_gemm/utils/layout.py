"""DeepGEMM's memory layouts of scales. Our kernels take any strides, but callers may rely on these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels.checks import check_tensor
from moe_kernels.deep_gemm import real
from moe_kernels.deep_gemm.settings import (
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)
from moe_kernels.formats import BLOCK, ROW_ALIGNMENT, blocks, empty_rows, round_up

__all__ = [
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    return round_up(mn, ROW_ALIGNMENT // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same scales, column-major, with each column on a 16-byte boundary."""
    check_tensor("sf", sf, (torch.float32,), ("rows", "blocks"), ("G", "rows", "blocks"))
    pitch = get_tma_aligned_size(sf.shape[-2], sf.itemsize)
    if sf.stride() == (pitch * sf.shape[-1], 1, pitch)[-sf.dim() :]:
        return sf
    return empty_rows(sf.mT.shape, sf.dtype, sf.device).mT.copy_(sf)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """`recipe` is (rows, K) of a block, or (a's rows, b's rows, K) with `is_sfa` to choose. No scale is rounded."""
    block_rows = recipe[0] if len(recipe) == 2 or is_sfa else recipe[1]
    if recipe[-1] != BLOCK or block_rows not in (1, BLOCK) or getattr(sf, "dtype", None) == torch.int32:
        optional = [] if psum_layout is None else [psum_layout]
        args = sf, mn, k, recipe, num_groups, is_sfa, disable_ue8m0_cast, *optional
        return real.forward("transform_sf_into_required_layout", f"packed scales or recipe {recipe}", *args)
    groups = () if num_groups is None else (num_groups,)
    check_tensor("sf", sf, (torch.float32,), (*groups, -(-mn // block_rows), blocks(k)))
    return get_mn_major_tma_aligned_tensor(sf) if block_rows == 1 else sf


def __getattr__(name: str) -> Any:
    return real.attribute(f"utils.layout.{name}")
