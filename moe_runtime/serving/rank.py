"""One rank of `serve`. A thread takes step after step with the other ranks, and never waits for the server."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from moe_runtime.generation.forward import Forward
from moe_runtime.generation.runner import Runner
from moe_runtime.generation.sequence import Sequence, Token
from moe_runtime.loading.model import load_model
from moe_runtime.parallel.regroup import regroup
from moe_runtime.serving.heap import freeze_heap
from moe_runtime.serving.settings import ServerSettings
from moe_scheduling import plan_placement

_POLL_SECONDS, _LEAVING_SECONDS, _TIDY_SECONDS = 0.25, 0.05, 2.0


@dataclass
class Mail:
    """From the server to a rank. If one rank gets any, all do, since an idle one has to wake up too."""

    new: list[Sequence] = field(default_factory=list)
    ended: set[int] = field(default_factory=set)


class Counts(NamedTuple):
    """A rank's, since its last ones. Only rank 0 gives the group's `loads` and `rebalances`."""

    prefilled_tokens: int
    replayed_steps: int
    loads: list[list[int]]
    rebalances: int


class ServingRank:
    def __init__(
        self,
        model: str,
        experts: int,
        settings: ServerSettings,
        max_length: int,
        group: ProcessGroup | None,
        device: torch.device,
        joining: bool = False,
    ) -> None:
        """A rank that is `joining` reads no experts. It gets them in `regroup`."""
        freeze_heap()  # or each collection, as after a fault, walks all of torch and transformers
        self._model, self._experts, self._settings, self._group = model, experts, settings, group
        limits: dict[str, Any] = {"max_tokens": settings.prefill_tokens, "max_decode_tokens": settings.max_batch}
        limits["timeout"] = settings.step_timeout
        resumable = settings.ranks > 1 and settings.recovery == "in-place"
        if group is not None and (spare_slots := self._spare_slots()):
            limits["placement"] = plan_placement([1] * experts, group.size(), spare_slots)
        loaded = load_model(model, group, device=device, fuse_shared=True, without_experts=joining, **limits)
        self._forward = forward = Forward(loaded)
        for layer in () if joining else forward.layers:
            layer.warmup()
        limit = settings.max_batch, max_length
        self._runner = Runner(forward, limit, settings.prefill_tokens, graphs=settings.graphs, resumable=resumable)
        self._changed = threading.Condition()
        self._inbox: list[Mail] = []
        self._news: list[Token | Counts] = []  # kept until the server says that it has them
        self._first_news = 0
        self._begin()
        # One thread for all groups: libraries keep buffers for each thread that has ever called them.
        threading.Thread(target=self._run, name="moe-steps", daemon=True).start()

    def _begin(self) -> None:
        """On a new group."""
        self._is_stepping = False
        self._failure: str | None = None
        self._busy_since: float | None = None
        self._mails = self._steps = 0
        self._is_leaving = False
        self._loads = torch.zeros(len(self._forward.layers), self._experts, dtype=torch.int64)

    def describe(self) -> tuple[str, str | None, str | None]:
        """Its kind of device, why sequences have no slots, and why no step is replayed."""
        found = self._runner.abilities
        return self._forward.device.type, found.no_slots_reason, found.eager_reason

    def exchange(self, mail: Mail | None, received: int, after: int | None) -> tuple[int, list[Token | Counts]]:
        """The number of steps on this group, and the news after the first `received`. Waits for a step past `after`."""
        with self._changed:
            del self._news[: received - self._first_news]
            self._first_news = received
            if mail:
                self._inbox.append(mail)
                self._mails += 1
            # Not before the mail, which may end a sequence that made a step on the last group fail.
            self._is_stepping |= not (self._failure or self._is_leaving)
            self._changed.notify_all()
            if after is not None:
                self._changed.wait_for(lambda: self._steps > after or self._failure, _POLL_SECONDS)
            if self._failure:
                raise RuntimeError(self._failure)
            if self._busy_since and time.monotonic() - self._busy_since > self._settings.step_timeout:
                raise TimeoutError(f"a step has taken over {self._settings.step_timeout:g} s")
            return self._steps, self._news.copy()

    def leave_group(self) -> None:
        """Stops after the step that is under way, as all others then do."""
        with self._changed:
            self._is_leaving = True
            self._changed.notify_all()
            deadline = time.monotonic() + self._settings.step_timeout
            while not self._changed.wait_for(lambda: not self._is_stepping, _LEAVING_SECONDS):
                self._runner.drop_graphs_if_broken()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"a step has taken over {self._settings.step_timeout:g} s")

    def regroup(self, group: ProcessGroup | None, joining: bool) -> None:
        self._group = group
        model, spare_slots = self._forward.model, self._spare_slots()
        regroup(model, group, self._model, spare_slots=spare_slots, joining=joining)
        self._begin()

    def _spare_slots(self) -> int:
        return min(self._settings.spare_slots, self._experts * (self._group.size() - 1)) if self._group else 0

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stepping)
            try:
                if self._forward.device.type == "cuda":
                    torch.cuda.set_device(self._forward.device)
                self._take_steps()
            except Exception as error:
                self._publish(failure=f"{type(error).__name__}: {error}")
            self._runner.leave_group()
            with self._changed:
                self._is_stepping = False
                self._changed.notify_all()

    def _take_steps(self) -> None:
        """Each decision comes from numbers that the ranks have shared, so all make the same."""
        awaited, is_untidy, every = 0, False, self._settings.rebalance_every
        tidied = rebalanced = time.monotonic()
        while True:
            mails = self._read_mail(awaited)
            self._busy_since = now = time.monotonic()
            due = now - tidied > _TIDY_SECONDS, every is not None and now - rebalanced > every
            plan, (most, negated_least, leave, tidy, rebalance) = self._runner.plan(
                mails, -mails, self._is_leaving, *due
            )
            if leave:
                return
            if is_untidy and (tidy or not plan.has_work):
                self._tidy(bool(rebalance))
                is_untidy, tidied, rebalanced = False, now, now if rebalance else rebalanced
            if plan.has_work:
                self._runner.step(plan, self._wake_server)
                self._publish(steps=1)
                is_untidy = True
                continue
            self._wake_server()
            if most == -negated_least:
                awaited, self._busy_since = most + 1, None
            else:  # some mail is still on its way
                awaited = most

    def _wake_server(self) -> None:
        """Not between two steps: its call's thread would take the interpreter lock while the device has no work."""
        with self._changed:
            self._changed.notify_all()

    def _read_mail(self, awaited: int) -> int:
        """Returns how many there have been."""
        with self._changed:
            self._changed.wait_for(lambda: self._mails >= awaited or self._is_leaving)
            inbox, self._inbox, count = self._inbox, [], self._mails
        for mail in inbox:
            for sequence in mail.new:
                self._runner.add(sequence)
            self._runner.drop(mail.ended)
        return count

    def _publish(
        self, loads: list[list[int]] | None = None, rebalances: int = 0, steps: int = 0, failure: str | None = None
    ) -> None:
        runner = self._runner
        counts = Counts(runner.prefilled_tokens, runner.replayed_steps, loads or [], rebalances)
        runner.prefilled_tokens = runner.replayed_steps = 0
        with self._changed:
            self._news += [counts] if any(counts) else []
            self._news += runner.take_tokens()
            self._steps += steps
            self._failure = failure

    def _tidy(self, rebalance: bool) -> None:
        loads = torch.stack([layer.expert_load() for layer in self._forward.layers])
        for layer in self._forward.layers if rebalance else ():
            layer.rebalance()
        if self._group is None or self._group.rank() == 0:
            self._publish((loads - self._loads).tolist(), int(rebalance))
        self._loads = loads * (not rebalance)
