"""Launches cuda/sm90/wgrad/wgrad.cu."""

import torch
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import ROW_ALIGNMENT, Quantized, has_aligned_ends, round_up, with_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, loaded
from moe_kernels.jit.params.sm90 import WgradParams
from moe_kernels.launch_cache import mark_not_replayable

_SCRATCH_BYTES = 4 * 2 * 128  # a CTA's tensor maps
_THREADS = 384
_TILE_COLUMNS, _SLAB_ROWS, _STRIP_ROWS = 128, 16, 8


def _readable(operand: Quantized) -> tuple[Tensor, Tensor]:
    """The values where TMA can read them, and as a matrix of the operand's rows, or one for each K block."""
    values, scales = operand
    if values.dim() > 1:
        values = with_aligned_rows(values)
        return values, values
    if values.stride(0) != 1 or values.data_ptr() % ROW_ALIGNMENT:
        mark_not_replayable()
        values = values.clone(memory_format=torch.contiguous_format)
    return values, values.view(scales.shape[0], -1)


def weight_gradient(
    a: Quantized, b: Quantized, sizes: Tensor | None, out: Tensor, accumulate: bool, max_sms: int | None = None
) -> None:
    if not has_aligned_ends(out):
        mark_not_replayable()
        n = out.shape[-1]
        padded = out.new_empty((*out.shape[:-1], round_up(n, ROW_ALIGNMENT)))
        if accumulate:
            padded[..., :n] = out
        weight_gradient(a, b, sizes, padded, accumulate, max_sms)
        out.copy_(padded[..., :n])
        return
    device = loaded(out.get_device())
    (a_values, a_matrix), (b_values, b_matrix) = _readable(a), _readable(b)
    ctas, groups = device.sms(max_sms) // 2 * 2, 1 if sizes is None else sizes.shape[0]
    m, n = a_matrix.shape[-2], b_matrix.shape[-2]
    width = tiles.choose_gradient_width(groups, m, n, ctas) if accumulate else _TILE_COLUMNS
    floats = out.dtype == torch.float32
    params = WgradParams(
        maps=(device.tensor_map(a_matrix, _TILE_COLUMNS), device.tensor_map(b_matrix, width)),
        out_map=device.tensor_map(out, _STRIP_ROWS, 32) if floats else device.tensor_map(out, _SLAB_ROWS),
        ahead_map=device.tensor_map(out, _SLAB_ROWS, _TILE_COLUMNS) if accumulate else b"",
        scales=(a[1], b[1]),
        values=(a_values, b_values),
        sizes=sizes,
        depth=a_matrix.numel() // m,
        rows=(m, n),
        groups=groups,
        k_blocks=a[1].shape[1],
        flat=a_values.dim() == 1,
        by_blocks=a_values.dim() == 3,
        adds=accumulate,
        width=width,
    )
    kernel = f"{'fp32' if floats else 'bf16'}_{width}"
    scratch_bytes = 0 if sizes is None else ctas * _SCRATCH_BYTES
    device.launch("wgrad", kernel, params, ctas, _THREADS, SHARED_BYTES, scratch_bytes)
