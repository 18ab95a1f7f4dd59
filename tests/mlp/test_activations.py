"""Each activation, with and without biases, at every level that takes one."""

import copy
import math

import pytest
import torch

from accuracy import assert_accurate, quantized_layer
from helpers import error, numbers, poison, same_bits, tokens
from internals import idle_arenas
from moe_kernels import quantize, quantize_weights
from moe_kernels.activations import activation_of
from moe_kernels.backend import kernels_for
from moe_kernels.formats import Fp8Weight, empty_quantized, split_gate_up
from moe_runtime import Experts, Gate, Workspace, expert_mlp, fused_experts, query_fused_experts
from ranks import run_ranks

E, K = 5, 3
GATE = Gate(alpha=1.702, limit=1.5, shift=1)


def gated(function):
    return lambda sums: function(*sums.chunk(2, -1))


FORMULAS = {
    "swiglu": gated(lambda g, u: g / (1 + (-g).exp()) * u),
    "geglu": gated(lambda g, u: g * (1 + (g / 2**0.5).erf()) / 2 * u),
    "geglu_tanh": gated(lambda g, u: g * (1 + ((2 / math.pi) ** 0.5 * (g + 0.044715 * g**3)).tanh()) / 2 * u),
    "relu2": lambda sums: sums.clamp(min=0) ** 2,
    GATE: gated(lambda g, u: g.clamp(max=1.5) * (1.702 * g.clamp(max=1.5)).sigmoid() * (u.clamp(-1.5, 1.5) + 1)),
}


def problem(activation, hidden, width, device, bias=True):
    rows = width if activation == "relu2" else 2 * width
    weights = torch.randn(E, rows, hidden) / hidden**0.5, torch.randn(E, hidden, width) / width**0.5
    biases = torch.randn(E, rows).to(device), torch.randn(E, hidden).to(device) / 4
    return [weight.to(device) for weight in weights], biases if bias else None


@pytest.mark.parametrize("activation", FORMULAS, ids=str)
def test_the_epilogue_computes_the_formula(device, activation):
    """Each row's sums are its expert's biases, which are alike, so its scale carries the result at full precision."""
    gates = torch.cat([torch.linspace(-3, 6, 145), torch.tensor([-1e4, -30, -9, 9, 30, 1e4, math.nan])]).to(device)
    function, count = activation_of(activation), len(gates)
    bias = torch.stack([gates, torch.full_like(gates, 1.25)], 1)[:, : function.halves].repeat_interleave(128, 1)
    zeros = Fp8Weight(*quantize_weights(bias.new_zeros(*bias.shape, 16)))
    x, out = quantize(bias.new_zeros(count, 16)), empty_quantized((count, 128), device)
    counts = torch.ones(count, dtype=torch.int32, device=device)
    kernels_for(device).first_gemm(x, split_gate_up(zeros, function, bias), counts, None, out)
    got, want = numbers(out)[:-1].double(), FORMULAS[activation](bias.double())[:-1]
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-4)
    assert numbers(out)[-1].isnan().all()
    if activation == "geglu":  # the tolerance tells the two GELUs apart
        assert not torch.allclose(got, FORMULAS["geglu_tanh"](bias.double())[:-1], rtol=2e-5, atol=2e-4)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("hidden, width", [(256, 128), (100, 77)])
