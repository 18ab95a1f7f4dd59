"""FP8 kernels for Mixture-of-Experts layers: tensors in, tensors out.

Hopper GPUs run CUDA kernels. Every other device runs a PyTorch reference with the same recipe.
"""

from moe_kernels.gemm import dense_gemm, grouped_gemm, grouped_swiglu
from moe_kernels.mqa import mqa_logits, paged_mqa_logits
from moe_kernels.quantization import dequantize, dequantize_weights, quantize, quantize_weights
from moe_kernels.router import select_experts
from moe_kernels.wgrad import grouped_weight_gradient, weight_gradient

__all__ = [
    "dense_gemm",
    "dequantize",
    "dequantize_weights",
    "grouped_gemm",
    "grouped_swiglu",
    "grouped_weight_gradient",
    "mqa_logits",
    "paged_mqa_logits",
    "quantize",
    "quantize_weights",
    "select_experts",
    "weight_gradient",
]
