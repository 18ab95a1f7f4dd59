"""`parallelize(trainable=True)` on one rank."""

import pytest
import torch

from gradients import GRADIENT_ERROR, backend, close
from helpers import error
from moe_runtime import parallelize
from moe_runtime.models.parallelize import experts_modules, layers_of
from tiny_models import tiny_model

TOKENS = torch.arange(48).view(2, 24) * 5 % 256


def gradients(model, **options):
    """By the names that the parameters have in transformers."""
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    model.train()(tokens, labels=tokens, use_cache=False, **options).loss.backward()
    return {
        name.replace("parallel.gate_up", "gate_up_proj").replace("parallel.down", "down_proj"): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


@pytest.mark.parametrize(
    "family, options",
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"fuse_router": False, "cache_weights": True}),
        ("granitemoe", {}),
        ("qwen2_moe", {}),
        ("deepseek_v3", {}),
    ],
)
def test_every_gradient_matches_the_models_own(device, family, options):
    # In a second MoE layer, FP8's error would tip near ties.
    model = tiny_model(family, num_hidden_layers=2 if family == "deepseek_v3" else 1).to(device)
    want = gradients(model)
    got = gradients(parallelize(model, trainable=True, max_tokens=64, **options))
    assert got.keys() == want.keys() and any("experts.down_proj" in name for name in got)
    errors = {name: error(got[name], want[name]) for name in want if not name.endswith("k_proj.bias")}
    assert max(errors.values()) < GRADIENT_ERROR, errors


@pytest.mark.parametrize("fuse_router", [False, True])
def test_the_router_learns_from_the_balance_loss_too(fuse_router):
    def balance_gradient(model):
        name = "model.layers.0.mlp.gate.weight"
        return gradients(model, output_router_logits=True)[name] - gradients(model)[name]

    model = tiny_model("qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=1.0)
    want = balance_gradient(model)
    parallelize(model, trainable=True, fuse_router=fuse_router)
    assert want.norm() > 0 and error(balance_gradient(model), want) < 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    model = parallelize(tiny_model("qwen3_moe"), trainable=True)
    want = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    got = gradients(model)
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


def test_a_whole_model_compiles_without_a_break(device):
    model = parallelize(tiny_model("qwen3_moe", num_hidden_layers=1).to(device), trainable=True)
    want = gradients(model)
    model.compile(fullgraph=True, backend=backend(device))
    assert close(gradients(model).values(), want.values(), 0.03)  # other rounding tips FP8 values


def test_frozen_weights_stay_frozen_and_pass_gradients_on():
    model = tiny_model("mixtral")
    first, last = experts_modules(model)
    first.gate_up_proj.requires_grad_(False), last.requires_grad_(False)
    want = gradients(model).keys()
    assert gradients(parallelize(model, trainable=True)).keys() == want
    assert [[p.requires_grad for p in layer.parameters()] for layer in layers_of(model)] == [[False, True], [False] * 2]


def test_a_model_from_the_meta_device_initialises_its_experts_once():
    with torch.device("meta"):
        model = parallelize(tiny_model("qwen3_moe"), trainable=True)
    assert all(parameter.is_meta for parameter in model.parameters())
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    model.init_weights()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients(model).values())
    first, last = (layer.down.clone() for layer in layers_of(model))
    model.init_weights()
    assert not torch.equal(first, last) and torch.equal(layers_of(model)[0].down, first)


def test_a_shared_expert_stays_a_module_that_trains():
    with pytest.warns(UserWarning, match="fuse_shared is True, but with trainable the shared experts stay"):
        model = parallelize(tiny_model("qwen2_moe"), trainable=True, fuse_shared=True)
    assert gradients(model)["model.layers.0.mlp.shared_expert.up_proj.weight"].any()


def test_a_frozen_bias_stays_frozen():
    model = tiny_model("gpt_oss", num_hidden_layers=1)
    experts_modules(model)[0].gate_up_proj_bias.requires_grad_(False)
    (layer,) = layers_of(parallelize(model, trainable=True))
    assert [name for name, weight in layer.named_parameters() if not weight.requires_grad] == ["gate_up_bias"]
