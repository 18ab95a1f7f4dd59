"""Joins ranks that are all on this machine, and may share its GPUs."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

JOINING = timedelta(minutes=10)


def take_device(rank: int, ranks: int, gpus: int) -> torch.device:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    if not gpus:
        return torch.device("cpu")
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


def join_group(store: dist.Store, rank: int, ranks: int, device: torch.device) -> None:
    """Starts the default process group.

    From torch 2.15 on, NCCL without a `device_id` takes the GPU with the rank's number, which after a recovery is
    another rank's. Before that it takes the current GPU, and a `device_id` would make it connect at once.
    """
    on_gpu = device.type == "cuda"
    backend = "nccl" if on_gpu else "gloo"
    bound = device if on_gpu and torch.__version__ >= "2.15.dev0" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=JOINING, device_id=bound)


def join_local_group(
    rank: int, ranks: int, rendezvous: str, gpus: int, seat: tuple[int, int] | None = None
) -> torch.device:
    """Joins this machine's ranks in the default process group, through a file. Returns this rank's device.

    `seat` stands for the rank and the group's size in the choice of the device, which a later group must not change.
    """
    number, seats = seat or (rank, ranks)
    device = take_device(number, seats, gpus)
    if gpus:
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if seats > gpus:  # NCCL refuses two ranks on one GPU unless they seem to be on different hosts
            os.environ["NCCL_HOSTID"] = f"moe-runtime-{number}"
    join_group(dist.FileStore(rendezvous, ranks), rank, ranks, device)
    return device
