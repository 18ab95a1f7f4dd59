"""Starts the ranks as Ray actors, calls them together, and replaces those that fail."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from moe_kernels.checks import check_seconds, check_size
from moe_runtime.cluster.actor import RankActor, Worker
from moe_runtime.cluster.watch import RankError, Watch

_START_SECONDS = 300.0  # for a new process to import torch
_LOADING_SECONDS = 60.0  # for which loading a library may keep a new rank from answering
_RETRY_SECONDS = 2.0  # for the resources of a rank that has just been ended to come free

Progress = Callable[[str, int, int], object]


@dataclass(eq=False)
class Member:
    """A rank's process. Its number in the group may change, and its seat, the reserved resources, does not."""

    actor: Any
    seat: int
    location: tuple[str, str, int] = "", "", 0  # its node's id and address, and its process id
    is_joining: bool = False  # until its first `regroup` has succeeded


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

    _actor_base = RankActor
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
        self._members: list[Member] = []  # in the order of the ranks
        self._seats: list[dict[str, Any]] = []  # each actor's options
        self._newcomers: dict[Member, list[Any]] = {}  # with the calls that prepare them
        self._abandoned: list[Any] = []  # calls of which one has failed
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
        return len(self._members)

    @property
    def processes(self) -> list[tuple[str, int]]:
        """Each rank's node address and process id."""
        return [member.location[1:] for member in self._members]

    @property
    def _actors(self) -> list[Any]:
        return [member.actor for member in self._members]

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

    def recover(self, min_ranks: int = 1) -> None:
        """Ends the ranks that are lost. The others keep their objects, and get a new group through their `regroup`.

        It raises if fewer than `min_ranks` are left, or if one of them is stuck or fails. Then `reform` remains.
        """
        check_size("min_ranks", min_ranks)
        failure, self._failure = self._failure, None
        self._guarded(lambda: None)
        try:
            self._drop_lost(failure)
            if self.ranks < min_ranks:
                raise RuntimeError(f"{self.ranks} ranks are left; min_ranks is {min_ranks}")
            self._guarded(lambda: self._regroup([], is_broken=True))
        except BaseException as error:  # the group is broken, and no rank is newly to blame
            self._failure = self._failure or RankError(f"the ranks have not recovered: {error}", 0, lost=False)
            raise

    def refill(self, worker: Worker | None = None) -> bool:
        """Starts a rank for each that `recover` has ended, and lets those that are ready join. Says if all have.

        It does not wait for them, so call it now and then. `worker` builds their objects in place of the cluster's
        own, and gets None as the group. If that fails it raises a `RuntimeError`, and the other ranks can go on.
        """
        self._guarded(lambda: None)
        taken = {member.seat for member in (*self._members, *self._newcomers)}
        for seat in sorted(set(range(len(self._seats))) - taken):
            member = self._start(seat)
            member.is_joining = True
            calls = [member.actor.where.remote(), *self._join([member])]
            self._newcomers[member] = [*calls, member.actor.build.remote(worker or self._worker)]
        if ready := [member for member in list(self._newcomers) if self._is_ready(member)]:
            self._guarded(lambda: self._regroup(ready, is_broken=False))
        return not self._newcomers

    def _drop_lost(self, failure: RankError | None) -> None:
        import ray

        lost = failure.rank if failure and failure.lost else None
        while True:
            if lost is not None:
                ray.kill(self._members.pop(lost).actor)
            try:
                return Watch(self._actors, self._timeout).check("recovering")
            except RankError as error:
                lost = error.rank

    def _is_ready(self, newcomer: Member) -> bool:
        import ray

        calls = self._newcomers[newcomer]
        if not ray.wait(calls[-1:], timeout=0)[0]:
            return False
        try:
            newcomer.location = ray.get(calls)[0]
        except ray.exceptions.RayError as error:
            del self._newcomers[newcomer]
            ray.kill(newcomer.actor)
            cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
            raise RuntimeError(f"a replacement could not start: {cause}") from error
        return True

    def _regroup(self, newcomers: list[Member], is_broken: bool) -> None:
        if is_broken:
            self._results("recovering", [actor.break_off.remote() for actor in self._actors])
        limit = self._timeout if is_broken else None  # in a sound group, work that is under way may finish
        self._results("leaving the group", [actor.leave.remote() for actor in self._actors], limit)
        self._forget_abandoned()
        for newcomer in newcomers:
            del self._newcomers[newcomer]
        self._seat_in_order([*self._members, *newcomers])
        self._results("joining", self._join(self._members), max(self._timeout, _LOADING_SECONDS))
        self._results("regrouping", [member.actor.regroup.remote(member.is_joining) for member in self._members])
        for member in self._members:
            member.is_joining = False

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
            raise RuntimeError("the cluster has no ranks; it is closed, all are lost, or its reform() has failed")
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
        try:
            return Watch(self._actors, patience).results(stage.lower(), calls, timeout, progress, pings)
        except RankError:
            self._abandoned += calls
            raise

    def _forget_abandoned(self) -> None:
        """Ray would print each error that nobody has read, and after a fault every survivor has one."""
        import ray

        while self._abandoned:
            with contextlib.suppress(Exception):
                ray.get(self._abandoned.pop(), timeout=0)

    def _start(self, seat: int) -> Member:
        return Member(self._actor_class.options(**self._seats[seat]).remote(), seat)

    def _seat_in_order(self, members: list[Member]) -> None:
        """Those of a node get consecutive ranks."""
        members = sorted(members, key=lambda member: member.seat)
        nodes = [member.location[0] for member in members]
        self._members = sorted(members, key=lambda member: nodes.index(member.location[0]))

    def _form(self, least: int) -> None:
        import ray

        health = ray.method(concurrency_group="health")  # these have a thread of their own
        methods = {"ping": health(lambda _: None), "break_off": health(lambda actor: RankActor.break_off(actor))}
        # Ray's head would keep a record of each of the last 100,000 calls, and `serve` makes some for every step.
        remote = ray.remote(concurrency_groups={"health": 1}, enable_task_events=False)
        self._actor_class: Any = remote(type("RankActor", (self._actor_base,), methods))
        self._seats = self._reserve(least)
        self._members = [self._start(seat) for seat in range(len(self._seats))]
        locations = self._results("Starting the ranks", [a.where.remote() for a in self._actors], _START_SECONDS, False)
        for member, location in zip(self._members, locations, strict=True):
            member.location = location
        self._seat_in_order(self._members)
        self._results("joining", self._join(self._members))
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

    def _join(self, members: list[Member]) -> list[Any]:
        """`members` are all ranks, or one alone."""
        ranks, address, port = len(members), members[0].location[1], 0
        if ranks > 1:
            (port,) = self._results("joining", [members[0].actor.open_store.remote(address, ranks)])
        store = address, port
        return [m.actor.join.remote(rank, ranks, store, self._gpu, self._cpus) for rank, m in enumerate(members)]

    def _end_ranks(self) -> None:
        import ray

        actors, reservation = [member.actor for member in (*self._members, *self._newcomers)], self._reservation
        self._members, self._newcomers, self._seats, self._reservation, self._failure = [], {}, [], None, None
        self._is_formed = False
        with contextlib.suppress(ray.exceptions.RayError):
            for actor in actors if ray.is_initialized() else ():
                ray.kill(actor)
            if reservation is not None and ray.is_initialized():
                ray.util.remove_placement_group(reservation)
        if ray.is_initialized():
            self._forget_abandoned()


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
