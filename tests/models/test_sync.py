"""A trainer's weights reach a serving group, and a workspace frees its memory for the trainer."""

import copy
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from helpers import CUDA, capture, float_weights, same_bits, tokens
from internals import leased, weight_addresses
from moe_runtime import Experts, Gate, PeerError, Workspace, data_parallel, parallelize, sync_weights
from moe_runtime.models.parallelize import layers_of
from moe_scheduling.rounds import plan_rounds
from ranks import run_ranks
from tiny_models import tiny_model

OPTIONS = {"batch_invariant": True, "max_tokens": 32, "top_k": 2}


def model_on(device, group, **options):
    return parallelize(tiny_model("deepseek_v3").to(device), group, **OPTIONS, **options)


def _two_to_three(group, device):
    trainers, servers = dist.new_group([0, 1]), dist.new_group([2, 3, 4])
    text, trains = torch.arange(12, device=device)[None] * 7, group.rank() < 2
    if trains:
        model = data_parallel(model_on(device, trainers, trainable=True, cache_weights=True), trainers)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
    else:
        model = model_on(device, servers, placement=[[5, 0, 1], [2, 5], [3, 4]])
        places = [weight_addresses(layer) for layer in layers_of(model)]
    for step in range(2):
        if trains:
            model(text + group.rank(), labels=text).loss.backward()
            optimizer.step()
            for layer in layers_of(model):
                layer.refresh_weights()
        elif step:
            layers_of(model)[0].rebalance([[2, 3, 4], [0, 4], [1, 5]])
        with torch.no_grad():
            before = model(text).logits
            sync_weights(*((model, None) if trains else (None, model)), group)
            want = model(text).logits
        got = want.clone()
        dist.broadcast(want, 0)
        assert same_bits(got, want) and same_bits(before, want) == trains
    assert trains or places == [weight_addresses(layer) for layer in layers_of(model)]


def test_three_serving_ranks_get_the_bits_of_two_training_ranks(device):
    run_ranks(_two_to_three, 5, device)


def _sharded_and_side_by_side(group, device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "expert"))
    torch.manual_seed(0)
    weights, inputs = float_weights(6, 136, 72, device), tokens(9, 136, 6, 2, device)
    for axis, dtype in ((1, torch.bfloat16), (0, None)):
        trainer = torch.nn.Sequential(Experts.from_weights(*weights, mesh["expert"], trainable=True, **OPTIONS))
        server = torch.nn.Sequential(Experts(6, 136, 72, group, device=device, **OPTIONS))
        trainer.router, server.router = (torch.nn.Linear(5, 3, device=device) for _ in range(2))
        want = trainer.router.weight.detach().clone()
        policy = MixedPrecisionPolicy(dtype, cast_forward_inputs=False)
        fully_shard(trainer[0], mesh=mesh["data"], shard_placement_fn=lambda _, a=axis: Shard(a), mp_policy=policy)
        fully_shard(trainer.router, mesh=mesh["data"])
        sync_weights(trainer, server, group, dtype=dtype)
        assert same_bits(server[0](*inputs), trainer[0](*inputs).detach()) and same_bits(server.router.weight, want)


def test_a_trainer_under_fsdp_feeds_a_server_in_the_same_processes(device):
    run_ranks(_sharded_and_side_by_side, 4, device)


def _refusals(group, device):
    rank, alone = group.rank(), [dist.new_group([r]) for r in range(2)][group.rank()]
    inputs, source = tokens(4, 32, 4, 2), Experts(4, 32, 16, group, trainable=True)
    target = Experts.from_weights(*float_weights(4, 32, 16))
    before = target(*inputs)
    cases = [
        (
            source,
            [target, Experts(4, 32, 8)][rank],
            group,
            "layer is 4 experts of 32 x 16 .* 32 x 8 in rank 1's target",
        ),
        (source, [target, Experts(4, 32, 16, gate=Gate(limit=7))][rank], group, "limit=7.0"),
        (source, [target, torch.nn.Linear(2, 2)][rank], group, "missing in rank 1's target"),
        (source, [target, source][rank], group, "is trainable; it must be a serving layer"),
        ([source, "text"][rank], target, group, "source has type str"),
        (None, target, group, "source is None on every rank"),
        (Experts(4, 32, 16), target, group, "lacks weights"),
        (source, target, alone, r"no source has the experts \[\d, \d\]"),
    ]
    for *arguments, message in cases:
        with pytest.raises((TypeError, ValueError, PeerError), match=message):
            sync_weights(*arguments)
        assert same_bits(target(*inputs), before)
    sync_weights(source, target, group)
    assert same_bits(target(*inputs), source(*inputs).detach())
    if rank == 0:
        with pytest.raises(PeerError, match="did not answer within 1 s"):
            sync_weights(source, target, group, timeout=1)


