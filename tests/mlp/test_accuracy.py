"""The accuracy checks themselves: the oracle is right, and the bounds allow for a GPU's rounding but for no fault."""

import pytest
import torch

from accuracy import assert_accurate, assert_gradients_accurate, quantized_gradients, quantized_layer
from gradients import close, gradients, oracle_gradients, problem
from moe_runtime.testing import oracle
from moe_runtime.testing.accuracy import LAYER_GRADIENTS, measure

CPU = torch.device("cpu")


def ours_and_the_oracles(device, count=400, **sizes):
    layer, batch = problem(device, count, **sizes)
    return gradients(layer, *batch), quantized_gradients(layer.gate_up, layer.down, *batch)


@pytest.mark.parametrize("hidden, width", [(256, 128), (200, 72)])
def test_the_oracle_is_fp32_autograd_but_for_rounding_without_a_bias(hidden, width):
    layer, batch = problem(CPU, 600, hidden=hidden, width=width)
    got, want = (way(layer.gate_up, layer.down, *batch) for way in (quantized_gradients, oracle_gradients))
    assert min(close(got, want)) > 0.02
    slopes = [float((a * b).sum() / b.square().sum()) for a, b in zip(got, want, strict=True)]
    assert slopes == pytest.approx([1] * 5, abs=0.01)


def test_the_oracle_applies_an_activation_and_biases_where_they_belong():
    x, ids, weights = torch.ones(1, 2), torch.tensor([[1, -1, 1]]), torch.tensor([[0.5, 9, 0.25]])
    first, second, biases = torch.ones(2, 1, 2), torch.ones(2, 2, 1), (torch.tensor([[9.0], [2]]), 4 * torch.eye(2))
    assert quantized_layer(x, ids, weights, first, second, torch.square, biases).tolist() == [[12, 15]]


@pytest.mark.parametrize("count, hidden, width", [(400, 256, 128), (300, 101, 40)])
def test_a_gpus_rounding_stays_well_within_the_bounds(monkeypatch, count, hidden, width):
    def inexact_gemm(rows, weight):
        sums = rows @ weight.T
        return sums + 3e-4 * torch.randn_like(sums) * sums.square().mean(1, keepdim=True).sqrt()

    monkeypatch.setattr(oracle, "gemm", inexact_gemm)
    got, want = ours_and_the_oracles(CPU, count, hidden=hidden, width=width)
    measures = [m for three in map(measure, got, want, LAYER_GRADIENTS) for m in three]
    assert measures[0].value > 0.003 and not [m for m in measures if m.value > 0.6 * m.limit]


@pytest.mark.parametrize("factor", [1.02, 0.98])
@pytest.mark.parametrize("index", range(5), ids=["output", "x", "router_weights", "gate_up", "down"])
def test_a_wrong_factor_of_two_percent_fails(device, index, factor):
    got, want = ours_and_the_oracles(device)
    assert_gradients_accurate(got, want)
    got[index] = got[index].float() * factor
    with pytest.raises(AssertionError, match=r"the slope's error is 0\.0\d+, OVER"):
        assert_gradients_accurate(got, want)


def test_any_one_zeroed_token_fails(device):
    (got, *_), (want, *_) = ours_and_the_oracles(device)
    live = want.any(1).nonzero().flatten().tolist()
    assert len(live) > 390
    for token in live:
        with pytest.raises(AssertionError, match=f"row {token}'s error is 1, OVER"):
            assert_accurate(got.index_fill(0, torch.tensor(token, device=device), 0), want)


@pytest.mark.parametrize(
    "got, want",
    [
        ([[1, torch.nan]], [[1, 1]]),
        ([[torch.nan]], [[0]]),
        ([[1, 1], [0, 1e-9]], [[1, 1], [0, 0]]),
        ([[1, 1]], [[1], [1]]),
    ],
    ids=["nan", "nan_for_zeros", "garbage_in_an_unused_row", "shape"],
)
def test_what_is_plainly_wrong_fails(got, want):
    with pytest.raises(AssertionError, match="the result"):
        assert_accurate(torch.tensor(got).float(), torch.tensor(want).float())
