"""The experts' computation on rows that are already dispatched."""

from contextlib import nullcontext

from torch import Tensor

from moe_kernels import checks, quantize_weights
from moe_kernels.backend import kernels_for
from moe_kernels.formats import BLOCK, GateUp, Quantized, split_gate_up
from moe_runtime.torch_guards import forward_only, not_compiled
from moe_scheduling.arena import Arena
from moe_scheduling.workspace import Workspace, check_workspace

Operand = Tensor | Quantized


def run_experts(
    rows: Quantized,
    gate_up: GateUp,
    down: Quantized,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Tensor,
    arena: Arena,
    batch_invariant: bool = False,
) -> None:
    """Both GEMMs, on arguments that are known to be right."""
    kernels = kernels_for(out.device)
    activations = arena.quantized((*out.shape[:-1], down[0].shape[2]))
    kernels.grouped_swiglu(rows, gate_up, counts, row_weights, activations, batch_invariant)
    kernels.grouped_gemm(activations, down, counts, out, batch_invariant)


def _quantized(weights: Operand) -> Quantized:
    return quantize_weights(weights) if isinstance(weights, Tensor) else weights


@not_compiled
def expert_mlp(
    rows: Operand,
    gate_up: Operand | tuple[Operand, Operand],
    down: Operand,
    counts: Tensor,
    row_weights: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """`(silu(rows @ gate.T) * (rows @ up.T) * row_weights) @ down.T`, each row with its expert's weights, in FP8.

    Args:
        rows: A float tensor, or (values, scales) in 1x128 blocks. Either [R, H], sorted by expert with no gaps,
            or masked [E, capacity, H]. Rows past the counts may hold anything.
        gate_up: [E, 2I, H] with gate rows first, or (gate, up), each [E, I, H].
        down: [E, H, I]. Weights are (values, scales) in 128x128 blocks, or float tensors, which each call quantises.
        counts: [E], int32 or int64, on the rows' device. On a GPU the host never reads it.
        row_weights: [R] or [E, capacity].
        out: BF16, shaped as the rows.
        workspace: Holds the intermediate results, and grows as needed. Without one torch's allocator does.

    Returns:
        BF16, shaped as the rows. Rows past the counts are not written.
    """
    rows = checks.check_operand("rows", rows, ("R", "H"), ("E", "capacity", "H"))
    values = checks.values_of(rows)
    hidden, device = values.shape[-1], values.device
    down = checks.check_operand("down", down, ("E", hidden, "I"), block_rows=BLOCK, device=device)
    experts, _, intermediate = checks.values_of(down).shape
    if checks.is_separate(gate_up):
        named, height = {"gate": gate_up[0], "up": gate_up[1]}, intermediate
    else:
        named, height = {"gate_up": gate_up}, 2 * intermediate  # type: ignore[dict-item]
    parts = [
        checks.check_operand(name, part, (experts, height, hidden), block_rows=BLOCK, device=device)
        for name, part in named.items()
    ]
    nbytes = Workspace.bytes_for_rows(values.shape[:-1].numel(), hidden, intermediate)
    counts = checks.check_counts(counts, values, experts)
    fp32_weights = checks.check_row_weights(row_weights, values)
    out = checks.check_out(out, values.shape, device)
    if workspace is not None:
        check_workspace(workspace).reserve(nbytes)

    first, *second = map(_quantized, parts)
    halves = GateUp(first, second[0]) if second else split_gate_up(first)
    with nullcontext(Arena(0, device)) if workspace is None else workspace._lease(device) as arena:
        quantized = _quantized_rows(rows, counts, arena)
        run_experts(quantized, halves, _quantized(down), counts, fp32_weights, out.detach(), arena)
    return forward_only(out, rows, *parts, down, row_weights)


def _quantized_rows(rows: Operand, counts: Tensor, arena: Arena) -> Quantized:
    if not isinstance(rows, Tensor):
        return rows
    values, scales = arena.quantized(rows.shape)
    flat = values.flatten(0, -2), scales.flatten(0, -2)
    kernels_for(rows.device).spread_rows(rows.flatten(0, -2), flat, counts=counts if rows.dim() == 3 else None)
    return values, scales
