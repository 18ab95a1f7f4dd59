"""Whole checkpoints in 4 bits, or in FP8 with a scale for each row: what loads, and in which format it is kept."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_load_model import CPU, logits
from test_published_layouts import saved
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config, Mxfp4Config

import quantizers
from helpers import same_bits
from moe_kernels import quantize_weights
from moe_kernels.checks import check_weight
from moe_runtime import load_model
from moe_runtime.generation.rank import Rank
from moe_runtime.loading.hollow import read_model
from moe_runtime.loading.shards import Shards
from moe_runtime.models.model_experts import form_of
from moe_runtime.models.parallelize import experts_modules, layers_of
from quantizers import FORMATS, gpt_oss_blocks, publish, quantize_matrices
from ranks import run_ranks
from servers import LETTERS, serving
from tiny_models import save_checkpoint, tiny_model
from training_runs import train, whole_model, write_data

pytestmark = pytest.mark.filterwarnings("error:.*quantised again")
EXPERTS = r"\.experts\.\d+\.\w+\.weight$"
KEPT_AS = {
    "compressed_int4": "int4_g32",
    "compressed_int4_zeros": "int4_g64_zeros",
    "compressed_mxfp4": "mxfp4",
    "compressed_nvfp4": "nvfp4",
    "gptq": "int4_g128",
    "gptq_zeros": "int4_g32_zeros",
    "awq": "int4_g128_zeros",
    "modelopt": "nvfp4",
    "deepseek": "mxfp4",
    "compressed_rows": "fp8_rows",
    "fbgemm_rows": "fp8_rows",
}


def with_twin(folder, change, config):
    """Quantises the checkpoint, and gives transformers' FP32 model of the same numbers."""
    publish(folder, change, config, twin := shutil.copytree(folder, f"{folder}-twin"))
    return type(read_model(twin)).from_pretrained(twin)


def published(folder, function, config, family="qwen3_moe", **sizes):
    return with_twin(save_checkpoint(folder, family, **sizes), partial(quantize_matrices, function=function), config)


def assert_same_weights(ours, theirs):
    """Every number, of the experts as the layers hold them and of the other weights."""
    for layer, module in zip(layers_of(ours), experts_modules(theirs), strict=True):
        want = form_of(module).arguments(module)
        for expert, *weights, biases in layer.export_weights(as_stored=True):
            for name, weight in zip(("gate_up", "down"), weights, strict=True):
                values = check_weight(name, weight, want[name].shape[1:]).dequantize().cpu()
                assert torch.equal(values, want[name][expert].float()), (name, expert)
            for got, stack in zip(biases or (), want.get("biases", ()), strict=True):
                assert torch.equal(got.cpu(), stack[expert].float())
    assert all(same_bits(weight.cpu(), theirs.get_parameter(name)) for name, weight in ours.named_parameters())


def assert_same_model(ours, theirs, *formats):
    assert {layer.weight_format for layer in layers_of(ours)} == set(formats)
    assert_same_weights(ours, theirs)
    want = logits(theirs).float()
    assert ((logits(ours).cpu() - want).norm(dim=-1) / want.norm(dim=-1)).median() < 0.05


@pytest.mark.parametrize("name", FORMATS)
def test_experts_keep_their_format_and_other_weights_are_dequantised(name, device, tmp_path):
    theirs = published(folder := tmp_path / "model", *FORMATS[name], hidden_size=256)
    assert_same_model(load_model(folder, device=device), theirs, KEPT_AS[name])
    whole = whole_model(folder).state_dict()
    assert all(same_bits(whole[name], weight) for name, weight in theirs.state_dict().items())


def test_the_comparison_finds_one_changed_value(tmp_path):
    theirs = published(folder := tmp_path / "model", *FORMATS["awq"])
    experts_modules(theirs)[1].down_proj.data[5, -1, -1] += 1e-3
    with pytest.raises(AssertionError, match="down"):
        assert_same_weights(load_model(folder, device=CPU), theirs)


@pytest.mark.parametrize(
    "stored, width, kept",
    [
        (quantizers.gptq_format(-1, False), 256, "int4_g128_zeros"),
        (quantizers.gptq_format(256, True), 512, "int4_g128"),
        (quantizers.gptq_format(128, False), 192, "int4_g64_zeros"),  # down's second group is short
        (quantizers.compressed_int4_format(-1, True), 96, "int4_g32"),
        ((partial(quantizers.fp8, axes=(0, 1)), {"quant_method": "fp8"}), 96, "fp8_rows"),
        ((partial(quantizers.fp8, axes=(0, 1)), {"quant_method": "modelopt", "quant_algo": "FP8"}), 256, "fp8"),
    ],
)
def test_a_scale_that_covers_more_values_is_repeated(stored, width, kept, device, tmp_path):
    theirs = published(folder := tmp_path / "model", *stored, moe_intermediate_size=width)
    assert_same_model(load_model(folder, device=device), theirs, kept)


