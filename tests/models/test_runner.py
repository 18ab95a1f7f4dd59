"""The model runner, without Ray. transformers' own `generate`, one prompt at a time, says what is right."""

import copy
import multiprocessing
import random

import pytest
import torch
import torch.distributed as dist
from transformers import GenerationConfig

import ranks
from families import installed_families, tiny_config, tiny_family
from helpers import CUDA
from internals import own_rows
from moe_runtime import PeerError, load_model, parallelize
from moe_runtime.generation import graphs, slots
from moe_runtime.generation.forward import Forward
from moe_runtime.generation.runner import Runner
from moe_runtime.generation.sequence import NON_FINITE, Sequence
from moe_runtime.models.parallelize import layers_of
from overflowing import TILDE, overflowing_model
from replays import allow_replay, stand_in
from tiny_models import tiny_model

REFUSED = {"inkling2", "inkling2_loop", "openai_privacy_filter", "diffusion_gemma"}  # test_census.py has why
KINDS = ["gpt_oss", "qwen3_5_moe", "nemotron_h", "deepseek_v32", "deepseek_v4", "minimax"]  # of attention and cache
NARROW = {"sliding_window": 5, "attention_chunk_size": 6}  # so that the prompts are longer
MIXED = {  # the smallest models would have no attention, which transformers cannot decode
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
}
EXACT, IN_FP8 = 2e-4, 0.05  # of a log-probability; they spread by 0.2 or more


def family_model(family):
    text = tiny_config(family).get_text_config()
    narrow = {name: size for name, size in NARROW.items() if vars(text).get(name)}
    return tiny_family(family, **narrow, **MIXED.get(family, {}))


def requests(shapes=((7, 9), (1, 2), (3, 5), (29, 6), (4, 4))):
    rng, options = random.Random(0), {"top_logprobs": 0, "scores_prompt": True}
    return [Sequence(i, rng.choices(range(3, 250), k=n), new, **options) for i, (n, new) in enumerate(shapes)]


def take_steps(runner, sequences, step=Runner.step):
    """Three start together and the others later, as there is room. Returns each one's log-probabilities."""
    logprobs, later = {sequence.id: [] for sequence in sequences}, sequences[3:]
    for sequence in sequences[:3]:
        runner.add(sequence)
    while (plan := runner.plan()[0]).has_work:
        step(runner, plan)
        for token in runner.take_tokens():
            logprobs[token.sequence] += [score.logprob for score in (*(token.prompt_scores or ()), token.score)]
        if later:
            runner.add(later.pop(0))
    return logprobs


@torch.no_grad()
def transformers_logprobs(model, sequence):
    prompt, whole = torch.tensor([sequence.prompt], device=model.device), sequence.prompt + sequence.new
    model.generation_config = GenerationConfig(max_new_tokens=len(sequence.new), do_sample=False, pad_token_id=0)
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [whole[len(ids)]], "attention_mask": torch.ones_like(prompt)}
    new = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **forced).logits
    logits = torch.cat([model(prompt).logits[0, :-1], *new]).float()
    return logits.log_softmax(1)[range(len(logits)), whole[1:]].cpu()


def largest_error(model, sequences, logprobs):
    assert all(len(sequence.new) == sequence.max_tokens for sequence in sequences)
    return max(float((torch.tensor(logprobs[s.id]) - transformers_logprobs(model, s)).abs().max()) for s in sequences)


def new_runner(model, **options):
    return Runner(Forward(model), (3, 40), 21, **options)


def text_model(model):
    if hasattr(model, "thinker"):
        model.thinker.config.vision_start_token_id = 10**6  # `generate` reads it, and the default config has none
    return getattr(model, "thinker", model)


