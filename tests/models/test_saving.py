"""`save_model` and `save_pretrained`. The census has every family on one rank."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from families import assert_same_checkpoint
from helpers import error, same_bits
from moe_runtime import PeerError, data_parallel, load_model, parallelize, save_model
from moe_runtime.models.parallelize import layers_of
from moe_runtime.models.saving import writer
from ranks import run_ranks
from tiny_models import save_checkpoint, tiny_model
from training_runs import contents

TEXT = torch.arange(12)[None] * 7


def sharded(model, device, shards):
    """The documented FSDP2 recipe."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Shard

    size, policy = dist.get_world_size(), MixedPrecisionPolicy(torch.bfloat16)
    mesh = init_device_mesh(device.type, (shards, size // shards), mesh_dim_names=("data", "expert"))
    for layer in layers_of(parallelize(model, mesh["expert"], trainable=True)):
        fully_shard(layer, mesh=mesh["data"], shard_placement_fn=lambda _: Shard(1), mp_policy=policy)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh(device.type, (size,)), mp_policy=policy)
    model(TEXT.to(device))  # after which the outermost parameters are BF16 copies
    return model


def _from_ranks(group, device, folder):
    pairs = dist.new_subgroups(2)[0]
    for family, changes in ("qwen3_moe", {"tie_word_embeddings": True}), ("gpt_oss", {}):
        plain = tiny_model(family, **changes)
        plain.save_pretrained(folder / family)
        models = {
            "uneven": parallelize(copy.deepcopy(plain), group, trainable=True, placement=[[5, 0], [1], [2, 4], [3]]),
            "replicas": parallelize(copy.deepcopy(plain), pairs, trainable=True),
            "FSDP2": sharded(copy.deepcopy(plain).to(device), device, 2),
        }
        for name, model in models.items():
            model.to(device).save_pretrained(folder / name)
            assert_same_checkpoint(folder / name, folder / family)
            dist.barrier()
            want = copy.deepcopy(model.state_dict())
            for layer in layers_of(model):
                layer.reset_parameters()
            model.load_state_dict(load_file(folder / name / "model.safetensors") if name != "FSDP2" else want, False)
            assert all(torch.equal(tensor, want[key]) for key, tensor in model.state_dict().items())
    save_model(data_parallel(parallelize(tiny_model("qwen3_moe").to(device), group, trainable=True)), folder / "DDP")
    save_model(parallelize(tiny_model("qwen3_moe").to(device), group), folder / "FP8", weight_format="fp8")
    got, want = load_model(folder / "FP8", group), load_model(folder / "DDP", group)
    assert same_bits(got(TEXT.to(device)).logits, want(TEXT.to(device)).logits)


def test_ranks_write_what_the_plain_model_would_and_read_their_share(device, tmp_path):
    run_ranks(_from_ranks, 4, device, tmp_path)


def _faults(group, device, folder):
    model = parallelize(tiny_model("qwen3_moe").to(device), group, trainable=True)
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match=r"not all 2 ranks began to save within 0\.2 s.*attach\(trainer\)"):
            save_model(model, folder / "alone", timeout=0.2)
        (folder / "file").touch()
    dist.barrier()
    with pytest.raises(PeerError if group.rank() else OSError, match="File exists"):
        save_model(model, folder / "file")
    with pytest.raises(ValueError, match=r"no rank of group has the experts \[\d, \d, \d\]"):
        save_model(model, folder / "part", dist.new_subgroups(1)[0])
    model.save_pretrained(folder / "whole", is_main_process=not group.rank(), state_dict=model.state_dict())
    assert sorted(path.name for path in folder.iterdir()) == ["file", "whole"]
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(folder / "whole").state_dict(), tiny_model("qwen3_moe").state_dict()
    )


