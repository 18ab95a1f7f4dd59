"""Checkpoints that would load as something else, or not end loading, through `load_model` and through `train`."""

import json
import shutil
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from test_load_model import CPU, UP, logits, rewrite, to_fp8
from transformers import AutoModelForCausalLM
from transformers.quantizers import quantizer_finegrained_fp8

from helpers import error, numbers, same_bits
from moe_dispatch.communicator import Communicator
from moe_runtime import Experts, PeerError, load_model
from moe_runtime.loading import waiting
from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.loading.hollow import read_model
from moe_runtime.loading.shards import Shards
from moe_runtime.training import ranks as training_ranks
from moe_runtime.training.settings import Settings
from ranks import run_ranks
from tiny_models import save_checkpoint, tiny_model
from training_runs import train, whole_model, write_data

QUERY = "model.layers.0.self_attn.q_proj.weight"
READERS = {"load_model": lambda folder: load_model(folder, device=CPU), "train": whole_model}
FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "model"))


def spoil(name, value, is_fp8=False):
    def change(tensors):
        if is_fp8:
            to_fp8(tensors, "block")
        spoilt = tensors[name].float()
        spoilt.view(-1)[-1] = value
        tensors[name] = spoilt.to(tensors[name].dtype)

    return change


@pytest.mark.parametrize(
    "name, value, is_fp8",
    [
        (UP, torch.nan, False),
        (UP, -torch.inf, False),
        (QUERY, torch.inf, False),
        ("model.norm.weight", torch.nan, False),
        (UP, torch.nan, True),
        (UP, -torch.nan, True),
        (QUERY, torch.nan, True),
        (UP + "_scale_inv", torch.inf, True),
        (QUERY + "_scale_inv", torch.nan, True),
    ],
)
def test_a_weight_or_scale_that_is_not_finite_is_named(folder, device, name, value, is_fp8):
    rewrite(folder, spoil(name, value, is_fp8), **(FP8 if is_fp8 else {}))
    for read in (lambda folder: load_model(folder, device=device), READERS["train"]):
        with pytest.raises(ValueError, match=f"^{name} holds NaN or infinity"):
            read(folder)


@pytest.mark.parametrize(
    "family, name",
    [
        ("gpt_oss", "mlp.experts.down_proj_bias"),
        ("granitemoe", "block_sparse_moe.input_linear.weight"),
        ("mixtral", "block_sparse_moe.gate.weight"),
        ("deepseek_v3", "mlp.shared_experts.up_proj.weight"),
        ("deepseek_v3", "mlp.gate.e_score_correction_bias"),
    ],
)
def test_so_are_biases_stacks_renamed_and_fused_tensors(family, name, device, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"^model.layers.1.{name}(\[5\])? holds NaN"):
        load_model(rewrite(tmp_path, spoil(f"model.layers.1.{name}", torch.nan)), device=device, fuse_shared=True)


def test_a_weight_beyond_the_models_dtype_is_named(folder):
    with pytest.raises(ValueError, match=f"^{QUERY} has values beyond the range of torch.float16"):
        load_model(rewrite(folder, spoil(QUERY, 1e5), dtype="float16"), device=CPU)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.int8, torch.uint8])
@pytest.mark.parametrize("scale", ["weight_scale", "SCB"])
def test_scales_of_other_types_are_never_ignored(folder, reader, dtype, scale):
    def change(tensors):
        tensors[QUERY], tensors[QUERY.replace("weight", scale)] = (tensors[QUERY] * 100).to(dtype), torch.tensor([0.01])

    with pytest.raises(ValueError, match=f"^{QUERY} has dtype {dtype}"):
        READERS[reader](rewrite(folder, change))


@pytest.mark.parametrize(
    "groups", [None, {"a": {"weights": None}, "b": {"weights": {"block_structure": [128, 128]}}}, {"FP8": ["Linear"]}]
)
def test_compressed_tensors_groups_without_weights_load(folder, groups):
    want = logits(load_model(rewrite(folder, lambda t: to_fp8(t, "block", "_scale"), **FP8), device=CPU))
    rewrite(folder, quantization_config={"quant_method": "compressed-tensors", "config_groups": groups})
    assert same_bits(logits(load_model(folder, device=CPU)), want)


