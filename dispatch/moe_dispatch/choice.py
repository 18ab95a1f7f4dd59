"""From a dispatcher's name to the dispatcher."""

import logging
from typing import Any

from moe_dispatch.collective.dispatcher import CollectiveDispatcher
from moe_dispatch.deepep.elastic import ElasticDispatcher
from moe_dispatch.deepep.low_latency import LowLatencyDispatcher
from moe_dispatch.deepep.normal import DeepEPBase, DeepEPDispatcher
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.hierarchical.dispatcher import HierarchicalDispatcher
from moe_dispatch.interface import Dispatcher, Setup
from moe_dispatch.peer.dispatcher import PeerDispatcher
from moe_dispatch.peer.symmetric import NoSharedMemoryError
from moe_kernels.peer_layout import MOST_EXPERTS, NODE_BITS

DEEPEP: dict[Any, type[DeepEPBase]] = {
    "deepep": DeepEPDispatcher,
    "deepep-low-latency": LowLatencyDispatcher,
    "deepep-elastic": ElasticDispatcher,
}
_KINDS: dict[Any, Any] = {
    "collective": CollectiveDispatcher,
    "peer": PeerDispatcher,
    "hierarchical": HierarchicalDispatcher,
    **DEEPEP,
}
NAMES = ("auto", "local", *_KINDS)

Wanted = str | type[Dispatcher]
_log = logging.getLogger("moe_runtime")


def name_of(wanted: Wanted) -> str:
    return wanted if isinstance(wanted, str) else wanted.__name__


def unsupported_reason(wanted: Wanted, setup: Setup) -> str | None:
    """Why these ranks cannot store into each other's memory as that transport does. All ranks call it together."""
    if wanted not in ("peer", "hierarchical"):
        return None
    if setup.experts_per_rank >= MOST_EXPERTS:
        return f"a rank has {MOST_EXPERTS} experts or more"
    topology = EPGroup.of(setup.group, setup.timeout).topology(setup.device)
    if wanted == "peer":
        return topology.no_sharing_reason
    too_many = max(topology.nodes) >> NODE_BITS
    return f"there are more than {1 << NODE_BITS} nodes" if too_many else topology.no_node_sharing_reason


def _best(setup: Setup) -> tuple[str, str]:
    """What "auto" tries, and why. That is never DeepEP."""
    topology = EPGroup.of(setup.group, setup.timeout).topology(setup.device)
    if not (reason := unsupported_reason("peer", setup) or topology.no_nvlink_reason):
        return "peer", "all ranks are on one node, and their GPUs are linked"
    has_levels = 1 < len(set(topology.nodes)) < len(topology.nodes)
    # With max_rows, "hierarchical" pads contiguous calls, and refuses large ones that "collective" takes in chunks.
    if not has_levels or setup.max_rows or unsupported_reason("hierarchical", setup):
        return "collective", reason
    if setup.device.type == "cuda" and topology.no_node_nvlink_reason:
        return "collective", f"{reason}, and {topology.no_node_nvlink_reason}"
    return "hierarchical", f"{reason}, and those of a node share memory"


def _choose(setup: Setup) -> tuple[str, Dispatcher]:
    (name, why), level = _best(setup), logging.INFO
    try:
        dispatcher = _KINDS[name](setup)
    except NoSharedMemoryError as error:
        name, why, level, dispatcher = "collective", str(error), logging.WARNING, CollectiveDispatcher(setup)
    once = EPGroup.of(setup.group, setup.timeout).shared
    once((_choose, name), lambda: _log.log(level, "dispatcher='auto' picks %r: %s", name, why))
    return name, dispatcher


def make_dispatcher(wanted: Wanted, setup: Setup) -> tuple[str, Dispatcher]:
    """Also returns its name. All ranks call it together, and decide from the same facts."""
    if wanted == "auto":
        return _choose(setup)
    if reason := unsupported_reason(wanted, setup):
        raise ValueError(f"dispatcher is {wanted!r} but {reason}; it must be 'auto' or another")
    return name_of(wanted), _KINDS.get(wanted, wanted)(setup)
