"""Launches cuda/sm90/slots/slot_gemms.cu."""

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import Down, GateUp, Quantized, contiguous
from moe_kernels.jit import programs
from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params.sm90 import ExpertMap, SlotGemm, SlotParams, Tokens
from moe_kernels.native.routing import pack_ids
from moe_kernels.native.terms import Terms, gate_of
from moe_kernels.native.weight_maps import WeightMaps
from moe_kernels.records import Routing, SlotScratch
from moe_kernels.slot_plans import STRIP, SlotPlan, SlotSizes, pays, plan_slots


class _Gemm:
    """One of the two. It keeps alive what its struct points to."""

    def __init__(self, weights: GateUp | Down, plan: SlotPlan, tokens: int) -> None:
        halves, up_offset = weights[:2] if isinstance(weights, GateUp) else ((weights.weight,), 0)
        self._kept = maps, terms = WeightMaps(halves, streamed=True), Terms(weights)
        self.plan, self.parts = plan, len(halves) * plan.parts
        self.packed = SlotGemm(
            columns=halves[0].shape[1],
            depth=halves[0].shape[2],
            parts=plan.parts,
            strips=plan.strips,
            stages=plan.stages,
            up_offset=up_offset,
            weights_read_once=tokens == 1 and not tiles.shares_lines(maps.pitch),
            w_scales=maps.scales,
            terms=terms.packed,
            w_map=(maps.values(0, STRIP, False), maps.values(len(halves) - 1, STRIP, False)),
            group_maps=maps.groups,
        )


def _pack_tokens(x: Tensor | Quantized, routing: Routing) -> Tokens:
    (values, scales), shared = (x, None) if isinstance(x, Tensor) else x, routing.shared_weights
    return Tokens(
        x=values,
        x_scales=scales,
        weights=(routing.weights, shared),
        slots=routing.ids.shape[1] + routing.shared,
        routed_slots=routing.ids.shape[1],
        x_type=values.dtype,
        weights_types=(routing.weights.dtype, None if shared is None else shared.dtype),
    )


def runs_by_slot(routing: Routing, expert_map: Tensor | None, shape: tuple[int, ...], halves: int) -> bool:
    return routing.ids.shape[1] > 0 and pays(SlotSizes.of(routing, expert_map, shape, halves))


def experts_by_slot(
    x: Tensor | Quantized,
    routing: Routing,
    expert_map: Tensor | None,
    weights: tuple[GateUp, Down],
    scratch: SlotScratch,
    out: Tensor,
    fault: Tensor | None,
    load: Tensor | None,
) -> None:
    (gate_up, down), ids, device = weights, contiguous(routing.ids), loaded(out.get_device())
    table = None if expert_map is None else contiguous(expert_map)
    sizes = SlotSizes.of(routing, table, down.weight.shape, len(gate_up.halves))
    tokens, slots, plans = sizes.tokens, sizes.slots, plan_slots(sizes, down.weight.format, device.sm_count)
    gemms = _Gemm(gate_up, plans[0], tokens), _Gemm(down, plans[1], tokens)
    packed_tokens = _pack_tokens(x, routing)
    for kernel, gemm in zip(programs.SLOT_KERNELS, gemms, strict=True):
        params = SlotParams(
            ids=pack_ids(ids, sizes.experts, fault, routing.shared),
            expert_map=ExpertMap(table=table, size=0 if table is None else len(table)),
            sums=scratch.sums,
            rows=scratch.rows,
            arrived=scratch.arrived,
            load=load,
            counters=tokens * plans[1].parts,
            out_type=out.dtype,
            gate=gate_of(gate_up.activation),
            out=out,
            tokens=packed_tokens,
            gemm=gemm.packed,
        )
        program, plan = programs.slot_gemms(gate_up.kind), gemm.plan
        device.launch(program, kernel, params, tokens * slots * gemm.parts, plan.threads, plan.shared_bytes)
