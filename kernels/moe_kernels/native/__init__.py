"""Launchers of the CUDA kernels. The functions of the same names in `reference` say what each does."""

from moe_kernels.native.arrivals import address_slots, pack_messages, place_rows, sum_rows
from moe_kernels.native.dense import dense_gemm
from moe_kernels.native.gate import add_bias, gate_rows
from moe_kernels.native.gemm import grouped_gemm, grouped_swiglu
from moe_kernels.native.gradients import find_stretches, sum_slots, swiglu_gradient, transpose_blocks, transpose_rows
from moe_kernels.native.layout import lay_out
from moe_kernels.native.mlp import run_experts
from moe_kernels.native.mqa import mqa_logits
from moe_kernels.native.peer import list_arrivals, meet, reply_rows, send_rows
from moe_kernels.native.router import select_experts
from moe_kernels.native.routing import look_up, route, route_many, tick
from moe_kernels.native.rows import combine_rows, quantize_blocks, spread_rows
from moe_kernels.native.runs import find_runs
from moe_kernels.native.wgrad import weight_gradient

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