def test_layers_may_differ_in_format_and_matrices_in_their_groups(device, tmp_path):
    def change(tensors):
        first = quantize_matrices(tensors, quantizers.fp8, r"layers\.0\..*_proj\.weight$")
        coarse = partial(quantizers.compressed_int4, group=128, symmetric=False)
        first |= quantize_matrices(tensors, coarse, r"layers\.1.*up_proj\.weight$")
        return first | quantize_matrices(tensors, partial(quantizers.compressed_int4, group=64), r"s\.1\.mlp" + EXPERTS)

    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    theirs = with_twin(folder := save_checkpoint(tmp_path / "model"), change, config)
    assert_same_model(load_model(folder, device=device), theirs, "fp8_rows", "int4_g64_zeros")


def test_gpt_oss_as_transformers_reads_it(device, tmp_path):
    publish(save_checkpoint(tmp_path, "gpt_oss", hidden_size=160), gpt_oss_blocks, {"quant_method": "mxfp4"})
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Mxfp4Config(dequantize=True)).float()
    assert_same_model(load_model(tmp_path, device=device), theirs, "mxfp4")
    whole = whole_model(tmp_path).state_dict()
    assert all(same_bits(whole[name], weight) for name, weight in theirs.state_dict().items())


def test_deepseek_v4_as_transformers_reads_it(device, tmp_path):
    def dense(weight):
        values, scales = quantize_weights(weight)
        return {"weight": values, "scale": (2 ** scales.log2().ceil()).to(torch.float8_e8m0fnu)}, None

    def change(tensors):
        assert quantize_matrices(tensors, quantizers.deepseek_mxfp4, r"ffn\.experts\.\d+\.w\d\.weight$")
        return quantize_matrices(tensors, dense, r"(attn\.w(q_a|q_b|kv|o_a|o_b)|shared_experts\.w\d)\.weight$")

    saved("deepseek_v4", tmp_path)
    publish(tmp_path, change, FORMATS["deepseek"][1])
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_same_model(load_model(tmp_path, device=device), theirs, "mxfp4")


def _modelopt_stacks(tensors):
    values = {}
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        stored, rounded = quantizers.nvfp4(tensors[name].mT.contiguous())
        tensors |= {name: stored["weight"].mT, f"{name}_weight_scale": stored["weight_scale"].mT}
        tensors[f"{name}_weight_scale_2"], values[name] = stored["weight_scale_2"], rounded.mT
    return values


def _fbgemm_stacks(tensors):
    """It stores gate_up's scales as [E, 1, 2I], and down's as [E, H, 1]."""
    values = {}
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        stored, values[name] = quantizers.fp8(tensors[name], -2)
        scales = stored["weight_scale"]
        tensors |= {name: stored["weight"], f"{name}_scale": scales.mT if "down" in name else scales}
    return values


@pytest.mark.parametrize("family", ["llama4", "gpt_oss"])
@pytest.mark.parametrize("change, name", [(_modelopt_stacks, "modelopt"), (_fbgemm_stacks, "fbgemm_rows")])
def test_stacks_with_a_row_for_each_input(family, change, name, device, tmp_path):
    folder = tmp_path / "model"
    if family == "gpt_oss":
        save_checkpoint(folder, family, intermediate_size=128)  # square, so that shapes do not tell
    else:
        saved(family, folder)
    theirs = with_twin(folder, change, FORMATS[name][1])
    assert_same_model(load_model(folder, device=device), theirs, KEPT_AS[name])


def test_nemotron_without_a_gate_and_with_its_settings_in_another_file(device, tmp_path):
    saved("nemotron_h", folder := tmp_path / "model")
    theirs = with_twin(folder, partial(quantize_matrices, function=quantizers.nvfp4, pattern=EXPERTS), None)
    assert_same_model(load_model(folder, device=device), theirs, "nvfp4")


def test_generates_options_leave_a_shared_expert_its_own_weights(device, tmp_path):
    function, config = FORMATS[name := "compressed_int4"]
    change = partial(quantize_matrices, function=function, pattern=EXPERTS)
    theirs = with_twin(folder := save_checkpoint(tmp_path / "model", "deepseek_v3"), change, config)
    assert_same_model(load_model(folder, device=device, fuse_shared=True), theirs, KEPT_AS[name])
    prompt = [5, 10, 15, 20]
    want = load_model(folder, device=device).generate(torch.tensor([prompt], device=device), max_new_tokens=3)
    assert Rank(folder, {}, None, device).generate([prompt], 3, [], (1, 32)).tokens == want[:, 4:].tolist()


@pytest.mark.slow
def test_serve_answers_from_gpt_oss_in_mxfp4(tmp_path):
    folder = publish(save_checkpoint(tmp_path, "gpt_oss"), gpt_oss_blocks, {"quant_method": "mxfp4"})
    prompt, bias = [64, 70, 75], {(int(token),): float(value) for token, value in LETTERS.items()}
    want = load_model(folder, device=CPU).generate(torch.tensor([prompt]), max_new_tokens=6, sequence_bias=bias)
    with serving(folder) as server:
        text = server.complete(prompt, max_tokens=6, logit_bias=LETTERS).choices[0].text
    assert text == AutoTokenizer.from_pretrained(folder).decode(want[0, 3:])


