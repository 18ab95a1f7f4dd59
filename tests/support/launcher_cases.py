"""A call of each launcher, with what each field of its kernel's struct has to hold."""

import torch

from moe_kernels import native
from moe_kernels.activations import Activation
from moe_kernels.native.rows import launch_scatter
from moe_kernels.peer_layout import (
    COMBINE,
    DISPATCH,
    HEADER_BYTES,
    MOST_RANKS,
    BufferLayout,
    BufferSizes,
    Flag,
    PhaseEnd,
    TagCheck,
)
from moe_kernels.records import ActivationGradients, BiasGradients, KBlocks, PermutedRows, Relayed, Routing, Runs
from moe_kernels.reference.router import Rule

BF16 = torch.bfloat16
GATE, GATE_FIELDS = Activation("swiglu", 2, 1.5, 7, 0.25), " gate.alpha=1.5 gate.limit=7 gate.shift=0.25 "
CASES = {}


def case(*variants):
    """A case calls a launcher and returns the numbers that the kernel has to get. All other fields have to be 0."""

    def register(function):
        for variant in variants or [()]:
            CASES["-".join([function.__name__, *map(str, variant)])] = lambda t, v=variant: function(t, *v)

    return register


def ids_of(t, limit, shared=0, wide=1):
    ids = t("ids.data", 7, 4, dtype=torch.int64 if wide else torch.int32)
    numbers = f"ids.size=28 ids.limit={limit} ids.are_64_bit={wide} ids.tokens=7 ids.slots=4 ids.shared={shared} "
    return ids, t("ids.fault", 1), numbers


@case()
def sort_by_expert(t):
    ids, fault, numbers = ids_of(t, 9)
    native.sort_by_expert(ids, t("slot_to_row", 7, 4), t("counts", 9), fault, t("load", 9), t("progress", 513))
    return numbers


@case()
def sort_many_by_expert(t):
    ids, tables = t("ids.data", 5000, 4, dtype=torch.int64), (t("slot_to_row", 5000, 4), t("counts", 9))
    rest = t("ids.fault", 1), t("load", 9), t("progress", 513)
    native.sort_many_by_expert(lambda shape: t("chunk_counts", *shape), ids, *tables, *rest)
    return "ids.size=20000 ids.limit=9 ids.are_64_bit=1 ids.tokens=5000 ids.slots=4"


@case()
def look_up(t):
    ids, fault, numbers = ids_of(t, 9)
    native.look_up(ids, t("table", 9), t("out", 7, 4), fault)
    return numbers


@case()
def tick(t):
    native.tick(t("counter", 1), t("host_copy", 1))
    return ""


def scatter_of(t, quantized):
    x = t.fp8("scatter.x", "scatter.x_scales", 7, 300) if quantized else t("scatter.x", 7, 300)
    out = t.fp8("scatter.out", "scatter.out_scales", 42, 300)
    numbers = (
        f"scatter.rows=7 scatter.columns=300 scatter.slots=6 scatter.routed_slots=4 scatter.x_type={2 + quantized}"
    )
    return x, out, t("scatter.weights.0", 7, 4, dtype=torch.float16), numbers + " scatter.weights_types.0=1 "


@case((0,), (1,))
def permute(t, quantized):
    (ids, fault, id_numbers), (x, rows, weights, numbers) = ids_of(t, 23, 2, quantized), scatter_of(t, quantized)
    out = PermutedRows(rows, t("counts", 25), t("scatter.row_weights", 42), t("progress", 513))
    out = out._replace(row_to_token=t("scatter.row_to_token", 42))
    shared_weights = t("scatter.weights.1", 7, dtype=torch.bfloat16 if quantized else torch.float32)
    native.permute(x, Routing(ids, weights, 2, shared_weights), out, t("slot_to_row", 7, 6), fault, t("load", 25))
    return id_numbers + numbers + f"scatter.weights_types.1={2 - 2 * quantized} sorting_ctas=4"


