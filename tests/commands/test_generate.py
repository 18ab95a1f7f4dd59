"""`moe-runtime generate`, as a user runs it: a new process with a real Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_runtime import parallelize
from moe_runtime.generation.forward import Forward
from moe_runtime.generation.rank import Rank
from moe_runtime.generation.runner import Runner
from moe_runtime.generation.sequence import NON_FINITE, Sequence
from moe_runtime.loading.checkpoint import Checkpoint
from overflowing import TILDE, overflowing_model, save_overflowing
from replays import allow_replay
from tiny_models import save_checkpoint

pytest.importorskip("ray")
PROMPTS = ["Once upon a time", "naïve [b]café[/b]", "x"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


class Run:
    """The command, with a mark in its environment by which its descendants can be found."""

    def __init__(self, *args, gpu=False, prefix=()):
        self.mark = uuid.uuid4().hex
        environment = {**os.environ, "MARK": self.mark, "SPT_NOENV": "1"} | (
            {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        )
        command = [*prefix, sys.executable, "-m", "moe_runtime", "generate", *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=environment, text=True, process_group=0, **pipes)

    def processes(self):
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == self.mark]

    def finish(self, code=0):
        try:
            out, err = self.process.communicate(timeout=240)
        finally:
            left = self.processes()
            for process in left:
                process.kill()
        assert not left and self.process.returncode == code, (left, err)
        return out, err


def expected(folder, prompts, device):
    model = parallelize(AutoModelForCausalLM.from_pretrained(folder).to(device))
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        tokens = tokenizer(prompt, return_tensors="pt").input_ids.to(device)
        new = model.generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    return texts


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_json_has_each_prompts_greedy_completion(folder, device, ranks, tmp_path):
    (tmp_path / "prompts").write_text("\n".join(PROMPTS[1:]), "utf-8")
    args = "--model", folder, f"--ranks={ranks}", "--max-new-tokens=6", "--json", "--prompts-file", tmp_path / "prompts"
    args += (PROMPTS[0],)
    out, err = Run(*args, gpu=device.type == "cuda").finish()
    result = json.loads(out)
    assert result["texts"] == expected(folder, PROMPTS, device)
    assert [(r["device"], r["experts"]) for r in result["ranks"]] == [(str(device), 6 // ranks)] * ranks
    assert result["dispatcher"] == ("local" if ranks == 1 else "peer" if device.type == "cuda" else "collective")
    replay = (4, None) if device.type == "cuda" else (0, "cpu is not an NVIDIA GPU")
    assert [(r["replayed_steps"], r["eager_reason"]) for r in result["ranks"]] == [replay] * ranks
    assert "Loading" in err and result["tokens_per_second"] > 0


def test_a_prompt_with_non_finite_logits_is_an_error_and_the_others_are_printed(tmp_path, monkeypatch, capsys):
    def run_here(folder, shares, max_new_tokens, end_tokens, *_):
        return [Rank(folder, {}, None, torch.device("cpu")).generate(shares[0], max_new_tokens, end_tokens, (2, 8))]

    command = pytest.importorskip("moe_runtime.cli.generate")
    monkeypatch.setattr("moe_runtime.generation.generate._run_ranks", run_here)
    with pytest.raises(RuntimeError, match="NaN or infinite for 1 of 2 prompts, such as 'a~'"):
        command.generate(["a~", "x"], model=(folder := save_overflowing(tmp_path)), max_new_tokens=6)
    assert capsys.readouterr().out.startswith(f"x{expected(folder, ['x'], 'cpu')[0]}\n\n6 tokens")


@pytest.mark.slow
def test_non_finite_logits_give_a_null_text_and_exit_code_1(tmp_path):
    out, err = Run("--model", folder := save_overflowing(tmp_path), "--max-new-tokens=6", "--json", "a~", "x").finish(1)
    assert json.loads(out)["texts"] == [None, *expected(folder, ["x"], "cpu")]
    assert err.endswith("error: the model's logits were NaN or infinite for 1 of 2 prompts, such as 'a~'\n")


@pytest.mark.parametrize("replays", [False, True])
def test_a_sequence_ends_at_its_first_non_finite_logits(device, replays, monkeypatch):
    model, prompts = parallelize(overflowing_model().to(device), max_decode_tokens=3), [[5, 6], [5, TILDE], [200]]
    allow_replay(monkeypatch, device)

    def run():
        runner = Runner(Forward(model), (3, 10), 64, graphs=replays)
        runner.run(sequences := [Sequence(i, p, 8) for i, p in enumerate(prompts)])
        assert bool(runner.replayed_steps) == replays
        return [sequence.new for sequence in sequences]

    first, broken, last = run()
    assert len(broken) == 1 and broken == [NON_FINITE] and min(first + last) >= 0
    place = next(i for i in range(3, 7) if first[i] not in [5, 6, 200, 0, *first[:i], *last])  # in a replayed step
    model.model.embed_tokens.weight.data[first[place], 0] = 1
    assert run() == [[*first[: place + 1], NON_FINITE], broken, last]


def test_the_embedded_ray_is_silent_needs_a_token_and_keeps_our_priority():
    program = """
