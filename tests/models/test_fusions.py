"""The flagships' routers and shared experts, where a choice is made and a clamp bites. The census has neither."""

import copy

import pytest
import torch

from families import blocks_of, installed_families, is_fused, tiny_family
from helpers import FP8_ERROR, error, float_weights, same_bits
from moe_runtime import Experts, parallelize, sync_weights
from moe_runtime.models import llama4
from moe_runtime.models.parallelize import layers_of
from ranks import run_ranks

LOCAL = {"num_local_experts": 16, "num_experts_per_tok": 3}
ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 3}
CHOOSING = {
    "deepseek_v4": ROUTED,
    "gemma4": {"num_experts": 16, "top_k_experts": 3},
    "glm5_next": ROUTED | {"n_group": 4, "topk_group": 2},
    "gpt_oss": LOCAL,
    "hy_v3": {"num_experts": 16, "num_experts_per_tok": 3},
    "minimax_m2": LOCAL,
    "minimax_m3_vl": LOCAL,
    "nemotron_h": ROUTED,
    "qwen3_5_moe": {"num_experts": 16, "num_experts_per_tok": 3},
}


def routing(router, inputs):
    """The logits, each expert's weight, and their gradients by the router's parameters."""
    logits, weights, ids = router(*inputs)
    by_expert = torch.zeros_like(logits).scatter(1, ids, weights)
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits.device)
    trained = [weight for weight in router.parameters() if weight.requires_grad]
    return logits, by_expert, *torch.autograd.grad(by_expert, trained, direction, materialize_grads=True)


@pytest.mark.parametrize("family", CHOOSING)
def test_a_fused_router_chooses_and_learns_as_its_own(family, device):
    block = blocks_of(model := tiny_family(family, **CHOOSING[family]).to(device))[-1]
    router = block.router if hasattr(block, "router") else block.gate
    for tensor in (*router.parameters(), *router.buffers()):
        tensor.data.add_(torch.randn_like(tensor) / 8)
    inputs = [torch.randn(50, 128).to(device)]
    inputs += [(torch.randn(16) / 8).to(device)] if hasattr(block, "e_score_correction_bias") else []
    want = routing(router, inputs)
    parallelize(model, max_tokens=8)
    assert is_fused(router) and (want[1] != 0).sum(1).eq(3).all() and want[1].shape == (50, 16)
    torch.testing.assert_close(routing(router, inputs), want, rtol=1e-4, atol=1e-4)


def test_a_score_function_other_than_the_published_one_is_left_alone():
    assert not any(map(is_fused, parallelize(tiny_family("deepseek_v4", scoring_func="sigmoid")).modules()))


@pytest.mark.parametrize("fuse_router", [False, True])
def test_llama4s_router_learns_through_the_experts_input(fuse_router, device, monkeypatch):
    def results(block):
        out, logits = block(x := inputs.clone().requires_grad_())
        return out.detach(), logits.detach(), *torch.autograd.grad(out, (x, block.router.weight), direction)

    block = blocks_of(model := tiny_family("llama4").to(device))[0]
    block.shared_expert.down_proj.weight.data.zero_()
    inputs, direction, calls = torch.randn(1, 64, 128).to(device), torch.randn(64, 128).to(device), []
    want, real = results(block), llama4.select_experts
    monkeypatch.setattr(llama4, "select_experts", lambda *args, **options: calls.append(1) or real(*args, **options))
    parallelize(model, trainable=True, fuse_router=fuse_router)
    assert max(map(error, results(block), want)) < 0.1 and len(calls) == fuse_router
    recorded = model.language_model.model(torch.arange(5, device=device)[None], output_router_logits=True)
    assert recorded.router_logits[0].shape == (5, 4)
    block.router.register_forward_hook(lambda router, args, out: (0 * out[0], out[1]))
    assert not block(inputs)[0].any()


