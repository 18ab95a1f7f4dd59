"""What runs in each of a cluster's actors."""

import contextlib
import gc
import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moe_dispatch.ep_group import break_off
from moe_runtime.cluster.here import JOINING, join_group, join_local_group, take_device

Worker = Callable[[dist.ProcessGroup | None, torch.device], Any]
_UNUSED_TAG = 0x6D6F65
# The cluster watches its ranks. After an NCCL error torch would hold a survivor for a minute, and then end it.
_TURNED_OFF = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
    "TORCH_NCCL_ENABLE_MONITORING",
)


def _interface_of(address: str) -> str | None:
    import psutil  # importing the package needs torch alone

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def _break_off(group: dist.ProcessGroup, device: torch.device) -> None:
    """Makes this rank's exchanges fail, those that are waiting too."""
    break_off(group)  # first: NCCL's abort waits for the stream, on which a barrier may be running
    with contextlib.suppress(RuntimeError):
        if device.type == "cuda":
            group.abort()
        else:  # gloo ignores `abort`, but closes all of a rank's connections when any wait times out
            group.recv_anysource([torch.empty(1)], _UNUSED_TAG).wait(timedelta(milliseconds=1))


class RankActor:
    """Ray runs all of these methods on one thread, except `break_off`."""

    _store: dist.Store | None = None
    _group: dist.ProcessGroup | None = None
    _breaking: threading.Thread | None = None

    def __init__(self) -> None:
        for name in _TURNED_OFF:
            os.environ.setdefault(name, "0")

    def where(self) -> tuple[str, str, int]:
        """Its node's id and address, and its process id."""
        import ray

        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), os.getpid()

    def open_store(self, address: str, ranks: int) -> int:
        """Returns the port. Left to itself, the store would listen on every interface."""
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        self._store = dist.TCPStore(address, port, ranks, True, JOINING, **options)
        return port

    def join(self, rank: int, ranks: int, store: tuple[str, int], on_gpu: bool, threads: int) -> None:
        import ray

        torch.set_num_threads(threads)
        self._device, self._group = torch.device("cpu"), None
        if on_gpu:
            own = int(ray.get_gpu_ids()[0]) if torch.cuda.device_count() > 1 else 0  # Ray may be told to hide none
            torch.cuda.set_device(device := torch.device("cuda", own))
            self._device = device
        if ranks == 1:
            return
        if interface := _interface_of(ray.util.get_node_ip_address()):  # the host's name may resolve to another
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", eth1 would match eth10 too
        join_group(self._store or dist.TCPStore(*store, ranks, False, JOINING), rank, ranks, self._device)
        self._group = dist.group.WORLD

    def join_here(self, rank: int, ranks: int, rendezvous: str, gpus: int, seat: tuple[int, int]) -> None:
        self._device = join_local_group(rank, ranks, rendezvous, gpus, seat) if ranks > 1 else take_device(*seat, gpus)
        self._group = dist.group.WORLD if ranks > 1 else None

    def build(self, worker: Worker) -> None:
        self._worker = worker(self._group, self._device)

    def break_off(self) -> None:
        """It does not wait: NCCL's abort may, until the worker has dropped its graphs."""
        if self._group is not None:
            self._breaking = threading.Thread(target=_break_off, args=(self._group, self._device), daemon=True)
            self._breaking.start()

    def leave(self) -> None:
        if hasattr(self._worker, "leave_group"):
            self._worker.leave_group()
        if self._breaking:
            self._breaking.join()
        if self._group is not None:
            dist.destroy_process_group()
        self._group = self._store = self._breaking = None

    def regroup(self, joining: bool) -> None:
        if not hasattr(self._worker, "regroup"):
            raise TypeError(f"{type(self._worker).__name__} has no method regroup(group, joining); use reform()")
        self._worker.regroup(self._group, joining)
        gc.collect()  # the errors' tracebacks hold the old group, and with it threads, sockets and buffers

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)
