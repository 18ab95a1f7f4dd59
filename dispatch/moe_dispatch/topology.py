"""Which nodes a group's ranks are on, and how their GPUs are connected. Every rank finds the same answer."""

import contextlib
import ctypes
import hashlib
import itertools
import os
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from moe_dispatch.communicator import Communicator, brief
from moe_kernels.backend import unsupported_reason
from moe_kernels.peer_layout import MOST_RANKS

NODE_VARIABLE = "MOE_RUNTIME_NODE"
_NVLINK = 2  # NVML's index of that capability
_APART = "the ranks of a node do not share their temporary folder and process ids"


class Topology(NamedTuple):
    nodes: list[int]  # each rank's node
    no_sharing_reason: str | None  # why the ranks cannot write each other's memory
    no_nvlink_reason: str | None  # why they cannot do so over NVLink
    shares_a_gpu: bool = False
    no_node_sharing_reason: str | None = None  # the same two, for the ranks within each node
    no_node_nvlink_reason: str | None = None

    @property
    def even_nodes(self) -> int:
        """The number of nodes, if each has as many consecutive ranks as the others; else 1."""
        sizes = [len(list(ranks)) for _, ranks in itertools.groupby(self.nodes)]
        return len(sizes) if len(set(sizes)) == 1 and len(sizes) == len(set(self.nodes)) else 1


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _machine() -> str:
    if name := os.environ.get(NODE_VARIABLE):
        return _digest(name)
    with contextlib.suppress(OSError):
        return _digest(socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text())
    return _digest(socket.gethostname())


def _container() -> str:
    """Identifies the temporary folder and PID namespace: torch shares memory over sockets there, named by PID."""
    paths = [path for path in (tempfile.gettempdir(), "/proc/self/ns/pid") if os.path.exists(path)]
    return _digest(*[(found.st_dev, found.st_ino) for found in map(os.stat, paths)])


def _uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def nvlink_status(gpu: str, other: str) -> int | None:
    """NVML's NVLink status between two GPUs' UUIDs, or None. 0 is linked. NVML also sees GPUs that Ray hides."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    handles, status = (ctypes.c_void_p(), ctypes.c_void_p()), ctypes.c_int(-1)
    pairs = zip((gpu, other), handles, strict=True)
    if not any(nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(to)) for uuid, to in pairs):
        nvml.nvmlDeviceGetP2PStatus(*handles, _NVLINK, ctypes.byref(status))
    nvml.nvmlShutdown()
    return None if status.value < 0 else status.value


def _first(reasons: list[str | None]) -> str | None:
    return next((f"on rank {rank}, {reason}" for rank, reason in enumerate(reasons) if reason), None)


def discover_topology(communicator: Communicator, device: torch.device) -> Topology:
    """All ranks call it together."""
    gpu = _uuid(device)
    reason = None if device.type == "cpu" else unsupported_reason(device)
    facts = communicator.gather([_machine(), _container(), gpu, reason and brief(reason)], device)
    machines, containers, gpus, reasons = (list(column) for column in zip(*facts, strict=True))
    nodes = [list(dict.fromkeys(machines)).index(machine) for machine in machines]
    checks = [
        (len(set(zip(nodes, containers, strict=True))) > len(set(nodes)), _APART),
        (max(map(nodes.count, set(nodes))) > MOST_RANKS, f"a node has more than {MOST_RANKS} of the group's ranks"),
        (any(gpus) and not all(gpus), "only some ranks are on a GPU"),
    ]
    no_sharing = next((why for fails, why in checks if fails), _first(reasons))
    no_nvlink: str | None = no_sharing or "the ranks are on the CPU"
    if gpu is not None and not no_sharing:
        near = [rank for rank, node in enumerate(nodes) if node == nodes[communicator.rank]]
        far = [rank for rank in near if gpus[rank] != gpu and nvlink_status(gpu, gpus[rank]) != 0]
        no_nvlink = _first(communicator.gather(f"there is no NVLink to rank {far[0]}" if far else None, device))
    spread = f"the ranks are on {max(nodes) + 1} nodes" if max(nodes) else None
    shares = gpu is not None and len(set(gpus)) < len(gpus)
    return Topology(nodes, spread or no_sharing, spread or no_nvlink, shares, no_sharing, no_nvlink)
