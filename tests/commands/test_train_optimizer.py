"""Weight decay and the learning rate, against plain torch and transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer
from ranks import run_ranks
from tiny_models import tiny_model
from training_runs import contents, interrupted, logged, no_ranks, train, uneven_batch

STORED = Path(__file__).parents[1] / "stored_run"
MODEL, DATA = STORED / "model", STORED / "data.jsonl"


def decays_as_plain_adamw(group, device):
    """Plain AdamW gets the same gradients. gpt-oss has 2-D biases of experts, and a vector that is no bias or norm."""
    named = transformers.Trainer.get_decay_parameter_names(None, model := tiny_model("gpt_oss"))
    decayed = {name for name in named if not name.endswith("sinks")}
    settings = Settings(learning_rate=1e-2, warmup_steps=2, batch_size=4, sequence_length=30, weight_decay=0.5)
    trainer = Trainer(model, settings, group, device)
    ours = {name: weight for name, (weight, _) in trainer._trained.items()}
    theirs = {name: weight.detach().clone() for name, weight in ours.items()}
    assert ours["model.layers.0.mlp.experts.down_proj_bias"].shape == (3 if group else 6, 128)
    plain = torch.optim.AdamW([{"params": [theirs[name]], "weight_decay": 0.5 * (name in decayed)} for name in theirs])

    def copy_gradients(*_):
        for name, weight in ours.items():
            theirs[name].grad = weight.grad.clone()

    trainer._optimizer.register_step_pre_hook(copy_gradients)
    for rate, batch in (5e-3, uneven_batch(1)), (1e-2, uneven_batch(2)[1:2]):  # one token leaves most experts idle
        trainer.step(batch)
        for options in plain.param_groups:
            options["lr"] = rate
        plain.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_matrices_decay_as_in_plain_adamw_on_one_rank_and_two(device):
    decays_as_plain_adamw(None, device)
    run_ranks(decays_as_plain_adamw, 2, device)


def test_only_a_run_that_needs_format_3_has_it_and_keeps_its_decay(tmp_path):
    train(MODEL, DATA, plain := tmp_path / "plain", 3, weight_decay=0.0)
    now, released = (json.loads((run / "run.json").read_text()) for run in (plain, STORED.with_name("stored_run_2")))
    assert (now["format"], now.keys(), now["settings"].keys()) == (2, released.keys(), released["settings"].keys())

    train(MODEL, DATA, whole := tmp_path / "whole", 3, weight_decay=1.0)
    train(MODEL, DATA, parts := tmp_path / "parts", 1, weight_decay=1.0)
    train(MODEL, DATA, parts, 3, resume=True)
    assert logged(parts) == logged(whole) != pytest.approx(logged(plain), rel=1e-5)
    assert json.loads((parts / "run.json").read_text())["format"] == 3


def transformers_rates(kind, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-3)
    schedule = transformers.get_scheduler(kind.replace("constant", "constant_with_warmup"), optimizer, warmup, steps)
    rates = []
    for _ in range(steps + 1):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    return rates


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup, steps", [(0, 1), (0, 9), (1, 9), (4, 50), (8, 9)])
def test_the_rates_are_those_of_transformers_with_a_warm_up_one_step_ahead(kind, warmup, steps):
    settings = Settings(learning_rate=3e-3, warmup_steps=warmup, lr_scheduler_type=kind).until(steps, 0)
    theirs = transformers_rates(kind, warmup, steps)
    ours = [settings.learning_rate_at(step) for step in range(1, steps + 1)]
    assert ours == pytest.approx(theirs[1 : warmup + 1] + theirs[warmup:steps], rel=1e-9)


def test_a_decay_keeps_its_end_when_it_is_resumed(tmp_path):
    options = {"lr_scheduler_type": "cosine", "save_every": 2}
    train(MODEL, DATA, whole := tmp_path / "whole", 5, **options)
    assert logged(whole, "learning_rate") == pytest.approx(transformers_rates("cosine", 0, 5)[:5])
    with pytest.raises(KeyboardInterrupt):
        train(MODEL, DATA, parts := tmp_path / "parts", 5, start=interrupted(after=3), **options)
    before = contents(parts)
    for steps in 4, 6:
        with pytest.raises(ValueError, match=f"--steps is {steps}, but the run's cosine schedule ends at step 5"):
            train(MODEL, DATA, parts, steps, resume=True, start=no_ranks)
    assert contents(parts) == before
    assert Path(train(MODEL, DATA, parts, 2, resume=True, start=no_ranks)["export"]).exists()
    train(MODEL, DATA, parts, 5, resume=True)
    assert logged(parts) == logged(whole) and contents(parts / "model") == contents(whole / "model")
