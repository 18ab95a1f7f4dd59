"""A loop of one's own with accelerate and `attach`, and ranks that run out of batches."""

import copy

import pytest
import torch
import torch.distributed as dist

from helpers import error
from hugging_face import allow_fsdp_on_the_cpu, as_torchrun_would
from moe_runtime import attach, parallelize, uneven_batches
from ranks import run_ranks
from tiny_models import tiny_model

TEXTS = torch.randint(32, (16, 24), generator=torch.Generator().manual_seed(0))


def new_accelerator(group, device, fsdp=None, attach=attach, **options):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    as_torchrun_would(group, device)
    allow_fsdp_on_the_cpu()
    if fsdp is not None:
        wrapping = {"auto_wrap_policy": "transformer_based_wrap", "state_dict_type": "SHARDED_STATE_DICT"}
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2, **wrapping, **fsdp)
    return attach(Accelerator(cpu=device.type == "cpu", gradient_accumulation_steps=2, **options))


def prepared(accelerator, model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-2, foreach=True)
    return accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(TEXTS, 2))


def epoch(accelerator, model, optimizer, loader):
    """The gradient's norm in each step."""
    norms = []
    for text in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(text, labels=text).loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                norms.append(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
            optimizer.step()
            optimizer.zero_grad()
    return norms


def _loop(group, device, folder, options):
    from transformers import AutoModelForCausalLM

    accelerator, plain = new_accelerator(group, device, **options), tiny_model("qwen3_moe", num_experts=4)
    start, sample = copy.deepcopy(plain), copy.deepcopy(plain)
    want = epoch(accelerator, *prepared(accelerator, plain))  # attach leaves such a model alone
    theirs = accelerator.get_state_dict(plain)
    accelerator.free_memory()

    model, *others = prepared(accelerator, parallelize(sample, group, trainable=True))
    assert epoch(accelerator, model, *others) == pytest.approx(want, rel=0.05) and min(want) > 0.5
    accelerator.save_model(model, folder / "model")
    state = accelerator.get_state_dict(model)
    accelerator.unwrap_model(model).save_pretrained(folder / "too", accelerator.is_main_process, state)
    if accelerator.is_main_process:
        ours, too = (AutoModelForCausalLM.from_pretrained(folder / name).state_dict() for name in ("model", "too"))
        torch.testing.assert_close(ours, too, rtol=0, atol=0)
        for name, before in start.state_dict().items():
            assert error(ours[name] - before, theirs[name].cpu() - before) < 0.35, name

    accelerator.save_state(folder / "state")
    later = epoch(accelerator, model, *others)
    accelerator.free_memory()
    again = prepared(accelerator, parallelize(start, group, trainable=True))
    accelerator.load_state(folder / "state")
    assert epoch(accelerator, *again) == later


@pytest.mark.parametrize("options", [{}, {"fsdp": {}}, {"fsdp": {}, "mixed_precision": "bf16"}], ids=str)
def test_a_loop_trains_saves_and_resumes_as_without_us(device, options, tmp_path):
    run_ranks(_loop, 2, device, tmp_path, options)


def _refusals(group, device):
    from torch.distributed.device_mesh import init_device_mesh

    def model(ranks=group, **options):
        return parallelize(tiny_model("qwen3_moe"), ranks, trainable=True, **options)

    accelerator = new_accelerator(group, device)
    with pytest.raises(ValueError, match="for DDP, give parallelize a process group"):
        accelerator.prepare(model(init_device_mesh(device.type, (2,))))
    with pytest.raises(ValueError, match="norm_type is 1; with experts on several ranks it must be 2"):
        accelerator.clip_grad_norm_(accelerator.prepare(model()).parameters(), 1.0, 1)
    type(accelerator.state)._reset_state(True)
    accelerator = new_accelerator(group, device, {}, attach=lambda tool: tool)
    with pytest.raises(ValueError, match=r"call moe_runtime\.attach on it first"):
        prepared(accelerator, model())
    with pytest.raises((AssertionError, RuntimeError, TypeError)):  # torch refuses meshes that overlap
        prepared(accelerator, model(init_device_mesh(device.type, (2,))))
    accelerator = new_accelerator(group, device, {})
    with pytest.raises(ValueError, match="unlike a DTensor's shards"):
        prepared(accelerator, model(placement=[[3, 4, 5], [0, 1, 2]]))
    accelerator.state.fsdp_plugin.cpu_ram_efficient_loading = True
    with pytest.raises(ValueError, match="with cpu_ram_efficient_loading, FSDP would give all ranks"):
        prepared(accelerator, model())


def test_settings_that_would_go_wrong_are_refused(device):
    run_ranks(_refusals, 2, device)


def _uneven(group, device):
    from accelerate import DataLoaderConfiguration

    accelerator = new_accelerator(group, device, dataloader_config=DataLoaderConfiguration(even_batches=False))
    alone, model = (parallelize(tiny_model("qwen3_moe").to(device), ranks, trainable=True) for ranks in (None, group))
    model, loader = accelerator.prepare(model, torch.utils.data.DataLoader(TEXTS[:7], 2))
    for _ in range(2):
        with torch.no_grad():
            errors = [error(model(text).logits, alone(text).logits) for text in loader]
        assert len(errors) == (2, 1, 1)[group.rank()] and max(errors) < 0.03
        model(text := TEXTS[:1].to(device), labels=text).loss.backward()  # training goes on in step
        dist.barrier()

    with uneven_batches(model):  # rank 0 has nothing to do
        for prompt in TEXTS[: group.rank(), None, :5].to(device):
            tokens = model.module.generate(prompt, max_new_tokens=2 + group.rank(), do_sample=False)
            assert tokens.shape == (1, 7 + group.rank())
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_ranks_evaluate_and_generate_for_different_numbers_of_steps(device):
    run_ranks(_uneven, 3, device)
