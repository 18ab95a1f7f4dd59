"""Every activation, with and without biases, in a layer that trains or passes gradients on."""

import copy
import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from accuracy import (
    WEIGHT_GRADIENT,
    Bounds,
    assert_accurate,
    assert_gradients_accurate,
    away_from_the_limit,
    quantized_gradients,
    quantized_layer,
    quantized_mlp,
)
from expert_kinds import ACTIVATIONS, GATE, random_experts
from gradients import all_same, backend, gradients
from helpers import CUDA, capture, error, same_bits, tokens
from moe_kernels.formats import BLOCK
from moe_kernels.records import BAND
from moe_runtime import Experts, clip_grad_norm_, data_parallel, sync_weights
from moe_runtime.testing.calls import in_steps
from ranks import run_ranks

E, H, WIDTH, K = 5, 256, 128, 3
LIMITS = {"top_k": K, "max_tokens": 256}
NAMES = ["gate_up", "down", "gate_up_bias", "down_bias"]
# A bias has only one row for each expert, and the limits of so few rows follow from `row`.
BIAS_GRADIENT = Bounds(total=0.04, slope=0.01, row=0.08)


def assert_parameter_gradients_accurate(got, want):
    for name, ours, wanted in zip(NAMES[: len(got)], got, want, strict=True):
        assert_accurate(ours, wanted, BIAS_GRADIENT if name.endswith("bias") else WEIGHT_GRADIENT, name)


def assert_all_accurate(got, want):
    assert_gradients_accurate(got[:3], want[:3])
    assert_parameter_gradients_accurate(got[3:], want[3:])


class Problem:
    """Experts of which the last gets no token, and a batch with the gradient of its output."""

    def __init__(self, device, activation=GATE, bias=True, count=150, hidden=H, width=WIDTH):
        *self.weights, self.biases = random_experts((E,), hidden, width, device, activation, bias)
        x, ids, routed = tokens(count, hidden, E - 1, K, device)
        ids = away_from_the_limit(x, ids, self.weights[0], activation, self.biases)
        self.batch, self.activation = (x, ids, routed, torch.randn(x.shape).to(x)), activation

    def layer(self, group=None, trainable=True, **options):
        options |= {"biases": self.biases, "activation": self.activation, "trainable": trainable, **LIMITS}
        return Experts.from_weights(*self.weights, group, **options)

    def oracle(self):
        return quantized_gradients(*self.weights, *self.batch, self.activation, self.biases)


