"""What `attach` changes in an `Accelerator`."""

import re
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_runtime.layer.masters import is_dtensor
from moe_runtime.models.saving.model import save_model
from moe_runtime.parallel.ddp import data_parallel
from moe_runtime.parallel.gradient_norm import clip_parameters
from moe_runtime.parallel.tools.meshes import (
    new_replica_group,
    prepare_for_fsdp2,
    rank_table,
    spread_layers,
)
from moe_runtime.parallel.tools.methods import wrap_methods
from moe_runtime.parallel.tools.rank_state import RankState
from moe_runtime.parallel.uneven import uneven_batches


def _check(accelerator: Any) -> None:
    kind, axes = accelerator.distributed_type.value, accelerator.parallelism_config
    if not (accelerator.is_fsdp2 or kind.startswith("MULTI_")):
        raise ValueError(
            f"the experts are spread over several ranks, and accelerate's distributed type is {kind}; "
            "it must be DDP, which torchrun gives, or FSDP with fsdp_version 2"
        )
    if axes is not None and axes.non_data_parallel_size > 1:
        raise ValueError("parallelism_config has other axes than data parallel ones, which attach does not support")
    if accelerator.scaler is not None:
        raise ValueError("with fp16, ranks that hold different experts would skip different steps; use bf16")


def _prepare(accelerator: Any, original: Any, *objects: Any, **options: Any) -> Any:
    """FSDP2 does not go through `prepare_model`."""
    models = [each for each in objects if isinstance(each, nn.Module) and not hasattr(each, "reshard")]
    if not (accelerator.is_fsdp2 and (layers := spread_layers(*models))):
        return original(*objects, **options)
    _check(accelerator)
    plugin, optimizers = accelerator.state.fsdp_plugin, [each for each in objects if hasattr(each, "param_groups")]
    before = [parameter for layer in layers for parameter in layer.parameters()]
    prepare_for_fsdp2(accelerator, layers)
    after = dict(zip(map(id, before), (p for layer in layers for p in layer.parameters()), strict=True))
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["params"] = [after.get(id(parameter), parameter) for parameter in group["params"]]
    theirs = modules = plugin.ignored_modules
    if isinstance(theirs, str):
        modules = [module for model in models for name, module in model.named_modules() if re.fullmatch(theirs, name)]
    plugin.ignored_modules = [*(modules or ()), *(layer for layer in layers if not hasattr(layer, "reshard"))]
    try:
        return original(*objects, **options)
    finally:
        plugin.ignored_modules = theirs


def _prepare_model(
    accelerator: Any, original: Any, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    layers = spread_layers(model)
    is_wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if evaluation_mode or is_wrapped or not layers or not any(p.requires_grad for p in model.parameters()):
        return original(model, device_placement, evaluation_mode)
    _check(accelerator)
    if any(is_dtensor(p) and p.requires_grad for p in model.parameters()):  # optimisers refuse a mix
        raise ValueError("the experts are DTensors; for DDP, give parallelize a process group instead of a DeviceMesh")
    model, handler = original(model, device_placement, True), accelerator.ddp_handler
    options = handler.to_kwargs() if handler else {}
    if accelerator.device.type != "cpu":
        options["device_ids"] = [accelerator.device]
    wrapper: Any = data_parallel(model, replicas=new_replica_group(rank_table(layers)), **options)
    if handler and wrapper._has_dense_gradients:
        handler.register_comm_hook(wrapper)
    return wrapper


def _clip(accelerator: Any, original: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
    if not spread_layers(*accelerator._models):
        return original(parameters, max_norm, norm_type)
    if norm_type != 2:
        raise ValueError(f"norm_type is {norm_type!r}; with experts on several ranks it must be 2")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    return clip_parameters(parameters, nn.ModuleList(accelerator._models), max_norm)


def _save_state(accelerator: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    if accelerator.is_fsdp2 or not (layers := spread_layers(*accelerator._models)):
        return original(*args, **kwargs)

    def write(models: list[nn.Module], weights: list[Any], folder: str) -> None:
        state = RankState(folder, layers)
        for index, (model, entries) in enumerate(zip(models, weights, strict=False)):  # an earlier hook may take some
            state.take_weights(index, model, entries)
        for index, optimizer in enumerate(accelerator._optimizers):
            stack.enter_context(state.take_optimizer(index, optimizer))
        state.write()

    with ExitStack() as stack, accelerator.register_save_state_pre_hook(write):
        return original(*args, **kwargs)


def _load_state(accelerator: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    if accelerator.is_fsdp2 or not (layers := spread_layers(*accelerator._models)):
        return original(*args, **kwargs)

    def read(models: list[nn.Module], folder: str) -> None:
        (state := RankState(folder, layers)).read()
        for index, model in enumerate(models):
            stack.enter_context(state.give_weights(index, model))
        for index, optimizer in enumerate(accelerator._optimizers):
            stack.enter_context(state.give_optimizer(index, optimizer))

    with ExitStack() as stack, accelerator.register_load_state_pre_hook(read):
        return original(*args, **kwargs)


def _save_model(accelerator: Any, original: Any, model: nn.Module, save_directory: Any, *args: Any, **more: Any) -> Any:
    return save_model(model, save_directory) if spread_layers(model) else original(model, save_directory, *args, **more)


def _prepare_data_loader(accelerator: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Without `even_batches`, a rank may run out of batches while the others still need its experts."""
    loader, block = original(*args, **kwargs), list[Any]()

    def begin(_: Any, method: Any) -> None:
        if not block:  # a loop that was left early has not ended it
            block.append(uneven_batches(nn.ModuleList(accelerator._models)))
            block[0].__enter__()
        method()

    def end(_: Any, method: Any) -> None:
        method()
        if block:
            block.pop().__exit__(None, None, None)

    if not accelerator.even_batches and not accelerator.is_fsdp2 and hasattr(loader, "begin"):
        wrap_methods(loader, begin=begin, end=end)
    return loader


def attach_accelerator(accelerator: Any) -> None:
    wrap_methods(
        accelerator,
        prepare=_prepare,
        prepare_model=_prepare_model,
        prepare_data_loader=_prepare_data_loader,
        clip_grad_norm_=_clip,
        save_state=_save_state,
        load_state=_load_state,
        save_model=_save_model,
    )
