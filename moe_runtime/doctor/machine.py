"""What a rank's machine or container has for NCCL, and the counters that show which way its bytes go."""

import contextlib
import ctypes
import os
import re
import resource
import shutil
import socket
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from moe_kernels.backend import unsupported_reason
from moe_runtime.version import __version__

_CAP_IPC_LOCK = 14
_PORTS = "sys/class/infiniband/*/ports/*"
_COUNTERS = {"counters/port_xmit_data": 4, "hw_counters/tx_bytes": 1}  # with their units. The second is EFA's.


class Machine(NamedTuple):
    host: str
    versions: str
    device: str
    no_kernels_reason: str | None  # on a GPU
    rdma_ports: list[str]  # that are active
    has_rdma_files: bool  # a container sees its host's ports, and may still lack the device files
    has_verbs: bool
    locked_bytes: int | None  # the most that it may pin; None is no limit
    shm_bytes: int
    rdma_switch: str | None  # a variable that turns RDMA off


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _has_verbs() -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL("libibverbs.so.1"))
    return False


def _locked_bytes(root: Path) -> int | None:
    capabilities = re.search(r"CapEff:\s*(\w+)", _read(root / "proc/self/status"))
    if capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1:
        return None
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def describe(device: torch.device, root: Path = Path("/")) -> Machine:
    on_gpu, switches = device.type == "cuda", {"NCCL_IB_DISABLE": "1", "NCCL_NET": "socket"}
    active = [port for port in sorted(root.glob(_PORTS)) if "ACTIVE" in _read(port / "state")]
    off = [name for name, value in switches.items() if os.environ.get(name, "").lower() == value]
    return Machine(
        host=socket.gethostname(),
        versions=f"moe-runtime {__version__} and torch {torch.__version__}",
        device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        no_kernels_reason=unsupported_reason(device) if on_gpu else None,
        rdma_ports=[f"{port.parents[1].name}:{port.name}" for port in active],
        has_rdma_files=any(os.access(path, os.W_OK) for path in root.glob("dev/infiniband/uverbs*")),
        has_verbs=_has_verbs(),
        locked_bytes=_locked_bytes(root),
        shm_bytes=shutil.disk_usage(root / "dev/shm").total if (root / "dev/shm").is_dir() else 0,
        rdma_switch=f"{off[0]}={os.environ[off[0]]}" if off else None,
    )


def sent_bytes(root: Path = Path("/")) -> tuple[dict[str, int], int]:
    """So far: through each network interface, and through all RDMA ports. RDMA bypasses the interfaces' counters."""
    interfaces = {name: counters.bytes_sent for name, counters in psutil.net_io_counters(pernic=True).items()}
    rdma = 0
    for port in root.glob(_PORTS):
        counts = [
            int(text) * unit for name, unit in _COUNTERS.items() if (text := _read(port / name).strip()).isdigit()
        ]
        rdma += max(counts, default=0)
    return interfaces, rdma
