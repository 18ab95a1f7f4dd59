"""The part of `Experts` that runs a call: it picks the path, and sees that an error leaves no rank waiting."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.courier import Batch, Courier, Steps, complete
from moe_dispatch.link import PeerError
from moe_kernels.backend import training_kernels_for
from moe_runtime import exchange
from moe_runtime.autograd import exchange as training_exchange
from moe_runtime.autograd.rows import Target
from moe_runtime.storage import ExpertStorage
from moe_scheduling.config import is_masked
from moe_scheduling.kept import Kept
from moe_scheduling.workspace import Workspace

Results = tuple[Tensor, Kept | None]


class ExpertCalls(ExpertStorage):
    layout: str
    workspace: Workspace
    _gradient_scale = 1.0

    def _run(
        self, inputs: tuple[Any, ...], layout: str | None, masters: tuple[Tensor, ...] = (), keeps: bool = False
    ) -> Results:
        masked, key = self._is_masked(layout, keeps), None
        if not self.trainable:
            weights: Any = self._modules["_weights"]  # as an attribute it would take a microsecond
            courier, given = self._courier(weights.device), inputs[:3] if inputs[3] is None else inputs
            key = exchange.key_of(given, courier.replay_key(masked), weights)
            if (out := exchange.replay(key, given, courier.device, self.workspace)) is not None:
                return out, None
        batch = Batch(inputs[0], inputs[1], inputs[2], masked, shared_weights=inputs[3], keeps=keeps)
        return complete(self._steps(batch, masters, key))

    def _is_masked(self, layout: str | None, keeps: bool) -> bool:
        return is_masked(self.layout if layout is None else layout) and not keeps

    def _steps(self, batch: Batch, masters: tuple[Tensor, ...], key: Hashable = None) -> Steps[Results]:
        courier = self._courier()
        try:
            exchange.check_batch(batch, courier, self._store)
        except (TypeError, ValueError) as error:
            if not self._transport.has_peers:
                raise
            refusal = self._no_tokens(batch.masked, refused=True)  # the peers are waiting for this rank
            refusal.overlapped = batch.overlapped
            with contextlib.suppress(PeerError):
                yield from self._exchange(refusal, masters)
            raise error
        # An error from an earlier call is raised after this one's exchange, for the same reason.
        recorded = courier.take_error()
        result = yield from self._exchange(batch, masters, key)
        if failure := recorded or (None if batch.x.is_cuda else courier.take_error()):
            raise failure
        return result

    def _exchange(self, batch: Batch, masters: tuple[Tensor, ...], key: Hashable = None) -> Steps[Results]:
        courier, weights = self._courier(), self._operands(masters)
        if not batch.keeps:
            return (yield from exchange.run(batch, courier, weights, self.workspace, key)), None
        out = batch.x.new_empty(batch.x.shape)
        kept, more = yield from training_exchange.forward(batch, courier, weights, out)
        if more:  # a peer without gradients runs in chunks
            yield from self._exchange(self._no_tokens(), masters)
        return out, kept

    def _repeat(self, inputs: tuple[Any, ...]) -> Kept:
        """What an earlier call on these inputs would have kept."""
        if not self._config.is_swiglu:
            raise RuntimeError("the layer has a gate or biases; such experts serve, and have no backward pass")
        training_kernels_for(self._device)
        batch = Batch(inputs[0], inputs[1], inputs[2], shared_weights=inputs[3], keeps=True)
        return complete(training_exchange.forward(batch, self._courier(), self._operands(()), None))[0]

    def _run_backward(
        self, gradient: Tensor, kept: Kept, masters: tuple[Tensor, ...], wants_x: bool, targets: Sequence[Target | None]
    ) -> tuple[Tensor, Tensor]:
        parts = self._courier(), self._operands(masters)
        return training_exchange.backward(gradient, kept, *parts, wants_x, targets, self._gradient_scale)

    def _courier(self, device: torch.device | None = None) -> Courier:
        device = device or self._device
        if device.type == "meta":
            raise ValueError("the layer is on the meta device; load its weights with load_weights or load_expert")
        if self.trainable:
            training_kernels_for(device)  # compiles now, never inside an exchange
        return self._transport.on(device)

    def _no_tokens(self, masked: bool = False, refused: bool = False) -> Batch:
        x = torch.empty(0, self._config.hidden, dtype=torch.bfloat16, device=self._device)
        return Batch(x, x.new_empty(0, 1, dtype=torch.int32), x.new_empty(0, 1), masked, refused=refused)
