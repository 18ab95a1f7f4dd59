"""Sends each weight from a rank that has it to the ranks that serve it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_dispatch.communicator import Communicator, together
from moe_dispatch.ep_group import EPGroup
from moe_kernels.checks import check_choice, check_seconds
from moe_kernels.formats import FLOATS, empty_weight, weight_of
from moe_runtime.layer.delivery import Transfers
from moe_runtime.layer.experts import Experts
from moe_runtime.layer.sharding import process_group
from moe_runtime.layer.store import WEIGHT_NAMES, Exported, shapes_of
from moe_runtime.models.side import Side, check_descriptions

_CPU, _META = torch.device("cpu"), torch.device("meta")


def _parts(exported: Exported) -> list[Tensor]:
    """In the order of a serving layer's buffers."""
    return [part for part in (*exported.gate_up, *exported.down, *(exported.biases or ())) if part is not None]


def _templates(layer: Experts, format: str) -> list[Tensor]:
    """Shaped as the `_parts` of one of its experts in this format."""
    shapes = {name: shape[1:] for name, shape in shapes_of(layer._config, 1).items()}
    weights = [part for name in WEIGHT_NAMES for part in empty_weight(format, shapes.pop(name), _META)]
    biases = [torch.empty(shape, dtype=torch.float32, device=_META) for shape in shapes.values()]
    return [part for part in (*weights, *biases) if part is not None]


def _load_expert(layer: Experts, expert: int, parts: Sequence[Tensor]) -> None:
    store = layer._weights
    exported: Any = store.expert_from(expert, parts)
    if expert not in store.shared:
        layer.load_expert(*exported)
        return
    store.load(store.experts.index(expert), weight_of(*exported.gate_up), weight_of(*exported.down))
    store.finish_load()


class _Sync:
    """One rank's part. Making it checks all ranks' models, and changes nothing."""

    def __init__(self, communicator: Communicator | None, source: Any, target: Any, dtype: Any) -> None:
        self._communicator, self._dtype = communicator, dtype
        with together(communicator, _CPU, "sync its weights"):
            check_choice("dtype", dtype, (None, *FLOATS))
            roles = {"source": source, "target": target}
            self._source, self._target = (None if m is None else Side(role, m) for role, m in roles.items())
        own: list[Any] = [side and side.describe() for side in (self._source, self._target)]
        everyone = communicator.gather_long(own, _CPU) if communicator else [own]
        self._sources, self._targets = ({r: both[i] for r, both in enumerate(everyone) if both[i]} for i in (0, 1))
        check_descriptions(self._sources, self._targets)
        self._transfers = Transfers(communicator)

    def run(self) -> None:
        try:
            self._sync_all()
        except BaseException as error:
            if self._target:  # even a layer that is whole now belongs to a model that is not
                for layer in self._target.layers.values():
                    layer._weights.invalidate()
                error.add_note("The target holds a mix of old and new weights. Its calls raise until a sync completes.")
            raise

    def _sync_all(self) -> None:
        model = next(iter(self._sources.values()))
        sides, dtypes = [*self._sources.values(), *self._targets.values()], dict(model["dtypes"])
        for name, format in model["formats"].items():
            # A shared expert that all have fused keeps its bits. Otherwise it travels in floats.
            fused = model["fused"][name] if all(side["fused"][name] for side in sides) else []
            self._sync_layer(name, format, model["pieces"][name] if fused else [])
            dtypes = {key: dtype for key, dtype in dtypes.items() if key not in fused}
        for name, dtype in dtypes.items():
            self._sync_tensor(name, getattr(torch, dtype))
        if self._communicator:
            self._communicator.gather(None, _CPU)  # on NCCL, only a wait shows that nothing has failed

    def _sync_layer(self, name: str, format: str, pieces: list[int]) -> None:
        export: Any = self._source and self._source.layers[name]._store.exporter(self._dtype)
        target: Any = self._target and self._target.layers[name]
        holders: dict[int, list[int]] = {}
        for rank, side in self._sources.items():
            for expert in side["experts"][name] + pieces:
                holders.setdefault(expert, []).append(rank)
        wanted = [(expert, rank) for rank, side in self._targets.items() for expert in side["experts"][name] + pieces]
        if target:
            target._take_format(format)
        templates = _templates(target, format) if target else []
        self._transfers.deliver(
            holders, wanted, lambda expert: _parts(export(expert)), templates, partial(_load_expert, target)
        )

    def _sync_tensor(self, name: str, dtype: torch.dtype) -> None:
        whole: Any = self._source and self._source.read(name)
        target: Any = self._target
        templates = [torch.empty(target.tensors[name].shape, dtype=dtype, device=_META)] if target else []
        holders, wanted = {0: list(self._sources)}, [(0, rank) for rank in self._targets]
        self._transfers.deliver(
            holders, wanted, lambda _: [whole], templates, lambda _, parts: target.write(name, parts[0])
        )


@torch.no_grad()
def sync_weights(
    source: nn.Module | None,
    target: nn.Module | None,
    group: ProcessGroup | None = None,
    *,
    dtype: torch.dtype | None = None,
    timeout: float = 300.0,
) -> None:
    """Copies a trainer's weights into a server's, in place, with the experts quantised. All ranks of `group` call it.

    Both sides must be in FP8, as a trainable layer is, or have the same `weight_format`. A target in the other
    format of FP8 changes to the source's, unless a CUDA graph has captured its workspace.

    Args:
        source: This rank's trained model or layer, or None on a rank that only serves.
        target: This rank's served model or layer, or None on a rank that only trains.
        group: Holds all ranks of both; None where one process has both.
        dtype: As for `Experts.export_weights`.
        timeout: Seconds to wait for a peer before raising `PeerError`.
    """
    check_seconds("timeout", timeout)
    ranks = process_group(group)
    ep_group = None if ranks is None else EPGroup.of(ranks, timeout)
    _Sync(None if ep_group is None else ep_group.communicator, source, target, dtype).run()
