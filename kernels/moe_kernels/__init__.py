"""FP8 kernels for Mixture-of-Experts layers: tensors in, tensors out.

Hopper GPUs run CUDA kernels. Every other device runs a PyTorch reference with the same recipe.
"""

from moe_kernels.gemm import grouped_gemm, grouped_swiglu
from moe_kernels.quantization import dequantize, dequantize_weights, quantize, quantize_weights

__all__ = ["dequantize", "dequantize_weights", "grouped_gemm", "grouped_swiglu", "quantize", "quantize_weights"]
