"""A layer's call that is like an earlier one repeats that one's launches."""

import copy
import gc
import weakref

import pytest
import torch

from gradients import all_same, close, gradients, problem
from helpers import CUDA, capture, float_weights, fp8_weights, same_bits, strided, tokens
from internals import idle_arenas, recorded_kernels
from moe_kernels import launch_cache, quantize
from moe_runtime import Experts, Workspace, expert_mlp

pytestmark = pytest.mark.gpu
E, H, WIDTH, K = 6, 256, 128, 3


def remembered():
    return len(recorded_kernels())


def checked(layer, *batch, **options):
    return copy.deepcopy(layer)(*batch, **options)


def churn():
    """Overwrites the memory that the allocator has taken back."""
    return [torch.full((size,), 255, dtype=torch.uint8, device=CUDA) for size in (512, 4096, 1 << 16, 1 << 20) * 8]


@pytest.mark.parametrize("count", [1, 200, 900])
@pytest.mark.parametrize("hidden, width", [(H, WIDTH), (100, 72)])
def test_inputs_may_lie_anywhere(count, hidden, width):
    layer = Experts.from_local(*float_weights(E + 1, hidden, width, CUDA), top_k=K, shared_intermediate=width)
    calls = [(tokens(count, hidden, E, K, CUDA), torch.rand(count, device=CUDA)) for _ in range(4)]
    shifted = torch.randn(count * hidden + 1, device=CUDA).bfloat16()[1:].view(count, hidden)
    calls.append(((shifted, *calls[0][0][1:]), calls[0][1]))
    got = [layer(*batch, shared_weights=gate) for batch, gate in calls]
    assert remembered() == 1
    for out, (batch, gate) in zip(got, calls, strict=True):
        assert same_bits(out, checked(layer, *batch, shared_weights=gate))


def test_a_call_that_copies_is_not_remembered():
    weights = fp8_weights(E, H, WIDTH, CUDA)
    unaligned = [(strided(values.view(torch.uint8)).view(values.dtype), scales) for values, scales in weights]
    plain, unreserved = (Experts.from_local(*weights, top_k=K) for _ in range(2))
    unreserved.workspace = Workspace(4096)
    for layer, change in [
        (Experts.from_local(*weights, top_k=K), strided),
        (Experts.from_local(*unaligned, top_k=K), torch.clone),
        (Experts.from_local(*weights, top_k=K, max_tokens=7, max_decode_tokens=7), torch.clone),
        (unreserved, torch.clone),
    ]:
        for count in (20, 20, 900, 900):
            x, ids, routed = tokens(count, H, E, K, CUDA)
            want = plain(x, ids, routed)
            launch_cache.clear()
            assert same_bits(layer(x, change(ids), routed), want) and remembered() == 0
            churn()


def test_inputs_at_one_address_are_not_confused():
    layer, (x, ids, _) = Experts.from_local(*fp8_weights(E, H, WIDTH, CUDA)), tokens(1, H, E, K, CUDA)
    layer(x, ids, x[:, :K])
    elsewhere = torch.rand_like(x)[:, :K]
    assert same_bits(layer(x, ids, elsewhere), checked(layer, x, ids, elsewhere))


def test_new_weights_are_used_wherever_they_lie():
    layer, other = (Experts.from_weights(*fp8_weights(E, H, WIDTH, CUDA), top_k=K) for _ in range(2))
    batch, kept = tokens(9, H, E, K, CUDA), list(layer.buffers())
    layer(*batch)
    layer.load_state_dict(other.state_dict(), assign=True)
    assert same_bits(layer(*batch), other(*batch)) and kept[0] is not next(layer.buffers())
    layer.cpu()(*(t.cpu() for t in batch))
    churn()
    assert same_bits(layer.cuda()(*batch), other(*batch))
    layer.to("meta").to_empty(device=CUDA)
    with pytest.raises(ValueError, match="have no weights"):
        layer(*batch)