@pytest.mark.parametrize(
    "family, changes, is_taken",
    [
        ("deepseek_v4", {"swiglu_limit": 0.5}, True),
        ("minimax_m3_vl", {"swiglu_limit": 0.5}, True),
        ("nemotron_h", {"moe_shared_expert_intermediate_size": 200}, True),
        ("qwen2_moe", {"hidden_act": "gelu"}, True),
        ("step3p7", {"swiglu_limits": [7, 7], "swiglu_limits_shared": [7, 7]}, True),
        ("step3p7", {"swiglu_limits": [7, 7], "swiglu_limits_shared": [16, 16]}, False),
        ("hy_v4", {"swiglu_limit": 0.5}, False),
        ("nemotron_h", {"moe_latent_size": 128}, False),
        ("cohere2_moe", {"num_shared_experts": 1, "shared_expert_combination_strategy": "average"}, False),
    ],
)
@torch.no_grad()
def test_a_shared_expert_is_fused_if_the_layer_computes_the_same(family, changes, is_taken, device):
    if family not in installed_families():
        pytest.skip(f"this transformers has no {family} with the experts interface")
    block = blocks_of(model := tiny_family(family, **changes).to(device))[-1]
    want = block(x := 2 * torch.randn(2, 20, 128).to(device))
    parallelize(model, fuse_shared=True, max_tokens=64)
    assert ("shared_intermediate" in repr(layers_of(block)[0])) == is_taken
    assert error(block(x), want) < 1.2 * FP8_ERROR  # a low clamp takes more from the values than from their errors


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
@torch.no_grad()
def test_a_fused_model_loads_the_state_dict_of_one_that_is_not(family):
    source, tokens = tiny_family(family), torch.arange(9)[None]
    target = copy.deepcopy(source)
    for weight in target.parameters():
        weight.neg_()
    stored, want = parallelize(copy.deepcopy(source)).state_dict(), parallelize(source, fuse_shared=True)(tokens).logits
    keys = list(stored)
    parallelize(target, fuse_shared=True).load_state_dict(stored)
    assert same_bits(target(tokens).logits, want) and list(stored) == keys != list(target.state_dict())


def _negated(model):
    for weight in (other := copy.deepcopy(model)).parameters():
        weight.neg_()
    return other


@torch.no_grad()
def _syncs(group, device):
    tokens, is_source = torch.arange(9, device=device)[None], group.rank() == 0
    # Shared experts of two and a bit pieces, with gate and up in one matrix, and without a gate.
    wide = {"qwen3_5_moe": {"shared_expert_intermediate_size": 200}, "minimax_m3_vl": {}, "nemotron_h": {}}
    for family, changes in wide.items():
        model = tiny_family(family, **changes).to(device)
        fused, unfused = (parallelize(copy.deepcopy(model), fuse_shared=fuse) for fuse in (True, False))
        assert fused.state_dict().keys() != unfused.state_dict().keys()
        for source in parallelize(copy.deepcopy(model), trainable=True), unfused, fused:
            target = parallelize(_negated(model), fuse_shared=True)
            sync_weights(source if is_source else None, target, group)
            assert same_bits(target(tokens).logits, fused(tokens).logits)
        sync_weights(fused if is_source else None, target := parallelize(_negated(model)), group)
        errors = [error(ours, theirs) for ours, theirs in zip(target.parameters(), unfused.parameters(), strict=True)]
        assert 0 < max(errors) < 0.03  # the shared expert's rounding to FP8


def test_either_side_of_a_sync_may_have_a_fused_shared_expert(device):
    run_ranks(_syncs, 2, device)


def test_a_sync_refuses_a_shared_expert_that_has_no_names_in_the_model():
    gate_up, down = float_weights(2, 128, 128)
    layer = Experts.from_weights(gate_up, down, shared=(gate_up[0], down[0]))
    with pytest.raises(ValueError, match="has a shared expert that fuse_shared did not put there"):
        sync_weights(layer, copy.deepcopy(layer))
