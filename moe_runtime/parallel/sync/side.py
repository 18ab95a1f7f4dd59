"""One rank's model, as a sync sees it: its layers, its other tensors, and a description for the other ranks."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_kernels.activations import SWIGLU
from moe_runtime.layer.experts import Experts
from moe_runtime.layer.masters import is_dtensor

_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"  # by torch.compile, and for recomputation


class Side:
    """`role` is "source" or "target". Names are those of the model without its wrappers."""

    def __init__(self, role: str, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{role} has type {type(model).__name__}; it must be a model, an Experts or None")
        self.layers: dict[str, Experts] = {}
        self.tensors: dict[str, Tensor] = {}
        self._collect(model, ())
        for name, layer in self.layers.items():
            store = layer._store
            problems = {
                "has a fused shared expert; keep that a module of its own": layer._config.shared,
                "lacks weights; load them first": store.device.type == "meta" or (role == "source" and store.missing),
                "is trainable; it must be a serving layer": role == "target" and layer.trainable,
            }
            if problem := next((text for text, present in problems.items() if present), None):
                raise ValueError(f"the {role}'s {name} {problem}")
        for name, tensor in self.tensors.items():
            if tensor.is_meta or (role == "target" and is_dtensor(tensor)):
                raise ValueError(f"the {role}'s {name} is {'on the meta device' if tensor.is_meta else 'sharded'}")

    def _collect(self, module: nn.Module, path: tuple[str, ...]) -> None:
        if isinstance(module, Experts):
            self.layers[".".join(path) or "layer"] = module
            return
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
            forms[name] += "" if config.weight_format == "fp8" else f" with weight_format={config.weight_format!r}"
        return {
            "forms": forms,
            "experts": {name: layer.local_experts for name, layer in self.layers.items()},
            "dtypes": {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self.tensors.items()},
        }


def check_descriptions(sources: dict[int, Any], targets: dict[int, Any]) -> None:
    """Raises if the models do not match. Every rank has all descriptions, and so raises the same error."""
    for role, described in (("source", sources), ("target", targets)):
        if not described:
            raise ValueError(f"{role} is None on every rank; some rank must have one")
    first, model = next(iter(sources.items()))
    for role, described in (("source", sources), ("target", targets)):
        for rank, other in described.items():
            for field in ("forms", "dtypes") if role == "source" else ("forms",):
                for name in {**model[field], **other[field]}:
                    ours, theirs = (side[field].get(name, "missing") for side in (model, other))
                    if ours != theirs:
                        raise ValueError(
                            f"{name} is {ours} in rank {first}'s source, and {theirs} in rank {rank}'s {role}"
                        )
    for name in model["experts"]:
        held, wanted = ({e for side in sides.values() for e in side["experts"][name]} for sides in (sources, targets))
        if lacking := sorted(wanted - held):
            raise ValueError(f"no source has the experts {lacking} of {name}; the group must hold all training ranks")
