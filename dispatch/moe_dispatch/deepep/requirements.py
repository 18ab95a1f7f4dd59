"""Refuses what DeepEP cannot take when a layer is built. DeepEP would assert later, often inside a kernel."""

import ctypes
import os
import shutil
from pathlib import Path

import torch

from moe_dispatch.communicator import brief
from moe_dispatch.deepep.normal import NODE_RANKS, DeepEPBase, Limit, deep_ep
from moe_dispatch.ep_group import EPGroup
from moe_scheduling.config import LayerConfig

RDMA_DEVICES = Path("/sys/class/infiniband")


def check_layer(
    name: str,
    kind: type[DeepEPBase],
    config: LayerConfig,
    experts_per_rank: int,
    trainable: bool,
    ep_group: EPGroup,
    device: torch.device,
) -> None:
    """All ranks call it together, and raise together."""
    communicator = ep_group.communicator
    ranks = communicator.size

    def refuse(limits: list[Limit]) -> None:
        for what, value, fits, allowed in limits:
            if not fits:
                raise ValueError(f"{what} is {value}; with dispatcher={name!r} it must be {allowed}")

    refuse(kind.limits(config, ranks, experts_per_rank, trainable))
    if kind.has_nodes_of_eight:
        nodes = ep_group.topology(device).nodes
        fits = all(len(set(nodes[first : first + NODE_RANKS])) == 1 for first in range(0, ranks, NODE_RANKS))
        refuse([("the ranks' list of nodes", nodes, fits, f"one node for each {NODE_RANKS} consecutive ranks")])
    for rank, theirs in enumerate(communicator.gather(_missing(name, kind, ranks), device)):
        if theirs is not None:
            raise ImportError(f"on rank {rank}, {theirs}")
    limits = kind.buffer_limits(deep_ep(), config, ranks, experts_per_rank)
    for theirs in communicator.gather(limits, device):  # they depend on each rank's variables
        refuse(theirs)


def _missing(name: str, kind: type[DeepEPBase], ranks: int) -> str | None:
    """What this rank's machine lacks."""
    try:
        module = deep_ep()
    except Exception as error:  # its import also checks the machine
        if isinstance(error, AssertionError) and not str(error) and not _has_toolkit():
            return "DeepEP needs a CUDA toolkit, and finds none; set CUDA_HOME, or put nvcc on the PATH"
        return brief(error) or f"importing deep_ep raised {type(error).__name__}"
    if kind.buffer_class(module) is None:
        version, classes = getattr(module, "__version__", "here"), " or ".join(kind.buffer_names)
        return f"DeepEP {version} has no {classes}, which {name!r} needs; {kind.releases}"
    if (nccl := _nccl_version()) and nccl < kind.least_nccl:
        has, needs = (".".join(map(str, version)) for version in (nccl, kind.least_nccl))
        return f"torch has NCCL {has}; {name!r} needs {needs} or later"
    if (reason := kind.needs_rdma(ranks)) and not any(RDMA_DEVICES.glob("*")):
        return f"there is no RDMA card; {name!r} needs one {reason}"
    return None


def _has_toolkit() -> bool:
    named = any(os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH"))
    return named or bool(shutil.which("nvcc")) or os.path.exists("/usr/local/cuda")


def _nccl_version() -> tuple[int, ...] | None:
    """Of the library that is loaded, which may be newer than the one that torch was built with."""
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
    except OSError:
        return None
    return code.value // 10000, code.value // 100 % 100, code.value % 100
