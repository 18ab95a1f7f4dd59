"""The functions that every backend has. Those of the same names in `reference` say what each does."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from moe_kernels.activations import Activation
from moe_kernels.formats import Down, GateUp, Quantized
from moe_kernels.peer_layout import BufferLayout, PhaseEnd, TagCheck
from moe_kernels.records import (
    ActivationGradients,
    BiasGradients,
    KBlocks,
    PermutedRows,
    Ranges,
    Relayed,
    Routing,
    Runs,
    SlotScratch,
    WeightSource,
)
from moe_kernels.reference.router import Rule


class Kernels(Protocol):
    """The module `native`, or `reference`."""

    # Routing and permutation

    def select_experts(
        self,
        logits: Tensor,
        bias: Tensor | None,
        rule: Rule,
        ids: Tensor,
        weights: Tensor,
        padding: Tensor | None = None,
    ) -> None: ...

    def look_up(self, ids: Tensor, table: Tensor, out: Tensor, fault: Tensor | None = None) -> None: ...

    def sort_by_expert(
        self,
        ids: Tensor,
        slot_to_row: Tensor,
        counts: Tensor,
        fault: Tensor | None = None,
        load: Tensor | None = None,
        progress: Tensor | None = None,
    ) -> None: ...

    def sort_many_by_expert(
        self,
        allocate: Callable[[tuple[int, ...]], Tensor],
        ids: Tensor,
        slot_to_row: Tensor,
        counts: Tensor,
        fault: Tensor | None = None,
        load: Tensor | None = None,
        progress: Tensor | None = None,
    ) -> None: ...

    def quantize_scatter(
        self,
        x: Tensor | Quantized,
        out: Quantized,
        slot_to_row: Tensor | None = None,
        weights: tuple[Tensor, Tensor] | None = None,
        counts: Tensor | None = None,
    ) -> None: ...

    def quantize_blocks(self, x: Tensor, out: Quantized) -> None: ...

    def permute(
        self,
        x: Tensor | Quantized,
        slots: Routing,
        out: PermutedRows,
        slot_to_row: Tensor,
        fault: Tensor | None,
        load: Tensor | None,
    ) -> None: ...

    def combine_rows(self, y: Tensor, slot_to_row: Tensor, out: Tensor) -> None: ...

    def find_runs(
        self,
        layout: Tensor,
        by_ends: bool,
        step: int,
        experts: int,
        runs: Runs,
        out: Tensor,
        clear_empty_steps: bool,
        max_sms: int | None = None,
    ) -> None: ...

    def tick(self, count: Tensor, host_copy: Tensor) -> None: ...

    # GEMMs and activations

    def gathers(
        self, rows: int, experts: int, expected_rows: int | None, hidden: int, intermediate: int, halves: int
    ) -> bool: ...

    def both_gemms(
        self,
        permuted: PermutedRows,
        weights: tuple[GateUp, Down],
        activations: Quantized,
        out: Tensor,
        batch_invariant: bool = False,
    ) -> None: ...

    def runs_by_slot(
        self, routing: Routing, expert_map: Tensor | None, shape: tuple[int, ...], halves: int
    ) -> bool: ...

    def experts_by_slot(
        self,
        x: Tensor | Quantized,
        routing: Routing,
        expert_map: Tensor | None,
        weights: tuple[GateUp, Down],
        scratch: SlotScratch,
        out: Tensor,
        fault: Tensor | None,
        load: Tensor | None,
    ) -> None: ...

    def first_gemm(
        self,
        x: Quantized,
        weights: GateUp,
        counts: Tensor,
        row_weights: Tensor | None,
        out: Quantized,
        batch_invariant: bool = False,
        row_to_token: Tensor | None = None,
        saved: Quantized | None = None,
        source: WeightSource | None = None,
    ) -> None: ...

    def second_gemm(
        self,
        x: Quantized,
        weights: Down,
        counts: Tensor,
        row_weights: Tensor | None,
        out: Tensor,
        batch_invariant: bool = False,
    ) -> None: ...

    def grouped_gemm(
        self,
        x: Quantized,
        weights: Quantized,
        counts: Tensor | Runs,
        out: Tensor,
        batch_invariant: bool = False,
        max_sms: int | None = None,
        row_to_token: Tensor | None = None,
        source: WeightSource | None = None,
    ) -> None: ...

    def dense_gemm(self, x: Quantized, weights: Quantized, out: Tensor, max_sms: int | None = None) -> None: ...

    def mqa_logits(
        self,
        q: Tensor,
        keys: Quantized,
        weights: Tensor,
        ranges: Ranges,
        block_table: Tensor | None,
        out: Tensor,
        fill: bool,
        max_sms: int | None = None,
    ) -> None: ...

    # The backward pass

    def find_k_blocks(self, counts: Tensor, capacity: int, masked: bool, out: KBlocks) -> None: ...

    def transpose_rows(
        self, x: Quantized, row_to_token: Tensor | None, k_blocks: KBlocks, out: Quantized, factor: float = 1.0
    ) -> None: ...

    def transpose_blocks(self, x: Tensor | Quantized, out: Quantized, plain: Quantized | None = None) -> None: ...

    def activation_gradient(
        self,
        gradient: Tensor,
        saved: Quantized,
        row_weights: Tensor,
        k_blocks: KBlocks,
        activation: Activation,
        intermediate: int,
        out: ActivationGradients,
    ) -> None: ...

    def bias_gradient(
        self,
        gradient: Quantized,
        row_to_token: Tensor | None,
        row_weights: Tensor,
        k_blocks: KBlocks,
        bias: Tensor,
        out: BiasGradients,
    ) -> None: ...

    def sum_k_blocks(self, sums: Tensor, k_blocks: KBlocks, out: Tensor, accumulate: bool, factor: float) -> None: ...

    def find_changes(self, values: Sequence[Tensor], kept: Sequence[Tensor], changed: Tensor) -> None: ...

    def sum_slots(self, parts: Tensor, slot_to_row: Tensor, out: Tensor) -> None: ...

    def weight_gradient(
        self,
        a: Quantized,
        b: Quantized,
        sizes: Tensor | None,
        out: Tensor,
        accumulate: bool,
        max_sms: int | None = None,
    ) -> None: ...

    # Either side of any transport

    def address_slots(
        self, slots: Routing, table: Tensor, first_copy: int, out: tuple[Tensor, Tensor], fault: Tensor | None
    ) -> None: ...

    def pack_messages(
        self,
        x: Tensor,
        routing: tuple[Tensor, Tensor],
        slot_to_row: Tensor,
        out: Quantized,
        out_routing: tuple[Tensor, Tensor],
    ) -> None: ...

    def place_rows(
        self,
        x: Quantized,
        places: Tensor | None,
        out: Quantized,
        routing: tuple[Tensor, Tensor, PermutedRows] | None = None,
    ) -> None: ...

    def permute_arrivals(
        self,
        allocate: Callable[[tuple[int, ...]], Tensor],
        x: Quantized,
        places: Tensor | None,
        slots: Routing,
        out: PermutedRows,
        slot_to_row: Tensor,
        fault: Tensor | None,
        load: Tensor | None,
    ) -> None: ...

    def sum_rows(self, y: Tensor, slot_to_row: Tensor, out: Tensor, check: TagCheck | None = None) -> None: ...

    # The transports that send messages by all-to-all

    def pad_messages(
        self,
        addresses: Tensor,
        table: Tensor,
        outbox: Tensor,
        positions: Tensor,
        slot_positions: Tensor | None = None,
        stamp: tuple[Tensor, int] | None = None,
    ) -> None: ...

    def read_addresses(self, inbox: Tensor, table: Tensor, out: Tensor, fault: Tensor | None) -> None: ...

    def route_relayed(
        self,
        routing: tuple[Tensor, Tensor],
        scales: Tensor,
        headers: Tensor | None,
        table: Tensor,
        experts_per_rank: int,
        out: Relayed,
        report: tuple[Tensor, int],
    ) -> None: ...

    def write_headers(self, out: Tensor, tag: int, status: tuple[Tensor, Tensor, int] | None = None) -> None: ...

    def judge_replies(self, headers: Tensor, replies: Tensor, reply_rows: Tensor, fault: Tensor | None) -> None: ...

    # The peer transport

    def send_rows(
        self,
        buffers: BufferLayout,
        x: Tensor,
        addresses: Tensor,
        weights: Tensor,
        experts_per_rank: int,
        reply_rows: Tensor,
    ) -> None: ...

    def barrier(
        self,
        buffers: BufferLayout,
        phase_end: PhaseEnd,
        signals: bool = True,
        waits: bool = True,
        arrivals: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> None: ...

    def list_arrivals(self, buffers: BufferLayout, places: Tensor, ids: Tensor, weights: Tensor) -> None: ...

    def reply_rows(
        self, buffers: BufferLayout, y: Tensor, places: Tensor, slot_to_row: Tensor, slot_values: Tensor | None
    ) -> None: ...
