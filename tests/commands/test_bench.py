"""The benchmark's inputs, its choice of settings and its reports."""

import importlib
import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread

from moe_kernels import deep_gemm, dequantize_weights
from moe_runtime.bench import cases, layer_trial, plots, report, runner, timing, torch_baseline, training_trial
from moe_runtime.bench.dispatched_trial import dispatched
from moe_runtime.bench.library_layers import up_first
from moe_runtime.bench.model_inputs import model_weights, zipf_routing
from moe_runtime.bench.saved_bytes import saved_bytes
from moe_runtime.bench.training_trial import BARE, BASELINE, GRADIENTS, SONIC, UNCACHED, TrainingTrial
from moe_runtime.bench.trial import OURS, aligned_places

CPU, SHAPE = torch.device("cpu"), (8, 128, 128)
PEAK = {"flops": 1e12, "bytes": 1e11}


def test_a_case_has_the_same_inputs_after_any_other():
    def output(*batches):
        model_weights.cache_clear()
        for tokens in batches:
            torch.manual_seed(0)
            trial = layer_trial.layer(*SHAPE, tokens, CPU, None)
        return trial.calls[OURS]()

    assert torch.equal(output(4), output(9, 4))


def test_zipf_routing_is_skewed_and_repeats_no_expert():
    torch.manual_seed(0)
    ids, _ = zipf_routing(1024, 128, CPU)
    assert ids.sort().values.diff().min() > 0 and ids.flatten().bincount().max() > 14 * ids.numel() / 128


def test_a_layer_counts_the_work_of_its_own_top_k():
    trial = layer_trial.layer(16, 128, 128, 4, CPU, None, top_k=10)
    assert trial.flops == 2 * 4 * 10 * 3 * 128 * 128 and trial.error(trial.calls[OURS]()) < trial.tolerance


def test_flashinfer_gets_the_same_weights_with_up_before_gate():
    gate_up = model_weights(2, 256, 384, CPU).gate_up
    gate, up = dequantize_weights(gate_up).chunk(2, 1)
    assert torch.equal(dequantize_weights(up_first(gate_up)), torch.cat([up, gate], 1))


def test_aligned_places_skip_empty_experts():
    assert aligned_places(torch.tensor([2, 0, 128, 1], dtype=torch.int32)).tolist() == [0, 1, *range(128, 257)]


@pytest.mark.parametrize("masked", [False, True])
def test_the_check_of_dispatched_rows_sees_wrong_rows(masked):
    torch.manual_seed(0)
    trial = dispatched(*SHAPE, 8, CPU, None, masked)
    got = trial.calls[OURS]()
    assert trial.error(got) < trial.tolerance
    got[..., :4, :] = 0
    assert trial.error(got) > trial.tolerance


def test_a_sustained_run_times_each_baseline_in_its_fastest_setting(monkeypatch):
    monkeypatch.setattr(timing, "_capture", lambda run: run)
    monkeypatch.setattr(timing, "_back_to_back", lambda graph, seconds: graph())
    calls = {OURS: lambda: 1, "a/slow": lambda: 4, "a/fast": lambda: 2, "b": lambda: 3}
    assert timing.sustained_microseconds(calls) == {OURS: 1, "a/fast": 2, "b": 3}


