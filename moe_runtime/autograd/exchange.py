"""A call's way through dispatch, the experts and combine when a backward pass follows, and the way back."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from moe_dispatch.interface import Batch, Dispatcher
from moe_kernels.formats import blocks
from moe_runtime.autograd.operands import Weights
from moe_runtime.autograd.rows import RowPass, Target
from moe_scheduling.arena import Arena
from moe_scheduling.kept import Kept


def _rows_like(kept: Kept, arena: Arena) -> Tensor:
    return arena.rows((kept.sizes.rows, kept.sizes.hidden), torch.bfloat16)


def forward(batch: Batch, dispatcher: Dispatcher, weights: Weights, out: Tensor | None) -> tuple[Kept, bool]:
    """Returns what is kept, and whether some rank has further chunks. Without `out` it ends after the first GEMM."""

    def work(arena: Arena) -> tuple[Kept, bool]:
        got = dispatcher.dispatch(batch, arena)
        kept = cast(Kept, got.kept)
        rows = RowPass(kept, arena, batch_invariant=dispatcher.config.batch_invariant)
        activations = rows.activate(weights)
        if out is not None:
            dispatcher.combine(rows.project(activations, weights, _rows_like(kept, arena)), got, out, arena)
        return kept, got.more

    if dispatcher.warm_passes is None:
        return work(Arena(0, dispatcher.device))
    batch.kept = kept = dispatcher.room_to_keep(batch)
    moving = [t for t in (batch.x, batch.ids, batch.weights, batch.shared_weights, out) if t is not None]
    dispatcher.warm_passes.run(work, out is None, [kept.block, *weights.tensors()], moving)
    return kept, False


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
    sizes, wants_rows = kept.sizes, wants_x or bool(kept.traffic.sent)  # a peer may want its tokens'
    of_x = gradient.new_empty(gradient.shape)
    of_slots = gradient.new_empty((sizes.tokens, sizes.slots), dtype=torch.float32)

    def work(arena: Arena) -> Tensor:
        rows, parts = RowPass(kept, arena), arena.dense((blocks(sizes.intermediate), sizes.rows), torch.float32)
        arrived, (of_gate_up, of_down) = dispatcher.dispatch_gradient(gradient, kept, arena), targets
        inner = rows.backward(arrived, weights, parts, wants_rows, of_gate_up, of_down, scale)
        dispatcher.kernels.sum_slots(parts, kept.positions, of_slots)
        of_rows = rows.carry_back(inner, weights, _rows_like(kept, arena)) if wants_rows else None
        return dispatcher.combine_gradients(of_rows, of_slots, kept, of_x)

    if dispatcher.warm_passes is None:
        return of_x, work(Arena(0, dispatcher.device))
    options = sizes, wants_x, scale, *[target and target.adds for target in targets]
    fixed = [kept.block, *weights.tensors(), *[target.out for target in targets if target]]
    dispatcher.warm_passes.run(work, options, fixed, [gradient, of_x, of_slots])
    return of_x, of_slots
