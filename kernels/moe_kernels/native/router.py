"""Launches cuda/router.cu."""

import functools
import struct

from torch import Tensor

from moe_kernels.jit.launch import TYPES, loaded
from moe_kernels.reference.router import Rule

_PARAMS = struct.Struct("4Q4q11if")
_WARPS = 4
_SCORES_A_LANE = (4, 8, 16)


@functools.cache
def _plan(groups: int, group_size: int) -> tuple[str, int]:
    """The kernel, and the base-2 logarithm of the lanes that a group gets."""
    if lanes := 32 // groups:
        lane_bits = lanes.bit_length() - 1
        for scores in _SCORES_A_LANE:
            if scores << lane_bits >= group_size:
                return f"select_{scores}", lane_bits
    return "select_any", 0


def select_experts(logits: Tensor, bias: Tensor | None, rule: Rule, ids: Tensor, weights: Tensor) -> None:
    tokens, experts = logits.shape
    if not tokens:
        return
    top_k, sigmoid, groups, top_groups, renormalize, scale = rule
    token_stride, expert_stride = logits.stride()
    unit, group_size = logits.itemsize, experts // groups
    kernel, lane_bits = _plan(groups, group_size)
    params = _PARAMS.pack(
        logits.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        ids.data_ptr(),
        weights.data_ptr(),
        tokens,
        token_stride * unit,
        expert_stride * unit,
        0 if bias is None else bias.stride(0) * bias.itemsize,
        TYPES[logits.dtype],
        0 if bias is None else TYPES[bias.dtype],
        TYPES[weights.dtype],
        ids.itemsize // 4,
        top_k,
        groups,
        top_groups,
        group_size,
        lane_bits,
        sigmoid,
        renormalize,
        scale,
    )
    loaded(logits.get_device()).launch("router", kernel, params, -(-tokens // _WARPS), 32 * _WARPS)
