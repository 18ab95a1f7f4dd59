"""PEFT before and after `parallelize`: it adapts what it would on the plain model, or there is an error."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from helpers import error, same_bits
from moe_runtime import parallelize
from moe_runtime.models.parallelize import layers_of
from tiny_models import tiny_model

TEXT = torch.arange(12)[None] * 7
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ON_EXPERTS = [
    ("qwen3_moe", {"target_modules": USUAL}),
    ("qwen3_moe", {"target_modules": "all-linear"}),
    ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": FUSED}),
    ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": ["down_proj"]}),
    ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.down_proj"]}),
]


def adapt(model, **targets):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **copy.deepcopy(targets)))


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("family, targets", ON_EXPERTS)
def test_expert_targets_after_parallelize_are_refused(family, targets):
    assert any(".experts." in name for name in trained(adapt(tiny_model(family), **targets)))
    for trainable in {False, family != "gpt_oss"}:
        model = copy.deepcopy(parallelize(tiny_model(family), trainable=trainable))
        with pytest.raises(ValueError, match=r"targets include the weights of \w+, which parallelize has replaced"):
            adapt(model, **targets)


def test_a_later_adapter_on_the_experts_is_refused():
    model = parallelize(adapt(tiny_model("qwen3_moe"), target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="which parallelize has replaced"):
        model.add_adapter("second", LoraConfig(target_modules=USUAL))


@pytest.mark.parametrize("family, targets", ON_EXPERTS)
def test_a_model_with_adapted_experts_is_refused_and_left_as_it_was(family, targets):
    model = adapt(tiny_model(family), **targets)
    before, keys = model(TEXT).logits.detach(), list(model.state_dict())
    for given in model, model.get_base_model():
        with pytest.raises(ValueError, match=r"PEFT has put a ParamWrapper around .* merge_and_unload\(\)"):
            parallelize(given)
    assert same_bits(model(TEXT).logits.detach(), before) and list(model.state_dict()) == keys
    assert layers_of(parallelize(model.merge_and_unload()))


@pytest.mark.parametrize("adapter_first", [False, True])
def test_attention_and_routers_adapt_as_on_the_plain_model_and_save(device, adapter_first, tmp_path):
    targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["1.mlp.gate.weight"]}
    plain, model = adapt(tiny_model("qwen3_moe"), **targets).to(device), tiny_model("qwen3_moe")
    model = parallelize(adapt(model, **targets)) if adapter_first else adapt(parallelize(model), **targets)
    model, text = model.to(device), TEXT.to(device)
    assert list(trained(model)) == list(trained(plain))
    for each in model, plain:
        each(text, labels=text).loss.backward()
    got, want = (torch.cat([p.grad.flatten() for p in trained(each).values()]) for each in (model, plain))
    assert error(got, want) < 0.2

    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").is_file()
    merged = model.merge_and_unload()
    assert not any(parameter.is_meta for parameter in merged.parameters())
    for part in merged, merged.model:
        with pytest.raises(RuntimeError, match="holds only FP8 shards"):
            part.save_pretrained(tmp_path / "without experts")
