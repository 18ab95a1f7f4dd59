"""Every kernel in plain PyTorch: the path for devices other than Hopper, and the tests' oracle."""

from moe_kernels.reference.gemm import grouped_gemm, grouped_swiglu
from moe_kernels.reference.routing import look_up, route, tick
from moe_kernels.reference.rows import combine_rows, quantize_blocks, spread_rows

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
