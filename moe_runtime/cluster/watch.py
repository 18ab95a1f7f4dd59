"""Waits for the ranks' calls, and tells a rank that has raised from one that is lost."""

import time
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.25


class RankError(RuntimeError):
    """A rank has raised, or is `lost`: it has died, stopped answering or outlasted the call's time limit."""

    def __init__(self, message: str, rank: int, lost: bool) -> None:
        super().__init__(message)
        self.rank, self.lost = rank, lost

    def __reduce__(self) -> tuple[Any, ...]:
        return RankError, (str(self), self.rank, self.lost)


class Watch:
    """A rank that leaves a ping unanswered for `patience` seconds is lost."""

    def __init__(self, actors: list[Any], patience: float) -> None:
        self._actors, self._patience = actors, patience

    def check(self, stage: str) -> None:
        self.results(stage, [actor.ping.remote() for actor in self._actors], self._patience, pings=False)

    def results(
        self,
        stage: str,
        calls: list[Any],
        timeout: float | None,
        progress: Callable[[int], object] | None = None,
        pings: bool = True,
    ) -> list[Any]:
        """The results of one call on each rank. A failure is raised at once, as the others may wait for that rank."""
        import ray

        waiting, start, asked = calls, time.monotonic(), None
        while waiting:
            if progress:
                progress(len(calls) - len(waiting))
            done, waiting = ray.wait(waiting, timeout=_POLL_SECONDS)
            for call in done:
                self._result(stage, call, calls.index(call))
            if waiting and timeout is not None and time.monotonic() - start > timeout:
                rank = calls.index(waiting[0])
                if pings:
                    self.check(stage)  # the others may only be waiting for one that is lost
                raise RankError(f"rank {rank} did not answer within {timeout:g} s ({stage})", rank, lost=True)
            if pings and not done:
                asked = self._keep_asking(stage, asked)
        if progress:
            progress(len(calls))
        return ray.get(calls)

    def _keep_asking(self, stage: str, asked: tuple[list[Any], float] | None) -> tuple[list[Any], float] | None:
        import ray

        pings, since = asked or ([actor.ping.remote() for actor in self._actors], time.monotonic())
        answered, silent = ray.wait(pings, num_returns=len(pings), timeout=0)
        for ping in answered:
            self._result(stage, ping, pings.index(ping))
        if silent and time.monotonic() - since > self._patience:
            rank = pings.index(silent[0])
            raise RankError(f"rank {rank} did not answer within {self._patience:g} s ({stage})", rank, lost=True)
        return (pings, since) if silent else None

    def _result(self, stage: str, call: Any, rank: int) -> None:
        import ray

        try:
            ray.get(call)
        except ray.exceptions.RayTaskError as error:
            self.check(stage)  # a survivor's error may come before the news of a death
            raise RankError(f"rank {rank} failed ({stage}): {error.cause}", rank, lost=False) from error
        except ray.exceptions.RayError as error:
            cause = str(error).strip().partition("\n")[0]
            raise RankError(f"rank {rank} has died ({stage}): {cause}", rank, lost=True) from error