@case((0,), (1,))
def permute_many(t, quantized):
    x = t.fp8("scatter.x", "scatter.x_scales", 700, 300) if quantized else t("scatter.x", 700, 300)
    rows, tables = t.fp8("scatter.out", "scatter.out_scales", 700, 300), (t("counts", 25), t("scatter.row_weights", 9))
    out = PermutedRows(rows, *tables, t("progress", 513), row_to_token=t("scatter.row_to_token", 4200))
    ids = t("ids.data", 700, 4, dtype=torch.int64 if quantized else torch.int32)
    shared_weights = t("scatter.weights.1", 700, dtype=BF16 if quantized else torch.float32)
    routing = Routing(ids, t("scatter.weights.0", 700, 4, dtype=torch.float16), 2, shared_weights)
    native.permute(x, routing, out, t("slot_to_row", 700, 6), t("ids.fault", 1), t("load", 25))
    return (
        f"ids.size=2800 ids.limit=23 ids.are_64_bit={quantized} ids.tokens=700 ids.slots=4 ids.shared=2 sorting_ctas=3 "
        f"scatter.rows=700 scatter.columns=300 scatter.slots=6 scatter.routed_slots=4 scatter.x_type={2 + quantized} "
        f"scatter.weights_types.0=1 scatter.weights_types.1={2 - 2 * quantized}"
    )


@case()
def permute_many_slots(t):
    x, out, weights, numbers = scatter_of(t, 0)
    row_weights, shared_weights = t("scatter.row_weights", 42), t("scatter.weights.1", 7)
    rest = shared_weights, t("scatter.row_to_token", 42)
    launch_scatter(x, out, t("slot_to_row", 7, 6), (weights, row_weights), None, *rest)
    return numbers + "scatter.weights_types.1=2"


@case()
def quantize_scatter(t):
    x, out, weights, numbers = scatter_of(t, 0)
    native.quantize_scatter(x, out, t("slot_to_row", 7, 6), (weights, t("scatter.row_weights", 42)), t("counts", 2))
    return numbers + "capacity=3"


@case()
def quantize_scatter_fp8(t):
    native.quantize_scatter(
        t.fp8("scatter.x", "scatter.x_scales", 7, 9), t.fp8("scatter.out", "scatter.out_scales", 7, 9)
    )
    return "scatter.rows=7 scatter.columns=9 scatter.slots=1 scatter.x_type=3"


@case()
def quantize_blocks(t):
    native.quantize_blocks(t("x", 3, 200, 300), t.fp8("out", "out_scales", 3, 200, 300, block_rows=128))
    return "rows=200 columns=300 x_type=2"


@case()
def combine_rows(t):
    native.combine_rows(t("y", 28, 304, dtype=BF16), t("slot_to_row", 7, 4), t("out", 7, 300))
    return "rows=7 columns=300 slots=4 out_type=2"


@case((0,), (1,))
def find_runs(t, by_ends):
    runs = Runs(t("counts", 3), t("starts", 3), t("owners", 3))
    native.find_runs(t("layout", 5), by_ends, 128, 5, runs, t("out", 300, 40, dtype=BF16), not by_ends)
    return f"rows=300 step=128 experts=5 {by_ends=} row_bytes=80 clear_empty_steps={1 - by_ends}"


@case((0,), (1,))
def select_experts(t, sigmoid):
    logits, bias, ids = t("logits", 7, 48, dtype=torch.float16), t("bias", 48), t("ids", 7, 6, dtype=torch.int64)
    weights = t("weights", 7, 6, dtype=torch.float32 if sigmoid else BF16)
    native.select_experts(
        logits, bias, Rule(6, sigmoid, 3, 5, not sigmoid, 2.5), ids, weights, t("padding", 7, dtype=torch.bool)
    )
    return f"""tokens=7 token_stride=96 expert_stride=2 bias_stride=4 logits_type=1 bias_type=2 id_words=2
        weights_type={2 * sigmoid} top_k=6 groups=3 top_groups=5 group_size=16 lane_bits=3 {sigmoid=}
        renormalize={1 - sigmoid} scale=2.5"""


