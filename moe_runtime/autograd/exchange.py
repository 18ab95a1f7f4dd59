"""A call's way through dispatch, the experts and combine when a backward pass follows, and the way back."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from moe_dispatch.courier import Batch, Courier, Dispatched, Steps, complete
from moe_kernels.formats import Quantized, blocks
from moe_runtime.autograd.operands import Weights
from moe_runtime.autograd.rows import RowPass, Target
from moe_scheduling.arena import Arena
from moe_scheduling.kept import Kept


def _rows_like(kept: Kept, arena: Arena) -> Tensor:
    return arena.rows((kept.sizes.rows, kept.sizes.hidden), torch.bfloat16)


def forward(batch: Batch, courier: Courier, weights: Weights, out: Tensor | None) -> Steps[tuple[Kept, bool]]:
    """Returns what is kept, and whether some rank has further chunks. Without `out` it ends after the first GEMM."""

    def steps(arena: Arena) -> Steps[Dispatched]:
        def compute(got: Dispatched) -> Tensor | None:
            kept = cast(Kept, got.kept)
            rows = RowPass(kept, arena, batch_invariant=courier.config.batch_invariant)
            activations = rows.activate(weights)
            return None if out is None else rows.project(activations, weights, _rows_like(kept, arena))

        return courier.exchange(batch, arena, compute, out)

    if courier.warm_passes is None:
        got = yield from steps(Arena(0, courier.device))
        return cast(Kept, got.kept), got.more
    batch.kept = kept = courier.room_to_keep(batch)
    moving = [t for t in (batch.x, batch.ids, batch.weights, batch.shared_weights, out) if t is not None]
    courier.warm_passes.run(lambda arena: complete(steps(arena)), out is None, [kept.block, *weights.tensors()], moving)
    return kept, False


def backward(
    gradient: Tensor,
    kept: Kept,
    courier: Courier,
    weights: Weights,
    wants_x: bool,
    targets: Sequence[Target | None],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Fills the targets of gate_up and down. Returns the gradients of x, if it is wanted, and of the slots' weights."""
    sizes, wants_rows = kept.sizes, wants_x or bool(kept.traffic.memo)  # a peer may want its tokens'
    of_x = gradient.new_empty(gradient.shape)
    of_slots = gradient.new_empty((sizes.tokens, sizes.slots), dtype=torch.float32)

    def work(arena: Arena) -> Tensor:
        def compute(arrived: Quantized) -> tuple[Tensor | None, Tensor]:
            rows, parts = RowPass(kept, arena), arena.dense((blocks(sizes.intermediate), sizes.rows), torch.float32)
            of_gate_up, of_down = targets
            inner = rows.backward(arrived, weights, parts, wants_rows, of_gate_up, of_down, scale)
            courier.kernels.sum_slots(parts, kept.positions, of_slots)
            return rows.carry_back(inner, weights, _rows_like(kept, arena)) if wants_rows else None, of_slots

        return courier.carry_back(gradient, kept, arena, compute, of_x)

    if courier.warm_passes is None:
        return of_x, work(Arena(0, courier.device))
    options = sizes, wants_x, scale, *[target and target.adds for target in targets]
    fixed = [kept.block, *weights.tensors(), *[target.out for target in targets if target]]
    courier.warm_passes.run(work, options, fixed, [gradient, of_x, of_slots])
    return of_x, of_slots
