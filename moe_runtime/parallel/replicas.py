"""Finds and checks the ranks that hold the same experts."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_runtime.layer.experts import Experts


class _Holding(NamedTuple):
    """One rank's part in one layer. Ranks are numbered as in the default group."""

    experts: list[int]
    ranks: list[int]  # of the layer's group
    replicas: list[int] | None


def as_group(name: str, group: Any) -> ProcessGroup | None:
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        return group.get_group()
    if group is not None and not isinstance(group, ProcessGroup):
        raise TypeError(f"{name} is {group!r}; it must be a process group or 1-D DeviceMesh with this rank, or None")
    return group


def _ranks(group: ProcessGroup | None) -> list[int]:
    return [dist.get_rank()] if group is None else sorted(dist.get_process_group_ranks(group))


def _check(holdings: dict[int, _Holding]) -> None:
    everyone = list(holdings)
    for rank, (experts, ranks, replicas) in holdings.items():
        if not set(ranks) <= set(everyone):
            raise ValueError(f"group has the ranks {everyone}; it must have all of a layer's, {ranks}")
        copies = len(everyone) // len(ranks)
        if replicas is None:
            raise ValueError(
                f"replicas is None, but group has {len(everyone)} ranks and a layer's group {len(ranks)}; "
                f"it must be the group of the {copies} ranks that hold the same experts"
            )
        known = [holdings[other] for other in replicas if other in holdings]
        one_from_each = len(known) == len(replicas) and sorted(r for held in known for r in held.ranks) == everyone
        if not one_from_each or any(held.experts != experts for held in known):
            same = [other for other, holding in holdings.items() if holding.experts == experts]
            raise ValueError(
                f"replicas has the ranks {replicas} on rank {rank}; it must have one rank of each expert group, "
                f"with the same experts, which the ranks {same} hold"
            )


def replicas_of(layers: list[Experts], everyone: ProcessGroup, replicas: Any) -> dict[Experts, ProcessGroup]:
    """For each layer whose experts lie on several ranks, those ranks. A wrong `replicas` raises on every rank."""
    replicas, groups, mine = as_group("replicas", replicas), {}, []
    for layer in layers:
        ranks = _ranks(layer.group)
        is_whole = len(ranks) >= everyone.size()
        holders = None if is_whole else everyone if len(ranks) == 1 else replicas
        if holders is not None:
            groups[layer] = holders
        mine.append(_Holding(layer.local_experts, ranks, _ranks(holders) if holders is not None or is_whole else None))
    gathered: list[Any] = [None] * everyone.size()
    dist.all_gather_object(gathered, (dist.get_rank(), mine), group=everyone)
    by_rank = dict(sorted(gathered))
    if len({len(holdings) for holdings in by_rank.values()}) > 1:
        counts = {rank: len(holdings) for rank, holdings in by_rank.items()}
        raise ValueError(f"the ranks' models have {counts} expert layers; they must have the same")
    for index in range(len(layers)):
        _check({rank: holdings[index] for rank, holdings in by_rank.items()})
    return groups
