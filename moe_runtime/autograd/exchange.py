"""A call's way through dispatch, the experts and combine when a backward pass follows, and the way back."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from moe_dispatch.interface import Batch, Dispatcher
from moe_kernels.formats import empty_rows
from moe_runtime.autograd.operands import Weights
from moe_runtime.autograd.rows import RowPass, Target
from moe_scheduling.arena import Arena
from moe_scheduling.kept import Kept


def _rows_like(kept: Kept) -> Tensor:
    return empty_rows((kept.sizes.rows, kept.sizes.hidden), torch.bfloat16, kept.block.device)


def forward(batch: Batch, dispatcher: Dispatcher, weights: Weights, out: Tensor | None) -> tuple[Kept, bool]:
    """Returns what is kept, and whether some rank has further chunks. Without `out` it ends after the first GEMM."""
    arena = Arena(0, dispatcher.device)
    got = dispatcher.dispatch(batch, arena)
    kept = cast(Kept, got.kept)
    y = None if out is None else _rows_like(kept)
    RowPass(kept, batch_invariant=dispatcher.config.batch_invariant).forward(weights, y)
    if y is not None and out is not None:
        dispatcher.combine(y, got, out, arena)
    return kept, got.more


def backward(
    gradient: Tensor,
    kept: Kept,
    dispatcher: Dispatcher,
    weights: Weights,
    wants_x: bool,
    targets: Sequence[Target | None],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Fills the targets of gate_up and down. Returns the gradients of x, if it is wanted, and of the slots' weights."""
    of_rows = _rows_like(kept) if wants_x or kept.traffic.sent else None  # a peer may want its tokens'
    arrived, (of_gate_up, of_down) = dispatcher.dispatch_gradient(gradient, kept), targets
    of_row_weights = RowPass(kept).backward(arrived, weights, of_rows, of_gate_up, of_down, scale)
    of_x = gradient.new_empty(gradient.shape)
    return of_x, dispatcher.combine_gradients(of_rows, of_row_weights[kept.positions], kept, of_x)
