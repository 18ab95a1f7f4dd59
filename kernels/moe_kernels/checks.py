"""Checks of a caller's arguments. Each error names the argument, what it was and what is allowed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels.formats import (
    BLOCK,
    FLOATS,
    FP8,
    INTEGERS,
    FloatWeight,
    Fp8RowWeight,
    Fp8Weight,
    GateUp,
    Quantized,
    Weight,
    blocks,
    contiguous,
    has_row_scales,
    split_gate_up,
)
from moe_kernels.four_bit import INT4_GROUPS, MXFP4_GROUP, NVFP4_GROUP, FourBitWeight, Int4, Mxfp4, Nvfp4
from moe_kernels.launch_cache import mark_not_replayable

Shape = Sequence[int | str]  # a string names an axis of any size


def _spell(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} is {value!r}; it must be a positive number of seconds")
    return float(value)


def check_size(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if value < least:
        raise ValueError(f"{name} is {value}; it must be at least {least}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def check_choice(name: str, value: Any, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def check_tensor(
    name: str, value: Any, dtypes: Sequence[torch.dtype], *shapes: Shape, device: torch.device | None = None
) -> Tensor:
    """`value`, if it is a tensor with one of the types and one of the shapes."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; it must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}")
    actual = value.shape
    for shape in shapes:
        if len(shape) == len(actual) and all(isinstance(a, str) or a == b for a, b in zip(shape, actual, strict=True)):
            return value
    raise ValueError(f"{name} has shape {_spell(actual)}; it must be {' or '.join(map(_spell, shapes))}")


def check_pair(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} has type {type(value).__name__}; it must be a (values, scales) pair")
    return value


