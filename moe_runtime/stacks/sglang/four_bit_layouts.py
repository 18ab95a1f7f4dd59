"""How each of SGLang's 4-bit methods holds a layer that it has loaded, before it repacks it for its own kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import round_up
from moe_kernels.four_bit import INT4_GROUPS, MXFP4_GROUP, FourBitWeight, Int4, Mxfp4, Nvfp4
from moe_runtime.loading.int4 import bytes_of, even_group, from_awq, regrouped
from moe_runtime.stacks.four_bit import compressed_nvfp4, modelopt_nvfp4
from moe_runtime.stacks.rerouting import Unsupported
from moe_runtime.stacks.sglang import features

Stored = Callable[[str], Tensor]  # one expert's part of a parameter, by what follows "w13_" or "w2_" in its name


class Layout(NamedTuple):
    read: Callable[[Stored], FourBitWeight]  # one matrix, with a row for each output. SGLang may have padded it.
    width: int  # of this rank's share, without that padding
    interleaved: bool = False  # gate and up rows alternate


def _mxfp4(values: str, scales: str, stored: Stored) -> Mxfp4:
    exponents = stored(scales)
    if exponents.itemsize > 1:  # the `fp8` method loads the powers of two into floats
        exponents = exponents.to(torch.float8_e8m0fnu)
    return Mxfp4(stored(values).view(torch.uint8), exponents.view(torch.uint8))


def _modelopt_nvfp4(stored: Stored) -> Nvfp4:
    return modelopt_nvfp4(stored("weight"), stored("weight_scale"), stored("weight_scale_2"))


def _compressed_nvfp4(stored: Stored) -> Nvfp4:
    return compressed_nvfp4(stored("weight_packed"), stored("weight_scale"), stored("weight_global_scale"))


def _symmetric_int4(values: str, scales: str, stored: Stored) -> Int4:
    """Words [K/8, N] and scales [groups, N], as GPTQ has them. SGLang transposes compressed-tensors' to match."""
    return Int4(bytes_of(stored(values).T), stored(scales).T)


def _awq(stored: Stored) -> Int4:
    packed, zeros = from_awq(stored("qweight"), stored("qzeros"))
    return Int4(packed, stored("scales").T, zeros)


def _int4_layout(layer: Any, read: Callable[[Stored], Int4], bits: int, group: int, reorders: bool = False) -> Layout:
    """A `group` of -1 is a whole row."""
    hidden, width = layer.hidden_size, layer.intermediate_size_per_partition
    if bits != 4:
        raise Unsupported(f"the weights have {bits} bits; integers must have 4")
    if reorders:
        raise Unsupported("the checkpoint reorders the columns (desc_act or actorder); a group's must be adjacent")
    if group > 0 and (hidden % group or width % group):
        raise Unsupported(f"the hidden size is {hidden} and a rank's width {width}; groups of {group} must divide both")
    if (even := even_group(group, hidden, width)) not in INT4_GROUPS:
        raise Unsupported(f"the groups split only into {even} values; they must split into {min(INT4_GROUPS)}")
    return Layout(lambda stored: regrouped(*read(stored), group if group > 0 else max(hidden, width), even), width)


def _compressed_int4_layout(layer: Any, scheme: Any) -> Layout:
    if not scheme.sym:
        raise Unsupported("the weights have zero points, which SGLang does not load as compressed-tensors stores them")
    read = partial(_symmetric_int4, "weight_packed", "weight_scale")
    return _int4_layout(layer, read, scheme.num_bits, scheme.group_size, scheme.actorder in ("group", "dynamic"))


def _gptq_layout(layer: Any, scheme: Any) -> Layout:
    config, read = scheme.quant_config, partial(_symmetric_int4, "qweight", "scales")
    if not config.is_sym:
        raise Unsupported("the weights have zero points, which SGLang does not keep for GPTQ")
    return _int4_layout(layer, read, config.weight_bits, config.group_size, config.desc_act)


def _awq_layout(layer: Any, scheme: Any) -> Layout:
    return _int4_layout(layer, _awq, scheme.quant_config.weight_bits, scheme.quant_config.group_size)


def _gpt_oss_layout(layer: Any, method: Any) -> Layout:
    """The model gives each rank whole groups: 736 of 2880 over four ranks."""
    width = round_up(layer.intermediate_size_per_partition, MXFP4_GROUP)
    return Layout(partial(_mxfp4, "weight", "weight_scale"), width, features.is_interleaved(layer.moe_runner_config))


def _plain(read: Callable[[Stored], FourBitWeight]) -> Callable[[Any, Any], Layout]:
    return lambda layer, owner: Layout(read, layer.intermediate_size_per_partition)


_deepseek_layout = _plain(partial(_mxfp4, "weight", "weight_scale_inv"))
# By exact name: a subclass or a wrapper may arrange the weights in its own way.
_LAYOUTS = {
    "Mxfp4MoEMethod": _gpt_oss_layout,
    "Mxfp4MarlinMoEMethod": _deepseek_layout,
    "Fp8MoEMethod": _deepseek_layout,
    "CompressedTensorsW4A16Mxfp4MoE": _plain(partial(_mxfp4, "weight_packed", "weight_scale")),
    "CompressedTensorsWNA16MoE": _compressed_int4_layout,
    "GPTQMarlinMoEScheme": _gptq_layout,
    "AWQMoEScheme": _awq_layout,
    "ModelOptNvFp4FusedMoEMethod": _plain(_modelopt_nvfp4),
    "CompressedTensorsW4A16Nvfp4MoE": _plain(_compressed_nvfp4),
}


def has_layout(owner: Any) -> bool:
    """`owner` is a layer's method or scheme. The `fp8` method may be told to widen DeepSeek-V4's experts to FP8."""
    if type(owner).__name__ == "Fp8MoEMethod":
        return getattr(owner, "is_fp4_expert", False) and not getattr(owner, "dequant_fp4_to_fp8", False)
    return type(owner).__name__ in _LAYOUTS


def layout_of(layer: Any, owner: Any) -> Layout:
    """Raises `Unsupported`, with the reason."""
    layout = _LAYOUTS[name := type(owner).__name__](layer, owner)
    if features.is_interleaved(layer.moe_runner_config) and not layout.interleaved:
        raise Unsupported(f"gate and up rows alternate; in {name} the gate's must come first")
    return layout
