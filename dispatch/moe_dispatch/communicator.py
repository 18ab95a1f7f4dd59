"""All-to-all over a process group, with a time limit."""

import json
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_dispatch.tags import Mismatch
from moe_dispatch.watchdog import Watchdog
from moe_kernels.launch_cache import host_step, mark_not_replayable

_GATHER_BYTES = 1024


class PeerError(RuntimeError):
    """Another rank refused its input, is out of step, died or did not answer in time."""


def refusal(rank: int) -> PeerError:
    return PeerError(f"rank {rank} refused its input to this layer; the error raised there says why")


def brief(error: object) -> str:
    """The error's text, short enough for `Communicator.gather`."""
    return re.sub(r"[^ -~]+", " ", str(error))[:400]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Communicator:
    """A process group as the transports use it. After a failure it is unusable, like the group."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.failure: PeerError | None = None
        self.group, self._timeout = group, timeout
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._watchdog: Watchdog | None = None
        self._in_stream_order = dist.AllToAllOptions()
        self._in_stream_order.asyncOp = False
        self.mismatches: dict[torch.device, Mismatch] = {}  # where ranks that are out of step are recorded

    def is_nccl(self, device: torch.device) -> bool:
        """Also for "nccl2", "nccl-lazy" and "nccl-legacy"."""
        return self._backends.get(device.type, "").startswith("nccl")

    def check_device(self, device: torch.device) -> None:
        if device.type not in self._backends:
            raise ValueError(f"the experts are on {device}; the group carries only {' and '.join(self._backends)}")
        if self.is_nccl(device) and (bound := self.group.bound_device_id) and device.index not in (None, bound.index):
            raise ValueError(
                f"the experts are on {device}, but their group is bound to {bound}; give init_process_group that "
                "device as device_id. From torch 2.15 on it ignores torch.cuda.set_device"
            )
        if self.is_nccl(device) and self._watchdog is None:
            nccl: Any = self.group._get_backend(device)
            mismatches = self.mismatches  # the thread must not keep the communicator alive

            def has_failed() -> bool:
                return nccl.get_error().name != "SUCCESS" or any(list(mismatches.values()))

            self._watchdog = Watchdog(device, self._timeout, weakref.WeakMethod(self._abort), has_failed)

    def fail(self, detail: str = "") -> PeerError:
        message = f"a peer of rank {self.rank} is gone, or did not answer within {self._timeout:g} s{detail}"
        cause = next(filter(None, list(self.mismatches.values())), message)  # a rank that is out of step falls silent
        self.failure = self.failure or PeerError(str(cause))
        return self.failure

    def _abort(self) -> None:
        self.fail()
        self.group.abort()  # ends NCCL's kernels, and so any wait for the device

    def start(
        self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int], overlapped: bool = False
    ) -> Callable[[], None]:
        """Begins to send `sent[r]` rows of `outbox` to rank r, and returns a function that waits for the end.

        On NCCL only the stream waits. Without `overlapped` it does so at once, which saves a change of streams.
        """
        if self.failure:
            raise self.failure
        watchdog = self._watchdog if self.is_nccl(inbox.device) else None
        if watchdog and not overlapped:
            with self._failing(), watchdog.watching():
                host_step(self._on_the_stream, inbox, outbox, received, sent)
            return lambda: None
        mark_not_replayable()
        with self._failing():
            options = dist.AllToAllOptions()
            if not watchdog:
                options.timeout = timedelta(seconds=self._timeout)
            work = self.group.alltoall_base(inbox, outbox, received, sent, options)

        def wait() -> None:
            with self._failing(), watchdog.watching() if watchdog else nullcontext():
                work.wait() if watchdog else work.wait(options.timeout)

        return wait

    def _on_the_stream(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> None:
        if self.failure:  # an abort may be under way, and would block this call
            raise self.failure
        try:
            if work := self.group.alltoall_base(inbox, outbox, received, sent, self._in_stream_order):
                work.wait()
        except RuntimeError as error:  # a replay has no `_failing` around it
            raise self.fail(f": {error}") from error

    def all_to_all(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> None:
        self.start(inbox, outbox, received, sent)()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except PeerError:
            raise
        except RuntimeError as error:
            raise self.fail(f": {error}") from error

    def exchange_lists(self, rows: Tensor) -> list[list[list[int]]]:
        """Sends row r to rank r, and waits. Returns the rows sent and the rows received."""
        both = torch.stack([rows, torch.zeros_like(rows)])
        self.all_to_all(both[1], both[0], [1] * self.size, [1] * self.size)
        lists = both.tolist()
        if self.failure:
            raise self.failure
        return lists

    def gather(self, value: Any, device: torch.device) -> list[Any]:
        """Every rank's value, which has to be short as JSON."""
        device = self._device_for_metadata(device)
        text = list(json.dumps(value).encode().ljust(_GATHER_BYTES))
        _, texts = self.exchange_lists(torch.tensor([text] * self.size, dtype=torch.uint8, device=device))
        return [json.loads(bytes(text)) for text in texts]

    def gather_long(self, value: Any, device: torch.device) -> list[Any]:
        """As `gather`, for any length."""
        text = bytearray(json.dumps(value).encode())
        lengths, device = self.gather(len(text), device), self._device_for_metadata(device)
        outbox = torch.frombuffer(text, dtype=torch.uint8).to(device).repeat(self.size)
        self.all_to_all(inbox := outbox.new_empty(sum(lengths)), outbox, lengths, [len(text)] * self.size)
        texts = inbox.cpu().split(lengths)
        if self.failure:
            raise self.failure
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def _device_for_metadata(self, device: torch.device) -> torch.device:
        if "cpu" in self._backends:
            device = torch.device("cpu")
        elif device.type not in self._backends:
            device = self._own_gpu()
        self.check_device(device)
        return device

    def _own_gpu(self) -> torch.device:
        return self.group.bound_device_id or torch.device("cuda", torch.cuda.current_device())

    def device_near(self, device: torch.device) -> torch.device:
        """This device if the group carries it, and otherwise one that it does."""
        if device.type not in self._backends:
            return self._device_for_metadata(device)
        self.check_device(device)
        return device

    def device_for_bulk(self) -> torch.device:
        """Where to put large messages: on the GPU for NCCL, and otherwise on the host."""
        device = self._own_gpu() if self.is_nccl(torch.device("cuda")) else torch.device("cpu")
        self.check_device(device)
        return device

    def agree(self, settings: dict[str, Any], device: torch.device) -> None:
        """Raises on every rank unless all have the same settings."""
        first, *others = self.gather(settings, device)
        for rank, other in enumerate(others, 1):
            for field in {**first, **other}:
                if first.get(field) != other.get(field):
                    raise ValueError(
                        f"{field} is {first.get(field)!r} on rank 0 and {other.get(field)!r} on rank {rank}; "
                        "it must be the same on every rank of the group"
                    )


@contextmanager
def together(communicator: Communicator | None, device: torch.device, doing: str) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. `doing` ends the sentence "rank 1 could not ..."."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    failures = [] if communicator is None else communicator.gather(failure and brief(failure), device)
    if failure:
        raise failure
    for rank, theirs in enumerate(failures):
        if theirs is not None:
            raise PeerError(f"rank {rank} could not {doing}: {theirs}")
