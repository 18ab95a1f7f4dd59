"""Tools that assume that all ranks hold the same tensors leave the experts right, or raise before they change them.

Starting ranks takes longer than the cases, so each test runs many on one group.
"""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from gradients import weight_reads
from helpers import error, float_weights, same_bits
from hugging_face import as_torchrun_would
from moe_runtime import Experts, data_parallel, parallelize, select_experts
from moe_runtime.models.parallelize import layers_of
from ranks import run_ranks
from tiny_models import tiny_model

OPTIONS = {"max_tokens": 64, "batch_invariant": True}
ROUNDING = 0.03  # a token's gradient comes back in BF16 parts, whose last bits tip FP8 values in the layer before
MIX_UP = r"the ranks \[\d, \d\] hold different experts, which {}.* would mix up"


def new_model(device, group, **options):
    return parallelize(tiny_model("qwen3_moe").to(device), group, **OPTIONS, **options)


def text_of(rank, device):
    return torch.randint(256, (1, 12), generator=torch.Generator().manual_seed(rank)).to(device)


class Policy(nn.Module):
    """A model inside a module of the user's."""

    def __init__(self, *args, **options):
        super().__init__()
        self.inner = new_model(*args, **options)

    def forward(self, rank):
        text = text_of(rank, self.inner.device)
        return self.inner(text, labels=text, use_cache=False).loss


class Block(nn.Module):
    """A bare layer inside one."""

    def __init__(self, device, group, **options):
        super().__init__()
        torch.manual_seed(0)
        self.device, self.router = device, nn.Linear(128, 4, device=device)
        self.experts = Experts.from_weights(*float_weights(4, 128, 128, device), group, top_k=2, **OPTIONS, **options)

    def forward(self, rank):
        x = torch.randn(12, 128, generator=torch.Generator().manual_seed(rank)).to(self.device)
        return self.experts(x, *select_experts(self.router(x), 2)).square().mean()


