"""The layer by vLLM's Triton experts, where vLLM is installed."""

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, FP8, Quantized
from moe_runtime.bench.padding import pad_to, padded_biases, padded_inputs, padded_model, padded_rows
from moe_runtime.bench.random_experts import GPT_OSS_GATE, Inputs, Model, shared, weights_of

Tiles = dict[str, int]
ACTIVATIONS = {  # vLLM's names
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "relu2": "relu2_no_mul",
    GPT_OSS_GATE: "swigluoai",
}
_SMALL_BLOCK = 64
# For shapes that vLLM has not tuned: its commonest choices for other shapes on Hopper, and some larger ones.
# By the most tokens: BLOCK_SIZE_M, BLOCK_SIZE_N, GROUP_SIZE_M, warps and stages.
_CANDIDATES = {
    1: [(16, 64, 1, 4, 5), (16, 64, 1, 4, 8), (16, 128, 1, 4, 4)],
    256: [(16, 64, 1, 4, 5), (16, 128, 1, 4, 3), (16, 128, 1, 4, 5)],
    2048: [(32, 128, 16, 4, 3), (64, 128, 16, 4, 4), (64, 256, 16, 8, 4), (128, 128, 16, 8, 4)],
    2**31: [(64, 128, 16, 4, 4), (64, 128, 1, 4, 3), (64, 256, 16, 8, 4), (128, 128, 16, 8, 4)],
}


def _run(
    inputs: Inputs,
    gate_up: Quantized,
    down: Quantized,
    tiles: Tiles | None,
    block: int = BLOCK,
    activation: str | None = None,
    **biases: Tensor,
) -> Tensor:
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    x, ids, router_weights = inputs
    options = {"activation": fused_moe.MoEActivation(activation)} if activation else {}
    recipe = fp8_w8a8_moe_quant_config(gate_up[1], down[1], block_shape=[block, block], **biases)
    with fused_moe.override_config(tiles):
        return fused_experts(x, gate_up[0], down[0], router_weights, ids, quant_config=recipe, **options)


def _tuned_tiles(experts: int, intermediate: int, tokens: int, block: int = BLOCK) -> dict[str, Tiles | None]:
    """None, for the tiles that vLLM picks, and those that it has tuned for this shape on the H100 or the H200."""
    found: dict[str, Tiles | None] = {"default": None}
    folder = Path(str(distribution("vllm").locate_file("vllm/model_executor/layers/fused_moe/configs")))
    pattern = f"E={experts},N={intermediate},device_name=NVIDIA_H[12]00*,dtype=fp8_w8a8,block_shape=?{block},*].json"
    for file in sorted(folder.glob(pattern)):
        tuned = {int(batch): tiles for batch, tiles in json.loads(file.read_text()).items() if batch.isdigit()}
        found[file.name.partition("NVIDIA_")[2][:4]] = tuned[min(tuned, key=lambda batch: abs(batch - tokens))]
    return found


def layer(
    x: Tensor, ids: Tensor, router_weights: Tensor, gate_up: Quantized, down: Quantized
) -> dict[str, Callable[[], Tensor]]:
    run, (experts, _, intermediate) = partial(_run, (x, ids, router_weights), gate_up, down), down[0].shape
    settings = _tuned_tiles(experts, intermediate, len(x))
    return {f"vLLM Triton/{name}": partial(run, tiles) for name, tiles in settings.items()}


def _candidate_tiles(tokens: int, block: int) -> dict[str, Tiles]:
    """A tile is one block deep, so smaller blocks get more stages."""
    found = {}
    for m, n, group, warps, stages in next(each for most, each in _CANDIDATES.items() if tokens <= most):
        stages *= BLOCK // block
        sizes = {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": block, "GROUP_SIZE_M": group}
        found[f"{m}x{n}, group {group}, {stages} stages"] = sizes | {"num_warps": warps, "num_stages": stages}
    return found


def is_interleaved(model: Model) -> bool:
    """vLLM's gpt-oss activation takes gate and up rows in turns."""
    return model.activation == GPT_OSS_GATE


def _regrouped(values: Tensor, row_scales: Tensor, depth: int, block: int) -> Quantized:
    """From bytes [E, N, K] with scales [E, N, K/128] to `depth` columns in square blocks.

    A block takes its rows' largest scale. The others are powers of two below it, so only subnormal values round.
    """
    row_scales = row_scales.repeat_interleave(BLOCK // block, 2)[..., : depth // block].unflatten(1, (-1, block))
    scales = row_scales.amax(2).clamp_min(torch.finfo().tiny)  # a block may be all padding
    values = pad_to(values, 2, depth).view(FP8)
    for own, ratios in zip(values, (row_scales / scales[:, :, None]).flatten(1, 2), strict=True):
        own.copy_(own.float() * ratios.repeat_interleave(block, 1))
    return values, scales


def _family_weights(model: Model, block: int, device: torch.device) -> list[Any]:
    """gate_up, down and their biases, for sizes that are multiples of `block`."""
    weights, padded = weights_of(model, device), padded_model(model, block, block)
    rows_of = partial(padded_rows, padded, interleaved=is_interleaved(model))
    values = rows_of([weight.values.view(torch.uint8) for weight in weights])
    scales = rows_of([weight.scales.repeat_interleave(BLOCK, 1)[:, : weight.shape[1]] for weight in weights])
    regrouped = map(partial(_regrouped, block=block), values, scales, (padded.hidden, padded.intermediate))
    return [*regrouped, *padded_biases(model, padded, device, is_interleaved(model))]


def _run_family(model: Model, block: int, inputs: Inputs, tiles: Tiles | None) -> Tensor:
    build = partial(_family_weights, model, block, device := inputs[0].device)
    gate_up, down, first, second = shared(model, device, ("Triton", model, block), build)
    out = _run(inputs, gate_up, down, tiles, block, ACTIVATIONS[model.activation], w1_bias=first, w2_bias=second)
    return out[:, : model.hidden]


def family(model: Model, inputs: Inputs) -> dict[str, Callable[[], Tensor]]:
    """vLLM takes only sizes that its blocks divide, so others run both ways that `family_note` names."""
    tokens = len(inputs[0])
    calls: dict[str, Callable[[], Tensor]] = {}
    for block in (BLOCK,) if padded_model(model, BLOCK, BLOCK) == model else (BLOCK, _SMALL_BLOCK):
        padded = padded_model(model, block, block)
        run = partial(_run_family, model, block, padded_inputs(inputs, padded))
        settings = _tuned_tiles(model.experts, padded.intermediate, tokens, block) | _candidate_tiles(tokens, block)
        calls |= {f"vLLM Triton/blocks of {block}, {name}": partial(run, tiles) for name, tiles in settings.items()}
    return calls


def family_note(model: Model) -> str | None:
    padded = padded_model(model, BLOCK, BLOCK)
    return (
        f"vLLM Triton refuses H x I = {model.hidden} x {model.intermediate} in blocks of {BLOCK}. It has the faster of "
        f"{padded.hidden} x {padded.intermediate}, padded with zeros beforehand, and blocks of {_SMALL_BLOCK}."
        if padded != model
        else None
    )
