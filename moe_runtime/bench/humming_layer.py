"""The layer on Humming's GEMMs and its kernel for activation and quantisation, in each of its settings."""

import functools
import json
import math
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.activations import Gate
from moe_kernels.formats import BLOCK, Quantized, group_of
from moe_runtime.bench.humming_baseline import fp8_gemm
from moe_runtime.bench.padding import padded_biases, padded_four_bit, padded_inputs, padded_model
from moe_runtime.bench.random_experts import Inputs, Model, shared

_INPUTS = "BF16", "FP8 in groups", "FP8 by row"
# Each setting compiles kernels of its own, so none is tried at a token count where it cannot win.
_DECODE_TOKENS = 128  # above it the GEMMs are not bound by memory, and BF16 inputs halve their rate
_PDL_TOKENS = 1024  # above it a launch is under 1% of the layer
_WIDTH_STEP = 256  # to which vLLM pads Humming's weights


class _Setting(NamedTuple):
    inputs: str
    is_indexed: bool  # the GEMMs gather and scatter their rows; otherwise rows are sorted beforehand
    column_major: bool  # the inputs' scales
    pdl: bool

    def __str__(self) -> str:
        layout = "indexed" if self.is_indexed else "contiguous"
        return f"{self.inputs}, {layout}" + ", column-major" * self.column_major + ", PDL" * self.pdl

    def suits(self, tokens: int) -> bool:
        if self.inputs == "BF16" and not (self.is_indexed and tokens <= _DECODE_TOKENS):
            return False
        if self.column_major and (self.is_indexed or self.inputs != "FP8 in groups"):
            return False
        return (self.is_indexed or tokens >= _DECODE_TOKENS) and (tokens <= _PDL_TOKENS or not self.pdl)


def _input_type(inputs: str, group: int) -> dict[str, Any]:
    by_row = {"dtype": "float8e4m3"}
    return {} if inputs == "BF16" else by_row if inputs == "FP8 by row" else {**by_row, "group_size": group}


def _gemms(model: Model, fp8: list[Quantized], inputs: str, device: torch.device) -> list[Any]:
    from humming.layer import HummingLayer

    if fp8:
        return [fp8_gemm(weights, _input_type(inputs, BLOCK)) for weights in fp8]
    padded, group, is_mxfp4 = padded_model(model, BLOCK, BLOCK), group_of(model.format), model.format == "mxfp4"
    weight_type = {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"} if is_mxfp4 else {"dtype": "uint4"}
    input_type = _input_type(inputs, BLOCK if is_mxfp4 else group)
    options = {"num_experts": model.experts, "has_bias": model.bias, "torch_dtype": torch.bfloat16}
    gemms, biases = [], padded_biases(model, padded, device, False)
    for (packed, scales), bias in zip(padded_four_bit(model, padded, device, False), biases, strict=True):
        with device:
            sizes = packed.shape[1], 2 * packed.shape[2]
            gemm = HummingLayer(*sizes, weight_type | {"group_size": group}, dict(input_type), _WIDTH_STEP, **options)
        gemm.weight.data.view(torch.uint8).copy_(packed)
        gemm.weight_scale.data.copy_(scales.view(torch.float8_e8m0fnu) if is_mxfp4 else scales)
        if bias is not None:
            gemm.bias.data.copy_(bias)
        gemm.transform()
        gemms.append(gemm)
    return gemms


def _activation(model: Model) -> dict[str, str]:
    """A C++ expression of the gate `a` and the up value `b`, with the fast exponential and division."""
    gate = model.activation if isinstance(model.activation, Gate) else Gate()
    a, b = "a", "b"
    if gate != Gate():
        a, b = f"fminf(a, {gate.limit}f)", f"(fminf(fmaxf(b, -{gate.limit}f), {gate.limit}f) + {gate.shift}f)"
    power = 'float e; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(g * SLOPE));'
    body = f"{power} return __fdividef(g * u, 1.f + e);".replace("SLOPE", f"{-gate.alpha / math.log(2)}f")
    return {"activation_type": "binary_split", "activation_impl": f"[](float g, float u) {{ {body} }}({a}, {b})"}


def _prepare(model: Model, fp8: list[Quantized], inputs: Inputs, setting: _Setting) -> Callable[[], Tensor]:
    from humming.forward import may_process_input
    from humming.tune import get_heuristics_config

    from moe_runtime.bench import triton_slots

    x, ids, router_weights = padded_inputs(inputs, padded_model(model, BLOCK, BLOCK))
    build = functools.partial(_gemms, model, fp8, setting.inputs, x.device)
    gemms = shared(model, x.device, ("Humming", model, setting.inputs), build)
    compute: dict[str, Any] = {"gemm_type": "indexed" if setting.is_indexed else "grouped_contiguous"}
    compute |= {"use_m_major_input_scale": setting.column_major}
    tunings = [get_heuristics_config(gemm.humming_config, ids.numel(), **compute) for gemm in gemms]
    tiles = [tuning["block_shape"][0] for tuning in tunings] if setting.is_indexed else None
    orders = triton_slots.empty_orders(ids, model.experts)
    places = None if setting.is_indexed else orders.rows[0, : ids.numel()].view_as(ids)

    def project(which: int, rows: Tensor, **steps: Any) -> Tensor:
        gemm, starts = gemms[which], orders.starts[which if setting.is_indexed else 0, : model.experts + 1]
        rows, group_scales, row_scales = may_process_input(
            gemm.humming_config, rows, m_major_scale=setting.column_major, use_pdl=setting.pdl, **steps
        )
        indexed: dict[str, Any] = {"sorted_ids": orders.rows[which], "expert_ids": orders.owners[which]}
        indexed |= {"num_tokens_padded": starts[-1:], "top_k": 1 if which else model.top_k}
        return gemm(
            rows,
            input_scale=row_scales if group_scales is None else group_scales,
            valid_shape_m=ids.numel(),
            compute_config=json.dumps(compute),
            tuning_config=json.dumps(tunings[which] | {"use_pdl": setting.pdl}),
            **(indexed if setting.is_indexed else {"expert_layout": starts}),
        )

    def run() -> Tensor:
        triton_slots.sort_slots(ids, model.experts, tiles, orders)
        projected = project(0, x) if places is None else project(0, x, layout="scatter", scatter_idx=places)
        return triton_slots.combine(project(1, projected, **_activation(model)), places, router_weights)

    return run


def layer(model: Model, inputs: Inputs, *fp8: Quantized) -> dict[str, Callable[[], Tensor]]:
    """For SwiGLU or a `Gate`, on the model's random 4-bit experts or else on gate_up and down in `fp8`.

    A setting's first call prepares it, so a failure there is reported.
    """
    prepared = functools.cache(functools.partial(_prepare, model, list(fp8), inputs))
    settings = (_Setting(*each) for each in product(_INPUTS, (True, False), (False, True), (False, True)))

    def run(setting: _Setting) -> Tensor:
        return prepared(setting)()[:, : model.hidden]

    return {f"Humming/{each}": functools.partial(run, each) for each in settings if each.suits(len(inputs[0]))}
