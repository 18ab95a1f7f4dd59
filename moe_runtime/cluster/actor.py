"""What runs in each of a cluster's actors."""

import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from moe_runtime.cluster.here import JOINING, join_local_group, take_device

Worker = Callable[[dist.ProcessGroup | None, torch.device], Any]


def _interface_of(address: str) -> str | None:
    import psutil  # importing the package needs torch alone

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


class RankActor:
    """Ray runs all of these methods on one thread."""

    _store: dist.Store | None = None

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
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, interface)
        tcp_store = self._store or dist.TCPStore(*store, ranks, False, JOINING)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo", store=tcp_store, rank=rank, world_size=ranks, timeout=JOINING
        )
        self._group = dist.group.WORLD

    def join_here(self, rank: int, ranks: int, rendezvous: str, gpus: int) -> None:
        self._device = join_local_group(rank, ranks, rendezvous, gpus) if ranks > 1 else take_device(rank, ranks, gpus)
        self._group = dist.group.WORLD if ranks > 1 else None

    def build(self, worker: Worker) -> None:
        self._worker = worker(self._group, self._device)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)