@pytest.mark.parametrize("activation", FORMULAS, ids=str)
def test_all_levels_agree_with_the_oracle(device, activation, hidden, width, bias):
    (weights, biases), (x, ids, routed) = (
        problem(activation, hidden, width, device, bias),
        tokens(120, hidden, E, K, device),
    )
    options = {"activation": activation, "biases": biases}
    layer = Experts.from_weights(*weights, top_k=K, max_tokens=128, **options)
    poison(layer.workspace, device)
    got, formula = layer(x, ids, routed), None if activation == "swiglu" else FORMULAS[activation]
    assert_accurate(got, quantized_layer(x, ids, routed, *weights, formula, biases))
    assert idle_arenas(layer.workspace, device)[0].peak <= layer.workspace_bytes

    support = query_fused_experts(120, K, E, hidden, width, activation=activation, bias=bias, device=device)
    workspace, pairs = Workspace(support.workspace_bytes), [quantize_weights(weight) for weight in weights]
    for _ in range(2):
        assert same_bits(fused_experts(x, *pairs, ids, routed, workspace=workspace, **options), got)
    assert idle_arenas(workspace, device)[0].peak <= support.workspace_bytes

    # In the masked layout, expert e gets all the tokens.
    rows, counts, workspace = x.expand(E, -1, -1), torch.full((E,), 120, device=device), Workspace()
    masked = expert_mlp(rows, *pairs, counts, routed[:, 0].expand(E, -1), workspace=workspace, **options)
    assert torch.equal(masked[2], layer(x, torch.full_like(ids[:, :1], 2), routed[:, :1]))
    nbytes = Workspace.bytes_for_rows(E * 120, hidden, width, activation=activation, bias=bias)
    assert idle_arenas(workspace, device)[0].peak == workspace.nbytes == nbytes


@pytest.mark.parametrize("width", [128, 77])
def test_gate_and_up_may_be_apart(device, width):
    (gate_up, down), biases = problem("geglu", 128, width, device)
    x, ids, routed = tokens(60, 128, E, K, device)
    gate_up = gate_up.sign() * gate_up.abs().clamp(max=0.1)  # each block has the same scale, however it is cut
    options = {"activation": "geglu", "biases": biases}
    want = fused_experts(x, gate_up, down, ids, routed, **options)
    assert error(fused_experts(x, gate_up.chunk(2, 1), down, ids, routed, **options), want) < 1e-3
    with pytest.raises(ValueError, match="'relu2' has no gate"):
        fused_experts(x, gate_up.chunk(2, 1), down, ids, routed, activation="relu2")


def test_gate_is_another_name_for_activation():
    (weights, _), batch = problem(GATE, 128, 128, "cpu"), tokens(9, 128, E, K)
    want = Experts.from_weights(*weights, gate=GATE)(*batch)
    assert same_bits(Experts.from_weights(*weights, activation=GATE)(*batch), want)
    assert same_bits(Experts.from_weights(*weights, activation=Gate())(*batch), Experts.from_weights(*weights)(*batch))
    for options, message in [
        ({"activation": "geglu", "gate": GATE}, "give only one"),
        ({"activation": "gelu"}, "activation is 'gelu'; it must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            Experts(E, 128, 128, **options)


def test_weights_without_a_gate_load_and_export():
    (weights, biases), batch = problem("relu2", 128, 77, "cpu"), tokens(9, 128, E, K)
    layer = Experts.from_local(*weights, activation="relu2", biases=biases)
    loaded, restored = (Experts(E, 128, 77, activation="relu2", bias=True) for _ in range(2))
    for expert in layer.export_weights():
        loaded.load_expert(*expert)
    restored.load_state_dict(layer.state_dict())
    assert all(same_bits(other(*batch), layer(*batch)) for other in (loaded, restored, copy.deepcopy(layer)))
    with pytest.raises(ValueError, match=r"gate_up has shape \[5, 77, 128\]; it must be \[5, 154, 128\]"):
        Experts(E, 128, 77).load_weights(*weights)


def _two_ranks(group, device):
    weights, biases = problem("relu2", 128, 128, device)
    batch, options = tokens(20 + group.rank(), 128, E, K, device), {"activation": "relu2", "biases": biases}
    layer = Experts.from_weights(*weights, group, top_k=K, max_tokens=64, batch_invariant=True, **options)
    assert same_bits(layer(*batch), Experts.from_weights(*weights, batch_invariant=True, **options)(*batch))
    with pytest.raises(ValueError, match=r"activation is .*geglu.* on rank 0 and .*geglu_tanh.* on rank 1"):
        Experts(E, 128, 128, group, activation=("geglu", "geglu_tanh")[group.rank()], device=device)


def test_over_a_group(device):
    run_ranks(_two_ranks, 2, device)