def test_a_replay_follows_a_grown_workspace_and_keeps_no_layer_alive():
    workspace, batch = Workspace(), tokens(9, H, E, K, CUDA)
    layer = Experts.from_weights(*fp8_weights(E, H, WIDTH, CUDA), top_k=K, max_tokens=16, workspace=workspace)
    want = layer(*batch)
    graph, replayed = capture(lambda: layer(*batch))  # noqa: F821
    workspace.reserve(2 * workspace.nbytes)
    assert same_bits(layer(*batch), want) and idle_arenas(workspace, CUDA)[-1].nbytes == workspace.nbytes
    churn()
    graph.replay()
    assert same_bits(replayed, want)
    alive = [weakref.ref(buffer) for buffer in layer.buffers()]
    del layer
    gc.collect()
    assert not any(reference() is not None for reference in alive)


def test_expert_mlp_reads_its_inputs_anew():
    workspace, out = Workspace(), torch.empty(E, 40, H, dtype=torch.bfloat16, device=CUDA)
    rows, weights = torch.randn(E, 40, H, device=CUDA), float_weights(E, H, WIDTH, CUDA)
    pairs, counts, row_weights = fp8_weights(E, H, WIDTH, CUDA), torch.full((E,), 40, device=CUDA), rows[..., 0].abs()
    for args, is_remembered in [
        ((rows, *pairs, counts.int(), row_weights), True),
        ((quantize(rows), *pairs, counts.int(), None), True),
        ((rows, *weights, counts.int(), row_weights), False),
        ((rows, *pairs, counts, row_weights), False),
        ((rows, *pairs, counts.int(), row_weights.half()), False),
        ((strided(rows), *pairs, counts.int(), row_weights), False),
    ]:
        before = remembered()
        for _ in range(3):
            args[3].random_(41), rows.normal_(), weights[1].normal_()
            want = torch.where(torch.arange(40, device=CUDA)[:, None] < args[3][:, None, None], expert_mlp(*args), 0)
            churn()
            assert same_bits(expert_mlp(*args, out.zero_(), workspace), want)
        assert remembered() == before + is_remembered


def replayed_passes():
    """Which of the forward and the backward pass have been replayed."""
    replayed = [recording for recording in launch_cache.recordings() if recording.replay]
    return len({any("wgrad" in launch[0] for launch in recording.launches) for recording in replayed})


@pytest.mark.parametrize(
    "options, change, replays",
    [
        ({"count": 900, "cache_weights": True}, torch.clone, 2),
        ({"count": 9}, torch.clone, 2),
        ({"count": 600, "hidden": 200, "width": 72, "dtype": torch.float32}, torch.clone, 2),
        ({"count": 600, "hidden": 128, "width": 1152}, torch.clone, 2),
        ({"hidden": 101}, torch.clone, 1),  # a weight's gradient is copied
        ({"placement": [[5, 0, 3, 1, 2, 4]]}, torch.clone, 2),
        ({}, strided, 1),
    ],
)
def test_training_passes_read_their_inputs_and_weights_anew(options, change, replays):
    layer, (x, ids, weights, grad_output) = problem(CUDA, **options)
    steps = []
    for _ in range(8):
        layer.down.data.mul_(-1.1), layer.refresh_weights()
        batch = [*tokens(*x.shape, E, K, CUDA, x.dtype), torch.randn_like(grad_output)]
        steps.append((copy.deepcopy(layer.state_dict()), batch, gradients(copy.deepcopy(layer), *batch)))
    launch_cache.clear()
    for state, (x, ids, weights, grad_output), want in steps:
        layer.load_state_dict(state)
        assert all_same(gradients(layer, x, change(ids), weights, grad_output), want)
        churn()
    assert replayed_passes() >= replays


def test_a_replayed_backward_pass_follows_the_layers_settings():
    layer, batch = problem(CUDA, dtype=torch.float32)
    want = [gradient.cpu() for gradient in gradients(layer, *batch)[3:]]
    for scale in [1.0] * 5 + [0.5] * 5:
        layer.gradient_scale = scale
        assert all_same(gradients(layer, *batch)[3:], [scale * gradient for gradient in want])
    layer.accumulate_into(*(buffers := [torch.zeros_like(parameter) for parameter in layer.parameters()]))
    for _ in range(6):
        layer(*batch[:3]).backward(batch[3])
    assert replayed_passes() == 2 and close(buffers, [3 * gradient for gradient in want], 1e-6)
