"""One rank's quantised expert weights: their storage, and loading into it."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_kernels.formats import WEIGHT_FORMATS, FloatWeight, Weight, empty_weight, part_of, with_aligned_rows
from moe_kernels.four_bit import FourBitWeight
from moe_runtime.layer.arguments import map_tensors
from moe_runtime.layer.fp8_formats import converts, in_format, warn_of_rounding
from moe_runtime.layer.store import BIAS_NAMES, NO_MASTERS, WEIGHT_NAMES, Biases, Exported, MasterTensors, shapes_of
from moe_runtime.mlp.compute import MlpWeights
from moe_scheduling.config import LayerConfig

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by their size
_META = torch.device("meta")


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


def _quantized(weight: Weight, format: str, device: torch.device) -> Weight:
    if isinstance(weight, FloatWeight) or weight.format != format:
        weight = map_tensors(lambda tensor: tensor.to(device), weight)
    return in_format(weight, format)


def _write(stack: Weight, index: int, weight: Weight) -> None:
    map_tensors(Tensor.copy_, part_of(stack, index), _quantized(weight, stack.format, stack.device))


def _converted(stack: Weight, format: str) -> Weight:
    """Expert by expert, so that only one is ever in floats."""
    new = empty_weight(format, stack.shape, stack.device)
    for index in range(0 if stack.device == _META else stack.shape[0]):
        _write(new, index, part_of(stack, index))
    return new


def _as_given(weight: Weight) -> Any:
    """FP8 pairs are plain tuples to a caller, who may pickle them."""
    return weight if isinstance(weight, FourBitWeight) else tuple(weight)


def _assemble(kind: Any, tensors: dict[str, Any], prefix: str = "") -> list[Weight]:
    """gate_up and down as weights of this type, from tensors that are named as the buffers are."""
    return [kind(*[tensors.get(f"{prefix}{name}_{field}") for field in kind._fields]) for name in WEIGHT_NAMES]


def _entries(name: str, weight: Weight) -> dict[str, Tensor]:
    """A weight's tensors, by their names as buffers."""
    return {f"{name}_{field}": tensor for field, tensor in weight._asdict().items() if tensor is not None}