def test_scaling_reports_growth_and_one_suite_gets_a_wide_plot(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(runner, "_device", lambda: CPU)
    monkeypatch.setattr(runner, "ceilings", lambda *_: PEAK)
    results = runner.run(cases._model_cases("layer-scaling", layer_trial.alone, {"m": SHAPE}, (8, 80)), lambda *_: None)
    small, large = results["cases"]
    assert small["growth"] is None and not large["peers_us"]
    assert large["growth"]["workspace_bytes"] == large["workspace_bytes"] / small["workspace_bytes"]
    report.print_tables(results)
    assert f"{large['growth']['ours_us']:.2f}x the time" in capsys.readouterr().out
    plots.plot(results, tmp_path / "plot.png")
    height, width, _ = imread(tmp_path / "plot.png").shape
    assert width > 2 * height


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without Hopper")
def test_a_suite_that_needs_hopper_says_so():
    with pytest.raises(ValueError, match="'layer-sustained'; it runs only on the CUDA kernels"):
        runner.select_cases(["layer-sustained"], "")


def test_saved_bytes_count_each_storage_once_and_no_weights(device):
    weights = torch.randn(3, 8, 8, device=device, requires_grad=True)

    def layer(x):
        squares = x * x  # keeps x twice
        return squares.expand(3, -1, -1).transpose(0, 1).exp().sum(1)[:, None, None] * weights

    x = torch.randn(64, 8, device=device, requires_grad=True)
    saved = saved_bytes(layer, [x], experts=3)
    assert saved["activations"] == (1 + 3 + 1) * x.nbytes
    assert saved["allocator"] == (saved["activations"] if x.is_cuda else None)


def test_a_training_step_is_timed_beside_its_baseline_and_six_gemms(monkeypatch, capsys):
    monkeypatch.setattr(runner, "_device", lambda: CPU)
    monkeypatch.setattr(runner, "ceilings", lambda *_: PEAK)
    baseline = SimpleNamespace(deep_gemm=deep_gemm)  # our stand-in has the real one's calls
    builds = {
        "with": lambda *_: TrainingTrial(*SHAPE, 12, CPU, baseline),
        "without": partial(TrainingTrial, *SHAPE, 12),
    }
    results = runner.run([cases.Case("training", *each) for each in builds.items()], lambda *_: None)
    full, plain = results["cases"]
    assert list(full["settings_us"]) == [OURS, UNCACHED, BASELINE, BARE] == [*plain["settings_us"], BARE]
    assert full["speedup"] == full["settings_us"][BASELINE] / full["ours_us"]
    gemms, errors = full["training"]["bare_gemms"], full["training"]["gradient_errors"]
    assert len(gemms) == 6 and not any(gemm["failures"] for gemm in gemms.values())
    assert all(0 < errors[ours][name] < 0.1 for ours in (OURS, UNCACHED) for name in GRADIENTS)
    report.print_tables(results)
    out = capsys.readouterr().out
    assert out.count(f"{BARE} were not timed: ") == 1 and f"{SONIC} was not timed: cpu is not an NVIDIA GPU" in out


def test_a_wrong_gradient_is_not_timed():
    trial = TrainingTrial(*SHAPE, 12, CPU, None)
    ours = trial.ours

    def doubled(cache_weights):
        step = ours(cache_weights)
        step.layer.gradient_scale = 2.0
        return step

    trial.ours = doubled
    with pytest.raises(RuntimeError, match="moe-runtime's gradient of gate_up is off by"):
        trial.measure(PEAK)


@pytest.fixture
def sonic(monkeypatch):
    """SonicMoE's kernels need a GPU. The baseline computes in their place, and takes gate and up rows as they do."""

    def forward(x, ids, weights, gate_up, down):
        return torch_baseline.forward(x, ids, weights, torch.cat([gate_up[:, ::2], gate_up[:, 1::2]], 1), down)

    monkeypatch.setitem(sys.modules, "sonicmoe", SimpleNamespace(functional=None))
    monkeypatch.setitem(sys.modules, "sonicmoe.enums", SimpleNamespace(ActivationType=None))
    monkeypatch.setattr(training_trial, "has_baseline", lambda *_: True)
    monkeypatch.setattr(runner, "_device", lambda: CPU)
    monkeypatch.setattr(runner, "ceilings", lambda *_: PEAK)
    module = importlib.import_module("moe_runtime.bench.sonic_baseline")
    module.forward = forward
    yield module
    del sys.modules[module.__name__]


def with_all_peers(*skip):
    trial = TrainingTrial(*SHAPE, 12, CPU, SimpleNamespace(deep_gemm=deep_gemm))
    return runner.run([cases.Case("training", "tiny", lambda *_: trial)], lambda *_: None, skip=skip)


@pytest.mark.parametrize("time, fastest, speedup", [(15, SONIC, 1.5), (40, BASELINE, 3)])
def test_the_speedup_is_over_the_fastest_peer(sonic, time, fastest, speedup, monkeypatch, capsys):
    orders = training_trial._ORDERS_OF_FIVE
    turns = [index for order in orders for index in order]
    assert len(set(pairwise([*turns, turns[0]]))) == 5 * 4
    times = iter([10, 20, 30, time, 1][index] for index in turns)  # the bare GEMMs are no whole step, so no peer
    monkeypatch.setattr(training_trial, "eager_microseconds", lambda _, __, ms: next(times) if ms > 100 else 1)
    (case,) = (results := with_all_peers())["cases"]
    assert case["peers_us"] == {BASELINE: 30, SONIC: time} and case["speedup"] == speedup
    report.print_tables(results)
    out = capsys.readouterr().out
    assert f"Speed-ups are over {fastest}." in out and f"{speedup:.2f}x, and {speedup / 2:.2f}x uncached" in out


def test_a_peer_that_is_wrong_or_left_out_is_not_timed(sonic):
    sonic.alternating = torch.clone
    for skip, reason in ("GEMMs", "SonicMoE's gradient of x is off by"), ("M", "--skip leaves it out"):
        (case,) = with_all_peers(skip)["cases"]
        assert list(case["settings_us"]) == [OURS, UNCACHED, BASELINE] and list(case["peers_us"]) == [BASELINE]
        assert reason in case["training"]["sonic_moe_skipped"] and (SONIC in case["failures"]) == (skip == "GEMMs")


def test_weights_with_the_experts_last_are_no_saved_activations():
    weights, x = torch.randn(3, 16, 16, requires_grad=True), torch.randn(16, 16, 1, requires_grad=True)
    assert saved_bytes(lambda x: x * weights.permute(1, 2, 0), [x], 3)["activations"] == x.nbytes