def snapshot(model):
    tensors = (*model.parameters(), *model.buffers())
    return [(t.to_local() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def is_as(model, before):
    return all(same_bits(*pair) for pair in zip(snapshot(model), before, strict=True))


def experts_of(model):
    return nn.ModuleList(layers_of(model))


def assert_refused(tool, model, wrap):
    before = snapshot(model)
    with pytest.raises(ValueError, match=MIX_UP.format(tool)):
        wrap(model)
    assert is_as(model, before)


def ddp_refuses_experts_that_train(group, device):
    mesh = init_device_mesh(device.type, (2,))
    for kind, ranks in (Policy, group), (Block, group), (Block, mesh):
        model = kind(device, ranks, trainable=True)
        next(model.parameters()).detach().add_(group.rank())  # which DDP would overwrite
        assert_refused("DistributedDataParallel", model, DistributedDataParallel)
    model = Block(device, group, trainable=True)
    for wrapped in model.experts, copy.deepcopy(model), torch.compile(model), data_parallel(model), model:
        assert_refused("DistributedDataParallel", wrapped, DistributedDataParallel)
    with pytest.raises(ValueError, match="call parallelize before wrapping it"):
        parallelize(DistributedDataParallel(tiny_model("qwen3_moe").to(device)), group)


def ddp_leaves_frozen_experts_alone(group, device):
    uneven = {"placement": [[3], [0, 1, 2]]}
    for kind, trainable, options in (Policy, False, {}), (Policy, True, {}), (Block, False, uneven):
        model, alone = kind(device, group, trainable=trainable, **options), kind(device, None, trainable=trainable)
        for each in model, alone:
            experts_of(each).requires_grad_(False)
        before, wrapper = snapshot(model), DistributedDataParallel(model)
        for _ in range(2):  # it sends buffers before each call
            wrapper(group.rank()).backward()
            ((alone(0) + alone(1)) / 2).backward()
        assert is_as(model, before)
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        assert all(error(ours.grad, whole.grad) < ROUNDING for ours, whole in pairs if whole.requires_grad)


def ddp_takes_experts_that_it_is_told_to_ignore_or_that_are_whole(group, device):
    told = Block(device, group, trainable=True)
    told._ddp_params_and_buffers_to_ignore = ["experts.gate_up", "experts.down"]
    before = snapshot(told)
    DistributedDataParallel(told)(group.rank()).backward()
    assert is_as(told, before)

    whole = Block(device, None, trainable=True, cache_weights=True)
    want = whole(0).detach()
    whole.experts.down.detach().mul_(1 + group.rank())
    whole.experts.refresh_weights()
    assert same_bits(DistributedDataParallel(whole)(0).detach(), want)


def fsdp_refuses_to_shard_over_different_experts(group, device):
    mesh, model = init_device_mesh(device.type, (2,), mesh_dim_names=("all",)), Block(device, group, trainable=True)
    assert_refused("fully_shard", experts_of(model), lambda _: fully_shard(model, mesh=mesh))
    on_mesh = Block(device, mesh, trainable=True)
    before = snapshot(on_mesh.experts)
    with pytest.raises((AssertionError, RuntimeError), match="overlap"):
        fully_shard(on_mesh, mesh=mesh)
    assert is_as(on_mesh.experts, before)

    frozen = Block(device, group)
    want = frozen(0).detach()
    assert same_bits(fully_shard(frozen, mesh=mesh)(0).detach(), want)

    for trainable in False, True:
        model, options = Block(device, group, trainable=trainable), {"device_id": device, "sync_module_states": True}
        assert_refused("FullyShardedDataParallel", model, lambda m, o=options: FullyShardedDataParallel(m, **o))
        wrapper = FullyShardedDataParallel(model, device_id=device, ignored_modules=[model.experts])
        assert same_bits(wrapper(0).detach(), want)


def zero_refuses_to_send_experts(group, device):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Block(device, group, trainable=True)
    data_parallel(model)(group.rank()).backward()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    assert_refused("ZeroRedundancyOptimizer", model, lambda _: optimizer.step())
    ZeroRedundancyOptimizer(model.router.parameters(), torch.optim.SGD, lr=0.1).step()


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def another_ranks_state_dict_is_refused(group, device):
    for trainable in False, True:
        model = Policy(device, group, trainable=trainable)
        before, files = snapshot(model), [None, None]
        dist.all_gather_object(files, saved(model.state_dict()))
        with pytest.raises(RuntimeError, match=r"holds experts \[., ., .\]; it must hold this rank's"):
            model.load_state_dict(torch.load(io.BytesIO(files[1 - group.rank()])))
        assert is_as(model, before)
        with warnings.catch_warnings(action="error"):
            model.load_state_dict(torch.load(io.BytesIO(files[group.rank()])))


def a_state_dict_of_unknown_origin_loads_with_a_warning(group, device, folder):
    model = Block(device, group, trainable=True)
    doubled = {key: value * 2 for key, value in model.state_dict().items()}
    assert list(doubled) == ["router.weight", "router.bias", "experts.gate_up", "experts.down"]
    with pytest.warns(UserWarning, match="does not say which experts it holds"):
        model.load_state_dict(doubled)
    assert same_bits(model.experts.down.detach(), doubled["experts.down"])

    for ranks in group, init_device_mesh(device.type, (2,)):  # of plain tensors, it keeps only one rank's
        model = Block(device, ranks, trainable=True)
        before = snapshot(model)
        dcp.save(model.state_dict(), checkpoint_id=(path := folder / type(ranks).__name__))
        dcp.load(state := model.state_dict(), checkpoint_id=path)
        with pytest.warns(match="pass a DeviceMesh") if ranks is group else warnings.catch_warnings(action="error"):
            model.load_state_dict(state)
    assert is_as(model, before)


def the_cache_follows_steps_under_fsdp(group, device):
    mesh, runs = init_device_mesh(device.type, (2,)), []
    for cached in False, True:
        model = Block(device, None, trainable=True, cache_weights=cached)
        fully_shard(model.experts, mesh=mesh, shard_placement_fn=lambda _: Shard(1))
        fully_shard(model, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        with weight_reads(device) as quantised:
            for step in range(4):
                for _ in range(2):
                    model(group.rank()).backward()
                optimizer.step() if step % 2 else model.experts.down.detach().mul_(1.5)
                optimizer.zero_grad()
        model.experts.check()
        runs.append(snapshot(model.to(device)))
    assert is_as(model, runs[0]) and quantised.call_count == 2 * 4


def _torchs_tools(group, device, folder):
    ddp_refuses_experts_that_train(group, device)
    ddp_leaves_frozen_experts_alone(group, device)
    ddp_takes_experts_that_it_is_told_to_ignore_or_that_are_whole(group, device)
    fsdp_refuses_to_shard_over_different_experts(group, device)
    zero_refuses_to_send_experts(group, device)
    another_ranks_state_dict_is_refused(group, device)
    a_state_dict_of_unknown_origin_loads_with_a_warning(group, device, folder)
    the_cache_follows_steps_under_fsdp(group, device)


def test_torchs_tools(device, tmp_path):
    run_ranks(_torchs_tools, 2, device, tmp_path)


def _replicas(group, device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "expert"))
    model = Block(device, mesh.get_group("expert"), trainable=True)
    assert_refused("DistributedDataParallel", model, DistributedDataParallel)
    want = model(0).detach()
    assert same_bits(DistributedDataParallel(model, process_group=mesh.get_group("data"))(0).detach(), want)
    model = Block(device, mesh.get_group("expert"), trainable=True)
    fully_shard(model.experts, mesh=mesh["data"])
    assert same_bits(fully_shard(model, mesh=init_device_mesh(device.type, (4,)))(0).detach(), want)


def test_tools_over_ranks_with_the_same_experts_are_left_alone(device):
    run_ranks(_replicas, 4, device)


def train(model, device, folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        use_cpu=device.type == "cpu",
        max_steps=1,
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0.5,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    texts = [text_of(rank, "cpu")[0] for rank in range(2)]
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": text, "labels": text} for text in texts])
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)


def accelerate_and_trainer_refuse_experts_that_train(group, device, folder):
    from accelerate import Accelerator

    model = new_model(device, group, trainable=True)
    assert_refused("DistributedDataParallel", model, lambda m: train(m, device, folder))
    assert_refused("DistributedDataParallel", model, Accelerator(cpu=device.type == "cpu").prepare)


def accelerate_and_trainer_adapt_a_model_with_frozen_experts(group, device, folder):
    from accelerate import Accelerator
    from peft import LoraConfig, get_peft_model

    def adapted(ranks, **targets):
        config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **targets)
        return get_peft_model(new_model(device, ranks, trainable=bool(targets)), config)

    def adapters(model):
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    model, alone, prepared = adapted(group), adapted(None), adapted(group)
    both = torch.cat([text_of(rank, device) for rank in range(2)])
    alone(both, labels=both).loss.backward()
    before, start = snapshot(experts_of(model)), [parameter.detach().clone() for parameter in adapters(model)]

    text = both[group.rank(), None]
    prepared = Accelerator(cpu=device.type == "cpu").prepare(prepared)
    prepared(text, labels=text).loss.backward()
    assert all(
        error(p.grad, whole.grad) < ROUNDING for p, whole in zip(adapters(prepared), adapters(alone), strict=True)
    )

    train(model, device, folder)
    assert torch.nn.utils.clip_grad_norm_(adapters(alone), 0.5) > 0.5
    for old, new, whole in zip(start, adapters(model), adapters(alone), strict=True):
        assert error((old - new.detach()) / 0.1, whole.grad) < ROUNDING
    assert is_as(experts_of(model), before) and is_as(experts_of(prepared), before)

    with pytest.raises(ValueError, match=MIX_UP.format("a PEFT adapter")):
        adapted(group, target_parameters=["parallel.gate_up"])


def _hugging_faces_tools(group, device, folder):
    as_torchrun_would(group, device)
    accelerate_and_trainer_refuse_experts_that_train(group, device, folder)
    accelerate_and_trainer_adapt_a_model_with_frozen_experts(group, device, folder)


def test_data_parallel_cannot_copy_a_layer():
    with pytest.raises(ValueError, match="DataParallel would share one layer's memory among GPUs"):
        Experts(2, 128, 128, trainable=True)._replicate_for_data_parallel()


def test_accelerate_and_trainer(device, tmp_path):
    run_ranks(_hugging_faces_tools, 2, device, str(tmp_path))
