"""torchtitan's small models, built, sharded and checkpointed by its own code. See test_stacks.py."""

# ruff: noqa: E402
import importlib
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

# torchtitan 0.4 is written for torch 2.15. An older one runs without FSDP, recomputation or type checks.
IS_NEW = torch.__version__ >= "2.15"
if not IS_NEW:
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = object
if torch.__version__ < "2.13":
    sys.modules["torch.cuda._graph_annotations"] = SimpleNamespace(get_kernel_annotations=None)
    torch.distributed.fsdp.DataParallelMeshDims, torch.compiler._is_non_strict_tracing = object, lambda: False
    torch.compile = lambda *args, recompile_limit=None, plain=torch.compile, **options: plain(*args, **options)

from torchtitan.tools import utils

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
utils.device_type, utils.device_module = DEVICE.type, getattr(torch, DEVICE.type)  # before its other modules copy them

from torchtitan.config import OverrideConfig, apply_overrides, override
from torchtitan.config.configs import TrainingConfig
from torchtitan.config.override import parse_cli_imports
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
from torchtitan.distributed.parallelism_context import DistributedTopology
from torchtitan.models import deepseek_v3
from torchtitan.models.common.activation import SiTUGLU
from torchtitan.models.common.attention.attention import InnerAttention, VarlenInnerAttention
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts

from gradients import GRADIENT_ERROR
from helpers import FP8_ERROR, error
from moe_runtime.layer.masters import local
from moe_runtime.stacks.torchtitan import fp8_experts
from ranks import run_ranks

OURS, TOKENS, STEPS = "moe_runtime.stacks.torchtitan.fp8_experts", 32, 8
TEXT = torch.tensor(list((Path(__file__).parents[1] / "support/passage.txt").read_bytes()))


