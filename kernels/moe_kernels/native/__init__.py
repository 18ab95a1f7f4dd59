"""Launchers of the CUDA kernels. The functions of the same names in `reference` say what each does."""

from moe_kernels.native.gemm import grouped_gemm, grouped_swiglu
from moe_kernels.native.routing import look_up, route, tick
from moe_kernels.native.rows import combine_rows, quantize_blocks, spread_rows

__all__ = [
    "combine_rows",
    "grouped_gemm",
    "grouped_swiglu",
    "look_up",
    "quantize_blocks",
    "route",
    "spread_rows",
    "tick",
]
