"""Launches cuda/elementwise/activations.cu."""

import torch
from torch import Tensor

from moe_kernels.activations import Activation
from moe_kernels.formats import Quantized
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.elementwise import ActivateParams, ExpertRows

_WARPS, _WARP_COLUMNS = 8, 512
_LARGEST = torch.finfo(torch.float32).max


def _expert_rows(
    rows: Tensor, counts: Tensor, bias: Tensor | None, row_weights: Tensor | None, columns: int
) -> ExpertRows:
    return ExpertRows(
        rows=rows,
        bias=bias,
        row_weights=row_weights,
        counts=counts,
        experts=len(counts),
        capacity=rows.shape[-2],
        masked=rows.dim() == 3,
        columns=columns,
    )


def _launch(kernel: str, params: bytes, rows: Tensor, columns: int, counts: Tensor) -> None:
    warps = rows.shape[:-1].numel() * -(-columns // _WARP_COLUMNS)
    if warps and len(counts):
        loaded(rows.get_device()).launch("activations", kernel, params, -(-warps // _WARPS), 32 * _WARPS)


def activate_rows(
    gate_up: Tensor,
    counts: Tensor,
    bias: Tensor | None,
    row_weights: Tensor | None,
    activation: Activation,
    out: Quantized,
) -> None:
    params = ActivateParams(
        input=_expert_rows(gate_up, counts, bias, row_weights, out[0].shape[-1]),
        out=out[0],
        out_scales=out[1],
        alpha=activation.alpha,
        limit=min(activation.limit, _LARGEST),
        shift=activation.shift,
    )
    _launch(f"activate_{activation.name}", params, gate_up, out[0].shape[-1], counts)


def add_bias(rows: Tensor, counts: Tensor, bias: Tensor, row_weights: Tensor | None) -> None:
    _launch("add_bias", _expert_rows(rows, counts, bias, row_weights, rows.shape[-1]), rows, rows.shape[-1], counts)
