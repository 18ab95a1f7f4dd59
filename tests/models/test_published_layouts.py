"""Checkpoints whose names, layout or format are not those that `save_pretrained` writes, and multimodal ones."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_load_model import CPU, UP, logits, rewrite, to_fp8
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, conversion_mapping
from transformers.core_model_loading import Concatenate

from families import installed_families, tiny_family
from helpers import FP8_ERROR, error, same_bits
from internals import fp8_weights_of
from moe_runtime import load_model, parallelize
from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.loading.shards import Shards
from moe_runtime.models.parallelize import experts_modules, layers_of
from quantizers import publish_mxfp8
from tiny_models import save_checkpoint, tiny_model
from training_runs import train, write_data


def saved(family, folder):
    """With a tokenizer."""
    if family not in installed_families():
        pytest.skip(f"in this transformers, {family} does not use the experts interface")
    save_checkpoint(folder)
    (model := tiny_family(family)).save_pretrained(folder)
    return model


def test_qwen3_vl_experts_stored_with_a_row_for_each_input(tmp_path):
    def transpose(tensors):
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}

    want = logits(parallelize(saved("qwen3_vl_moe", tmp_path)))
    assert same_bits(logits(load_model(rewrite(tmp_path, transpose), device=CPU)), want)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama4", "gemma4"])
def test_a_matrix_for_each_expert_where_transformers_expects_a_stack(family, tmp_path):
    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            block, _, part = name.rpartition(".")
            parts, stack = part.split("_")[:-1], tensors.pop(name)
            for expert, matrix in enumerate(stack.mT if family == "llama4" else stack):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{block}.{expert}.{part}_proj.weight"] = rows.contiguous()

    want = logits(parallelize(saved(family, tmp_path)))
    assert same_bits(logits(load_model(rewrite(tmp_path, split), device=CPU)), want)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "laguna", "ernie4_5_vl_moe", "nemotron_h", "aria"])
def test_only_a_ranks_own_experts_and_no_prediction_layer_are_read(family, tmp_path, monkeypatch):
    saved(family, tmp_path)
    extra = {name: torch.ones(3) for name in ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight")}
    rewrite(tmp_path, lambda tensors: tensors.update(extra))
    reads, read = [], Shards.read
    monkeypatch.setattr(Shards, "read", lambda self, *place: (reads.append(place), read(self, *place))[1])
    monkeypatch.setattr("moe_runtime.Experts.local_experts", [1])
    monkeypatch.setattr("moe_runtime.Experts.load_expert", lambda *_: None)
    load_model(tmp_path, device=CPU)
    assert not extra.keys() & {name for name, *_ in reads}
    routed = [(re.search(r"\.experts\.(\d+)?", name), index) for name, *index in reads]
    numbers = {int(match[1] or index[0]) for match, index in routed if match and (match[1] or index)}
    assert numbers == ({1, 5} if family == "ernie4_5_vl_moe" else {1})  # its text and vision experts are one list
    assert all(index or match[1] or "bias" in match.string for match, index in routed if match)


def test_block_fp8_experts_without_a_gate_keep_their_bits(tmp_path):
    saved("nemotron_h", tmp_path)
    rewrite(tmp_path, lambda t: to_fp8(t, "block"), quantization_config={"quant_method": "fp8"})
    stored = load_file(tmp_path / "model.safetensors")
    name = next(name for name in stored if name.endswith("experts.3.up_proj.weight"))
    ((values, scales),) = fp8_weights_of(layers_of(load_model(tmp_path, device=CPU))[0]).gate_up
    assert same_bits(values[3], stored[name]) and same_bits(scales[3], stored[name + "_scale_inv"])


def test_an_alias_of_a_known_architecture_loads_and_trains_without_its_code(tmp_path):
    folder = Path(save_checkpoint(tmp_path / "model", "deepseek_v3"))
    want = logits(load_model(folder, device=CPU))
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    rewrite(folder, model_type="kimi_k2", auto_map={"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"})
    with pytest.warns(UserWarning, match="no model_type 'kimi_k2', so the model runs as its DeepseekV3ForCausalLM"):
        assert same_bits(logits(load_model(folder, device=CPU)), want)
        export = train(folder, write_data(tmp_path), tmp_path / "run", 1)["export"]
    assert not (tmp_path / "ran").exists()
    assert "auto_map" not in json.loads(Path(export, "config.json").read_text())
    assert not any(AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)[1].values())


@pytest.mark.parametrize(
    "family, auto", [("qwen3_5_moe", AutoModelForCausalLM), ("qwen3_vl_moe", AutoModelForImageTextToText)]
)
def test_a_multimodal_checkpoint_trains_on_text_and_exports(family, auto, tmp_path):
    saved(family, folder := tmp_path / "model")
    result = train(folder, write_data(tmp_path), tmp_path / "run", 3, batch_size=5)
    assert result["last_loss"] < result["first_loss"] - 0.5
    exported, report = auto.from_pretrained(result["export"], output_loading_info=True)
    assert not any(report.values())
    before = auto.from_pretrained(folder).state_dict()
    changed = [name for name, weight in exported.state_dict().items() if not torch.equal(weight, before[name])]
    assert any("experts.down_proj" in name for name in changed) and not any("visual" in name for name in changed)
    assert same_bits(logits(load_model(result["export"], device=CPU)), logits(parallelize(exported)))


def test_a_renamed_tensors_size_is_refused_from_the_headers(tmp_path, monkeypatch):
    text = saved("qwen3_5_moe", tmp_path).config.text_config.to_dict()
    monkeypatch.setattr(Shards, "read", lambda *_: pytest.fail("a tensor was read"))
    rewrite(tmp_path, text_config=text | {"vocab_size": 300})
    for read in load_model, Checkpoint:
        with pytest.raises(ValueError, match=r"language_model.embed_tokens.weight has shape \[257, 128\]"):
            read(str(tmp_path))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: [t.pop(n) for n in list(t) if "up_proj" in n], r"but no tensor like \S+up_proj.weight"),
        (lambda t: t.update({"model.layers.1.mlp.experts.gate_up_proj": t[UP]}), "has both .* it must have one"),
    ],
)
def test_experts_in_half_a_spelling_or_in_two_are_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(rewrite(save_checkpoint(tmp_path), change), device=CPU)


def test_an_unknown_conversion_of_the_experts_is_named(tmp_path, monkeypatch):
    save_checkpoint(tmp_path)
    monkeypatch.setattr(Concatenate, "__init__", lambda self, *_, **__: setattr(self, "dim", 2))
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    with pytest.raises(ValueError, match="by Concatenate, which cannot be done for one expert at a time"):
        load_model(tmp_path, device=CPU)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_mxfp8_loads_as_the_numbers_that_it_stands_for(dtype, tmp_path):
    floats = save_checkpoint(tmp_path / "floats")
    folder = publish_mxfp8(save_checkpoint(tmp_path / "mx"), dtype, twin=floats)
    with pytest.warns(UserWarning, match="quantised again"):
        assert same_bits(logits(load_model(folder, device=CPU)), logits(load_model(floats, device=CPU)))
        rewrite(folder, lambda t: t[UP + "_scale_inv"].view(torch.uint8).fill_(255))
        with pytest.raises(ValueError, match=f"{UP}_scale_inv holds NaN"):
            load_model(folder, device=CPU)


@pytest.mark.parametrize("function, name", [("gelu", "geglu"), ("gelu_pytorch_tanh", "geglu_tanh")])
@torch.no_grad()
def test_the_two_gelus_are_told_apart(function, name):
    module = experts_modules(model := tiny_model("mixtral", hidden_act=function))[0]
    inputs = torch.randn(9, 128), torch.rand(9, 6).topk(2).indices, torch.rand(9, 2)
    want = module(*inputs)
    assert f"activation='{name}'" in repr(layers_of(parallelize(model))[0])
    assert error(module(*inputs), want) < FP8_ERROR


def test_llama4_with_two_experts_a_token_is_refused():
    model = tiny_family("llama4")
    next(module for module in model.modules() if hasattr(module, "shared_expert")).top_k = 2
    with pytest.raises(ValueError, match="num_experts_per_tok is 2; in Llama-4 it must be 1"):
        parallelize(model)
