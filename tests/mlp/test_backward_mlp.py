"""The gradients of `expert_mlp`."""

import pytest
import torch

from accuracy import (
    ROUTER_GRADIENT,
    TOKEN_GRADIENT,
    WEIGHT_GRADIENT,
    assert_accurate,
    quantized_gradients,
)
from gradients import all_same, backend, leaves
from helpers import CUDA, capture, float_weights, same_bits, strided
from moe_kernels import quantize, quantize_weights
from moe_runtime import Workspace, expert_mlp

COUNTS, CAPACITY = [130, 0, 1, 64, 150], 150


def problem(device, masked, hidden=256, width=128, counts=COUNTS):
    """Rows, gate_up, down and the rows' weights; the counts; the output's gradient; each row's expert or -1."""
    if masked:
        owners = torch.where(torch.arange(CAPACITY) < torch.tensor(counts)[:, None], torch.arange(5)[:, None], -1)
    else:
        owners = torch.full((400,), -1)
        owners[: sum(counts)] = torch.arange(5).repeat_interleave(torch.tensor(counts))
    rows, grad_output = torch.randn(2, *owners.shape, hidden).bfloat16()
    row_weights = torch.rand(owners.shape)
    rows[owners < 0] = grad_output[owners < 0] = row_weights[owners < 0] = torch.nan
    operands = [t.to(device) for t in (rows, *float_weights(5, hidden, width), row_weights)]
    return operands, torch.tensor(counts, device=device), grad_output.to(device), owners.to(device)


def ours(operands, counts, grad_output, call=expert_mlp):
    rows, gate_up, down, row_weights = inputs = leaves(*operands)
    return torch.autograd.grad(call(rows, gate_up, down, counts, row_weights), inputs, grad_output)


def assert_as_the_oracles(got, operands, grad_output, owners):
    """To the oracle a row is a token with one slot. `got` may be the rows' gradient alone."""
    rows, gate_up, down, row_weights = operands
    batch = rows.flatten(0, -2), owners.view(-1, 1), row_weights.view(-1, 1), grad_output.flatten(0, -2)
    _, grad_rows, grad_row_weights, *grad_weights = quantized_gradients(gate_up, down, *batch)
    assert_accurate(got[0], grad_rows.view(rows.shape), TOKEN_GRADIENT, "the rows' gradient")
    if len(got) > 1:
        assert_accurate(got[1], grad_weights[0], WEIGHT_GRADIENT, "gate_up's gradient")
        assert_accurate(got[2], grad_weights[1], WEIGHT_GRADIENT, "down's gradient")
        assert_accurate(got[3].reshape(-1, 1), grad_row_weights, ROUTER_GRADIENT, "the row weights' gradient")


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("hidden, width", [(256, 128), (200, 72)])
def test_gradients_match_the_oracle_and_dead_rows_get_zeros(device, masked, hidden, width):
    operands, counts, grad_output, owners = problem(device, masked, hidden, width)
    got = ours(operands, counts, grad_output)
    assert_as_the_oracles(got, operands, grad_output, owners)
    assert not got[0][owners < 0].any() and not got[3][owners < 0].any() and not got[1][1].any()
    assert all_same(got, ours(map(strided, operands), counts.int(), strided(grad_output)))
    rows, gate_up, down, row_weights = operands
    served = expert_mlp(rows, gate_up, down, counts, row_weights)
    trained = expert_mlp(*leaves(rows), gate_up, down, counts, row_weights, workspace=Workspace())
    assert same_bits(served[owners >= 0], trained.detach()[owners >= 0])


def test_separate_halves_and_fp8_operands(device):
    operands, counts, grad_output, owners = problem(device, masked=False)
    (rows, gate_up, down, row_weights), want = operands, ours(operands, counts, grad_output)
    gate, up = leaves(*gate_up.chunk(2, 1))
    out = expert_mlp(quantize(rows), (gate, up), quantize_weights(down), counts, row_weights)
    assert all_same(torch.autograd.grad(out, [gate, up], grad_output), want[1].chunk(2, 1))

    pairs, leaf = [quantize_weights(w) for w in (gate_up, down)], leaves(rows)[0]
    got = torch.autograd.grad(expert_mlp(leaf, *pairs, counts), leaf, grad_output)
    assert_as_the_oracles(got, [rows, *pairs, torch.ones_like(row_weights)], grad_output, owners)


@pytest.mark.parametrize("masked", [False, True])
def test_it_compiles_whole(device, masked):
    operands, counts, grad_output, _ = problem(device, masked)
    compiled = torch.compile(expert_mlp, fullgraph=True, backend=backend(device))
    assert all_same(ours(operands, counts, grad_output, compiled), ours(operands, counts, grad_output))


def test_a_call_with_out_has_no_backward_pass(device):
    (rows, gate_up, down, _), counts, grad_output, _ = problem(device, masked=False)
    out = expert_mlp(*leaves(rows), gate_up, down, counts, out=torch.empty_like(rows))
    with pytest.raises(RuntimeError, match="out"):
        out.backward(grad_output)


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_both_passes_replay_with_new_counts(masked):
    operands, counts, grad_output, _ = problem(CUDA, masked)
    ours(operands, counts, grad_output)
    graph, got = capture(lambda: ours(operands, counts, grad_output))
    new, new_counts, new_grad_output, owners = problem(CUDA, masked, counts=[0, 129, 128, 0, 90])
    torch._foreach_copy_([*operands, counts, grad_output], [*new, new_counts, new_grad_output])
    graph.replay()
    assert_as_the_oracles(got, operands, grad_output, owners)
