"""Finds each expert's runs of rows in DeepGEMM's `grouped_layout`, where experts start on multiples of a step."""

import torch
from torch import Tensor

from moe_kernels.records import Runs


def find_runs(
    layout: Tensor,
    by_ends: bool,
    step: int,
    experts: int,
    runs: Runs,
    out: Tensor,
    clear_empty_steps: bool,
    max_sms: int | None = None,
) -> None:
    """Fills `runs`, one for each step, to cover the live rows of `out`, and zeroes the other rows of their steps.

    `layout` holds each expert's end row, or each row's expert. A step of rows belongs to the expert of its first,
    and its live rows end with that expert's last. Steps that follow each other may be joined into one run.
    `clear_empty_steps` also zeroes the steps that have no live row.
    """
    rows, entries = len(out), layout.tolist()
    found = []
    for start in range(0, rows, step):
        if by_ends:
            owner = next((expert for expert, end in enumerate(entries) if end > start), -1)
            size = min(entries[owner], rows, start + step) - start if owner >= 0 else 0
        else:
            owner, ids = entries[start], entries[start : start + step]
            size = len(ids) - ids[::-1].index(owner) if 0 <= owner < experts else 0
        found.append((size, start, owner if size else 0))
        if size or clear_empty_steps:
            out[start + size : start + step] = 0
    for field, values in zip(runs, torch.tensor(found).T, strict=True):
        field.copy_(values)
