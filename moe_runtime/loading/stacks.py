"""Where each expert's part of a stacked parameter lies in a checkpoint.

transformers' conversions work on all experts at once and on floats. Here they are read as a description, so that one
expert can be taken alone, with its values and scales as they are stored.
"""

import re
from typing import NamedTuple

from moe_runtime.loading.catalog import Catalog
from moe_runtime.models.names import Source

_LAST_NUMBER = re.compile(r"(.*\.)\d+(\..*)")
_MODALITIES = "ErnieFuseAndSplitTextVisionExperts"  # one list of experts, whose equal parts go to several modules
_DEQUANTIZE = "Inkling2LoopDequantizeExperts"  # it leaves floats alone; its further sources are scales


class Stack(NamedTuple):
    """An expert's matrix is its `parts`, one below the other. A name with `{}` is one expert's; others stack all."""

    parts: tuple[str, ...]
    first: int = 0  # the number in the names of the module's expert 0
    transposed: bool = False  # with respect to the parameter
    interleaved: bool = False  # gate and up rows alternate, and in the parameter they do not


def _parts(target: str, sources: list[Source], patterns: list[str], each_expert: bool) -> tuple[str, ...]:
    names = {source.pattern: source.name for source in sources}
    if missing := next((pattern for pattern in patterns if pattern not in names), None):
        raise ValueError(f"the checkpoint has {sources[0].name}, but no tensor like {missing}, which {target} needs")
    return tuple(_LAST_NUMBER.sub(r"\1{}\2", names[each]) if each_expert else names[each] for each in patterns)


def _converted(target: str, shape: tuple[int, ...], sources: list[Source], catalog: Catalog) -> Stack:
    converter = sources[0].converter
    patterns, each_expert, stack = converter.source_patterns, False, Stack(())
    for operation in converter.operations:
        match type(operation).__name__, vars(operation):
            case "MergeModulelist", {"dim": 0}:
                each_expert = True
            case "Concatenate", {"dim": 1}:
                pass
            case "Interleave", {"dim": 1, "inverse": False}:
                stack = stack._replace(interleaved=True)
            case "Transpose", {"dim0": 1, "dim1": 2, "check_dims": only_to_fit}:
                stack = stack._replace(transposed=not only_to_fit or catalog.shape(sources[0].name) != shape)
            case kind, {"stack_dim": 0, "concat_dim": 1} if kind == _MODALITIES:
                place = [pattern in target for pattern in converter.target_patterns].index(True)
                each_expert, stack = True, stack._replace(first=place * shape[0])
            case kind, _ if kind == _DEQUANTIZE:
                patterns = patterns[:1]
            case kind, _:
                raise ValueError(
                    f"transformers makes {target} from {sources[0].name} by {kind}, which cannot be done for one "
                    "expert at a time; use from_pretrained and parallelize"
                )
    return stack._replace(parts=_parts(target, sources, patterns, each_expert))


def _sources_for(target: str, sources: dict[str, list[Source]]) -> list[Source]:
    """Those of a converter with several targets are listed under the first."""
    if target in sources:
        return sources[target]
    for first, found in sources.items():
        patterns = found[0].converter.target_patterns if found[0].converter else []
        if any(first.replace(patterns[0], pattern) == target for pattern in patterns[1:]):
            return found
    raise ValueError(f"the checkpoint has no weights for {target}, under any name that transformers knows")


def find_stack(target: str, shape: tuple[int, ...], sources: dict[str, list[Source]], catalog: Catalog) -> Stack:
    """For the parameter of this name and shape."""
    found = _sources_for(target, sources)
    if other := next((source for source in found if source.converter is not found[0].converter), None):
        raise ValueError(f"the checkpoint has both {found[0].name} and {other.name} for {target}; it must have one")
    return _converted(target, shape, found, catalog) if found[0].converter else Stack((found[0].name,))
