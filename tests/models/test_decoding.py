"""`generate`'s replay over a static cache, without Ray. On the CPU a stand-in takes the place of each CUDA graph."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist

import ranks
from helpers import CUDA
from moe_runtime import parallelize
from moe_runtime.generation import decoding, graphs
from moe_runtime.generation.decoding import Decoder, graph_unsupported_reason
from moe_runtime.generation.forward import Forward
from moe_runtime.generation.runner import Runner
from moe_runtime.generation.sequence import Sequence
from moe_runtime.models.parallelize import layers_of
from replays import allow_replay, stand_in
from tiny_models import tiny_model

PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [200], [31, 30, 29]]


@pytest.fixture
def replaying(monkeypatch, device):
    allow_replay(monkeypatch, device)


def make_model(family, device, group=None, **changes):
    limits = {"max_tokens": 64, "max_decode_tokens": len(PROMPTS)}
    return parallelize(tiny_model(family, **changes).to(device), group, fuse_shared=True, **limits)


def decode(model, group, prompts, limit, ends, eager=False):
    """The tokens, and the steps that this rank replayed. `eager` takes the runner in the place of the replay."""
    if eager:
        sequences = [Sequence(i, prompt, limit, end_tokens=frozenset(ends)) for i, prompt in enumerate(prompts)]
        Runner(Forward(model), (len(PROMPTS), 128), 64).run(sequences)
        return [sequence.new for sequence in sequences], 0
    decoder = Decoder(Forward(model), group)
    return decoder.run(prompts, limit, ends), decoder.replayed_steps


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_replay_gives_the_runners_tokens(replaying, device, family):
    model = make_model(family, device)
    assert graph_unsupported_reason(Forward(model)) is None
    tokens, _ = decode(model, None, PROMPTS, 5, [], eager=True)
    assert decode(model, None, PROMPTS, 5, []) == (tokens, 3)


def test_replay_stops_at_the_limit_or_the_end_and_grows_its_cache(replaying, device, monkeypatch):
    monkeypatch.setattr(decoding, "_SPAN", 4)
    model = make_model("qwen3_moe", device, num_key_value_heads=2)
    tokens, _ = decode(model, None, PROMPTS, 12, [], eager=True)
    assert decode(model, None, PROMPTS, 12, []) == (tokens, 8)
    for limit in (1, 2):
        assert decode(model, None, PROMPTS, limit, []) == ([row[:limit] for row in tokens], 0)
    request = PROMPTS, 100, [tokens[0][0], tokens[1][3], tokens[2][2]]
    assert decode(model, None, *request)[0] == decode(model, None, *request, eager=True)[0]


@pytest.mark.gpu
def test_replay_in_bf16_gives_the_tokens_of_the_same_steps_run_eagerly(monkeypatch):
    monkeypatch.setattr(decoding, "_SPAN", 16)
    model = parallelize(tiny_model("qwen3_moe", num_key_value_heads=2, head_dim=128).to(CUDA, torch.bfloat16))
    replayed = decode(model, None, PROMPTS, 30, [])
    monkeypatch.setattr(graphs, "capture", stand_in)
    assert replayed == decode(model, None, PROMPTS, 30, []) and replayed[1] == 27


def count_steps(module, args):
    module.steps = getattr(module, "steps", 0) + 1


def keep_input(module, args):
    module.last = args[0].clone()


def copy_from_host(module, args):
    torch.tensor([1], device=args[0].device)


@pytest.mark.parametrize(
    "changes, hook, reason",
    [
        ({"sliding_window": 4}, None, "StaticSlidingWindowLayer"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, None, "synchronizing"),
        ({}, copy_from_host, "synchronizing"),
        ({}, count_steps, "state in Python"),
        ({}, keep_input, "state in Python"),
    ],
)
def test_a_model_that_needs_python_decodes_eagerly_and_says_why(replaying, device, changes, hook, reason):
    model = make_model("mixtral", device, head_dim=32, **changes)
    if hook:
        model.model.norm.register_forward_pre_hook(hook)
    decoder, prompt = Decoder(Forward(model), None), torch.tensor(PROMPTS[:1], device=device)
    want = model.generate(prompt, max_new_tokens=3, do_sample=False)[:, prompt.shape[1] :].tolist()
    assert decode(model, None, PROMPTS[:1], 3, [], eager=True)[0] == want
    assert reason in decoder.eager_reason


def test_the_reference_kernels_are_never_captured():
    assert graph_unsupported_reason(Forward(make_model("mixtral", "cpu"))) == "cpu is not an NVIDIA GPU"


def summed(number, device):
    total = torch.tensor([number], device=device)
    dist.all_reduce(total)
    return int(total)


def _two_ranks(group, device):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    patch, rank = pytest.MonkeyPatch(), group.rank()
    allow_replay(patch, device)
    patch.setattr(decoding, "_SPAN", 5)
    model = make_model("qwen3_moe", device, group)
    short, long = decode(model, group, PROMPTS[:2], 7, [])[0]
    end = next(token for token in short[2:] if token not in short[:2] + long)
    for shares, end_tokens in [
        (([], PROMPTS), []),
        ((PROMPTS[:1], PROMPTS[1:]), [end]),  # rank 0 leaves a graph that both have replayed
    ]:
        want, _ = decode(model, group, shares[rank], 7, end_tokens, eager=True)
        tokens, steps = decode(model, group, shares[rank], 7, end_tokens)
        assert tokens == want
        assert summed(steps, device) == 2 * steps >= 6
    if rank == 1:
        patch.setattr(decoding, "unsupported_reason", lambda device: "an older GPU")
    assert Decoder(Forward(model), group).eager_reason == ["another rank cannot replay", "an older GPU"][rank]
    layers_of(model)[0].check()
    dist.destroy_process_group()  # would hang if a graph were left


def test_two_ranks_replay_in_step_with_uneven_no_or_finished_prompts(device, monkeypatch):
    if device.type == "cpu":  # importing transformers in each rank would take most of the time
        monkeypatch.setattr(ranks, "_context", multiprocessing.get_context("fork"))
    ranks.run_ranks(_two_ranks, 2, device)