def check_quantized(
    name: str, value: Any, *shapes: Shape, block_rows: int = 1, device: torch.device | None = None
) -> Quantized:
    values = check_tensor(f"{name}[0]", check_pair(name, value)[0], (FP8,), *shapes, device=device)
    *lead, rows, columns = values.shape
    shape = (*lead, -(-rows // block_rows), blocks(columns))
    label = f"{name}[1] (one scale per {block_rows}x{BLOCK} block)"
    return values, check_tensor(label, value[1], (torch.float32,), shape, device=values.device)


def check_operand(
    name: str, value: Any, *shapes: Shape, block_rows: int = 1, device: torch.device | None = None
) -> Tensor | Quantized:
    """A float tensor or a (values, scales) pair."""
    if not isinstance(value, Tensor):
        return check_quantized(name, value, *shapes, block_rows=block_rows, device=device)
    if value.dtype == FP8:
        raise TypeError(f"{name} is an FP8 tensor without scales; it must be a (values, scales) pair")
    return check_tensor(name, value, FLOATS, *shapes, device=device)


def _check_groups(name: str, value: Any, dtype: torch.dtype, packed: Tensor, groups: Sequence[int]) -> Tensor:
    """A tensor with one value for each group along K."""
    depth = 2 * packed.shape[-1]
    shapes = [(*packed.shape[:-1], depth // group) for group in groups if depth and not depth % group]
    if not shapes:
        raise ValueError(f"{name} is for rows of {depth} values; that must be a multiple of {groups[0]}, a group")
    return check_tensor(name, value, (dtype,), *shapes, device=packed.device)


def _check_four_bit(name: str, value: FourBitWeight, *shapes: Shape, device: torch.device | None) -> FourBitWeight:
    for *_, depth in shapes:
        if not isinstance(depth, str) and depth % 2:
            raise ValueError(f"{name} has two values in a byte; it cannot have rows of {depth}")
    halved = [(*lead, f"{depth}/2" if isinstance(depth, str) else depth // 2) for *lead, depth in shapes]
    packed = check_tensor(f"{name}.packed", value.packed, (torch.uint8,), *halved, device=device)
    if isinstance(value, Mxfp4):
        _check_groups(f"{name}.exponents", value.exponents, torch.uint8, packed, (MXFP4_GROUP,))
    elif isinstance(value, Nvfp4):
        _check_groups(f"{name}.scales", value.scales, FP8, packed, (NVFP4_GROUP,))
        shape = (*packed.shape[:-1], 1)
        check_tensor(f"{name}.row_scales", value.row_scales, (torch.float32,), shape, device=packed.device)
    else:
        scales = _check_groups(f"{name}.scales", value.scales, torch.float32, packed, INT4_GROUPS)
        if value.zeros is not None:
            check_tensor(f"{name}.zeros", value.zeros, (torch.uint8,), scales.shape, device=packed.device)
    return value


def check_weight(name: str, value: Any, *shapes: Shape, device: torch.device | None = None) -> Weight:
    """A caller's weight, as the type of its format."""
    if isinstance(value, (Mxfp4, Int4, Nvfp4)):
        return _check_four_bit(name, value, *shapes, device=device)
    if isinstance(value, Tensor):
        return FloatWeight(values_of(check_operand(name, value, *shapes, device=device)))
    values, scales = check_tensor(f"{name}[0]", check_pair(name, value)[0], (FP8,), *shapes, device=device), value[1]
    if isinstance(scales, Tensor) and has_row_scales(values, scales):
        check_tensor(f"{name}[1]", scales, (torch.float32,), scales.shape, device=values.device)
        return Fp8RowWeight(values, scales)
    return Fp8Weight(*check_quantized(name, value, *shapes, block_rows=BLOCK, device=device))


def check_same_format(first_name: str, first: Weight, name: str, other: Weight) -> None:
    if other.format != first.format:
        raise ValueError(f"{name} has the format {other.format}; it must have {first_name}'s, {first.format}")


def is_tracked(*inputs: Any) -> bool:
    """Whether autograd follows any of these. They may be of any type."""
    if torch.is_grad_enabled():
        for item in inputs:
            if isinstance(item, Tensor) and item.requires_grad:
                return True
    return False


def values_of(operand: Tensor | Quantized) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand[0]


def is_separate(gate_up: Any) -> bool:
    """Whether this is (gate, up) and not one fused operand."""
    if not isinstance(gate_up, tuple | list) or len(gate_up) != 2 or isinstance(gate_up, Mxfp4):
        return False
    first = gate_up[0]
    return not isinstance(first, Tensor) or (first.is_floating_point() and first.itemsize > 1)


def check_even_rows(gate_up: Tensor) -> None:
    if gate_up.shape[-2] % 2:
        raise ValueError(f"gate_up has {gate_up.shape[-2]} rows an expert; it must have I gate rows, then I up rows")


def check_gate_up(gate_up: Any, hidden: int, device: torch.device) -> GateUp:
    """The halves of a fused pair, or of a pair of pairs."""
    if is_separate(gate_up):
        gate = check_quantized("gate", gate_up[0], ("E", "I", hidden), block_rows=BLOCK, device=device)
        up = check_quantized("up", gate_up[1], gate[0].shape, block_rows=BLOCK, device=device)
        return GateUp((Fp8Weight(*gate), Fp8Weight(*up)))
    fused = check_quantized("gate_up", gate_up, ("E", "2I", hidden), block_rows=BLOCK, device=device)
    check_even_rows(fused[0])
    return split_gate_up(Fp8Weight(*fused))


def check_counts(counts: Any, rows: Tensor, experts: int) -> Tensor:
    """`counts` as the kernels read it. Values are checked only on the CPU, where looking costs no wait."""
    counts = check_tensor("counts", counts, INTEGERS, (experts,), device=rows.device)
    masked, capacity = rows.dim() == 3, rows.shape[-2]
    if masked and len(rows) != experts:
        raise ValueError(f"the rows have shape {_spell(rows.shape)}; masked rows must be [{experts}, capacity, width]")
    if counts.device.type == "cpu":
        sizes = counts.tolist()
        if min(sizes, default=0) < 0:
            raise ValueError(f"counts holds {min(sizes)}; no count may be negative")
        if masked and max(sizes, default=0) > capacity:
            raise ValueError(f"counts holds {max(sizes)}; no count may exceed the capacity, {capacity}")
        if not masked and sum(sizes) > capacity:
            raise ValueError(f"counts sums to {sum(sizes)}; the sum may not exceed the number of rows, {capacity}")
    if counts.dtype == torch.int32:
        return contiguous(counts)
    mark_not_replayable()
    return counts.clamp(0, capacity).int()


def check_row_weights(row_weights: Any, rows: Tensor) -> Tensor | None:
    if row_weights is None:
        return None
    if check_tensor("row_weights", row_weights, FLOATS, rows.shape[:-1], device=rows.device).dtype != torch.float32:
        mark_not_replayable()
    return row_weights.detach().float()


def check_out(
    out: Any, shape: Shape, device: torch.device, dtypes: Sequence[torch.dtype] = (torch.bfloat16,)
) -> Tensor:
    """The caller's output, or a new one of the first type."""
    if out is None:
        return torch.empty([int(size) for size in shape], dtype=dtypes[0], device=device)
    checked = check_tensor("out", out, dtypes, shape, device=device)
    if checked.numel() and any(
        size > 1 and not step for size, step in zip(checked.shape, checked.stride(), strict=True)
    ):
        raise ValueError(f"out has strides {_spell(checked.stride())}; its elements may not share memory")
    return checked


def check_max_sms(max_sms: Any) -> None:
    if max_sms is not None:
        check_size("max_sms", max_sms, least=2)  # CTAs work in pairs


def as_int32(indices: Tensor) -> Tensor:
    if indices.dtype == torch.int32:
        return indices
    mark_not_replayable()
    return indices.clamp(-1, 2**31 - 1).int()


class Fault:
    """For a check that a kernel makes: a word of host memory that it can write. Reading it waits for nothing."""

    def __init__(self, device: torch.device) -> None:
        self.word = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._view = self.word.numpy().data  # a memoryview, which is the quickest to index

    def __bool__(self) -> bool:
        return bool(self._view[0])

    def take(self) -> int:
        """The value, once; else 0."""
        if value := self._view[0]:
            self._view[0] = 0
        return value
