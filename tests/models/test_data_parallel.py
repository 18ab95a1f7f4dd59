"""DDP, FSDP2 and the global gradient norm on several ranks, against one rank."""

import contextlib
import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from helpers import error, same_bits
from moe_runtime import clip_grad_norm_, data_parallel, parallelize
from moe_runtime.models.parallelize import layers_of
from ranks import run_ranks
from tiny_models import tiny_model

CPU = torch.device("cpu")
OPTIONS = {"trainable": True, "max_tokens": 64, "batch_invariant": True}
ROUNDING = 0.03  # a token's gradient comes back in BF16 parts, whose last bits tip FP8 values in the layer before


def new_model(device, group=None, **options):
    return parallelize(tiny_model("qwen3_moe").to(device), group, **{**OPTIONS, **options})


def batch(step, ranks, device):
    """A sequence for each rank."""
    return torch.randint(256, (ranks, 12), generator=torch.Generator().manual_seed(step)).to(device)


def backward(model, tokens, share=1.0):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    (loss * share).backward()
    return loss.detach()


def backward_alone(model, tokens, expert_ranks):
    """One micro-batch for each expert group, so that the same rows share a weight gradient's FP8 scales."""
    parts = tokens.split(expert_ranks)
    return sum(backward(model, part, 1 / len(parts)) for part in parts) / len(parts)


def assert_same_gradients(model, alone):
    held = {parameter: layer.local_experts for layer in layers_of(model) for parameter in layer.parameters()}
    for (name, ours), whole in zip(model.named_parameters(), alone.parameters(), strict=True):
        if whole.grad is None:
            assert ours.grad is None, name
        elif isinstance(ours.grad, DTensor):
            assert error(ours.grad.full_tensor(), whole.grad) < ROUNDING, name
        else:
            assert error(ours.grad, whole.grad[held.get(ours, ...)]) < ROUNDING, name


def assert_same_clipping(model, alone, group):
    want = torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
    norms = want.new_empty(group.size())
    torch.distributed.all_gather(list(norms.split(1)), clip_grad_norm_(model, 0.5)[None], group)
    assert want > 0.5 and len(norms.unique()) == 1 and abs(norms[0] / want - 1) < 1e-3
    assert_same_gradients(model, alone)


def two_by_two(device):
    return init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "expert"))


def _fsdp(group, device, cached):
    mesh, everyone = two_by_two(device), init_device_mesh(device.type, (4,))
    with torch.device("meta"):
        model = tiny_model("qwen3_moe")
    parallelize(model, mesh["expert"], gradient_scale=1 / 2, cache_weights=cached, **OPTIONS)
    for layer in layers_of(model):
        fully_shard(layer, mesh=mesh["data"], shard_placement_fn=lambda _: Shard(1))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=everyone)
    model.to_empty(device=device).init_weights()

    alone = new_model(device)
    for layer, whole in zip(layers_of(model), layers_of(alone), strict=True):
        layer.load_weights(whole.gate_up, whole.down)
        assert layer.down.shape == whole.down.shape and layer.down.to_local().shape == (3, 64, 128)
    for ours, whole in zip(model.parameters(), alone.parameters(), strict=True):
        if ours.device_mesh == everyone:
            ours.detach().copy_(distribute_tensor(whole.detach(), everyone, ours.placements))

    optimizers = [torch.optim.AdamW(each.parameters(), 1e-3, fused=True) for each in (model, alone)]
    tokens, losses = batch(0, 4, device), []
    for step in range(4):  # the last loss shows the third update
        loss = backward(model, tokens[group.rank(), None]) / 4
        torch.distributed.all_reduce(loss)
        losses.append((float(loss), float(backward_alone(alone, tokens, 2))))
        if step == 0:
            assert_same_clipping(model, alone, group)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for layer in layers_of(model):
            layer.refresh_weights()
    if group.rank() == 0:
        print("losses on four ranks and on one:", losses, flush=True)
    assert all(abs(got / want - 1) < 5e-3 for got, want in losses) and losses[-1][0] < 0.8 * losses[0][0], losses


@pytest.mark.parametrize("cached", [False, True])
def test_expert_ranks_with_fsdp_shards_train_as_one_rank(device, cached):
    run_ranks(_fsdp, 4, device, cached)


def _replicas(group, device, on_mesh):
    mesh = two_by_two(device)
    experts, replicas = (mesh[axis] if on_mesh else mesh.get_group(axis) for axis in ("expert", "data"))
    model, alone = new_model(device, experts, cache_weights=True), new_model(device)
    if mesh.get_local_rank("data"):  # the second replica starts wrong, its FP8 copies included
        for parameter in model.parameters():
            parameter.detach().mul_(2)
        for layer in layers_of(model):
            layer.refresh_weights()
    if on_mesh:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    wrapper = data_parallel(model, replicas=replicas)
    for step in range(2):
        with contextlib.nullcontext() if step else wrapper.no_sync():
            backward(wrapper, batch(step, 4, device)[group.rank(), None])
        backward_alone(alone, batch(step, 4, device), 2)
        gradient = layers_of(model)[0].down.grad
        gradient = gradient.to_local() if on_mesh else gradient
        both = [torch.empty_like(gradient) for _ in range(2)]
        torch.distributed.all_gather(both, gradient, mesh.get_group("data"))
        assert torch.equal(*both) == bool(step)
    assert_same_clipping(wrapper, alone, group)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_ddp_with_replicas_has_one_ranks_gradients(device, on_mesh):
    run_ranks(_replicas, 4, device, on_mesh)


