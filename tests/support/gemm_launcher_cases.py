"""The cases of launcher_cases.py for the kernels in cuda/sm90/. Importing this adds them."""

from unittest import mock

import torch

from fake_device import SCRATCH_ADDRESS, NamedTensors
from launcher_cases import BF16, GATE, GATE_FIELDS, case
from moe_kernels import native, tiles
from moe_kernels.formats import FP8, Down, Fp8RowWeight, Fp8Weight, GateUp
from moe_kernels.four_bit import Int4
from moe_kernels.jit import launch
from moe_kernels.native import slots
from moe_kernels.native.feeder import Filling
from moe_kernels.native.gemm import relayed_gemms as relayed
from moe_kernels.records import PermutedRows, Ranges, Routing, Runs, SlotScratch, WeightSource
from moe_kernels.slot_plans import SlotPlan

GEMM = """k_blocks=3 columns=800 rows_read_once=256 column_tiles.0=4 column_tiles.1=5 column_tiles.2=5 column_tiles.3=7
    tile_costs.0=4630 tile_costs.1=4035 tile_costs.2=3615 tile_costs.3=2570 short_tile_cost=4000 out_aligned=1
    x.depth=384 gate.alpha=1 gate.limit=3.4028234663852886e38 """


@case()
def grouped_gemm(t):
    x = t.fp8("x_map x_slab_map x.data", "x_scales", 50, 384)
    weights = t.fp8("w_map.0 w_map.1 w_map.2 w_map.3", "w_scales.0 w_scales.1", 2, 1280, 384)
    native.grouped_gemm(
        x, weights, Runs(t("counts", 9), t("starts", 9), t("owners", 9)), t("out out_map", 50, 1280, dtype=BF16)
    )
    return GEMM + "runs=9 capacity=50 columns=1280 column_tiles.0=5 column_tiles.1=7 column_tiles.2=8 column_tiles.3=10"


@case()
def first_gemm(t):
    x, out = t.fp8("x_map x_slab_map x.data", "x_scales", 2, 50, 384), t.fp8("out out_map", "out_scales", 2, 50, 800)
    halves, bias = [Fp8Weight(*t.fp8(f"w_map.{i}", f"w_scales.{i}", 2, 800, 384)) for i in (0, 1)], t("", 2, 1600)
    weights, (t["terms.0.bias"], t["terms.1.bias"]) = GateUp(halves, 32, GATE, bias), bias.chunk(2, 1)
    rest = t("x.row_to_token", 50), t.fp8("saved", "saved_scales", 2, 50, 1792)
    native.first_gemm(x, weights, t("counts", 2), t("row_weights", 2, 50), out, False, *rest)
    return GEMM + GATE_FIELDS + "runs=2 capacity=50 masked=1 up_offset=32 x.pitch=19200"


@case()
def second_gemm(t):
    x, values = (
        t.fp8("x_map x_slab_map x.data", "x_scales", 50, 384),
        t("w_map.0 w_map.1 w_map.2 w_map.3", 2, 800, 384, dtype=FP8),
    )
    scales = t("terms.0.scales terms.1.scales", 2, 800)[..., None]
    down = Down(Fp8RowWeight(values, scales), t("terms.0.bias terms.1.bias", 2, 800))
    native.second_gemm(x, down, t("counts", 2), t("row_weights", 50), t("out out_map", 50, 800, dtype=BF16))
    return GEMM + "runs=2 capacity=50"


@case()
def relayed_gemms(t):
    """Only the first launch, since the second has other tensors in the same fields."""
    room, progress = t("x_map x_slab_map staging.rows x.data", 16000, 384, dtype=FP8), t("relay.progress", 513)
    x, t["staging.arrived"] = (room[:4000], t("x_scales", 4000, 3)), progress[3:]
    halves = [Fp8Weight(*t.fp8(f"w_map.{i}", f"w_scales.{i}", 2, 800, 384)) for i in (0, 1)]
    weights = GateUp(halves), Down(Fp8Weight(torch.empty(2, 384, 800, dtype=FP8), torch.empty(2, 3, 7)))
    tables = t("counts", 2), t("row_weights", 16000), progress
    rows = PermutedRows(x, *tables, row_to_token=t("x.row_to_token", 16000), room=room)
    relayed(rows, weights, t.fp8("out out_map", "out_scales", 16000, 800), torch.empty(0, 384, dtype=BF16), 8000)
    return f"""{GEMM} runs=2 capacity=16000 x.pitch=384 relay.column_tiles=7 staging.pitch=384 staging.batch=32
        staging.span_bits=7 staging.first_row=4864 staging.ahead=7239"""