@case()
def select_experts_plainly(t):
    native.select_experts(
        t("logits", 7, 48), None, Rule(6, False, 1, 1, False, 1), t.ints("ids", 7, 6), t("weights", 7, 6)
    )
    return """tokens=7 token_stride=192 expert_stride=4 logits_type=2 weights_type=2 id_words=1 top_k=6 groups=1
        top_groups=1 group_size=48 lane_bits=5 scale=1"""


@case((0,), (1,))
def address_slots(t, wide):
    ids, fault, numbers = ids_of(t, 9, 2, wide)
    routing = Routing(
        ids, t("weights.0", 7, 4, dtype=torch.float16), 2, t("weights.1", 7, dtype=[BF16, torch.float32][wide])
    )
    native.address_slots(routing, t("table", 11, 3), 5, (t("out", 7, 6), t("out_weights", 7, 6)), fault)
    return numbers + f"slots=6 table_width=3 first_copy=5 weights_types.0=1 weights_types.1={2 * wide}"


@case()
def pack_messages(t):
    routing, out_routing = (
        (t("addresses", 7, 6), t("weights", 7, 6)),
        (t.ints("out_addresses", 35, 6), t("out_weights", 35, 6)),
    )
    native.pack_messages(
        t("x", 7, 3000), routing, t("slot_to_row", 7, 5), t.fp8("out", "out_scales", 35, 3000), out_routing
    )
    return "tokens=7 columns=3000 slots=6 copies=5 pieces=3 address_bytes=4 x_type=2"


@case()
def place_rows(t):
    x, out = t.fp8("x", "x_scales", 9, 3000), t.fp8("out", "out_scales", 28, 3000)
    permuted = PermutedRows(out, None, t("row_weights", 28), None, row_to_token=t("row_to_token", 28))
    native.place_rows(x, t("places", 7), out, (t("slot_to_row", 7, 4), t("weights", 7, 4), permuted))
    return "tokens=7 columns=3000 slots=4 pieces=2"


@case()
def permute_arrivals(t):
    (ids, fault, numbers), x = ids_of(t, 9), t.fp8("", "", 11, 300)
    tables = t("counts", 9), t("records.row_weights", 28), t("progress", 513)
    out = PermutedRows(x, *tables, row_to_token=t("records.row_to_token", 28))
    routing, places = Routing(ids, t("records.weights", 7, 4)), t("records.places", 7)
    native.permute_arrivals(None, x, places, routing, out, t("slot_to_row", 7, 4), fault, t("load", 9))
    return numbers


@case()
def sum_rows(t):
    native.sum_rows(t("y", 28, 3000, dtype=BF16), t("slot_to_row", 7, 4), t("out", 7, 3000, dtype=BF16))
    return "tokens=7 columns=3000 slots=4 pieces=3"


@case((0,), (7,))
def sum_rows_with_tags(t, tokens):
    check = TagCheck(t("tags", 5, 11, dtype=torch.int64)[:, 0], t("mismatch", 5), stamp=13)
    native.sum_rows(
        t("y", 28, 3000, dtype=BF16), t("slot_to_row", tokens, 4), t("out", tokens, 3000, dtype=BF16), check
    )
    return f"{tokens=} columns=3000 slots=4 pieces=3 ranks=5 tag_stride=11 stamp=13"


def messages_of(t, name, wide=0):
    addresses = t(f"{name}.at", 15, 9, dtype=torch.int32 if wide else torch.int16)[:, :6]
    return addresses, f"{name}.messages=15 {name}.slots=6 {name}.bytes={2 + 2 * wide} "


@case((0,), (1,))
def pad_messages(t, wide):
    (outbox, numbers), stamp = messages_of(t, "outbox", wide), (t("tags", 3, 11, dtype=torch.int64)[:, 0], 13)
    tables = t("positions", 4, 3), t("slot_positions", 4, 6)
    native.pad_messages(t("addresses", 4, 6), t("table", 9), outbox, *tables, stamp)
    return numbers + "tag_stride=11 tag=13 tokens=4 capacity=5"


