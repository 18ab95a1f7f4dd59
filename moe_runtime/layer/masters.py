"""A trainable layer's master weights: their shards, their FP8 copies and their gradient buffers."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_kernels import dequantize_weights, quantize_weights
from moe_kernels.backend import training_kernels_for
from moe_kernels.checks import check_choice, check_flag, check_out, check_tensor
from moe_kernels.formats import BLOCK, FLOATS, FloatWeight, Operand, Quantized, empty_quantized
from moe_runtime.layer.store import Biases, Exported, MasterPair
from moe_runtime.mlp.backward import transposed_down, transposed_gate_up
from moe_runtime.mlp.compute import MlpWeights
from moe_scheduling.config import LayerConfig
from moe_scheduling.placement import chunk_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

NAMES = "gate_up", "down"


def is_dtensor(tensor: Any) -> "TypeGuard[DTensor]":
    """Without importing that class, which takes a second."""
    return hasattr(tensor, "placements")


def local(parameter: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return parameter.to_local() if is_dtensor(parameter) else parameter


def as_floats(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else dequantize_weights(operand)


def check_training_options(config: LayerConfig, trainable: Any, cache_weights: Any, dtype: Any) -> None:
    check_flag("trainable", trainable)
    check_flag("cache_weights", cache_weights)
    check_choice("dtype", dtype, (None, *FLOATS))
    if not trainable and (cache_weights or dtype):
        raise ValueError(f"{'dtype' if dtype else 'cache_weights'} is given; it is only for trainable=True")
    if trainable and not config.is_fused:
        raise ValueError(f"the layer has {config.unfused_part}; such experts serve, so trainable must be False")
    if trainable and config.shared:
        raise ValueError("the layer has a shared expert; with trainable=True that must stay a module of its own")


class Masters:
    """The `WeightStore` of a layer that trains.

    The parameters belong to the layer, where FSDP2 swaps them. So this holds the layer's table of parameters, and a
    call brings the tensors that it has found there.
    """

    trainable = True
    shared: Sequence[int] = ()

    def __init__(
        self, config: LayerConfig, experts: list[int], group: Any, caches: bool, table: dict[str, Any]
    ) -> None:
        self.experts, self.caches, self._table = experts, caches, table
        self.missing: set[int] = set()  # those that a load expert by expert has yet to bring
        self._total, self._mesh = config.num_experts, group if isinstance(group, DeviceMesh) else None
        hidden, intermediate = config.hidden, config.intermediate
        self._shapes = (len(experts), 2 * intermediate, hidden), (len(experts), hidden, intermediate)
        self._cache: MlpWeights | None = None
        self._stale = True
        self._buffers: tuple[Tensor, Tensor] | None = None
        # A leaf while there are buffers. torch.compile drops a backward pass that gives no leaf a gradient.
        self.anchor: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None, "_stale": True, "_buffers": None, "anchor": None}

    @property
    def _parameters(self) -> tuple[Any, Any]:
        return self._table["gate_up"], self._table["down"]

    @property
    def device(self) -> torch.device:
        return self._table["down"].device

    def replay_key(self) -> Hashable:
        return None  # a pass names its own tensors

    def parameters_over(self, *shards: Tensor) -> list[nn.Parameter]:
        """Parameters that share the shards' memory. On a mesh they are DTensors of all experts."""
        if self._mesh is None:
            return [shard if isinstance(shard, nn.Parameter) else nn.Parameter(shard.detach()) for shard in shards]
        from torch.distributed.tensor import DTensor, Shard

        parameters = []
        for shard in shards:
            whole = torch.empty(self._total, *shard.shape[1:], device="meta")
            tensor = DTensor.from_local(
                shard.detach(), self._mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
            )
            parameters.append(nn.Parameter(tensor))
        return parameters

    def new_parameters(self, dtype: torch.dtype | None, device: torch.device) -> list[nn.Parameter]:
        with torch.inference_mode(False):
            return self.parameters_over(*(torch.empty(shape, dtype=dtype, device=device) for shape in self._shapes))

    def _further_shards(self, parameter: Any) -> dict[int, int]:
        """For each mesh axis along which FSDP2 has sharded this rank's experts, the dimension that it cuts."""
        placements = getattr(parameter, "placements", ())
        outer = placements if self._mesh is None else placements[:-1]
        return {axis: placement.dim for axis, placement in enumerate(outer) if hasattr(placement, "dim")}

    def _window(self, parameter: Any, shape: tuple[int, ...]) -> list[range]:
        """The part of this rank's experts that it holds."""
        window = [range(size) for size in shape]
        for axis, dim in self._further_shards(parameter).items():
            mesh = parameter.device_mesh
            part = chunk_of(len(window[dim]), mesh.size(axis), mesh.get_local_rank(axis))
            window[dim] = window[dim][part.start : part.stop]
        return window

    @torch.no_grad()
    def _gathered(self) -> list[Tensor]:
        """This rank's whole experts. Where FSDP2 has sharded them further, those ranks call it together."""
        wholes = []
        for parameter, shape in zip(self._parameters, self._shapes, strict=True):
            whole = local(parameter.detach())
            if axes := self._further_shards(parameter):
                part, whole = whole, whole.new_zeros(shape)
                whole[tuple(slice(span.start, span.stop) for span in self._window(parameter, shape))] = part
                for axis in axes:  # each byte comes from one rank, and the parts may be uneven
                    torch.distributed.all_reduce(whole.view(torch.uint8), group=parameter.device_mesh.get_group(axis))
            wholes.append(whole)
        return wholes

    def exporter(self, dtype: torch.dtype | None) -> Callable[[int], Exported]:
        masters = self._gathered()

        def export(expert: int) -> Exported:
            index = self.experts.index(expert)
            gate_up, down = (quantize_weights(master[index].to(dtype=dtype)) for master in masters)
            return Exported(expert, gate_up, down)

        return export

    @torch.no_grad()
    def load(self, index: int, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        for parameter, shape, source in zip(self._parameters, self._shapes, (gate_up, down), strict=True):
            experts, rows, columns = self._window(parameter, shape)
            if index in experts:
                part = as_floats(source)[rows.start : rows.stop, columns.start : columns.stop]
                local(parameter)[experts.index(index)] = part
        self.missing.discard(self.experts[index])

    def finish_load(self) -> None:
        self.refresh(only_if_filled=True)

    def reset(self) -> None:
        """One draw from torch's generator seeds all experts, so that neither placement nor sharding changes them."""
        if (device := self.device).type == "meta":
            return
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        for index, expert in enumerate(self.experts):
            generator = torch.Generator(device).manual_seed(seed + expert)
            drawn = (torch.empty(shape[1:], dtype=torch.float32, device=device) for shape in self._shapes)
            gate_up, down = (w.normal_(0, w.shape[1] ** -0.5, generator=generator) for w in drawn)
            self.load(index, gate_up, down)
        self.finish_load()

    def for_call(self, masters: MasterPair) -> MlpWeights:
        for name, master, shape in zip(NAMES, masters, self._shapes, strict=True):
            if master.shape != shape:
                raise ValueError(
                    f"{name} has the local shape {list(master.shape)}; a call needs it whole, {list(shape)}"
                )
        if not self.caches:
            return MlpWeights((FloatWeight(masters[0]),), FloatWeight(masters[1]))
        if self._stale or self._cache is None:
            return self._fill(*masters)
        return self._cache

    def refresh(self, only_if_filled: bool = False) -> None:
        masters = tuple(local(parameter.detach()) for parameter in self._parameters)
        whole = all(master.shape == shape for master, shape in zip(masters, self._shapes, strict=True))
        if self.caches and whole and not masters[0].is_meta and not (only_if_filled and self._cache is None):
            self._fill(*masters)
        else:
            self._stale = True  # FSDP2's shards are whole only in a call, so the next one does it

    def after_move(self) -> None:
        """The parameters were moved or cast."""
        self._stale = True
        if self._cache is not None and self._cache.down.values.device != self.device:
            self._cache = None

    @torch.inference_mode(False)
    def _fill(self, *masters: Tensor) -> MlpWeights:
        """In place where there are copies already, so that captured graphs stay valid."""
        device = masters[0].device
        old: Any = self._cache if self._cache and self._cache.down.values.device == device else None
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if capturing and not old:
            raise RuntimeError("the weight cache is empty in a CUDA graph's capture; call refresh_weights() before it")
        places = iter((old.gate_up[0], old.down, *old.transposed) if old else ())

        def allocate(shape: tuple[int, ...]) -> Quantized:
            return next(places, None) or empty_quantized(shape, device, BLOCK)

        kernels, floats = training_kernels_for(device), [FloatWeight(master.detach()) for master in masters]
        gate_up, down = (weight.as_fp8(kernels, allocate(weight.copy_shape)) for weight in floats)
        # FP8 is quicker to read, and gives the same bits wherever gate and up fill whole blocks.
        source = MlpWeights((floats[0] if masters[1].shape[2] % BLOCK else gate_up,), down)
        transposed = transposed_gate_up(kernels, source, allocate), transposed_down(kernels, source, allocate)
        self._cache = MlpWeights((gate_up,), down, transposed=transposed)
        self._stale &= capturing  # a capture runs nothing
        return self._cache

    def accumulate_into(self, buffers: tuple[Any, Any]) -> None:
        device = self.device
        if any(buffer is not None for buffer in buffers):
            for name, buffer, shape in zip(NAMES, buffers, self._shapes, strict=True):
                check_tensor(name, local(buffer), (torch.float32,), shape, device=device)
                check_out(local(buffer), shape, device, (torch.float32,))
        adds = buffers[0] is not None
        self._buffers = (local(buffers[0]).detach(), local(buffers[1]).detach()) if adds else None
        self.anchor = torch.zeros((), device=device, requires_grad=True) if adds else None

    def gradient_buffers(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if self._buffers is None or self._buffers[0].device != device:
            raise ValueError(f"the gradient buffers are gone, or not on {device}; pass new ones to accumulate_into")
        return self._buffers