@case()
def feeder(t):
    out = t.fp8("out", "out_scales", 9, 384, 256, block_rows=128)
    source = WeightSource(t("map", 9, 256, 384, dtype=BF16), out, True, t("feed.finished", 160), 500)
    with mock.patch.object(tiles, "plan_feeders", lambda *_: tiles.Feeders(ctas=4, experts=7)):
        Filling(source, t("counts", 9), 132, may_feed=True).launch()
    return "feed.ctas=132 experts=9 rows=500 staying=4 left=7 down=2 across=3"


@case()
def fed_gemm(t):
    """Only the GEMM's launch, since the feeder has other tensors in fields of the same names."""
    x = t.fp8("x_map x_slab_map x.data", "x_scales", 50, 384)
    weights = t.fp8("w_map.0 w_map.1 w_map.2 w_map.3", "w_scales.0 w_scales.1", 2, 800, 384)
    source = WeightSource(torch.empty(2, 384, 768, dtype=BF16), weights, True, t("feed.finished", 160), 50)
    with mock.patch.object(tiles, "plan_feeders", lambda *_: tiles.Feeders(4, 1)), mock.patch.object(Filling, "launch"):
        native.grouped_gemm(x, weights, t("counts", 2), t("out out_map", 50, 800, dtype=BF16), source=source)
    return GEMM + "runs=2 capacity=50 feed.ctas=132"


@case()
def dense_gemm(t):
    with mock.patch.object(tiles, "choose_dense", lambda *_: tiles.Skinny(rows=56, width=64, wgmma_n=32, blocks=2)):
        native.dense_gemm(
            t.fp8("x_map", "x_scales", 100, 384), t.fp8("w_map", "w_scales", 800, 384), t("out", 100, 800, dtype=BF16)
        )
    return "rows=100 columns=800 k_blocks=3 out_aligned=1 tile_rows=56 width=64 row_tiles=2 tiles=26 stages=6"


@case((), (5,))
def both_gemms(t, *lead):
    x = t.fp8("gemms.0.x.data", "gemms.0.x_scales", *lead, 50, 896)
    x = x[0][..., :880], x[1]
    halves = [Fp8Weight(*t.fp8(f"gemms.0.w_map.{i}", f"gemms.0.w_scales.{i}", 5, 384, 896)) for i in (0, 1)]
    gate_up = GateUp(halves, 32, GATE, bias := t("", 5, 768))
    t["gemms.0.terms.0.bias"], t["gemms.0.terms.1.bias"] = bias.chunk(2, 1)
    down = t.fp8("gemms.1.w_map.0 gemms.1.w_map.1", "gemms.1.w_scales.0 gemms.1.w_scales.1", 5, 896, 384)
    down = Down(Fp8Weight(*down), t("gemms.1.terms.0.bias gemms.1.terms.1.bias", 5, 896))
    activations = t.fp8("gemms.0.out gemms.1.x.data", "gemms.0.out_scales gemms.1.x_scales", *lead, 50, 384)
    rows = PermutedRows(
        x, t("counts", 5), t("gemms.0.row_weights gemms.1.row_weights", *lead, 50), t("progress", 513), expected_rows=9
    )
    rows = rows._replace(row_to_token=t("gemms.0.x.row_to_token", 50))
    native.both_gemms(rows, (gate_up, down), activations, t("gemms.1.out", *lead, 50, 896, dtype=BF16))
    return f"""gemms.0.x.pitch=896 gemms.0.columns=384 gemms.0.k_blocks=7 gemms.0.column_tiles=3 gemms.1.x.pitch=384
        gemms.1.columns=896 gemms.1.k_blocks=3 gemms.1.column_tiles=4 experts=5 capacity=50 first_tiles=15
        gemms.0.weights_read_once=1 gemms.1.weights_read_once=1
        gemms.0.x.depth=880 gemms.1.x.depth=384 gemms.0.up_offset=32 {GATE_FIELDS}
        {"masked=1 gemms.0.x_group_stride=44800 gemms.1.x_group_stride=19200" * len(lead)}"""