@case()
def read_addresses(t):
    inbox, numbers = messages_of(t, "inbox")
    native.read_addresses(inbox, t("table", 9), t("out", 15, 6), t("fault", 1))
    return numbers + "limit=9"


@case()
def route_relayed(t):
    inbox, numbers = messages_of(t, "read.inbox")
    out = Relayed(t("read.out", 15, 6), t("out_weights", 15, 6), t("sent", 4, 15))
    inputs = (inbox, t("weights", 15, 6)), t("scales", 15, 7), t("headers.at", 8, 4), t("read.table", 24)
    native.route_relayed(*inputs, 3, out, (t("report", 1), 11))
    return numbers + "read.limit=24 headers.ranks=8 first_report=11 neighbours=4 experts_per_rank=3 blocks=7"


@case()
def write_headers(t):
    native.write_headers(t("out.at", 8, 4), 13, (t("report", 1), t("missing", 1), 5))
    return "out.ranks=8 tag=13 node=5"


@case()
def judge_replies(t):
    native.judge_replies(t("headers.at", 8, 4), t("replies", 22, 300), t("reply_rows", 7, 3), t("fault", 1))
    return "headers.ranks=8 tokens=7 columns=300 last=21"


def buffers_of(t, by_slot=1):
    sizes = BufferSizes(ranks=MOST_RANKS, capacity=40, hidden=2100, slots=6, by_slot=by_slot)
    start = HEADER_BYTES + sizes.nbytes(DISPATCH)
    memory = [
        t(f"buffers.memory.{rank}", start + sizes.nbytes(COMBINE), dtype=torch.uint8) for rank in range(MOST_RANKS)
    ]
    buffers = BufferLayout(sizes, 29, memory, start, t("buffers.state", 1), t("buffers.missing", 1))
    numbers = dict(buffers.offsets, rank=29, ranks=MOST_RANKS, capacity=40, columns=2100, slots=6, by_slot=by_slot)
    return buffers, "".join(f"buffers.{name}={value} " for name, value in numbers.items())


@case((0,), (1,))
def send_rows(t, by_slot):
    buffers, numbers = buffers_of(t, by_slot)
    native.send_rows(buffers, t("x", 7, 2100), t("addresses", 7, 6), t("weights", 7, 6), 9, t("reply_rows", 7, 6))
    return numbers + "tokens=7 experts_per_rank=9 listing_ctas=1 pieces=3 x_type=2"


@case((0, 0, 1), (0, 1, 0), (1, 0, 0))
def barrier(t, phase, signals, waits):
    buffers, numbers = buffers_of(t)
    end = PhaseEnd(phase, Flag.FIXED, 7, t("reply_rows", 7), 11, 13, 2.0, t("missing_on_host", 1), t("report", 1))
    native.barrier(buffers, end._replace(tag=17, sequence=t("sequence", 1), mismatch=t("mismatch", 32)), signals, waits)
    numbers += "tag=17 "
    return numbers + f"timeout_ns=2e9 {phase=} {signals=} {waits=} flags=8 tokens=7 most_tokens=11 most_rows=13"


@case()
def barrier_that_lists(t):
    buffers, numbers = buffers_of(t)
    end = PhaseEnd(DISPATCH, Flag.FIXED, 7, t("reply_rows", 7), 11, 13, 2.0, t("missing_on_host", 1), t("report", 1))
    arrivals = t("arrivals.places", 11), t("arrivals.ids", 11, 6), t("arrivals.weights", 11, 6)
    native.barrier(buffers, end, arrivals=arrivals)
    return numbers + "timeout_ns=2e9 signals=1 waits=1 flags=8 tokens=7 most_tokens=11 most_rows=13"


@case((0,))
def list_arrivals(t, by_slot):
    buffers, numbers = buffers_of(t, by_slot)
    native.list_arrivals(buffers, t("out.places", 11), t("out.ids", 11, 6), t("out.weights", 11, 6))
    return numbers + "most_tokens=11 ctas_a_rank=1"


