"""What every transport has to do."""

import time
from collections.abc import Callable

import torch
from torch.distributed import ProcessGroup

from moe_dispatch import Dispatcher
from moe_runtime.testing import result_checks, sequence_checks
from moe_runtime.testing.subject import Skipped, Subject

CHECKS: list[Callable[[Subject], None]] = [
    result_checks.any_sizes,
    result_checks.any_types_and_strides,
    result_checks.torchs_deterministic_mode,
    result_checks.a_shared_expert,
    result_checks.one_ranks_bits,
    result_checks.one_hot_expert_and_a_nan_token,
    result_checks.backward,
    result_checks.refusals,
    sequence_checks.overlap,
    sequence_checks.replicas_and_rebalancing,
    sequence_checks.replays,
    sequence_checks.other_streams,
]


def conform(group: ProcessGroup, device: torch.device, dispatcher: str | type[Dispatcher]) -> None:
    """Runs every check on a transport, and raises at the first that fails. Call it on every rank.

    It seeds torch's generator. Rank 0 prints a line for each check: that it passed, or why it was skipped.
    """
    if not __debug__:
        raise RuntimeError("Python runs with -O, which would skip the checks' assertions; run it without")
    for check in CHECKS:
        torch.manual_seed(0)
        start = time.monotonic()
        try:
            check(Subject(group, device, dispatcher))
            outcome = f"passed in {time.monotonic() - start:.1f} s"
        except Skipped as reason:
            outcome = f"skipped: {reason}"
        if group.rank() == 0:
            print(f"{dispatcher} on {group.size()}: {check.__name__} {outcome}", flush=True)
