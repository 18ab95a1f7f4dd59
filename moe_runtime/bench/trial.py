"""One measurement: our call, the baselines' calls and their check. Also the random FP8 inputs that suites share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import BLOCK, FP8, ROW_ALIGNMENT, Quantized, blocks, round_up

OURS = "moe-runtime"
LAYER_TOLERANCE = 0.055  # of a layer with FP8 activations, against the BF16 layer


@dataclass
class Trial:
    calls: dict[str, Callable[[], Tensor]]  # ours, any `variant`, and baselines as "baseline" or "baseline/setting"
    error: Callable[[Any], float]  # of a call's result, as relative L2
    tolerance: float
    flops: int
    bytes: int  # each input read once and each output written once
    reset: Callable[[], Any] = lambda: None  # before each call's check
    workspace_bytes: int | None = None  # ours
    own_errors: Mapping[str, Callable[[Any], float]] = field(default_factory=dict)  # where a call's result differs
    note: str | None = None  # what a reader of the times has to know
    eager: bool = False  # timed without CUDA graphs


def variant(label: str) -> str:
    """The name of a call that runs our layer in another way. It is compared with ours, and is no baseline."""
    return f"{OURS} {label}"


def is_ours(name: str) -> bool:
    return name.startswith(OURS)


def has_baseline(package: str, device: torch.device) -> bool:
    """For one that runs only where our CUDA kernels do."""
    return unsupported_reason(device) is None and find_spec(package) is not None


def baseline_of(name: str) -> str:
    """A call's name without its setting."""
    return name.partition("/")[0]


def check_rivals(trial: Trial) -> tuple[dict[str, float], dict[str, str]]:
    """The error of each call that is right, and what went wrong with the others. Ours has to be right."""
    errors, failures = {}, {}
    for name, call in trial.calls.items():
        try:
            trial.reset()
            error = trial.own_errors.get(name, trial.error)(call())
            if not error < trial.tolerance:
                raise RuntimeError(f"{name} is off by {error:.3g} (relative L2); it may be by {trial.tolerance}")
            errors[name] = error
        except Exception as failure:
            if name == OURS:
                raise
            failures[name] = first_line(failure)
    return errors, failures


def first_line(failure: BaseException) -> str:
    return str(failure).strip().partition("\n")[0] or type(failure).__name__


def random_values(shape: tuple[int, ...], device: torch.device) -> Tensor:
    values = torch.empty(shape, device=device, dtype=FP8)
    for part in values.view(-1).split(1 << 26):
        part.copy_((torch.randn(len(part), device=device) * 140).clamp_(-448, 448))
    return values


def random_fp8(shape: tuple[int, ...], device: torch.device, weights: bool = False) -> Quantized:
    """Normal values with uneven scales. Weights keep a row's variance. Rows get column-major scales for baselines."""
    *lead, rows, depth = shape
    values = random_values(shape, device)
    if weights:
        return values, (0.5 + torch.rand(*lead, blocks(rows), depth // BLOCK, device=device)) / 140 / depth**0.5
    scales = (0.5 + torch.rand(*lead, depth // BLOCK, round_up(rows, ROW_ALIGNMENT // 4), device=device)) / 140
    return values, scales.mT[..., :rows, :]


def aligned_places(counts: Tensor) -> Tensor:
    """Where rows that are sorted by expert lie once every expert starts on a multiple of 128."""
    gaps = -counts % BLOCK
    shifts = (gaps.cumsum(0) - gaps).repeat_interleave(counts)
    return torch.arange(len(shifts), device=counts.device) + shifts


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())
