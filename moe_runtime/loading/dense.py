"""Has transformers load all of a model but its experts, with its own renaming, tying and choice of types."""

from typing import Any

from torch import nn

from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.sizes import check_sizes
from moe_runtime.loading.tensors import pretrained, read_floats
from moe_runtime.models.model_experts import form_of
from moe_runtime.models.names import Source, used_conversions
from moe_runtime.models.parallelize import experts_modules


def _stacked(probe: Any) -> dict[str, nn.Parameter]:
    """The experts' weights and biases, under each name that they have. A norm after the experts is dense."""
    routed = {id(weight) for module in experts_modules(probe) for weight in module.parameters(recurse=False)}
    return {name: weight for name, weight in probe.named_parameters(remove_duplicate=False) if id(weight) in routed}


def dense_names(catalog: Catalog, sources: dict[str, list[Source]], probe: Any) -> list[str]:
    """The stored tensors besides the experts', if their sizes fit `probe`, which is the model on the meta device."""
    stacked = _stacked(probe)
    dense = [source for target in sources if target not in stacked for source in sources[target]]
    check_sizes({name: weight for name, weight in probe.named_parameters() if name not in stacked}, catalog, dense)
    return [source.name for source in dense]


def load_dense(catalog: Catalog, sources: dict[str, list[Source]], probe: Any) -> Any:
    """A model like `probe` on the CPU, whose experts' weights are on the meta device."""
    kind: Any = type(probe)
    names, config = dense_names(catalog, sources, probe), probe.config
    held: list[tuple[nn.Module, str]] = []
    stacked = _stacked(probe)

    def without_experts(model: Any, *args: Any, **kwargs: Any) -> None:
        """Hides the experts' weights. transformers would allocate them and fill them at random, as it gets none."""
        kind.__init__(model, *args, **kwargs)
        for module in experts_modules(model):
            for name in form_of(module).parameters:  # a plain attribute, for a block that initialises its experts
                vars(module)[name] = module._parameters.pop(name)
                held.append((module, name))
            module._is_hf_initialized = True
        ties = model.all_tied_weights_keys
        for target in [target for target, source in ties.items() if source in stacked]:
            del ties[target]

    hollow: Any = type(kind.__name__, (kind,), {"__init__": without_experts, "__module__": kind.__module__})
    tensors = read_floats(catalog, names, config)
    model = pretrained(hollow, catalog, names, None, config=config, state_dict=tensors)
    model.__class__ = kind
    model._weight_conversions = used_conversions(catalog, probe)  # a save undoes them, so they include the experts'
    paths = {module: path for path, module in model.named_modules()}
    tied: dict[nn.Parameter, nn.Parameter] = {}  # by the probe's, which are tied as they should be
    for module, name in held:
        module.register_parameter(name, tied.setdefault(stacked[f"{paths[module]}.{name}"], vars(module).pop(name)))
    return model
