"""The layer: dispatch, the experts' computation, combine."""

import contextlib
import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_dispatch.choice import Wanted
from moe_kernels.activations import SWIGLU, Activation, Gate, activation_of
from moe_kernels.checks import check_size, is_tracked
from moe_kernels.formats import FloatWeight, Weight, WeightOperand
from moe_runtime.layer import rebalancing, wrappers
from moe_runtime.layer.adapted import Active, call_adapted
from moe_runtime.layer.arguments import check_biases, check_format, check_weights, is_meta
from moe_runtime.layer.masters import Masters, as_floats, check_training_options, local
from moe_runtime.layer.operators import call_operator
from moe_runtime.layer.pending import PendingCall
from moe_runtime.layer.runner import Runner
from moe_runtime.layer.sharding import Sharding, rank_and_size
from moe_runtime.layer.shared_expert import check_shared
from moe_runtime.layer.store import NO_MASTERS, Biases, MasterTensors
from moe_runtime.layer.weight_methods import WeightMethods
from moe_runtime.layer.weights import QuantizedStore
from moe_runtime.mlp.pipeline import Batch
from moe_scheduling.config import LayerConfig
from moe_scheduling.workspace import Workspace, check_workspace


def _activation(activation: Any, gate: Any) -> Activation:
    """`gate=g` is another way to say `activation=g`."""
    if not isinstance(gate, Gate | None):
        raise TypeError(f"gate has type {type(gate).__name__}; it must be a Gate or None")
    if gate is not None and activation not in ("swiglu", gate):
        raise ValueError(f"activation is {activation!r} and gate is {gate!r}; give only one of them")
    return activation_of(gate or activation)


def _halves(options: dict[str, Any]) -> int:
    return _activation(options.get("activation", "swiglu"), options.get("gate")).halves


def _take_options_from(
    gate_up: Any, down: Any, biases: Any, lead: str, options: dict[str, Any]
) -> tuple[Weight, Weight]:
    """Checks the weights that a layer is built from, and adds the options that they settle."""
    weights = check_weights(gate_up, down, _halves(options), [lead])
    check_biases(biases, weights[1], _halves(options), options.setdefault("bias", biases is not None))
    if not options.get("trainable"):
        check_format(*weights, options.setdefault("weight_format", weights[0].format))
    return weights


def _check_scale(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"gradient_scale is {value!r}; it must be a finite number")
    return float(value)


