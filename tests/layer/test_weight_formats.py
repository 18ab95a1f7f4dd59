"""A layer keeps its experts in the format that it is given."""

import copy
import io

import pytest
import torch

from accuracy import (
    assert_accurate,
    assert_gradients_accurate,
    away_from_the_limit,
    part_of,
    quantized_gradients,
    quantized_mlp,
)
from expert_kinds import GATE, random_experts
from gradients import all_same, backend, gradients
from helpers import CUDA, capture, same_bits, tokens
from internals import weight_addresses
from moe_kernels.formats import WEIGHT_FORMATS, has_aligned_rows, weight_of
from moe_runtime import Experts, sync_weights
from moe_runtime.layer.fp8_formats import FP8_FORMATS
from ranks import run_ranks

E, H, WIDTH, K = 4, 256, 128, 2
OPTIONS = {"activation": GATE, "top_k": K, "max_tokens": 128, "batch_invariant": True}
every_format = pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)


def experts_in(weight_format, device, lead=(E,), hidden=H, width=WIDTH):
    return random_experts(lead, hidden, width, device, weight_format=weight_format)


def layer_of(experts, group=None, build=Experts.from_weights, **options):
    return build(*experts[:2], group, biases=experts[2], **OPTIONS, **options)


def empty_layer(weight_format, device):
    return Experts(E, H, WIDTH, bias=True, weight_format=weight_format, device=device, **OPTIONS)


def tensors_of(experts):
    return [tensor for part in experts for tensor in part if tensor is not None]


def batch_on(device, count=100, hidden=H):
    x, ids, routed = tokens(count, hidden, E, K, device)
    return x, ids, routed, torch.randn(x.shape).to(x)


@pytest.mark.parametrize(
    "weight_format, hidden, width",
    [*((name, H, WIDTH) for name in WEIGHT_FORMATS), ("mxfp4", 160, 96), ("nvfp4", 144, 80), ("fp8_rows", 200, 72)],
)
def test_it_holds_the_given_bytes_and_passes_gradients_on(device, weight_format, hidden, width):
    experts, batch = experts_in(weight_format, device, hidden=hidden, width=width), batch_on(device, hidden=hidden)
    batch[1].copy_(away_from_the_limit(*batch[:2], experts[0], GATE, experts[2]))
    layer = layer_of(experts)
    assert layer.weight_format == weight_format and all_same(list(layer.buffers()), tensors_of(experts))
    got = gradients(layer, *batch)
    assert_gradients_accurate(got, quantized_gradients(*experts[:2], *batch, GATE, experts[2])[:3])
    moved = layer.to("meta").to_empty(device=device)
    moved.load_weights(*experts)
    assert same_bits(moved(*batch[:3]), got[0])


def test_mxfp4_takes_under_056_bytes_a_weight_at_the_size_of_gpt_oss():
    layer = Experts(128, 2880, 2880, bias=True, weight_format="mxfp4", device="meta")
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) < 0.56 * 128 * 3 * 2880**2


@pytest.mark.parametrize("weight_format", ["mxfp4", "nvfp4", "int4_g32_zeros"])
def test_scales_keep_aligned_rows_in_a_move_so_that_no_call_copies_them(device, weight_format):
    layer = layer_of(experts_in(weight_format, "cpu", hidden=160, width=96)).to(device)
    read_by_tma = [buffer for name, buffer in layer.named_buffers() if not name.endswith(("bias", "row_scales"))]
    assert len(read_by_tma) >= 4 and all(map(has_aligned_rows, read_by_tma))


@every_format
def test_every_way_to_load_gives_the_same_layer(device, weight_format):
    experts, inputs = experts_in(weight_format, device), batch_on(device, 9)[:3]
    first, aliased = layer_of(experts), layer_of(experts, build=Experts.from_local)
    assert weight_addresses(aliased) == [tensor.data_ptr() for tensor in tensors_of(experts)]
    by_expert, by_state, synced = (empty_layer(weight_format, where) for where in ("meta", device, device))
    for exported in first.export_weights(as_stored=True):
        assert type(exported.down) is type(experts[1])
        by_expert.load_expert(*exported)
    torch.save(first.state_dict(), file := io.BytesIO())
    by_state.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    sync_weights(first, synced)
    cast = copy.deepcopy(first).cpu().to(device, torch.bfloat16).half()
    for layer in aliased, by_expert, by_state, synced, cast:
        assert same_bits(layer(*inputs), first(*inputs))


