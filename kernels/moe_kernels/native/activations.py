"""Launches cuda/gate.cu."""

import struct

import torch
from torch import Tensor

from moe_kernels.activations import Activation
from moe_kernels.formats import Quantized
from moe_kernels.jit.launch import VIEW, loaded, view

_ROWS = struct.Struct(VIEW * 3 + "Q4i")
_GATE = struct.Struct(VIEW * 2 + "3f4x")
_WARPS, _WARP_COLUMNS = 8, 512
_LARGEST = torch.finfo(torch.float32).max


def _launch(
    kernel: str, rows: Tensor, counts: Tensor, bias: Tensor | None, weights: Tensor | None, columns: int, rest: bytes
) -> None:
    warps = rows.shape[:-1].numel() * -(-columns // _WARP_COLUMNS)
    if not warps or not len(counts):
        return
    params = _ROWS.pack(
        *view(rows, in_bytes=True),
        *view(bias, in_bytes=True),
        *view(None if weights is None else weights.unsqueeze(-1)),
        counts.data_ptr(),
        len(counts),
        rows.shape[-2],
        rows.dim() == 3,
        columns,
    )
    loaded(rows.get_device()).launch("gate", kernel, params + rest, -(-warps // _WARPS), 32 * _WARPS)


def activate_rows(
    gate_up: Tensor,
    counts: Tensor,
    bias: Tensor | None,
    row_weights: Tensor | None,
    activation: Activation,
    out: Quantized,
) -> None:
    rest = _GATE.pack(*view(out[0]), *view(out[1]), activation.alpha, min(activation.limit, _LARGEST), activation.shift)
    _launch("gate_rows", gate_up, counts, bias, row_weights, out[0].shape[-1], rest)


def add_bias(rows: Tensor, counts: Tensor, bias: Tensor, row_weights: Tensor | None) -> None:
    _launch("add_bias", rows, counts, bias, row_weights, rows.shape[-1], b"")
