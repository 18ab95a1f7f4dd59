"""The layer: dispatch, the experts' computation, combine."""

import contextlib
import itertools
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_dispatch.interface import Batch, Dispatcher, bad_id_error
from moe_dispatch.link import PeerError
from moe_kernels.checks import check_size, check_tensor, values_of
from moe_kernels.formats import FLOATS, INTEGERS
from moe_runtime.mlp import Operand, run_experts
from moe_runtime.torch_guards import forward_only, not_compiled
from moe_runtime.transport import Transport, rank_and_size
from moe_runtime.weights import ExpertWeights, check_weights, select
from moe_scheduling.config import LayerConfig, is_masked
from moe_scheduling.workspace import Workspace, check_workspace


class Experts(nn.Module):
    """The routed experts of one MoE layer, spread over the ranks of a group.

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
        timeout: float = 300.0,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        limits = top_k, max_tokens, max_decode_tokens
        self._config = LayerConfig(num_experts, hidden, intermediate, *limits, bool(batch_invariant))
        self._transport = Transport(self._config, group, dispatcher, placement, timeout)
        self.layout = layout
        self.workspace = Workspace() if workspace is None else check_workspace(workspace)
        device = torch.empty(0, device=device).device
        self._transport.join(layout, device)
        self.workspace.reserve(self.workspace_bytes)
        self._weights = ExpertWeights(self._config, self._transport.local_experts, device)

    @classmethod
    def from_weights(cls, gate_up: Operand, down: Operand, group: ProcessGroup | None = None, **options: Any) -> Self:
        """A layer with a copy of this rank's share of gate_up [E, 2I, H] (gate rows first) and down [E, H, I].

        Each is a float tensor, or (values, scales) in 128x128 blocks, which are kept bit for bit.
        """
        gate_up, down = check_weights(gate_up, down, ["E"])
        values = values_of(down)
        experts, hidden, intermediate = values.shape
        layer = cls(experts, hidden, intermediate, group, **{"device": values.device, **options})
        if not values.is_meta:
            layer.load_weights(gate_up, down)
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

        `num_experts` is needed where the ranks' shards differ in size.
        """
        gate_up, down = check_weights(gate_up, down, ["local experts"])
        device = values_of(gate_up).device
        if values_of(down).device != device:
            raise ValueError(f"down is on {values_of(down).device}; it must be on {device}, as gate_up is")
        if "device" in options:
            raise TypeError("from_local takes no device; the layer lives where its shards are")
        count, hidden, intermediate = values_of(down).shape
        if num_experts is None:
            num_experts = count * rank_and_size(group)[1]
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            layer = cls(num_experts, hidden, intermediate, group, device="meta", **options)
        check_weights(gate_up, down, [len(layer.local_experts)])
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
        self._run(self._dispatcher(), self._no_tokens(masked=True))

    def check(self) -> None:
        """Waits for the device, and raises what it has recorded: a bad id, or a peer's refusal or silence."""
        if dispatcher := self._transport.dispatcher:
            if dispatcher.device.type == "cuda":
                torch.cuda.synchronize(dispatcher.device)
            if error := dispatcher.take_error():
                raise error

    @not_compiled
    def forward(self, x: Tensor, expert_ids: Tensor, router_weights: Tensor, layout: str | None = None) -> Tensor:
        """Each token's weighted sum over its experts.

        Args:
            x: [T, H].
            expert_ids: [T, k], int32 or int64. -1 contributes nothing; a repeated id counts each time.
            router_weights: [T, k].
            layout: Overrides the layer's.

        Returns:
            [T, H], in x's dtype.
        """
        masked = is_masked(self.layout if layout is None else layout)
        dispatcher = self._dispatcher()
        try:
            self._check_call(dispatcher, x, expert_ids, router_weights, masked)
        except (TypeError, ValueError):
            if self._transport.has_peers:  # they are waiting for this rank
                with contextlib.suppress(PeerError):
                    self._run(dispatcher, self._no_tokens(masked, refused=True))
            raise
        # An error from an earlier call is raised after this one's exchange, for the same reason.
        recorded = dispatcher.take_error()
        out = self._run(dispatcher, Batch(x, expert_ids, router_weights, masked))
        if error := recorded or (None if x.is_cuda else dispatcher.take_error()):
            raise error
        return forward_only(out, x, router_weights)

    def _dispatcher(self) -> Dispatcher:
        if self._weights.device.type == "meta":
            raise ValueError("the layer is on the meta device; load its weights with load_weights or load_expert")
        return self._transport.on(self._weights.device)

    def _no_tokens(self, masked: bool = False, refused: bool = False) -> Batch:
        x = torch.empty(0, self._config.hidden, dtype=torch.bfloat16, device=self._weights.device)
        return Batch(x, x.new_empty(0, 1, dtype=torch.int32), x.new_empty(0, 1), masked, refused=refused)

    def _check_call(self, dispatcher: Dispatcher, x: Any, ids: Any, weights: Any, masked: bool) -> None:
        config, device = self._config, dispatcher.device
        if missing := self._weights.missing:
            raise ValueError(f"experts {sorted(missing)} have no weights; load them with load_weights or load_expert")
        check_tensor("x", x, FLOATS, ("T", config.hidden), device=device)
        check_tensor("expert_ids", ids, INTEGERS, (len(x), "k"), device=device)
        check_tensor("router_weights", weights, FLOATS, ids.shape, device=device)
        if ids.shape[1] > config.top_k:
            raise ValueError(f"expert_ids has {ids.shape[1]} slots a token; top_k allows {config.top_k}")
        if not x.is_cuda and len(wrong := ids[(ids < -1) | (ids >= config.num_experts)]):
            raise bad_id_error(int(wrong[0]), config.num_experts)
        if not self._transport.has_peers:
            return
        if masked and len(x) > config.max_decode_tokens:
            raise ValueError(
                f"x has {len(x)} tokens; max_decode_tokens allows a masked call {config.max_decode_tokens}"
            )
        if not masked and x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("layout is 'contiguous' in a CUDA graph's capture; with a group it must be 'masked'")

    @torch.no_grad()
    def _run(self, dispatcher: Dispatcher, whole: Batch) -> Tensor:
        out = whole.x.new_empty(whole.x.shape)
        gate_up, down = self._weights.operands()
        limit = dispatcher.token_limit(whole.masked)
        for start in itertools.count(0, limit):
            batch, target = whole, out
            if start or len(out) > limit:
                x, ids, weights, target = (t[start : start + limit] for t in (whole.x, whole.ids, whole.weights, out))
                batch = Batch(x, ids, weights, whole.masked, more=start + limit < len(out))
            with self.workspace._lease(dispatcher.device) as arena:
                got = dispatcher.dispatch(batch, arena)
                y = arena.rows(got.rows[0].shape, torch.bfloat16)
                run_experts(
                    got.rows, gate_up, down, got.counts, got.row_weights, y, arena, self._config.batch_invariant
                )
                dispatcher.combine(y, got, target, arena)
            if not got.more:
                break
        return out
