"""Under DDP the tools save rank 0's state for all ranks. The experts' part goes to a file for each share instead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moe_dispatch.communicator import together
from moe_dispatch.ep_group import EPGroup
from moe_runtime.layer.experts import Experts
from moe_runtime.layer.wrappers import is_spread

# A further parameter group in the state that all ranks share, so that nothing loads it as if it were complete.
_INCOMPLETE = {"params": [], "needs": "moe_runtime.attach"}


@contextmanager
def replaced(target: Any, **methods: Any) -> Iterator[None]:
    vars(target).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(target)[name]


class RankState:
    """This rank's file in one checkpoint. `models` and `optimizers` are in the order that the tool keeps them."""

    def __init__(self, folder: Any, layers: list[Experts]) -> None:
        self._layers, group = layers, layers[0].group
        assert group is not None
        self._path = Path(folder, f"experts-{group.rank():05}-of-{group.size():05}.pt")
        self._content: dict[str, Any] = {"placement": [layer.placement for layer in layers]}
        self._writes = 0 in dist.get_process_group_ranks(group)  # the other replicas have the same

    def _together(self, doing: str) -> Any:
        everyone: Any = dist.group.WORLD
        return together(
            EPGroup.of(everyone, self._layers[0]._sharding._timeout).communicator, torch.device("cpu"), doing
        )

    def take_weights(self, index: int, model: nn.Module, weights: dict[str, Any]) -> None:
        """Moves the experts' entries out of a model's state dict."""
        prefixes = tuple(f"{name}." for name, part in model.named_modules(remove_duplicate=False) if is_spread(part))
        self._content[f"model {index}"] = {key: weights.pop(key) for key in list(weights) if key.startswith(prefixes)}

    def take_optimizer(self, index: int, optimizer: Any) -> Any:
        """A context in which the optimiser's state dict lacks the experts'."""
        own, whole = {id(p) for layer in self._layers for p in layer.parameters()}, optimizer.state_dict()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        keys = [key for group in whole["param_groups"] for key in group["params"]]
        keys, state = [key for key, p in zip(keys, parameters, strict=True) if id(p) in own], dict(whole["state"])
        self._content[f"optimizer {index}"] = {key: state.pop(key) for key in keys if key in state}
        shared = whole | {"state": state, "param_groups": [*whole["param_groups"], _INCOMPLETE]}
        return replaced(optimizer, state_dict=lambda: shared)

    def write(self) -> None:
        """All ranks call it. It returns when all files are there."""
        with self._together("write its experts' state"):
            if self._writes:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(self._content, self._path)

    def read(self) -> None:
        """All ranks call it, and all raise if one has no file."""
        with self._together("read its experts' state"):
            if not self._path.is_file():
                found = sorted(path.name for path in self._path.parent.glob("experts-*.pt"))
                raise ValueError(
                    f"{self._path.parent} has no {self._path.name}, but {found or 'no such files'}; resume with the "
                    "expert group size that saved it, or start a new run from its weights"
                )
            content = torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)
            if content["placement"] != self._content["placement"]:
                raise ValueError(f"{self._path} was saved with another placement of the experts; resume with that one")
        self._content = content

    def give_weights(self, index: int, model: nn.Module) -> Any:
        """A context in which the model's `load_state_dict` adds the experts' entries."""
        load, own = model.load_state_dict, self._content[f"model {index}"]
        return replaced(model, load_state_dict=lambda weights, *args, **kwargs: load(weights | own, *args, **kwargs))

    def give_optimizer(self, index: int, optimizer: Any) -> Any:
        """The same for an optimiser."""
        load, own = optimizer.load_state_dict, self._content[f"optimizer {index}"]

        def load_with_own(shared: dict[str, Any]) -> None:
            groups: Sequence[Any] = [group for group in shared["param_groups"] if group != _INCOMPLETE]
            load(shared | {"state": shared["state"] | own, "param_groups": groups})

        return replaced(optimizer, load_state_dict=load_with_own)
