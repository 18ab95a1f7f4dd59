"""A rank of `generate`, without Ray. On the CPU a stand-in takes the place of each CUDA graph."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist

import ranks
from moe_runtime import load_model
from moe_runtime.generation import trials
from moe_runtime.generation.rank import Rank
from replays import allow_replay
from tiny_models import save_checkpoint

PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [200], [31, 30, 29]]
LIMIT = len(PROMPTS), 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


def new_rank(folder, device, group=None):
    return Rank(folder, {"max_tokens": 64, "max_decode_tokens": len(PROMPTS), "batch_invariant": True}, group, device)


def greedy(folder, device, count):
    model = load_model(folder, device=device, batch_invariant=True)
    texts = (model.generate(torch.tensor([p], device=device), max_new_tokens=count, do_sample=False) for p in PROMPTS)
    return [text[0, len(prompt) :].tolist() for text, prompt in zip(texts, PROMPTS, strict=True)]


def test_replay_gives_transformers_tokens_and_stops_at_the_limit_or_the_end(folder, device, monkeypatch):
    allow_replay(monkeypatch, device)
    rank, want = new_rank(folder, device), greedy(folder, device, 6)
    for count, replayed in (6, 4), (2, 0), (1, 0):
        result = rank.generate(PROMPTS, count, [], LIMIT)
        assert (result.tokens, result.replayed_steps) == ([row[:count] for row in want], replayed)
    ends = [want[0][0], want[1][3], want[2][2]]
    cut = [row[: next(place for place, token in enumerate(row) if token in ends) + 1] for row in want]
    assert rank.generate(PROMPTS, 20, ends, LIMIT).tokens == cut


def count_steps(module, args):
    module.steps = getattr(module, "steps", 0) + 1


def keep_input(module, args):
    module.last = args[0].clone()


def copy_from_host(module, args):
    torch.tensor([1], device=args[0].device)


@pytest.mark.parametrize(
    "hook, reason",
    [(copy_from_host, "synchronizing"), (count_steps, "state in Python"), (keep_input, "state in Python")],
)
def test_a_model_that_needs_python_decodes_eagerly_and_says_why(folder, device, hook, reason, monkeypatch):
    allow_replay(monkeypatch, device)
    (rank := new_rank(folder, device))._forward.model.model.norm.register_forward_pre_hook(hook)
    result = rank.generate(PROMPTS, 3, [], LIMIT)
    assert result.tokens == greedy(folder, device, 3) and reason in result.eager_reason and not result.replayed_steps


def test_the_reference_kernels_are_never_captured(folder):
    result = new_rank(folder, torch.device("cpu")).generate(PROMPTS, 3, [], LIMIT)
    assert result.eager_reason == "cpu is not an NVIDIA GPU"


def _two_ranks(group, device, folder):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    allow_replay(patch := pytest.MonkeyPatch(), device)
    rank, want = new_rank(folder, device, group), greedy(folder, device, 6)
    for cut in 0, 1:
        own = slice(cut, None) if group.rank() else slice(cut)
        result = rank.generate(PROMPTS[own], 6, [], LIMIT)
        assert (result.tokens, result.replayed_steps) == (want[own], 4)
    if group.rank() == 1:
        patch.setattr(trials, "unsupported_reason", lambda device: "an older GPU")
    result = rank.generate(PROMPTS[own], 6, [], LIMIT)
    assert (result.tokens, result.replayed_steps) == (want[own], 0)
    assert result.eager_reason == ["another rank cannot replay", "an older GPU"][group.rank()]
    dist.destroy_process_group()  # would hang if a graph were left


def test_two_ranks_replay_together_or_not_at_all(folder, device, monkeypatch):
    if device.type == "cpu":  # importing transformers in each rank would take most of the time
        monkeypatch.setattr(ranks, "_context", multiprocessing.get_context("fork"))
    ranks.run_ranks(_two_ranks, 2, device, folder)