def int4(t, fields, half, *shape):
    """With zeros. Each tensor has aligned rows, so none is copied."""
    names = [f"{fields}{name}" for name in (f"w_map.{half}", f"group_maps.{half}.scales", f"group_maps.{half}.zeros")]
    sizes = (shape[-1] // 2, torch.uint8), (shape[-1] // 32, torch.float32), (shape[-1] // 32, torch.uint8)
    return Int4(*(t(name, *shape[:-1], size, dtype=dtype) for name, (size, dtype) in zip(names, sizes, strict=True)))


@case()
def first_gemm_in_four_bits(t):
    x, out = t.fp8("x_map x_slab_map x.data", "x_scales", 50, 512), t.fp8("out out_map", "out_scales", 50, 800)
    native.first_gemm(x, GateUp([int4(t, "", half, 2, 800, 512) for half in (0, 1)]), t("counts", 2), None, out)
    return f"""{GEMM} runs=2 capacity=50 k_blocks=4 x.depth=512 tile_costs.0=5740 tile_costs.1=4880
        tile_costs.2=4320 tile_costs.3=3160 short_tile_cost=4900"""


@case()
def both_gemms_in_four_bits(t):
    x, down = t.fp8("gemms.0.x.data", "gemms.0.x_scales", 50, 1024), int4(t, "gemms.1.", 0, 5, 1024, 512)
    t.update(
        {
            f"gemms.1.{name.format(1)}": t[f"gemms.1.{name.format(0)}"]
            for name in ("w_map.{}", "group_maps.{}.scales", "group_maps.{}.zeros")
        }
    )
    weights = GateUp([int4(t, "gemms.0.", half, 5, 512, 1024) for half in (0, 1)]), Down(down)
    activations = t.fp8("gemms.0.out gemms.1.x.data", "gemms.0.out_scales gemms.1.x_scales", 50, 512)
    rows = PermutedRows(x, t("counts", 5), None, t("progress", 513))
    native.both_gemms(rows, weights, activations, t("gemms.1.out", 50, 1024, dtype=BF16))
    return """gemms.0.x.pitch=1024 gemms.0.x.depth=1024 gemms.0.columns=512 gemms.0.k_blocks=8 gemms.0.column_tiles=4
        gemms.1.x.pitch=512 gemms.1.x.depth=512 gemms.1.columns=1024 gemms.1.k_blocks=4 gemms.1.column_tiles=4
        experts=5 capacity=50 first_tiles=20 gemms.0.weights_read_once=1 gemms.1.weights_read_once=1
        gate.alpha=1 gate.limit=3.4028234663852886e38"""


@case((0, 0), (1, 0), (0, 1))
def experts_by_slot(t, second, four_bits):
    """One of the two launches, since the other has other tensors in the same fields."""
    tokens, hidden, width, shared = 1 + 2 * second, 1024, 512, 2
    if four_bits:
        weights = GateUp([int4(t, "gemm.", half, 23, width, hidden) for half in (0, 1)], 0, GATE)
        weights = weights, Down(int4(NamedTensors(), "", 0, 23, hidden, width))
    else:
        up, down = (NamedTensors(), t) if second else (t, NamedTensors())
        halves = [Fp8Weight(*up.fp8(f"gemm.w_map.{i}", f"gemm.w_scales.{i}", 23, width, hidden)) for i in (0, 1)]
        gate_up = GateUp(halves, 32, GATE, bias := torch.empty(23, 2 * width))
        up["gemm.terms.0.bias"], up["gemm.terms.1.bias"] = bias.chunk(2, 1)
        values = down.fp8("gemm.w_map.0 gemm.w_map.1", "gemm.w_scales.0 gemm.w_scales.1", 23, hidden, width)
        weights = gate_up, Down(Fp8Weight(*values), down("gemm.terms.0.bias gemm.terms.1.bias", 23, hidden))
    x = t.fp8("tokens.x", "tokens.x_scales", tokens, hidden) if second else t("tokens.x", tokens, hidden)
    ids = t("ids.data", tokens, 4, dtype=torch.int32 if second else torch.int64)
    routed = t("tokens.weights.0", tokens, 4, dtype=torch.float16)
    routing = Routing(ids, routed, shared, t("tokens.weights.1", tokens, dtype=BF16 if second else torch.float32))
    scratch, out = SlotScratch(t("sums", 1), t("rows", 1), t("arrived", 1)), t("out", tokens, hidden)
    plans = SlotPlan(8, 2, 5, 160, 0), SlotPlan(16, 1, 6, 160, 0)
    with mock.patch.object(slots, "plan_slots", lambda *_: plans):
        table, words = t("expert_map.table", 40), (t("ids.fault", 1), t("load", 23))
        native.experts_by_slot(x, routing, table, weights, scratch, out, *words)
    del launch.loaded(out.get_device()).launches[1 - second]
    gemm = (hidden, width, 16, 1, 6, 0, 0) if second else (width, hidden, 8, 2, 5, 32 * (1 - four_bits), 1)
    names = "columns", "depth", "parts", "strips", "stages", "up_offset", "weights_read_once"
    return f"""{" ".join(f"gemm.{name}={value}" for name, value in zip(names, gemm, strict=True))} {GATE_FIELDS}
        ids.size={4 * tokens} ids.limit=21 ids.are_64_bit={1 - second} ids.tokens={tokens} ids.slots=4 ids.shared=2
        expert_map.size=40 counters={16 * tokens} out_type=2 tokens.slots=6
        tokens.routed_slots=4 tokens.x_type={2 + second} tokens.weights_types.0=1
        tokens.weights_types.1={2 - 2 * second}"""


@case((0,), (1,))
def weight_gradient(t, adds):
    a, b = (t.fp8(f"maps.{i} values.{i}", f"scales.{i}", rows, 640) for i, rows in enumerate((300, 200)))
    out = t("out_map ahead_map" if adds else "out_map", 3, 300, 200)
    native.weight_gradient(*((a, b) if adds else ((v.flatten(), s) for v, s in (a, b))), t("sizes", 3), out, adds)
    return f"""depth=640 rows.0=300 rows.1=200 groups=3 k_blocks=5 flat={1 - adds} {adds=} width={112 if adds else 128}
        group_maps={SCRATCH_ADDRESS}"""


@case()
def weight_gradient_by_blocks(t):
    a, b = ((t(f"maps.{i} values.{i}", 5, n, 128, dtype=FP8), t(f"scales.{i}", n, 5)) for i, n in enumerate((300, 200)))
    native.weight_gradient(a, b, t("sizes", 3), t("out_map", 3, 300, 200), False)
    return f"depth=640 rows.0=300 rows.1=200 groups=3 k_blocks=5 by_blocks=1 width=128 group_maps={SCRATCH_ADDRESS}"


@case((1, 0, 0), (0, 1, 0), (0, 0, 1))
def mqa_logits(t, staggered, relative, fill):
    q, keys = t("q_map", 2, 3, 32, 64, dtype=FP8), (t("key_map", 9, 64, 64, dtype=FP8), t("scale_map", 9, 64))
    ranges, out = Ranges(t("starts", 2, 3), t("ends", 2, 3), staggered, relative), t("out", 6, 300, dtype=BF16)
    native.mqa_logits(q, keys, t("weights", 2, 3, 32), ranges, t("block_table", 2, 5), out, fill)
    return f"sequences=2 queries=3 keys=320 columns=300 {staggered=} {relative=} {fill=} bf16=1"
