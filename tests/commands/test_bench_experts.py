"""The benchmark's suites for activations, families and 4-bit weights, and what a failure in a run costs."""

import json
from itertools import pairwise

import pytest
import torch
from typer.testing import CliRunner

from moe_kernels.formats import BLOCK, weight_of
from moe_runtime.bench import activation_trials, cases, padding, report, runner, timing, vllm_baseline
from moe_runtime.bench import random_experts as experts
from moe_runtime.bench.four_bit_trial import four_bit
from moe_runtime.bench.random_experts import GPT_OSS_GATE, Model
from moe_runtime.bench.trial import OURS, Trial, check_rivals, relative_error, variant
from moe_runtime.cli.app import app

CPU = torch.device("cpu")
PLAIN, GPT_OSS = Model(4, 128, 128, 4), Model(4, 192, 192, 2, GPT_OSS_GATE, bias=True)


@pytest.fixture(autouse=True)
def seeded_on_the_cpu(monkeypatch):
    monkeypatch.setattr(runner, "_device", lambda: CPU)
    monkeypatch.setattr(runner, "ceilings", lambda *_: {"flops": 1e12, "bytes": 1e11})
    torch.manual_seed(0)


def case_of(name, **calls):
    """Each call returns its own error."""
    return cases.Case("dense", name, lambda *_: Trial({OURS: lambda: 0.0, **calls}, float, 0.1, 1, 1))


def test_every_activation_has_swiglus_operations_and_weights():
    for model in activation_trials._variants(Model(32, 7168, 2048)).values():
        assert sum(rows * columns for _, rows, columns in model.shapes) == 3 * 7168 * 2048


@pytest.mark.parametrize("build", [activation_trials.layers, activation_trials.steps])
def test_an_activation_is_checked_against_its_own_result(build):
    trial = build(PLAIN, 64, CPU, None)
    assert not check_rivals(trial)[1]
    swapped = {"GeGLU": OURS, "Gate": variant("GeGLU")}
    trial.calls |= {variant(label): trial.calls[other] for label, other in swapped.items()}
    assert list(check_rivals(trial)[1]) == list(map(variant, swapped))


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_layer_that_drops_a_bias_fails_its_check(dropped):
    trial = experts.our_trial(GPT_OSS, experts.random_inputs(GPT_OSS, 16, CPU))
    assert trial.error(trial.calls[OURS]()) < trial.tolerance
    experts.biases_of(GPT_OSS, CPU)[dropped].zero_()
    experts.forget()
    assert trial.error(trial.calls[OURS]()) > 2 * trial.tolerance


def as_a_baseline(model, padded, inputs, weights, biases, interleaved):
    """The BF16 layer on a baseline's dequantised tensors."""
    parameters = [*weights, *(biases if model.bias else ())]
    if interleaved:
        parameters[::2] = [torch.cat([each[:, ::2], each[:, 1::2]], 1) for each in parameters[::2]]
    out = experts.bf16_layer(
        model.activation, padding.padded_inputs(inputs, padded), lambda e: [p[e] for p in parameters]
    )
    return out[:, : model.hidden]


@pytest.mark.parametrize("block", [64, BLOCK])
@pytest.mark.parametrize("model", [GPT_OSS, Model(4, 256, 192, 2, "geglu_tanh"), Model(4, 128, 192, 2, "relu2")])
def test_triton_gets_the_same_experts_in_blocks_that_divide_them(model, block):
    inputs, padded = experts.random_inputs(model, 8, CPU), padding.padded_model(model, block, block)
    want = experts.expected(model, inputs)
    *pairs, first, second = vllm_baseline._family_weights(model, block, CPU)
    weights = [v.float() * s.repeat_interleave(block, 1).repeat_interleave(block, 2) for v, s in pairs]
    got = as_a_baseline(model, padded, inputs, weights, (first, second), vllm_baseline.is_interleaved(model))
    assert relative_error(got, want) < 0.004 and torch.equal(experts.expected(model, inputs), want)
    assert f"{model.hidden} x {model.intermediate}" in vllm_baseline.family_note(model)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("format", ["mxfp4", "int4_g64"])
