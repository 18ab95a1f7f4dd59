"""The held-out loss: its value, where it goes, and that training does not notice it."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_runtime import parallelize
from moe_runtime.training.folder import RunFolder
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer
from ranks import run_ranks
from tiny_models import save_checkpoint, tiny_model
from training_runs import contents, interrupted, logged, no_ranks, train, uneven_batch, write_data

HELD_OUT = ["Oh", "The dog sat on the cat."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), attention_dropout=0.3, num_hidden_layers=1)


@pytest.fixture
def files(tmp_path):
    """The held-out one as Windows would save it."""
    lines = "".join(json.dumps({"text": text}) + "\r\n" for text in HELD_OUT)
    (held_out := tmp_path / "valid.txt").write_text(lines, encoding="utf-8-sig")
    return write_data(tmp_path), held_out


def evaluations(run):
    return {entry["step"]: entry["eval_loss"] for entry in RunFolder(run).losses() if "eval_loss" in entry}


@torch.no_grad()
def transformers_loss(model, sequences):
    losses = []
    for tokens, learned, *_ in sequences:
        row, counts = (torch.tensor(np.array([part]), device=model.device) for part in (tokens, [False, *learned]))
        with torch.autocast(row.device.type, torch.bfloat16, enabled=row.is_cuda):  # as `train` does
            losses.append(model(row.long(), labels=row.long().where(counts, -100)).loss.item())
    return np.average(losses, weights=[sum(learned) for _, learned, *_ in sequences])


def evaluates_as_transformers(group, device):
    plain, in_fp8, model = (tiny_model("qwen3_moe", attention_dropout=0.5) for _ in range(3))
    parallelize(in_fp8.to(device))
    trainer = Trainer(model, Settings(batch_size=4, sequence_length=30, micro_batch_size=2), group, device)
    calls = []
    model.register_forward_hook(lambda *_: calls.append((torch.is_grad_enabled(), torch.rand(1))))
    # On two ranks: one has nothing at all; one has nothing for the second call.
    for sequences in uneven_batch(1)[:1], uneven_batch(2) + uneven_batch(3)[:1]:
        calls.clear()
        state = torch.get_rng_state()
        loss = trainer.evaluate(sequences)
        assert torch.equal(torch.get_rng_state(), state) and all(module.training for module in model.modules())
        count = math.ceil(len(sequences) / (4 if group else 2))
        assert [has_gradients for has_gradients, _ in calls] == [False] * count
        assert loss == pytest.approx(transformers_loss(plain, sequences), rel=0.01)
        limit = 2e-3 if device.type == "cuda" else 3e-4  # in BF16 the order of the ranks' sums shows
        assert loss == pytest.approx(want := transformers_loss(in_fp8, sequences), rel=limit), (loss, want)


def test_the_loss_is_that_of_transformers_however_the_ranks_share_it(device):
    evaluates_as_transformers(None, device)
    run_ranks(evaluates_as_transformers, 2, device)


def test_it_is_logged_and_plotted_and_changes_no_training(model, files, tmp_path, monkeypatch):
    (data, held_out), figures, save = files, [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *args, **kw: figures.append(self) or save(self, *args, **kw))
    assert train(model, data, plain := tmp_path / "plain", 5)["eval_loss"] is None
    result = train(model, data, run := tmp_path / "run", 5, eval_data=held_out, eval_steps=2)
    assert logged(run) == logged(plain) and contents(run / "model") == contents(plain / "model")
    assert list(losses := evaluations(run)) == [2, 4, 5] and result["eval_loss"] == losses[5]
    (line,) = (line for line in figures[-1].axes[0].lines if line.get_label() == "Held-out")
    assert dict(line.get_xydata()) == losses

    rows = AutoTokenizer.from_pretrained(model)([text + "<end>" for text in HELD_OUT]).input_ids
    sequences = [(row, [True] * (len(row) - 1)) for row in rows]
    exported = AutoModelForCausalLM.from_pretrained(result["export"])
    assert losses[5] == pytest.approx(transformers_loss(exported, sequences), rel=5e-3)

    assert train(model, data, plain, 5, resume=True, eval_data=held_out)["eval_loss"] == losses[5]
    assert train(model, data, plain, 5, resume=True, start=no_ranks)["eval_loss"] == losses[5]
    assert logged(plain) == logged(run)


def test_a_resumed_run_keeps_its_file_and_refuses_another(model, files, tmp_path, monkeypatch):
    (data, held_out), run = files, tmp_path / "run"
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(model, data, run, 5, start=interrupted(after=3), eval_data=held_out.name, eval_steps=1, save_every=2)
    monkeypatch.chdir(run)
    losses, before, moved = evaluations(run), contents(run), held_out.rename(tmp_path / "moved.txt")
    for named, message in (None, "held-out file .*valid.txt is gone"), (data, "--eval-data is .* whose tokens differ"):
        with pytest.raises(ValueError, match=message):
            train(model, data, run, 5, resume=True, start=no_ranks, eval_data=named)
    assert contents(run) == before
    train(model, data, run, 3, resume=True, eval_data=moved)
    assert evaluations(run) == losses and list(losses) == [1, 2, 3]
    train(model, data, run, 7, resume=True, eval_steps=5)
    assert list(evaluations(run)) == [1, 2, 3, 5, 7]


def test_a_stored_run_gains_one_and_goes_on_when_it_is_not_finite(tmp_path, monkeypatch):
    source = Path(__file__).parents[1] / "stored_run"
    run, data = shutil.copytree(source / "run", tmp_path / "run"), source / "data.jsonl"
    losses = iter([math.nan, 2.0])
    monkeypatch.setattr(Trainer, "evaluate", lambda *_: next(losses))
    train(source / "model", data, run, 5, resume=True, eval_data=data, eval_steps=1)
    assert evaluations(run) == {4: None, 5: 2.0} and logged(run) == pytest.approx(logged(source / "run")[:5], rel=2e-3)
