"""A parallelized model under the names that it had before, for transformers' checkpoint conversions."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_runtime.layer.experts import Experts
from moe_runtime.layer.masters import is_dtensor


def parallel_modules(model: nn.Module) -> dict[str, Any]:
    """transformers' experts modules that have a layer, by name."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if hasattr(module, "former_weights")}


@contextmanager
def plain_parameters(model: nn.Module) -> Iterator[dict[str, tuple[Any, str]]]:
    """Puts such modules' former parameters back, on the meta device, as some conversions look at their shapes.

    It gives the module and the attribute for each one's full name.
    """
    gone = {}
    for path, module in parallel_modules(model).items():
        for name, shape in module.former_weights.shapes.items():
            vars(module)[name] = nn.Parameter(torch.empty(shape, device="meta"))
            gone[f"{path}.{name}"] = module, name
    try:
        yield gone
    finally:
        for module, name in gone.values():
            vars(module).pop(name, None)


def _converted(model: Any, target: str, sources: list[Any], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    if sources[0].converter is None:
        return {target: stored[sources[0].name]}
    converter = copy.deepcopy(sources[0].converter)
    for source in sources:
        converter.add_tensor(target, source.name, source.pattern, stored[source.name])
    results = converter.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _own_sources(sources: list[Any], layer: Experts) -> list[Any] | None:
    """Those of this rank's experts, if each expert has tensors of its own."""
    by_pattern: dict[str, list[Any]] = {}
    for source in sources:
        by_pattern.setdefault(source.pattern or "", []).append(source)
    if not all("*" in pattern and len(each) == layer._config.num_experts for pattern, each in by_pattern.items()):
        return None
    return [each[expert] for each in by_pattern.values() for expert in layer.local_experts] or None


def _load_stack(module: Any, name: str, stack: Tensor, is_own: bool) -> Tensor:
    """Writes this rank's experts to the master weight or bias that stands for `name`, and returns that."""
    form, layer = module.former_weights.form, module.parallel
    master, shape = form.masters[name], list(module.former_weights.shapes[name])
    shape[0] = len(layer.local_experts) if is_own else shape[0]
    if list(stack.shape) != shape or is_dtensor(stack) or stack.element_size() == 1:
        raise ValueError(f"it is {stack.dtype} {list(stack.shape)}; it must be a plain float tensor {shape}")
    for index, expert in enumerate(layer.local_experts):
        layer._masters.write(master, index, form.in_layer_layout(master, stack[index if is_own else expert]))
    return getattr(layer, master)


def take_plain_names(model: Any, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
    """A hook before `load_state_dict`, with which a trainable model loads a plain model's state dict or checkpoint.

    `Trainer` resumes by loading a checkpoint's files without `strict`, which would leave the experts as they are.
    """
    from moe_runtime.models.names import sources_of

    errors, known = arguments[-1], set(model.state_dict())
    foreign = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if not (foreign := {name: value for name, value in foreign.items() if name not in known}):
        return
    with plain_parameters(model) as gone:
        for target, sources in sources_of(foreign, model, dict.fromkeys([*known, *gone], True)).items():
            own = _own_sources(sources, gone[target][0].parallel) if target in gone else None
            try:
                for name, tensor in _converted(model, target, own or sources, foreign).items():
                    if name in gone:
                        module, part = gone[name]
                        tensor = _load_stack(module, part, tensor, own is not None)
                        name = f"{name.removesuffix(part)}parallel.{module.former_weights.form.masters[part]}"
                    state[prefix + name] = tensor
            except (ValueError, RuntimeError) as error:
                errors.append(f"{prefix}{target} does not load: {error}. A layer's experts must come in one state dict")
            for source in sources:
                del state[prefix + source.name]
