"""Masked calls by DeepEP's low-latency mode, and the others by its normal mode on the same buffer.

It needs an RDMA card, and has never run against the real package.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.deepep.normal import NODE_RANKS, DeepEPDispatcher, DeepEPHandle, Limit, merge_repeats, not_empty
from moe_dispatch.interface import ExpertRows, Outgoing, Setup
from moe_kernels.formats import round_up
from moe_scheduling.config import LayerConfig

_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


class LowLatencyDispatcher(DeepEPDispatcher):
    def __init__(self, setup: Setup) -> None:
        self._capacity = round_up(setup.max_decode_tokens, 4)  # DeepEP aligns its scales' columns
        super().__init__(setup)
        # A step clears the buffer that the one before it has used, so that step's receive hook has to run first.
        self._unreceived: list[Callable[[], None]] = self._ep_group.shared(id(self._buffer), list)

    @classmethod
    def limits(cls, config: LayerConfig, ranks: int, experts_per_rank: int, trainable: bool) -> list[Limit]:
        return [
            *super().limits(config, ranks, experts_per_rank, trainable),
            ("hidden", config.hidden, config.hidden in _HIDDEN, f"one of {_HIDDEN}"),
            ("top_k, with a shared expert's pieces,", config.slots, config.slots <= 11, "at most 11"),
        ]

    @classmethod
    def buffer_limits(cls, module: Any, config: LayerConfig, ranks: int, experts_per_rank: int) -> list[Limit]:
        tokens, depth = config.max_decode_tokens, int(os.environ.get("NVSHMEM_QP_DEPTH", 1024))
        most = (depth // 2 - 1) // 4 * 4
        limits: list[Limit] = [
            ("max_decode_tokens", tokens, tokens <= most, f"at most {most} while NVSHMEM_QP_DEPTH is {depth}")
        ]
        if ranks > NODE_RANKS:  # the normal mode's kernels then share the buffer, and hold its size in 32 bits

            def fits(capacity: int) -> bool:
                sizes = capacity, config.hidden, ranks, ranks * experts_per_rank
                return module.Buffer.get_low_latency_rdma_size_hint(*sizes) < 2**31 - 1

            most = max(filter(fits, range(4, round_up(tokens, 4) + 1, 4)), default=0)
            allowed = f"at most {most} for these experts, as DeepEP's buffer between nodes has to stay under 2 GiB"
            limits.append(("max_decode_tokens", tokens, tokens <= most, allowed))
        return limits

    @classmethod
    def needs_rdma(cls, ranks: int) -> str | None:
        return "even within a node"

    def waits(self, masked: bool) -> bool:
        return not masked

    def start_dispatch(self, outgoing: Outgoing) -> DeepEPHandle:
        self._receive()
        if not outgoing.masked:
            handle = super().start_dispatch(replace(outgoing, overlapped=False))
            self._clean()
            return handle
        self._exchange_flags(outgoing := not_empty(outgoing))
        addresses, weights = merge_repeats(outgoing.addresses, outgoing.weights)  # an expert takes each token only once
        outgoing = replace(outgoing, addresses=addresses.to(self._id_type), weights=weights)
        x = outgoing.x.to(torch.bfloat16).contiguous()  # DeepEP quantises it
        rows, counts, handle, _, receive = self._buffer.low_latency_dispatch(
            x, outgoing.addresses, self._capacity, self._experts, use_fp8=True, return_recv_hook=outgoing.overlapped
        )
        self._unreceived += [receive] * outgoing.overlapped
        return DeepEPHandle(
            replace(outgoing, x=x), ExpertRows(rows=rows, counts=counts, row_weights=None), handle, None
        )

    def start_combine(self, handle: DeepEPHandle, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        self._receive()
        outgoing = handle.outgoing
        if not outgoing.masked:
            super().start_combine(handle, y, positions, slot_values)
            return self._clean()
        handle.combined, _, receive = self._buffer.low_latency_combine(
            y, outgoing.addresses, outgoing.weights, handle.handle, return_recv_hook=outgoing.overlapped
        )
        self._unreceived += [receive] * outgoing.overlapped

    def _wait(self, handle: DeepEPHandle) -> None:
        self._receive()

    def _receive(self) -> None:
        if self._unreceived:
            self._unreceived.pop()()

    def _clean(self) -> None:
        """Runs after each normal-mode step. It cannot wait for the next masked step, which a graph may replay."""
        self._buffer.clean_low_latency_buffer(self._capacity, self.setup.hidden, self._experts)

    def _buffer_sizes(self) -> tuple[int, ...]:
        nvlink, rdma = super()._buffer_sizes()
        sizes = self._capacity, self.setup.hidden, self._communicator.size, self._experts
        return nvlink, max(rdma, self._deep_ep.Buffer.get_low_latency_rdma_size_hint(*sizes)), *sizes

    def _new_buffer(self) -> Any:
        queues = max(self.setup.experts_per_rank, self._deep_ep.Buffer.num_sms)  # what either mode needs
        sizes = self._buffer_sizes()[:2]
        return self._deep_ep.Buffer(self.setup.group, *sizes, low_latency_mode=True, num_qps_per_rank=queues)
