"""All that is ever compiled. Sizes, strides and element types are run-time values, but for the indexer's heads.

The experts' kernels have a variant for each `ExpertKind`, which joins `PROGRAMS` when it is first asked for.
"""

import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from moe_kernels import tiles
from moe_kernels.activations import ACTIVATIONS, Activation
from moe_kernels.formats import INDEXER_DEPTHS, INDEXER_HEADS, ROW_ALIGNMENT, ExpertKind
from moe_kernels.four_bit import INT4_GROUPS
from moe_kernels.jit.arguments import Struct, static_asserts
from moe_kernels.jit.params import comm, elementwise, messages, permute, sm90

_FP8 = "OPERAND=Fp8E4m3"
# The traits in cuda/sm90/operands.cuh.
_OPERANDS = {
    **{"fp8": "Fp8E4m3", "fp8_rows": "Fp8E4m3Rows", "mxfp4": "Mxfp4", "nvfp4": "Nvfp4"},
    **{f"int4_g{group}": f"SymmetricInt4<{group}>" for group in INT4_GROUPS},
    **{f"int4_g{group}_zeros": f"AsymmetricInt4<{group}>" for group in INT4_GROUPS},
}
_FUNCTORS = {"swiglu": "Swiglu", "geglu": "Geglu", "geglu_tanh": "GegluTanh", "relu2": "Relu2"}  # in activations.cuh
SLOT_KERNELS = "first_by_slot", "second_by_slot"


@dataclass(frozen=True)
class Program:
    """One source file, compiled with some macros."""

    source: str  # its path in cuda/
    kernels: Mapping[str, type[Struct]] = field(repr=False)  # each with the struct that it takes
    macros: tuple[str, ...] = ()
    varies_shared_memory: bool = False  # from launch to launch

    @property
    def options(self) -> list[str]:
        return ["-arch=sm_90a", "-std=c++17", "-default-device", "-Xptxas=-v", *(f"-D{macro}" for macro in self.macros)]

    @property
    def text(self) -> str:
        """What is compiled: the source, and the checks of its kernels' arguments."""
        return f'#include "{self.source}"\n{static_asserts(self.kernels)}'


