"""A layer's forward and backward pass beside compiled BF16 PyTorch and SonicMoE: errors, times and saved memory."""

import importlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backend import unsupported_reason
from moe_runtime.bench import torch_baseline
from moe_runtime.bench.bare_gemms import six_gemms
from moe_runtime.bench.model_inputs import TOP_K, mild_routing, model_weights
from moe_runtime.bench.saved_bytes import saved_bytes
from moe_runtime.bench.timing import eager_microseconds, host_microseconds
from moe_runtime.bench.trial import OURS, check_rivals, first_line, has_baseline, relative_error
from moe_runtime.layer.experts import Experts

BASELINE, UNCACHED, BARE = "torch BF16", f"{OURS} uncached", "DeepGEMM's six GEMMs"
SONIC = "SonicMoE"
GRADIENTS = "x", "router weights", "gate_up", "down"
TOLERANCE = 0.10
_ROUND_MS, _SETTING_MS = 400, 20
# Each call follows each of the others once, since a card that has been at its power cap stays slow for a while.
_ORDERS = (0, 1, 3, 2), (1, 2, 0, 3), (2, 3, 1, 0), (3, 0, 2, 1)
_ORDERS_OF_FIVE = (0, 1, 2, 3, 4), (0, 2, 4, 1, 3), (0, 3, 1, 4, 2), (0, 4, 3, 2, 1)
_LEFT_OUT = "--skip leaves it out"


@dataclass
class Step:
    """One implementation's forward and backward pass."""

    layer: Callable[[Tensor, Tensor, Tensor], Tensor]
    weights: list[Tensor]
    inputs: tuple[Tensor, Tensor, Tensor]  # x, expert ids, router weights

    def __call__(self) -> tuple[Tensor, ...]:
        x, _, router_weights = self.inputs
        return torch.autograd.grad(self.layer(*self.inputs), [x, router_weights, *self.weights], x.detach())


