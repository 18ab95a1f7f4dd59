"""Which of a model's tensors each stored one goes into, by transformers' own checkpoint conversions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


class Source(NamedTuple):
    """A stored tensor. Without a converter it is only renamed."""

    name: str
    target: str
    converter: Any = None
    pattern: str | None = None  # that one of the converter's source patterns which it matches


def _expert_converters() -> list[Any]:
    """Quantising tools save a matrix for each expert, even in families for which transformers expects a stack."""
    converters = []
    for spelling in ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"):
        *gate_up, down = (rf"\.experts.*.{name}.weight" for name in spelling)
        converters.append(WeightConverter(gate_up, ".experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]))
        converters.append(WeightConverter(down, ".experts.down_proj", [MergeModulelist(0)]))
    return converters


def _by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings, converters = ([t for t in transforms if isinstance(t, k)] for k in (WeightRenaming, WeightConverter))
    return renamings, converters


def used_conversions(stored: Iterable[str], probe: Any) -> list[Any]:
    """What `from_pretrained` would remember of a checkpoint with these names."""
    transforms = get_model_conversion_mapping(probe)
    renamings, converters = _by_kind(transforms)
    for name in sorted(stored, key=dot_natural_key):
        rename_source_key(name, renamings, converters)
    return [each for each in transforms if each.was_used()]


def sources_of(stored: Iterable[str], probe: Any, wanted: dict[str, Any] | None = None) -> dict[str, list[Source]]:
    """By the names in `wanted`, or else in the state dict of `probe`, which is the model on the meta device.

    What the model has no place for is left out, such as a multi-token prediction layer.
    """
    transforms = get_model_conversion_mapping(probe) + _expert_converters()  # the first converter that matches is used
    renamings, converters = _by_kind(transforms)
    by_pattern = {pattern: each for each in reversed(converters) for pattern in each.source_patterns}
    wanted, sources = wanted or probe.state_dict(), defaultdict(list)
    # In transformers' order, since some renamings depend on the names that came before.
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, probe.base_model_prefix, wanted)
        if target not in wanted and name in wanted:
            target, pattern = name, None
        if target in wanted:
            sources[target].append(Source(name, target, by_pattern[pattern] if pattern else None, pattern))
    return dict(sources)
