"""`train`'s --load-balancing, --packing and --lora, against transformers and PEFT."""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from families import tiny_family
from helpers import error
from moe_runtime.training import packing
from moe_runtime.training.data import Sequence
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer
from quantizers import FORMATS, publish, quantize_matrices
from ranks import run_ranks
from tiny_models import save_checkpoint, tiny_model
from training_runs import contents, logged, no_ranks, train, uneven_batch, whole_model, write_data

SIZES = {"batch_size": 4, "sequence_length": 30}


def router_gradients(model):
    return torch.cat([p.grad.flatten() for name, p in model.named_parameters() if name.endswith("mlp.gate.weight")])


def _auxiliary_loss(group, device):
    batch, plain = uneven_batch(1), tiny_model("qwen3_moe", router_aux_loss_coef=100.0).to(device)
    ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(each.tokens[:-1]).long() for each in batch], True).to(device)
    mask = torch.arange(30) < torch.tensor([len(each.learned) for each in batch])[:, None]
    want = plain(ids, attention_mask=mask.to(device), output_router_logits=True).aux_loss
    want.backward()
    found = []
    for size in 1, 4:  # with and without a pass ahead
        model = tiny_model("qwen3_moe", router_aux_loss_coef=100.0)
        trainer = Trainer(model, Settings(load_balancing=True, micro_batch_size=size, **SIZES), group, device)
        trainer._optimizer.register_step_pre_hook(lambda *_, model=model: found.append(router_gradients(model)))

        assert trainer.step(batch)["aux_loss"] == pytest.approx(float(want.detach()), rel=0.01)
        got, theirs = (each / each.norm() for each in (found[-1], router_gradients(plain)))  # ours is clipped
        assert error(got, theirs) < 0.2


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_auxiliary_loss_is_that_of_transformers_for_the_whole_batch(device, ranks):
    run_ranks(_auxiliary_loss, ranks, device)


def _bias_update(group, device):
    batch, model = uneven_batch(1), tiny_model("deepseek_v3")
    settings = Settings(load_balancing=True, micro_batch_size=1, activation_checkpointing=True, **SIZES)
    plain, load = tiny_model("deepseek_v3"), torch.zeros(6)
    plain.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, inputs: [None, load.add_(inputs[1].flatten().bincount(minlength=6))][0]
    )
    for sequence in batch:
        plain(torch.as_tensor(sequence.tokens[None, :-1]).long())
    trainer = Trainer(model, settings, group, device)
    trainer.evaluate(uneven_batch(2))  # it does not count
    assert "aux_loss" not in trainer.step(batch)
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias.cpu()
    assert torch.equal(bias, 1e-3 * (load.mean() - load).sign()) and bias.min() < 0 < bias.max()


def test_a_routers_bias_moves_against_the_whole_batchs_load(device):
    run_ranks(_bias_update, 2, device)


@pytest.mark.parametrize(
    "family, options",
    [
        ("deepseek_v3", {"load_balancing": True}),
        ("qwen3_moe", {"load_balancing": True, "packing": True, "batch_size": 2}),
        ("qwen3_moe", {"lora": True, "lora_rank": 2, "activation_checkpointing": True}),
    ],
)
def test_a_resumed_run_has_the_same_losses_and_export(device, family, options, tmp_path):
    model, data = save_checkpoint(tmp_path / "model", family), write_data(tmp_path)
    train(model, data, whole := tmp_path / "whole", 4, device=device, **options)
    train(model, data, halves := tmp_path / "halves", 2, device=device, **options)
    train(model, data, halves, 4, resume=True, device=device)
    assert logged(halves) == logged(whole) and contents(halves / "model") == contents(whole / "model")
    assert json.loads((whole / "run.json").read_text())["format"] == 3
    assert not list(halves.glob("*-kept-*"))
    if family == "deepseek_v3":
        bias = load_file(whole / "model" / "model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"]
        assert 0 < bias.abs().max() <= 4.01e-3


