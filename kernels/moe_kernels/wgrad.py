"""Weight gradients: `a @ b.T`, where K runs over tokens and both operands have 1x128 scales."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.backend import kernels_for
from moe_kernels.formats import BLOCK, FP8, INTEGERS, ROW_ALIGNMENT, Quantized, blocks, contiguous, round_up
from moe_kernels.launch_cache import CachedCall, Key, key_of, replay_into


def _check_flat(name: str, value: Any, like: Quantized | None = None) -> Quantized:
    device, width = (like[0].device, like[1].shape[1]) if like else (None, "blocks")
    values = checks.check_tensor(f"{name}[0]", checks.check_pair(name, value)[0], (FP8,), ("size",), device=device)
    scales = checks.check_tensor(f"{name}[1]", value[1], (torch.float32,), ("rows", width), device=values.device)
    rows = len(scales)
    if like and len(like[1]):
        checks.check_tensor(f"{name}[0]", values, (FP8,), (len(like[0]) // len(like[1]) * rows,))
    if rows and len(values) % (rows * ROW_ALIGNMENT):
        raise ValueError(f"{name}[0] has {len(values)} values; that must be a multiple of 16 times its {rows} rows")
    return values, scales


def _check_operands(a: Any, b: Any, may_be_flat: bool) -> tuple[Quantized, Quantized]:
    values = checks.check_pair("a", a)[0]
    if may_be_flat and isinstance(values, Tensor) and values.dim() == 1:
        a = _check_flat("a", a)
        return a, _check_flat("b", b, like=a)
    a = checks.check_quantized("a", a, ("M", "K"))
    return a, checks.check_quantized("b", b, ("N", a[0].shape[1]), device=a[0].device)


def _check_sizes(sizes: Any, a: Quantized) -> Tensor:
    """Values are checked only on the CPU: on a GPU the host would have to wait for them."""
    values, scales = a
    sizes = checks.check_tensor("sizes", sizes, INTEGERS, ("G",), device=values.device)
    if sizes.device.type == "cpu" and len(scales):
        listed, depth = sizes.tolist(), values.numel() // len(scales)
        if min(listed, default=0) < 0:
            raise ValueError(f"sizes holds {min(listed)}; no size may be negative")
        step = ROW_ALIGNMENT if values.dim() == 1 else BLOCK
        *others, last = [0, *filter(None, listed)]
        if (needed := sum(round_up(size, step) for size in others) + last) > depth:
            raise ValueError(f"sizes needs a K of {needed}, as groups start on multiples of {step}; a has {depth}")
        if (needed := sum(map(blocks, listed))) > scales.shape[1]:
            raise ValueError(f"sizes needs {needed} scales a row; a has {scales.shape[1]}")
    return sizes


def _multiply(
    key: Key,
    a: Quantized,
    b: Quantized,
    sizes: Tensor | None,
    out: Tensor | None,
    accumulate: bool,
    max_sms: int | None,
) -> Tensor:
    checks.check_max_sms(max_sms)
    if accumulate and out is None:
        raise ValueError("out is None; with accumulate=True it must be the FP32 tensor to add into")
    device, groups = a[0].device, () if sizes is None else sizes.shape
    dtypes = (torch.float32,) if accumulate else (torch.float32, torch.bfloat16)
    result = checks.check_out(out, (*groups, len(a[1]), len(b[1])), device, dtypes)
    if not (result.numel() and a[0].numel() and a[1].numel()):
        return result if accumulate else result.zero_()
    with CachedCall(key).recording(new_output=result if out is None else None):
        sizes = None if sizes is None else contiguous(checks.as_int32(sizes))
        kernels_for(device).weight_gradient(a, b, sizes, result, accumulate, max_sms)
    return result


def weight_gradient(
    a: Quantized, b: Quantized, out: Tensor | None = None, *, accumulate: bool = False, max_sms: int | None = None
) -> Tensor:
    """`a @ b.T` for a: [M, K] and b: [N, K], both in 1x128 blocks.

    out: [M, N], FP32 (the default) or BF16. It is overwritten, or with `accumulate` added to, which needs FP32.
    """
    key = key_of(("weight_gradient", accumulate, max_sms), (a, b, out))
    if (result := replay_into(key, out)) is not None:
        return result
    return _multiply(key, *_check_operands(a, b, False), None, out, accumulate, max_sms)


def grouped_weight_gradient(
    a: Quantized,
    b: Quantized,
    sizes: Tensor,
    out: Tensor | None = None,
    *,
    accumulate: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """One weight gradient for each group along K, in one launch. `out` is [G, M, N]; an empty group's is zero.

    a: [M, K] and b: [N, K] in 1x128 blocks. Group g has sizes[g] columns and starts on the first multiple of 128
    after the group before it; the columns between may hold anything. The values may also be flat: each group's
    [rows, sizes[g] rounded up to 16] after the last. Scales are [rows, blocks] either way.
    On a GPU `sizes` is read on the device, and cut to what the tensors hold.
    """
    key = key_of(("grouped_weight_gradient", accumulate, max_sms), (a, b, sizes, out))
    if (result := replay_into(key, out)) is not None:
        return result
    a, b = _check_operands(a, b, True)
    return _multiply(key, a, b, _check_sizes(sizes, a), out, accumulate, max_sms)