def _buffers(group, device):
    model, alone, tokens = new_model(device), new_model(device), batch(0, 2, device)
    buffers = {parameter: torch.zeros_like(parameter) for layer in layers_of(model) for parameter in layer.parameters()}
    for layer in layers_of(model):
        layer.accumulate_into(buffers[layer.gate_up], buffers[layer.down])
    wrapper = data_parallel(model)
    backward(wrapper, tokens[group.rank(), None])
    backward_alone(alone, tokens, 1)
    assert abs(clip_grad_norm_(wrapper, 0.5) / torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.5) - 1) < 1e-3
    for parameter, buffer in buffers.items():
        parameter.grad = buffer
    assert_same_gradients(model, alone)


def test_fp32_gradient_buffers_are_averaged_and_clipped(device):
    run_ranks(_buffers, 2, device)


def _wrong_replicas(group, device):
    mesh = two_by_two(device)
    model = new_model(device, mesh.get_group("expert"))
    with pytest.raises(ValueError, match="replicas is None, but group has 4 ranks and a layer's group 2"):
        data_parallel(model)
    for wrong in group, mesh["expert"]:
        with pytest.raises(ValueError, match=r"replicas has the ranks \[0, 1.* which the ranks \[0, 2\] hold"):
            data_parallel(model, replicas=wrong)
    with pytest.raises(ValueError, match=r"group has the ranks .*; it must have all of a layer's"):
        data_parallel(model, mesh["data"])
    with pytest.raises(TypeError, match="replicas is DeviceMesh"):
        data_parallel(model, replicas=mesh)


def test_missing_or_wrong_replicas_are_refused_on_every_rank():
    run_ranks(_wrong_replicas, 4, CPU)


def _without_replicas(group, device, kind):
    is_spread = kind != "whole layers"
    options = {"trainable": kind != "FP8 only", "placement": [[5], [0, 1, 2, 3, 4]] if is_spread else None}
    model = new_model(device, group if is_spread else None, **options)
    alone, tokens = new_model(device, trainable=options["trainable"]), batch(0, 2, device)
    if kind == "experts only":
        for each in model, alone:
            each.requires_grad_(False)
            layers_of(each)[0].requires_grad_(True)
    before = [buffer.clone() for buffer in model.buffers()]
    wrapper = data_parallel(model)
    backward(wrapper, tokens[group.rank(), None])
    backward_alone(alone, tokens, 2 if is_spread else 1)
    assert all(same_bits(*pair) for pair in zip(before, model.buffers(), strict=True))
    assert_same_clipping(wrapper, alone, group)


@pytest.mark.parametrize("kind", ["uneven shares", "whole layers", "FP8 only", "experts only"])
def test_ddp_needs_no_replicas_where_layers_span_all_ranks_or_one(device, kind):
    run_ranks(_without_replicas, 2, device, kind)


def test_one_ranks_norm_is_torchs(device):
    model = new_model(device, dtype=torch.bfloat16)
    assert clip_grad_norm_(model, 1.0) == 0
    backward(model, batch(0, 2, device))
    before = [parameter.grad.clone() for parameter in model.parameters()]
    want = torch.cat([gradient.flatten().double() for gradient in before]).norm().float()
    for limit in math.inf, 2 * float(want):
        torch.testing.assert_close(clip_grad_norm_(model, limit), want)
        assert all(torch.equal(p.grad, old) for p, old in zip(model.parameters(), before, strict=True))
    torch.testing.assert_close(clip_grad_norm_(model, 0.25), want)
    assert float(clip_grad_norm_(model, math.inf)) == pytest.approx(0.25, rel=5e-3)


@pytest.mark.gpu
def test_clipping_captures_in_a_graph():
    model, graph = new_model(torch.device("cuda", 0)), torch.cuda.CUDAGraph()
    backward(model, batch(0, 2, model.device))
    want = clip_grad_norm_(model, math.inf)
    with torch.cuda.graph(graph):
        norm = clip_grad_norm_(model, 0.25)
    graph.replay()
    assert norm == want and float(clip_grad_norm_(model, math.inf)) == pytest.approx(0.25, rel=1e-3)


def test_bad_arguments_are_named():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match="model has type generator; it must be the module itself"):
        clip_grad_norm_(model.parameters(), 1.0)
    for limit in -1, math.nan, "1":
        with pytest.raises(ValueError, match=f"max_norm is {limit!r}"):
            clip_grad_norm_(model, limit)
    with pytest.raises(TypeError, match="takes no process_group; pass it as group"):
        data_parallel(model, process_group=None)
    with pytest.raises(ValueError, match="there is no default group"):
        data_parallel(model)
