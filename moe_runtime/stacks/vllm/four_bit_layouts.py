"""The layouts of 4-bit experts that vLLM loads, and how each becomes one that our kernels read.

No value or scale changes. Each is moved within vLLM's own parameter, which grows only where its rows do not fill
whole runs of 16 bytes. The parameters stay contiguous, as EPLB needs them, so a call cuts that padding off.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, FusedMoEQuantDesc
from vllm.model_executor.utils import move_parameter, replace_parameter

from moe_kernels.formats import ROW_ALIGNMENT, group_of, round_up, weight_of
from moe_kernels.four_bit import FourBitWeight, Int4, Mxfp4
from moe_runtime.loading import int4
from moe_runtime.loading.quantization import Quantization
from moe_runtime.models.model_experts import gate_first
from moe_runtime.stacks.four_bit import PROJECTIONS, compressed_nvfp4, modelopt_nvfp4
from moe_runtime.stacks.vllm import features


class Layout(NamedTuple):
    """Of one of vLLM's quantisation methods."""

    kind: str  # "mxfp4", "nvfp4" or "int4"
    names: tuple[str, ...]  # of a projection's parameters, in the order of our weight's tensors
    read: Callable[..., FourBitWeight]  # from one expert's part of each
    group: int  # values that share a stored scale; -1 for a whole row
    bits: int = 4
    has_biases: bool = False  # whether vLLM loads them

    def format(self, hidden: int, intermediate: int) -> str:
        if self.kind != "int4":
            return self.kind
        group = int4.even_group(self.group, hidden, intermediate)
        return f"int4_g{group}{'_zeros' if len(self.names) == 3 else ''}"


class _Matrix(dict[str, Tensor]):
    """One matrix's tensors, which a checkpoint's reader takes for its files."""

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self[name].shape)

    def dtype(self, name: str) -> str:
        return {torch.int32: "I32", torch.float32: "F32"}[self[name].dtype]

    def read(self, name: str, index: None = None) -> Tensor:
        return self[name]


def _read_by(reader: Any, method: str, **tensors: Tensor | None) -> Any:
    matrix = _Matrix({name: tensor for name, tensor in tensors.items() if tensor is not None})
    return reader(matrix, next(iter(matrix)), Quantization(method)).read(matrix, None, None)


