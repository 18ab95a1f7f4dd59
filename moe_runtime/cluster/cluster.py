"""Starts the ranks as Ray actors, calls them together, and starts them anew after a failure."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import Any, Self

from moe_kernels.checks import check_seconds, check_size
from moe_runtime.cluster.actor import RankActor, Worker
from moe_runtime.cluster.watch import RankError, Watch

_START_SECONDS = 300.0  # for a new process to import torch
_LOADING_SECONDS = 60.0  # for which loading a library may keep a new rank from answering
_RETRY_SECONDS = 2.0  # for the resources of a rank that has just been ended to come free

Progress = Callable[[str, int, int], object]


class Cluster:
    """Ray actors that are the ranks of one process group, each with an object whose methods all run together.

    Args:
        worker: Builds that object from the group, which is None for one rank, and the rank's device.
        ranks: The number of ranks. They are packed onto few nodes, and those of a node are consecutive.
        address: The address of a running Ray cluster. None is the one that this process is connected to.
        gpu: Whether each rank has a GPU, or runs on the CPU. None is yes if the cluster has any.
        cpus: The number of CPUs that each rank reserves, and of threads that it uses.
        wait: Seconds to wait for these resources.
        timeout: Seconds after which a rank whose process does not answer is lost.
    """

    _progress: Progress | None = None
    _is_formed = False

    def __init__(
        self,
        worker: Worker,
        ranks: int,
        address: str | None = None,
        *,
        gpu: bool | None = None,
        cpus: int = 1,
        wait: float = 10.0,
        timeout: float = 60.0,
    ) -> None:
        if not callable(worker):
            raise TypeError(f"worker is {worker!r}; it must be a class or function that takes a group and a device")
        check_size("ranks", ranks)
        check_size("cpus", cpus)
        self._wait, self._timeout = check_seconds("wait", wait), check_seconds("timeout", timeout)
        self._worker, self._wanted, self._gpu, self._cpus = worker, ranks, gpu, cpus
        self._actors: list[Any] = []
        self._locations: list[tuple[str, str, int]] = []
        self._reservation: Any = None
        self._failure: RankError | None = None
        self._owns_connection = self._connect(address)
        try:
            self._form(ranks)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ranks(self) -> int:
        return len(self._actors)

    @property
    def processes(self) -> list[tuple[str, int]]:
        """Each rank's node address and process id."""
        return [location[1:] for location in self._locations]

    def call(self, method: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """Each rank's result of a method with these arguments. Raises `RankError` as soon as one fails."""
        return self.call_each(method, [args] * self.ranks, timeout=timeout)

    def call_each(self, method: str, args: Sequence[Sequence[Any]], *, timeout: float | None = None) -> list[Any]:
        """As `call`, with each rank's own arguments."""
        return self._call(method, method, args, timeout)

    def check(self) -> None:
        """Raises `RankError` if a rank is lost."""
        self._guarded(lambda: Watch(self._actors, self._timeout).check("health check"))

    def reform(self, min_ranks: int | None = None) -> None:
        """Ends every rank, and builds them all anew: as many as at first, or as few as `min_ranks` if no more fit."""
        least = self._wanted if min_ranks is None else min_ranks
        check_size("min_ranks", least)
        if least > self._wanted:
            raise ValueError(f"min_ranks is {least}; it must be at most the cluster's {self._wanted} ranks")
        self._end_ranks()
        try:
            self._form(least)
        except BaseException:
            self._end_ranks()
            raise

    def close(self) -> None:
        """Ends the ranks and frees their resources. It leaves a connection to Ray that it did not make."""
        import ray

        self._end_ranks()
        if self._owns_connection:
            ray.shutdown()
            self._owns_connection = False

    def _connect(self, address: str | None) -> bool:
        import ray

        if ray.is_initialized():
            if address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
                raise ValueError(f"address is {address!r}; it must be None, as this process is connected to {current}")
            return False
        if address in (None, "local"):
            raise ValueError(
                f"address is {address!r}; it must be a running Ray cluster's, unless ray.init() came first"
            )
        check_reachable(address)
        ray.init(address=address, log_to_driver=False, logging_level="ERROR")
        return True

    def _guarded(self, work: Callable[[], Any]) -> Any:
        """Refuses all work after a failure, since the other ranks may be stuck in an exchange."""
        if self._failure:
            raise self._failure
        if not self._actors:
            raise RuntimeError("the cluster has no ranks; it is closed, or its reform() has failed")
        try:
            return work()
        except RankError as error:
            self._failure = error
            raise

    def _call(self, stage: str, method: str, args: Sequence[Sequence[Any]], timeout: float | None = None) -> list[Any]:
        if self._actors and len(args) != self.ranks:
            raise ValueError(f"args has {len(args)} entries; it must have one for each of the {self.ranks} ranks")
        limit = None if timeout is None else check_seconds("timeout", timeout)
        pairs = zip(self._actors, args, strict=True)
        return self._guarded(lambda: self._results(stage, [a.call.remote(method, *own) for a, own in pairs], limit))

    def _results(self, stage: str, calls: list[Any], timeout: float | None = None, pings: bool = True) -> list[Any]:
        report = self._progress
        progress = (lambda done: report(stage, done, len(calls))) if report and stage[:1].isupper() else None
        patience = self._timeout if self._is_formed else max(self._timeout, _LOADING_SECONDS)
        return Watch(self._actors, patience).results(stage.lower(), calls, timeout, progress, pings)

    def _form(self, least: int) -> None:
        import ray

        ping = ray.method(concurrency_group="health")(lambda _: None)  # has a thread of its own
        kind: Any = ray.remote(concurrency_groups={"health": 1})(type("RankActor", (RankActor,), {"ping": ping}))
        self._actors = [kind.options(**options).remote() for options in self._reserve(least)]
        locations = self._results("Starting the ranks", [a.where.remote() for a in self._actors], _START_SECONDS, False)
        nodes = [node for node, *_ in locations]
        order = sorted(range(self.ranks), key=lambda index: nodes.index(nodes[index]))
        self._actors, self._locations = [self._actors[i] for i in order], [locations[i] for i in order]
        self._results("joining", self._join())
        self._results("Loading", [actor.build.remote(self._worker) for actor in self._actors])
        self._is_formed = True

    def _reserve(self, least: int) -> list[dict[str, Any]]:
        """Each actor's options."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        if self._gpu is None:
            self._gpu = ray.cluster_resources().get("GPU", 0) > 0
        bundle = {"CPU": float(self._cpus), **({"GPU": 1.0} if self._gpu else {})}
        for ranks in range(self._wanted, least - 1, -1):
            if least < ranks < self._wanted and ranks > _bundles_that_fit(bundle):
                continue
            self._reservation = ray.util.placement_group([bundle] * ranks, strategy="PACK")
            if self._reservation.wait(self._wait if ranks == self._wanted else _RETRY_SECONDS):
                strategies = (PlacementGroupSchedulingStrategy(self._reservation, index) for index in range(ranks))
                return [
                    {"num_cpus": self._cpus, "num_gpus": int(self._gpu), "scheduling_strategy": s} for s in strategies
                ]
            self._end_ranks()
        free, each = ray.available_resources(), " and ".join(f"{count:g} {name}" for name, count in bundle.items())
        has = " and ".join(f"{free.get(name, 0):g} {name}" for name in bundle)
        raise RuntimeError(f"{least} ranks need {each} each; after {self._wait:g} s Ray has {has} free")

    def _join(self) -> list[Any]:
        address, port = self._locations[0][1], 0
        if self.ranks > 1:
            (port,) = self._results("joining", [self._actors[0].open_store.remote(address, self.ranks)])
        store = address, port
        return [a.join.remote(rank, self.ranks, store, self._gpu, self._cpus) for rank, a in enumerate(self._actors)]

    def _end_ranks(self) -> None:
        import ray

        actors, reservation = self._actors, self._reservation
        self._actors, self._locations, self._reservation, self._failure = [], [], None, None
        self._is_formed = False
        with contextlib.suppress(ray.exceptions.RayError):
            for actor in actors if ray.is_initialized() else ():
                ray.kill(actor)
            if reservation is not None and ray.is_initialized():
                ray.util.remove_placement_group(reservation)


def _bundles_that_fit(bundle: dict[str, float]) -> int:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(node.get(name, 0) // count for name, count in bundle.items())) for node in nodes)


def check_reachable(address: str) -> None:
    """Ray would try for many minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdigit():
        raise ValueError(f"address is {address!r}; it must be HOST:PORT or 'auto'")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise ConnectionError(f"address is {address!r}, where no Ray cluster answers: {error}") from None