class PlainAttention(InnerAttention):
    """Both of torchtitan's attention kernels need a GPU for a backward pass."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale=None, **options):
        heads = (tensor.transpose(0, 1).float() for tensor in (q_THK, k_THK, v_THV))
        return scaled_dot_product_attention(*heads, is_causal=True, scale=scale).transpose(0, 1).to(q_THK.dtype)


@override(target=VarlenInnerAttention.Config)
def plain_attention(config):
    return PlainAttention.Config(sharding_config=config.sharding_config)


class Job:
    def __init__(self, parallelism, context, *overrides):
        self.rank, self.parallelism, self.context = torch.distributed.get_rank(), parallelism, context
        config = deepseek_v3.build_model_config("debugmodel", seq_len=TOKENS, parallelism=self.parallelism)
        apply_overrides(OverrideConfig(imports=parse_cli_imports([f"{__name__}.plain_attention", *overrides])), config)
        with self.context.activate_spmd(), torch.device("meta"):
            model = config.build()
        if not IS_NEW:
            model._apply_fsdp = lambda **options: None
        self.model = model.parallelize(
            parallelism_context=self.context,
            training=TrainingConfig(),
            parallelism=self.parallelism,
            local_compile_regions=[],
            activation_remat=DefaultActivationRematConfig() if IS_NEW else None,
            dump_folder="",
        )
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo's only kind
        with self.context.activate_spmd(), torch.no_grad():
            self.model.to_empty(device=DEVICE).init_weights()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 8e-4, foreach=False)

    def backward(self, step, typechecking=False):
        text = TEXT[(2 * step + self.rank) * TOKENS :][: TOKENS + 1].to(DEVICE)
        batch = {
            "input": text[:-1].clone(),
            "labels": text[1:].clone(),
            "positions": torch.arange(TOKENS, device=DEVICE),
        }
        with self.context.activate_spmd():
            inputs, labels, options, _ = self.model.preprocess_inputs(
                batch,
                parallelism_context=self.context,
                parallelism=self.parallelism,
                global_routing_token_counts=torch.tensor([2 * TOKENS], device=DEVICE),
            )
        self.optimizer.zero_grad()
        with self.context.activate_spmd(typechecking=typechecking):
            logits = self.model(inputs, **options)
        with self.context.activate_spmd():
            (loss := cross_entropy(logits.float(), labels)).backward()
        torch.distributed.all_reduce(loss := loss.detach())
        return float(loss) / 2


def uneven_all_to_all(outputs, inputs, group):
    """gloo takes pieces of different sizes only as one tensor."""
    whole, sizes = torch.cat(outputs), [len(piece) for piece in outputs]
    torch.distributed.all_to_all_single(whole, torch.cat(inputs), sizes, [len(piece) for piece in inputs], group)
    for output, piece in zip(outputs, whole.split(sizes), strict=True):
        output.copy_(piece)


def _side_by_side(group, device, expert_ranks, steps, folder):
    torch.manual_seed(group.rank())
    torch.distributed.all_to_all = uneven_all_to_all
    parallelism = ParallelismConfig(expert_parallel_degree=expert_ranks)
    context = ParallelismContext.from_config(parallelism, DistributedTopology(2), dump_folder="")
    theirs, ours = Job(parallelism, context), Job(parallelism, context, OURS)
    assert sum(type(module).__name__ == "Fp8Experts" for module in ours.model.modules()) == 5
    assert list(ours.model.state_dict()) == list(theirs.model.state_dict())
    place = {"checkpoint_id": folder if IS_NEW else folder / str(group.rank()), "no_dist": not IS_NEW}
    dcp.save(theirs.model.state_dict(), **place)
    dcp.load(ours.model.state_dict(), **place)
    losses = []
    for step in range(steps):
        losses.append((theirs.backward(step), ours.backward(step, typechecking=IS_NEW and step == 1)))
        for (name, a), b in zip(ours.model.named_parameters(), theirs.model.parameters(), strict=True):
            if step == 0 and "routed_experts" in name:
                assert 0 < error(local(a.grad), local(b.grad)) < 0.3, name  # some routing tips
        theirs.optimizer.step()
        ours.optimizer.step()
    gap = max(abs(b / a - 1) for a, b in losses)
    print(f"losses (torchtitan's, ours): first {losses[0]}, last {losses[-1]}; largest gap {gap:.2%}", flush=True)
    assert gap < 0.02 and losses[-1][1] < losses[0][1]


@pytest.mark.parametrize(
    "expert_ranks, steps", [(2, STEPS), (1, 2)] if IS_NEW else [(2, 3 if DEVICE.type == "cpu" else STEPS)]
)
def test_two_ranks_train_as_with_its_own_experts(expert_ranks, steps, tmp_path):
    run_ranks(_side_by_side, 2, DEVICE, expert_ranks, steps, tmp_path)


def routed_config(family):
    """The model's own configuration, and that of its last layer's experts."""
    models = importlib.import_module(f"torchtitan.models.{family}")
    flavor = "debugmodel_moe" if family == "qwen3" else "debugmodel"
    config = models.build_model_config(flavor, parallelism=ParallelismConfig())
    return config, [found for _, found, *_ in config.traverse(RoutedExperts.Config)][-1]


def results(experts, inputs, direction):
    x, scores, ids = (tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in inputs)
    y = experts(x, scores, ids, torch.bincount(ids.flatten(), minlength=experts.w2.group_size))
    y.backward(direction)
    return {"y": y.detach(), "x": x.grad, "scores": scores.grad} | {n: p.grad for n, p in experts.named_parameters()}


def errors_beside_its_own(config, spoil=lambda ours: None):
    torch.manual_seed(0)
    theirs, ours = config.build().to(DEVICE), fp8_experts(config).build().to(DEVICE)
    for name, weight in theirs.named_parameters():  # one in a hundred of gpt-oss's values reaches its limit
        weight.data.normal_(std=2.5 * weight.shape[-1] ** -0.5 if name.endswith("weight") else 1)
    ours.load_state_dict(theirs.state_dict())
    spoil(ours)
    ids = torch.rand(64, config.w2.group_size - 1).topk(config.token_dispatcher.top_k).indices  # one expert is idle
    x, direction = torch.randn(2, 64, config.w13.in_features).to(DEVICE, torch.bfloat16)
    inputs = x, torch.rand(ids.shape).to(DEVICE), ids.to(DEVICE)
    got, want = (results(experts, inputs, direction) for experts in (ours, theirs))
    assert got.keys() == want.keys()
    return {name: error(got[name], want[name]) for name in want}


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4", "gpt_oss", "kimi_k2_7", "muse_spark", "qwen3"])
def test_each_models_experts_match_its_own(family):
    errors = errors_beside_its_own(routed_config(family)[1])
    print(family, errors)
    assert 0 < errors["y"] < FP8_ERROR and max(errors.values()) < GRADIENT_ERROR, errors


@pytest.mark.parametrize(
    "spoil", [lambda ours: setattr(ours.activation_fn, "limit", 4), lambda ours: ours.w13.bias.data.zero_()]
)
def test_another_limit_or_a_lost_bias_would_fail(spoil):
    errors = errors_beside_its_own(routed_config("gpt_oss")[1], spoil)
    assert errors["y"] > FP8_ERROR and errors["w13.weight"] > GRADIENT_ERROR


def test_experts_of_another_kind_are_refused():
    with pytest.raises(ValueError, match=r"SiTUGLU.*needs a plain SwiGLU or ClampedSwiGLU"):
        fp8_experts(replace(routed_config("qwen3")[1], activation_fn=SiTUGLU.Config()))
    config, experts = routed_config("gpt_oss")
    experts.w2 = GroupedLinear.Config(**{field.name: getattr(experts.w2, field.name) for field in fields(experts.w2)})
    with pytest.raises(ValueError, match=r"a GroupedLinear.*needs a plain GptOssGroupedLinear"):
        apply_overrides(OverrideConfig(imports=[OURS]), config)
