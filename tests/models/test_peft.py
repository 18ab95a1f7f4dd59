"""PEFT before and after `parallelize`: it adapts what it would on the plain model, or there is an error."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from families import installed_families, tiny_family
from helpers import error, same_bits
from moe_kernels.formats import weight_of
from moe_runtime import Experts, load_model, parallelize, uneven_batches, use_layout
from moe_runtime.models.parallelize import experts_modules, layers_of
from moe_runtime.models.plain import parallel_modules
from ranks import run_ranks
from tiny_models import save_checkpoint, tiny_model
from weight_formats import in_format

TEXT = torch.arange(12)[None] * 7
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
BOTH = {"target_modules": [], "target_parameters": FUSED}
LIMIT = 0.1  # of the worst relative error among an output and its gradients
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


def gradients(model, device):
    text = TEXT.to(device)
    model.to(device).zero_grad()
    (output := model(text, labels=text)).loss.backward()
    return output.logits.detach(), {name: p.grad for name, p in trained(model).items() if ".experts." in name}


def on_experts(module, x, ids, weights):
    """The output of an experts module, and the gradients of its inputs and adapters."""
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    out = module(x, ids, weights)
    wanted = {"x": x, "weights": weights} | trained(module)
    grads = torch.autograd.grad(out, list(wanted.values()), x.detach().flip(0).to(out.dtype))
    return {"out": out.detach()} | dict(zip(wanted, grads, strict=True))


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def routed(model, device, tokens=150, seed=0):
    generator, (layer, *_) = torch.Generator().manual_seed(seed), layers_of(model)
    hidden, count = layer._config.hidden, layer._config.num_experts
    ids = torch.rand(tokens, count - 1, generator=generator).argsort()[:, :2]  # the last expert gets no token
    x, weights = torch.randn(tokens, hidden, generator=generator), torch.rand(tokens, 2, generator=generator)
    return x.to(device), ids.to(device), weights.to(device)


def worst(got, want):
    assert list(got) == list(want)
    return max(error(got[name], want[name]) for name in want)


@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.parametrize("family, targets", ON_EXPERTS)
def test_the_usual_targets_adapt_the_experts_as_on_the_plain_model(device, family, targets, adapter_first):
    plain, model = adapt(tiny_model(family), **targets).to(device), tiny_model(family)
    model = parallelize(adapt(model, **targets)) if adapter_first else adapt(parallelize(model), **targets)
    model = copy.deepcopy(model).to(device)
    assert any(".experts." in name for name in trained(plain))
    torch.testing.assert_close(trained(model), trained(plain), rtol=0, atol=0)
    (logits, got), (theirs, want) = gradients(model, device), gradients(plain, device)
    assert error(logits, theirs) < 0.1
    assert error(*(torch.cat([g.flatten() for g in each.values()]) for each in (got, want))) < 0.25


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    "family, changes",
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"moe_intermediate_size": 100}),
        ("qwen3_moe", {"hidden_act": "gelu"}),
        ("gpt_oss", {}),  # transposed and interleaved, with biases and a clamped gate
    ],
)
def test_outputs_and_gradients_are_those_of_peft(device, family, changes, trainable):
    plain = adapt(tiny_model(family, **changes), **BOTH).to(device)
    model = adapt(parallelize(tiny_model(family, **changes), trainable=trainable), **BOTH).to(device)
    batch = routed(model, device)
    want = on_experts(experts_of(plain), *batch)
    assert worst(on_experts(experts_of(model), *batch), want) < LIMIT
    for wrapper in experts_of(model), experts_of(model).base_layer:  # a planted fault in each weight's adapter
        wrapper.scaling["default"] *= 0.8
        assert worst(on_experts(experts_of(model), *batch), want) > LIMIT
        wrapper.scaling["default"] /= 0.8


@pytest.mark.parametrize("family", ["llama4", "nemotron_h", "ergo", "qwen3_vl_moe"])
def test_families_with_another_form_or_forward(device, family):
    if family not in installed_families():
        pytest.skip("this transformers lacks the family")
    targets = {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"],
    }
    plain, model = adapt(tiny_family(family), **targets).to(device), adapt(parallelize(tiny_family(family)), **targets)
    text = TEXT.to(device)
    with torch.no_grad():
        got, want = model.to(device)(text).logits, plain(text).logits
        with plain.disable_adapter(), model.disable_adapter():
            got, want = got - model(text).logits, want - plain(text).logits
    assert error(got, want) < 0.3


@pytest.mark.parametrize("format", ["fp8_rows", "mxfp4", "nvfp4", "int4_g32"])
def test_adapters_over_other_formats(device, format):
    plain, model = tiny_model("qwen3_moe"), parallelize(tiny_model("qwen3_moe"))
    for theirs, ours in zip(experts_modules(plain), parallel_modules(model).values(), strict=True):
        weights = [weight_of(*in_format(weight.detach(), format)) for weight in (theirs.gate_up_proj, theirs.down_proj)]
        ours.parallel = Experts.from_weights(*(weight.operand for weight in weights), top_k=2)
        theirs.gate_up_proj.data, theirs.down_proj.data = (weight.dequantize() for weight in weights)
    plain, model = adapt(plain, **BOTH).to(device), adapt(model, **BOTH).to(device)
    batch = routed(model, device)
    assert worst(on_experts(experts_of(model), *batch), on_experts(experts_of(plain), *batch)) < LIMIT
    if format != "fp8_rows":
        keys = list(model.state_dict())
        with pytest.raises(ValueError, match=f"the experts are {format}, whose rounding would erase the adapter"):
            model.merge_and_unload()
        assert list(model.state_dict()) == keys and not any(getattr(m, "merged", False) for m in model.modules())


def test_a_fused_shared_expert_and_checkpointing_change_nothing(device):
    plain = adapt(tiny_model("qwen2_moe"), **BOTH)
    model = adapt(parallelize(tiny_model("qwen2_moe"), fuse_shared=True), **BOTH).train()
    assert layers_of(model)[0]._config.shared
    (_, got), (_, want) = gradients(model, device), gradients(plain, device)
    assert worst(got, want) < 0.3
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(gradients(model, device)[1], got)


def test_adapters_are_added_switched_and_joined(device):
    plain, model = adapt(tiny_model("qwen3_moe"), **BOTH), adapt(parallelize(tiny_model("qwen3_moe")), **BOTH)
    batch = routed(model, device)
    for each in plain, model:
        torch.manual_seed(2)
        each.add_adapter("second", LoraConfig(r=3, init_lora_weights=False, **BOTH))
        each.to(device)
    for active in ["second"], ["default", "second"]:
        for each in plain, model:
            each.base_model.set_adapter(active)
        assert worst(on_experts(experts_of(model), *batch), on_experts(experts_of(plain), *batch)) < LIMIT
    with model.disable_adapter(), torch.no_grad():
        assert same_bits(experts_of(model)(*batch), experts_of(parallelize(tiny_model("qwen3_moe")).to(device))(*batch))


def test_no_tensor_of_a_weights_size_is_made_in_a_float_type():
    model = adapt(parallelize(tiny_model("qwen3_moe", num_experts=32)), **BOTH)
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype in (torch.float32, torch.bfloat16):
                sizes.append(result.untyped_storage().nbytes() // result.element_size())
            return result

    batch = routed(model, "cpu", tokens=16)
    with Sizes():
        on_experts(experts_of(model), *batch)
    assert 0 < max(sizes) < layers_of(model)[0]._weights.for_call().down.values.numel()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_saves_loads_and_merges_as_on_the_plain_model(family, tmp_path):
    adapt(parallelize(tiny_model(family)), **BOTH).save_pretrained(tmp_path / "adapter")
    plain = PeftModel.from_pretrained(tiny_model(family), tmp_path / "adapter")
    torch.testing.assert_close(plain.state_dict(), adapt(tiny_model(family), **BOTH).state_dict(), rtol=0, atol=0)
    model = PeftModel.from_pretrained(parallelize(tiny_model(family), trainable=True), tmp_path / "adapter")
    before = copy.deepcopy(model.state_dict())
    model.merge_adapter()
    model.unmerge_adapter()
    torch.testing.assert_close(model.state_dict(), before)
    model.merge_and_unload(safe_merge=True).save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), plain.merge_and_unload().state_dict())


@pytest.mark.filterwarnings("ignore:.*quantised again")
@pytest.mark.parametrize("format", ["fp8", "fp8_rows"])
def test_a_small_adapter_survives_a_merge_into_fp8(device, format, tmp_path):
    model = adapt(load_model(save_checkpoint(tmp_path), device=device, weight_format=format), lora_alpha=0.05, **BOTH)
    change, layer = experts_of(model).get_delta_weight("default").detach(), layers_of(model)[0]
    before = layer._weights.for_call().down.dequantize()
    model.merge_adapter()
    kept = ((layer._weights.for_call().down.dequantize() - before) * change).sum() / change.square().sum()
    nearest = ((weight_of(*in_format(before + change, format)).dequantize() - before) * change).sum()
    assert 0.9 < kept < 1.1 and nearest / change.square().sum() < 0.5
    with pytest.raises(ValueError, match="cannot be taken out"):
        model.unmerge_adapter()


@pytest.mark.parametrize("adapter_first", [False, True])
def test_an_adapter_on_a_bias_is_refused(adapter_first):
    model, targets = tiny_model("gpt_oss"), {"target_modules": [], "target_parameters": ["down_proj_bias"]}
    with pytest.raises(ValueError, match="adapts down_proj_bias of GptOssExperts; of parallelized experts, only"):
        parallelize(adapt(model, **targets)) if adapter_first else adapt(parallelize(model), **targets)


def test_adapters_over_masters_that_train_are_refused():
    model = adapt(parallelize(tiny_model("qwen3_moe"), trainable=True), **BOTH).requires_grad_()
    with pytest.raises(ValueError, match="master weights that require gradients; freeze those"):
        model(TEXT)


def _over_ranks(group, device, replicas, options):
    size = group.size() // replicas
    own = torch.distributed.new_subgroups(size)[0]
    alone = adapt(parallelize(tiny_model("qwen3_moe")), **BOTH).to(device)
    model = adapt(parallelize(tiny_model("qwen3_moe"), own, **options), **BOTH).to(device)
    texts = [(TEXT[:, : 12 - 3 * rank] + rank).to(device) for rank in range(group.size())]
    (sum(alone(text, labels=text).loss for text in texts) / group.size()).backward()
    wrapper = torch.nn.parallel.DistributedDataParallel(model)  # a plain one
    wrapper(texts[group.rank()], labels=texts[group.rank()]).loss.backward()
    assert worst(*({name: p.grad for name, p in trained(each).items()} for each in (model, alone))) < 0.1
    with torch.no_grad(), uneven_batches(model):  # the other ranks apply their part of the adapter for rank 0
        if not group.rank():
            assert error(model(texts[0]).logits, alone(texts[0]).logits) < 0.03


@pytest.mark.parametrize(
    "size, replicas, options",
    [
        (2, 1, {"dispatcher": "peer", "max_rows": 64}),
        (3, 1, {"dispatcher": "collective", "placement": [[5, 0, 2, 1], [], [3, 4, 0]]}),
        (4, 2, {"trainable": True}),
    ],
    ids=str,
)
def test_a_plain_ddp_gives_the_adapters_the_gradient_of_the_mean_loss(device, size, replicas, options):
    run_ranks(_over_ranks, size, device, replicas, options)


def test_compiled_and_in_inference_mode_the_adapter_still_applies(device):
    model = adapt(parallelize(tiny_model("qwen3_moe")), **BOTH).to(device)
    batch, compiled = routed(model, device), torch.compile(experts_of(model), backend="aot_eager")
    want = on_experts(experts_of(model), *batch)
    with model.disable_adapter():
        assert error(compiled(*batch), want["out"]) > LIMIT
    assert all(map(same_bits, on_experts(compiled, *batch).values(), want.values()))
    with torch.inference_mode(), use_layout(model, "masked"):
        assert same_bits(experts_of(model)(*batch), want["out"])
        assert experts_of(model)(*(tensor[:0] for tensor in batch)).shape == (0, 128)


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
