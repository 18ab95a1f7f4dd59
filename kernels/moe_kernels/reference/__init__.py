"""Every kernel in plain PyTorch: the path for devices other than Hopper, and the tests' oracle."""

from moe_kernels.reference.arrivals import address_slots, pack_messages, place_rows, sum_rows
from moe_kernels.reference.gate import add_bias, gate_rows
from moe_kernels.reference.gemm import dense_gemm, grouped_gemm, grouped_swiglu
from moe_kernels.reference.gradients import find_stretches, sum_slots, swiglu_gradient, transpose_blocks, transpose_rows
from moe_kernels.reference.layout import lay_out
from moe_kernels.reference.mlp import run_experts
from moe_kernels.reference.mqa import mqa_logits
from moe_kernels.reference.peer import list_arrivals, meet, reply_rows, send_rows
from moe_kernels.reference.router import select_experts
from moe_kernels.reference.routing import look_up, route, route_many, tick
from moe_kernels.reference.rows import combine_rows, quantize_blocks, spread_rows
from moe_kernels.reference.runs import find_runs
from moe_kernels.reference.wgrad import weight_gradient

__all__ = [
    "add_bias",
    "address_slots",
    "combine_rows",
    "dense_gemm",
    "find_runs",
    "find_stretches",
    "gate_rows",
    "grouped_gemm",
    "grouped_swiglu",
    "lay_out",
    "list_arrivals",
    "look_up",
    "meet",
    "mqa_logits",
    "pack_messages",
    "place_rows",
    "quantize_blocks",
    "reply_rows",
    "route",
    "route_many",
    "run_experts",
    "select_experts",
    "send_rows",
    "spread_rows",
    "sum_rows",
    "sum_slots",
    "swiglu_gradient",
    "tick",
    "transpose_blocks",
    "transpose_rows",
    "weight_gradient",
]