def test_a_misfit_raises_on_every_rank_and_changes_nothing():
    run_ranks(_refusals, 2, torch.device("cpu"))


@pytest.mark.parametrize("trainable", [False, True])
def test_exported_experts_load_one_by_one(device, trainable):
    biases = None if trainable else (torch.randn(3, 144), torch.randn(3, 200))
    source = Experts.from_weights(*float_weights(3, 200, 72, device), trainable=trainable, biases=biases, **OPTIONS)
    by_hand, synced = (Experts(3, 200, 72, bias=not trainable, device=device, **OPTIONS) for _ in range(2))
    with pytest.raises(ValueError, match="lacks weights"):
        by_hand.export_weights()
    for exported in source.export_weights():
        by_hand.load_expert(*exported)
    sync_weights(torch.compile(source), synced)
    inputs = tokens(9, 200, 3, 2, device)
    assert all(same_bits(layer(*inputs), source(*inputs).detach()) for layer in (by_hand, synced))


@pytest.mark.parametrize("case", range(20))
def test_rounds_deliver_everything_with_one_message_each_way(case):
    draw = random.Random(case)
    holders = {item: draw.sample(range(6), draw.randint(1, 3)) for item in range(draw.randint(1, 30))}
    wanted = [(item, rank) for rank in range(3, 9) for item in holders if draw.random() < 0.4]
    rounds = plan_rounds(holders, wanted)
    deliveries = [delivery for one in rounds for delivery in one]
    assert sorted((d.item, d.receiver) for d in deliveries) == sorted(wanted)
    assert all(
        d.sender in holders[d.item] and (d.sender == d.receiver) == (d.receiver in holders[d.item]) for d in deliveries
    )
    assert all(len({d.sender for d in one}) == len({d.receiver for d in one}) == len(one) > 0 for one in rounds)


@pytest.mark.parametrize("releasable", [False, True])
def test_a_released_workspace_comes_back(device, releasable):
    workspace, inputs = copy.deepcopy(Workspace(releasable=releasable)), tokens(9, 128, 3, 2, device)
    layer = Experts.from_weights(*float_weights(3, 128, 64, device), workspace=workspace, **OPTIONS)
    workspace.release()
    want = layer(*inputs)
    for restore in (workspace.restore, lambda: None):
        with leased(workspace, device) as arena:
            block = weakref.ref(arena.block)
            with pytest.raises(RuntimeError, match="a call is using the workspace"):
                workspace.release()
        del arena
        workspace.release()
        assert (block() is None) == (device.type == "cpu" or not releasable)
        restore()
        assert same_bits(layer(*inputs), want)


@pytest.mark.gpu
def test_a_graph_captured_before_replays_with_the_new_weights_after_a_release():
    workspace, inputs = Workspace(1 << 30, releasable=True), tokens(9, 256, 4, 2, CUDA)
    server = Experts.from_weights(*float_weights(4, 256, 128, CUDA), workspace=workspace, **OPTIONS)
    trainer = Experts(4, 256, 128, trainable=True, device=CUDA, **OPTIONS)
    old = server(*inputs)
    graph, out = capture(lambda: server(*inputs))
    free = torch.cuda.mem_get_info()[0]
    workspace.release()
    assert torch.cuda.mem_get_info()[0] - free > 0.9 * workspace.nbytes
    sync_weights(trainer, server)
    workspace.restore()
    graph.replay()
    assert same_bits(out, trainer(*inputs).detach()) and not same_bits(out, old)


@pytest.mark.gpu
def test_an_ordinary_workspace_that_a_graph_has_captured_is_not_released():
    layer, inputs = Experts.from_weights(*float_weights(4, 256, 128, CUDA), **OPTIONS), tokens(9, 256, 4, 2, CUDA)
    want = layer(*inputs)
    graph, out = capture(lambda: layer(*inputs))
    with pytest.raises(RuntimeError, match="releasable=True"):
        layer.workspace.release()
    graph.replay()
    assert same_bits(out, want)
