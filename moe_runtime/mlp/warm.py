"""Warm calls: the launch cache, for calls that take scratch memory."""

import torch

from moe_kernels.launch_cache import CachedCall
from moe_scheduling.workspace import Workspace


def replay(call: CachedCall, workspace: Workspace | None, device: torch.device) -> bool:
    """Replays an earlier call's launches, if they used the scratch memory that this call gets.

    Without a workspace that memory is borrowed from torch's allocator, which in a loop soon gives the same address
    in every step. So the first call measures the size, the second is recorded, and later ones are replays.
    """
    if call.match is None:
        return False
    if workspace is None:
        borrowed = torch.empty(nbytes := call.match.scratch_bytes, dtype=torch.uint8, device=device)
        return call.replay((borrowed.data_ptr(), nbytes))
    arena = workspace._acquire(device)
    try:
        return call.replay(arena.identity)
    finally:
        workspace._give_back(arena)