# What every layer runs. A layer's programs are compiled together, so that no call inside an exchange waits for one.
LAYER_PROGRAMS = {
    "permute": Program("permute/permute.cu", {"permute": permute.PermuteParams}),
    "permute_many": Program("permute/permute_many.cu", {"permute_many": permute.PermuteParams}),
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
        {
            **dict.fromkeys(["sort_by_expert", "sort_and_record"], permute.SortParams),
            "look_up": permute.LookUpParams,
            "tick": permute.TickParams,
        },
    ),
    "router": Program("permute/router.cu", {f"select_{n}": permute.SelectParams for n in (4, 8, 16, "any")}),
}
# What every backward pass adds.
TRAINING_PROGRAMS = {
    "transpose": Program(
        "elementwise/transpose.cu",
        {
            "find_k_blocks": elementwise.FindKBlocksParams,
            "transpose_rows": elementwise.TransposeRowsParams,
            "transpose_blocks": elementwise.TransposeBlocksParams,
        },
    ),
    "feeder": Program("sm90/gemm/feeder.cu", dict.fromkeys(["feed_plain", "feed_transposed"], sm90.FeederParams)),
    "changes": Program("elementwise/changes.cu", {"find_changes": elementwise.FindChangesParams}),
    "slot_sums": Program("elementwise/slot_sums.cu", {"sum_slots": elementwise.SumSlotsParams}),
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
    "messages": Program(
        "comm/messages.cu",
        {
            "pad_messages": messages.PadParams,
            "read_addresses": messages.ReadParams,
            "route_relayed": messages.RelayParams,
            "write_headers": messages.HeaderParams,
            "judge_replies": messages.JudgeParams,
        },
    ),
    "sorting": Program("permute/sorting.cu", dict.fromkeys(["count_chunks", "number_chunks"], permute.SortManyParams)),
    "peer": Program(
        "comm/peer.cu",
        {
            "send_rows": comm.SendParams,
            "peer_barrier": comm.BarrierParams,
            "list_arrivals": comm.ListParams,
            **dict.fromkeys(["reply_rows", "reply_sums"], comm.ReplyParams),
        },
    ),
}
PROGRAMS = {
    **LAYER_PROGRAMS,
    **TRAINING_PROGRAMS,
    **GROUP_PROGRAMS,
    "bias_gradient": Program(
        "elementwise/bias_gradient.cu",
        {"bias_gradient": elementwise.BiasGradientParams, "sum_k_blocks": elementwise.SumKBlocksParams},
    ),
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


def _variant(stem: str, source: str, kernels: Mapping[str, type[Struct]], **macros: object) -> str:
    """Lists a program under a name that shows its macros, and is safe as a file's."""
    name = "-".join([stem, *(re.sub(r"\W", "", str(value).replace("-1", "any")) for value in macros.values())])
    PROGRAMS[name] = Program(source, kernels, tuple(f"{macro}={value}" for macro, value in macros.items()))
    return name


def _functor(activation: Activation) -> str:
    return "ClampedSwiglu" if activation != ACTIVATIONS[activation.name] else _FUNCTORS[activation.name]


def _grouped_gemm(weight_format: str, bias: bool, epilogue: str, up_offset: int = 0, gathers: bool = False) -> str:
    return _variant(
        "gemm",
        "sm90/gemm/grouped_gemm.cu",
        {"grouped_gemm": sm90.GemmParams},
        OPERAND=_OPERANDS[weight_format],
        BIAS=int(bias),
        EPILOGUE=epilogue,
        UP_OFFSET=-1 if up_offset % ROW_ALIGNMENT else up_offset,
        GATHERS_ROWS=int(gathers),
    )


@functools.cache
def first_gemm(kind: ExpertKind, gathers: bool = False, saves: bool = False) -> str:
    epilogue = f"{'SaveAnd' * saves}StoreActivated<{_functor(kind.activation)}>"
    return _grouped_gemm(kind.weight_format, kind.bias, epilogue, kind.up_offset, gathers)


@functools.cache
def bf16_gemm(weight_format: str = "fp8", bias: bool = False, gathers: bool = False) -> str:
    return _grouped_gemm(weight_format, bias, "StoreBf16", 0, gathers)


def _for_few_rows(stem: str, source: str, kernels: Mapping[str, type[Struct]], kind: ExpertKind) -> str:
    return _variant(
        stem,
        source,
        kernels,
        OPERAND=_OPERANDS[kind.weight_format],
        BIAS=int(kind.bias),
        ACTIVATION=_functor(kind.activation),
        UP_STRADDLES=int(kind.up_offset > 0),
    )


@functools.cache
def both_gemms(kind: ExpertKind) -> str:
    return _for_few_rows("mlp", "sm90/mlp/fused_mlp.cu", {"mlp": sm90.MlpParams, "clear": sm90.ClearParams}, kind)


@functools.cache
def slot_gemms(kind: ExpertKind) -> str:
    name = _for_few_rows("slots", "sm90/slots/slot_gemms.cu", dict.fromkeys(SLOT_KERNELS, sm90.SlotParams), kind)
    PROGRAMS[name] = replace(PROGRAMS[name], varies_shared_memory=True)
    return name


@functools.cache
def activation_gradient(activation: Activation) -> str:
    return _variant(
        "gradient",
        "elementwise/activation_gradient.cu",
        {"activation_gradient": elementwise.ActivationGradientParams},
        ACTIVATION=_functor(activation),
    )


def _first_gemms(kind: ExpertKind, saves: bool) -> list[str]:
    return [first_gemm(kind, gathers, saves) for gathers in (False, True)[: 1 + kind.aligned]]


def for_serving(kind: ExpertKind) -> list[str]:
    """What such experts add to `LAYER_PROGRAMS`."""
    few_rows = [both_gemms(kind), slot_gemms(kind)] if kind.aligned else []
    return [bf16_gemm(kind.weight_format, kind.bias), *_first_gemms(kind, False), *few_rows]


def for_training(kind: ExpertKind) -> list[str]:
    """What their backward pass adds to those."""
    gradients = [activation_gradient(kind.activation), *["bias_gradient"] * kind.bias]
    return [bf16_gemm(), bf16_gemm(gathers=True), *_first_gemms(kind, True), *gradients, *TRAINING_PROGRAMS]
