"""Activation checkpointing: it keeps fewer activations, and changes no result."""

from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from moe_runtime.cli.app import app
from moe_runtime.loading.hollow import read_model
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer
from ranks import run_ranks
from tiny_models import tiny_model
from training_runs import logged, no_ranks, train, uneven_batch

STORED = Path(__file__).parents[1] / "stored_run"
MODEL, DATA = STORED / "model", STORED / "data.jsonl"


def two_steps(group, device, family, layers, is_on):
    """Their log, how many values autograd has kept, and how often each layer's experts were called."""
    model, sizes, calls = tiny_model(family, attention_dropout=0.2), [], [0, 0]
    settings = Settings(1e-3, batch_size=3, micro_batch_size=1, layers=layers, activation_checkpointing=is_on)
    trainer = Trainer(model, settings, group, device)
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: calls.__setitem__(index, calls[index] + 1))
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()) or kept, lambda kept: kept):
        return [trainer.step(uneven_batch(step)[:3]) for step in (1, 2)], sum(sizes), calls


def changes_no_bit(group, device):
    """Of two ranks, one has no sequence in its second micro-batch."""
    for family, layers, repeats in ("qwen3_moe", "all", [2, 2]), ("gpt_oss", "1", [1, 2]):
        (want, whole, once), (got, kept, calls) = (two_steps(group, device, family, layers, on) for on in (False, True))
        assert got == want and kept < whole / 2 and calls == [once[0] * times for times in repeats]


def test_the_losses_and_gradients_are_the_same_on_one_rank_and_two(device):
    changes_no_bit(None, device)
    run_ranks(changes_no_bit, 2, device)


def test_a_resumed_run_may_turn_it_on(tmp_path):
    train(MODEL, DATA, whole := tmp_path / "whole", 3)
    train(MODEL, DATA, parts := tmp_path / "parts", 1)
    train(MODEL, DATA, parts, 3, resume=True, activation_checkpointing=True)
    assert logged(parts) == logged(whole)


@pytest.mark.parametrize("flag", ["--activation-checkpointing", "--gradient-checkpointing"])
def test_a_model_that_cannot_is_refused_before_the_ranks_start(tmp_path, monkeypatch, flag):
    monkeypatch.setattr(type(read_model(str(MODEL))), "supports_gradient_checkpointing", False)
    monkeypatch.setattr("moe_runtime.training.ranks.started_ranks", no_ranks)
    options = f"--model={MODEL}", f"--data={DATA}", f"--output={tmp_path / 'run'}", "--steps=1", "--sequence-length=24"
    with pytest.raises(ValueError, match="--activation-checkpointing is on, but transformers does not support it"):
        CliRunner().invoke(app, ["train", *options, flag], catch_exceptions=False)
    assert not list(tmp_path.iterdir())