@pytest.mark.parametrize("bias, hidden, width", [(False, H, WIDTH), (True, H, WIDTH), (True, 200, 72)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_are_the_oracles_however_the_layer_is_run(device, name, bias, hidden, width):
    problem = Problem(device, ACTIVATIONS[name], bias, hidden=hidden, width=width)
    layer, batch = problem.layer(), problem.batch
    assert list(layer.state_dict()) == NAMES[: 4 if bias else 2]
    want = gradients(layer, *batch)
    assert_all_accurate(want, problem.oracle())
    assert all_same(gradients(problem.layer(cache_weights=True), *batch), want)
    assert all_same(gradients(layer, *batch, call=lambda *args: checkpoint(layer, *args, use_reentrant=False)), want)
    assert all_same(gradients(layer, *batch, call=lambda *args: in_steps(layer, *args)), want)
    served = gradients(problem.layer(trainable=False), *batch)
    if width % 128:  # its FP8 weights are rounded a second time, where up starts inside a block
        assert same_bits(served[0], want[0]) and error(served[1], want[1]) < 0.06
    else:
        assert all_same(served, want[:3])


def test_biases_sum_over_several_k_blocks_and_bands_of_columns(device):
    problem = Problem(device, count=256, hidden=BAND + 200, width=136)
    ids = problem.batch[1]
    assert ids[ids >= 0].bincount().max() > BLOCK
    assert_all_accurate(gradients(problem.layer(), *problem.batch), problem.oracle())


@pytest.mark.parametrize("index", [5, 6], ids=NAMES[2:])
def test_the_bounds_see_a_bias_gradient_that_is_3_percent_off(device, index):
    problem = Problem(device, count=256)
    got = gradients(problem.layer(), *problem.batch)
    got[index] *= 1.03
    with pytest.raises(AssertionError, match=NAMES[index - 3]):
        assert_all_accurate(got, problem.oracle())


@pytest.mark.parametrize("name", ["relu2", "gate"])
def test_it_compiles(device, name):
    problem = Problem(device, ACTIVATIONS[name], count=20)
    for layer in problem.layer(dtype=torch.bfloat16), problem.layer(trainable=False):
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend=backend(device))
        assert all_same(gradients(layer, *problem.batch, call=compiled), gradients(layer, *problem.batch))


@pytest.mark.parametrize("trained", NAMES)
def test_each_parameter_trains_alone(device, trained):
    problem = Problem(device, count=20)
    layer, (*inputs, grad_output) = problem.layer(), problem.batch
    want = gradients(layer, *problem.batch)[3 + NAMES.index(trained)]
    getattr(layer.requires_grad_(False), trained).requires_grad_()
    layer(*inputs).backward(grad_output)
    assert [name for name, parameter in layer.named_parameters() if parameter.grad is not None] == [trained]
    assert same_bits(getattr(layer, trained).grad, want)


def test_buffers_add_up_scaled_gradients_and_are_clipped(device):
    problem = Problem(device, "relu2", count=20)
    layer, (*inputs, grad_output) = problem.layer(), problem.batch
    want = gradients(layer, *problem.batch)[3:]
    buffers = [torch.zeros_like(parameter) for parameter in layer.parameters()]
    with pytest.raises(TypeError, match="gate_up_bias has type NoneType"):
        layer.accumulate_into(*buffers[:2])
    with pytest.raises(ValueError, match="gate_up_bias is given; it must be None, as the layer has no biases"):
        Problem(device, "relu2", bias=False).layer().accumulate_into(*buffers)
    layer.accumulate_into(*buffers)
    layer.gradient_scale = 0.5
    for _ in range(2):
        layer(*inputs).backward(grad_output)
    assert all(parameter.grad is None for parameter in layer.parameters())
    norm = torch.stack([gradient.norm() for gradient in want]).norm()
    assert clip_grad_norm_(layer, 1.0).item() == pytest.approx(norm.item(), rel=1e-4)
    assert all(error(buffer, gradient / norm) < 1e-4 for buffer, gradient in zip(buffers, want, strict=True))


def test_a_cached_layer_and_its_server_follow_the_optimiser(device):
    problem = Problem(device, count=20)
    layer, server = problem.layer(cache_weights=True), problem.layer(trainable=False)
    (*inputs, _), optimizer = problem.batch, torch.optim.AdamW(layer.parameters(), 1e-3, fused=True)
    losses = []
    for _ in range(3):
        losses.append(layer(*inputs).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and not same_bits(layer.down_bias, problem.biases[1])
    layer.down_bias.data += 1  # which no cache could notice
    sync_weights(layer, server)
    assert same_bits(server(*inputs), layer(*inputs))


def test_every_way_to_load_gives_the_same_masters(device):
    problem, options = Problem(device, "relu2"), {"activation": "relu2", "trainable": True}
    first, (gate_up, down), biases = problem.layer(), problem.weights, problem.biases
    by_expert, by_state = (Experts(E, H, WIDTH, bias=True, device=where, **options) for where in ("meta", device))
    assert by_state.gate_up.shape == (E, WIDTH, H) and by_state.down.any() and not by_state.down_bias.any()
    for expert in range(E):
        by_expert.load_expert(expert, gate_up[expert], down[expert], [bias[expert] for bias in biases])
    by_state.load_state_dict(first.state_dict())
    shared = Experts.from_local(gate_up, down, biases=biases, **options)
    assert shared.down_bias.data_ptr() == biases[1].data_ptr()
    for layer in by_expert, by_state, shared, copy.deepcopy(first):
        assert all_same(list(layer.parameters()), [gate_up, down, *biases])


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("width, shared_width", [(128, 128), (128, 384), (256, 384)])
def test_a_shared_expert_adds_its_down_bias_once(device, name, width, shared_width):
    problem = Problem(device, ACTIVATIONS[name], count=60, width=width)
    *shared, biases = random_experts((), H, shared_width, device, problem.activation)
    layer = problem.layer(trainable=False, shared=shared, shared_biases=biases)
    (x, ids, routed, grad_output), gate = problem.batch, torch.rand(60, device=device)

    def oracle(x, routed, gate, biases):
        sparse = quantized_layer(x, ids, routed, *problem.weights, problem.activation, problem.biases)
        return sparse + quantized_mlp(x, *shared, gate, problem.activation, biases)

    results = []
    for call in (lambda x, w, g: layer(x, ids, w, shared_weights=g)), lambda *args: oracle(*args, biases):
        leaves = [tensor.float().clone().requires_grad_() for tensor in (x, routed, gate)]
        out = call(*leaves)
        grad_x, grad_routed, grad_gate = torch.autograd.grad(out, leaves, grad_output.float())
        results.append([out, grad_x, torch.cat([grad_routed, grad_gate[:, None]], 1)])
    assert_gradients_accurate(*results)
    layer.load_shared(*shared)
    assert_accurate(layer(x, ids, routed, shared_weights=gate), oracle(x, routed, gate, None))


def test_bad_shared_biases_are_refused():
    problem, (*shared, biases) = Problem("cpu"), random_experts((), H, 256, "cpu")
    for options, message in [
        ({"shared_biases": biases}, "shared_biases is given; it must be None, as shared is"),
        ({"shared": shared, "shared_biases": biases[::-1]}, r"biases\[0\] has shape \[256\]; it must be \[512\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            problem.layer(trainable=False, **options)
    with pytest.raises(ValueError, match="bias=True"):
        Experts.from_weights(*problem.weights, shared=shared, shared_biases=biases)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["relu2", "gate"])
def test_a_graph_of_both_passes_follows_new_biases(name):
    problem = Problem(CUDA, ACTIVATIONS[name])
    layer = problem.layer(dtype=torch.bfloat16)
    gradients(layer, *problem.batch)
    graph, got = capture(lambda: gradients(layer, *problem.batch))
    for bias in layer.gate_up_bias, layer.down_bias:
        bias.data.neg_()
    graph.replay()
    for _ in range(4):  # the later calls are warm
        assert all_same(gradients(layer, *problem.batch), got)


def _halves(group, problem):
    mine = slice(90, None) if group.rank() else slice(90)
    return mine, [tensor[mine] for tensor in problem.batch]


def _over_each_transport(group, device):
    for activation in ACTIVATIONS.values():
        problem = Problem(device, activation, bias=activation != "geglu")
        (mine, batch), oracle = _halves(group, problem), problem.oracle()
        for dispatcher in "collective", "peer":
            layer = problem.layer(group, dispatcher=dispatcher)
            got = gradients(layer, *batch)
            assert_all_accurate(got, [t[mine] for t in oracle[:3]] + [t[layer.local_experts] for t in oracle[3:]])
            assert all_same(gradients(problem.layer(group, False, dispatcher=dispatcher), *batch), got[:3])


def _under_wrappers(group, device, activation):
    """Each wrapper gives the gradient of the mean of the two ranks' losses."""
    problem, mesh = Problem(device, activation), init_device_mesh(device.type, (2,))
    (_, (*inputs, grad_output)), want = _halves(group, problem), [t / 2 for t in problem.oracle()[3:]]
    norm = torch.stack([gradient.norm() for gradient in want]).norm()
    sharded = fully_shard(problem.layer(cache_weights=True), mesh=mesh, shard_placement_fn=lambda _: Shard(1))
    sharded.reset_parameters()
    sharded.load_weights(*problem.weights, problem.biases)
    for model in data_parallel(problem.layer(group)), data_parallel(problem.layer()), problem.layer(mesh), sharded:
        layer = getattr(model, "module", model)
        if layer.group is not None:
            layer.gradient_scale = 0.5
        model(*inputs).backward(grad_output)
        assert clip_grad_norm_(model, math.inf).item() == pytest.approx(norm.item(), rel=0.01)
        got = [parameter.grad for parameter in layer.parameters()]
        if hasattr(got[0], "full_tensor"):
            assert_parameter_gradients_accurate([gradient.full_tensor() for gradient in got], want)
        else:
            assert_parameter_gradients_accurate(got, [whole[layer.local_experts] for whole in want])

        server = Problem(device, activation).layer(group, False, placement=[[4, 0, 1], [1, 2, 3]])
        sync_weights(model, server, group)
        wanted = problem.layer(group, False, placement=server.placement)
        assert all_same(list(server.state_dict().values()), list(wanted.state_dict().values()))


def _two_ranks(group, device):
    _over_each_transport(group, device)
    for activation in GATE, "relu2":
        _under_wrappers(group, device, activation)

    layer = Problem(device).layer(group)
    theirs = Problem(device).layer(group, placement=layer.placement[::-1]).state_dict()
    with pytest.raises(RuntimeError, match="down_bias holds experts"):
        layer.load_state_dict({**layer.state_dict(), "down_bias": theirs["down_bias"]})


def test_two_ranks_train_over_each_transport_and_under_each_wrapper(device):
    run_ranks(_two_ranks, 2, device)
