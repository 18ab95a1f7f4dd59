"""Dispatch and combine by DeepEP's `ElasticBuffer`, for serving. It has never run against the real package."""

import math
from typing import Any

from torch import Tensor

from moe_dispatch.deepep.normal import DeepEPBase, DeepEPHandle, Limit, merge_repeats, not_empty
from moe_dispatch.interface import ExpertRows, Outgoing
from moe_scheduling.config import LayerConfig


class ElasticDispatcher(DeepEPBase):
    """Its expanded rows are our contiguous layout. They come in any order, which a backward pass cannot repeat."""

    @classmethod
    def limits(cls, config: LayerConfig, ranks: int, experts_per_rank: int, trainable: bool) -> list[Limit]:
        limits = super().limits(config, ranks, experts_per_rank, trainable)
        return [*limits, ("trainable", trainable, not trainable, "False")]

    def start_dispatch(self, outgoing: Outgoing) -> DeepEPHandle:
        if outgoing.keeps:
            raise ValueError("dispatcher is 'deepep-elastic', which has no backward pass; it must be another")
        more, outgoing, setup = self._exchange_flags(outgoing), not_empty(outgoing), self.setup
        addresses, weights = merge_repeats(outgoing.addresses, outgoing.weights)  # DeepEP asserts on repeats
        rows, _, row_weights, handle, event = self._buffer.dispatch(
            self._quantized(outgoing),
            topk_idx=addresses.to(self._id_type),
            topk_weights=weights,
            num_experts=self._experts,
            num_max_tokens_per_rank=setup.max_decode_tokens if outgoing.masked else setup.max_tokens,
            expert_alignment=1,
            do_expand=True,
            do_cpu_sync=not outgoing.masked,
            async_with_compute_stream=outgoing.overlapped,
        )
        counts = handle.num_unaligned_recv_tokens_per_expert
        arrived = ExpertRows(rows=rows, counts=counts, row_weights=row_weights, more=more)
        return DeepEPHandle(outgoing, arrived, handle, event if outgoing.overlapped else None)

    def start_combine(self, handle: DeepEPHandle, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        overlapped = handle.outgoing.overlapped
        handle.combined, _, event = self._buffer.combine(y, handle.handle, async_with_compute_stream=overlapped)
        handle.event = event if overlapped else None

    def _buffer_sizes(self) -> tuple[int, ...]:
        setup = self.setup
        return max(setup.max_tokens, setup.max_decode_tokens), setup.hidden, setup.slots, math.ceil(setup.timeout)

    def _new_buffer(self) -> Any:
        if not hasattr(self._deep_ep, "ElasticBuffer"):
            raise ImportError("this deep_ep has no ElasticBuffer; 'deepep-elastic' needs DeepEP 2.1 or later")
        tokens, hidden, slots, seconds = self._buffer_sizes()
        return self._deep_ep.ElasticBuffer(
            self.setup.group,
            num_max_tokens_per_rank=tokens,
            hidden=hidden,
            num_topk=slots,
            use_fp8_dispatch=True,
            num_cpu_timeout_secs=seconds,
            num_gpu_timeout_secs=seconds,
        )
