"""Launches cuda/permute/router.cu."""

import functools

from torch import Tensor

from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.permute import SelectParams
from moe_kernels.reference.router import Rule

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


def select_experts(
    logits: Tensor, bias: Tensor | None, rule: Rule, ids: Tensor, weights: Tensor, padding: Tensor | None = None
) -> None:
    tokens, experts = logits.shape
    if not tokens:
        return
    top_k, sigmoid, groups, top_groups, renormalize, scale, sqrt_softplus = rule
    token_stride, expert_stride = logits.stride()
    unit, group_size = logits.itemsize, experts // groups
    kernel, lane_bits = _plan(groups, group_size)
    params = SelectParams(
        logits=logits,
        bias=bias,
        padding=padding,
        ids=ids,
        weights=weights,
        tokens=tokens,
        token_stride=token_stride * unit,
        expert_stride=expert_stride * unit,
        bias_stride=0 if bias is None else bias.stride(0) * bias.itemsize,
        logits_type=logits.dtype,
        bias_type=None if bias is None else bias.dtype,
        weights_type=weights.dtype,
        id_words=ids.itemsize // 4,
        top_k=top_k,
        groups=groups,
        top_groups=top_groups,
        group_size=group_size,
        lane_bits=lane_bits,
        sigmoid=sigmoid,
        sqrt_softplus=sqrt_softplus,
        renormalize=renormalize,
        scale=scale,
    )
    loaded(logits.get_device()).launch("router", kernel, params, -(-tokens // _WARPS), 32 * _WARPS)
