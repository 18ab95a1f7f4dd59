"""Where a layer's experts lie in a checkpoint."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import FLOATS, Operand
from moe_runtime.layer.store import Biases
from moe_runtime.loading.finite import check_finite
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.stored import Stored, as_floats, as_operand, read_matrix
from moe_runtime.models.model_experts import BIASES, form_of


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
_EXPERT_TENSOR = re.compile(rf"\.(experts\.|({'|'.join(_BLOCKS)})\.(input|output)_linear\.)")


def is_expert_tensor(name: str) -> bool:
    return _EXPERT_TENSOR.search(name) is not None


class StoredExperts:
    """`name` is that of the transformers experts module in its model. What is read goes to `device`."""

    def __init__(self, shards: Shards, name: str, module: Any, block: tuple[int, int], device: torch.device) -> None:
        self._device = device
        self._shards, self._name, self._block, self._form = shards, name, block, form_of(module)
        self._shape = shape = tuple(self._form.matrices(module.down_proj).shape)
        layer, own = name.rpartition(".")[0].rpartition(".")[::2]
        prefixes = [f"{layer}.{name}." for name in dict.fromkeys((own, *_BLOCKS))]
        options = [_Spelling(tuple(p + name for name in s.gate_up), p + s.down) for p in prefixes for s in _SPELLINGS]
        found = (
            s for s in options for name in (*s.gate_up, s.down) for e in range(shape[0]) if name.format(e) in shards
        )
        if (spelling := next(found, None)) is None:
            raise ValueError(f"the checkpoint has no weights for {name}, such as {options[0].down.format(0)}")
        self._names = spelling

    def check_sizes(self) -> None:
        """By one tensor's header. A layer allocates its share before it reads any."""
        experts, hidden, width = self._shape
        self._check_matrix(self._names.down, (hidden, width), experts - 1)

    def read(self, expert: int) -> tuple[Operand, Operand, Biases | None]:
        """Its gate_up [2I, H], down [H, I] and biases."""
        (_, hidden, width), names, form = self._shape, self._names, self._form
        parts = [self._matrix(name, (2 * width // len(names.gate_up), hidden), expert) for name in names.gate_up]
        if form.interleaved and len(parts) == 1:
            gate_up: Operand = form.gate_first(as_floats(parts), -2)
        else:
            gate_up = as_operand(parts)
        down = as_operand([self._matrix(names.down, (hidden, width), expert)])
        if not form.bias:
            return gate_up, down, None
        first, second = (self._bias(*each, expert) for each in zip(BIASES, (2 * width, hidden), strict=True))
        return gate_up, down, (form.gate_first(first, -1), second)

    def _check_shape(self, name: str, wanted: tuple[int, ...]) -> None:
        if (stored := self._shards.shape(name)) != wanted:
            raise ValueError(f"{name} has shape {list(stored)}; config.json makes it {list(wanted)}")

    def _check_matrix(self, pattern: str, shape: tuple[int, int], expert: int) -> None:
        stacked = self._shape[0], *(shape[::-1] if self._form.transposed else shape)
        self._check_shape(pattern.format(expert), shape if "{}" in pattern else stacked)

    def _matrix(self, pattern: str, shape: tuple[int, int], expert: int) -> Stored:
        self._check_matrix(pattern, shape, expert)
        if "{}" in pattern:
            return read_matrix(self._shards, pattern.format(expert), self._block, device=self._device)
        matrix = read_matrix(self._shards, pattern, self._block, expert, self._device)
        return matrix.transposed() if self._form.transposed else matrix

    def _bias(self, part: str, width: int, expert: int) -> Tensor:
        name = f"{self._name}.{part}"
        self._check_shape(name, (self._shape[0], width))
        if (bias := self._shards.read(name, expert)).dtype not in FLOATS:
            raise ValueError(f"{name} has dtype {bias.dtype}; it must be BF16, FP16 or FP32")
        return check_finite(f"{name}[{expert}]", bias.to(self._device))
