"""Writes a trainable parallelized model as an ordinary transformers checkpoint, one decoder layer at a time."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from moe_dispatch.communicator import Communicator, together
from moe_dispatch.ep_group import EPGroup
from moe_kernels.checks import check_seconds
from moe_runtime.layer.sharding import process_group
from moe_runtime.layer.store import shapes_of
from moe_runtime.layer.wrappers import is_from_peft
from moe_runtime.models.model_experts import Form, form_of
from moe_runtime.models.writer import CheckpointWriter
from moe_runtime.parallel.sync.delivery import Transfers
from moe_runtime.parallel.sync.side import Side, check_same

_CPU = torch.device("cpu")
_SUFFIX = ".parallel"  # of a layer's name, after that of transformers' experts module


def _unwrapped(model: Any) -> Any:
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod
    if not isinstance(model, nn.Module) or not hasattr(type(model), "save_pretrained"):
        raise TypeError(f"model has type {type(model).__name__}; it must be a transformers model")
    if any(map(is_from_peft, model.modules())):
        raise ValueError("the model has PEFT adapters; save those with save_pretrained, or call merge_and_unload first")
    return model


def _forms(model: nn.Module, side: Side) -> dict[str, Form]:
    """By the name of each layer."""
    if not side.layers:
        raise ValueError(f"{type(model).__name__} is not parallelized; use its save_pretrained")
    for name, layer in side.layers.items():
        if not name.endswith(_SUFFIX) or not layer.trainable:
            raise ValueError(f"{name} has no master weights from parallelize or load_model; give them trainable=True")
    return {name: form_of(model.get_submodule(name.removesuffix(_SUFFIX))) for name in side.layers}


def _decoder_layer(name: str) -> str:
    """The name up to its first number, such as "model.layers.3."; empty if it has none."""
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""


class _Save:
    """One rank's part. Making it checks all ranks' models, and writes nothing."""

    def __init__(self, communicator: Communicator | None, model: Any) -> None:
        self._communicator, self._writes = communicator, not (communicator and communicator.rank)
        with together(communicator, _CPU, "save its model"):
            self._model = _unwrapped(model)
            self._side = Side("model", self._model)
            self._forms = _forms(self._model, self._side)
            dtypes = {name: str([p.dtype for p in layer.parameters()]) for name, layer in self._side.layers.items()}
        own = self._side.describe()
        own["dtypes"] |= dtypes
        self._ranks = dict(enumerate(communicator.gather_long(own, _CPU) if communicator else [own]))
        check_same(self._ranks, "model")
        self._holders = {name: self._holders_of(name) for name in self._side.layers}
        self._transfers = Transfers(communicator)

    def _holders_of(self, name: str) -> dict[int, list[int]]:
        holders: dict[int, list[int]] = {expert: [] for expert in range(self._side.layers[name]._config.num_experts)}
        for rank, described in self._ranks.items():
            for expert in described["experts"][name]:
                holders[expert].append(rank)
        if lacking := [expert for expert, ranks in holders.items() if not ranks]:
            raise ValueError(f"no rank of group has the experts {lacking} of {name}; it must hold all training ranks")
        return holders

    def _tied(self) -> set[str]:
        """The names that transformers fills from another tensor when it loads."""
        held: dict[str, Any] = dict(self._side.tensors)
        for name, form in self._forms.items():
            held |= {f"{name.removesuffix(_SUFFIX)}.{part}": self._side.layers[name] for part in form.parameters}
        ties = self._model.all_tied_weights_keys.items()
        return {name for name, source in ties if name in held and held[name] is held.get(source)}

    def _stacks(self, name: str) -> dict[str, Tensor]:
        """All of a layer's experts on rank 0, as transformers' module holds them. The other ranks get nothing."""
        layer, form, holders = self._side.layers[name], self._forms[name], self._holders[name]
        store: Any = layer._store
        masters, stacks = store.gathered(), []
        if self._writes:
            shapes = shapes_of(layer._config, len(holders)).values()
            stacks = [torch.empty(shape, dtype=m.dtype, device=_CPU) for shape, m in zip(shapes, masters, strict=True)]

        def read(expert: int) -> list[Tensor]:
            return [master[store.experts.index(expert)] for master in masters]

        def write(expert: int, parts: list[Tensor]) -> None:
            for stack, part in zip(stacks, parts, strict=True):
                stack[expert].copy_(part)

        self._transfers.deliver(holders, [(expert, 0) for expert in holders], read, [s[0] for s in stacks], write)
        return {
            f"{name.removesuffix(_SUFFIX)}.{part}": form.in_module_layout(master, stack)
            for (part, master), stack in zip(form.masters.items(), stacks, strict=False)
        }

    def _tensors(self, names: list[str]) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            if name in self._forms:
                tensors |= self._stacks(name)
                continue
            whole = self._side.read(name)  # all ranks take part, if it is sharded
            if self._writes:
                tensors[name] = whole.cpu()
        tied = self._tied()
        return {name: tensor for name, tensor in tensors.items() if name not in tied}

    def run(self, folder: Any) -> None:
        # transformers may store several modules of a decoder layer as one tensor, so a file has the whole layer.
        files: dict[str, list[str]] = {prefix: [] for prefix in ("", *map(_decoder_layer, self._forms))}
        for name in (*self._side.tensors, *self._forms):
            files.get(_decoder_layer(name), files[""]).append(name)
        writer: Any = None
        try:
            with together(self._communicator, _CPU, "write the checkpoint"):
                writer = self._writes and CheckpointWriter(self._model, Path(folder))
            for names in files.values():
                tensors = self._tensors(names)
                with together(self._communicator, _CPU, "write the checkpoint"):
                    if writer:
                        writer.add(tensors)
                del tensors
            with together(self._communicator, _CPU, "write the checkpoint"):
                if writer:
                    writer.finish()
        finally:
            if writer:
                writer.close()


@torch.no_grad()
def save_model(
    model: nn.Module,
    folder: str | os.PathLike[str],
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    timeout: float = 300.0,
) -> None:
    """Writes what `save_pretrained` would if the model were not parallelized. All ranks of `group` call it.

    Args:
        model: From `parallelize` or `load_model` with `trainable`. It may be under DDP, FSDP2 or `torch.compile`.
        folder: Rank 0 of `group` writes it. A checkpoint that is there stays until the new one has been written.
        group: All ranks that train together. By default the default group, if there is one.
        timeout: Seconds to wait for a peer before raising `PeerError`. Writing one file has to take less.
    """
    check_seconds("timeout", timeout)
    ranks = process_group(group)
    if ranks is None and torch.distributed.is_initialized():
        ranks = torch.distributed.group.WORLD
    ep_group = None if ranks is None else EPGroup.of(ranks, timeout)
    _Save(None if ep_group is None else ep_group.communicator, model).run(folder)
