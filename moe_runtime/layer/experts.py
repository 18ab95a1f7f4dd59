"""The layer: dispatch, the experts' computation, combine."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_dispatch.choice import Wanted
from moe_kernels.activations import Activation, Gate, activation_of
from moe_kernels.checks import check_choice, check_size, is_tracked, values_of
from moe_kernels.formats import FLOATS, Operand
from moe_runtime.layer import rebalancing, wrappers
from moe_runtime.layer.masters import Masters, as_floats, check_training_options, local
from moe_runtime.layer.module import LayerModule
from moe_runtime.layer.operators import call_operator
from moe_runtime.layer.pending import PendingCall
from moe_runtime.layer.runner import Runner
from moe_runtime.layer.sharding import Sharding, rank_and_size
from moe_runtime.layer.shared_expert import check_shared, pieces_of
from moe_runtime.layer.store import Biases, Exported, MasterPair
from moe_runtime.layer.weights import Fp8Store, check_biases, check_weights, select
from moe_runtime.mlp.pipeline import Batch
from moe_scheduling.config import LayerConfig
from moe_scheduling.workspace import Workspace, check_workspace

_NO_MASTERS = None, None


def _activation(activation: Any, gate: Any) -> Activation:
    """`gate=g` is another way to say `activation=g`."""
    if not isinstance(gate, Gate | None):
        raise TypeError(f"gate has type {type(gate).__name__}; it must be a Gate or None")
    if gate is not None and activation not in ("swiglu", gate):
        raise ValueError(f"activation is {activation!r} and gate is {gate!r}; give only one of them")
    return activation_of(gate or activation)


def _halves(options: dict[str, Any]) -> int:
    return _activation(options.get("activation", "swiglu"), options.get("gate")).halves


def _check_scale(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"gradient_scale is {value!r}; it must be a finite number")
    return float(value)


def _making_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A layer on the meta device joins an NCCL group on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Experts(LayerModule):
    """The experts of one MoE layer, spread over the ranks of a group.

    With a group, every rank builds its layers, warms them up and calls them in the same order and layout.

    Args:
        num_experts, hidden, intermediate: E, H and I, for the whole layer.
        group: A torch.distributed group, or a mesh of one axis; None is one rank.
        top_k: The most slots that a token has.
        max_tokens: The most tokens that one rank sends at once. A larger call runs in chunks.
        max_decode_tokens: The most tokens that one rank of a group brings to a masked call.
        max_rows: Over "peer", the most rows that one rank's experts get in a contiguous call, which then never waits.
        layout: "contiguous" takes the memory that a call needs, for which the host waits. "masked" takes a fixed
            size and captures in a CUDA graph. "auto" is "contiguous". One rank never waits, in either.
        dispatcher: "local", "collective", "peer", "deepep", "deepep-low-latency", "deepep-elastic", a subclass of
            `Dispatcher`, or "auto" to pick by where the ranks are.
        placement: A list of expert ids for each rank. By default each rank has an even, consecutive share. For
            serving, an expert may be on several ranks, which take turns with its tokens.
        workspace: Scratch memory, best shared by all of a model's layers.
        batch_invariant: Give a token the same bits for any batch, rank count and placement, on the CPU too.
        shared_intermediate: The width of a shared expert, which every token visits on its own rank; 0 is none.
        activation: "swiglu", "geglu", "geglu_tanh", a `Gate`, or "relu2", which has no gate: `gate_up` is [E, I, H].
            A layer with another than plain "swiglu" has no backward pass and no shared expert.
        gate: The same as `activation`, for a `Gate`.
        bias: Both projections add a bias, with the same limits.
        timeout: Seconds to wait for a peer before raising `PeerError`.
        device: Where the weights live; "meta" allocates nothing until they are loaded.
        trainable: Hold master weights, as the parameters `gate_up` and `down`. On a mesh they are DTensors.
        cache_weights: Keep their FP8 copies until they change. By default each pass makes its own.
        dtype: The master weights' type: by default that of the given weights, or torch's.
        gradient_scale: Multiplies their gradients, which are otherwise those of the sum of the ranks' losses.
    """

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
            self.gate_up, self.down = self._masters.new_parameters(dtype, device)
        else:
            self._weights = Fp8Store(config, self.local_experts, device)
        self._runner = Runner(config, self._sharding, self._masters if trainable else self._weights, workspace, layout)
        self.gradient_scale = gradient_scale
        self.reset_parameters()
        wrappers.guard(self)

    @classmethod
    def from_weights(
        cls,
        gate_up: Operand,
        down: Operand,
        group: ProcessGroup | DeviceMesh | None = None,
        *,
        shared: tuple[Operand, Operand] | None = None,
        biases: Biases | None = None,
        **options: Any,
    ) -> Self:
        """A layer with a copy of this rank's share of gate_up [E, 2I, H] (gate rows first) and down [E, H, I].

        Each is a float tensor, or (values, scales) in 128x128 blocks, which are kept bit for bit.
        `shared` is a shared expert's gate_up [2W, H] and down [H, W]. `biases` are [E, 2I] and [E, H].
        """
        gate_up, down = check_weights(gate_up, down, _halves(options), ["E"])
        check_biases(biases, down, _halves(options), options.setdefault("bias", biases is not None))
        values = values_of(down)
        experts, hidden, intermediate = values.shape
        if shared is not None:
            if not isinstance(shared, tuple | list) or len(shared) != 2:
                raise TypeError(f"shared has type {type(shared).__name__}; it must be a (gate_up, down) pair or None")
            shared = check_shared(*shared, hidden, intermediate, options.get("shared_intermediate"))
            options["shared_intermediate"] = values_of(shared[1]).shape[1]
        device = torch.empty(0, device=options.pop("device", values.device)).device
        if options.get("trainable") and options.get("dtype") is None:
            options["dtype"] = down.dtype if isinstance(down, Tensor) else torch.float32
        with _making_current(device):
            layer = cls(experts, hidden, intermediate, group, device=device if values.is_meta else "meta", **options)
        if not values.is_meta and device.type != "meta":
            layer._leave_meta(device)
        if not values.is_meta:
            layer.load_weights(gate_up, down, biases)
        if shared is not None and not values_of(shared[1]).is_meta and layer._store.device.type != "meta":
            layer.load_shared(*shared)
        return layer

    @classmethod
    def from_local(
        cls,
        gate_up: Operand,
        down: Operand,
        group: ProcessGroup | DeviceMesh | None = None,
        *,
        num_experts: int | None = None,
        biases: Biases | None = None,
        **options: Any,
    ) -> Self:
        """A layer on this rank's shards, in the order of `local_experts`. (values, scales) pairs are not copied,
        and nor are float tensors that become master weights.

        `num_experts` is needed where the ranks' shards differ in size or hold replicas. With `shared_intermediate`
        the shards end with the shared expert, cut into experts of the others' size.
        """
        gate_up, down = check_weights(gate_up, down, _halves(options), ["local experts"])
        check_biases(biases, down, _halves(options), options.setdefault("bias", biases is not None))
        device = values_of(gate_up).device
        if values_of(down).device != device:
            raise ValueError(f"down is on {values_of(down).device}; it must be on {device}, as gate_up is")
        if "device" in options:
            raise TypeError("from_local takes no device; the layer lives where its shards are")
        count, hidden, intermediate = values_of(down).shape
        if num_experts is None:
            check_size("shared_intermediate", width := options.get("shared_intermediate", 0), least=0)
            num_experts = (count - -(-width // max(intermediate, 1))) * rank_and_size(group)[1]
        with _making_current(device):
            layer = cls(num_experts, hidden, intermediate, group, device="meta", **options)
        check_weights(gate_up, down, _halves(options), [len(layer._store.experts)])
        if layer.trainable:
            shards = (as_floats(shard).to(dtype=options.get("dtype")) for shard in (gate_up, down))
            layer.gate_up, layer.down = layer._masters.parameters_over(*shards)
        else:
            layer._weights.alias(gate_up, down, biases)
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
        sizes += "" if config.is_fused else f", activation={config.activation}, bias={config.bias}"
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
        if self.trainable or torch.compiler.is_compiling() or is_tracked(x, router_weights, shared_weights):
            return call_operator(runner, (x, expert_ids, router_weights, shared_weights), self._local_masters(), layout)
        batch = Batch(x, expert_ids, router_weights, shared_weights, None, runner.is_masked(layout))
        return runner.run(batch, _NO_MASTERS)[0]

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
        rebalancing.rebalance(self._runner, self._weights, placement)

    def load_weights(self, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        """Loads all experts' weights, or just this rank's, in place: captured graphs stay valid."""
        own, total = self.local_experts, self._config.num_experts
        gate_up, down = self._prepare_load(gate_up, down, biases, *dict.fromkeys([(total,), (len(own),)]))
        self._store.missing.update(own)  # a load that fails half-way must not leave a mix that serves
        for index, source in enumerate(own if len(values_of(down)) == total else range(len(own))):
            own_biases = None if biases is None else (biases[0][source], biases[1][source])
            self._store.load(index, select(gate_up, source), select(down, source), own_biases)
        self._store.finish_load()

    def load_expert(self, expert: int, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        """Loads one expert's gate_up [2I, H] and down [H, I] in place. Another rank's expert is passed over."""
        check_size("expert", expert, least=0)
        if expert >= self._config.num_experts:
            raise ValueError(f"expert is {expert}; it must be from 0 to {self._config.num_experts - 1}")
        gate_up, down = self._prepare_load(gate_up, down, biases, ())
        if expert in self.local_experts:
            self._store.missing.add(expert)
            self._store.load(self.local_experts.index(expert), gate_up, down, biases)
            self._store.finish_load()

    def load_shared(self, gate_up: Operand, down: Operand) -> None:
        """Loads the shared expert's gate_up [2W, H] and down [H, W] in place, on every rank."""
        sizes = self._config
        if not sizes.shared:
            raise ValueError("the layer has no shared expert; build it with shared_intermediate")
        pair = check_shared(gate_up, down, sizes.hidden, sizes.intermediate, sizes.shared_intermediate)
        gate_up, down = self._prepare_load(*pieces_of(*pair, sizes.intermediate), None, (sizes.shared,))
        self._store.missing.update(self._store.shared)
        for piece in range(sizes.shared):
            self._store.load(len(self.local_experts) + piece, select(gate_up, piece), select(down, piece))

    def export_weights(self, dtype: torch.dtype | None = None) -> Iterator[Exported]:
        """This rank's experts in FP8, one by one, each as the arguments of another layer's `load_expert`.

        Master weights are first cast to `dtype`, as FSDP2's `param_dtype` does. Under FSDP2 all ranks call it together.
        """
        check_choice("dtype", dtype, (None, *FLOATS))
        if self._store.device.type == "meta" or self._store.missing:
            raise ValueError("the layer lacks weights; load them with load_weights or load_expert")
        return map(self._store.exporter(dtype), self.local_experts)

    def reset_parameters(self) -> None:
        """Draws new master weights. With the same torch seed an expert gets the same on any number of ranks."""
        if self.trainable:
            self._masters.reset()

    def refresh_weights(self) -> None:
        """With `cache_weights`, quantises the master weights anew, in place. Needed after a write to `.data`."""
        if self.trainable:
            self._masters.refresh()

    def accumulate_into(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        """Makes backward passes add the weights' gradients to these FP32 buffers, and leave `.grad` alone.

        They are shaped as this rank's master weights. Twice None ends it.
        """
        if not self.trainable:
            raise ValueError("the layer has no master weights; build it with trainable=True")
        self._masters.accumulate_into((gate_up, down))

    def _prepare_load(self, gate_up: Any, down: Any, biases: Any, *leads: tuple[int, ...]) -> tuple[Operand, Operand]:
        """Checks the weights, and moves a layer from the meta device to theirs."""
        sizes, halves = self._config, self._config.activation.halves
        pair = check_weights(gate_up, down, halves, *leads, hidden=sizes.hidden, intermediate=sizes.intermediate)
        check_biases(biases, pair[1], halves, sizes.bias)
        if any(values_of(operand).is_meta for operand in pair):
            raise ValueError("gate_up or down is on the meta device; both must hold data")
        if self._store.device.type == "meta":
            self._leave_meta(values_of(pair[1]).device)
        return pair

    @torch.inference_mode(False)
    def _leave_meta(self, device: torch.device) -> None:
        self.to_empty(device=device)
        self._store.missing = set(self._store.experts)

    def _local_masters(self) -> MasterPair:
        return (local(self.gate_up), local(self.down)) if self.trainable else _NO_MASTERS
