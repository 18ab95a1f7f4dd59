"""`fused_experts`: the stateless layer for one rank."""

import pytest
import torch

from gradients import all_same, backend, gradients, leaves
from helpers import CUDA, capture, float_weights, fp8_weights, same_bits, strided, tokens
from internals import idle_arenas, recorded_kernels
from moe_kernels import launch_cache, quantize
from moe_runtime import Experts, Gate, Workspace, fused_experts, query_fused_experts

E, H, WIDTH, K = 6, 256, 128, 3


def own_memory(nbytes, device):
    """Unaligned, and full of bytes that are NaN as any float and -1 as an index."""
    return torch.full((nbytes + 3,), 255, dtype=torch.uint8, device=device)[3:]


@pytest.mark.parametrize("count, top_k", [(0, 3), (1, 1), (7, 0), (33, 3), (900, 8)])
@pytest.mark.parametrize("hidden, width", [(H, WIDTH), (100, 72)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_has_the_layers_bits_in_the_memory_that_it_asks_for(device, count, top_k, hidden, width, dtype):
    weights, (x, *routing) = fp8_weights(E, hidden, width, device), tokens(count, hidden, E, top_k, device, dtype)
    want = Experts.from_local(*weights)(x, *routing)
    nbytes = query_fused_experts(count, top_k, E, hidden, width, device=device).workspace_bytes
    workspace = Workspace.over(own_memory(nbytes, device))
    for given in (None, Workspace(), workspace) * 3:
        got = fused_experts(x, *weights, *routing, workspace=given)
        assert got.dtype == dtype and same_bits(got, want)
    assert idle_arenas(workspace, device)[0].peak <= workspace.nbytes


def test_operands_may_come_in_any_form(device):
    floats, (x, ids, weights) = float_weights(E, H, WIDTH, device), tokens(40, H, E, K, device)
    want, (gate_up, down) = Experts.from_weights(*floats)(x, ids, weights), floats
    values, scales = quantize(x)
    shifted = torch.zeros(values.numel() + 1, dtype=torch.uint8, device=device)[1:].view(values.shape)
    shifted = shifted.copy_(values.view(torch.uint8)).view(values.dtype)
    for form in (x, strided(x), (values, scales), (values, scales), (shifted, scales), [values, strided(scales)]):
        assert same_bits(fused_experts(form, gate_up, down, ids, weights), want)
    assert same_bits(fused_experts(x, gate_up.chunk(2, 1), down, strided(ids.int()), strided(weights)), want)


def test_out_may_be_x_or_have_another_type(device):
    weights, (x, *routing) = fp8_weights(E, H, WIDTH, device), tokens(40, H, E, K, device)
    want = fused_experts(x, *weights, *routing)
    for _ in range(3):
        own, wide = x.clone(), strided(x.float())
        assert fused_experts(own, *weights, *routing, out=own) is own and same_bits(own, want)
        assert same_bits(fused_experts(x, *weights, *routing, out=wide).bfloat16(), want)


@pytest.mark.parametrize("count", [3, 2000])
@pytest.mark.parametrize("own", [[], [7], [9, 2, 5, 0]])
def test_an_expert_map_selects_this_ranks_experts(device, count, own):
    gate_up, down = float_weights(12, H, WIDTH, device)
    x, ids, weights = tokens(count, H, 12, K, device)
    table = torch.full((12,), -1, dtype=torch.int32, device=device)
    table[own] = torch.arange(len(own), dtype=torch.int32, device=device)
    want = fused_experts(x, gate_up, down, ids.where((table[ids] >= 0) & (ids >= 0), -1), weights)
    assert same_bits(fused_experts(x, gate_up[own], down[own], ids, weights, expert_map=table), want)
    assert bool(want.any()) == bool((table[ids[ids >= 0]] >= 0).any())


@pytest.mark.parametrize("hidden, width", [(H, WIDTH), (100, 72)])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_have_the_layers_bits(device, hidden, width, compiled):
    layer = Experts.from_weights(*float_weights(E, hidden, width, device), top_k=K, trainable=True)
    batch = *tokens(150, hidden, E, K, device), torch.randn(150, hidden, device=device).bfloat16()

    def call(x, ids, weights):
        return fused_experts(x, layer.gate_up, layer.down, ids, weights)

    call = torch.compile(call, fullgraph=True, backend=backend(device)) if compiled else call
    for _ in range(4):
        assert all_same(gradients(layer, *batch, call=call), gradients(layer, *batch))


def test_gradients_reach_only_what_is_float_and_on_this_rank(device):
    (x, ids, weights), (gate_up, down) = tokens(50, H, 2 * E, K, device), float_weights(E, H, WIDTH, device)
    table = torch.tensor([-1] * E + list(range(E)), dtype=torch.int32, device=device)
    grad_output, (weights, gate, up, fused) = torch.randn_like(x), leaves(weights, *gate_up.chunk(2, 1), gate_up)
    got = fused_experts(quantize(x), (gate, up), down, ids, weights, expert_map=table)
    want = fused_experts(x, fused, down, (ids - E).clamp(min=-1), weights)
    grad_weights, *halves = torch.autograd.grad(got, [weights, gate, up], grad_output)
    assert all_same([grad_weights, torch.cat(halves, 1)], torch.autograd.grad(want, [weights, fused], grad_output))
    assert grad_weights[ids >= E].all() and not grad_weights[ids < E].any()


@pytest.mark.parametrize("activation", ["swiglu", Gate(limit=1)])
def test_it_compiles_without_a_graph_break(device, activation):
    weights, biases = fp8_weights(E, H, WIDTH, device), (torch.randn(E, 2 * WIDTH), torch.randn(E, H))
    biases = None if activation == "swiglu" else tuple(bias.to(device) for bias in biases)

    def call(x, ids, routed):
        return 2 * fused_experts(x, *weights, ids, routed, activation=activation, biases=biases)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend(device))
    for count in (5, 70, 70, 70):
        batch = tokens(count, H, E, K, device)
        assert same_bits(compiled(*batch), call(*batch))


def test_a_call_without_a_backward_pass_says_so(device):
    weights, (x, *routing) = fp8_weights(E, H, WIDTH, device), tokens(5, H, E, K, device)
    with pytest.raises(NotImplementedError, match="was given out"):
        fused_experts(x.requires_grad_(), *weights, *routing, out=x.detach().clone()).sum().backward()


def test_bad_arguments_are_named_after_a_good_call_too(device):
    (gate_up, down), (x, ids, weights) = fp8_weights(E, H, WIDTH, device), tokens(5, H, E, K, device)
    good = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "router_weights": weights}
    memory, table = own_memory(1 << 20, device), torch.zeros(E, dtype=torch.int32, device=device)
    inside = memory[1021:][: x.nbytes].view(x.dtype).view(x.shape)
    for change, message in [
        ({"x": None}, "x has type NoneType"),
        ({"x": (None, None)}, r"x\[0\] has type"),
        ({"x": quantize(x)[0]}, "x is an FP8 tensor without scales"),
        ({"x": x[:, :8]}, r"down\[0\] has shape"),
        ({"expert_ids": ids.tolist()}, "expert_ids has type list"),
        ({"expert_ids": ids[:4]}, "expert_ids has shape"),
        ({"router_weights": ids}, "router_weights has dtype"),
        ({"expert_map": table.long()}, "expert_map has dtype"),
        ({"gate_up": (gate_up[0].view(torch.int32), gate_up[1])}, r"gate_up\[0\] has dtype torch.int32"),
        ({"activation": "silu"}, "activation is 'silu'; it must be one of 'swiglu'"),
        ({"activation": ["swiglu"]}, "activation is"),
        ({"activation": "relu2"}, r"gate_up\[0\] has shape \[6, 256, 256\]; it must be \[6, 128, 256\]"),
        ({"biases": (weights, weights)}, r"biases\[0\] has shape"),
        ({"out": x[:4]}, "out has shape"),
        ({"out": "x"}, "out has type str"),
        ({"workspace": memory}, "workspace has type Tensor"),
        ({"workspace": Workspace.over(memory[:1000])}, "workspace has .* bytes of the caller's; it must have"),
        ({"workspace": Workspace.over(memory), "out": inside}, "out overlaps the workspace"),
    ]:
        fused_experts(**good), fused_experts(**good, workspace=Workspace.over(memory))
        with pytest.raises((TypeError, ValueError), match=message):
            fused_experts(**good | change)


