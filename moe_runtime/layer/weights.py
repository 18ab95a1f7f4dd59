"""One rank's FP8 expert weights: their storage, and loading into it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_kernels import checks, quantize_weights
from moe_kernels.formats import BLOCK, Fp8Weight, Operand, Quantized, empty_quantized, with_aligned_rows
from moe_runtime.layer.store import Biases, Exported, MasterPair
from moe_runtime.mlp.arguments import check_bias_shapes
from moe_runtime.mlp.compute import MlpWeights
from moe_scheduling.config import LayerConfig

_BIASES = "gate_up_bias", "down_bias"
_AS_INTEGERS = {torch.float8_e4m3fn: torch.uint8, torch.float32: torch.int32}


def check_weights(
    gate_up: Any, down: Any, halves: int, *leads: checks.Shape, hidden: int | str = "H", intermediate: int | None = None
) -> tuple[Operand, Operand]:
    """Both weights, if they fit each other and the sizes. `halves` is the activation's; `leads` are leading axes."""
    rows = ("I", "2I")[halves - 1] if intermediate is None else halves * intermediate
    first = checks.check_operand("gate_up", gate_up, *((*lead, rows, hidden) for lead in leads), block_rows=BLOCK)
    if halves == 2:
        checks.check_even_rows(checks.values_of(first))
    *lead, height, width = checks.values_of(first).shape
    return first, checks.check_operand("down", down, (*lead, width, height // halves), block_rows=BLOCK)


def check_biases(biases: Any, down: Operand, halves: int, wanted: bool) -> None:
    """`down` is the checked weight that they come with."""
    if (biases is not None) != wanted:
        problem = (
            "None; the layer has biases, so it must be a pair" if wanted else "given; build the layer with bias=True"
        )
        raise ValueError(f"biases is {problem}")
    if biases is None:
        return
    check_bias_shapes(biases, checks.values_of(down), halves)
    for index, bias in enumerate(biases):
        if bias.is_meta and not checks.values_of(down).is_meta:
            raise ValueError(f"biases[{index}] is on the meta device; it must hold data, as down does")


def select(operand: Operand, index: int) -> Operand:
    return operand[index] if isinstance(operand, Tensor) else (operand[0][index], operand[1][index])


class Fp8Store(nn.Module):
    """The `WeightStore` of a layer that serves. Its buffers are the layer's state dict."""

    trainable = False
    gate_up_values: Tensor
    gate_up_scales: Tensor
    down_values: Tensor
    down_scales: Tensor
    gate_up_bias: Tensor  # these two only with `config.bias`
    down_bias: Tensor
    shared: Sequence[int] = ()  # the ids of the shared expert's pieces, which come last

    def __init__(self, config: LayerConfig, experts: list[int], device: torch.device) -> None:
        super().__init__()
        self.shared = list(range(config.num_experts, config.num_experts + config.shared))
        self.experts = experts = experts + self.shared
        self.missing = set(experts)  # those with no weights yet
        self._is_invalid = False
        self._activation = config.activation
        self._shapes = {
            "gate_up": (len(experts), config.activation.halves * config.intermediate, config.hidden),
            "down": (len(experts), config.hidden, config.intermediate),
        }
        with torch.inference_mode(False):
            for name, shape in self._shapes.items():
                self._hold(name, empty_quantized(shape, device, BLOCK))
            for name, shape in zip(_BIASES if config.bias else (), self._shapes.values(), strict=False):
                self.register_buffer(name, torch.empty(shape[:2], dtype=torch.float32, device=device))

    @property
    def device(self) -> torch.device:
        return self._buffers["down_values"].device  # type: ignore[union-attr]

    def replay_key(self) -> Hashable:
        buffers: Any = self._buffers.values()
        return len(self.missing), *map(Tensor.data_ptr, buffers), *map(Tensor.stride, buffers)

    def for_call(self, masters: MasterPair = (None, None)) -> MlpWeights:
        return MlpWeights((self._pair("gate_up"),), self._pair("down"), self._activation, self._biases())

    def before_forward(self, masters: MasterPair) -> None:
        pass

    def check(self, wait: bool = False) -> None:
        if wait and self._is_invalid:
            raise RuntimeError("sync_weights has failed half-way, so the layer has no weights; sync or load them again")

    @torch.inference_mode()  # the buffers may have been made in it
    def invalidate(self) -> None:
        """Calls raise until every expert is loaded again. A graph's replay cannot, so it gets NaN."""
        self.missing, self._is_invalid = set(self.experts), True
        self.down_scales.fill_(torch.nan)

    def _biases(self) -> Biases | None:
        return (self.gate_up_bias, self.down_bias) if _BIASES[0] in self._buffers else None

    def _pair(self, name: str) -> Fp8Weight:
        return Fp8Weight(getattr(self, f"{name}_values"), getattr(self, f"{name}_scales"))

    def _hold(self, name: str, pair: Quantized) -> None:
        self.register_buffer(f"{name}_values", pair[0].detach())
        self.register_buffer(f"{name}_scales", pair[1].detach())

    def alias(self, gate_up: Operand, down: Operand, biases: Biases | None) -> None:
        """Takes this rank's shards. Pairs are used where they lie; float tensors are quantised."""
        for name, shard in zip(self._shapes, (gate_up, down), strict=True):
            with torch.inference_mode(False):
                self._hold(name, quantize_weights(shard) if isinstance(shard, Tensor) else shard)
        for name, bias in zip(_BIASES, biases or (), strict=False):
            with torch.inference_mode(False):
                self.register_buffer(name, bias.detach().to(self.device, torch.float32))
        self.missing.clear()

    @torch.no_grad()
    def load(self, index: int, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        for name, source in zip(self._shapes, (gate_up, down), strict=True):
            pair = quantize_weights(source.to(self.device)) if isinstance(source, Tensor) else source
            for target, part in zip(self._pair(name), pair, strict=True):
                target[index] = part
        for target, bias in zip(self._biases() or (), biases or (), strict=True):
            target[index] = bias
        self.missing.discard(self.experts[index])

    def finish_load(self) -> None:
        self._is_invalid &= bool(self.missing)

    def exporter(self, dtype: torch.dtype | None) -> Callable[[int], Exported]:
        return self._export

    def _export(self, expert: int) -> Exported:
        """Views of the buffers."""
        index = self.experts.index(expert)
        gate_up, gate_up_scales, down, down_scales, *biases = (buffer[index] for buffer in self.buffers())
        pairs = (gate_up, gate_up_scales), (down, down_scales)
        return Exported(expert, *pairs, (biases[0], biases[1]) if biases else None)

    def bytes_of(self, index: int) -> list[Tensor]:
        """Views of all that the local expert at `index` consists of, as integers."""
        return [buffer[index].view(_AS_INTEGERS[buffer.dtype]) for buffer in self.buffers()]

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows moves between devices, but not casts such as `model.bfloat16()`, which would destroy the format."""
        for name, buffer in list(self.named_buffers()):
            bits = buffer.view(_AS_INTEGERS[buffer.dtype])
            if (moved := fn(bits)) is not bits:
                moved = with_aligned_rows(moved) if moved.itemsize == 1 else moved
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
        complete = all(
            getattr(state_dict.get(prefix + name), "dtype", None) == buffer.dtype
            for name, buffer in self.named_buffers()
        )
        errors_before = len(errors)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if complete and len(errors) == errors_before and self.device.type != "meta":
            self.missing.clear()
            self.finish_load()