@pytest.mark.parametrize(
    "changes, options, message",
    [
        ({"router_aux_loss_coef": 0.0}, {"load_balancing": True}, "no bias to update, and its config.json has no"),
        ({}, {"lora_rank": 4}, "was given without --lora"),
        ({}, {"lora": True, "lora_rank": 0}, "--lora-rank is 0"),
        ({}, {"lora": True, "load_balancing": True}, "which --lora freezes"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_rank_starts(changes, options, message, tmp_path):
    model = save_checkpoint(tmp_path / "model", **changes)
    with pytest.raises(ValueError, match=message):
        train(model, write_data(tmp_path), tmp_path / "run", 1, start=no_ranks, **options)


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_record_whole_and_fills_its_sequences(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 40) for _ in range(200)]
    records = [Sequence(np.full(n + 1, i, np.int32), np.arange(n) % 3 > 0) for i, n in enumerate(sizes)]
    packed, found = packing.pack(records, 40), {}
    for tokens, learned, starts in packed:
        assert len(learned) <= 40
        for part, mask in zip(np.split(tokens, starts), np.split(np.append(learned, False), starts), strict=True):
            found[int(part[0])] = part.tolist(), mask.tolist()
    assert found == {i: (each.tokens.tolist(), [*each.learned, False]) for i, each in enumerate(records)}
    assert len(packed) <= 1.1 * (sum(sizes) + len(sizes)) / 41


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "granitemoe"])
def test_packed_records_have_their_own_loss(device, family, monkeypatch):
    records = uneven_batch(1)
    (packed,) = packing.pack(records, 60)
    trainer = Trainer(tiny_model(family), Settings(packing=True, sequence_length=60), None, device)
    want = Trainer(tiny_model(family), Settings(sequence_length=60), None, device).evaluate(records)
    assert trainer.evaluate([packed]) == pytest.approx(want, rel=1e-3)
    assert trainer.evaluate([packed._replace(starts=())]) != pytest.approx(want, rel=1e-3)  # a planted fault


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2_moe"])
def test_packing_is_refused_where_a_record_would_see_the_one_before(family):
    with pytest.raises(ValueError, match="a record would see the one before it"):
        Trainer(tiny_family(family), Settings(packing=True, sequence_length=30), None, torch.device("cpu"))


@pytest.mark.parametrize("family, format", [("qwen3_moe", None), ("gpt_oss", None), ("qwen3_moe", "compressed_mxfp4")])
def test_lora_learns_and_peft_merges_its_adapter_to_the_exported_model(device, family, format, tmp_path):
    model, data = save_checkpoint(tmp_path / "model", family), write_data(tmp_path)
    if format:
        function, config = FORMATS[format]
        publish(model, partial(quantize_matrices, function=function), config)
    result = train(model, data, run := tmp_path / "run", 8, device=device, lora=True, layers="1", batch_size=5)
    assert result["last_loss"] < result["first_loss"] - 0.3 and result["adapter"] == str(run / "adapter")
    names = load_file(run / "adapter" / "adapter_model.safetensors")
    assert all(".layers.1." in name for name in names) and sum(".experts." in name for name in names) == 4
    source = whole_model(model).state_dict()
    want = PeftModel.from_pretrained(whole_model(model), run / "adapter").merge_and_unload().state_dict()
    got = AutoModelForCausalLM.from_pretrained(run / "model").state_dict()
    torch.testing.assert_close(got, want)
    changed = [name.split(".", 3)[3] for name in got if not torch.equal(got[name], source[name])]
    assert len(changed) == 6 and {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"} < set(changed)


def _lora_on_ranks(group, device):
    settings = Settings(lora=True, micro_batch_size=1, learning_rate=1e-2, **SIZES)
    ours, alone = (Trainer(tiny_model("qwen3_moe"), settings, ranks, device) for ranks in (group, None))
    for step in 1, 2, 3:
        assert ours.step(uneven_batch(step)) == pytest.approx(alone.step(uneven_batch(step)), rel=0.02)


def test_lora_on_three_ranks_takes_the_steps_of_one(device):
    run_ranks(_lora_on_ranks, 3, device)
