"""The layer: dispatch, the experts' computation, combine."""

import contextlib
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_dispatch.interface import Batch, Dispatcher
from moe_dispatch.link import PeerError
from moe_kernels.checks import check_size, values_of
from moe_runtime import exchange
from moe_runtime.mlp import Operand
from moe_runtime.shared_expert import check_shared, pieces_of
from moe_runtime.torch_guards import forward_only, not_compiled
from moe_runtime.transport import Transport, rank_and_size
from moe_runtime.weights import ExpertWeights, check_weights, select
from moe_scheduling.config import LayerConfig, is_masked
from moe_scheduling.workspace import Workspace, check_workspace


class Experts(nn.Module):
    """The experts of one MoE layer, spread over the ranks of a group.

    With a group, every rank builds its layers, warms them up and calls them in the same order and layout.

    Args:
        num_experts, hidden, intermediate: E, H and I, for the whole layer.
        group: A torch.distributed group; None is one rank.
        top_k: The most slots that a token has.
        max_tokens: The most tokens that one rank sends at once. A larger call runs in chunks.
        max_decode_tokens: The most tokens that one rank of a group brings to a masked call.
        layout: "contiguous" exchanges exact sizes, for which the host waits. "masked" exchanges fixed sizes and
            captures in a CUDA graph. "auto" is "contiguous". One rank never waits, in either.
        dispatcher: "local", "collective", or "auto" for whichever the group needs.
        placement: A list of expert ids for each rank. By default each rank has an even, consecutive share.
        workspace: Scratch memory, best shared by all of a model's layers.
        batch_invariant: Give a token the same bits for any batch, rank count and placement, on the CPU too.
        shared_intermediate: The width of a shared expert, which every token visits on its own rank; 0 is none.
        timeout: Seconds to wait for a peer before raising `PeerError`.
        device: Where the weights live; "meta" allocates nothing until they are loaded.
    """

    def __init__(
        self,
        num_experts: int,
        hidden: int,
        intermediate: int,
        group: ProcessGroup | None = None,
        *,
        top_k: int = 8,
        max_tokens: int = 8192,
        max_decode_tokens: int = 128,
        layout: str = "auto",
        dispatcher: str = "auto",
        placement: Any = None,
        workspace: Workspace | None = None,
        batch_invariant: bool = False,
        shared_intermediate: int = 0,
        timeout: float = 300.0,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        limits = top_k, max_tokens, max_decode_tokens
        self._config = LayerConfig(
            num_experts, hidden, intermediate, *limits, bool(batch_invariant), shared_intermediate
        )
        self._transport = Transport(self._config, group, dispatcher, placement, timeout)
        self.layout = layout
        self.workspace = Workspace() if workspace is None else check_workspace(workspace)
        device = torch.empty(0, device=device).device
        self._transport.join(layout, device)
        self.workspace.reserve(self.workspace_bytes)
        self._weights = ExpertWeights(self._config, self._transport.local_experts, device)

    @classmethod
    def from_weights(
        cls,
        gate_up: Operand,
        down: Operand,
        group: ProcessGroup | None = None,
        *,
        shared: tuple[Operand, Operand] | None = None,
        **options: Any,
    ) -> Self:
        """A layer with a copy of this rank's share of gate_up [E, 2I, H] (gate rows first) and down [E, H, I].

        Each is a float tensor, or (values, scales) in 128x128 blocks, which are kept bit for bit.
        `shared` is a shared expert's gate_up [2W, H] and down [H, W].
        """
        gate_up, down = check_weights(gate_up, down, ["E"])
        values = values_of(down)
        experts, hidden, intermediate = values.shape
        if shared is not None:
            if not isinstance(shared, tuple | list) or len(shared) != 2:
                raise TypeError(f"shared has type {type(shared).__name__}; it must be a (gate_up, down) pair or None")
            shared = check_shared(*shared, hidden, intermediate, options.get("shared_intermediate"))
            options["shared_intermediate"] = values_of(shared[1]).shape[1]
        layer = cls(experts, hidden, intermediate, group, **{"device": values.device, **options})
        if not values.is_meta:
            layer.load_weights(gate_up, down)
            if shared is not None:
                layer.load_shared(*shared)
        return layer

    @classmethod
    def from_local(
        cls,
        gate_up: Operand,
        down: Operand,
        group: ProcessGroup | None = None,
        *,
        num_experts: int | None = None,
        **options: Any,
    ) -> Self:
        """A layer on this rank's shards, in the order of `local_experts`. (values, scales) pairs are not copied.

        `num_experts` is needed where the ranks' shards differ in size. With `shared_intermediate` the shards end
        with the shared expert, cut into experts of the others' size.
        """
        gate_up, down = check_weights(gate_up, down, ["local experts"])
        device = values_of(gate_up).device
        if values_of(down).device != device:
            raise ValueError(f"down is on {values_of(down).device}; it must be on {device}, as gate_up is")
        if "device" in options:
            raise TypeError("from_local takes no device; the layer lives where its shards are")
        count, hidden, intermediate = values_of(down).shape
        if num_experts is None:
            check_size("shared_intermediate", width := options.get("shared_intermediate", 0), least=0)
            num_experts = (count - -(-width // max(intermediate, 1))) * rank_and_size(group)[1]
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            layer = cls(num_experts, hidden, intermediate, group, device="meta", **options)
        check_weights(gate_up, down, [len(layer._weights.experts)])
        layer._weights.alias(gate_up, down)
        return layer

    @property
    def local_experts(self) -> list[int]:
        """The ids of the experts that this rank holds."""
        return list(self._transport.local_experts)

    @property
    def workspace_bytes(self) -> int:
        """What this layer reserves in its workspace."""
        return self._transport.workspace_bytes

    def extra_repr(self) -> str:
        config = self._config
        sizes = f"hidden={config.hidden}, intermediate={config.intermediate}, top_k={config.top_k}"
        sizes += f", shared_intermediate={config.shared_intermediate}" if config.shared else ""
        return f"{len(self.local_experts)} of {config.num_experts} experts, {sizes}"

    def load_weights(self, gate_up: Operand, down: Operand) -> None:
        """Loads all experts' weights, or just this rank's, in place: captured graphs stay valid."""
        local, total = self.local_experts, self._config.num_experts
        gate_up, down = self._prepare_load(gate_up, down, *dict.fromkeys([(total,), (len(local),)]))
        for index, source in enumerate(local if len(values_of(down)) == total else range(len(local))):
            self._weights.load(index, select(gate_up, source), select(down, source))

    def load_expert(self, expert: int, gate_up: Operand, down: Operand) -> None:
        """Loads one expert's gate_up [2I, H] and down [H, I] in place. Another rank's expert is passed over."""
        check_size("expert", expert, least=0)
        if expert >= self._config.num_experts:
            raise ValueError(f"expert is {expert}; it must be from 0 to {self._config.num_experts - 1}")
        gate_up, down = self._prepare_load(gate_up, down, ())
        if expert in self.local_experts:
            self._weights.load(self.local_experts.index(expert), gate_up, down)

    def load_shared(self, gate_up: Operand, down: Operand) -> None:
        """Loads the shared expert's gate_up [2W, H] and down [H, W] in place, on every rank."""
        sizes = self._config
        if not sizes.shared:
            raise ValueError("the layer has no shared expert; build it with shared_intermediate")
        pair = check_shared(gate_up, down, sizes.hidden, sizes.intermediate, sizes.shared_intermediate)
        gate_up, down = self._prepare_load(*pieces_of(*pair, sizes.intermediate), (sizes.shared,))
        for piece in range(sizes.shared):
            self._weights.load(len(self.local_experts) + piece, select(gate_up, piece), select(down, piece))

    def _prepare_load(self, gate_up: Any, down: Any, *leads: tuple[int, ...]) -> tuple[Operand, Operand]:
        """Checks the weights, and moves a layer from the meta device to theirs."""
        sizes = self._config
        pair = check_weights(gate_up, down, *leads, hidden=sizes.hidden, intermediate=sizes.intermediate)
        if any(values_of(operand).is_meta for operand in pair):
            raise ValueError("gate_up or down is on the meta device; both must hold data")
        if self._weights.device.type == "meta":
            self.to_empty(device=values_of(pair[1]).device)
        return pair

    def warmup(self) -> None:
        """Compiles the kernels, allocates the workspace and connects to the peers now, not in the first call."""
        exchange.run(self._no_tokens(masked=True), self._dispatcher(), self._weights, self.workspace)

    def check(self) -> None:
        """Waits for the device, and raises what it has recorded: a bad id, or a peer's refusal or silence."""
        if dispatcher := self._transport.dispatcher:
            if dispatcher.device.type == "cuda":
                torch.cuda.synchronize(dispatcher.device)
            if error := dispatcher.take_error():
                raise error

    @not_compiled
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
        masked = is_masked(self.layout if layout is None else layout)
        weights: Any = self._modules["_weights"]  # as an attribute it would take a microsecond
        has_peers = self._transport.has_peers
        dispatcher = self._dispatcher(weights)
        inputs = (x, expert_ids, router_weights, *(() if shared_weights is None else (shared_weights,)))
        # A recorded error takes the full path, which raises it.
        key = None if has_peers or dispatcher.has_fault() else exchange.key_of(inputs, dispatcher, weights)
        if (out := exchange.replay(key, inputs, dispatcher.device, self.workspace)) is not None:
            return forward_only(out, *inputs)

        batch = Batch(x, expert_ids, router_weights, masked, shared_weights=shared_weights)
        try:
            exchange.check_batch(batch, dispatcher, weights, has_peers)
        except (TypeError, ValueError):
            if has_peers:  # they are waiting for this rank
                with contextlib.suppress(PeerError):
                    exchange.run(self._no_tokens(masked, refused=True), dispatcher, weights, self.workspace)
            raise
        # An error from an earlier call is raised after this one's exchange, for the same reason.
        recorded = dispatcher.take_error()
        out = exchange.run(batch, dispatcher, weights, self.workspace, key)
        if error := recorded or (None if x.is_cuda else dispatcher.take_error()):
            raise error
        return forward_only(out, *inputs)

    def _dispatcher(self, weights: ExpertWeights | None = None) -> Dispatcher:
        device = (self._weights if weights is None else weights).device
        if device.type == "meta":
            raise ValueError("the layer is on the meta device; load its weights with load_weights or load_expert")
        return self._transport.on(device)

    def _no_tokens(self, masked: bool = False, refused: bool = False) -> Batch:
        x = torch.empty(0, self._config.hidden, dtype=torch.bfloat16, device=self._weights.device)
        return Batch(x, x.new_empty(0, 1, dtype=torch.int32), x.new_empty(0, 1), masked, refused=refused)