@pytest.mark.parametrize("is_fused", [False, True])
def test_an_fp8_checkpoint_trains_and_exports_floats(folder, device, tmp_path, monkeypatch, is_fused):
    # transformers' own FP8 loader needs accelerate, which the product does not install.
    monkeypatch.setattr(quantizer_finegrained_fp8, "is_accelerate_available", lambda *_: False, raising=False)
    data, options = write_data(tmp_path), {"device": device, "layers": "1", "batch_size": 7}
    want = train(folder, data, tmp_path / "floats", 1, **options)["first_loss"]
    tiny_model("qwen3_moe").save_pretrained(folder, save_original_format=not is_fused)
    stored = load_file(rewrite(folder, lambda t: to_fp8(t, "block"), **FP8) / "model.safetensors")
    result = train(folder, data, tmp_path / "run", 3, **options)
    assert result["first_loss"] == pytest.approx(want, rel=0.01) and result["last_loss"] < want - 0.5
    assert "quantization_config" not in json.loads(Path(result["export"], "config.json").read_text())
    exported, report = AutoModelForCausalLM.from_pretrained(result["export"], output_loading_info=True)
    assert not any(report.values())
    assert (
        error(exported.get_parameter(QUERY).detach(), numbers((stored[QUERY], stored[QUERY + "_scale_inv"]), 128)) == 0
    )


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "sizes, message",
    [
        ({"num_hidden_layers": 10**7}, "config.json has num_hidden_layers 10000000; .* have 2 layers"),
        ({"num_hidden_layers": 30}, r"config.json asks for \d+ weights, .* the checkpoint has \d+$"),
        ({"vocab_size": 3 * 10**7}, r"has shape \[257, 128\]; config.json makes it \[30000000, 128\]"),
        ({"hidden_size": 1 << 24}, r"has shape \[257, 128\]; config.json makes it \[257, 16777216\]"),
        ({"num_local_experts": 10**7, "num_experts": 10**7}, r"config.json makes it \[10000000, 128\]"),
    ],
)
def test_sizes_are_refused_from_the_headers(folder, monkeypatch, sizes, message):
    monkeypatch.setattr(Shards, "read", lambda *_: pytest.fail("a tensor was read"))
    rewrite(folder, **sizes)
    for read in (*READERS.values(), lambda folder: Checkpoint(str(folder))):
        with pytest.raises(ValueError, match=message):
            read(folder)


@pytest.mark.parametrize("reader", READERS)
def test_so_is_the_experts_width(folder, reader):
    with pytest.raises(ValueError, match=r"config.json (makes it|asks for .*) \[.*0000000000"):
        READERS[reader](rewrite(folder, moe_intermediate_size=10**10))


def test_a_loaded_model_does_not_follow_its_file(folder):
    model, path = load_model(folder, device=CPU), folder / "model.safetensors"
    before, size = logits(model), path.stat().st_size
    with path.open("r+b") as file:
        file.seek(size // 100)
        file.write(bytes(size - size // 100))
    assert same_bits(logits(model), before)


def _with_a_late_rank(world, device, folder, command):
    """The limits of ten minutes on an NCCL exchange, and of five on a layer's, are scaled to `limit` seconds."""
    limit, read, build = 20 if device.type == "cuda" else 4, Shards.read, Communicator.__init__
    load_model(folder, world)  # imports and compiles
    group = dist.new_group(timeout=timedelta(seconds=limit))
    Experts.__init__.__kwdefaults__["timeout"] = limit
    if device.type == "cpu":  # gloo in NCCL's part
        Communicator.__init__ = lambda self, group, timeout: build(self, group, min(timeout, limit))
        waiting._has_own_time_limit = lambda _: True

    def late(function):
        delays = [limit + 2] * group.rank()
        return lambda *args: (time.sleep(delays.pop() if delays else 0), function(*args))[1]

    if command == "train":
        training_ranks.read_model = late(read_model)
        assert training_ranks._trainer(folder, Settings(), group, device)
        return
    Shards.read = late(read)
    assert logits(load_model(folder, group)).isfinite().all()
    if group.rank() == 0:  # the other never comes
        waiting._READING_SECONDS = 0.2
        with pytest.raises(PeerError, match=r"rank 1 is gone, or did not load the model within 0\.2 s"):
            load_model(folder, group)


@pytest.mark.parametrize("command", READERS)
def test_ranks_wait_longer_for_one_that_loads_than_for_an_exchange(original, device, command):
    run_ranks(_with_a_late_rank, 2, device, original, command)
