import copy
from functools import partial, wraps

import pytest
import torch

from families import blocks_of, installed_families, is_fused, tiny_family
from helpers import FP8_ERROR, error
from moe_runtime import parallelize, use_layout
from moe_runtime.models.parallelize import experts_modules, layers_of
from ranks import run_ranks
from tiny_models import FAMILIES, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_familys_experts_match_its_own(device, family):
    model, tokens, calls = tiny_model(family).to(device), torch.randint(256, (2, 20), device=device), []
    modules = experts_modules(model)
    hooks = [module.register_forward_hook(lambda *call: calls.append(call)) for module in modules]
    want = model(tokens).logits
    for hook in hooks:
        hook.remove()
    assert parallelize(model, max_tokens=64) is model
    assert calls and all(error(module(*args), out) < FP8_ERROR for module, args, out in calls)
    assert 0 < error(model(tokens).logits, want) < 0.2
    assert not any(list(module.parameters()) for module in modules)
    assert len({id(layer.workspace) for layer in layers_of(model)}) == 1
    assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (2, 23)


def _two_ranks(group, device):
    alone, shared = (parallelize(tiny_model("mixtral").to(device), g, batch_invariant=True) for g in (None, group))
    tokens = torch.arange(5 + group.rank(), device=device)[None]
    assert torch.equal(shared(tokens).logits, alone(tokens).logits)
    with use_layout(shared, "masked"):
        assert {layer.layout for layer in layers_of(shared)} == {"masked"}
        assert torch.equal(shared(tokens).logits, alone(tokens).logits)
    assert {layer.layout for layer in layers_of(shared)} == {"auto"}

    if "muse_spark" not in installed_families():
        return
    # A norm after each expert makes each slot a token, and the limits still count the model's tokens.
    options = {"batch_invariant": True, "max_tokens": 6, "max_decode_tokens": 6}
    alone, shared = (parallelize(tiny_family("muse_spark").to(device), g, **options) for g in (None, group))
    with use_layout(shared, "masked"), torch.no_grad():
        assert torch.equal(shared(tokens).logits, alone(tokens).logits)


def test_two_ranks_match_one(device):
    run_ranks(_two_ranks, 2, device)


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("mixtral", {"hidden_act": "gelu_10"}, "MixtralExperts has the activation ClippedGELU"),
        ("llama", {}, "LlamaForCausalLM has no experts"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(family, changes, message):
    with pytest.raises(ValueError, match=message):
        parallelize(tiny_model(family, **changes))


def test_a_refusal_in_the_last_layer_leaves_the_model_whole():
    model, tokens = tiny_model("mixtral"), torch.arange(5)[None]
    experts_modules(model)[-1]._apply_gate = lambda gate_up: gate_up.chunk(2, -1)[0]
    want = model(tokens).logits
    with pytest.raises(ValueError, match="a gate function of its own"):
        parallelize(model)
    assert torch.equal(model(tokens).logits, want)


def test_a_model_that_shares_the_configuration_is_left_alone():
    first, tokens = tiny_model("mixtral"), torch.arange(5)[None]
    second = type(first)(first.config).eval()
    want = second(tokens).logits
    parallelize(first)
    assert torch.equal(second(tokens).logits, want)


def test_parallelizing_twice_and_saving_are_refused(tmp_path):
    model = parallelize(tiny_model("mixtral"))
    with pytest.raises(ValueError, match="parallelized already"):
        parallelize(model)
    with pytest.raises(RuntimeError, match="save it before parallelize"):
        model.save_pretrained(tmp_path)


def router_of(block):
    return block.router if hasattr(block, "router") else block.gate


def routes(block, x):
    """The logits, each expert's weight, and whether the router is fused."""
    out = router_of(block)(x)
    logits, weights, ids = out if out[0].is_floating_point() else out[::-1]
    return logits, torch.zeros_like(logits).float().scatter(1, ids, weights.float()), is_fused(router_of(block))


V3 = {"n_routed_experts": 32, "n_group": 8, "topk_group": 3, "num_experts_per_tok": 6, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    "family, changes",
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("deepseek_v2", {"topk_method": "greedy", "routed_scaling_factor": 16.0}),
        ("deepseek_v2", V3),
        ("deepseek_v3", V3),
        ("glm4_moe", {"norm_topk_prob": False, "n_group": 1}),
    ],
)
@torch.no_grad()
def test_each_familys_fused_router_matches_its_own(device, family, changes):
    model, x = tiny_model(family, **changes).to(device), torch.randn(50, 128).to(device)
    block = blocks_of(model)[-1]
    for bias in router_of(block).buffers():
        bias.copy_(torch.randn(bias.shape) / 4)
    logits, weights, _ = routes(block, x)
    got = routes(blocks_of(parallelize(model, max_tokens=8))[-1], x)
    assert got[2] and torch.equal(got[0], logits)
    torch.testing.assert_close(got[1], weights, rtol=1e-5, atol=1e-6)


