"""A trainable layer's master weights and biases: their shards, their FP8 copies and their gradient buffers."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_kernels import quantize_weights
from moe_kernels.checks import check_choice, check_flag, check_out, check_tensor
from moe_kernels.formats import FLOATS, FloatWeight, Weight
from moe_runtime.layer.cache import WeightCache, address_of, follow_optimizers
from moe_runtime.layer.store import NAMES, WEIGHT_NAMES, Biases, Exported, MasterTensors, shapes_of
from moe_runtime.mlp.compute import MlpWeights
from moe_scheduling.config import LayerConfig
from moe_scheduling.placement import chunk_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: Any) -> "TypeGuard[DTensor]":
    """Without importing that class, which takes a second."""
    return hasattr(tensor, "placements")


def local(parameter: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return parameter.to_local() if is_dtensor(parameter) else parameter


def as_floats(weight: Weight) -> Tensor:
    """A float tensor is not copied."""
    return weight.values if isinstance(weight, FloatWeight) else weight.dequantize()


def check_training_options(config: LayerConfig, trainable: Any, cache_weights: Any, dtype: Any) -> None:
    check_flag("trainable", trainable)
    check_flag("cache_weights", cache_weights)
    check_choice("dtype", dtype, (None, *FLOATS))
    if not trainable and (cache_weights or dtype):
        raise ValueError(f"{'dtype' if dtype else 'cache_weights'} is given; it is only for trainable=True")
    if trainable and config.weight_format != "fp8":
        raise ValueError(
            f"weight_format is {config.weight_format!r}; with trainable=True it must be 'fp8', which the float master "
            "weights are quantised to. Weights of any format load into those"
        )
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
        self.experts, self._table = experts, table
        self.missing: set[int] = set()  # those that a load expert by expert has yet to bring
        self._config, self.mesh = config, group if isinstance(group, DeviceMesh) else None
        self.shapes = shapes_of(config, len(experts))  # of each parameter, on this rank and before FSDP2 shards it
        self._cache = WeightCache(config) if caches else None
        self._shards: dict[str, Any] = {}  # FSDP2's, which are out of the table during a call
        self._refreshed_by_hand: bool | None = None  # since the last optimiser step, if there has been one
        self._buffers: MasterTensors | None = None
        # A leaf while there are buffers. torch.compile drops a backward pass that gives no leaf a gradient.
        self.anchor: Tensor | None = None
        if caches:
            follow_optimizers(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": self._cache and WeightCache(self._config), "_buffers": None, "anchor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._cache is not None:
            follow_optimizers(self)

    @property
    def _parameters(self) -> list[Any]:
        return [self._table[name] for name in self.shapes]

    @property
    def _updated(self) -> list[Any]:
        """The weights that an optimiser is given."""
        return [self._shards[name] if name in self._shards else self._table.get(name) for name in WEIGHT_NAMES]

    @property
    def device(self) -> torch.device:
        return self._table["down"].device

    def replay_key(self) -> Hashable:
        return None  # a pass names its own tensors

    def parameters_over(self, *shards: Tensor) -> list[nn.Parameter]:
        """Parameters that share the shards' memory. On a mesh they are DTensors of all experts."""
        if self.mesh is None:
            return [shard if isinstance(shard, nn.Parameter) else nn.Parameter(shard.detach()) for shard in shards]
        from torch.distributed.tensor import DTensor, Shard

        parameters = []
        for shard in shards:
            whole = torch.empty(self._config.num_experts, *shard.shape[1:], device="meta")
            tensor = DTensor.from_local(shard.detach(), self.mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
            parameters.append(nn.Parameter(tensor))
        return parameters

    def new_parameters(self, dtype: torch.dtype | None, device: torch.device) -> list[nn.Parameter]:
        with torch.inference_mode(False):
            shards = [torch.empty(shape, dtype=dtype, device=device) for shape in self.shapes.values()]
            return self.parameters_over(*shards)

    def _further_shards(self, parameter: Any) -> dict[int, int]:
        """For each mesh axis along which FSDP2 has sharded this rank's experts, the dimension that it cuts."""
        placements = getattr(parameter, "placements", ())
        outer = placements if self.mesh is None else placements[:-1]
        return {axis: placement.dim for axis, placement in enumerate(outer) if hasattr(placement, "dim")}

    def is_new_shard(self, name: str, value: Any) -> bool:
        """Whether FSDP2 has made it for an optimiser. Those that it keeps between two passes are on a smaller mesh."""
        if name not in self.shapes or not is_dtensor(value) or value is (known := self._shards.get(name)):
            return False
        cuts_further = value.device_mesh.ndim > 1 if self.mesh is not None else value.shape == self.shapes[name]
        return cuts_further and (known is None or value.device_mesh == known.device_mesh)

    def note_shard(self, name: str, shard: Any) -> None:
        self._shards[name] = shard

    def _window(self, parameter: Any, shape: tuple[int, ...]) -> list[range]:
        """The part of this rank's experts that it holds."""
        window = [range(size) for size in shape]
        for axis, dim in self._further_shards(parameter).items():
            mesh = parameter.device_mesh
            part = chunk_of(len(window[dim]), mesh.size(axis), mesh.get_local_rank(axis))
            window[dim] = window[dim][part.start : part.stop]
        return window

    @torch.no_grad()
    def gathered(self) -> list[Tensor]:
        """This rank's whole experts. Where FSDP2 has sharded them further, those ranks call it together."""
        wholes = []
        for parameter, shape in zip(self._parameters, self.shapes.values(), strict=True):
            whole = local(parameter.detach())
            if axes := self._further_shards(parameter):
                part, whole = whole, whole.new_zeros(shape)
                whole[tuple(slice(span.start, span.stop) for span in self._window(parameter, shape))] = part
                for axis in axes:  # each byte comes from one rank, and the parts may be uneven
                    torch.distributed.all_reduce(whole.view(torch.uint8), group=parameter.device_mesh.get_group(axis))
            wholes.append(whole)
        return wholes

    def exporter(self, dtype: torch.dtype | None) -> Callable[[int], Exported]:
        masters = self.gathered()

        def export(expert: int) -> Exported:
            index = self.experts.index(expert)
            gate_up, down, *biases = (master[index].to(dtype=dtype) for master in masters)
            pair = (biases[0].to(torch.float32, copy=True), biases[1].to(torch.float32, copy=True)) if biases else None
            return Exported(expert, quantize_weights(gate_up), quantize_weights(down), pair)

        return export

    @torch.no_grad()
    def write(self, name: str, index: int, values: Tensor) -> None:
        """Copies this rank's part of one expert's weight or bias."""
        experts, *spans = self._window(parameter := self._table[name], self.shapes[name])
        if index in experts:
            local(parameter)[experts.index(index)] = values[tuple(slice(span.start, span.stop) for span in spans)]

    def load(self, index: int, gate_up: Weight, down: Weight, biases: Biases | None = None) -> None:
        sources = gate_up, down, *map(FloatWeight, biases or ())
        for name, source in zip(self.shapes, sources, strict=True):
            self.write(name, index, as_floats(source))
        self.missing.discard(self.experts[index])

    def finish_load(self) -> None:
        if self._cache is not None and self._cache.weights is not None:
            self._refill()

    def reset(self) -> None:
        """One draw from torch's generator seeds all experts, so that neither placement nor sharding changes them."""
        if (device := self.device).type == "meta":
            return
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        for index, expert in enumerate(self.experts):
            generator = torch.Generator(device).manual_seed(seed + expert)
            gate_up, down, *biases = (
                torch.zeros(shape[1:], dtype=torch.float32, device=device) for shape in self.shapes.values()
            )
            first, second = (
                FloatWeight(w.normal_(0, w.shape[1] ** -0.5, generator=generator)) for w in (gate_up, down)
            )
            self.load(index, first, second, (biases[0], biases[1]) if biases else None)
        self.finish_load()

    def for_call(self, masters: MasterTensors) -> MlpWeights:
        for (name, shape), master in zip(self.shapes.items(), masters, strict=False):
            if master.shape != shape:
                raise ValueError(
                    f"{name} has the local shape {list(master.shape)}; a call needs it whole, {list(shape)}"
                )
        # A cast within the pass would keep it out of the launch cache.
        biases = (masters[2].detach().float(), masters[3].detach().float()) if self._config.bias else None
        weights = masters[:2]
        if (cache := self._cache_for(weights)) is None:
            return MlpWeights((FloatWeight(weights[0]),), FloatWeight(weights[1]), self._config.activation, biases)
        cached = cache.for_call(self._updated, weights)
        return cached if biases is None else cached._replace(biases=biases)

    def _are_whole(self, weights: Sequence[Tensor]) -> bool:
        pairs = zip(weights, self.shapes.values(), strict=False)
        return all(master.shape == shape and not master.is_meta for master, shape in pairs)

    def _cache_for(self, weights: Sequence[Tensor]) -> WeightCache | None:
        """None for tensors other than the parameters, as a parametrisation or `functional_call` gives."""
        if self._cache is not None:
            for master, parameter in zip(weights, map(self._table.get, WEIGHT_NAMES), strict=True):
                if not isinstance(parameter, nn.Parameter) or address_of(parameter) != master.data_ptr():
                    return None
        return self._cache

    def before_forward(self, masters: MasterTensors) -> None:
        weights = masters[:2]
        if (cache := self._cache_for(weights)) is not None and self._are_whole(weights):
            cache.notice_changes(self._updated, weights)

    def check(self, wait: bool = False) -> None:
        if self._cache is not None:
            self._cache.raise_if_missed(wait)

    def after_step(self, stepped: set[int]) -> None:
        """The next call quantises again, unless `refresh` comes first. A graph's replay is no call, so a captured
        layer does it now, but not in a loop that has refreshed it after its last step.
        """
        if self._cache is None or stepped.isdisjoint(map(id, self._updated)):
            return
        self._cache.after_step()
        if self._cache.is_captured and not self._refreshed_by_hand:
            self._refill()
        self._refreshed_by_hand = False

    def refresh(self) -> None:
        self._refill()
        if self._refreshed_by_hand is not None:
            self._refreshed_by_hand = True

    def _refill(self) -> None:
        if self._cache is None:
            return
        weights = [local(self._table[name].detach()) for name in WEIGHT_NAMES]
        if self._are_whole(weights):
            self._cache.fill(self._updated, weights)
        else:
            self._cache.is_stale = True  # FSDP2's shards are whole only in a call, so the next one does it

    def after_move(self) -> None:
        """The parameters were moved or cast."""
        if self._cache is not None:
            self._cache.after_move(self.device)

    def accumulate_into(self, buffers: MasterTensors) -> None:
        if all(buffer is None for buffer in buffers):
            self._buffers = self.anchor = None
            return
        device = self.device
        for name, buffer in zip(NAMES, map(local, buffers), strict=True):
            if name in self.shapes:
                check_tensor(name, buffer, (torch.float32,), self.shapes[name], device=device)
                check_out(buffer, self.shapes[name], device, (torch.float32,))
            elif buffer is not None:
                raise ValueError(f"{name} is given; it must be None, as the layer has no biases")
        self._buffers = tuple(None if buffer is None else local(buffer).detach() for buffer in buffers)
        self.anchor = torch.zeros((), device=device, requires_grad=True)

    def gradient_buffers(self, device: torch.device) -> MasterTensors:
        if self._buffers is None or self._buffers[0].device != device:
            raise ValueError(f"the gradient buffers are gone, or not on {device}; pass new ones to accumulate_into")
        return self._buffers