@pytest.mark.parametrize("family", sorted(set(installed_families()) - REFUSED))
def test_sequences_that_join_and_leave_get_transformers_logprobs(family):
    model = text_model(family_model(family))
    logprobs = take_steps(new_runner(model), sequences := requests())
    assert largest_error(model, sequences, logprobs) < EXACT


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(f, marks=[] if f in KINDS else pytest.mark.slow)
        for f in sorted(set(installed_families()) - REFUSED)
    ],
)
def test_a_loaded_family_gets_transformers_logprobs_within_fp8s_rounding(family, device, tmp_path):
    (model := family_model(family)).save_pretrained(tmp_path)
    loaded = load_model(tmp_path, device=device, fuse_shared=True, max_tokens=21, max_decode_tokens=3)
    logprobs, plain = take_steps(new_runner(loaded), sequences := requests()), text_model(model).to(device)
    errors = torch.cat([torch.tensor(logprobs[s.id]) - transformers_logprobs(plain, s) for s in sequences])
    print(f"{family}: {errors.abs().mean():.4f}")
    assert 0 < errors.abs().mean() < IN_FP8


def test_the_tolerances_fail_if_a_row_is_one_position_off(monkeypatch):
    def load(self, real=slots.Slots.load):
        real(self)
        self._inputs[1, 0] -= 1

    model = tiny_model("qwen3_moe")
    runner = new_runner(model)
    monkeypatch.setattr(slots.Slots, "load", load)
    logprobs = take_steps(runner, sequences := requests([(7, 9)]))
    assert (torch.tensor(logprobs[0]) - transformers_logprobs(model, sequences[0])).abs().mean() > IN_FP8
    assert "the logits were off" in new_runner(model).abilities.no_slots_reason  # and the trial notices


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe", "nemotron_h"])
def test_full_sliding_and_linear_attention_have_slots_chunks_and_padding(family):
    found = new_runner(text_model(family_model(family))).abilities
    assert (found.no_slots_reason, found.no_chunks_reason, found.no_padding_reason) == (None,) * 3


@pytest.mark.parametrize("family", ["qwen3_moe", *KINDS])
def test_a_step_that_fails_half_way_can_be_taken_again(family):
    def fail(*_):
        raise PeerError("planted")

    def twice(runner, plan):
        was_prefill = runner._was_prefill
        with model.get_output_embeddings().register_forward_pre_hook(fail), pytest.raises(PeerError):
            runner.step(plan)
        runner._was_prefill = was_prefill
        runner.step(runner.plan()[0])

    model = text_model(family_model(family))
    runner = new_runner(model, resumable=True)
    logprobs = take_steps(runner, sequences := requests(), twice)
    assert largest_error(model, sequences, logprobs) < EXACT
    assert runner.prefilled_tokens == sum(len(sequence.prompt) for sequence in sequences)


def test_prompts_share_a_pass_and_a_long_one_does_not_stall_a_stream():
    model, shapes = tiny_model("qwen3_moe"), []
    runner = Runner(Forward(model), (3, 100), 20)
    model.register_forward_pre_hook(lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True)
    runner.run(requests([(9, 6), (4, 6), (50, 1)]))
    assert shapes == [(2, 9), (2, 1), (1, 20), (2, 1), (1, 20), (2, 1), (1, 10), (2, 1), (2, 1)]


def test_a_sequence_joins_and_leaves_without_a_write_to_the_others():
    runner, (first, second, third) = new_runner(tiny_model("qwen3_moe")), requests([(5, 30)] * 3)
    runner.add(first), runner.add(second)
    runner.step(runner.plan()[0])
    tensors = list(runner._slots._tensors.values())
    before = [tensor[1].clone() for tensor in tensors]
    runner.drop({first.id}), runner.add(third), runner.leave_group()
    runner.step(runner.plan()[0])
    assert runner._slots.sequences == {0: third, 1: second}
    for tensor, now, row in zip(tensors, runner._slots._tensors.values(), before, strict=True):
        assert tensor is now and torch.equal(tensor[1], row)


def test_padding_and_free_rows_reach_no_expert(device):
    model = parallelize(tiny_model("qwen3_moe").to(device), max_decode_tokens=3)
    take_steps(new_runner(model), sequences := requests())
    assert own_rows(layers_of(model)[0]) == 2 * sum(sequence.length - 1 for sequence in sequences)