class QuantizedStore(nn.Module):
    """The `WeightStore` of a layer that serves.

    Its buffers are the layer's state dict: each tensor of gate_up, each of down, and then any biases, in FP32.
    """

    trainable = False
    shared: Sequence[int] = ()  # the ids of the shared expert's pieces, which come last

    def __init__(self, config: LayerConfig, experts: list[int], device: torch.device) -> None:
        super().__init__()
        self.shared = list(range(config.num_experts, config.num_experts + config.shared))
        self.experts = experts = experts + self.shared
        self.missing = set(experts)  # those with no weights yet
        self._is_invalid = False
        self._config, self._shapes = config, shapes_of(config, len(experts))
        with torch.inference_mode(False):
            gate_up, down = (empty_weight(config.weight_format, self._shapes[name], device) for name in WEIGHT_NAMES)
            names = BIAS_NAMES if config.bias else ()
            self._hold(gate_up, down, [torch.empty(self._shapes[n], dtype=torch.float32, device=device) for n in names])
        fields = [f for f in down._fields if f != "row_scales"] if isinstance(down, FourBitWeight) else ["values"]
        self._aligned = [f"{name}_{field}" for name in WEIGHT_NAMES for field in fields]  # the buffers that TMA reads

    @property
    def device(self) -> torch.device:
        return self._buffers[self._aligned[0]].device  # type: ignore[union-attr]

    def replay_key(self) -> Hashable:
        buffers: Any = self._buffers.values()
        return len(self.missing), *map(Tensor.data_ptr, buffers), *map(Tensor.stride, buffers)

    def for_call(self, masters: MasterTensors = NO_MASTERS) -> MlpWeights:
        gate_up, down, biases = self._assemble(self._buffers)
        return MlpWeights((gate_up,), down, self._config.activation, biases)

    def before_forward(self, masters: MasterTensors) -> None:
        pass

    def check(self, wait: bool = False) -> None:
        if wait and self._is_invalid:
            raise RuntimeError("sync_weights has failed half-way, so the layer has no weights; sync or load them again")

    @torch.inference_mode()  # the buffers may have been made in it
    def invalidate(self) -> None:
        """Calls raise until every expert is loaded again. A graph's replay cannot, so it gets NaN or infinity."""
        self.missing, self._is_invalid = set(self.experts), True
        for scales in self.for_call().down[1:]:
            if scales is not None:
                _bits(scales).zero_().bitwise_not_()  # NaN; the CUDA kernels read E8M0's as infinity

    def _assemble(self, tensors: dict[str, Any]) -> tuple[Weight, Weight, Biases | None]:
        """From tensors that are named as the buffers are."""
        gate_up, down = _assemble(self._type, tensors)
        return gate_up, down, (tensors["gate_up_bias"], tensors["down_bias"]) if self._config.bias else None

    def _hold(self, gate_up: Weight, down: Weight, biases: Sequence[Tensor]) -> None:
        tensors = _entries("gate_up", gate_up) | _entries("down", down) | dict(zip(BIAS_NAMES, biases, strict=False))
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach())
        self._type: Any = type(down)

    @torch.inference_mode(False)
    def convert(self, config: LayerConfig) -> None:
        """To the other format of FP8, in new buffers."""
        gate_up, down = (_converted(stack, config.weight_format) for stack in _assemble(self._type, self._buffers))
        self._hold(gate_up, down, ())
        self._config = config

    @torch.inference_mode(False)
    def alias(self, gate_up: Weight, down: Weight, biases: Biases | None) -> None:
        """Takes this rank's shards. Quantised ones are used where they lie; float tensors are quantised."""
        in_fp32 = [bias.detach().to(down.device, torch.float32) for bias in biases or ()]
        self._hold(in_format(gate_up, down.format), in_format(down, down.format), in_fp32)
        self.missing.clear()

    @torch.no_grad()
    def load(self, index: int, gate_up: Weight, down: Weight, biases: Biases | None = None) -> None:
        *weights, own_biases = self._assemble(self._buffers)
        if not isinstance(down, FloatWeight) and down.format != self._config.weight_format:
            warn_of_rounding(down.format, self._config.weight_format)
        for target, source in zip(weights, (gate_up, down), strict=True):
            _write(target, index, source)
        for stack, bias in zip(own_biases or (), biases or (), strict=True):
            stack[index] = bias
        self.missing.discard(self.experts[index])

    def finish_load(self) -> None:
        self._is_invalid &= bool(self.missing)

    def exporter(self, dtype: torch.dtype | None) -> Callable[[int], Exported]:
        return self._export

    def _export(self, expert: int) -> Exported:
        """Views of the buffers."""
        index = self.experts.index(expert)
        return self.expert_from(expert, [buffer[index] for buffer in self.buffers()])

    def expert_from(self, expert: int, tensors: Sequence[Tensor]) -> Exported:
        """`tensors` are one expert's part of each buffer, in FP8 with either kind of scales."""
        gate_up, down, biases = self._assemble(dict(zip(self._buffers, tensors, strict=True)))
        return Exported(expert, _as_given(gate_up), _as_given(down), biases)

    def bytes_of(self, index: int) -> list[Tensor]:
        """Views of all that the local expert at `index` consists of, as integers."""
        return [_bits(buffer[index]) for buffer in self.buffers()]

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows moves between devices, but not casts such as `model.bfloat16()`, which would destroy the format."""
        for name, buffer in list(self.named_buffers()):
            bits = _bits(buffer)
            if (moved := fn(bits)) is not bits:
                moved = with_aligned_rows(moved) if name in self._aligned else moved
                self.register_buffer(name, moved.view(buffer.dtype))
        if self.device.type == "meta":
            self.missing = set(self.experts)
        return self

    def get_extra_state(self) -> Tensor:
        """The ids of the experts, with -1 for one not loaded, so that a state dict cannot land on the wrong rank."""
        ids = [-1 if expert in self.missing else expert for expert in self.experts]
        return torch.tensor(ids, dtype=torch.int64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has used it."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        errors = args[-1]
        stored = state_dict.get(f"{prefix}_extra_state")
        if stored is not None and stored.tolist() != self.experts:
            errors.append(f"{prefix[:-1]} holds experts {stored.tolist()}; it must hold this rank's, {self.experts}")
            return
        other, wanted = self.format_in(state_dict, prefix), self._config.weight_format
        if other not in (None, wanted) and not self.convert_entries(state_dict, prefix, other):
            errors.append(f"{prefix[:-1]} has the format {other!r}; it must have the layer's weight_format, {wanted!r}")
            return
        complete = all(
            getattr(state_dict.get(prefix + name), "dtype", None) == buffer.dtype
            for name, buffer in self.named_buffers()
        )
        errors_before = len(errors)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if complete and len(errors) == errors_before and self.device.type != "meta":
            self.missing.clear()
            self.finish_load()

    def convert_entries(self, state_dict: Any, prefix: str, format: str | None) -> bool:
        """Replaces its weights if they are in the other format of FP8, which the layer could not take. Says if so."""
        if not format or not converts(format, wanted := self._config.weight_format):
            return False
        warn_of_rounding(format, wanted)
        kind = type(empty_weight(format, self._shapes["down"], _META))
        for name, stack in zip(WEIGHT_NAMES, _assemble(kind, state_dict, prefix), strict=True):
            state_dict.update(_entries(prefix + name, _converted(stack, wanted)))
        return True

    def format_in(self, state_dict: Any, prefix: str, with_shared: bool = True) -> str | None:
        """That of a state dict's weights. Formats share names, so torch would load a part of another.

        None if they are another rank's, incomplete or of other sizes.
        """
        experts = self.experts if with_shared else self.experts[: len(self.experts) - len(self.shared)]
        if isinstance(ids := state_dict.get(f"{prefix}_extra_state"), Tensor) and ids.tolist() != experts:
            return None
        starts, biases = tuple(f"{prefix}{name}_" for name in WEIGHT_NAMES), [prefix + name for name in BIAS_NAMES]
        keys = [key for key in state_dict if key.startswith(starts) and key not in biases]
        stored = {key: getattr(state_dict[key], "shape", None) for key in keys}
        shapes = shapes_of(self._config, len(experts))
        for format in (self._config.weight_format, *WEIGHT_FORMATS):
            with contextlib.suppress(ValueError):  # this format cannot hold the layer's sizes
                first, second = (_entries(prefix + n, empty_weight(format, shapes[n], _META)) for n in WEIGHT_NAMES)
                if stored == {key: tensor.shape for key, tensor in (first | second).items()}:
                    return format
        return None
