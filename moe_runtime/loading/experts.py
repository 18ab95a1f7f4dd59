"""Reads a layer's experts from a checkpoint, one at a time."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.formats import FLOATS, Operand
from moe_runtime.layer.store import Biases
from moe_runtime.loading.finite import check_finite
from moe_runtime.loading.names import Source
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.stacks import Stack, find_stack
from moe_runtime.loading.stored import Stored, as_floats, as_operand, read_matrix
from moe_runtime.models.model_experts import form_of, gate_first


class StoredExperts:
    """`name` is that of the transformers experts module in its model. What is read goes to `device`."""

    def __init__(
        self,
        shards: Shards,
        sources: dict[str, list[Source]],
        name: str,
        module: Any,
        block: tuple[int, int],
        device: torch.device,
    ) -> None:
        self._shards, self._block, self._device, self._form = shards, block, device, form_of(module)
        self._shape = tuple(self._form.matrices(module.down_proj).shape)
        self._gate_up, self._down, *self._biases = (
            find_stack(f"{name}.{part}", tuple(getattr(module, part).shape), sources, shards)
            for part in self._form.parameters
        )

    def check_sizes(self) -> None:
        """By one tensor's header. A layer allocates its share before it reads any."""
        experts, hidden, width = self._shape
        self._check_matrix(self._down, self._down.parts[0], (hidden, width), experts - 1)

    def read(self, expert: int) -> tuple[Operand, Operand, Biases | None]:
        """Its gate_up [2I, H] (or up [I, H], without a gate), down [H, I] and biases."""
        (_, hidden, width), form = self._shape, self._form
        parts = self._matrices(self._gate_up, form.halves * width, hidden, expert)
        if self._is_interleaved(self._gate_up):
            gate_up: Operand = gate_first(as_floats(parts), -2)
        else:
            gate_up = as_operand(parts)
        down = as_operand(self._matrices(self._down, hidden, width, expert))
        if not form.bias:
            return gate_up, down, None
        widths = form.halves * width, hidden
        first, second = (self._bias(*each, expert) for each in zip(self._biases, widths, strict=True))
        return gate_up, down, (gate_first(first, -1) if self._is_interleaved(self._biases[0]) else first, second)

    def _is_interleaved(self, stack: Stack) -> bool:
        return len(stack.parts) == 1 and (stack.interleaved or self._form.interleaved)

    def _is_transposed(self, stack: Stack) -> bool:
        return stack.transposed != self._form.transposed

    def _check_shape(self, name: str, wanted: tuple[int, ...]) -> None:
        if (stored := self._shards.shape(name)) != wanted:
            raise ValueError(f"{name} has shape {list(stored)}; config.json makes it {list(wanted)}")

    def _check_matrix(self, stack: Stack, part: str, shape: tuple[int, int], expert: int) -> None:
        stacked = self._shape[0], *(shape[::-1] if self._is_transposed(stack) else shape)
        self._check_shape(part.format(stack.first + expert), shape if "{}" in part else stacked)

    def _matrices(self, stack: Stack, rows: int, columns: int, expert: int) -> list[Stored]:
        return [self._matrix(stack, part, (rows // len(stack.parts), columns), expert) for part in stack.parts]

    def _matrix(self, stack: Stack, part: str, shape: tuple[int, int], expert: int) -> Stored:
        self._check_matrix(stack, part, shape, expert)
        if "{}" in part:
            return read_matrix(self._shards, part.format(stack.first + expert), self._block, device=self._device)
        matrix = read_matrix(self._shards, part, self._block, expert, self._device)
        return matrix.transposed() if self._is_transposed(stack) else matrix

    def _bias(self, stack: Stack, width: int, expert: int) -> Tensor:
        self._check_shape(name := stack.parts[0], (self._shape[0], width))
        if (bias := self._shards.read(name, expert)).dtype not in FLOATS:
            raise ValueError(f"{name} has dtype {bias.dtype}; it must be BF16, FP16 or FP32")
        return check_finite(f"{name}[{expert}]", bias.to(self._device))