def _making_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A layer on the meta device joins an NCCL group on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Experts(WeightMethods):
    """The experts of one MoE layer, spread over the ranks of a group.

    With a group, every rank builds its layers, warms them up and calls them in the same order and layout.

    Args:
        num_experts, hidden, intermediate: E, H and I, for the whole layer.
        group: A torch.distributed group, or a mesh of one axis; None is one rank.
        top_k: The most slots that a token has.
        max_tokens: The most tokens that one rank sends at once. A larger call runs in chunks.
        max_decode_tokens: The most tokens that one rank of a group brings to a masked call.
        max_rows: Over "peer" or "hierarchical", the most rows that one rank's experts get in a contiguous call, which
            then never waits.
        layout: "contiguous" takes the memory that a call needs, for which the host waits. "masked" takes a fixed
            size and captures in a CUDA graph. "auto" is "contiguous". One rank never waits, in either.
        dispatcher: "local", "collective", "peer", "hierarchical", "deepep", "deepep-low-latency", "deepep-elastic",
            a subclass of `Dispatcher`, or "auto" to pick by where the ranks are.
        placement: A list of expert ids for each rank. By default each rank has an even, consecutive share. For
            serving, an expert may be on several ranks, which take turns with its tokens.
        workspace: Scratch memory, best shared by all of a model's layers.
        batch_invariant: Give a token the same bits for any batch, rank count and placement, on the CPU too.
        shared_intermediate: The width of a shared expert, which every token visits on its own rank; 0 is none.
        activation: "swiglu", "geglu", "geglu_tanh", a `Gate`, or "relu2", which has no gate: `gate_up` is [E, I, H].
        gate: The same as `activation`, for a `Gate`.
        bias: Both projections add a bias.
        weight_format: How a layer that is not trainable stores its weights: "fp8" or "fp8_rows", which load float
            tensors and each other's weights too; "mxfp4"; "nvfp4"; or "int4_g32", "int4_g64" or "int4_g128", which
            end in "_zeros" if they have zero points.
        timeout: Seconds to wait for a peer before raising `PeerError`.
        device: Where the weights live; "meta" allocates nothing until they are loaded.
        trainable: Hold master weights, as the parameters `gate_up` and `down`, and with biases `gate_up_bias` and
            `down_bias`. On a mesh they are DTensors.
        cache_weights: Keep their FP8 copies until they change. By default each pass makes its own.
        dtype: The master weights' type: by default that of the given weights, or torch's.
        gradient_scale: Multiplies their gradients, which are otherwise those of the sum of the ranks' losses.
    """

    _adapters: Active = ()  # PEFT's wrappers set them for the time of a call

    def __init__(
        self,
        num_experts: int,
        hidden: int,
        intermediate: int,
        group: ProcessGroup | DeviceMesh | None = None,
        *,
        top_k: int = 8,
        max_tokens: int = 8192,
        max_decode_tokens: int = 128,
        max_rows: int | None = None,
        layout: str = "auto",
        dispatcher: Wanted = "auto",
        placement: Any = None,
        workspace: Workspace | None = None,
        batch_invariant: bool = False,
        shared_intermediate: int = 0,
        activation: str | Gate = "swiglu",
        gate: Gate | None = None,
        bias: bool = False,
        weight_format: str = "fp8",
        timeout: float = 300.0,
        device: torch.device | str | None = None,
        trainable: bool = False,
        cache_weights: bool = False,
        dtype: torch.dtype | None = None,
        gradient_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self._config = config = LayerConfig(
            *(num_experts, hidden, intermediate, top_k, max_tokens, max_decode_tokens),
            batch_invariant=bool(batch_invariant),
            shared_intermediate=shared_intermediate,
            max_rows=max_rows,
            activation=_activation(activation, gate),
            bias=bias,
            weight_format=weight_format,
        )
        check_training_options(config, trainable, cache_weights, dtype)
        _check_scale(gradient_scale)
        self.trainable, self._sharding = trainable, Sharding(config, group, dispatcher, placement, timeout, trainable)
        workspace = Workspace() if workspace is None else check_workspace(workspace)
        device = torch.empty(0, device=device).device
        self._sharding.join(layout, device)
        workspace.reserve(self.workspace_bytes)
        if trainable:
            self._masters = Masters(config, self.local_experts, group, cache_weights, self._parameters)
            self._set_parameters(self._masters.new_parameters(dtype, device))
        else:
            self._weights = QuantizedStore(config, self.local_experts, device)
        self._runner = Runner(config, self._sharding, self._masters if trainable else self._weights, workspace, layout)
        self.gradient_scale = gradient_scale
        self.reset_parameters()
        wrappers.guard(self)

    @classmethod
    def from_weights(
        cls,
        gate_up: WeightOperand,
        down: WeightOperand,
        group: ProcessGroup | DeviceMesh | None = None,
        *,
        shared: tuple[WeightOperand, WeightOperand] | None = None,
        biases: Biases | None = None,
        shared_biases: Biases | None = None,
        **options: Any,
    ) -> Self:
        """A layer with a copy of this rank's share of gate_up [E, 2I, H] (gate rows first) and down [E, H, I].

        Float tensors are quantised to FP8. Quantised weights are kept bit for bit, and decide the `weight_format`; a
        trainable layer dequantises them. `biases` are [E, 2I] and [E, H]. `shared` is a shared expert's gate_up [2W, H]
        and down [H, W], and `shared_biases` are [2W] and [H].
        """
        _, weight = _take_options_from(gate_up, down, biases, "E", options)
        (experts, hidden, intermediate), loads_shared = weight.shape, False
        if shared is not None:
            if not isinstance(shared, tuple | list) or len(shared) != 2:
                raise TypeError(f"shared has type {type(shared).__name__}; it must be a (gate_up, down) pair or None")
            _, whole = check_shared(*shared, _halves(options), hidden, intermediate, options.get("shared_intermediate"))
            options["shared_intermediate"], loads_shared = whole.shape[1], not is_meta(whole)
        elif shared_biases is not None:
            raise ValueError("shared_biases is given; it must be None, as shared is")
        device = torch.empty(0, device=options.pop("device", weight.device)).device
        if options.get("trainable") and options.get("dtype") is None:
            options["dtype"] = weight.values.dtype if isinstance(weight, FloatWeight) else torch.float32
        with _making_current(device):
            layer = cls(experts, hidden, intermediate, group, device=device if is_meta(weight) else "meta", **options)
        if not is_meta(weight) and device.type != "meta":
            layer._leave_meta(device)
        if not is_meta(weight):
            layer.load_weights(gate_up, down, biases)
        if shared is not None and loads_shared and layer._store.device.type != "meta":
            layer.load_shared(*shared, shared_biases)
        return layer

    @classmethod
    def from_local(
        cls,
        gate_up: WeightOperand,
        down: WeightOperand,
        group: ProcessGroup | DeviceMesh | None = None,
        *,
        num_experts: int | None = None,
        biases: Biases | None = None,
        **options: Any,
    ) -> Self:
        """A layer on this rank's shards, in the order of `local_experts`. Quantised weights are not copied,
        and nor are float tensors that become master weights.

        `num_experts` is needed where the ranks' shards differ in size or hold replicas. With `shared_intermediate`
        the shards end with the shared expert, cut into experts of the others' size.
        """
        first, second = _take_options_from(gate_up, down, biases, "local experts", options)
        if second.device != (device := first.device):
            raise ValueError(f"down is on {second.device}; it must be on {device}, as gate_up is")
        if "device" in options:
            raise TypeError("from_local takes no device; the layer lives where its shards are")
        count, hidden, intermediate = second.shape
        if num_experts is None:
            check_size("shared_intermediate", width := options.get("shared_intermediate", 0), least=0)
            num_experts = (count - -(-width // max(intermediate, 1))) * rank_and_size(group)[1]
        with _making_current(device):
            layer = cls(num_experts, hidden, intermediate, group, device="meta", **options)
        check_weights(gate_up, down, _halves(options), [len(layer._store.experts)])
        if layer.trainable:
            shards = as_floats(first), as_floats(second), *(biases or ())
            layer._set_parameters(layer._masters.parameters_over(*(s.to(device, options.get("dtype")) for s in shards)))
        else:
            layer._weights.alias(first, second, biases)
        return layer

    @property
    def group(self) -> ProcessGroup | None:
        return self._sharding.group

    @property
    def dispatcher(self) -> str:
        """The transport's name. "auto" picks one in the first call."""
        return self._sharding.transport

    @property
    def placement(self) -> list[list[int]]:
        """The ids of each rank's experts."""
        return [list(experts) for experts in self._sharding.placement.experts_by_rank]

    @property
    def local_experts(self) -> list[int]:
        """The ids of the experts that this rank holds."""
        return list(self._sharding.local_experts)

    @property
    def weight_format(self) -> str:
        """The format that the experts multiply by. A load may change it from one format of FP8 to the other."""
        return self._config.weight_format

    @property
    def layout(self) -> str:
        return self._runner.layout

    @layout.setter
    def layout(self, value: str) -> None:
        self._runner.layout = value

    @property
    def workspace(self) -> Workspace:
        return self._runner.workspace

    @workspace.setter
    def workspace(self, value: Workspace) -> None:
        self._runner.workspace = check_workspace(value)

    @property
    def gradient_scale(self) -> float:
        return self._runner.gradient_scale

    @gradient_scale.setter
    def gradient_scale(self, value: float) -> None:
        self._runner.gradient_scale = _check_scale(value)

    @property
    def workspace_bytes(self) -> int:
        """What this layer reserves in its workspace."""
        return self._sharding.workspace_bytes

    def extra_repr(self) -> str:
        config = self._config
        sizes = f"hidden={config.hidden}, intermediate={config.intermediate}, top_k={config.top_k}"
        sizes += f", shared_intermediate={config.shared_intermediate}" if config.shared else ""
        is_plain = config.activation == SWIGLU and not config.bias
        sizes += "" if is_plain else f", activation={config.activation}, bias={config.bias}"
        sizes += "" if config.weight_format == "fp8" else f", weight_format={config.weight_format!r}"
        sizes += ", trainable=True" if self.trainable else ""
        return f"{len(self.local_experts)} of {config.num_experts} experts, {sizes}"

    def warmup(self) -> None:
        """Compiles the kernels, allocates the workspace and connects to the peers now, not in the first call."""
        self._runner.warm_up(self._local_masters())

    def check(self) -> None:
        """Waits for the device, and raises what it has recorded: a bad id, stale weights or a peer's failure."""
        if pipeline := self._runner.current_pipeline:
            if pipeline.device.type == "cuda":
                torch.cuda.synchronize(pipeline.device)
            if error := pipeline.take_error():
                raise error
        self._store.check(wait=True)

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        router_weights: Tensor,
        layout: str | None = None,
        *,
        shared_weights: Tensor | None = None,
    ) -> Tensor:
        """Each token's weighted sum over its experts.

        Args:
            x: [T, H].
            expert_ids: [T, k], int32 or int64. -1 contributes nothing; a repeated id counts each time.
            router_weights: [T, k].
            layout: Overrides the layer's.
            shared_weights: [T]. They multiply the shared expert's output, which is otherwise added as it is.

        Returns:
            [T, H], in x's dtype.
        """
        runner = self._runner
        if self._adapters:
            inputs = x, expert_ids, router_weights, shared_weights
            return call_adapted(runner, inputs, self._local_masters(), self._adapters)
        if self.trainable or torch.compiler.is_compiling() or is_tracked(x, router_weights, shared_weights):
            return call_operator(runner, (x, expert_ids, router_weights, shared_weights), self._local_masters(), layout)
        batch = Batch(x, expert_ids, router_weights, shared_weights, None, runner.is_masked(layout))
        return runner.run(batch, NO_MASTERS)[0]

    def start(
        self,
        x: Tensor,
        expert_ids: Tensor,
        router_weights: Tensor,
        layout: str | None = None,
        *,
        shared_weights: Tensor | None = None,
    ) -> PendingCall:
        """Sends the tokens on their way, and returns the rest of the call. Other work can run until its `finish()`.

        The inputs have to stay as they are until then. Module hooks do not run.
        """
        if self.trainable and self._forward_pre_hooks:
            raise RuntimeError("the layer has a forward hook, as from FSDP, which start() would skip; call the layer")
        batch, masters = Batch(x, expert_ids, router_weights, shared_weights), self._local_masters()
        self._store.check()
        self._store.before_forward(masters)
        return PendingCall(self._runner, batch, layout, masters)

    def expert_load(self, reset: bool = False) -> Tensor:
        """Each expert's rows on all ranks since the last reset or rebalance: int64 [E], on the CPU.

        All ranks call it together.
        """
        return rebalancing.expert_load(self._runner, reset)

    def rebalance(self, placement: Any = None) -> None:
        """Moves experts between the ranks, in place: captured graphs stay valid. All ranks call it, between calls.

        Each rank keeps its number of experts. By default the placement is planned for `expert_load()`.
        """
        if self.trainable:
            raise ValueError("the layer is trainable; only a serving layer, which has no optimiser state, rebalances")
        rebalancing.rebalance(self._runner, self._weights, placement, self._take_format)

    def _set_parameters(self, parameters: list[nn.Parameter]) -> None:
        for name, parameter in zip(self._masters.shapes, parameters, strict=True):
            setattr(self, name, parameter)

    def _local_masters(self) -> MasterTensors:
        if not self.trainable:
            return NO_MASTERS
        biases = (local(self.gate_up_bias), local(self.down_bias)) if self._config.bias else (None, None)
        return local(self.gate_up), local(self.down), *biases
