"""Reads a layer's experts from a checkpoint, one at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.formats import FLOATS, WeightOperand
from moe_runtime.layer.fp8_formats import FP8_FORMATS
from moe_runtime.layer.store import Biases
from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.finite import check_finite, first_not_finite
from moe_runtime.loading.operands import Matrix, Scaled, as_operand, check_fits, format_of
from moe_runtime.loading.packed import Packed
from moe_runtime.loading.stacks import Stack, find_stack
from moe_runtime.loading.stored import block_of, read_matrix
from moe_runtime.models.model_experts import form_of, gate_first
from moe_runtime.models.names import Source


class _Place(NamedTuple):
    """Where one matrix of one expert lies."""

    header: Packed | Scaled
    entry: int | None  # in a stack
    transposed: bool  # it is stored with a row for each input


class StoredExperts:
    """`name` is that of the transformers experts module in its model. What is read goes to `device`."""

    def __init__(
        self, catalog: Catalog, sources: dict[str, list[Source]], name: str, module: Any, device: torch.device
    ) -> None:
        self._catalog, self._device, self._form = catalog, device, form_of(module)
        self._name, self._dtype = name, module.down_proj.dtype
        self._format, self._converts, self._warns = "fp8", False, True
        self._shape = tuple(self._form.matrices(module.down_proj).shape)
        self._gate_up, self._down, *self._biases = (
            find_stack(f"{name}.{part}", tuple(getattr(module, part).shape), sources, catalog)
            for part in self._form.parameters
        )

    def check_sizes(self) -> None:
        """By one expert's headers. A layer allocates its share before it reads any."""
        experts, hidden, width = self._shape
        self._place(self._down, self._down.parts[0], (hidden, width), experts - 1)

    def choose_format(self, wanted: str | None, trainable: bool) -> str:
        """The layer's: by default that which keeps the stored bits. All ranks judge by the first expert."""
        self._converts, self._warns = trainable or wanted is not None, not trainable
        firsts = (part.format(stack.first) for stack in (self._gate_up, self._down) for part in stack.parts)
        if trainable or wanted in FP8_FORMATS:
            self._format = wanted or "fp8"
        elif wanted or any(map(self._catalog.has_scales, firsts)):  # else the names tell, and no file is downloaded
            gate_up, (down,) = ([place.header for place in places] for places in self._places(0))
            self._format = wanted or format_of(gate_up, down, self._is_interleaved(self._gate_up))
            for header in (*gate_up, down):
                check_fits(self._format, header)
        return self._format

    def read(self, expert: int) -> tuple[WeightOperand, WeightOperand, Biases | None]:
        """Its gate_up [2I, H] (or up [I, H], without a gate), down [H, I] and biases, in the chosen format."""
        checks = not (self._converts and self._format.startswith("fp8"))
        gate_up, down = ([self._read(place, checks) for place in places] for places in self._places(expert))
        return (
            as_operand(gate_up, self._is_interleaved(self._gate_up), self._format, self._warns),
            as_operand(down, False, self._format, self._warns),
            self._read_biases(expert),
        )

    def read_floats(self, expert: int) -> tuple[Tensor, Tensor, Biases | None]:
        """The same as transformers would hold them: dequantised, and in the module's dtype."""

        def cast(tensor: Tensor) -> Tensor:
            if first_not_finite({self._name: (result := tensor.to(self._dtype))}):
                raise ValueError(
                    f"{self._name} has values beyond the range of {self._dtype}, which config.json asks for"
                )
            return result

        gate_up, down = (
            torch.cat([cast(self._read(place, False).dequantize()) for place in places])
            for places in self._places(expert)
        )
        gate_up = gate_first(gate_up, -2) if self._is_interleaved(self._gate_up) else gate_up
        biases = self._read_biases(expert)
        return gate_up, down, biases and (cast(biases[0]), cast(biases[1]))

    def _read_biases(self, expert: int) -> Biases | None:
        if not self._form.bias:
            return None
        widths = self._form.halves * self._shape[2], self._shape[1]
        first, second = (self._bias(*each, expert) for each in zip(self._biases, widths, strict=True))
        return gate_first(first, -1) if self._is_interleaved(self._biases[0]) else first, second

    def _is_interleaved(self, stack: Stack) -> bool:
        return len(stack.parts) == 1 and (stack.interleaved or self._form.interleaved)

    def _check_shape(self, name: str, wanted: tuple[int, ...]) -> None:
        if self._catalog.shape(name) != wanted:
            raise self._catalog.wrong_shape(name, wanted)

    def _places(self, expert: int) -> list[list[_Place]]:
        """Those of gate_up's parts, and of down's."""
        _, hidden, width = self._shape
        return [
            [self._place(stack, part, (rows // len(stack.parts), columns), expert) for part in stack.parts]
            for stack, rows, columns in (
                (self._gate_up, self._form.halves * width, hidden),
                (self._down, hidden, width),
            )
        ]

    def _place(self, stack: Stack, part: str, shape: tuple[int, int], expert: int) -> _Place:
        catalog, name, is_stack = self._catalog, part.format(stack.first + expert), "{}" not in part
        transposed = is_stack and stack.transposed != self._form.transposed
        self._check_shape(name, (self._shape[0], *(shape[::-1] if transposed else shape)) if is_stack else shape)
        if (packed := catalog.packed(name)) and packed.transposed != transposed:
            raise ValueError(f"{packed.name} has groups of outputs; 4-bit experts must be grouped along their inputs")
        block = None if packed else block_of(catalog.shards, name, catalog.quantization)
        header = packed or Scaled(
            name, catalog.shards.dtype(name), shape, block[::-1] if block and transposed else block
        )
        return _Place(header, expert if is_stack else None, transposed)

    def _read(self, place: _Place, must_fit: bool) -> Matrix:
        shards, (header, entry, transposed) = self._catalog.shards, place
        if must_fit:
            check_fits(self._format, header)
        if isinstance(header, Packed):
            return header.read(shards, entry, self._device)
        matrix = read_matrix(shards, header.name, self._catalog.quantization, entry, self._device)
        return matrix.transposed() if transposed else matrix

    def _bias(self, stack: Stack, width: int, expert: int) -> Tensor:
        self._check_shape(name := stack.parts[0], (self._shape[0], width))
        if (bias := self._catalog.shards.read(name, expert)).dtype not in FLOATS:
            raise ValueError(f"{name} has dtype {bias.dtype}; it must be BF16, FP16 or FP32")
        return check_finite(f"{name}[{expert}]", bias.to(self._device))
