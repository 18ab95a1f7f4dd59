"""One rank's model in a sync or a save: its layers, its other tensors, and a description for the other ranks."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_kernels.activations import SWIGLU
from moe_kernels.formats import part_of
from moe_runtime.layer.experts import Experts
from moe_runtime.layer.fp8_formats import FP8_FORMATS
from moe_runtime.layer.masters import is_dtensor
from moe_runtime.layer.shared_expert import whole_of
from moe_runtime.models.fused_shared import Fusion, fusion_in

_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"  # by torch.compile, and for recomputation


def unwrapped_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


class _FusedShared:
    """A shared expert that `fuse_shared` has moved into a layer. It answers to its former weights' names."""

    def __init__(self, layer: Experts, fusion: Fusion, prefix: str) -> None:
        self.layer, self._fusion, self._prefix = layer, fusion, prefix
        self._arrived: dict[str, Tensor] = {}

    def templates(self) -> dict[str, Tensor]:
        config = self.layer._config
        width, hidden = config.shared_intermediate, config.hidden
        shapes = (config.activation.halves * width, hidden), (hidden, width)
        gate_up, down = (torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes)
        return self._fusion.tensors(gate_up, down, self._prefix)

    def read(self, name: str) -> Tensor:
        config, ((gate_up,), down, *_) = self.layer._config, self.layer._weights.for_call()
        pieces = [(part_of(gate_up, index), part_of(down, index)) for index in range(-config.shared, 0)]
        return self._fusion.tensors(*whole_of(pieces, config), self._prefix)[name]

    def write(self, name: str, tensor: Tensor) -> None:
        self._arrived[name] = tensor
        if len(self._arrived) == len(self._fusion.keys(self._prefix)):
            self.layer.load_shared(*self._fusion.weights(self._arrived, self._prefix))
            self._arrived.clear()


class Side:
    """`role` is "source" or "target" in a sync, and "model" in a save. Names leave out the model's wrappers."""

    def __init__(self, role: str, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{role} has type {type(model).__name__}; it must be a model, an Experts or None")
        self.layers: dict[str, Experts] = {}
        self.tensors: dict[str, Tensor] = {}
        self._fused: dict[str, _FusedShared] = {}  # by the name of each of its weights
        self._collect(model, ())
        fused = {shared.layer for shared in self._fused.values()}
        for name, layer in self.layers.items():
            store = layer._store
            problems = {
                "has a shared expert that fuse_shared did not put there; keep that a module of its own": (
                    layer._config.shared and layer not in fused
                ),
                "lacks weights; load them first": store.device.type == "meta" or (role != "target" and store.missing),
                "is trainable; it must be a serving layer": role == "target" and layer.trainable,
            }
            if problem := next((text for text, present in problems.items() if present), None):
                raise ValueError(f"the {role}'s {name} {problem}")
        for name, tensor in self.tensors.items():
            if tensor.is_meta or (role == "target" and is_dtensor(tensor)):
                raise ValueError(f"the {role}'s {name} is {'on the meta device' if tensor.is_meta else 'sharded'}")
        for shared in dict.fromkeys(self._fused.values()):
            self.tensors |= shared.templates()

    def is_fused(self, name: str) -> bool:
        return name in self._fused

    def read(self, name: str) -> Tensor:
        """One of `tensors`, whole."""
        tensor: Any = self._fused[name].read(name) if name in self._fused else self.tensors[name].detach()
        return tensor.full_tensor() if is_dtensor(tensor) else tensor

    def write(self, name: str, tensor: Tensor) -> None:
        if name in self._fused:
            self._fused[name].write(name, tensor)
        else:
            self.tensors[name].detach().copy_(tensor)

    def _collect(self, module: nn.Module, path: tuple[str, ...]) -> None:
        if isinstance(module, Experts):
            self.layers[".".join(path) or "layer"] = module
            return
        if fusion := fusion_in(module):
            prefix, experts = "".join(f"{name}." for name in path), cast(Any, module.experts)
            self._fused |= dict.fromkeys(fusion.keys(prefix), _FusedShared(experts.parallel, fusion, prefix))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                self.tensors[".".join((*path, name))] = tensor
        for name, child in module._modules.items():
            if child is not None:
                wraps = name in _WRAPPED or isinstance(module, DistributedDataParallel)
                self._collect(child, path if wraps else (*path, name))

    def describe(self) -> dict[str, Any]:
        """What the other ranks learn. `forms` has each tensor's and layer's sizes, which all must share."""
        forms: dict[str, Any] = {name: f"of shape {list(tensor.shape)}" for name, tensor in self.tensors.items()}
        for name, layer in self.layers.items():
            config = layer._config
            forms[name] = f"{config.num_experts} experts of {config.hidden} x {config.intermediate}"
            is_plain = config.activation == SWIGLU and not config.bias
            forms[name] += "" if is_plain else f" with {config.activation} and bias={config.bias}"
            forms[name] += (
                "" if config.weight_format in FP8_FORMATS else f" with weight_format={config.weight_format!r}"
            )
        return {
            "forms": forms,
            "experts": {name: layer.local_experts for name, layer in self.layers.items()},
            "formats": {name: layer.weight_format for name, layer in self.layers.items()},
            "pieces": {name: list(layer._store.shared) for name, layer in self.layers.items()},
            "fused": {
                name: [key for key, shared in self._fused.items() if shared.layer is layer]
                for name, layer in self.layers.items()
            },
            "dtypes": {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self.tensors.items()},
        }


def check_same(sources: dict[int, Any], role: str = "source") -> None:
    """Raises unless all ranks' descriptions are of the same model."""
    _compare(sources, role, sources, role, ("forms", "formats", "dtypes"))


def _compare(sources: dict[int, Any], role: str, others: dict[int, Any], theirs: str, fields: tuple[str, ...]) -> None:
    first, model = next(iter(sources.items()))
    for rank, other in others.items():
        for field in fields:
            for name in {**model[field], **other[field]}:
                one, two = (side[field].get(name, "missing") for side in (model, other))
                if one != two:
                    raise ValueError(f"{name} is {one} in rank {first}'s {role}, and {two} in rank {rank}'s {theirs}")


def check_descriptions(sources: dict[int, Any], targets: dict[int, Any]) -> None:
    """Raises if the models do not match. Every rank has all descriptions, and so raises the same error."""
    for role, described in (("source", sources), ("target", targets)):
        if not described:
            raise ValueError(f"{role} is None on every rank; some rank must have one")
    check_same(sources)
    _compare(sources, "source", targets, "target", ("forms",))
    model = next(iter(sources.values()))
    for name in model["experts"]:
        held, wanted = ({e for side in sides.values() for e in side["experts"][name]} for sides in (sources, targets))
        if lacking := sorted(wanted - held):
            raise ValueError(f"no source has the experts {lacking} of {name}; the group must hold all training ranks")