@pytest.mark.parametrize("in_map", [False, True])
def test_an_id_out_of_range_raises(device, in_map):
    weights, (x, ids, routed) = fp8_weights(E, H, WIDTH, device), tokens(5, H, E, K, device)
    table = torch.arange(E, dtype=torch.int32, device=device)
    ids[0, 0] = 0
    want, bad = fused_experts(x, *weights, ids, routed, expert_map=table), table if in_map else ids[0]
    bad[0] = 77
    with pytest.raises(ValueError, match=r"expert_(ids|map) h[eo]lds? 77"):
        for _ in range(2):  # on a GPU it is the next call that raises
            fused_experts(x, *weights, ids, routed, expert_map=table).cpu()
    bad[0] = 0
    assert same_bits(fused_experts(x, *weights, ids, routed, expert_map=table), want)


def test_the_callers_memory_is_not_ours_to_manage():
    workspace = Workspace.over(torch.empty(1000, 3))
    assert 12000 - 512 < workspace.nbytes <= 12000
    with pytest.raises(RuntimeError, match="caller's own memory"):
        workspace.release()
    for memory, message in [
        (12, "type int"),
        (torch.empty(8, 8).T, "strides"),
        (torch.empty(8, device="meta"), "meta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Workspace.over(memory)


def test_the_query_says_what_is_tuned(device):
    support = query_fused_experts(64, 8, 128, 2048, 768, device=device)
    assert support.tuned == (device.type == "cuda") == (support.reason is None)
    other = query_fused_experts(64, 4, 128, 2880, 96, activation="geglu", bias=True, device=device)
    assert other.tuned == support.tuned
    other = query_fused_experts(64, 8, 128, 100, 768, device=device)
    assert not other.tuned and ("hidden" if support.tuned else "cpu") in other.reason
    assert not query_fused_experts(1, 1, 1, 128, 128, device="cuda:99").tuned
    with pytest.raises(ValueError, match="tokens is -1"):
        query_fused_experts(-1, 8, 128, 2048, 768)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 64, 3000])