import os
from moe_runtime.cluster.embedded_ray import embedded_ray
with embedded_ray():
    import ray
    print(ray.get(ray.remote(num_cpus=0)(lambda: os.nice(0)).remote()))
    assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=240)
    assert (done.stdout, done.stderr) == (f"{os.nice(0)}\n", "") and done.returncode == 0


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_an_idle_rank_serves_and_nothing_leaves_loopback(folder, tmp_path):
    trace = "strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmsg", "-o", tmp_path / "trace"
    out, _ = Run("--model", folder, "--ranks", "2", "--max-new-tokens", "6", "--chat", "Hi", prefix=trace).finish()
    assert out.startswith("Hi\n" + expected(folder, ["Q: Hi A:"], "cpu")[0].replace("\r", "\n"))
    assert "tokens/s" in out and re.search(r"^1 +cpu +3 +0 +[1-9]", out, re.MULTILINE)
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize(
    "stage, processes, send, name",
    [
        ("Starting", 3, os.killpg, "SIGINT"),
        ("Starting", 6, os.killpg, "SIGTERM"),
        ("Loading", 3, os.kill, "SIGTERM"),
        pytest.param("Generating", 3, os.killpg, "SIGINT", marks=pytest.mark.slow),
        ("Generating", 3, os.killpg, "SIGHUP"),
    ],
)
def test_an_interrupt_ends_it_soon_and_leaves_nothing(tmp_path, stage, processes, send, name):
    endless, number = save_checkpoint(tmp_path, eos_token_id=10**6), signal.Signals[name]
    # As from a terminal, even where the tests themselves run in the background or under nohup.
    run = Run("--model", endless, "--max-new-tokens", "4000", "Hello", prefix=("env", "--default-signal"))
    assert any(line.startswith(stage) for line in run.process.stderr)
    homes = set()
    while run.process.poll() is None and (len(started := run.processes()) < processes or not homes):
        homes |= {process.info["environ"].get("HOME") for process in started} - {os.environ.get("HOME")}
        time.sleep(0.05)
    (scratch,) = homes
    start = time.monotonic()
    send(run.process.pid, number)
    out, err = run.finish(128 + number)
    assert time.monotonic() - start < 10 and not os.path.exists(scratch)
    assert not out and "Traceback" not in err


@pytest.mark.slow
def test_a_checkpoint_without_a_tensor_is_one_line_of_error(tmp_path):
    path = f"{save_checkpoint(tmp_path)}/model.safetensors"
    save_file({name: t for name, t in load_file(path).items() if name != "model.norm.weight"}, path, {"format": "pt"})
    out, err = Run("--model", str(tmp_path), "--json", "Hello").finish(1)
    assert not out and re.search(r"^error: rank 0 failed .*model.norm.weight$", err, re.MULTILINE)
    assert "Traceback" not in err


def test_bad_models_and_prompts_are_refused_before_ray_starts(folder, tmp_path):
    with pytest.raises(ValueError, match="is no folder and could not be downloaded"):
        Checkpoint(str(tmp_path / "absent"))
    with pytest.raises(ValueError, match=r"has no config\.json"):
        Checkpoint(str(tmp_path))
    with pytest.raises(ValueError, match="the activation ClippedGELU"):
        Checkpoint(save_checkpoint(tmp_path, hidden_act="gelu_10"))
    checkpoint = Checkpoint(folder)
    with pytest.raises(ValueError, match="may not exceed the model's 4096 positions"):
        checkpoint.encode("word " * 1000, False, 1)
    with pytest.raises(ValueError, match="not valid UTF-8"):
        checkpoint.encode(os.fsdecode(b"caf\xe9"), False, 1)
    assert checkpoint.encode("", False, 1) == [256]


@pytest.mark.slow
@pytest.mark.real_model
def test_the_default_model_on_two_ranks():
    prompts = "The capital of France is", "One, two, three,"
    out, _ = Run("--ranks", "2", "--max-new-tokens", "4", "--json", *prompts, gpu=torch.cuda.is_available()).finish()
    first, second = json.loads(out)["texts"]
    assert first.startswith(" Paris") and second.startswith(" four")
