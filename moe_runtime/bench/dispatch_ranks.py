"""Finds the ranks for `bench dispatch`: those that torchrun has started, or else Ray actors on this machine."""

import os
from typing import Any, cast

import torch
import torch.distributed as dist

from moe_dispatch.choice import NAMES
from moe_kernels.checks import check_choice, check_size
from moe_runtime.bench.dispatch import DEFAULT_TRANSPORTS, DispatchRank, measure, shapes
from moe_runtime.cluster.commands import Report, started_ranks


def _under_torchrun(transports: list[str], only: str, gpus: int) -> dict[str, Any] | None:
    device, size = torch.device("cpu"), int(os.environ["WORLD_SIZE"])
    if size < 2:
        raise ValueError(f"WORLD_SIZE is {size}; it must be at least 2")
    if gpus:
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus))
    dist.init_process_group("nccl" if gpus else "gloo")
    results, rank = measure(cast(dist.ProcessGroup, dist.group.WORLD), device, transports, only), dist.get_rank()
    dist.destroy_process_group()
    return None if rank else results


def run(transports: list[str], ranks: int | None, only: str, report: Report) -> dict[str, Any] | None:
    """The results; under torchrun, only on rank 0."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    transports = transports or [*DEFAULT_TRANSPORTS]
    for transport in transports:
        check_choice("--dispatcher", transport, [name for name in NAMES if name != "local"])
    shapes(gpus > 0, only)
    if "WORLD_SIZE" in os.environ:
        if ranks is not None:
            raise ValueError(f"--ranks is {ranks}; under torchrun it must be left out")
        return _under_torchrun(transports, only, gpus)
    ranks = max(gpus, 2) if ranks is None else ranks
    check_size("--ranks", ranks, least=2)
    with started_ranks(DispatchRank, ranks, report) as cluster:
        return cluster.stage("Checking and timing", "measure", [(transports, only)] * ranks)[0]