def test_a_save_that_fails_raises_on_all_ranks_and_the_next_works(device, tmp_path):
    run_ranks(_faults, 2, device, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_a_loaded_model_is_saved_under_the_names_that_it_came_with(family, tmp_path):
    load_model(save_checkpoint(tmp_path / "source", family), trainable=True).save_pretrained(tmp_path / "ours")
    assert_same_checkpoint(tmp_path / "ours", tmp_path / "source")


def test_a_large_model_has_a_file_for_each_layer_and_replaces_the_old_one(tmp_path, monkeypatch):
    from transformers.trainer_utils import load_sharded_checkpoint

    model = load_model(save_checkpoint(tmp_path / "source"), trainable=True)
    save_checkpoint(tmp_path / "ours", num_hidden_layers=1)
    monkeypatch.setattr(writer, "_ONE_FILE_BYTES", 0)
    save_model(model, tmp_path / "ours")
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) == 3
    assert_same_checkpoint(tmp_path / "ours", tmp_path / "source")
    want = copy.deepcopy(model.state_dict())
    layers_of(model)[1].reset_parameters()
    load_sharded_checkpoint(model, tmp_path / "ours", strict=False)
    torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)


@pytest.mark.parametrize("placement", [None, [[5, 0, 2, 1, 4, 3]]])
def test_a_given_state_dict_is_saved_instead(placement, tmp_path):
    model = parallelize(tiny_model("qwen3_moe"), trainable=True, placement=placement)
    model.save_pretrained(tmp_path, state_dict={name: 2 * tensor for name, tensor in model.state_dict().items()})
    want = {name: 2 * tensor for name, tensor in tiny_model("qwen3_moe").state_dict().items()}
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), want)


def test_a_plain_state_dict_loads_and_a_part_of_a_layers_experts_does_not(tmp_path):
    model, other = parallelize(tiny_model("qwen3_moe"), trainable=True), tiny_model("qwen3_moe", initializer_range=0.05)
    model.load_state_dict(other.state_dict())
    other.save_pretrained(tmp_path)
    assert same_bits(model(TEXT).logits, parallelize(other, trainable=True)(TEXT).logits)
    stored = load_file(tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="A layer's experts must come in one state dict"):
        model.load_state_dict({name: t for name, t in stored.items() if ".experts.5." not in name}, strict=False)


@pytest.mark.parametrize("options", [{"trainable": True}, {"fuse_shared": True}, {"weight_format": "fp8_rows"}])
@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "deepseek_v3"])
def test_transformers_loads_block_fp8(family, options, tmp_path):
    sizes = {"intermediate_size": 128} if family == "mixtral" else {"moe_intermediate_size": 128}
    plain = tiny_model(family, **sizes)
    save_model(load_model(save_checkpoint(tmp_path, family, **sizes), **options), tmp_path, weight_format="fp8")
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    stored = load_file(tmp_path / "model.safetensors")
    in_fp8 = {name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn}
    assert in_fp8 == {name for name in stored if ".experts." in name and name.endswith(".weight")}
    assert all(f"{name}_scale_inv" in stored for name in in_fp8) and "lm_head" in config["modules_to_not_convert"]
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))
    got, want = theirs.state_dict(), plain.state_dict()
    assert list(got) == list(want) and all(error(got[n], want[n]) < 0.06 for n in want if want[n].any())


@pytest.mark.parametrize(
    "family, options, call, message",
    [
        ("qwen3_moe", {}, {}, "has no master weights; save it with weight_format='fp8'"),
        ("qwen3_moe", None, {}, "is not from parallelize or load_model"),
        ("qwen3_moe", {}, {"weight_format": "int4"}, "weight_format is 'int4'"),
        ("qwen2_moe", {}, {"weight_format": "fp8"}, "are 128 x 64; block FP8 needs multiples of 128"),
        ("gpt_oss", {}, {"weight_format": "fp8"}, "those of GptOssForCausalLM do not"),
        ("granitemoe", {}, {"weight_format": "fp8"}, "those of GraniteMoeForCausalLM do not"),
    ],
)
def test_a_refused_save_leaves_the_old_checkpoint(family, options, call, message, tmp_path):
    before, model = contents(save_checkpoint(tmp_path)), tiny_model(family, intermediate_size=128)
    with pytest.raises(ValueError, match=message):
        save_model(model if options is None else parallelize(model, **options), tmp_path, **call)
    assert contents(tmp_path) == before


def test_save_pretrained_refuses_what_it_would_not_do(tmp_path):
    model = parallelize(tiny_model("qwen3_moe"), trainable=True)
    with pytest.raises(ValueError, match="variant is 'fp16'; for a parallelized model it must be None"):
        model.save_pretrained(tmp_path, variant="fp16")
    with pytest.raises(ValueError, match=r"state_dict lacks lm_head\.weight"):
        model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "lm_" not in k})
