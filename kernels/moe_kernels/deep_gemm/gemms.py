"""DeepGEMM's GEMMs. Operands are (values, scales) pairs, and `d` is written in place.

`compiled_dims` and the expected row counts are hints that our kernels do not need, and no scale is ever cast to UE8M0.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels import checks, dense_gemm, grouped_gemm, grouped_weight_gradient, weight_gradient
from moe_kernels.deep_gemm import real
from moe_kernels.deep_gemm.settings import current
from moe_kernels.formats import BLOCK, FP8, ROW_ALIGNMENT, Quantized
from moe_kernels.padded import padded_gemm

Recipe = Sequence[int] | None
_BY_BLOCK, _BY_ROW = (1, BLOCK, BLOCK), (1, 1, BLOCK)
_PACKED = torch.int8, torch.uint8, torch.int32  # FP4 values, or UE8M0 scales
_UNSUPPORTED = "FP4 values, packed scales or another recipe"


def _recipe_of(a: Any, b: Any, recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[int, ...] | None:
    """(a's rows, b's rows, K) of a block of scales; None for formats other than ours."""
    for name, operand in ("a", a), ("b", b):
        values, scales = checks.check_pair(name, operand)
        if getattr(values, "dtype", None) in _PACKED or getattr(scales, "dtype", None) in _PACKED:
            return None
    if recipe_a is None and recipe_b is None:
        return _BY_BLOCK if recipe is None else tuple(recipe)
    if recipe_a is None or recipe_b is None or recipe is not None:
        raise ValueError(f"the recipes are {recipe}, {recipe_a} and {recipe_b}; give recipe, or recipe_a and recipe_b")
    return (recipe_a[0], *recipe_b) if recipe_a[1] == recipe_b[1] else None


def _check_output(d: Any, epilogue: Any, alpha: float | None = None) -> None:
    if epilogue is not None or alpha not in (None, 1) or isinstance(d, tuple):
        raise real.Unsupported("an epilogue, alpha or an FP8 output")
    if not isinstance(d, Tensor):
        raise TypeError(f"d has type {type(d).__name__}; it must be the tensor to write")


def _add_to_c(multiply: Callable[[Tensor | None, bool], Tensor], d: Tensor, c: Tensor | None) -> None:
    """d = c + product, where `multiply(out, accumulate)` computes the product. Nothing is written before all checks."""
    if c is None:
        multiply(d, False)
        return
    if c is not d:
        checks.check_tensor("c", c, (d.dtype,), d.shape, device=d.device)
    if d.dtype == torch.float32 and (c is d or c.is_set_to(d)):
        multiply(d, True)
    else:
        product = multiply(None, False)
        checks.check_out(d, product.shape, product.device, (torch.float32, torch.bfloat16)).copy_(product.add_(c))


@real.forwarding
def fp8_fp4_gemm_nt(
    a: Quantized,
    b: Quantized,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: Any = None,
) -> None:
    """d = c + a @ b.T. Recipe (1, 128, 128) has b's scales by block, and (1, 1, 128) by row."""
    _check_output(d, epilogue, alpha)
    blocks = _recipe_of(a, b, recipe, recipe_a, recipe_b)
    if blocks == _BY_BLOCK and c is None and d.dtype == torch.bfloat16:
        dense_gemm(a, b, d, max_sms=current.max_sms)
        return
    if blocks == _BY_BLOCK:
        values, scales = checks.check_quantized("b", b, ("N", "K"), block_rows=BLOCK)
        b = values, scales.repeat_interleave(BLOCK, 0)[: len(values)]
    elif blocks != _BY_ROW:
        raise real.Unsupported(_UNSUPPORTED)
    _add_to_c(lambda out, add: weight_gradient(a, b, out, accumulate=add, max_sms=current.max_sms), d, c)


@real.forwarding
def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Quantized,
    b: Quantized,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: Any = None,
) -> None:
    """`grouped_layout` is each row's expert or -1; with `use_psum_layout`, each expert's end row."""
    _check_output(d, epilogue)
    if _recipe_of(a, b, recipe, recipe_a, recipe_b) != _BY_BLOCK:
        raise real.Unsupported(_UNSUPPORTED)
    padded_gemm(
        a,
        b,
        grouped_layout,
        d,
        by_ends=bool(use_psum_layout),
        step=current.alignment,
        # By ends, such steps lie past the last expert, in a buffer that may be sized for the worst case.
        clear_empty_steps=bool(ensure_zero_padding and not use_psum_layout),
        max_sms=current.max_sms,
    )


@real.forwarding
def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Quantized,
    b: Quantized,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: Any = None,
) -> None:
    _check_output(d, epilogue)
    if _recipe_of(a, b, recipe, recipe_a, recipe_b) != _BY_BLOCK:
        raise real.Unsupported(_UNSUPPORTED)
    grouped_gemm(a, b, masked_m, d, max_sms=current.max_sms)


def _with_aligned_groups(name: str, operand: Quantized, ks: Sequence[int]) -> Quantized:
    """Flat groups as `grouped_weight_gradient` reads them; a copy only if a size is no multiple of 16."""
    values, scales = checks.check_pair(name, operand)
    rows = len(checks.check_tensor(f"{name}[1]", scales, (torch.float32,), ("rows", "blocks")))
    if min(ks, default=0) < 0:
        raise ValueError(f"the group sizes hold {min(ks)}; no size may be negative")
    values = checks.check_tensor(f"{name}[0]", values.flatten(), (FP8,), (rows * sum(ks),))
    if all(k % ROW_ALIGNMENT == 0 for k in ks):
        return values, scales
    groups = zip(values.view(torch.uint8).split([rows * k for k in ks]), ks, strict=True)
    padded = [pad(group.view(rows, k), (0, -k % ROW_ALIGNMENT)).flatten() for group, k in groups]
    return torch.cat(padded).view(FP8), scales


@real.forwarding
def k_grouped_fp8_gemm_nt_contiguous(
    a: Quantized,
    b: Quantized,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = _BY_ROW,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Any = None,
) -> None:
    """d[g] = c[g] + a_g @ b_g.T for flat groups. `ks_cpu` may be None if every size is a multiple of 16."""
    _check_output(d, epilogue)
    if _recipe_of(a, b, recipe or _BY_ROW, None, None) != _BY_ROW or use_psum_layout:
        raise real.Unsupported(f"use_psum_layout, {_UNSUPPORTED}")
    if ks_cpu:
        a, b = _with_aligned_groups("a", a, ks_cpu), _with_aligned_groups("b", b, ks_cpu)
    _add_to_c(
        lambda out, add: grouped_weight_gradient(a, b, grouped_layout, out, accumulate=add, max_sms=current.max_sms),
        d,
        c,
    )


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Quantized, rhs: Quantized, out: Tensor) -> None:
    """out += lhs @ rhs.T."""
    weight_gradient(lhs, rhs, out, accumulate=True, max_sms=current.max_sms)


def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(
    lhs: Quantized, rhs: Quantized, out: Tensor, batch_sizes: Sequence[int]
) -> None:
    """out[g] += lhs_g @ rhs_g.T for flat groups, with scales [blocks, rows]."""
    a, b = ((values, scales.t()) for values, scales in (checks.check_pair("lhs", lhs), checks.check_pair("rhs", rhs)))
    ks = [int(size) for size in batch_sizes]
    k_grouped_fp8_gemm_nt_contiguous(a, b, out, ks, torch.tensor(ks, dtype=torch.int32, device=a[0].device), out)
