"""Brings a model's tensors to the rank that writes them, one decoder layer at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.communicator import Communicator, together
from moe_kernels import quantize_weights
from moe_kernels.formats import BLOCK, Fp8Weight, empty_weight, weight_of
from moe_runtime.layer.delivery import Transfers
from moe_runtime.layer.masters import is_dtensor
from moe_runtime.layer.store import shapes_of
from moe_runtime.layer.wrappers import is_from_peft
from moe_runtime.models.model_experts import Form
from moe_runtime.models.saving.writer import CheckpointWriter, by_file, no_fp8_form, tied_names
from moe_runtime.models.side import Side, check_same, unwrapped_name

_CPU = torch.device("cpu")
_SUFFIX = ".parallel"  # of a layer's name, after that of transformers' experts module
Reader = Callable[[int], list[Tensor]]  # gives an expert's tensors


def _forms(model: Any, side: Side, as_fp8: bool) -> dict[str, Form]:
    """By the name of each layer. Raises unless the model can be saved."""
    if any(map(is_from_peft, model.modules())):
        raise ValueError("the model has PEFT adapters; save those with save_pretrained, or call merge_and_unload first")
    if not side.layers or not all(name.endswith(_SUFFIX) for name in side.layers):
        raise ValueError(f"{type(model).__name__} is not from parallelize or load_model; use its save_pretrained")
    modules = {unwrapped_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    forms = {name: modules[name.removesuffix(_SUFFIX)].former_weights.form for name in side.layers}
    for name, layer in side.layers.items():
        config, form = layer._config, forms[name]
        if not (as_fp8 or layer.trainable):
            raise ValueError(f"{name} has no master weights; save it with weight_format='fp8'")
        if as_fp8 and (form.bias or form.transposed or form.interleaved):
            raise no_fp8_form(model)
        if as_fp8 and (config.hidden % BLOCK or config.intermediate % BLOCK):
            sizes = f"{config.hidden} x {config.intermediate}"
            raise ValueError(f"the experts of {name} are {sizes}; block FP8 needs multiples of {BLOCK}")
    return forms


def _in_blocks(operand: Any) -> Fp8Weight:
    weight = weight_of(*operand)
    return weight if isinstance(weight, Fp8Weight) else Fp8Weight(*quantize_weights(weight.dequantize()))


class Save:
    """One rank's part. Making it checks all ranks' models, and writes nothing.

    `state` is a state dict of the model to save instead of its present values.
    """

    def __init__(
        self, communicator: Communicator | None, model: Any, as_fp8: bool, state: Mapping[str, Tensor] | None = None
    ) -> None:
        self._communicator, self._writes = communicator, not (communicator and communicator.rank)
        self._model, self._as_fp8 = model, as_fp8
        with together(communicator, _CPU, "save its model"):
            self._side = Side("model", model)
            self._forms = _forms(model, self._side, as_fp8)
            self._given = {} if state is None else self._take(state)
        own = self._side.describe()
        for name, layer in self._side.layers.items():
            own["dtypes"][name] = str([parameter.dtype for parameter in layer.parameters()])
            own["experts"][name] = self._experts(name)
        self._ranks = dict(enumerate(communicator.gather_long(own, _CPU) if communicator else [own]))
        check_same(self._ranks, "model")
        self._holders = {name: self._holders_of(name) for name in self._side.layers}
        self._transfers, self._tied = Transfers(communicator), self._find_tied()

    def _take(self, state: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
        """Puts the dense tensors in place of the model's, and returns each layer's masters."""
        given = {unwrapped_name(name): tensor for name, tensor in state.items()}
        masters = {name: [f"{name}.{part}" for part in form.masters.values()] for name, form in self._forms.items()}
        expected = {*self._side.tensors, *(name for names in masters.values() for name in names)}
        if odd := sorted(expected.symmetric_difference(given)):
            raise ValueError(f"state_dict {'has' if odd[0] in given else 'lacks'} {odd[0]}, unlike the model's own")
        if sharded := [name for name, tensor in given.items() if is_dtensor(tensor)]:
            raise ValueError(f"{sharded[0]} of state_dict is sharded; leave state_dict out to save the model's own")
        self._side.tensors = {name: given[name] for name in self._side.tensors}
        return {name: [given[part] for part in names] for name, names in masters.items()}

    def _experts(self, name: str) -> list[int]:
        """Those that this rank can give. A state dict that FSDP2 has gathered has them all."""
        layer = self._side.layers[name]
        own, count = layer.local_experts, layer._config.num_experts  # `own` may be all of them, in another order
        return list(range(count)) if self._given and len(own) < len(self._given[name][0]) == count else own

    def _holders_of(self, name: str) -> dict[int, list[int]]:
        holders: dict[int, list[int]] = {expert: [] for expert in range(self._side.layers[name]._config.num_experts)}
        for rank, described in self._ranks.items():
            for expert in described["experts"][name]:
                holders[expert].append(rank)
        if lacking := [expert for expert, ranks in holders.items() if not ranks]:
            raise ValueError(f"no rank of group has the experts {lacking} of {name}; it must hold all training ranks")
        return holders

    def _find_tied(self) -> set[str]:
        held: dict[str, Any] = {unwrapped_name(n): p for n, p in self._model.named_parameters(remove_duplicate=False)}
        for name, form in self._forms.items():
            held |= {f"{name.removesuffix(_SUFFIX)}.{part}": self._side.layers[name] for part in form.parameters}
        return tied_names(self._model, held)

    def _reader(self, name: str) -> tuple[Reader, list[Tensor]]:
        """And templates of the stacks that the experts' tensors go to: masters, or FP8 values and scales in turn."""
        layer = self._side.layers[name]
        shapes, store = shapes_of(layer._config, layer._config.num_experts).values(), layer._store
        stacks: list[Any]
        if self._as_fp8:
            export = store.exporter(None)
            stacks = [part for shape in shapes for part in empty_weight("fp8", shape, torch.device("meta")).operand]
            return lambda expert: [part for weight in export(expert)[1:3] for part in _in_blocks(weight)], stacks
        masters, experts = self._given.get(name) or layer._masters.gathered(), self._experts(name)
        stacks = [torch.empty(s, dtype=master.dtype, device="meta") for s, master in zip(shapes, masters, strict=True)]
        return lambda expert: [master[experts.index(expert)] for master in masters], stacks

    def _stacks(self, name: str) -> list[Tensor]:
        """All of a layer's experts, on rank 0. The other ranks get nothing."""
        (read, templates), holders = self._reader(name), self._holders[name]
        stacks = [torch.empty_like(template, device=_CPU) for template in templates if self._writes]

        def write(expert: int, parts: list[Tensor]) -> None:
            for stack, part in zip(stacks, parts, strict=True):
                stack[expert].copy_(part)

        self._transfers.deliver(holders, [(expert, 0) for expert in holders], read, [s[0] for s in stacks], write)
        return stacks

    def _tensors(self, names: list[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """As the plain model holds them, and the scales of those that are FP8."""
        tensors, scales = {}, {}
        for name in names:
            if name not in self._forms:
                whole = self._side.read(name)  # all ranks take part, if it is sharded
                if self._writes:
                    tensors[name] = whole.to(_CPU, self._model.dtype if self._side.is_fused(name) else None)
                continue
            form, stacks = self._forms[name], iter(self._stacks(name))
            for (part, master), stack in zip(form.masters.items(), stacks, strict=False):
                tensors[key := f"{name.removesuffix(_SUFFIX)}.{part}"] = form.in_module_layout(master, stack)
                if self._as_fp8:
                    scales[key] = next(stacks)
        for name in self._tied:
            tensors.pop(name, None)
            scales.pop(name, None)
        return tensors, scales

    def run(self, folder: Path) -> None:
        writer: Any = None
        try:
            with together(self._communicator, _CPU, "write the checkpoint"):
                writer = self._writes and CheckpointWriter(self._model, folder)
            for names in by_file(self._side.tensors, self._forms):
                tensors = self._tensors(names)
                with together(self._communicator, _CPU, "write the checkpoint"):
                    if writer:
                        writer.add(*tensors)
                del tensors
            with together(self._communicator, _CPU, "write the checkpoint"):
                if writer:
                    writer.finish()
        finally:
            if writer:
                writer.close()
