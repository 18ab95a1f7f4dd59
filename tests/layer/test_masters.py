"""Master weights and their FP8 copies, and how a trainable layer works with the rest of torch."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gradients import all_same, backend, close, gradients, leaves, problem
from helpers import CUDA, float_weights, fp8_weights, numbers, same_bits
from moe_runtime import Experts, select_experts

CPU = torch.device("cpu")


@pytest.mark.parametrize("cached", [False, True])
def test_a_fused_optimisers_step_shows_at_once(device, cached):
    layer, batch = problem(device, cache_weights=cached)
    before = layer(*batch[:3])
    before.backward(batch[3])
    torch.optim.AdamW(layer.parameters(), 0.01, fused=True).step()
    assert not same_bits(layer(*batch[:3]).detach(), before.detach())
    fresh = Experts.from_weights(layer.gate_up, layer.down, top_k=3, trainable=True)
    assert all_same(gradients(layer, *batch), gradients(fresh, *batch))


def test_loads_copies_and_casts_keep_the_cache_true(device):
    (layer, batch), (other, _) = (problem(device, cache_weights=True) for _ in range(2))
    first, state, want = gradients(layer, *batch), copy.deepcopy(layer.state_dict()), gradients(other, *batch)
    assert list(state) == ["gate_up", "down"]
    twin = copy.deepcopy(layer)
    layer.load_weights(other.gate_up, other.down)
    assert all_same(gradients(layer, *batch), want) and all_same(gradients(twin, *batch), first)
    layer.load_state_dict(state)
    assert all_same(gradients(layer, *batch), first)
    got = gradients(layer.float(), *batch)
    assert got[3].dtype == torch.float32 and close(got, first, 4e-3)


def test_the_masters_follow_the_given_weights():
    floats, pairs = float_weights(2, 128, 128), fp8_weights(2, 128, 128)
    assert Experts.from_local(*floats, trainable=True).down.data_ptr() == floats[1].data_ptr()
    assert Experts.from_weights(*floats, trainable=True, dtype=torch.bfloat16).down.dtype == torch.bfloat16
    assert torch.equal(Experts.from_weights(*pairs, trainable=True).down, numbers(pairs[1], 128))
    drawn = Experts(2, 256, 64, trainable=True)
    assert [float(p.detach().std()) for p in drawn.parameters()] == pytest.approx([1 / 16, 1 / 8], rel=0.02)


class Block(torch.nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        self.router = torch.nn.Linear(256, 6, device=device)
        self.experts = problem(device, dtype=torch.float32, **options)[0]

    def forward(self, x):
        return x + self.experts(x, *select_experts(self.router(x), 3, renormalize=True))


def of_block(block, x, call=None):
    (x,) = leaves(x)
    return torch.autograd.grad((block if call is None else call)(x).square().sum(), [x, *block.parameters()])


def test_a_block_with_its_router_compiles_whole_and_once(device):
    torch._dynamo.reset()
    compiled = torch.compile(lambda block, x: block(x), fullgraph=True, dynamic=True, backend=backend(device))
    for index, count in enumerate((70, 130)):
        block, x = Block(device), torch.randn(count, 256, device=device)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            assert close(of_block(block, x, lambda x, block=block: compiled(block, x)), of_block(block, x), 2e-3)
    with torch.no_grad():
        assert close([compiled(block, x)], [block(x)], 2e-3)


@pytest.mark.gpu
def test_the_compilers_own_graphs_follow_new_routing():
    torch._dynamo.reset()
    block = Block(CUDA)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for x in torch.randn(6, 200, 256, device=CUDA):
        assert close(of_block(block, x, compiled), of_block(block, x), 2e-3)


@pytest.mark.parametrize("wants_x", [False, True])
def test_a_compiled_layer_adds_to_its_buffers(device, wants_x):
    layer, (x, ids, weights, grad_output) = problem(device, dtype=torch.float32)
    want = gradients(layer, x, ids, weights, grad_output)[3:]
    layer.accumulate_into(*(buffers := [torch.zeros_like(gradient) for gradient in want]))
    compiled = torch.compile(layer, fullgraph=True, backend=backend(device))
    compiled(x.requires_grad_(wants_x), ids, weights).backward(grad_output)
    assert close(buffers, want, 1e-6)


def test_checkpointing_and_autocast_change_no_bit(device):
    block, x = Block(device), torch.randn(100, 256, device=device)
    selective = partial(create_selective_checkpoint_contexts, [torch.ops.moe_runtime.trained_experts.default])
    for options in ({}, {"context_fn": selective}):
        again = partial(checkpoint, block, use_reentrant=False, **options)
        assert all_same(of_block(block, x, again), of_block(block, x))
    layer, batch = problem(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        got = gradients(layer, *batch)
    assert all_same(got, gradients(layer, *batch))


def test_weights_changed_before_the_backward_pass_are_refused():
    layer, batch = problem(CPU)
    out = layer(*batch[:3])
    layer.load_weights(*float_weights(6, 256, 128))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(batch[3])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"trainable": 1}, "trainable is 1; it must be True or False"),
        ({"cache_weights": True}, "cache_weights is given; it is only for trainable=True"),
        ({"dtype": torch.float32}, "dtype is given"),
        ({"trainable": True, "dtype": torch.int8}, "dtype is torch.int8"),
        ({"trainable": True, "shared_intermediate": 128}, "must stay a module of its own"),
        ({"trainable": True, "gradient_scale": torch.nan}, "gradient_scale is nan"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Experts(2, 128, 128, **options)


@pytest.mark.gpu
def test_an_empty_cache_is_refused_in_a_capture():
    layer, batch = problem(CUDA, cache_weights=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=r"call refresh_weights\(\)"):
        layer(batch[0] + 1, *batch[1:3])
