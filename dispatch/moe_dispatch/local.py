"""One rank that holds every expert: dispatch is a permutation."""

import torch
from torch import Tensor

from moe_dispatch.courier import Backward, Batch, Courier, Dispatched, Forward, Steps, experts_bytes
from moe_kernels.formats import Slots
from moe_scheduling.arena import Arena
from moe_scheduling.config import LayerConfig
from moe_scheduling.kept import Kept
from moe_scheduling.passes import WarmPasses
from moe_scheduling.placement import Placement


def _token_limit(config: LayerConfig) -> int:
    return max(config.max_tokens, config.max_decode_tokens)


class LocalCourier(Courier):
    name = "local"

    def __init__(self, config: LayerConfig, placement: Placement, device: torch.device) -> None:
        super().__init__(config, config.num_experts, device)
        (order,) = placement.experts_by_rank
        self._reordering = None if order == sorted(order) else torch.tensor(order, device=device).argsort().int()
        self.warm_passes = WarmPasses(device)

    @staticmethod
    def workspace_bytes(config: LayerConfig) -> int:
        tokens = _token_limit(config)
        return experts_bytes(tokens, tokens * config.slots, config)

    def token_limit(self, masked: bool) -> int:
        return _token_limit(self.config)

    def exchange(self, batch: Batch, arena: Arena, compute: Forward, out: Tensor | None) -> Steps[Dispatched]:
        ids, kept = batch.ids, batch.kept
        if self._reordering is not None:
            ids = self.kernels.look_up(ids, self._reordering, self._bad_id.word)
        slots = Slots(ids, batch.weights, self.config.shared, batch.shared_weights)
        tokens, each = ids.shape[0], ids.shape[1] + slots.shared
        if kept is None:
            gathers = tokens < tokens * each and self._gathers(tokens * each)
            layout = self._new_layout(tokens * each, arena.quantized(batch.x.shape) if gathers else None, arena)
            positions = arena.dense((tokens, each))
        else:
            layout, positions = self._layout_in(kept, arena), kept.positions
        self.kernels.lay_out(batch.x, slots, layout, positions, self._bad_id.word, self._load)
        dispatched = Dispatched(layout, (tokens * each,), positions, batch.more, kept)
        if (y := compute(dispatched)) is not None:
            self.kernels.combine_rows(y, positions, out)
        yield from ()  # nothing travels, so there is nothing to pause for
        return dispatched

    def carry_back(self, gradient: Tensor, kept: Kept, arena: Arena, compute: Backward, out: Tensor) -> Tensor:
        quantized = arena.quantized(gradient.shape)
        self.kernels.spread_rows(gradient, quantized)
        of_rows, of_slots = compute(quantized)
        if of_rows is not None:
            self.kernels.combine_rows(of_rows, kept.positions, out)
        return of_slots