def test_a_fused_router_keeps_its_keys_logits_and_gradient():
    fused, plain, tokens = tiny_model("qwen3_moe"), tiny_model("qwen3_moe"), torch.arange(9)[None]
    fused(tokens, output_router_logits=True)  # transformers leaves its recording hooks on the routers
    parallelize(fused), parallelize(plain, fuse_router=False)
    assert [routes(blocks_of(model)[0], torch.randn(1, 128))[2] for model in (fused, plain)] == [True, False]
    assert list(fused.state_dict()) == list(plain.state_dict())
    got, want = (model(tokens, output_router_logits=True) for model in (fused, plain))
    assert len(got.router_logits) == 2 and torch.equal(got.router_logits[0], want.router_logits[0])
    assert all(error(got[name].detach(), want[name].detach()) < 0.01 for name in ("logits", "aux_loss"))
    assert torch.autograd.grad(got.router_logits[0].sum(), blocks_of(fused)[0].gate.weight)[0].any()


def test_a_deep_copy_uses_its_own_router():
    model, tokens = parallelize(tiny_model("deepseek_v3").bfloat16()), torch.arange(9)[None]
    want, twin = model(tokens).logits, copy.deepcopy(model)
    blocks_of(model)[0].gate.weight.data.neg_()
    assert torch.equal(twin(tokens).logits, want) and not torch.equal(model(tokens).logits, want)


def subclass(module):
    module.__class__ = type(type(module).__name__, (type(module),), {})


def override(module):
    module.forward = partial(type(module).forward, module)


CHANGES = {
    "subclass": subclass,
    "forward": override,
    "hook": lambda module: module.register_forward_hook(lambda *call: None),
    "pre_hook": lambda module: module.register_forward_pre_hook(lambda *call: None),
}


@pytest.mark.parametrize("part, change", [*(("gate", change) for change in CHANGES), ("", "subclass"), ("", "forward")])
def test_a_changed_router_or_block_keeps_its_routing(part, change):
    model = tiny_model("mixtral")
    CHANGES[change](blocks_of(model)[0].get_submodule(part))
    assert [routes(block, torch.randn(1, 128))[2] for block in blocks_of(parallelize(model))] == [False, True]


def test_a_router_that_computes_something_else_is_left_alone(monkeypatch):
    model = tiny_model("mixtral")
    kind = type(blocks_of(model)[0].gate)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", wraps(forward)(lambda self, x: forward(self, 2 * x)))
    too_few_in_a_group = tiny_model("deepseek_v3", num_experts_per_tok=4)
    for each in model, too_few_in_a_group:
        assert not routes(blocks_of(parallelize(each))[0], torch.randn(1, 128))[2]


def shared_keys(module):
    return [key for key in module.state_dict() if "shared_expert." in key or "shared_experts." in key]


@pytest.mark.parametrize(
    "family, changes",
    [("qwen2_moe", {}), ("glm4_moe", {}), ("deepseek_v2", {"n_shared_experts": 2}), ("deepseek_v3", {})],
)
@torch.no_grad()
def test_a_fused_shared_expert_matches_its_own(device, family, changes):
    model, x = tiny_model(family, **changes).to(device), torch.randn(2, 9, 128).to(device)
    block = blocks_of(model)[-1]
    want = block(x)
    assert shared_keys(model) and not shared_keys(parallelize(model, fuse_shared=True, max_tokens=64))
    assert error(block(x), want) < FP8_ERROR and routes(block, x[0])[2]
    assert model.generate(torch.arange(4, device=device)[None], max_new_tokens=2, min_new_tokens=2).shape == (1, 6)


def test_a_copy_of_a_block_with_a_fused_shared_expert_is_its_own():
    block, x = blocks_of(parallelize(tiny_model("qwen2_moe"), fuse_shared=True))[0], torch.randn(1, 5, 128)
    want, twin = block(x), copy.deepcopy(block)
    block.shared_expert_gate.weight.data.neg_()
    assert torch.equal(twin(x), want) and not torch.equal(block(x), want)


@pytest.mark.parametrize(
    "part, change",
    [
        ("", override),
        ("experts", CHANGES["hook"]),
        ("shared_expert", subclass),
        ("shared_expert", lambda mlp: setattr(mlp, "act_fn", torch.nn.GELU())),
        ("shared_expert.up_proj", subclass),
        ("shared_expert.up_proj", CHANGES["pre_hook"]),
        ("shared_expert.down_proj", lambda linear: setattr(linear, "bias", torch.nn.Parameter(torch.ones(128)))),
    ],
)
@torch.no_grad()
def test_a_shared_expert_that_the_layer_does_not_reproduce_runs_as_before(part, change):
    model, x = tiny_model("qwen2_moe"), torch.randn(1, 9, 128)
    changed, other = blocks_of(model)
    change(changed.get_submodule(part))
    want = changed(x)
    parallelize(model, fuse_shared=True)
    assert shared_keys(changed) and not shared_keys(other) and error(changed(x), want) < FP8_ERROR


def test_shared_experts_stay_by_default_and_need_not_exist():
    assert shared_keys(parallelize(tiny_model("qwen2_moe")))
    tokens = torch.arange(5)[None]
    asked, plain = (parallelize(tiny_model("mixtral"), fuse_shared=fuse)(tokens).logits for fuse in (True, False))
    assert torch.equal(asked, plain)


def test_a_refusal_leaves_routers_and_shared_experts_whole():
    model, tokens = tiny_model("qwen2_moe"), torch.arange(5)[None]
    want = model(tokens).logits
    with pytest.raises(ValueError, match="max_tokens is 0"):
        parallelize(model, fuse_shared=True, max_tokens=0)
    assert torch.equal(model(tokens).logits, want) and not routes(blocks_of(model)[0], torch.randn(1, 128))[2]
