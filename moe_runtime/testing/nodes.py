"""Real Ray nodes on this machine's loopback, and the faults that a test can give them."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from moe_dispatch.topology import NODE_VARIABLE
from moe_kernels.checks import check_size
from moe_runtime.cluster.cluster import Cluster
from moe_runtime.cluster.interrupts import handlers_kept

if TYPE_CHECKING:
    from psutil import Process  # importing the package needs torch alone

_NODE = {"num_gpus": 0, "object_store_memory": 80 << 20}
# By default Ray takes about 20 s to give up a node. One that is merely slow still gets its usual time to answer.
_HEALTH = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
_OF_CLIENTS = "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_TMPDIR"
_OF_OTHER_CLUSTERS = "RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_ENABLE_K8S_TOKEN_AUTH", "RAY_REDIS_ADDRESS"


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    with mock.patch.dict(os.environ, values):
        for name in _OF_OTHER_CLUSTERS:
            os.environ.pop(name, None)
        yield


class LocalNodes:
    """What `local_cluster` gives. Nodes are numbered from 0, in the order in which they were added.

    Ray's head is a further node, which has no CPUs for ranks. So a test can lose any of the others.
    """

    def __init__(self, ray_cluster: Any, settings: dict[str, str], cpus: int) -> None:
        self._ray, self._settings, self._cpus = ray_cluster, settings, cpus
        self._nodes: dict[int, Any] = {}  # those that are alive
        self._added = 0

    @property
    def address(self) -> str:
        """For `Cluster`, `ray.init` and the commands' `--address`."""
        return self._ray.address

    def add_node(self, cpus: int | None = None) -> int:
        """Starts a node and returns its number. By default it has as many CPUs as the first ones."""
        check_size("cpus", cpus := self._cpus if cpus is None else cpus)
        if self._ray.head_node is None:
            raise RuntimeError("the local cluster has ended; add nodes within its block")
        number, self._added = self._added, self._added + 1
        with _variables({**self._settings, NODE_VARIABLE: f"node {number}"}), handlers_kept():
            self._nodes[number] = self._ray.add_node(num_cpus=cpus, **_NODE)
        return number

    def kill_node(self, node: int) -> None:
        """Kills all of a node's processes without warning. It returns when Ray has noticed."""
        if node not in self._nodes:
            raise ValueError(f"node is {node!r}; it must be one of the live nodes, {list(self._nodes)}")
        self._end(self._nodes.pop(node))
        self._ray.wait_for_nodes(timeout=120)

    def node_of(self, cluster: Cluster, rank: int) -> int:
        """The number of a rank's node."""
        return self._find(cluster, rank)[0]

    def kill(self, cluster: Cluster, rank: int) -> None:
        """Sends SIGKILL to a rank's process. Its node lives on."""
        self._find(cluster, rank)[1].kill()

    def pause(self, cluster: Cluster, rank: int) -> None:
        """Stops a rank's process. Its connections stay open, as those of a hung machine do."""
        self._find(cluster, rank)[1].suspend()

    def resume(self, cluster: Cluster, rank: int) -> None:
        """Lets a paused rank go on."""
        self._find(cluster, rank)[1].resume()

    def _find(self, cluster: Cluster, rank: int) -> tuple[int, "Process"]:
        """Only a process of these nodes is ever signalled."""
        if not isinstance(cluster, Cluster):
            raise TypeError(f"cluster has type {type(cluster).__name__}; it must be a Cluster on these nodes")
        check_size("rank", rank, least=0)
        if rank >= cluster.ranks:
            raise ValueError(f"rank is {rank}; it must be less than the cluster's {cluster.ranks} ranks")
        for number, node in self._nodes.items():
            for process in _processes_of(node):
                if process.pid == cluster.processes[rank][1]:
                    return number, process
        raise ValueError(f"rank is {rank}, which has no live process on these nodes")

    def _end(self, node: Any) -> None:
        """Ray would leave the workers to notice by themselves, which a paused one never does."""
        import psutil

        for process in _processes_of(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._ray.remove_node(node, allow_graceful=False)

    def _close(self) -> None:
        import ray

        ray.shutdown()
        for node in reversed(self._ray.list_all_nodes()):  # the head goes last
            self._end(node)
        self._nodes.clear()
        self._ray.shutdown()


def _processes_of(node: Any) -> list["Process"]:
    import psutil

    found = []
    for info in (info for infos in node.all_processes.values() for info in infos):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process := psutil.Process(info.process.pid), *process.children(recursive=True)]
    return found


@contextlib.contextmanager
def local_cluster(nodes: int = 2, cpus: int = 1) -> Iterator[LocalNodes]:
    """Runs a Ray cluster on this machine for the length of the block: `nodes` nodes, with `cpus` CPUs each and no GPU.

    It talks only over loopback, and takes only clients with its token. This process has that token within the block,
    and so have those that it starts. The nodes import from this process's `sys.path`.
    """
    check_size("nodes", nodes)
    check_size("cpus", cpus)
    import ray
    import ray.cluster_utils

    from moe_runtime.cluster.embedded_ray import quiet_settings

    if ray.is_initialized():
        raise RuntimeError("this process is connected to Ray; call ray.shutdown() before local_cluster()")
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"  # a socket's path has to be short
    with contextlib.ExitStack() as stack:
        stack.callback(_reread_auth_settings)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="moe-", dir=parent, ignore_cleanup_errors=True))
        settings = {
            **quiet_settings(Path(folder)),
            "RAY_TMPDIR": folder,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "CUDA_VISIBLE_DEVICES": "",
            "RES_OPTIONS": "attempts:0",  # torch's store would ask a name server, for its log lines
        }
        with (
            _variables({"RAY_AUTH_MODE": "token", **{name: settings[name] for name in _OF_CLIENTS}}),
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),  # Ray reads it when imported
        ):
            local = LocalNodes(cluster := ray.cluster_utils.Cluster(), settings, cpus)
            try:
                with _variables(settings), handlers_kept():
                    cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=_HEALTH, **_NODE)
                for _ in range(nodes):
                    local.add_node()
                yield local
            finally:
                local._close()


def _reread_auth_settings() -> None:
    """Ray caches them, and this process may go on to another cluster."""
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
