"""From a dispatcher's name to the dispatcher."""

import logging
from typing import Any

from moe_dispatch.collective import CollectiveDispatcher
from moe_dispatch.deepep import DeepEPBase, DeepEPDispatcher
from moe_dispatch.deepep_elastic import ElasticDispatcher
from moe_dispatch.deepep_low_latency import LowLatencyDispatcher
from moe_dispatch.interface import Dispatcher, Setup
from moe_dispatch.link import link_to, shared_by
from moe_dispatch.peer import PeerDispatcher
from moe_dispatch.symmetric import NoSharedMemoryError
from moe_dispatch.topology import topology_of
from moe_kernels.mailbox import MOST_EXPERTS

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


def _peer_obstacle(setup: Setup, has_to_pay: bool) -> str | None:
    if setup.experts_per_rank >= MOST_EXPERTS:
        return f"a rank has {MOST_EXPERTS} experts or more"
    topology = topology_of(link_to(setup.group, setup.timeout), setup.device)
    return topology.unlinked if has_to_pay else topology.unshared


def _choose(setup: Setup) -> tuple[str, Dispatcher]:
    """Never DeepEP: within a node `peer` does its job, and between nodes our adapter has not run."""

    def chosen(dispatcher: Dispatcher, name: str, why: str, level: int = logging.INFO) -> tuple[str, Dispatcher]:
        shared_by(setup.group, (_choose, name), lambda: _log.log(level, "dispatcher='auto' picks %r: %s", name, why))
        return name, dispatcher

    if obstacle := _peer_obstacle(setup, has_to_pay=True):
        return chosen(CollectiveDispatcher(setup), "collective", obstacle)
    try:
        return chosen(PeerDispatcher(setup), "peer", "all ranks are on one node, and their GPUs are linked")
    except NoSharedMemoryError as error:
        return chosen(CollectiveDispatcher(setup), "collective", str(error), logging.WARNING)


def make_dispatcher(wanted: Wanted, setup: Setup) -> tuple[str, Dispatcher]:
    """Also returns its name. All ranks call it together, and decide from the same facts."""
    if wanted == "auto":
        return _choose(setup)
    if wanted == "peer" and (obstacle := _peer_obstacle(setup, has_to_pay=False)):
        raise ValueError(f"dispatcher is 'peer' but {obstacle}; it must be 'auto' or another")
    kinds: dict[Any, Any] = {"collective": CollectiveDispatcher, "peer": PeerDispatcher, **DEEPEP}
    return name_of(wanted), kinds.get(wanted, wanted)(setup)