@case()
def reply_rows(t):
    buffers, numbers = buffers_of(t)
    native.reply_rows(
        buffers, t("y", 9, 2100, dtype=BF16), t("places", 11), t("slot_to_row", 11, 6), t("slot_values", 11, 6)
    )
    return numbers + "most_tokens=11 pieces=3"


@case()
def reply_sums(t):
    buffers, numbers = buffers_of(t, 0)
    native.reply_rows(buffers, t("y", 9, 2100, dtype=BF16), t("places", 11), t("slot_to_row", 11, 6), None)
    return numbers + "most_tokens=11 pieces=263"


@case()
def find_k_blocks(t):
    native.find_k_blocks(t("counts", 3), 200, True, KBlocks(t("table", 6, 2), t("sizes", 3), t("owners", 6)))
    return "experts=3 capacity=200 masked=1 k_blocks=6"


@case()
def transpose_rows(t):
    x, out = t.fp8("x", "x_scales", 7, 300), t.fp8("out.values", "out.scales", 300, 768)
    native.transpose_rows(x, t("row_to_token", 28), KBlocks(t("table", 6, 2), None, None), out, 0.5)
    return "out.columns=300 out.factor=0.5 k_blocks=6 band=4"


@case()
def transpose_blocks(t):
    native.transpose_blocks(t.fp8("x", "x_scales", 5, 200, 300), t.fp8("out", "out_scales", 5, 384, 256))
    return "rows=200 columns=300 x_type=3"


@case()
def transpose_blocks_and_keep(t):
    plain = t.fp8("plain", "plain_scales", 5, 200, 300, block_rows=128)
    native.transpose_blocks(t("x", 5, 200, 300, dtype=torch.float32), t.fp8("out", "out_scales", 5, 384, 256), plain)
    return "rows=200 columns=300 x_type=2"


@case()
def activation_gradient(t):
    columns, activations = (
        t.fp8(f"{name}.values", f"{name}.scales", n, 768) for name, n in (("columns", 198), ("activations", 99))
    )
    rows = t.fp8("rows", "row_scales", 28, 256)
    out = ActivationGradients(t("grad_row_weights", 1, 28), rows, columns, activations, t("sums", 6, 198))
    saved, k_blocks = t.fp8("saved", "saved_scales", 28, 256), KBlocks(t("table", 6, 2), None, None)
    native.activation_gradient(t("gradient", 28, 128, dtype=BF16), saved, t("row_weights", 28), k_blocks, GATE, 99, out)
    return (
        GATE_FIELDS + "columns.columns=198 columns.factor=1 activations.columns=99 activations.factor=1 intermediate=99"
    )


@case()
def bias_gradient(t):
    columns = t.fp8("gradient.out.values", "gradient.out.scales", 200, 768)
    out = BiasGradients(t("grad_row_weights", 1, 28), t("sums", 6, 200), columns, 0.5)
    rows = t.fp8("gradient.x", "gradient.x_scales", 7, 200), t("gradient.row_to_token", 28), t("row_weights", 28)
    native.bias_gradient(*rows, KBlocks(t("gradient.table", 6, 2), None, t("owners", 6)), t("bias", 3, 200), out)
    return "gradient.out.columns=200 gradient.out.factor=0.5 gradient.k_blocks=6 gradient.band=4"


@case()
def sum_k_blocks(t):
    native.sum_k_blocks(t("sums", 6, 200), KBlocks(None, t("sizes", 3), None), t("out", 3, 200), True, 0.5)
    return "columns=200 accumulate=1 factor=0.5"


@case()
def find_changes(t):
    values, kept = ([t(f"samples.0.{n}", 3, 40), t(f"samples.1.{n}", 3, 50, dtype=BF16)] for n in ("values", "kept"))
    native.find_changes(values, kept, t("changed", 1))
    return "samples.0.columns=40 samples.0.itemsize=4 samples.1.columns=50 samples.1.itemsize=2"


@case()
def sum_slots(t):
    native.sum_slots(t("parts", 3, 30), t("slot_to_row", 7, 4), t("out", 7, 4))
    return "slots=28 blocks=3 rows=30"
