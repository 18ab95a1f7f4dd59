"""Training runs without Ray: their losses, resuming, the export, and what is refused."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_runtime.training.folder import RunFolder
from moe_runtime.training.manifest import write_manifest
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer
from ranks import run_ranks
from tiny_models import save_checkpoint, tiny_model
from training_runs import SMALL, TEXTS, contents, logged, no_ranks, train, uneven_batch, write_data

STORED = Path(__file__).parents[1] / "stored_run"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), attention_dropout=0.1)


@pytest.fixture(scope="module")
def two_steps(model, data, tmp_path_factory):
    train(model, data, output := tmp_path_factory.mktemp("run"), 2)
    return output


@pytest.fixture
def run(two_steps, tmp_path):
    return Path(shutil.copytree(two_steps, tmp_path / "run"))


def plain_loss(folder):
    """The mean over all the data's tokens, by transformers alone."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder).float(), AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer(text + "<end>", return_tensors="pt").input_ids for text in TEXTS]
    with torch.no_grad():
        return np.average([model(row, labels=row).loss for row in rows], weights=[row.shape[1] - 1 for row in rows])


def test_a_stopped_run_repeats_the_uninterrupted_one_exactly(model, data, device, tmp_path):
    options = {"device": device, "warmup_steps": 3}
    result = train(model, data, tmp_path / "whole", 6, **options)
    train(model, data, tmp_path / "parts", 2, **options)
    assert train(model, data, tmp_path / "parts", 6, resume=True, device=device, save_every=3)["resumed_from"] == 2
    for key in ("step", "loss", "gradient_norm", "tokens"):
        assert logged(tmp_path / "parts", key) == logged(tmp_path / "whole", key)
    assert contents(tmp_path / "parts/model") == contents(tmp_path / "whole/model")
    assert logged(tmp_path / "parts", "learning_rate") == pytest.approx([1e-3, 2e-3] + [3e-3] * 4)
    assert result["last_loss"] < result["first_loss"] - 1 and plain_loss(result["export"]) < plain_loss(model) - 1
    assert [path.name for path in (tmp_path / "parts/checkpoints").iterdir()] == ["step-6"]
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "family, layers",
    [("granitemoe", "all"), ("mixtral", "0"), ("qwen2_moe", "1"), ("deepseek_v3", "0-1"), ("gpt_oss", "1")],
)
def test_the_export_is_the_source_with_its_trained_tensors_changed(data, device, tmp_path, family, layers):
    source = save_checkpoint(tmp_path / "source", family, tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(tmp_path / "bfloat16")
    shutil.copytree(tmp_path / "bfloat16", source, dirs_exist_ok=True)
    files, whole = contents(source), {"batch_size": len(TEXTS), "sequence_length": 64}
    result = train(source, data, tmp_path / "run", 2, device=device, layers=layers, **whole)
    assert result["first_loss"] == pytest.approx(plain_loss(source), rel=0.01) and contents(source) == files
    assert plain_loss(result["export"]) < result["last_loss"] < result["first_loss"]

    before, after = (load_file(f"{folder}/model.safetensors") for folder in (source, result["export"]))
    assert {k: (t.shape, t.dtype) for k, t in after.items()} == {k: (t.shape, t.dtype) for k, t in before.items()}
    prefixes = "model." if layers == "all" else tuple(f"model.layers.{n}." for n in layers.split("-"))
    trained = {name for name in before if name.startswith(prefixes) and "correction_bias" not in name}
    assert {name for name in before if not torch.equal(before[name], after[name])} == trained


def steps_of(trainer, steps):
    return [[entry["loss"], entry["gradient_norm"]] for entry in map(trainer.step, map(uneven_batch, steps))]


def start(group, device, micro_batch_size=1, family="qwen3_moe"):
    settings = Settings(learning_rate=1e-3, batch_size=4, sequence_length=30, micro_batch_size=micro_batch_size)
    experts = {"num_experts" if family == "qwen3_moe" else "num_local_experts": 2}
    return Trainer(tiny_model(family, **experts), settings, group, device)


def on_three_ranks_then_two(group, device, folder, expected, family):
    (whole, resumed), pair = (start(group, device, family=family) for _ in range(2)), dist.new_group([0, 1])
    first = steps_of(whole, [1, 2])
    dist.all_gather_object(parts := [None] * 3, whole.save(folder))
    if group.rank() == 0:
        write_manifest(folder, "run", 2, {name: place for part in parts for name, place in part.items()})
        assert sum(map(len, parts)) == len(set().union(*parts)) and all(parts)  # each tensor once, by all three
    rest = steps_of(whole, [3, 4])
    np.testing.assert_allclose(first + rest, expected, rtol=0.02)
    resumed.load(folder, 2)
    assert steps_of(resumed, [3, 4]) == rest
    if group.rank() < 2:
        (fewer := start(pair, device, family=family)).load(folder, 2)
        np.testing.assert_allclose(steps_of(fewer, [3, 4]), rest, rtol=0.02)


def for_each_family(group, device, folder, expected):
    for family in expected:
        on_three_ranks_then_two(group, device, folder / family, expected[family], family)


def test_ranks_with_no_tokens_or_no_experts_match_one_rank_and_resume_on_any_count(device, tmp_path):
    expected = {family: steps_of(start(None, device, 4, family), [1, 2, 3, 4]) for family in ("qwen3_moe", "gpt_oss")}
    for family in expected:
        (tmp_path / family).mkdir()
    run_ranks(for_each_family, 3, device, tmp_path, expected)
    for family in expected:
        (alone := start(None, device, family=family)).load(tmp_path / family, 2)
        np.testing.assert_allclose(steps_of(alone, [3, 4]), expected[family][2:], rtol=0.02)


@pytest.mark.parametrize("stored", [STORED / "run", STORED.with_name("stored_run_2")], ids=["format 1", "format 2"])
def test_a_stored_run_goes_on_as_it_did(stored, tmp_path):
    """Two ranks wrote each, and its log goes three steps past the checkpoint. Never write them anew."""
    run = shutil.copytree(stored, tmp_path / "run")
    assert train(STORED / "model", STORED / "data.jsonl", run, 5, resume=True)["resumed_from"] == 3
    assert train(STORED / "model", STORED / "data.jsonl", run, 6, resume=True)["resumed_from"] == 5
    assert logged(run, "tokens") == logged(stored, "tokens")
    assert logged(run) == pytest.approx(logged(stored), rel=2e-3)
    assert sorted(contents(run / "checkpoints")) == ["step-6", "step-6/manifest.json", "step-6/rank-0.safetensors"]
    assert sorted(os.listdir(run)) == ["checkpoints", "loss.png", "losses.jsonl", "model", "run.json"]


def test_resuming_a_finished_run_exports_it_again_without_ranks(model, data, run, tmp_path):
    before = contents(run)
    shutil.rmtree(run / "model")
    (moved := tmp_path / "moved.txt").write_bytes(b"\xef\xbb\xbf" + data.read_bytes().replace(b"\n", b"\r\n"))
    train(shutil.copytree(model, tmp_path / "copy"), moved, run, 2, resume=True, start=no_ranks, **SMALL)
    assert contents(run) == before


def test_a_run_stopped_before_its_first_save_resumes_from_its_start_with_its_settings(model, data, run):
    losses = logged(run)
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "model")
    (run / "loss.png").unlink()
    with open(run / "losses.jsonl", "a") as log:
        log.write('{"step": 3, "lo')
    assert train(model, data, run, 2, resume=True)["resumed_from"] == 0 and logged(run) == losses


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    "damage, changes, message",
    [
        (None, {"resume": False}, "holds a run; add --resume"),
        (None, {"steps": 1}, "--steps is 1; .* must be 2 or more"),
        (None, {"batch_size": 5}, "--batch-size is 5, but the run started with 4"),
        (None, {"weight_decay": 0.1}, "--weight-decay is 0.1, but the run started with 0.0"),
        (None, {"lr_scheduler_type": "linear"}, "--lr-scheduler-type is linear, but the run started with constant"),
        (None, {"layers": "0"}, "--layers is 0, but the run started with all"),
        (None, {"model": "run/model"}, "--model is 'run/model', whose weights or config.json differ"),
        (None, {"data": "run/model/config.json"}, "must be one JSON object"),
        (None, {"data": "run/model/chat_template.jinja"}, "whose tokens differ from those that the run started with"),
        (None, {"output": "absent"}, "no run to resume"),
        (lambda run: edit(run / "run.json", b'"format": 2', b'"format": 4'), {}, "has format 4; .* up to 3"),
        (lambda run: edit(run / "run.json", b"0.003", b"0.007"), {}, "run.json is damaged, or was edited"),
        (lambda run: edit(run / "run.json", b"{", b""), {}, "run.json is damaged"),
        (lambda run: (run / "checkpoints/step-2/manifest.json").unlink(), {}, "manifest.json is missing"),
        (lambda run: (run / "checkpoints/step-2/rank-0.safetensors").write_text("cut"), {}, "has 3 bytes"),
        (lambda run: (run / "checkpoints/step-2").rename(run / "checkpoints/step-3"), {}, "holds step 2 of this run"),
    ],
)
def test_a_refused_resume_changes_nothing(model, data, run, monkeypatch, damage, changes, message):
    monkeypatch.chdir(run.parent)
    if damage:
        damage(run)
    before = contents(run.parent)
    with pytest.raises(ValueError, match=message):
        train(**{"model": model, "data": data, "output": run, "steps": 3, "resume": True, **changes}, start=no_ranks)
    assert contents(run.parent) == before


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"output": "."}, "is not empty"),
        ({"output": "notes"}, "is no folder"),
        ({"output": "notes/run"}, "cannot be made"),
        ({"data": "absent.txt"}, "--data is 'absent.txt', which cannot be read"),
        ({"learning_rate": float("nan")}, "--learning-rate is nan"),
        ({"weight_decay": -0.1}, "--weight-decay is -0.1; it must be a finite number, 0 or more"),
        ({"weight_decay": float("nan")}, "--weight-decay is nan"),
        ({"lr_scheduler_type": "step"}, "--lr-scheduler-type is 'step'; it must be one of constant, linear, cosine"),
        ({"eval_data": "absent.txt"}, "--eval-data is 'absent.txt', which cannot be read"),
        ({"eval_data": os.devnull}, "--eval-data is .*, which has no text"),
        ({"eval_data": STORED / "model/config.json"}, "config.json, line 1.*must be one JSON object"),
        ({"eval_data": "notes", "eval_steps": 0}, "--eval-steps is 0; it must be from 1"),
        ({"eval_steps": 5}, "--eval-steps was given without --eval-data"),
        ({"batch_size": 0}, "--batch-size is 0; it must be from 1"),
        ({"sequence_length": 4097}, "may not exceed the model's 4096 positions"),
        ({"layers": "1-0"}, "rising ranges"),
        ({"layers": "0,1-2"}, "numbered 0 to 1"),
    ],
)
def test_a_refused_start_changes_nothing(model, data, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("mine")
    with pytest.raises(ValueError, match=message):
        train(**{"model": model, "data": data, "output": "run", "steps": 1, **changes}, start=no_ranks)
    assert contents(tmp_path) == {"notes": b"mine"}


def test_two_runs_cannot_share_a_folder(model, data, run):
    (first := RunFolder(run)).open(resume=True)
    with pytest.raises(ValueError, match="another run is using"):
        train(model, data, run, 3, resume=True, start=no_ranks)
    first.close()


def test_a_step_that_is_not_finite_ends_the_run(model, data, tmp_path):
    with pytest.raises(RuntimeError, match=r"step 2 has a loss of .* so it was not taken"):
        train(model, data, tmp_path, 5, learning_rate=1e30)
    assert logged(tmp_path, "step") == [1] and RunFolder(tmp_path).latest()[0] == 0