def test_weight_format_fp8_quantises_again_what_a_layer_cannot_keep(tmp_path):
    published(folder := tmp_path / "model", *quantizers.compressed_int4_format(16, True))
    with pytest.raises(ValueError, match="weight_packed has groups that split only into 16 values"):
        load_model(folder, device=CPU)
    with pytest.warns(UserWarning, match="quantised again"):
        ours = load_model(folder, device=CPU, weight_format="fp8")
    assert same_bits(logits(ours), logits(load_model(f"{folder}-twin", device=CPU)))
    with pytest.raises(ValueError, match="holds F32 that a layer in mxfp4 cannot keep"):
        load_model(f"{folder}-twin", device=CPU, weight_format="mxfp4")


@pytest.mark.parametrize("name", ["gptq", "compressed_rows"])
def test_trainable_masters_are_the_dequantised_weights(name, device, tmp_path):
    theirs = published(folder := tmp_path / "model", *FORMATS[name])
    layers = layers_of(load_model(folder, device=device, trainable=True))
    for layer, module in zip(layers, experts_modules(theirs), strict=True):
        assert same_bits(layer.gate_up.cpu(), module.gate_up_proj) and same_bits(layer.down.cpu(), module.down_proj)


def test_train_starts_from_the_dequantised_weights_and_exports_floats(tmp_path):
    published(folder := tmp_path / "model", *FORMATS["awq"])
    data = write_data(tmp_path)
    want, result = (train(path, data, f"{path}-run", 1, layers="1") for path in (f"{folder}-twin", folder))
    assert result["first_loss"] == want["first_loss"]
    assert "quantization_config" not in json.loads(Path(result["export"], "config.json").read_text())
    ours, theirs = (load_file(Path(run["export"], "model.safetensors")) for run in (result, want))
    assert ours.keys() == theirs.keys() and all(same_bits(ours[name], theirs[name]) for name in ours)


def _own_experts(group, device, folders):
    reads, read = [], Shards.read
    Shards.read = lambda self, name, index=None: (reads.append((name, index)), read(self, name, index))[1]
    for folder in folders:
        reads.clear()
        model = load_model(folder, group, batch_invariant=True)
        routed = [(re.search(r"\.experts\.(\d+)?", name), index) for name, index in reads]
        numbers = {match[1] or index for match, index in routed if match}
        assert {int(number) for number in numbers} == set(layers_of(model)[0].local_experts)
        assert len(numbers) == 3
        assert same_bits(logits(model), logits(load_model(folder, device=device, batch_invariant=True)))


def test_each_of_two_ranks_reads_only_its_own_experts(device, tmp_path):
    folders = [publish(save_checkpoint(tmp_path / "blocks", "gpt_oss"), gpt_oss_blocks, {"quant_method": "mxfp4"})]
    for name in "gptq_zeros", "modelopt", "compressed_rows":
        change = partial(quantize_matrices, function=FORMATS[name][0])
        folders.append(publish(save_checkpoint(tmp_path / name), change, FORMATS[name][1]))
    run_ranks(_own_experts, 2, device, folders)


def _peak_memory(group, device, root):
    def resident(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    held = []  # so that no load reuses the memory of the one before
    for name in "blocks", "awq":
        load_model(root / name / "small", device=device)  # imports, and first uses of each operation
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        held.append(layers_of(load_model(root / name / "large", device=device))[0])
        weights = 3 * 256 * 512 * 512
        kept, peak = sum(buffer.nbytes for buffer in held[-1].buffers()), resident("VmHWM") - before
        print(f"{name}: {kept / weights:.3f} bytes a weight are kept, and the peak is {peak / weights:.3f}", flush=True)
        assert kept <= 0.56 * weights and 0.8 * kept < peak < 1.3 * kept  # a second copy, even in 4 bits, would show


def test_loading_a_layer_needs_little_more_than_its_four_bits(tmp_path):
    def repeat(tensors, experts):
        """From a model with two experts, since rounding them all would take most of the test's time."""
        for name, tensor in list(tensors.items()):
            if ".experts.0." in name:
                tensors |= {name.replace("experts.0.", f"experts.{e}."): tensor for e in range(experts)}
            elif re.search(r"experts\.\D|mlp\.(gate|router)\.", name):
                tensors[name] = tensor.repeat_interleave(experts // 2, 0)

    awq = partial(quantize_matrices, function=quantizers.awq), FORMATS["awq"][1]
    sizes = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts": 2, "num_attention_heads": 4, "head_dim": 32}
    sizes |= dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 512)
    for name, family, stored in (
        ("blocks", "gpt_oss", (gpt_oss_blocks, {"quant_method": "mxfp4"})),
        ("awq", "qwen3_moe", awq),
    ):
        tiny_model(family, **sizes).save_pretrained(small := tmp_path / name / "small")
        repeat(tensors := load_file(publish(small, *stored) / "model.safetensors"), 256)
        many = sizes | {"num_local_experts": 256, "num_experts": 256}
        with torch.device("meta"):
            tiny_model(family, **many).config.save_pretrained(tmp_path / name / "large")
        quantizers.write(tmp_path / name / "large", tensors, stored[1])
    run_ranks(_peak_memory, 1, CPU, tmp_path)
