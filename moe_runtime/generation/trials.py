"""Finds out, with a few tokens and no experts, which ways of running a model give what its plainest way gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backend import unsupported_reason
from moe_runtime.generation.cohort import Cohort
from moe_runtime.generation.forward import Forward
from moe_runtime.generation.graphs import check_replayable
from moe_runtime.generation.sequence import Sequence
from moe_runtime.generation.slots import Slots

_LENGTHS, _STEPS, _CHUNK = (6, 11), 3, 4
_TOKEN = 7  # that each step adds


@dataclass
class Abilities:
    """Each reason says why the model cannot, or is None."""

    no_chunks_reason: str | None  # a prompt in several passes
    no_padding_reason: str | None  # prompts of different lengths in one pass
    no_slots_reason: str | None
    eager_reason: str | None
    template: Any  # a cache that the model has filled


def _sequences() -> list[Sequence]:
    return [Sequence(i, [3 + (5 * j + 2 * i) % 13 for j in range(n)], _STEPS) for i, n in enumerate(_LENGTHS)]


def _extend(sequences: list[Sequence]) -> None:
    for sequence in sequences:
        sequence.new.append(_TOKEN)


def _in_cohort(forward: Forward, sequences: list[Sequence], chunk: int = max(_LENGTHS)) -> Tensor:
    """The last sequence's logits at each step. The others leave before the end."""
    cohort, logits = Cohort(forward, sequences), []
    for step in range(_STEPS):
        if step == _STEPS - 1:
            cohort.drop({sequence.id for sequence in sequences[:-1]})
        while cohort.pending:
            last = cohort.advance(chunk)[-1]
        logits.append(last)
        _extend(cohort.sequences)
    return torch.stack(logits)


def _in_slots(forward: Forward, slots: Slots, sequences: list[Sequence]) -> Tensor:
    """The first sequence's logits at each decode step. One more sequence joins before each."""
    logits = []
    for sequence in sequences:
        (cohort := Cohort(forward, [sequence])).advance(sequence.length)
        _extend([sequence])
        slots.join(cohort)
        slots.load()
        logits.append(slots.step_for(slots.rounded(slots.size))()[0])
        _extend(list(slots.sequences.values()))
    return torch.stack(logits)


def _reason(trial: Callable[[], object]) -> str | None:
    try:
        trial()
    except Exception as error:  # whatever it is, a plainer way may still run the model
        return str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return None


def _compare(got: Tensor, want: Tensor) -> None:
    tolerance = 1e-3 if want.dtype == torch.float32 else 0.1  # 16 bits leave about 0.01
    got, want = (logits.float() - logits.float().mean(1, keepdim=True) for logits in (got, want))
    if not (error := float((got - want).norm() / want.norm())) <= tolerance:
        raise RuntimeError(f"in a trial, the logits were off by {error:.2g} of their size")


def _own_cache_reason(cache: Any) -> str | None:
    """A family's own cache may treat its first pass, or padding, in a way that a few tokens do not show."""
    kinds = map(type, (cache, *getattr(cache, "layers", ())))
    own = next((kind for kind in kinds if kind.__module__ != "transformers.cache_utils"), None)
    return f"the model has a cache of its own, {own.__name__}" if own else None


@torch.inference_mode()
def try_out(forward: Forward, wants_graphs: bool) -> Abilities:
    """It needs no other rank. It also tells `forward` which layers a pass calls."""
    with forward.without_experts() as called:
        (first := Cohort(forward, _sequences()[:1])).advance(max(_LENGTHS))
        forward.calls = called.copy()
        short, long = (_in_cohort(forward, [sequence]) for sequence in _sequences())

        def new_slots() -> Slots:
            return Slots(forward, first.cache, (len(_LENGTHS), 2 * max(_LENGTHS)))

        def replay() -> None:
            _in_slots(forward, slots := new_slots(), _sequences())
            check_replayable(slots.step_for(slots.capacity), list(forward.model.modules()))

        own_cache = _own_cache_reason(first.cache)
        found = Abilities(
            own_cache or _reason(lambda: _compare(_in_cohort(forward, _sequences()[1:], _CHUNK), long)),
            own_cache or _reason(lambda: _compare(_in_cohort(forward, _sequences()[::-1]), short)),
            _reason(lambda: _compare(_in_slots(forward, new_slots(), _sequences()), short[1:])),
            None,
            first.cache,
        )
        reason = unsupported_reason(forward.device) or found.no_slots_reason
        return replace(found, eager_reason=reason or (_reason(replay) if wants_graphs else "graphs were not asked for"))