@every_format
def test_another_format_is_refused_by_name_and_changes_nothing(weight_format):
    layer = layer_of(experts := experts_in(weight_format, "cpu"))
    for other in sorted(set(WEIGHT_FORMATS) - set(FP8_FORMATS if weight_format in FP8_FORMATS else [weight_format])):
        theirs, names = experts_in(other, "cpu"), f"{other!r}.*{weight_format!r}"
        with pytest.raises(ValueError, match=names):
            layer.load_weights(*theirs)
        with pytest.raises(ValueError, match=names):
            layer.load_expert(0, *(part_of(part, 0) for part in theirs))
        with pytest.raises(ValueError, match=names):
            layer_of(theirs, weight_format=weight_format)
        with pytest.raises(ValueError, match=f"down has the format {other}; it must have gate_up's, {weight_format}"):
            layer_of((experts[0], *theirs[1:]))
        with pytest.raises(RuntimeError, match=names):
            layer.load_state_dict(layer_of(theirs).state_dict(), strict=False)
        with pytest.raises(ValueError, match="with weight_format="):
            sync_weights(layer_of(theirs), layer)
    assert all_same(list(layer.buffers()), tensors_of(experts))
    assert layer(*batch_on("cpu", 3)[:3]).isfinite().all()


def test_what_a_format_cannot_do_is_named():
    floats, layer = experts_in(None, "cpu"), empty_layer("mxfp4", "meta")
    shared = experts_in(None, "cpu", ())[:2]
    for call, message in [
        (lambda: layer.load_weights(*floats), "are float tensors; they must have the layer's weight_format, 'mxfp4'"),
        (lambda: layer_of(experts_in("mxfp4", "cpu"), shared=shared), "shared gate_up and down are float tensors"),
        (lambda: empty_layer("int4", "meta"), "weight_format is 'int4'; it must be one of 'fp8', "),
        (lambda: Experts(E, H, 72, weight_format="mxfp4"), "intermediate is 72; .* a multiple of 32"),
        (lambda: Experts(E, H, WIDTH, weight_format="mxfp4", trainable=True), "with trainable=True it must be 'fp8'"),
        (lambda: sync_weights(layer_of(floats, trainable=True), empty_layer("mxfp4", "cpu")), "weight_format='mxfp4'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert all(buffer.is_meta for buffer in layer.buffers())


@every_format
def test_a_trainable_layer_dequantises_it(device, weight_format):
    experts = experts_in(weight_format, device)
    want = [*(weight_of(*weight).dequantize() for weight in experts[:2]), *experts[2]]
    loaded = Experts(E, H, WIDTH, bias=True, trainable=True, device="meta", **OPTIONS)
    loaded.load_weights(*experts)
    for layer in loaded, layer_of(experts, trainable=True), layer_of(experts, None, Experts.from_local, trainable=True):
        assert layer.weight_format == "fp8" and all_same(list(layer.parameters()), want)


@every_format
@pytest.mark.parametrize("width, shared_width", [(128, 128), (128, 384), (256, 384), (256, 128)])
def test_a_shared_expert_is_cut_with_its_scales(device, weight_format, width, shared_width):
    *shared, biases = experts_in(weight_format, device, (), width=shared_width)
    layer = layer_of(experts_in(weight_format, device, width=width), shared=shared, shared_biases=biases)
    x, ids, routed, _ = batch_on(device, 20)
    assert_accurate(layer(x, ids.fill_(-1), routed), quantized_mlp(x, *shared, None, GATE, biases))


def test_it_compiles(device):
    layer, batch = layer_of(experts_in("int4_g32_zeros", device)), batch_on(device, 9)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend(device))
    assert all_same(gradients(layer, *batch, call=compiled), gradients(layer, *batch))


@pytest.mark.gpu
@every_format
def test_a_graph_gives_nothing_finite_after_a_failed_sync_and_follows_a_load(weight_format, monkeypatch):
    layer, source = (layer_of(experts_in(weight_format, CUDA)) for _ in range(2))
    x, ids, routed, _ = batch_on(CUDA, 9)
    layer(x, ids.clamp_(min=0), routed)
    graph, out = capture(lambda: layer(x, ids, routed))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(layer, "load_expert", lambda *_: 1 / 0)
        sync_weights(source, layer)
    graph.replay()
    assert not out.isfinite().any()
    sync_weights(source, layer)
    graph.replay()
    assert same_bits(out, source(x, ids, routed))


def _two_ranks(group, device):
    for weight_format in WEIGHT_FORMATS:
        experts, others = (experts_in(weight_format, device) for _ in range(2))
        inputs = [tensor[: 5 + 9 * group.rank()] for tensor in batch_on(device, 14)[:3]]
        want = layer_of(experts)(*inputs)
        for dispatcher in "collective", "peer":
            layer = layer_of(experts, group, dispatcher=dispatcher, placement=[[0, 1, 2], [2, 3]])
            for placement in [[0, 1, 2], [2, 3]], [[3, 0, 2], [1, 0]]:
                layer.rebalance(placement)
                assert all(same_bits(layer(*inputs, layout), want) for layout in ("contiguous", "masked"))
        target = layer_of(others, group)
        sync_weights(layer, target, group)
        assert same_bits(target(*inputs), want)
    with pytest.raises(ValueError, match=r"weight_format is 'mxfp4' on rank 0 and 'nvfp4' on rank 1"):
        Experts(E, H, WIDTH, group, weight_format=("mxfp4", "nvfp4")[group.rank()], device=device)


def test_two_ranks_give_the_bits_of_one_after_a_rebalance_and_a_sync(device):
    run_ranks(_two_ranks, 2, device)
