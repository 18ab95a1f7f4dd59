"""Chooses a layer's transport and joins its group."""

import hashlib
import math
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moe_dispatch.collective import CollectiveDispatcher
from moe_dispatch.interface import Dispatcher
from moe_dispatch.link import link_to
from moe_dispatch.local import LocalDispatcher
from moe_kernels.checks import check_choice
from moe_runtime import version
from moe_scheduling.config import LayerConfig, is_masked
from moe_scheduling.placement import chunk_of, resolve_placement

DISPATCHERS = ("auto", "local", "collective")


def process_group(group: Any) -> dist.ProcessGroup | None:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a mesh of {group.ndim} axes; it must have one, as mesh['experts'] has")
        return group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a torch.distributed group that holds this rank, or None")
    return group


def rank_and_size(group: Any) -> tuple[int, int]:
    group = process_group(group)
    return (0, 1) if group is None else (group.rank(), group.size())


class Transport:
    """The part of dispatch that is settled when a layer is built. It makes the dispatcher once there is a device."""

    group: dist.ProcessGroup | None = None

    def __init__(self, config: LayerConfig, group: Any, name: str, placement: Any, timeout: float) -> None:
        check_choice("dispatcher", name, DISPATCHERS)
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout is {timeout!r}; it must be a positive number of seconds")
        rank, ranks = rank_and_size(group)
        if name == "local" and ranks > 1:
            raise ValueError(f"dispatcher is 'local' but the group has {ranks} ranks; it must be 'collective'")
        if name == "collective" and group is None:
            raise ValueError("dispatcher is 'collective' but group is None; it must be a torch.distributed group")
        if isinstance(group, DeviceMesh):
            if placement is not None:
                raise ValueError("placement is given; it must be None, as a mesh places experts in even chunks")
            placement = [chunk_of(config.num_experts, ranks, index) for index in range(ranks)]
        self.group = group = process_group(group)
        self._config = config
        self._placement = resolve_placement(placement, config.num_experts, ranks)
        self._link = link_to(group, timeout) if ranks > 1 or name == "collective" else None
        self.local_experts = self._placement.experts_by_rank[rank]
        self.has_peers = self._link is not None
        self.dispatcher: Dispatcher | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "dispatcher": None}  # a copy needs pinned memory of its own

    @property
    def peers(self) -> int:
        """The ranks that exchange messages: none for the local dispatcher."""
        return 0 if self._link is None else self._link.size

    @property
    def workspace_bytes(self) -> int:
        if self._link is None:
            return LocalDispatcher.workspace_bytes(self._config)
        return CollectiveDispatcher.workspace_bytes(self._config, self._link.size)

    def join(self, layout: str, trainable: bool, device: torch.device) -> None:
        """Compares this rank's settings with the others'."""
        layout = "masked" if is_masked(layout) else "contiguous"
        if self._link is not None:
            placement = hashlib.sha256(repr(self._placement.experts_by_rank).encode()).hexdigest()[:16]
            settings = {"version": version.__version__, **asdict(self._config), "layout": layout}
            self._link.agree({**settings, "trainable": trainable, "placement (its hash)": placement}, device)

    def on(self, device: torch.device) -> Dispatcher:
        if self.dispatcher is None or self.dispatcher.device != device:
            with torch.inference_mode(False):
                if self._link is None:
                    self.dispatcher = LocalDispatcher(self._config, self._placement, device)
                else:
                    self.dispatcher = CollectiveDispatcher(self._config, self._placement, self._link, device)
        return self.dispatcher
