"""Writes a checkpoint as a model that plain transformers loads."""

from pathlib import Path

from torch import Tensor, nn
from transformers.utils import logging

from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.loading.finite import first_not_finite
from moe_runtime.loading.whole import read_model
from moe_runtime.models.model_experts import form_of
from moe_runtime.training import tensors
from moe_runtime.training.settings import Settings


def _load_trained(model: nn.Module, settings: Settings, checkpoint: Path) -> None:
    stacked = tensors.stacked_weights(model)
    weights = {name: weight.detach() for name, weight in model.named_parameters() if settings.trains(name)}
    forms = {name: form_of(stacked[name][0]) for name in weights if name in stacked}
    # The experts are read straight into the model's memory, so that the export needs no second copy of them.
    views = {name: form.matrices(weights[name]) for name, form in forms.items() if weights[name].dim() == 3}
    trained: dict[str, Tensor] = {}
    for name, view in (weights | views).items():
        trained |= tensors.entries("weights", name, view, range(len(view)) if name in forms else None)
    tensors.load(trained, checkpoint)
    if bad := first_not_finite(trained):  # FP16 ends at 65504
        raise RuntimeError(f"{bad} of {checkpoint} is not finite as {trained[bad].dtype}, so it was not exported")
    for name, form in forms.items():
        if form.interleaved:
            weights[name].copy_(form.in_module_layout(stacked[name][1], views.get(name, weights[name]).clone()))


def export(source: Checkpoint, settings: Settings, checkpoint: Path, target: Path) -> None:
    """The source model with its trained weights replaced, in its own dtype and tensor names, and its tokenizer.

    Frozen weights come from the source, so they never pass through FP8.
    """
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model = read_model(source.folder_with_weights())
        _load_trained(model, settings, checkpoint)
        # transformers loads generation settings that it refuses to save, such as a temperature without sampling.
        generation, model.generation_config = model.generation_config, type(model.generation_config)()
        model.save_pretrained(target, max_shard_size="5GB")
        generation.to_json_file(target / "generation_config.json")
        source.tokenizer.save_pretrained(target)
    finally:
        if had_bars:
            logging.enable_progress_bar()
