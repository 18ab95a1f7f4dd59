"""A whole layer for few tokens."""

import torch
from torch import Tensor

from moe_kernels.formats import PROGRESS_WORDS, Down, GateUp, Quantized, empty_quantized
from moe_kernels.records import PermutedRows, Routing, SlotScratch
from moe_kernels.reference.mlp import both_gemms
from moe_kernels.reference.permutation import permute
from moe_kernels.reference.routing import look_up
from moe_kernels.reference.rows import combine_rows


def runs_by_slot(routing: Routing, expert_map: Tensor | None, shape: tuple[int, ...], halves: int) -> bool:
    """Whether `experts_by_slot` can run a call, and is quicker than its steps. Here it never is.

    `shape` is that of the second weight.
    """
    return False


def experts_by_slot(
    x: Tensor | Quantized,
    routing: Routing,
    expert_map: Tensor | None,
    weights: tuple[GateUp, Down],
    scratch: SlotScratch,
    out: Tensor,
    fault: Tensor | None,
    load: Tensor | None,
) -> None:
    """`look_up` in the map if there is one, `permute`, `both_gemms` and `combine_rows`."""
    (experts, hidden, intermediate), rows, device = weights[1].weight.shape, len(scratch.rows), out.device

    def ints(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=device)

    if expert_map is not None:
        look_up(routing.ids, expert_map, ids := ints(*routing.ids.shape), fault)
        routing = routing._replace(ids=ids)
    slot_to_row, row_weights = ints(len(out), rows // len(out)), ints(rows).view(torch.float32)
    permuted = PermutedRows(empty_quantized((rows, hidden), device), ints(experts), row_weights, ints(PROGRESS_WORDS))
    permute(x, routing, permuted, slot_to_row, fault, load)
    both_gemms(permuted, weights, empty_quantized((rows, intermediate), device), scratch.rows)
    combine_rows(scratch.rows, slot_to_row, out)
