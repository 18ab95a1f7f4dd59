"""Checkpoints as people have them."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from helpers import error, numbers, same_bits
from internals import fp8_weights_of
from moe_kernels import quantize_weights
from moe_runtime import PeerError, load_model, parallelize
from moe_runtime.loading.shards import Shards
from moe_runtime.models.parallelize import layers_of
from ranks import run_ranks
from tiny_models import FAMILIES, save_checkpoint, tiny_model

CPU, TOKENS = torch.device("cpu"), torch.arange(48).view(2, 24) * 5
EXPERT = "model.layers.1.mlp.experts.{}.{}_proj.weight"


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def rewrite(folder, change=None, **config):
    path = Path(folder)
    if change:
        change(tensors := load_file(path / "model.safetensors"))
        save_file({name: t.clone() for name, t in tensors.items()}, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | config))
    return folder


def _every_family(group, device, root):
    for family in FAMILIES:
        theirs = AutoModelForCausalLM.from_pretrained(f"{root}/{family}").to(device)
        want, ours = logits(theirs), load_model(f"{root}/{family}", group, batch_invariant=True)
        assert type(ours) is type(theirs) and len(layers_of(ours)[0].local_experts) == 6 // group.size()
        errors = (logits(ours) - want).norm(dim=-1) / want.norm(dim=-1)
        print(
            f"{family} on {group.size()}: median error of a position's logits {float(errors.median()):.4f}", flush=True
        )
        assert errors.median() < 0.08  # rounding tips a few positions' routing
        assert same_bits(logits(ours), logits(parallelize(theirs, batch_invariant=True)))


@pytest.mark.parametrize("size", [1, 2])
def test_every_family_gives_transformers_logits(device, size, tmp_path):
    for family in FAMILIES:
        tiny_model(family).save_pretrained(tmp_path / family, max_shard_size="200KB" if size > 1 else "1GB")
    run_ranks(_every_family, size, device, tmp_path)


@pytest.mark.parametrize("options", [{}, {"fuse_shared": True}, {"trainable": True}])
def test_fused_bf16_tensors_tied_weights_and_options(device, options, tmp_path):
    model = tiny_model("deepseek_v3", tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in Shards(tmp_path, None)
    rewrite(tmp_path, lambda t: t.update({"model.layers.2.eh_proj.weight": torch.ones(3)}))
    ours = load_model(tmp_path, device=device, **options)
    assert ours.dtype == torch.bfloat16 and ours.lm_head.weight is ours.model.embed_tokens.weight
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert same_bits(logits(ours), logits(parallelize(theirs, **options)))


def to_fp8(tensors, kind, suffix="_scale_inv"):
    for name in [name for name in tensors if re.search(r"_proj(\.weight)?$", name)]:
        if kind == "block":
            tensors[name], tensors[name + suffix] = quantize_weights(tensors[name])
        else:
            scales = tensors[name].abs().amax(-1 if kind == "channel" else (-1, -2), keepdim=True) / 448
            tensors[name], tensors[name + suffix] = (tensors[name] / scales).to(torch.float8_e4m3fn), scales


@pytest.mark.parametrize("fused", [False, True])
def test_block_fp8_experts_keep_their_bits(device, fused, tmp_path):
    model = tiny_model("qwen3_moe", hidden_size=256)
    model.save_pretrained(tmp_path, save_original_format=not fused)
    rewrite(tmp_path, lambda t: to_fp8(t, "block"), quantization_config={"quant_method": "fp8"})
    ours, stored = load_model(tmp_path, device=device), load_file(tmp_path / "model.safetensors")
    down = "model.layers.1.mlp.experts.down_proj" if fused else EXPERT.format(4, "down")
    for got, name in zip(fp8_weights_of(layers_of(ours)[1]).down, (down, down + "_scale_inv"), strict=True):
        assert same_bits(got[4], stored[name][4] if fused else stored[name])
    dense = "model.layers.0.self_attn.q_proj.weight"
    assert error(ours.get_parameter(dense).detach(), numbers((stored[dense], stored[dense + "_scale_inv"]), 128)) == 0


@pytest.mark.parametrize(
    "kind, fused, width, kept",
    [
        ("tensor", False, 128, "fp8"),
        ("tensor", True, 64, "fp8"),
        ("tensor", False, 64, "fp8_rows"),
        ("channel", True, 128, "fp8_rows"),
        ("channel", False, 128, "fp8_rows"),
    ],
)
def test_fp8_with_a_scale_for_a_row_or_a_matrix_keeps_its_bits(kind, fused, width, kept, device, tmp_path, recwarn):
    tiny_model("qwen3_moe", moe_intermediate_size=width).save_pretrained(tmp_path, save_original_format=not fused)
    rewrite(tmp_path, lambda t: to_fp8(t, kind, "_scale"), quantization_config={"quant_method": "compressed-tensors"})
    layer, stored = layers_of(load_model(tmp_path, device=device))[1], load_file(tmp_path / "model.safetensors")
    assert layer.weight_format == kept and not any("quantised again" in str(each.message) for each in recwarn)
    (gate_up,), down, *_ = fp8_weights_of(layer)
    for got, parts in (gate_up, ["gate", "up"]), (down, ["down"]):
        names = (
            [f"model.layers.1.mlp.experts.{'_'.join(parts)}_proj"] if fused else [EXPERT.format(4, p) for p in parts]
        )
        pairs = [[stored[name + end][4 if fused else ...] for end in ("", "_scale")] for name in names]
        assert same_bits(got.values[4].cpu(), torch.cat([values for values, _ in pairs]))
        assert same_bits(got.dequantize()[4].cpu(), torch.cat([values.float() * scales for values, scales in pairs]))


@pytest.mark.parametrize("kept", ["fp8", "fp8_rows"])
def test_fp8_that_does_not_fit_its_layer_is_quantised_again(kept, tmp_path):
    def change(tensors):
        own = {name: tensors.pop(name) for name in list(tensors) if ".experts.5." in name}
        to_fp8(own, "block")
        to_fp8(tensors, "block" if kept == "fp8" else "channel")
        tensors |= own

    (model := tiny_model("qwen3_moe", hidden_size=256, moe_intermediate_size=64)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="quantised again"):
        layer = layers_of(
            load_model(rewrite(tmp_path, change, quantization_config={"quant_method": "fp8"}), device=CPU)
        )[1]
    assert layer.weight_format == kept
    (gate_up,), down, *_ = fp8_weights_of(layer)
    for got, want in zip((gate_up, down), model.model.layers[1].mlp.experts.parameters(), strict=True):
        assert error(got.dequantize()[5], want.detach()[5]) < 0.045


def _block_fp8_with(change):
    return lambda tensors: (to_fp8(tensors, "block"), change(tensors))


UP, SCALES = EXPERT.format(5, "up"), EXPERT.format(5, "up") + "_scale_inv"


@pytest.mark.parametrize(
    "change, config, message",
    [
        (lambda t: t.pop(UP), {}, f"lacks the tensor {UP}$"),
        (lambda t: t.pop("model.norm.weight"), {}, "lacks 1 tensors, such as model.norm.weight"),
        (
            lambda t: [t.pop(n) for n in list(t) if "1.mlp.experts" in n],
            {},
            "no weights for model.layers.1.mlp.experts",
        ),
        (lambda t: t.update({UP: t[UP][1:]}), {}, rf"{UP} has shape \[127, 128\]; config.json makes it \[128, 128\]"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), {}, r"model.norm.weight has shape \[3\]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), {}, f"{UP} has dtype torch.int8"),
        (_block_fp8_with(lambda t: t.pop(SCALES)), {}, f"lacks the tensor {SCALES}"),
        (_block_fp8_with(lambda t: t.update({SCALES: torch.ones(2, 2)})), {}, rf"{SCALES} has shape \[2, 2\]"),
        (None, {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised with bitsandbytes"),
        (
            None,
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "int-quantized"}},
            "int-quantized",
        ),
    ],
)
def test_what_is_wrong_with_a_checkpoint_is_named(change, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(rewrite(save_checkpoint(tmp_path), change, **config), device=CPU)


def test_cut_files_pickles_and_remote_code_are_refused(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path, max_shard_size="200KB")
    index = tmp_path / "model.safetensors.index.json"
    shard = tmp_path / json.loads(index.read_text())["weight_map"][UP]
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(
        ValueError, match=rf"^model\.layers\.\S+ cannot be read from {shard}, which is missing, cut short"
    ):
        load_model(tmp_path, device=CPU)
    index.write_text(json.dumps({"weight_map": {UP: "../other.safetensors"}}))
    with pytest.raises(ValueError, match="it must name safetensors files beside it"):
        load_model(tmp_path, device=CPU)
    index.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="weights in other formats are not read"):
        load_model(tmp_path, device=CPU)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "custom.Config"}
    with pytest.raises(ValueError, match="custom code"):
        load_model(rewrite(tmp_path, model_type="custom", architectures=["Custom"], auto_map=code), device=CPU)
    assert not (tmp_path / "ran").exists()


def _one_ranks_tensor(group, device, folder):
    with pytest.raises(ValueError if group.rank() else PeerError, match=f"lacks the tensor {UP}"):
        load_model(folder, group)


def test_a_tensor_that_one_rank_misses_is_named_on_all(tmp_path):
    run_ranks(_one_ranks_tensor, 2, CPU, rewrite(save_checkpoint(tmp_path), lambda t: t.pop(UP)))


def _peak_memory(group, device, small, large):
    def resident(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    load_model(small, group)  # imports, and first uses of each operation
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, model = resident("VmRSS"), load_model(large, group)
    share = sum(buffer.nbytes for layer in layers_of(model) for buffer in layer.buffers())
    ratio = (resident("VmHWM") - before) / share
    print(f"rank {group.rank()}: peak memory grew by {ratio:.3f} of its {share >> 20} MiB of FP8 experts", flush=True)
    assert 0.8 < ratio < 1.3


@pytest.mark.parametrize("fused", [False, True])
def test_each_of_four_ranks_needs_little_more_than_its_share(fused, tmp_path):
    sizes = {"num_experts": 256, "moe_intermediate_size": 512, "num_hidden_layers": 8, "dtype": torch.bfloat16}
    with torch.device("meta"):
        model = tiny_model("qwen3_moe", **sizes)
    model.to_empty(device=CPU).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(0.01)
    model.save_pretrained(tmp_path / "large", save_original_format=not fused)
    tiny_model("qwen3_moe").bfloat16().save_pretrained(tmp_path / "small")
    run_ranks(_peak_memory, 4, CPU, tmp_path / "small", tmp_path / "large")


def test_a_saved_adapter_finds_the_model_that_was_loaded(tmp_path):
    peft = pytest.importorskip("peft")
    model = load_model(folder := save_checkpoint(tmp_path / "model"))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    adapted = peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")
    assert adapted.name_or_path == model.config.name_or_path == str(folder)


@pytest.mark.real_model
def test_a_hub_name():
    from transformers import AutoTokenizer

    from moe_runtime.cli.generate import DEFAULT_MODEL

    model, tokenizer = load_model(DEFAULT_MODEL), AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=2)[0]).endswith("Paris")


def test_gpt_oss_in_fp8_is_converted_and_a_bad_bias_is_named(tmp_path):
    tiny_model("gpt_oss", hidden_size=256).save_pretrained(tmp_path)
    want = fp8_weights_of(layers_of(load_model(tmp_path, device=CPU))[1])
    rewrite(tmp_path, lambda t: to_fp8(t, "block"), quantization_config={"quant_method": "fp8"})
    with pytest.warns(UserWarning, match="quantised again"):
        got = fp8_weights_of(layers_of(load_model(tmp_path, device=CPU))[1])
    assert error(numbers(got.gate_up[0], 128), numbers(want.gate_up[0], 128)) < 0.06
    assert all(map(same_bits, got.down + got.biases, want.down + want.biases))
    name = "model.layers.1.mlp.experts.down_proj_bias"
    with pytest.raises(ValueError, match=f"{name} has shape"), pytest.warns(UserWarning):
        load_model(rewrite(tmp_path, lambda t: t.update({name: t[name][:, 1:]})), device=CPU)
    with pytest.raises(ValueError, match=f"no weights for {name}"):
        load_model(rewrite(tmp_path, lambda t: t.pop(name)), device=CPU)
