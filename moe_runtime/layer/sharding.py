"""How one layer's experts are spread over a group, and which transport reaches them."""

import copy
import hashlib
import itertools
from contextlib import nullcontext
from dataclasses import fields
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moe_dispatch.choice import DEEPEP, NAMES, Wanted, make_dispatcher, name_of
from moe_dispatch.communicator import is_capturing
from moe_dispatch.deepep.requirements import check_layer
from moe_dispatch.ep_group import EPGroup
from moe_dispatch.interface import Dispatcher, Setup
from moe_dispatch.steps import StepCheck
from moe_dispatch.tags import layer_tag
from moe_kernels.checks import Fault, check_choice, check_seconds
from moe_runtime import version
from moe_runtime.layer.group import GroupPipeline
from moe_runtime.mlp.pipeline import LocalPipeline, Pipeline, experts_bytes
from moe_scheduling.config import LAYOUTS, LayerConfig
from moe_scheduling.placement import Placement, chunk_of, resolve_placement
from moe_scheduling.workspace import dense_bytes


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


class Sharding:
    """What is settled when a layer is built. It makes the pipeline once there is a device."""

    load: Tensor  # with a pipeline, int64: each local expert's rows so far
    expert_map: Tensor | None = None  # with a pipeline, if one rank holds the experts in another order than their ids'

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
        self.config, self._wanted, self._timeout, self._trainable = config, wanted, timeout, trainable
        self.placement = resolve_placement(placement, config.num_experts, ranks, replicas=True)
        if trainable and sum(map(len, self.placement.experts_by_rank)) > config.num_experts:
            raise ValueError("placement has replicas; with trainable it must name each expert once")
        exchanges = ranks > 1 or wanted not in ("auto", "local")
        self.ep_group = EPGroup.of(group, timeout) if exchanges else None
        self.ranks = ranks if exchanges else 0  # that exchange tokens: none for the local dispatcher
        self.transport = name_of(wanted) if exchanges else "local"  # "auto" until there is a pipeline
        self._number = self._copy = 0  # among the group's layers, and among this layer's copies
        self._copies = itertools.count(1) if exchanges else None  # shared with them

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "load"}  # a copy has done no work

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy on the same group. It takes no collective, so a rank may copy a layer that it never calls."""
        memo.update({id(shared): shared for shared in (self.group, self.ep_group, self._copies) if shared is not None})
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__getstate__(), memo))
        twin._copy = next(self._copies) if self._copies else 0
        return twin

    @property
    def lock(self) -> Any:
        """Held during a call, or a step of one, so that threads take turns on the group."""
        return nullcontext() if self.ep_group is None else self.ep_group.lock

    @property
    def local_experts(self) -> list[int]:
        return self.placement.experts_by_rank[self.rank]

    def own_rows(self) -> int:
        """The rows that this rank's experts have got so far."""
        return int(self.load.sum()) if hasattr(self, "load") else 0

    @property
    def workspace_bytes(self) -> int:
        config = self.config
        if self.ranks:
            return GroupPipeline.workspace_bytes(config, self.ranks, has_own_memory=self._wanted == "peer")
        tokens = max(config.max_tokens, config.max_decode_tokens)
        mapped_ids = 0 if self._is_in_order() else dense_bytes(tokens * config.top_k)
        return experts_bytes(tokens, tokens * config.slots, config) + mapped_ids

    def join(self, layout: str, device: torch.device) -> None:
        """Compares this rank's settings with the others'."""
        check_choice("layout", layout, LAYOUTS)
        if self.ep_group is None:
            return
        settings = {
            "version": version.__version__,
            **{field.name: getattr(self.config, field.name) for field in fields(self.config)},
            "activation": str(self.config.activation),
            "layout": "masked" if layout == "masked" else "contiguous",
            "trainable": self._trainable,
            "dispatcher": self.transport[:100],
            **digest_of(self.placement),
        }
        with self.lock:
            self.ep_group.communicator.agree(settings, device)
            self._number = next(self.ep_group.layer_numbers)
        if self._wanted in DEEPEP:
            each = self.placement.experts_per_rank(self.config.shared)
            check_layer(self.transport, DEEPEP[self._wanted], self.config, each, self._trainable, self.ep_group, device)

    def new_pipeline(self, device: torch.device) -> Pipeline:
        config, experts = self.config, len(self.local_experts)
        if self.ep_group and is_capturing(device):
            raise RuntimeError("a CUDA graph is being captured in the layer's first call; call warmup() before")
        load = torch.zeros(experts + config.shared, dtype=torch.int64, device=device)
        if hasattr(self, "load"):  # the layer has moved to another device
            load[:experts] = self.load
        self.load = load[:experts]
        if self.ep_group is None:
            if not self._is_in_order():
                self.expert_map = torch.tensor(self.local_experts, device=device).argsort().int()
            return LocalPipeline(config, experts, device, Fault(device), load)
        names = "hidden", "slots", "max_tokens", "max_decode_tokens", "max_rows", "batch_invariant"
        setup = Setup(
            group=self.ep_group.communicator.group,
            device=device,
            experts_per_rank=self.placement.experts_per_rank(config.shared),
            timeout=self._timeout,
            **{name: getattr(config, name) for name in names},
        )
        self.transport, dispatcher = make_dispatcher(self._wanted, setup)
        steps, tag = StepCheck(self.ep_group, device), layer_tag(self._number, self._copy)
        return GroupPipeline(config, self.placement, steps, tag, dispatcher, self.transport, load)

    def _is_in_order(self) -> bool:
        return self.local_experts == sorted(self.local_experts)
