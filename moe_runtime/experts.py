"""The layer: dispatch, the experts' computation, combine."""

import contextlib
import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_dispatch.choice import Wanted
from moe_dispatch.courier import complete
from moe_kernels.checks import check_size, values_of
from moe_kernels.formats import Operand
from moe_kernels.gate import Gate
from moe_runtime import rebalancing
from moe_runtime.autograd.layer_operators import call_layer, new_handle
from moe_runtime.calls import ExpertCalls
from moe_runtime.masters import Masters, as_floats, check_training_options
from moe_runtime.pending import PendingCall
from moe_runtime.shared_expert import check_shared
from moe_runtime.torch_guards import is_tracked
from moe_runtime.transport import Transport, rank_and_size
from moe_runtime.weights import Biases, ExpertWeights, check_biases, check_weights
from moe_scheduling.config import LayerConfig
from moe_scheduling.workspace import Workspace, check_workspace


def _making_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A layer on the meta device joins an NCCL group on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Experts(ExpertCalls):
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
        gate: Replaces `silu(gate) * up`. Such a layer has no backward pass and no shared expert.
        bias: Both projections add a bias, with the same limits.
        timeout: Seconds to wait for a peer before raising `PeerError`.
        device: Where the weights live; "meta" allocates nothing until they are loaded.
        trainable: Hold master weights, as the parameters `gate_up` and `down`. On a mesh they are DTensors.
        cache_weights: Keep their FP8 copies until `refresh_weights()`. By default each pass makes its own.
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
        limits = top_k, max_tokens, max_decode_tokens
        self._config = LayerConfig(
            num_experts, hidden, intermediate, *limits, bool(batch_invariant), shared_intermediate, max_rows, gate, bias
        )
        check_training_options(self._config, trainable, cache_weights, dtype)
        self.trainable, self.gradient_scale, self._handle = trainable, gradient_scale, new_handle(self)
        self._transport = Transport(self._config, group, dispatcher, placement, timeout, trainable)
        self.layout = layout
        self.workspace = Workspace() if workspace is None else check_workspace(workspace)
        device = torch.empty(0, device=device).device
        self._transport.join(layout, device)
        self.workspace.reserve(self.workspace_bytes)
        if trainable:
            self._masters = Masters(self._config, self.local_experts, group, cache_weights)
            self.gate_up, self.down = self._masters.new_parameters(dtype, device)
            self.reset_parameters()
        else:
            self._weights = ExpertWeights(self._config, self.local_experts, device)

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
        gate_up, down = check_weights(gate_up, down, ["E"])
        check_biases(biases, down, options.setdefault("bias", biases is not None))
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
        if shared is not None and not values_of(shared[1]).is_meta and layer._device.type != "meta":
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
        gate_up, down = check_weights(gate_up, down, ["local experts"])
        check_biases(biases, down, options.setdefault("bias", biases is not None))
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
        check_weights(gate_up, down, [len(layer._store.experts)])
        if layer.trainable:
            shards = (as_floats(shard).to(dtype=options.get("dtype")) for shard in (gate_up, down))
            layer.gate_up, layer.down = layer._masters.parameters_over(*shards)
        else:
            layer._weights.alias(gate_up, down, biases)
        return layer

    @property
    def group(self) -> ProcessGroup | None:
        return self._transport.group

    @property
    def dispatcher(self) -> str:
        """The transport's name. "auto" picks one in the first call."""
        return self._transport.name

    @property
    def placement(self) -> list[list[int]]:
        """The ids of each rank's experts."""
        return [list(experts) for experts in self._transport.placement.experts_by_rank]

    @property
    def gradient_scale(self) -> float:
        return self._gradient_scale

    @gradient_scale.setter
    def gradient_scale(self, value: float) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"gradient_scale is {value!r}; it must be a finite number")
        self._gradient_scale = float(value)

    @property
    def workspace_bytes(self) -> int:
        """What this layer reserves in its workspace."""
        return self._transport.workspace_bytes

    def extra_repr(self) -> str:
        config = self._config
        sizes = f"hidden={config.hidden}, intermediate={config.intermediate}, top_k={config.top_k}"
        sizes += f", shared_intermediate={config.shared_intermediate}" if config.shared else ""
        sizes += "" if config.is_swiglu else f", gate={config.gate}, bias={config.bias}"
        sizes += ", trainable=True" if self.trainable else ""
        return f"{len(self.local_experts)} of {config.num_experts} experts, {sizes}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = new_handle(self)

    def warmup(self) -> None:
        """Compiles the kernels, allocates the workspace and connects to the peers now, not in the first call."""
        complete(self._exchange(self._no_tokens(masked=True), self._local_masters()))

    def check(self) -> None:
        """Waits for the device, and raises what it has recorded: a bad id, or a peer's refusal or silence."""
        if courier := self._transport.courier:
            if courier.device.type == "cuda":
                torch.cuda.synchronize(courier.device)
            if error := courier.take_error():
                raise error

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
        inputs = x, expert_ids, router_weights, shared_weights
        if self.trainable or torch.compiler.is_compiling() or is_tracked(x, router_weights, shared_weights):
            return call_layer(self, inputs, layout)
        return self._run(inputs, layout)[0]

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
        return PendingCall(self, (x, expert_ids, router_weights, shared_weights), layout)

    def expert_load(self, reset: bool = False) -> Tensor:
        """Each expert's rows on all ranks since the last reset or rebalance: int64 [E], on the CPU.

        All ranks call it together.
        """
        return rebalancing.expert_load(self._transport, self._courier(), reset)

    def rebalance(self, placement: Any = None) -> None:
        """Moves experts between the ranks, in place: captured graphs stay valid. All ranks call it, between calls.

        Each rank keeps its number of slots. By default the placement is planned for `expert_load()`.
        """
        if self.trainable:
            raise ValueError("the layer is trainable; only a serving layer, which has no optimiser state, rebalances")
        rebalancing.rebalance(self._transport, self._courier(), self._weights, placement)
