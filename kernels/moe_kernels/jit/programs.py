"""All that is ever compiled. Sizes, strides and element types are run-time values, but for the indexer's heads."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from moe_kernels import tiles
from moe_kernels.activations import ACTIVATIONS
from moe_kernels.formats import INDEXER_DEPTHS, INDEXER_HEADS
from moe_kernels.jit.arguments import Struct, static_asserts
from moe_kernels.jit.params import comm, elementwise, permute, sm90

_FP8 = "OPERAND=Fp8E4m3"  # a trait in cuda/sm90/operands.cuh


@dataclass(frozen=True)
class Program:
    """One source file, compiled with some macros."""

    source: str  # its path in cuda/
    kernels: Mapping[str, type[Struct]] = field(repr=False)  # each with the struct that it takes
    macros: tuple[str, ...] = ()

    @property
    def options(self) -> list[str]:
        return ["-arch=sm_90a", "-std=c++17", "-default-device", "-Xptxas=-v", *(f"-D{macro}" for macro in self.macros)]

    @property
    def text(self) -> str:
        """What is compiled: the source, and the checks of its kernels' arguments."""
        return f'#include "{self.source}"\n{static_asserts(self.kernels)}'


def _gemm(epilogue: str, straddles: int = 0, gathers: int = 0) -> Program:
    macros = _FP8, f"EPILOGUE={epilogue}", f"UP_STRADDLES={straddles}", f"GATHERS_ROWS={gathers}"
    return Program("sm90/gemm/grouped_gemm.cu", {"grouped_gemm": sm90.GemmParams}, macros)


def _first_gemms(name: str, epilogue: str, suffix: str = "") -> dict[str, Program]:
    return {
        f"{name}{suffix}": _gemm(epilogue),
        f"{name}_gathering{suffix}": _gemm(epilogue, gathers=1),
        f"{name}_straddling{suffix}": _gemm(epilogue, straddles=1),
    }


# What a layer runs. These are compiled together, so that no call inside an exchange waits for a compiler.
LAYER_PROGRAMS = {
    "gemm": _gemm("StoreBf16"),
    **_first_gemms("swiglu", "StoreActivated<Swiglu>"),
    "mlp": Program(
        "sm90/mlp/fused_mlp.cu", {"mlp": sm90.MlpParams, "clear": sm90.ClearParams}, (_FP8, "ACTIVATION=Swiglu")
    ),
    "permute": Program("permute/permute.cu", {"permute": permute.PermuteParams}),
    "rows": Program(
        "permute/rows.cu",
        {
            "quantize_scatter": permute.QuantizeScatterParams,
            "quantize_blocks": permute.QuantizeBlocksParams,
            "combine_rows": permute.CombineParams,
        },
    ),
    "routing": Program(
        "permute/routing.cu",
        {"sort_by_expert": permute.SortParams, "look_up": permute.LookUpParams, "tick": permute.TickParams},
    ),
    "router": Program("permute/router.cu", {f"select_{n}": permute.SelectParams for n in (4, 8, 16, "any")}),
}
# What a backward pass adds. These are compiled together too.
TRAINING_PROGRAMS = {
    **_first_gemms("swiglu", "SaveAndStoreActivated<Swiglu>", "_saving"),
    "transpose": Program(
        "elementwise/transpose.cu",
        {
            "find_k_blocks": elementwise.FindKBlocksParams,
            "transpose_rows": elementwise.TransposeRowsParams,
            "transpose_blocks": elementwise.TransposeBlocksParams,
        },
    ),
    "swiglu_gradient": Program(
        "elementwise/swiglu_gradient.cu",
        {"swiglu_gradient": elementwise.SwigluGradientParams, "sum_slots": elementwise.SumSlotsParams},
    ),
    "wgrad": Program(
        "sm90/wgrad/wgrad.cu",
        dict.fromkeys(["bf16_128", *(f"fp32_{width}" for width in tiles.GRADIENT_WIDTHS)], sm90.WgradParams),
        (_FP8,),
    ),
}
# What a layer with a group adds.
GROUP_PROGRAMS = {
    "arrivals": Program(
        "comm/arrivals.cu",
        {
            "address_slots": comm.AddressParams,
            "pack_messages": comm.PackParams,
            "place_rows": comm.PlaceParams,
            "sum_rows": comm.SumParams,
        },
    ),
    "sorting": Program("permute/sorting.cu", dict.fromkeys(["count_chunks", "number_chunks"], permute.SortManyParams)),
    "peer": Program(
        "comm/peer.cu",
        {
            "send_rows": comm.SendParams,
            "peer_barrier": comm.BarrierParams,
            "list_arrivals": comm.ListParams,
            "reply_rows": comm.ReplyParams,
        },
    ),
}
# What a layer adds that has biases, or an activation that no GEMM fuses.
GATE_PROGRAMS = {
    "activations": Program(
        "elementwise/activations.cu",
        {
            "add_bias": elementwise.ExpertRows,
            **{f"activate_{name}": elementwise.ActivateParams for name in ACTIVATIONS},
        },
    )
}
PROGRAMS = {
    **LAYER_PROGRAMS,
    **TRAINING_PROGRAMS,
    **GROUP_PROGRAMS,
    **GATE_PROGRAMS,
    "skinny": Program(
        "sm90/gemm/skinny_gemm.cu",
        {f"skinny_{n}x{blocks}": sm90.SkinnyParams for n, blocks in tiles.SKINNY_KERNELS},
        (_FP8,),
    ),
    "runs": Program("permute/runs.cu", {"find_runs": permute.FindRunsParams}),
    **{
        f"mqa_{heads}x{depth}{'_paged' * paged}": Program(
            "sm90/mqa/mqa_logits.cu",
            {"mqa_logits": sm90.MqaParams},
            (_FP8, f"HEADS={heads}", f"DEPTH={depth}", f"PAGED={paged}"),
        )
        for heads, depth, paged in itertools.product(INDEXER_HEADS, INDEXER_DEPTHS, (0, 1))
    },
}
