"""Where a layer's experts lie in a checkpoint."""

import re
from typing import NamedTuple

from moe_kernels.formats import Operand
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.stored import as_operand, read_matrix


class _Spelling(NamedTuple):
    """Names within a block. Those with `{}` are one expert's, and the others stack all."""

    gate_up: tuple[str, ...]
    down: str


_SPELLINGS = (
    _Spelling(("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"), "experts.{}.down_proj.weight"),
    _Spelling(("experts.{}.w1.weight", "experts.{}.w3.weight"), "experts.{}.w2.weight"),
    _Spelling(("experts.gate_up_proj",), "experts.down_proj"),
    _Spelling(("input_linear.weight",), "output_linear.weight"),
)
_BLOCKS = "mlp", "block_sparse_moe", "feed_forward"  # transformers renames some as it loads
_OF_EXPERTS = re.compile(rf"\.(experts\.|({'|'.join(_BLOCKS)})\.(input|output)_linear\.)")


def is_of_experts(name: str) -> bool:
    return _OF_EXPERTS.search(name) is not None


class StoredExperts:
    """`module` is the name of a transformers experts module, whose `down_proj` has the shape [E, H, I]."""

    def __init__(self, shards: Shards, module: str, shape: tuple[int, ...], block: tuple[int, int]) -> None:
        self._shards, self._shape, self._block = shards, shape, block
        layer, own = module.rpartition(".")[0].rpartition(".")[::2]
        prefixes = [f"{layer}.{name}." for name in dict.fromkeys((own, *_BLOCKS))]
        options = [_Spelling(tuple(p + name for name in s.gate_up), p + s.down) for p in prefixes for s in _SPELLINGS]
        found = (
            s for s in options for name in (*s.gate_up, s.down) for e in range(shape[0]) if name.format(e) in shards
        )
        if (spelling := next(found, None)) is None:
            raise ValueError(f"the checkpoint has no weights for {module}, such as {options[0].down.format(0)}")
        self._names = spelling

    def read(self, expert: int) -> tuple[Operand, Operand]:
        """Its gate_up [2I, H] and down [H, I]."""
        (_, hidden, width), names = self._shape, self._names
        gate_up = self._operand(names.gate_up, (2 * width // len(names.gate_up), hidden), expert)
        return gate_up, self._operand((names.down,), (hidden, width), expert)

    def _operand(self, names: tuple[str, ...], shape: tuple[int, int], expert: int) -> Operand:
        parts = []
        for pattern in names:
            name, is_stack = pattern.format(expert), "{}" not in pattern
            wanted = (self._shape[0], *shape) if is_stack else shape
            if (stored := self._shards.shape(name)) != wanted:
                raise ValueError(f"{name} has shape {list(stored)}; config.json makes it {list(wanted)}")
            parts.append(read_matrix(self._shards, name, self._block, expert if is_stack else None))
        return as_operand(parts)
