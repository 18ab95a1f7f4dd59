"""From a dispatcher's name to the dispatcher."""

import logging
from typing import Any

from moe_dispatch.collective.dispatcher import CollectiveDispatcher
from moe_dispatch.deepep.elastic import ElasticDispatcher
from moe_dispatch.deepep.low_latency import LowLatencyDispatcher
from moe_dispatch.deepep.normal import DeepEPBase, DeepEPDispatcher
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.interface import Dispatcher, Setup
from moe_dispatch.peer.dispatcher import PeerDispatcher
from moe_dispatch.peer.symmetric import NoSharedMemoryError
from moe_kernels.peer_layout import MOST_EXPERTS

DEEPEP: dict[Any, type[DeepEPBase]] = {
    "deepep": DeepEPDispatcher,
    "deepep-low-latency": LowLatencyDispatcher,
    "deepep-elastic": ElasticDispatcher,
}
NAMES = ("auto", "local", "collective", "peer", *DEEPEP)

Wanted = str | type[Dispatcher]
_log = logging.getLogger("moe_runtime")


def name_of(wanted: Wanted) -> str:
    return wanted if isinstance(wanted, str) else wanted.__name__


def _peer_unsupported_reason(setup: Setup, needs_nvlink: bool) -> str | None:
    if setup.experts_per_rank >= MOST_EXPERTS:
        return f"a rank has {MOST_EXPERTS} experts or more"
    topology = EPGroup.of(setup.group, setup.timeout).topology(setup.device)
    return topology.no_nvlink_reason if needs_nvlink else topology.no_sharing_reason


def _choose(setup: Setup) -> tuple[str, Dispatcher]:
    """What "auto" picks. Never DeepEP: within a node `peer` does its job, and between nodes our adapter has not run."""

    def chosen(dispatcher: Dispatcher, name: str, why: str, level: int = logging.INFO) -> tuple[str, Dispatcher]:
        once = EPGroup.of(setup.group, setup.timeout).shared
        once((_choose, name), lambda: _log.log(level, "dispatcher='auto' picks %r: %s", name, why))
        return name, dispatcher

    if reason := _peer_unsupported_reason(setup, needs_nvlink=True):
        return chosen(CollectiveDispatcher(setup), "collective", reason)
    try:
        return chosen(PeerDispatcher(setup), "peer", "all ranks are on one node, and their GPUs are linked")
    except NoSharedMemoryError as error:
        return chosen(CollectiveDispatcher(setup), "collective", str(error), logging.WARNING)


def make_dispatcher(wanted: Wanted, setup: Setup) -> tuple[str, Dispatcher]:
    """Also returns its name. All ranks call it together, and decide from the same facts."""
    if wanted == "auto":
        return _choose(setup)
    if wanted == "peer" and (reason := _peer_unsupported_reason(setup, needs_nvlink=False)):
        raise ValueError(f"dispatcher is 'peer' but {reason}; it must be 'auto' or another")
    kinds: dict[Any, Any] = {"collective": CollectiveDispatcher, "peer": PeerDispatcher, **DEEPEP}
    return name_of(wanted), kinds.get(wanted, wanted)(setup)