@dataclass
class TrainingTrial:
    experts: int
    hidden: int
    intermediate: int
    tokens: int
    device: torch.device
    deep_gemm: Any  # `deep_gemm_baseline`, or None without DeepGEMM

    def __post_init__(self) -> None:
        x = torch.randn(self.tokens, self.hidden, device=self.device, dtype=torch.bfloat16)
        ids, router_weights = mild_routing(self.tokens, self.experts, self.device)
        self.inputs = x.requires_grad_(), ids, router_weights.requires_grad_()
        self.counts = ids.flatten().bincount(minlength=self.experts).int()
        self.is_compiled = unsupported_reason(self.device) is None

    def _weights(self) -> list[Tensor]:
        return [w.detach() for w in model_weights(self.experts, self.hidden, self.intermediate, self.device).bf16]

    def baseline(self) -> Step:
        gate_up, down = (weight.requires_grad_() for weight in self._weights())
        forward = torch.compile(torch_baseline.forward, dynamic=False) if self.is_compiled else torch_baseline.forward
        return Step(lambda x, ids, weights: forward(x, ids, weights, gate_up, down), [gate_up, down], self.inputs)

    def ours(self, cache_weights: bool) -> Step:
        gate_up, down = self._weights()
        options: dict[str, Any] = {"top_k": TOP_K, "trainable": True, "cache_weights": cache_weights}
        layer = Experts.from_weights(gate_up, down, max_tokens=self.tokens, **options)
        return Step(layer, [layer.gate_up, layer.down], self.inputs)

    def _sonic(self, want: tuple[Tensor, ...]) -> tuple[Step, dict[str, float]]:
        """And its errors. Raises if it does not run, or is wrong."""
        sonic = importlib.import_module("moe_runtime.bench.sonic_baseline")
        gate_up, down = self._weights()
        weights = [sonic.alternating(gate_up).requires_grad_(), down.requires_grad_()]
        step = Step(lambda *inputs: sonic.forward(*inputs, *weights), weights, self.inputs)
        *of_inputs, of_gate_up, of_down = step()
        return step, _check(SONIC, (*of_inputs, sonic.gate_first(of_gate_up), of_down), want)

    def _bare_gemms(self) -> tuple[list[Callable[[], Any]], dict[str, Any], str | None]:
        """Each GEMM's call in its fastest correct setting, each setting's time, and why they were skipped, if so."""
        if self.deep_gemm is None:
            return [], {}, unsupported_reason(self.device) or "DeepGEMM is not installed"
        calls: list[Callable[[], Any]] = []
        settings: dict[str, Any] = {}
        for name, build in six_gemms(self.deep_gemm.deep_gemm, self.counts, self.hidden, self.intermediate).items():
            trial = build()
            errors, failures = check_rivals(trial)
            if not errors:
                return [], settings, f"the {name} failed: {next(iter(failures.values()))}"
            times = {setting: eager_microseconds(trial.calls[setting], self.device, _SETTING_MS) for setting in errors}
            calls.append(trial.calls[min(times, key=times.__getitem__)])
            settings[name] = {"settings_us": times, "failures": failures}
        return calls, settings, None

    def measure(self, peak: dict[str, float], skip: Sequence[str] = ()) -> dict[str, Any]:
        """`skip` has parts of names. The baseline always runs, since all are checked against it."""
        left_out = {name: _LEFT_OUT for name in (SONIC, BARE) if any(text in name for text in skip)}
        steps = {OURS: self.ours(True), UNCACHED: self.ours(False), BASELINE: self.baseline()}
        want = steps[BASELINE]()
        errors = {name: _check(name, steps[name](), want) for name in (OURS, UNCACHED)}
        sonic_skipped, failures = left_out.get(SONIC), {}
        if not sonic_skipped and not has_baseline("sonicmoe", self.device):
            sonic_skipped = unsupported_reason(self.device) or "sonic-moe is not installed"
        if not sonic_skipped:
            try:
                steps[SONIC], errors[SONIC] = self._sonic(want)
            except Exception as failure:
                sonic_skipped = failures[SONIC] = f"{type(failure).__name__}: {first_line(failure)}"
        del want
        saved = {name: saved_bytes(step.layer, self.inputs, self.experts) for name, step in steps.items()}
        gemms, settings, skipped = ([], {}, left_out[BARE]) if BARE in left_out else self._bare_gemms()
        calls: dict[str, Callable[[], Any]] = {**steps, **({BARE: partial(_in_turn, gemms)} if gemms else {})}

        names = list(calls)
        rounds: dict[str, list[float]] = {name: [] for name in names}
        for order in _ORDERS_OF_FIVE if len(names) == 5 else _ORDERS:
            for name in (names[index] for index in order if index < len(names)):
                rounds[name].append(eager_microseconds(calls[name], self.device, _ROUND_MS))
        times = {name: statistics.median(each) for name, each in rounds.items()}
        peers = {name: times[name] for name in (BASELINE, SONIC) if name in times}
        weights, slots = 3 * self.hidden * self.intermediate, self.tokens * TOP_K
        moved = 4 * self.experts * weights + 8 * self.tokens * self.hidden  # FP8 weights twice, and their gradient
        return {
            "floor_us": max(6 * slots * weights / peak["flops"], moved / peak["bytes"]) * 1e6,
            "ours_us": times[OURS],
            "host_us": host_microseconds(steps[OURS]) if self.device.type == "cuda" else None,
            "workspace_bytes": None,
            "peers_us": peers,
            "speedup": min(peers.values()) / times[OURS],
            "settings_us": times,
            "errors": {name: max(each.values()) for name, each in errors.items()},
            "failures": failures,
            "training": {
                "peer_is_compiled": self.is_compiled,
                "rounds_us": rounds,
                "gradient_errors": errors,
                "saved_bytes": saved,
                "bare_gemms": settings,
                "bare_gemms_skipped": skipped,
                "sonic_moe_skipped": sonic_skipped,
            },
        }


def _in_turn(calls: list[Callable[[], Any]]) -> None:
    for call in calls:
        call()


def _check(label: str, got: tuple[Tensor, ...], want: tuple[Tensor, ...]) -> dict[str, float]:
    errors = {name: relative_error(a, b.float()) for name, a, b in zip(GRADIENTS, got, want, strict=True)}
    for name, error in errors.items():
        if not error < TOLERANCE:
            raise RuntimeError(
                f"{label}'s gradient of {name} is off by {error:.3g} (relative L2); it may be by {TOLERANCE}"
            )
    return errors