@pytest.mark.parametrize("memory", ["torch's", "workspace", "caller's"])
def test_a_graph_reads_its_inputs_anew(count, memory):
    weights, batch = fp8_weights(E, H, WIDTH, CUDA), tokens(count, H, 2 * E, K, CUDA)
    nbytes = query_fused_experts(count, K, E, H, WIDTH).workspace_bytes
    workspace = {"workspace": Workspace(), "caller's": Workspace.over(own_memory(nbytes, CUDA))}.get(memory)
    table = torch.empty(2 * E, dtype=torch.int32, device=CUDA).random_(-1, E)

    def call(workspace=workspace):
        return fused_experts(batch[0], *weights, *batch[1:], expert_map=table, workspace=workspace)

    call()
    graph, out = capture(call)
    for _ in range(3):
        table.random_(-1, E)
        for tensor, new in zip(batch, tokens(count, H, 2 * E, K, CUDA), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert same_bits(out, call(None))


@pytest.mark.gpu
@pytest.mark.parametrize("workspace", [None, Workspace()])
def test_a_warm_call_is_the_layers_launches(workspace):
    weights, batches = fp8_weights(E, H, WIDTH, CUDA), [tokens(9, H, E, K, CUDA) for _ in range(6)]
    layer = Experts.from_local(*weights)
    want, got = [layer(*batch) for batch in batches], [torch.empty_like(x) for x, *_ in batches]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for copy, (x, *routing) in zip(got, batches, strict=True):  # a kept output could move the borrowed memory
            copy.copy_(fused_experts(x, *weights, *routing, workspace=workspace))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all_same(got, want) and len(set(recorded_kernels())) == 1
    assert sum(recording.replay is not None for recording in launch_cache.recordings()) >= 2
