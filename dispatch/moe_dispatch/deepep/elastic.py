"""Dispatch and combine by DeepEP's `EPBuffer`, which 2.1 calls `ElasticBuffer`, for serving.

It has never run against the real package.
"""

import math
import os
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.deepep.normal import DeepEPBase, DeepEPHandle, Limit, merge_repeats, not_empty
from moe_dispatch.interface import ExpertRows, Outgoing
from moe_scheduling.config import LayerConfig


class ElasticDispatcher(DeepEPBase):
    """Its expanded rows are our contiguous layout. They come in any order, which a backward pass cannot repeat."""

    buffer_names = "EPBuffer", "ElasticBuffer"
    releases = "install DeepEP 2.1 or later"
    has_nodes_of_eight = False
    least_nccl = 2, 30, 4

    @classmethod
    def limits(cls, config: LayerConfig, ranks: int, experts_per_rank: int, trainable: bool) -> list[Limit]:
        experts = ranks * experts_per_rank
        return [
            *super().limits(config, ranks, experts_per_rank, trainable),
            ("trainable", trainable, not trainable, "False"),
            ("the group's size", ranks, ranks <= 1024, "at most 1024"),
            ("the number of experts on a rank", experts_per_rank, experts_per_rank <= 256, "at most 256"),
            ("the ranks times the most experts on one", experts, experts <= 2048, "at most 2048"),
        ]

    @classmethod
    def needs_rdma(cls, ranks: int) -> str | None:
        uses_gin = ranks > 1 and os.environ.get("EP_DISABLE_GIN", "0") == "0"
        return "for NCCL's GIN. Within one node, EP_DISABLE_GIN=1 does without" if uses_gin else None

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
        # DeepEP borrows the group's NCCL communicator, which torch may make only in the first collective on a GPU.
        self._communicator.exchange_lists(torch.zeros(self._communicator.size, 1, device=self.setup.device))
        tokens, hidden, slots, seconds = self._buffer_sizes()
        return self.buffer_class(self._deep_ep)(
            self.setup.group,
            num_max_tokens_per_rank=tokens,
            hidden=hidden,
            num_topk=slots,
            use_fp8_dispatch=True,
            num_cpu_timeout_secs=seconds,
            num_gpu_timeout_secs=seconds,
        )