def _compressed(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Int4:
    tensors = {"weight_packed": words, "weight_scale": scales, "weight_zero_point": zeros}
    return Int4(*_read_by(int4.compressed_int4, "compressed-tensors", **tensors))


def _in_bytes(packed: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Int4:
    """`moe_wna16` repacks GPTQ and AWQ as it loads them, to the order of compressed-tensors."""
    words = None if zeros is None else zeros.T.flatten().view(torch.int32).view(zeros.shape[1], -1).T
    return _compressed(packed.view(torch.int32), scales, words)


def _qweight(method: str) -> Callable[..., Int4]:
    def read(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Int4:
        given = words.new_zeros(len(scales), scales.shape[1] // 8) if zeros is None else zeros
        packed, groups, points = _read_by(int4.qweight, method, qweight=words, scales=scales, qzeros=given)
        return Int4(packed, groups, None if zeros is None else points)

    return read


def layout_of(name: str, method: Any) -> Layout | None:
    """For the name of a class of vLLM's, and a method of that class."""

    def integers(config: Any, read: Any, has_zeros: bool, has_biases: bool = False) -> Layout:
        names = ("qweight", "scales", "qzeros")[: 2 + has_zeros]
        return Layout("int4", names, read, config.group_size, config.weight_bits, has_biases)

    match name:
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod":
            return Layout("mxfp4", ("weight", "weight_scale"), Mxfp4, 32, has_biases=True)
        case "PackedMxfp4MoEMethod" | "CompressedTensorsW4A4Mxfp4MoEMethod" | "CompressedTensorsW4A8Mxfp4MoEMethod":
            return Layout("mxfp4", ("weight_packed", "weight_scale"), Mxfp4, 32, has_biases=True)
        case "ModelOptNvFp4FusedMoE":
            group = method.quant_config.group_size
            return Layout("nvfp4", ("weight", "weight_scale", "weight_scale_2"), modelopt_nvfp4, group)
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return Layout("nvfp4", ("weight_packed", "weight_scale", "weight_global_scale"), compressed_nvfp4, 16)
        case "CompressedTensorsWNA16MoEMethod":
            names = ("weight_packed", "weight_scale", "weight_zero_point")[: 2 if method.symmetric else 3]
            return Layout("int4", names, _compressed, method.group_size, method.num_bits, has_biases=True)
        case "AutoGPTQMoEMethod":  # vLLM takes only symmetric ones here
            return integers(method.quant_config, _qweight("gptq"), False, has_biases=True)
        case "AutoAWQMoEMethod":
            return integers(method.quant_config, _qweight("awq"), method.quant_config.zero_point)
        case "MoeWNA16Method":
            return integers(method.quant_config, _in_bytes, method.quant_config.has_zp)
    return None


@dataclasses.dataclass
class FourBitTensors(FusedMoEQuantConfig):
    """vLLM's record of a layer's scales and biases. It names no format for the tokens, so they travel as they are."""

    weight_format: str = ""
    depths: tuple[int, ...] = ()  # K of each projection

    def weights(self, w1: Tensor, w2: Tensor) -> tuple[Any, Any]:
        return self._weight(w1, self._w1, self.depths[0]), self._weight(w2, self._w2, self.depths[1])

    def _weight(self, packed: Tensor, rest: Any, depth: int) -> Any:
        groups = depth // group_of(self.weight_format)
        third = rest.alpha_or_gscale if rest.zp is None else rest.zp[..., :groups]
        return weight_of(packed[..., : depth // 2], rest.scale[..., :groups], third)


def prepare(layer: Any, layout: Layout) -> FourBitTensors:
    """For a `RoutedExperts`, after each load."""
    moe = layer.moe_config
    depths = moe.hidden_dim, moe.intermediate_size_per_partition
    format, parts = layout.format(*depths), []
    has_biases = layout.has_biases and bool(moe.has_bias or layer._loaded_expert_biases)
    for projection in PROJECTIONS:
        names = [f"{projection}_{name}" for name in layout.names]
        alternates = projection == "w13" and moe.activation.value == features.INTERLEAVED
        _lay_out(layer, names, layout, format, alternates)
        if names[0] != f"{projection}_weight":
            move_parameter(layer, names[0], f"{projection}_weight")
        bias = getattr(layer, f"{projection}_bias") if has_biases else None
        if bias is not None:  # the kernels read FP32
            replace_parameter(layer, f"{projection}_bias", (gate_first(bias, -1) if alternates else bias).float())
        _, scales, third, *_ = *(getattr(layer, name) for name in names), None
        factors, zeros = (third, None) if layout.kind == "nvfp4" else (None, third)
        parts.append(FusedMoEQuantDesc(layout.kind, None, scales, factors, zeros, bias))
    return FourBitTensors(FusedMoEQuantDesc(), FusedMoEQuantDesc(), *parts, weight_format=format, depths=depths)


def _lay_out(layer: Any, names: list[str], layout: Layout, format: str, alternates: bool) -> None:
    """One expert at a time, so that no second copy of the weights is needed."""
    stored = [getattr(layer, name).data for name in names]
    laid: list[Tensor] = []
    for expert in range(len(stored[0])):
        weight = layout.read(*(tensor[expert] for tensor in stored))
        if isinstance(weight, Int4):  # both projections need one size of group
            weight = int4.regrouped(*weight, weight.shape[-1] // weight.scales.shape[-1], group_of(format))
        parts = [gate_first(part, -2) if alternates else part.clone() for part in weight if part is not None]
        laid = laid or [_room(tensor, part) for tensor, part in zip(stored, parts, strict=True)]
        for tensor, part in zip(laid, parts, strict=True):
            tensor[expert, :, : part.shape[1]] = part
    if layout.kind == "nvfp4":
        laid[2] = laid[2][..., :1].contiguous()
    for name, tensor in zip(names, laid, strict=True):
        replace_parameter(layer, name, tensor)  # after a reload it keeps the address, which CUDA graphs have


def _room(stored: Tensor, part: Tensor) -> Tensor:
    """For each expert's `part`, with aligned rows: the memory of `stored`, if that has the size."""
    shape = len(stored), len(part), round_up(part.shape[1], ROW_ALIGNMENT // part.itemsize)
    if math.prod(shape) * part.itemsize == stored.nbytes:
        return stored.flatten().view(part.dtype).view(shape)
    return part.new_zeros(shape)
