"""Every kernel in plain PyTorch: the path for devices other than Hopper, and the tests' oracle."""

from moe_kernels.reference.arrivals import address_slots, pack_messages, permute_arrivals, place_rows, sum_rows
from moe_kernels.reference.gemm import dense_gemm, first_gemm, grouped_gemm, second_gemm
from moe_kernels.reference.gradients import (
    activation_gradient,
    bias_gradient,
    find_changes,
    find_k_blocks,
    sum_k_blocks,
    sum_slots,
    transpose_blocks,
    transpose_rows,
)
from moe_kernels.reference.messages import judge_replies, pad_messages, read_addresses, route_relayed, write_headers
from moe_kernels.reference.mlp import both_gemms, gathers
from moe_kernels.reference.mqa import mqa_logits
from moe_kernels.reference.peer import barrier, list_arrivals, reply_rows, send_rows
from moe_kernels.reference.permutation import permute
from moe_kernels.reference.router import select_experts
from moe_kernels.reference.routing import look_up, sort_by_expert, sort_many_by_expert, tick
from moe_kernels.reference.rows import combine_rows, quantize_blocks, quantize_scatter
from moe_kernels.reference.runs import find_runs
from moe_kernels.reference.slots import experts_by_slot, runs_by_slot
from moe_kernels.reference.wgrad import weight_gradient

__all__ = [
    "activation_gradient",
    "address_slots",
    "barrier",
    "bias_gradient",
    "both_gemms",
    "combine_rows",
    "dense_gemm",
    "experts_by_slot",
    "find_changes",
    "find_k_blocks",
    "find_runs",
    "first_gemm",
    "gathers",
    "grouped_gemm",
    "judge_replies",
    "list_arrivals",
    "look_up",
    "mqa_logits",
    "pack_messages",
    "pad_messages",
    "permute",
    "permute_arrivals",
    "place_rows",
    "quantize_blocks",
    "quantize_scatter",
    "read_addresses",
    "reply_rows",
    "route_relayed",
    "runs_by_slot",
    "second_gemm",
    "select_experts",
    "send_rows",
    "sort_by_expert",
    "sort_many_by_expert",
    "sum_k_blocks",
    "sum_rows",
    "sum_slots",
    "tick",
    "transpose_blocks",
    "transpose_rows",
    "weight_gradient",
    "write_headers",
]
