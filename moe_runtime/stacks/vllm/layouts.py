"""The layouts of FP8 experts that vLLM loads, and how each becomes one that our kernels read.

Nothing is quantised again: values and scales are only moved, once, within vLLM's own tensors.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.utils import replace_parameter

from moe_kernels.formats import BLOCK, Quantized, blocks
from moe_runtime.stacks.vllm import BACKEND, features

BLOCKS, ROWS = keys.kFp8Static128BlockSym, keys.kFp8StaticChannelSym
TOKEN_BLOCKS, TOKENS = keys.kFp8Dynamic128Sym, keys.kFp8DynamicTokenSym
# Where a rank's intermediate size is no whole number of blocks, vLLM repeats each scale over smaller blocks.
HALF_BLOCKS, _QUARTER_BLOCKS = (
    keys.create_fp8_quant_key(static=True, group_shape=keys.GroupShape(size, size)) for size in (64, 32)
)


def stored_key(weight_key: Any) -> Any:
    """The checkpoint's own format, for one that vLLM may have refined."""
    if weight_key not in (HALF_BLOCKS, _QUARTER_BLOCKS):
        return weight_key
    stored = getattr(get_current_vllm_config().quant_config, "weight_block_size", None)
    return BLOCKS if stored == [BLOCK, BLOCK] else weight_key


def unsupported_blocks(weight_key: Any, activation_key: Any) -> str | None:
    if weight_key != BLOCKS:
        return f"the weights are {weight_key}; they must be FP8 with an FP32 scale for each {BLOCK}x{BLOCK} block"
    if activation_key != TOKEN_BLOCKS:
        return f"the activations are {activation_key}; they must be FP8 with a dynamic scale for each 1x{BLOCK} block"
    return None


def unsupported_layout(layer: Any, weight_key: Any, activation_key: Any) -> str | None:
    """For a layer's `FusedMoEConfig`."""
    if weight_key == ROWS:
        allowed = "FP8 with a dynamic scale for each token"
        return None if activation_key == TOKENS else f"the activations are {activation_key}; they must be {allowed}"
    stored, width = stored_key(weight_key), layer.intermediate_size_per_partition
    if reason := unsupported_blocks(stored, activation_key):
        return reason if stored == BLOCKS else f"{reason}, or for each row"
    if layer.activation.value == features.INTERLEAVED:
        return (
            "gate and up rows alternate within each block, so they cannot be parted without rounding them again; "
            "the weights must have a scale for each row, as with --quantization fp8_per_channel"
        )
    if stored != weight_key and (layer.intermediate_size % BLOCK or layer.hidden_dim % BLOCK):
        return (
            f"the experts are {layer.intermediate_size} by {layer.hidden_dim}, and vLLM cannot load the scales of a "
            f"block that is not whole; the sizes must be multiples of {BLOCK}, or the weights have a scale for each row"
        )
    if stored != weight_key and width % (BLOCK // 2):
        return (
            f"a rank's intermediate size is {width}, which cuts blocks at both of its ends; it must be a multiple of "
            f"{BLOCK // 2} (--moe-backend {BACKEND} keeps a checkpoint's blocks whole)"
        )
    return None


def prepare(layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """vLLM calls this with its `RoutedExperts` after each load, and keeps what it returns."""
    # compressed-tensors gives a layer the key of our blocks, whatever its own are.
    if (shape := getattr(layer.quant_method, "weight_block_size", None)) and list(shape) != [BLOCK, BLOCK]:
        raise ValueError(f"the weights' block shape is {shape}; moe-runtime needs {[BLOCK, BLOCK]}")
    for name in "w13_bias", "w2_bias":
        if getattr(layer, name, None) is not None:  # the kernels read FP32, so each call would convert them
            replace_parameter(layer, name, getattr(layer, name).float())
    moe, bias = layer.moe_config, getattr(layer, "w13_bias", None)
    by_row = [w13] if bias is None else [w13, bias.data]
    if moe.activation.value == features.INTERLEAVED:
        _reorder([*by_row, w13_scale], 1, torch.arange(w13.shape[1]).view(-1, 2).T)
    if (refinement := getattr(layer.quant_method, "weight_scale_refine", None)) is None:
        return w13, w2, w13_scale, w2_scale
    step, width = refinement[0], w2.shape[2]
    # The order of the intermediate channels is free. A rank that begins inside a block moves that piece to its end.
    head = -moe.tp_rank * width % BLOCK
    channels, halves = torch.arange(width).roll(-head), torch.arange(moe.w13_num_shards)[:, None]
    if head:
        _reorder(by_row, 1, halves * width + channels)
        _reorder([w2], 2, channels)
    firsts = channels[::BLOCK] // (BLOCK // step)
    rows = (halves * (w13_scale.shape[1] // len(halves)) + firsts).flatten()
    w13_scale, w2_scale = w13_scale[:, rows.to(w13.device), ::step], w2_scale[:, ::step, firsts.to(w2.device)]
    return w13, w2, w13_scale.contiguous(), w2_scale.contiguous()


def _reorder(tensors: list[Tensor], axis: int, order: Tensor) -> None:
    """One expert at a time, so that no second copy of the weights is needed."""
    for tensor in tensors:
        data, index = tensor.data, order.flatten().to(tensor.device)
        for expert in data.view(torch.uint8) if data.itemsize == 1 else data:
            expert.copy_(expert.index_select(axis - 1, index))


def gate_and_up(values: Tensor, scales: Tensor, intermediate: int) -> Quantized | tuple[Quantized, Quantized]:
    """vLLM's up rows begin a block of their own, where in one operand of ours they would go on in the gate's last."""
    if values.shape[1] == intermediate or not intermediate % BLOCK or scales.shape[1] == values.shape[1]:
        return values, scales
    (gate, up), (gate_scales, up_scales) = values.chunk(2, 1), scales.chunk(2, 1)
    return (gate, gate_scales), (up, up_scales)


def rows_of(values: Tensor, scales: Tensor | None) -> Tensor | Quantized:
    """A token that came with one scale has it in each of its blocks."""
    if scales is None:
        return values
    count = blocks(values.shape[-1])
    return values, scales if scales.shape[-1] == count else scales.expand(*values.shape[:-1], count).contiguous()
