"""Chooses a layer's transport and joins its group."""

import hashlib
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moe_dispatch.choice import DEEPEP, NAMES, Wanted, make_dispatcher, name_of
from moe_dispatch.courier import Courier
from moe_dispatch.deepep import deep_ep
from moe_dispatch.group import GroupCourier
from moe_dispatch.interface import Dispatcher, Setup
from moe_dispatch.link import Link, brief, is_capturing, link_to
from moe_dispatch.local import LocalCourier
from moe_kernels.checks import check_seconds
from moe_runtime import version
from moe_scheduling.config import LayerConfig, is_masked
from moe_scheduling.placement import Placement, chunk_of, resolve_placement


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


def digest_of(placement: Placement) -> dict[str, str]:
    """A setting for the ranks to agree on."""
    return {"placement (its hash)": hashlib.sha256(repr(placement.experts_by_rank).encode()).hexdigest()[:16]}


def _check_dispatcher(wanted: Any, group: Any, ranks: int) -> None:
    if not (
        wanted in NAMES if isinstance(wanted, str) else isinstance(wanted, type) and issubclass(wanted, Dispatcher)
    ):
        allowed = ", ".join(map(repr, NAMES))
        raise ValueError(f"dispatcher is {wanted!r}; it must be one of {allowed}, or a subclass of Dispatcher")
    if wanted == "local" and ranks > 1:
        raise ValueError(f"dispatcher is 'local' but the group has {ranks} ranks; it must be 'auto' or another")
    if group is None and wanted not in ("auto", "local"):
        raise ValueError(f"dispatcher is {name_of(wanted)!r} but group is None; it must be a torch.distributed group")


class Transport:
    """The part of dispatch that is settled when a layer is built. It makes the courier once there is a device."""

    group: dist.ProcessGroup | None = None

    def __init__(
        self, config: LayerConfig, group: Any, wanted: Wanted, placement: Any, timeout: float, trainable: bool
    ) -> None:
        self.rank, ranks = rank_and_size(group)
        _check_dispatcher(wanted, group, ranks)
        check_seconds("timeout", timeout)
        if isinstance(group, DeviceMesh):
            if placement is not None:
                raise ValueError("placement is given; it must be None, as a mesh places experts in even chunks")
            placement = [chunk_of(config.num_experts, ranks, index) for index in range(ranks)]
        self.group = group = process_group(group)
        self._config, self._wanted, self._timeout, self._trainable = config, wanted, timeout, trainable
        self.placement = resolve_placement(placement, config.num_experts, ranks, replicas=True)
        if trainable and sum(map(len, self.placement.experts_by_rank)) > config.num_experts:
            raise ValueError("placement has replicas; with trainable it must name each expert once")
        self.has_peers = ranks > 1 or wanted not in ("auto", "local")
        self.link: Link | None = link_to(group, timeout) if self.has_peers else None
        self.courier: Courier | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "courier": None}  # a copy needs pinned memory of its own

    @property
    def local_experts(self) -> list[int]:
        return self.placement.experts_by_rank[self.rank]

    @property
    def peers(self) -> int:
        """The ranks that exchange messages: none for the local dispatcher."""
        return 0 if self.link is None else self.link.size

    @property
    def name(self) -> str:
        return self.courier.name if self.courier else name_of(self._wanted) if self.has_peers else "local"

    @property
    def workspace_bytes(self) -> int:
        if self.link is None:
            return LocalCourier.workspace_bytes(self._config)
        return GroupCourier.workspace_bytes(self._config, self.link.size, has_own_memory=self._wanted == "peer")

    def join(self, layout: str, device: torch.device) -> None:
        """Compares this rank's settings with the others'."""
        layout = "masked" if is_masked(layout) else "contiguous"
        if self.link is None:
            return
        settings = {"version": version.__version__, **asdict(self._config), "layout": layout}
        settings |= {"trainable": self._trainable, "dispatcher": self.name[:100], **digest_of(self.placement)}
        self.link.agree(settings, device)
        if self._wanted in DEEPEP:
            self._check_deepep(self.link, device)

    def on(self, device: torch.device) -> Courier:
        if self.courier is None or self.courier.device != device:
            with torch.inference_mode(False):
                self.courier = self._new_courier(device)
        return self.courier

    def _new_courier(self, device: torch.device) -> Courier:
        config = self._config
        if self.link is None:
            return LocalCourier(config, self.placement, device)
        if is_capturing(device):
            raise RuntimeError("a CUDA graph is being captured in the layer's first call; call warmup() before")
        names = "hidden", "slots", "max_tokens", "max_decode_tokens", "max_rows", "batch_invariant"
        setup = Setup(
            group=self.link.group,
            device=device,
            experts_per_rank=self.placement.experts_per_rank(config.shared),
            timeout=self._timeout,
            **{name: getattr(config, name) for name in names},
        )
        name, dispatcher = make_dispatcher(self._wanted, setup)
        return GroupCourier(config, self.placement, self.link, dispatcher, name)

    def _check_deepep(self, link: Link, device: torch.device) -> None:
        each = self.placement.experts_per_rank(self._config.shared)
        for what, value, fits, allowed in DEEPEP[self._wanted].limits(self._config, link.size, each, self._trainable):
            if not fits:
                raise ValueError(f"{what} is {value}; with dispatcher={self._wanted!r} it must be {allowed}")
        try:
            deep_ep()
            failure = None
        except Exception as error:  # its import also checks the machine
            failure = brief(error)
        for rank, theirs in enumerate(link.gather(failure, device)):
            if theirs is not None:
                raise ImportError(f"on rank {rank}, {theirs}")
