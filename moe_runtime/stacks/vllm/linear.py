"""`dense_gemm` as vLLM's first choice for block-FP8 linear layers."""

import logging
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.fp8.deep_gemm import DeepGemmFp8BlockLinearKernel
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from moe_kernels import dense_gemm, operators, quantize
from moe_kernels.backend import unsupported_reason
from moe_kernels.deep_gemm.settings import current
from moe_kernels.formats import BLOCK, FP8
from moe_runtime.stacks.vllm import log_once
from moe_runtime.stacks.vllm.layouts import unsupported_blocks


def _multiply(x: Tensor, x_scales: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    # While two microbatches overlap, vLLM keeps SMs for its communication by DeepGEMM's setting.
    return dense_gemm((x, x_scales), (weights, scales), max_sms=current.max_sms)


def _describe(x: Tensor, x_scales: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weights.shape[0]), dtype=torch.bfloat16)


_SCHEMA = "(Tensor x, Tensor x_scales, Tensor weights, Tensor scales) -> Tensor"
_block_linear = operators.define("block_linear", _SCHEMA, _multiply, _describe)


def _describe_quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=FP8), x.new_empty((x.shape[0], x.shape[1] // BLOCK), dtype=torch.float32)


_quantize = operators.define("quantize_rows", "(Tensor x) -> (Tensor, Tensor)", quantize, _describe_quantized)


def _quantize_input(x: Tensor, *unused: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Stands in for a `QuantFP8`, whose other arguments are for static scales."""
    return _quantize(x)


def _verdict(reason: str | None) -> tuple[bool, str | None]:
    if reason:
        log_once(logging.WARNING, f"moe-runtime leaves linear layers to vLLM: {reason}")
    return reason is None, reason


class MoeRuntimeLinearKernel(Fp8BlockLinearKernel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # In this form vLLM's compiler passes can fuse the quantisation into a norm or an activation.
        blocks = config.activation_quant_key.scale.group_shape
        self.quant_fp8 = QuantFP8(False, blocks, column_major_scales=True, use_ue8m0=False)
        self._attention_quantizes = get_current_vllm_config().compilation_config.pass_config.fuse_attn_quant is True
        log_once(logging.INFO, "moe-runtime runs the block-FP8 linear layers")

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return _verdict(unsupported_reason(torch.device(current_platform.device_type)))

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.out_dtype != torch.bfloat16:
            return _verdict(f"the model's dtype is {config.out_dtype}; it must be torch.bfloat16")
        return _verdict(unsupported_blocks(config.weight_quant_key, config.activation_quant_key))

    def input_quant_key(self) -> Any:
        return self.config.activation_quant_key

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, "is_bmm", False):  # the model hands these weights to DeepGEMM's einsum, in its layout
            DeepGemmFp8BlockLinearKernel(self.config).process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)
        params = self._get_layer_params(layer)
        # No norm or activation comes before attention's output projection, so its quantisation is a launch of its own.
        follows_attention = getattr(layer, "prefix", "").endswith(("o_proj", "out_proj"))
        if follows_attention and not self._attention_quantizes and not params.weight.shape[1] % BLOCK:
            self.quant_fp8 = _quantize_input
        if params.block_scale.dtype == torch.float8_e8m0fnu:
            replace_parameter(layer, params.block_scale_attr, params.block_scale.float())

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return _block_linear(A, As, B, Bs)


def install() -> None:
    """`register_linear_kernel` would put ours last, behind one that takes every layer."""
    kernels = linear._POSSIBLE_FP8_BLOCK_KERNELS.get(current_platform._enum, [])
    if MoeRuntimeLinearKernel not in kernels:
        kernels.insert(0, MoeRuntimeLinearKernel)