def test_a_row_that_held_nan_serves_the_next_sequence():
    model, (clean, other) = overflowing_model(), requests([(2, 6), (20, 9)])
    clean.prompt, other.prompt = [5, 6], list(range(100, 120))
    runner, broken = new_runner(model), Sequence(7, list(range(10)), 9)
    runner.add(broken)
    runner.step(runner.plan()[0])
    broken.new[-1] = TILDE
    runner.run([])
    logprobs = take_steps(runner, [clean, other])
    assert broken.new == [TILDE, NON_FINITE] and largest_error(model, [clean, other], logprobs) < EXACT


def replay_and_eager(model, sequences, limit=(3, 40)):
    replaying, eager = (Runner(Forward(model), limit, 21, graphs=wanted) for wanted in (True, False))
    assert replaying.abilities.eager_reason is None
    got, want = (take_steps(runner, copy.deepcopy(sequences)) for runner in (replaying, eager))
    assert not eager.replayed_steps and replaying.replayed_steps > 5
    return ([logprob for own in each.values() for logprob in own] for each in (got, want))


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_replayed_steps_follow_joins_and_growth(family, device, monkeypatch):
    allow_replay(monkeypatch, device)
    monkeypatch.setattr(slots, "_LEAST_COLUMNS", 8)
    model = parallelize(family_model(family).to(device), max_tokens=21, max_decode_tokens=3, batch_invariant=True)
    got, want = replay_and_eager(model, requests([(3, 25), (1, 2), (3, 5), (29, 6), (4, 9)]))
    assert got == pytest.approx(want, abs=0.02)


@pytest.mark.gpu
def test_graphs_in_bf16_give_the_bits_of_the_same_steps_run_eagerly(monkeypatch):
    model = parallelize(tiny_model("qwen3_moe", num_key_value_heads=2, head_dim=128).to(CUDA, torch.bfloat16))
    replayed, _ = replay_and_eager(model, sequences := requests([(3, 300), (5, 40), (9, 7), (280, 30)]), (3, 512))
    monkeypatch.setattr(graphs, "capture", stand_in)
    assert replayed == next(replay_and_eager(model, sequences, (3, 512)))


def test_a_model_that_waits_for_the_device_is_not_replayed(device, monkeypatch):
    allow_replay(monkeypatch, device)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = parallelize(tiny_model("mixtral", head_dim=32, rope_parameters=rope).to(device))
    take_steps(runner := new_runner(model, graphs=True), requests())
    assert "synchronizing" in runner.abilities.eager_reason and not runner.replayed_steps


def _two_ranks(group, device, family, wants_graphs):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    patch, rank, captures = pytest.MonkeyPatch(), group.rank(), []
    allow_replay(patch, device)
    patch.setattr(slots, "_LEAST_COLUMNS", 8)
    options = {"max_tokens": 21, "max_decode_tokens": 3, "batch_invariant": True}
    alone, model = (parallelize(family_model(family).to(device), each, **options) for each in (None, group))
    runner = new_runner(model, graphs=wants_graphs)
    patch.setattr(graphs, "capture", lambda *a, real=graphs.capture: captures.append(runner.replayed_steps) or real(*a))
    for shapes in ([], [(3, 12), (5, 3)]), ([(2, 20)], [(7, 9), (1, 2), (3, 5), (29, 6), (4, 4)]):
        got, want = (take_steps(each, requests(shapes[rank])) for each in (runner, new_runner(alone)))
        assert all(got[number] == pytest.approx(want[number], abs=0.02) for number in want)
    dist.all_gather_object(both := [None, None], captures)
    assert both[0] == both[1] and bool(captures) == wants_graphs == (runner.replayed_steps > 5)
    runner.leave_group()
    dist.destroy_process_group()  # would hang if a graph were left


@pytest.mark.parametrize(
    "family, wants_graphs", [("qwen3_moe", True), ("ernie4_5_vl_moe", False), ("deepseek_v32", False)]
)
def test_two_ranks_stay_in_step_with_uneven_or_no_sequences(family, wants_graphs, device, monkeypatch):
    if device.type == "cpu":  # importing transformers in each rank would take most of the time
        monkeypatch.setattr(ranks, "_context", multiprocessing.get_context("fork"))
    ranks.run_ranks(_two_ranks, 2, device, family, wants_graphs)
