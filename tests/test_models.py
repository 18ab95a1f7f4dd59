import pytest
import torch

from helpers import FP8_ERROR, error
from moe_runtime import parallelize, use_layout
from moe_runtime.models import experts_modules, layers_of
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


def test_two_ranks_match_one(device):
    run_ranks(_two_ranks, 2, device)


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("mixtral", {"hidden_act": "gelu"}, "MixtralExperts has the activation GELU"),
        (
            "gpt_oss",
            {"num_local_experts": 4},
            "GptOssExperts has biases, transposed weights, .*gate function of its own",
        ),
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
