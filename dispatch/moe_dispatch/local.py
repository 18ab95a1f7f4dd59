"""One rank that holds every expert: dispatch is a permutation."""

import torch
from torch import Tensor

from moe_dispatch.interface import Batch, Dispatched, Dispatcher, layout_bytes
from moe_kernels.formats import Quantized, Slots
from moe_scheduling.arena import Arena, mlp_bytes
from moe_scheduling.config import LayerConfig
from moe_scheduling.kept import Kept
from moe_scheduling.passes import WarmPasses
from moe_scheduling.placement import Placement


def _token_limit(config: LayerConfig) -> int:
    return max(config.max_tokens, config.max_decode_tokens)


class LocalDispatcher(Dispatcher):
    def __init__(self, config: LayerConfig, placement: Placement, device: torch.device) -> None:
        super().__init__(config, config.num_experts, device)
        indices = placement.local_indices(0)
        self._reordering = None if indices == sorted(indices) else torch.tensor(indices, device=device).int()
        self.warm_passes = WarmPasses(device)

    @staticmethod
    def workspace_bytes(config: LayerConfig) -> int:
        tokens = _token_limit(config)
        rows = tokens * config.slots
        return layout_bytes(tokens, rows, config) + mlp_bytes(rows, config.hidden, config.intermediate)

    def token_limit(self, masked: bool) -> int:
        return _token_limit(self.config)

    def dispatch(self, batch: Batch, arena: Arena) -> Dispatched:
        ids = batch.ids
        if self._reordering is not None:
            ids = self.kernels.look_up(ids, self._reordering, self._bad_id.word)
        slots = Slots(ids, batch.weights, self.config.shared, batch.shared_weights)
        rows = ids.numel() + len(ids) * slots.shared
        if batch.keeps:
            return self._lay_out_to_keep(batch.x, slots, batch.kept or self.room_to_keep(batch), arena)
        dispatched = self._lay_out(batch.x, slots, rows, arena)
        dispatched.more = batch.more
        return dispatched

    def combine(self, y: Tensor, dispatched: Dispatched, out: Tensor, arena: Arena) -> None:
        self.kernels.combine_rows(y, dispatched.positions, out)

    def dispatch_gradient(self, gradient: Tensor, kept: Kept, arena: Arena) -> Quantized:
        quantized = arena.quantized(gradient.shape)
        self.kernels.spread_rows(gradient, quantized)
        return quantized

    def combine_gradients(self, of_rows: Tensor | None, of_slots: Tensor, kept: Kept, out: Tensor) -> Tensor:
        if of_rows is not None:
            self.kernels.combine_rows(of_rows, kept.positions, out)
        return of_slots
