"""Writes a checkpoint as a model that plain transformers loads, with one decoder layer's experts in memory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.loading.finite import first_not_finite
from moe_runtime.loading.hollow import read_model
from moe_runtime.models.model_experts import form_of
from moe_runtime.models.saving.writer import CheckpointWriter, by_file, tied_names
from moe_runtime.training import adapter, tensors
from moe_runtime.training.balance import routing_biases
from moe_runtime.training.settings import Settings


def _read_quietly(folder: str) -> Any:
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        return read_model(folder)
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _check_finite(named: dict[str, Tensor], checkpoint: Path) -> None:
    if bad := first_not_finite(named):  # FP16 ends at 65504
        raise RuntimeError(f"{bad} of {checkpoint} is not finite as {named[bad].dtype}, so it was not exported")


def _load(trained: dict[str, Tensor], checkpoint: Path) -> None:
    tensors.load(trained, checkpoint)
    _check_finite(trained, checkpoint)


def _stacks(path: str, module: Any, checkpoint: Path | None) -> dict[str, Tensor]:
    """An experts module's parameters, from the checkpoint or else from the source."""
    form, trained = form_of(module), dict[str, Tensor]()
    templates = {name: form.in_layer_layout(master, getattr(module, name)) for name, master in form.masters.items()}
    stacks = {name: torch.empty(t.shape, dtype=t.dtype, device="cpu") for name, t in templates.items()}
    experts = range(len(module.down_proj))
    if checkpoint:
        for name, stack in stacks.items():
            trained |= tensors.entries("weights", f"{path}.{name}", stack, experts)
        _load(trained, checkpoint)
    for expert in () if checkpoint else experts:
        gate_up, down, biases = module.stored.read_floats(expert)
        for stack, part in zip(stacks.values(), (gate_up, down, *(biases or ())), strict=True):
            stack[expert] = part
    return {f"{path}.{name}": form.in_module_layout(form.masters[name], stack) for name, stack in stacks.items()}


def export(source: Checkpoint, settings: Settings, checkpoint: Path, target: Path, for_adapter: Path | None) -> None:
    """The source model with its trained weights replaced, in its own dtype and tensor names, and its tokenizer.

    Frozen weights come from the source, so they never pass through FP8. An adapter is merged into them, and also
    written by itself to `for_adapter`.
    """
    model, add_adapter = _read_quietly(source.folder_with_weights()), None
    stacked = tensors.stacked_weights(model)
    modules = {name.rpartition(".")[0]: module for name, (module, _) in stacked.items()}
    weights = {name: weight for name, weight in model.named_parameters() if name not in stacked}
    weights = {name: weight for name, weight in weights.items() if settings.trains_weight(name)}
    weights |= {name: bias for name, (bias, _) in routing_biases(model, settings).items()}
    _load({f"weights/{name}": weight.detach() for name, weight in weights.items()}, checkpoint)
    if for_adapter:
        add_adapter = adapter.export(model, settings, lambda named: _load(named, checkpoint), for_adapter)

    state, tied = model.state_dict(), tied_names(model, dict(model.named_parameters(remove_duplicate=False)))
    names = [name for name in state if name not in stacked and name not in tied]
    writer = CheckpointWriter(model, target)
    try:
        for file in by_file(names, [path for path in modules if f"{path}.down_proj" not in tied]):
            named = {name: state[name] for name in file if name not in modules}
            for path in filter(modules.__contains__, file):
                named |= _stacks(path, modules[path], checkpoint if settings.trains_weight(f"{path}.") else None)
            if add_adapter:
                add_adapter(named)
                _check_finite(named, checkpoint)
            writer.add(named, {})
            del named
        writer.finish()
    finally:
        writer.close()
    source.tokenizer.save_pretrained(target)
