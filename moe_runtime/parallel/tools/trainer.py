"""What `attach` changes in a `Trainer`, besides its accelerator."""

from pathlib import Path
from typing import Any, cast

from torch import Tensor

from moe_runtime.layer.masters import is_dtensor
from moe_runtime.layer.wrappers import is_from_peft, is_spread
from moe_runtime.models.saving.model import unwrapped
from moe_runtime.models.side import unwrapped_name
from moe_runtime.parallel.tools.accelerator import attach_accelerator
from moe_runtime.parallel.tools.meshes import spread_layers
from moe_runtime.parallel.tools.methods import wrap_methods
from moe_runtime.parallel.tools.rank_state import RankState
from moe_runtime.parallel.uneven import uneven_batches


def _training_layers(trainer: Any) -> list[Any]:
    """Those that have optimiser state of their own on each rank. FSDP2's checkpoints hold that as DTensors."""
    layers = [] if trainer.is_fsdp_enabled else spread_layers(trainer.model)
    return [layer for layer in layers if any(parameter.requires_grad for parameter in layer.parameters())]


def _without_experts(model: Any, keeps: bool) -> dict[str, Tensor]:
    """The gathered state dict of a model under FSDP2. All ranks call it. It is empty unless the rank `keeps` it."""
    prefixes = tuple(f"{unwrapped_name(name)}." for name, part in model.named_modules() if is_spread(part))
    state = {}
    for name, tensor in model.state_dict().items():
        if not unwrapped_name(name).startswith(prefixes):
            whole = tensor
            if is_dtensor(tensor):  # FSDP2 may have offloaded it
                whole = cast(Any, tensor.to(tensor.device_mesh.device_type)).full_tensor()
            if keeps:
                state[name] = whole.cpu()
    return state


def _save_model(trainer: Any, original: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
    """All ranks take part, and none gathers the whole model."""
    model, args = unwrapped(trainer.model), trainer.args
    has_adapters = any(map(is_from_peft, model.modules()))
    if not spread_layers(model) or (has_adapters and not trainer.is_fsdp_enabled):
        return original(output_dir, _internal_call)
    is_sharded = trainer.is_fsdp_enabled and "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    if _internal_call and is_sharded and not args.save_only_model:
        return None  # the checkpoint has FSDP's shards
    folder = args.output_dir if output_dir is None else output_dir
    if has_adapters:  # with a sharded state dict, Trainer itself would write nothing
        state = _without_experts(model, args.should_save)
        if args.should_save:
            trainer._save(folder, state)
    else:
        trainer._save(folder) if args.should_save else model.save_pretrained(folder, is_main_process=False)
    if args.push_to_hub and not _internal_call:
        trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)
    return None


def _save_optimizer(trainer: Any, original: Any, output_dir: str) -> None:
    if not (layers := _training_layers(trainer)):
        return original(output_dir)
    state = RankState(output_dir, layers)
    with state.take_optimizer(0, trainer.optimizer):
        state.write()
        return original(output_dir)


def _load_optimizer(trainer: Any, original: Any, checkpoint: str | None) -> None:
    if not (layers := _training_layers(trainer)) or not (checkpoint and Path(checkpoint, "optimizer.pt").is_file()):
        return original(checkpoint)
    (state := RankState(checkpoint, layers)).read()
    with state.give_optimizer(0, trainer.optimizer):
        return original(checkpoint)


def _predict(trainer: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    """With `predict_with_generate`, the ranks' sequences end after different numbers of steps."""
    if trainer.is_fsdp_enabled or not getattr(trainer.args, "predict_with_generate", False):
        return original(*args, **kwargs)
    with uneven_batches(trainer.model):
        return original(*args, **kwargs)


def _create_accelerator(trainer: Any, original: Any) -> None:
    """A hyperparameter search makes a new one for each trial."""
    original()
    attach_accelerator(trainer.accelerator)


def attach_trainer(trainer: Any) -> None:
    if trainer.args.save_on_each_node and spread_layers(trainer.model):
        raise ValueError("save_on_each_node is True, but rank 0 writes the model; use a folder that all nodes share")
    attach_accelerator(trainer.accelerator)
    wrap_methods(
        trainer,
        save_model=_save_model,
        _save_optimizer_and_scheduler=_save_optimizer,
        _load_optimizer_and_scheduler=_load_optimizer,
        prediction_step=_predict,
        create_accelerator_and_postprocess=_create_accelerator,
    )
    trainer._has_mixed_mesh_grads = lambda _: False  # so that it leaves clipping to its accelerator