def test_baselines_get_the_same_four_bit_experts(format, interleaved):
    model = GPT_OSS._replace(format=format)
    inputs, padded = experts.random_inputs(model, 8, CPU), padding.padded_model(model, 512, BLOCK)
    weights = [weight_of(*pair).dequantize() for pair in padding.padded_four_bit(model, padded, CPU, interleaved)]
    biases = padding.padded_biases(model, padded, CPU, interleaved)
    got = as_a_baseline(model, padded, inputs, weights, biases, interleaved)
    assert [weight.shape for weight in weights] == padded.shapes
    assert relative_error(got, experts.expected(model, inputs)) < 0.004


@pytest.mark.parametrize("format, bits", [("mxfp4", 4 + 8 / 32), ("int4_g128", 4 + 32 / 128)])
def test_our_fp8_layer_is_compared_with_four_bits_and_is_no_baseline(format, bits, capsys):
    model = PLAIN._replace(format=format)
    assert four_bit(model, 1, CPU, None).bytes == 4 * 3 * 128 * 128 * bits / 8 + 4 * 128
    results = runner.run(cases._cases_of("four", four_bit, {"m": model}, 16), lambda *_: None)
    (case,) = results["cases"]
    ratio = case["settings_us"][variant("FP8")] / case["ours_us"]
    assert case["variants"] == {variant("FP8"): ratio} and not case["peers_us"] and case["speedup"] is None
    report.print_tables(results)
    assert f"{ratio:.3f}x" in capsys.readouterr().out


def test_only_a_format_that_is_rounded_to_fp8_may_be_further_off():
    formats = "mxfp4", "int4_g128", "int4_g64"
    mxfp4, exact, rounded = (four_bit(PLAIN._replace(format=each), 1, CPU, None).tolerance for each in formats)
    assert mxfp4 == exact == experts.LAYER_TOLERANCE < rounded


def test_a_baseline_that_cannot_be_captured_costs_only_its_time(monkeypatch):
    def capture(run):
        if run() == 0.02:
            raise RuntimeError("it waits for the device")

    monkeypatch.setattr(timing, "_capture", capture)
    monkeypatch.setattr(timing, "_traced_times", lambda graphs: [1.0] * len(graphs))
    monkeypatch.setattr(runner, "microseconds", lambda calls, device, graphs: timing.microseconds(calls, device, True))
    (case,) = runner.run([case_of("a", waits=lambda: 0.02, good=lambda: 0.01)], lambda *_: None)["cases"]
    assert list(case["peers_us"]) == ["good"] and "it waits for the device" in case["failures"]["waits"]


def test_our_failures_end_in_an_error_and_lose_no_other_case(monkeypatch, tmp_path):
    chosen = [
        case_of("wrong", **{OURS: lambda: 0.5}),
        case_of("right", **{variant("other"): lambda: 0.5, "kept": lambda: 0.0, "left/out": lambda: 0.5}),
    ]
    monkeypatch.setattr(runner, "select_cases", lambda *_: chosen)
    ran = CliRunner().invoke(app, ["bench", "--output", str(tmp_path), "--skip", "left"])
    results = json.loads((tmp_path / "bench.json").read_text())
    (failed,), (right,) = results["failed_cases"], results["cases"]
    assert failed["name"] == "wrong" and "check_rivals" in failed["traceback"] and not results["mean_speedups"]
    assert (
        list(right["peers_us"]) == ["kept"] and list(right["failures"]) == [variant("other")] and "right" in ran.stdout
    )
    assert "dense, wrong: moe-runtime is off by 0.5" in str(ran.exception) and variant("other") in str(ran.exception)


def test_interleaved_calls_each_get_their_own_time(monkeypatch):
    ran = []

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.now = sum(ran)

        def elapsed_time(self, end):
            return end.now - self.now

    monkeypatch.setattr(torch.cuda, "Event", Event)
    times = timing.interleaved_microseconds({str(ms): lambda ms=ms: ran.append(ms) for ms in (1, 2, 5)})
    assert times == {"1": 1e3, "2": 2e3, "5": 5e3}
    assert {before for before, after in pairwise(ran) if after == 5} >= {1, 2}


def test_each_model_gets_its_own_mean(capsys):
    speedups = {"a, 1 tokens": 1.0, "a, 16 tokens": 4.0, "b, 1 tokens": 3.0}
    results = runner.run([case_of(name, baseline=lambda: 0.0) for name in speedups], lambda *_: None)
    for case in results["cases"]:
        case["speedup"] = speedups[case["name"]]
    report.print_tables(results)
    assert "  a: 2.00x\n  b: 3.00x\n" in capsys.readouterr().out
