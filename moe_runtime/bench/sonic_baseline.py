"""SonicMoE's BF16 experts as a peer in training. Only a process that has the package imports this.

It gets what its own layer has after the router: the path for a fixed top-k, and alternating gate and up rows. Its
public call for given routing allows a token any number of experts, and so has more to do.
"""

import torch
from sonicmoe import functional  # type: ignore[import-not-found]
from sonicmoe.enums import ActivationType  # type: ignore[import-not-found]
from torch import Tensor


def alternating(gate_up: Tensor) -> Tensor:
    """A copy of [E, 2I, H] in which each gate row is followed by its up row."""
    return gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


def gate_first(gate_up: Tensor) -> Tensor:
    return gate_up.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def forward(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """As `torch_baseline.forward`, but `gate_up` is `alternating`. `ids` is int32, and `weights` FP32."""
    (tokens, top_k), experts, slots = ids.shape, len(down), ids.numel()
    counts, starts, token_of_row, slot_of_row, row_of_slot = (
        torch.empty(size, dtype=torch.int32, device=x.device) for size in (experts, experts + 1, slots, slots, slots)
    )
    functional.TC_topk_router_metadata_triton(ids, experts, counts, starts, token_of_row, slot_of_row, row_of_slot)
    # None and False say that every token has top_k experts. Neither GEMM has a bias.
    shared = top_k, token_of_row, slot_of_row, row_of_slot, None, False, ActivationType.SWIGLU
    hidden, sums = functional._UpProjection.apply(x, gate_up.permute(1, 2, 0), None, starts, slots, *shared, False)
    return functional._DownProjection.apply(hidden, sums, down.permute(1, 2, 0), None, weights, starts, tokens, *shared)
