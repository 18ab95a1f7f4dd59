"""What may happen to a run's folder and to its source: damage, other people's files, and a model that is ruined."""

import contextlib
import io
import json
import os
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_runtime.loading.hollow import read_model
from moe_runtime.training import tensors
from moe_runtime.training.folder import RunFolder
from moe_runtime.training.settings import Settings
from moe_runtime.training.trainer import Trainer
from tiny_models import save_checkpoint
from training_runs import contents, logged, train

STORED = Path(__file__).parents[1] / "stored_run"
MODEL, DATA, CPU = STORED / "model", STORED / "data.jsonl", torch.device("cpu")


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    train(MODEL, DATA, output := tmp_path_factory.mktemp("run"), 2, layers="1")
    return output


@pytest.fixture
def run(two_steps, tmp_path):
    return Path(shutil.copytree(two_steps, tmp_path / "run"))


@pytest.fixture
def old_run(tmp_path):
    return Path(shutil.copytree(STORED / "run", tmp_path / "old"))


def largest_file(run):
    return max(run.glob("checkpoints/*/*"), key=lambda path: path.stat().st_size)


def refuses_zeros(model, run, start, size, name):
    data = bytearray((path := largest_file(run)).read_bytes())
    data[start : start + size] = bytes(size)
    path.write_bytes(data)
    before = contents(run)
    with pytest.raises(ValueError, match=rf"is damaged: {name} in {path.name} fails its checksum"):
        train(model, DATA, run, 4, resume=True)
    assert contents(run) == before


def test_4_kib_of_zeros_in_a_tensor_are_refused_by_checksum(tmp_path):
    model, name = save_checkpoint(tmp_path / "model"), "model.layers.1.self_attn.q_proj.weight"
    train(model, DATA, run := tmp_path / "run", 1, layers="1")
    start = largest_file(run).read_bytes().index(load_file(run / "model/model.safetensors")[name].numpy().tobytes())
    refuses_zeros(model, run, start + 4096, 4096, f"weights/{name}")


def test_so_are_zeros_in_format_1(old_run):
    start = largest_file(old_run).read_bytes().index(b"archive/data/0")
    refuses_zeros(MODEL, old_run, start + 256, 512, r"\S+model.layers\S+")


@pytest.mark.parametrize("which", ["run", "old_run"])
def test_each_of_200_flipped_bits_is_refused_or_changes_nothing(request, which):
    run, draw = request.getfixturevalue(which), random.Random(0)
    trainer = Trainer(read_model(str(MODEL)), Settings(layers="1"), None, CPU)
    state = [tensor for weight, moments in trainer._optimizer.state.items() for tensor in (weight, *moments.values())]

    def resumed():
        """All that the next step starts from."""
        for tensor in state:
            tensor.detach().fill_(7)
        with contextlib.closing(RunFolder(run)) as folder:
            origin, (step, checkpoint) = folder.open(resume=True), folder.latest()
        trainer.load(checkpoint, step)
        return origin.settings, origin.day, [tensor.detach().numpy().tobytes() for tensor in state]

    paths = sorted(run.glob("checkpoints/*/*")) + ([run / "run.json"] if which == "run" else [])
    want, refused = resumed(), 0
    for flip in range(200):
        data = bytearray(whole := (path := paths[flip % len(paths)]).read_bytes())
        data[place := draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        path.write_bytes(data)
        try:
            is_same = resumed() == want
        except ValueError:
            refused += 1
        else:
            assert is_same, (path.name, place)
        path.write_bytes(whole)
    print(f"{refused} of 200 refused")
    assert refused > 100


def test_a_checkpoint_is_safetensors_and_json(run):
    folder = run / "checkpoints/step-2"
    assert sorted(os.listdir(folder)) == ["manifest.json", "rank-0.safetensors"]
    theirs = load_file(folder / "rank-0.safetensors")
    tensors.load(ours := {name: torch.empty_like(tensor) for name, tensor in theirs.items()}, folder)
    assert theirs.keys() == json.loads((folder / "manifest.json").read_text())["tensors"].keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_a_file_or_a_checkpoint_of_another_run_is_refused(run, tmp_path):
    train(MODEL, DATA, other := tmp_path / "other", 2, layers="1", seed=1)
    shutil.copy(largest_file(other), largest_file(run))
    with pytest.raises(ValueError, match="fails its checksum"):
        train(MODEL, DATA, run, 3, resume=True)
    shutil.copytree(other / "checkpoints", run / "checkpoints", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="holds step 2 of another run"):
        train(MODEL, DATA, run, 3, resume=True)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("where", ["metadata", "tensor"])
def test_no_pickle_of_format_1_is_run(old_run, tmp_path, where):
    folder, code = old_run / "checkpoints/step-3", pickle.dumps(Touch(tmp_path / "ran"), protocol=2)
    if where == "metadata":
        (folder / ".metadata").write_bytes(code)
    else:
        data = (folder / "__0_0.distcp").read_bytes()
        length = data.index(b"PK\x05\x06") + 22  # of the first tensor's archive
        with zipfile.ZipFile(io.BytesIO(data[:length])) as old, zipfile.ZipFile(new := io.BytesIO(), "w") as archive:
            for name in old.namelist():
                archive.writestr(name, code if name.endswith("data.pkl") else old.read(name)[:64])
            archive.comment = bytes(length - new.tell() - sum(46 + len(name) for name in old.namelist()) - 22)
        assert len(new.getvalue()) == length
        (folder / "__0_0.distcp").write_bytes(new.getvalue() + data[length:])
    sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.name != "sizes.json"}
    (folder / "sizes.json").write_text(json.dumps(sizes))
    with pytest.raises((ValueError, RuntimeError), match="the checkpoint "):
        train(MODEL, DATA, old_run, 4, resume=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("gone", [["checkpoints"], ["checkpoints/step-2"], ["checkpoints", "model"]])
def test_a_run_whose_checkpoint_was_removed_does_not_start_again(run, gone):
    for name in gone:
        shutil.rmtree(run / name)
    before = contents(run)
    with pytest.raises(ValueError, match="whose checkpoint is gone"):
        train(MODEL, DATA, run, 3, resume=True)
    assert contents(run) == before


def test_the_users_files_stay_where_they_are(run):
    shutil.copytree(run / "checkpoints/step-2", run / "checkpoints/step-1")
    mine = "notes", ".unfinished-ideas", "model/README.md", "model/gguf/q4", "checkpoints/step-2/why", "checkpoints/a"
    for name in mine:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)
    kept, weights = contents(run / "checkpoints/step-1"), (run / "model/model.safetensors").read_bytes()
    train(MODEL, DATA, run, 3, resume=True)
    assert [(run / name).read_text() for name in mine] == list(mine) and contents(run / "checkpoints/step-1") == kept
    assert os.listdir(run / "checkpoints/step-2") == ["why"] and not list(run.glob("model-*"))
    assert (run / "model/model.safetensors").read_bytes() != weights


