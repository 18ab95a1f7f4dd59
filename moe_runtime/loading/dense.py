"""Has transformers load all of a model but its experts, with its own renaming, tying and choice of types."""

from typing import Any

from torch import nn

from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.names import Source
from moe_runtime.loading.sizes import check_sizes
from moe_runtime.loading.tensors import pretrained, read_floats
from moe_runtime.models.model_experts import form_of
from moe_runtime.models.parallelize import experts_modules


def dense_names(catalog: Catalog, sources: dict[str, list[Source]], probe: Any) -> list[str]:
    """The stored tensors besides the experts', if their sizes fit `probe`, which is the model on the meta device."""
    routed = {id(weight) for module in experts_modules(probe) for weight in module.parameters()}
    stacked = [name for name, weight in probe.named_parameters(remove_duplicate=False) if id(weight) in routed]
    if len(stacked) > len(routed):
        raise ValueError(
            f"{type(probe).__name__} has layers that share their experts' weights; "
            "use from_pretrained and parallelize, which gives each layer a copy"
        )
    dense = [source for target in sources if target not in stacked for source in sources[target]]
    check_sizes({name: weight for name, weight in probe.named_parameters() if id(weight) not in routed}, catalog, dense)
    return [source.name for source in dense]


def load_dense(catalog: Catalog, sources: dict[str, list[Source]], probe: Any) -> Any:
    """A model like `probe` on the CPU, whose experts' weights are on the meta device."""
    kind: Any = type(probe)
    names, config = dense_names(catalog, sources, probe), probe.config
    held: list[tuple[nn.Module, str, nn.Parameter]] = []

    def without_experts(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Hides the experts' weights. transformers would allocate them and fill them at random, as it gets none."""
        kind.__init__(model, *args, **kwargs)
        for module in experts_modules(model):
            held.extend((module, name, module._parameters.pop(name)) for name in form_of(module).parameters)
            module._is_hf_initialized = True

    hollow: Any = type(kind.__name__, (kind,), {"__init__": without_experts, "__module__": kind.__module__})
    tensors = read_floats(catalog, names, config)
    model = pretrained(hollow, catalog, names, None, config=config, state_dict=tensors)
    model.__class__ = kind
    for module, name, weight in held:
        module.register_parameter(name, weight)
    return model
