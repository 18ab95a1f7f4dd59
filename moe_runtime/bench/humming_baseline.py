"""The grouped GEMMs by Humming, where humming-kernels is installed."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.formats import BLOCK, Quantized

_FP8_GROUPS: dict[str, Any] = {"dtype": "float8e4m3", "group_size": BLOCK}


def fp8_gemm(weights: Quantized, inputs: dict[str, Any] = _FP8_GROUPS) -> Any:
    """`inputs` is Humming's description of the rows' type."""
    from humming.layer import HummingLayer

    experts, n, k = weights[0].shape
    blocks = _FP8_GROUPS | {"group_size_n": BLOCK, "scale_dtype": "float32", "scale_type": "block"}
    layer = HummingLayer(n, k, blocks, dict(inputs), num_experts=experts, torch_dtype=torch.bfloat16)
    layer.to(weights[0].device)
    for parameter, tensor in zip((layer.weight, layer.weight_scale), weights, strict=True):
        parameter.data.view(torch.uint8).copy_(tensor.view(torch.uint8))
    layer.transform()
    return layer


def grouped(x: Quantized, weights: Quantized, counts: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Contiguous or masked, by the rows' shape. The first call repacks the weights, so a failure there is reported."""
    is_masked, layer = x[0].dim() == 3, functools.cache(lambda: fp8_gemm(weights))
    values, scales = (tensor.flatten(0, -2).contiguous() for tensor in x)
    out = values.new_empty((*x[0].shape[:-1], weights[0].shape[1]), dtype=torch.bfloat16)
    gemm_type = "grouped_masked" if is_masked else "grouped_contiguous"
    options = {
        "expert_layout": counts if is_masked else pad(counts.cumsum(0), (1, 0)),
        "valid_shape_m": int(counts.sum()),
        "compute_config": json.dumps({"gemm_type": gemm_type}),
    }

    @functools.cache
    def with_pdl() -> str:
        """Its own choice of tiles. The argument `use_pdl` reaches only its quantiser, which does not run here."""
        from humming.tune import get_heuristics_config

        tuning = get_heuristics_config(layer().humming_config, options["valid_shape_m"], gemm_type=gemm_type)
        return json.dumps(tuning | {"use_pdl": True})

    def run(use_pdl: bool) -> Tensor:
        layer()(values, out.flatten(0, -2), scales, tuning_config=with_pdl() if use_pdl else None, **options)
        return out

    return {"Humming/plain": functools.partial(run, False), "Humming/PDL": functools.partial(run, True)}