def test_an_edited_export_and_a_model_that_no_run_wrote_are_kept_beside_the_new_one(run, old_run):
    (run / "model/generation_config.json").write_text('{"temperature": 0.5}')
    train(MODEL, DATA, run, 2, resume=True)
    assert contents(run / "model-kept-1") == {"generation_config.json": b'{"temperature": 0.5}'}
    source = shutil.copytree(MODEL, old_run / "model")  # even the run's own source
    train(source, DATA, old_run, 3, resume=True)
    assert contents(old_run / "model-kept-1") == contents(MODEL) != contents(old_run / "model")


def double(path, in_place):
    save_file({name: 2 * t for name, t in load_file(path).items()}, new := path.with_name("new"), {"format": "pt"})
    if in_place:
        with path.open("r+b") as file:
            file.write(new.read_bytes())
    else:
        new.replace(path)


@pytest.mark.parametrize("moment, in_place", [("start", False), ("step", False), ("step", True)])
def test_a_source_that_is_replaced_is_never_mixed_in(run, tmp_path, moment, in_place):
    source, export = Path(shutil.copytree(MODEL, tmp_path / "source")), contents(run / "model")
    train(MODEL, DATA, undisturbed := shutil.copytree(run, tmp_path / "undisturbed"), 3, resume=True)

    class Disturbed(Trainer):
        def step(self, batch):
            double(source / "model.safetensors", in_place)
            return super().step(batch)

    def start(folder, settings):
        if moment == "start":
            double(source / "model.safetensors", in_place)
        return contextlib.nullcontext(Disturbed(read_model(folder), settings, None, CPU))

    with pytest.raises(ValueError, match=r"model\.safetensors has changed since the run started"):
        train(source, DATA, run, 3, resume=True, start=start)
    assert contents(run / "model") == export
    train(MODEL, DATA, run, 3, resume=True)
    assert logged(run) == logged(undisturbed) and contents(run / "model") == contents(undisturbed / "model")


def test_a_source_that_is_only_copied_anew_is_the_same(run, tmp_path):
    source = Path(shutil.copytree(MODEL, tmp_path / "source"))

    @contextlib.contextmanager
    def start(folder, settings):
        yield Trainer(read_model(folder), settings, None, CPU)
        shutil.copytree(MODEL, source, dirs_exist_ok=True, copy_function=shutil.copy)

    assert train(source, DATA, run, 3, resume=True, start=start)["steps"] == 3


@pytest.mark.parametrize("rate, ruined", [(1e39, "weights/model.layers.1"), (1e30, "the loss")])
def test_a_last_step_that_ruins_the_model_leaves_the_last_checkpoint_and_export(run, device, monkeypatch, rate, ruined):
    before = contents(run / "checkpoints"), contents(run / "model")
    monkeypatch.setattr(Settings, "learning_rate_at", lambda *_: rate)
    with pytest.raises(RuntimeError, match=f"after step 3, {ruined}.* is not finite, so it was not saved"):
        train(MODEL, DATA, run, 3, resume=True, device=device)
    assert (contents(run / "checkpoints"), contents(run / "model")) == before


def test_weights_that_the_exports_dtype_cannot_hold_are_not_exported(tmp_path):
    source = Path(shutil.copytree(MODEL, tmp_path / "source"))
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
    with pytest.raises(RuntimeError, match=r"is not finite as torch\.float16, so it was not exported"):
        train(source, DATA, tmp_path / "run", 1, learning_rate=1e5)
    assert not (tmp_path / "run/model").exists()
