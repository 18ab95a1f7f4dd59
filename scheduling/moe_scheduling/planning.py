"""A placement for a measured load."""

import math
from numbers import Real
from typing import Any

from moe_kernels.checks import check_size
from moe_scheduling.placement import Placement, resolve_placement


def plan_placement(load: Any, ranks: int, spare_slots: int = 0, nodes: int = 1, current: Any = None) -> Placement:
    """A placement that takes load off the busiest rank, and copies few experts to get there.

    load: [E], each expert's tokens on all ranks together, as a list, an array or a tensor.
    spare_slots: the number of replicas, on all ranks together. An expert's copies share its load evenly.
    nodes: each has `ranks // nodes` consecutive ranks. Experts stay on their node where they can.
    current: the placement in use; None is even shares. An expert that stays on its rank keeps its index there.
    """
    from moe_scheduling.balancer import balance  # needs NumPy, which importing the layer does not

    loads = _checked_load(load)
    check_size("ranks", ranks)
    check_size("spare_slots", spare_slots, least=0)
    check_size("nodes", nodes)
    experts = len(loads)
    if ranks % nodes:
        raise ValueError(f"nodes is {nodes}; it must divide the {ranks} ranks")
    if spare_slots > (most := experts * (ranks - 1)):
        raise ValueError(f"spare_slots is {spare_slots}; it must be at most {most}, as no rank holds an expert twice")
    start = resolve_placement(current, experts, ranks, name="current", replicas=True).experts_by_rank
    replicas = sum(map(len, start)) - experts
    if spare_slots < replicas:
        raise ValueError(f"spare_slots is {spare_slots}; it must be at least {replicas}, the replicas in current")
    return Placement(balance(loads, start, spare_slots - replicas, nodes))


def _checked_load(load: Any) -> list[float]:
    values = load.tolist() if hasattr(load, "tolist") else load
    if not isinstance(values, list | tuple):
        raise TypeError(f"load is {load!r}; it must be a list, an array or a tensor with a number for each expert")
    if not values:
        raise ValueError("load is empty; it must have a number for each expert")
    for expert, value in enumerate(values):
        if not isinstance(value, Real):
            raise TypeError(f"load[{expert}] has the type {type(value).__name__}; it must be a number, for one layer")
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"load[{expert}] is {value}; it must be finite and at least 0")
    return [float(value) for value in values]
