"""One rank's model runner. All ranks of a group take each step together, those without sequences too."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from moe_dispatch.communicator import Communicator
from moe_kernels.formats import round_up
from moe_runtime.generation.cohort import Cohort
from moe_runtime.generation.forward import Forward
from moe_runtime.generation.graphs import Replay
from moe_runtime.generation.sampling import pick, score
from moe_runtime.generation.sequence import NON_FINITE, Sequence, Token
from moe_runtime.generation.slots import Size, Slots
from moe_runtime.generation.trials import try_out

_EAGER_COLUMNS = 64


class Plan(NamedTuple):
    """What a rank needs of the next step. The group's plan has the largest of each number."""

    prefills: int
    decode_passes: int
    rows: int
    columns: int
    reserved_rows: int
    reserved_columns: int
    is_eager: int

    @property
    def has_work(self) -> bool:
        return bool(self.prefills or self.decode_passes)


class Runner:
    """A step prefills up to `prefill_tokens` tokens, or adds a token to each running sequence. The two alternate.

    With `resumable`, a step that fails in an exchange leaves every sequence as it was, ready for a new group.
    """

    def __init__(
        self, forward: Forward, limit: Size, prefill_tokens: int, *, graphs: bool = False, resumable: bool = False
    ) -> None:
        """`limit` is the most sequences that run at once, and the most tokens in one.

        With `graphs` it is the same on all ranks.
        """
        self._forward = forward
        self._max_batch, self._prefill_tokens, self._is_resumable = limit[0], prefill_tokens, resumable
        self.abilities = found = try_out(forward, graphs)
        with torch.inference_mode():
            self._slots = None if found.no_slots_reason else Slots(forward, found.template, limit)
        self._waiting: deque[Sequence] = deque()
        self._filling: Cohort | None = None
        self._cohorts: list[Cohort] = []  # that decode, if there are no slots
        self._replays: dict[Size, Replay] = {}
        self._captured_for: Size = 0, 0
        self._tokens: list[Token] = []
        self._was_prefill = False
        self.prefilled_tokens = self.replayed_steps = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    @torch.inference_mode()
    def drop(self, ids: set[int]) -> None:
        if not ids:
            return
        self._waiting = deque(sequence for sequence in self._waiting if sequence.id not in ids)
        for part in filter(None, (self._slots, self._filling, *self._cohorts)):
            part.drop(ids)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.sequences]
        if self._filling and not self._filling.sequences:
            self._filling = None

    def take_tokens(self) -> list[Token]:
        """Those made since the last call, also by a step that failed later on."""
        tokens, self._tokens = self._tokens, []
        return tokens

    def leave_group(self) -> None:
        """Forgets all that the ranks have agreed on. A group cannot be destroyed while a graph holds its work."""
        self._close_graphs()
        self._replays, self._captured_for, self._was_prefill = {}, (0, 0), False

    def drop_graphs_if_broken(self) -> None:
        """For another thread. NCCL's abort waits until the graphs are gone, and blocks any step that calls NCCL."""
        if (communicator := self._communicator()) and communicator.failure:
            self._close_graphs()

    def _close_graphs(self) -> None:
        for replay in list(self._replays.values()):
            replay.close()

    def plan(self, *numbers: int) -> tuple[Plan, list[int]]:
        """All ranks call it together. It also returns the largest of each of their further numbers."""
        slots, prefills = self._slots, bool(self._filling or (self._waiting and self._room()))
        sizes = (*slots.size, *slots.capacity) if slots else (0,) * 4
        passes = bool(slots.sequences) if slots else len(self._cohorts)
        own = [*map(int, (prefills, passes, *sizes, self.abilities.eager_reason is not None, *numbers))]
        if communicator := self._communicator():
            rows = torch.tensor([own] * communicator.size, device=communicator.device_near(self._forward.device))
            own = list(map(max, zip(*communicator.exchange_lists(rows)[1], strict=True)))
        return Plan(*own[: len(Plan._fields)]), own[len(Plan._fields) :]

    @torch.inference_mode()
    def step(self, plan: Plan, meanwhile: Callable[[], object] = lambda: None) -> None:
        """It calls `meanwhile` once: under graphs when the device has its work, and otherwise before the work."""
        self._was_prefill = bool(plan.prefills) and not (self._was_prefill and plan.decode_passes)
        self._forward.use_layout("contiguous" if self._was_prefill else "masked")
        if self._was_prefill or plan.is_eager:
            meanwhile()
        if self._was_prefill:
            self._prefill()
        elif self._slots and (self._slots.sequences or not plan.is_eager):
            self._decode_slots(self._slots, plan, meanwhile)
            self._idle(plan.decode_passes - 1)
        else:
            cohorts = self._cohorts.copy()
            for cohort in cohorts:
                self._sample(cohort.sequences, self._advance(cohort, 1))
            self._idle(plan.decode_passes - len(cohorts))

    def run(self, sequences: list[Sequence]) -> Plan:
        """Steps until no rank has an unfinished sequence. Returns the last plan."""
        self._waiting += sequences
        while (plan := self.plan()[0]).has_work:
            self.step(plan)
            self._tokens.clear()
        return plan

    def _communicator(self) -> Communicator | None:
        layers = self._forward.layers
        return ep_group.communicator if layers and (ep_group := layers[0]._sharding.ep_group) else None

    def _room(self) -> int:
        running = self._slots.sequences if self._slots else [s for cohort in self._cohorts for s in cohort.sequences]
        return self._max_batch - len(running)

    def _guard(self, part: Cohort | Slots) -> AbstractContextManager[None]:
        return part.undone_on_error() if self._is_resumable else nullcontext()

    def _idle(self, passes: int) -> None:
        for _ in range(passes):
            self._forward.idle()
            self._forward.check()

    def _next_cohort(self) -> Cohort | None:
        """The first waiting sequence, and those after it that fit in one step with their padding."""
        taken: list[Sequence] = []
        room, width = min(self._room(), 1 if self.abilities.no_padding_reason else self._max_batch), 0
        while self._waiting and len(taken) < room:
            width = max(width, self._waiting[0].length)
            if taken and width * (len(taken) + 1) > self._prefill_tokens:
                break
            taken.append(self._waiting.popleft())
        return Cohort(self._forward, taken) if taken else None

    def _prefill(self) -> None:
        self._filling = cohort = self._filling or self._next_cohort()
        if cohort is None:
            return self._idle(1)
        logits = self._advance(cohort, cohort.pending if self.abilities.no_chunks_reason else self._prefill_tokens)
        if cohort.pending:
            return
        self.prefilled_tokens += sum(sequence.length for sequence in cohort.sequences)
        self._sample(cohort.sequences, logits, cohort)
        if self._slots and cohort.sequences:
            self._slots.join(cohort)
        elif cohort.sequences:
            self._cohorts.append(cohort)
        self._filling = None

    def _advance(self, cohort: Cohort, columns: int) -> Tensor:
        with self._guard(cohort):
            logits = cohort.advance(columns)
            self._forward.check()
        return logits

    def _decode_slots(self, slots: Slots, plan: Plan, meanwhile: Callable[[], object]) -> None:
        """Under graphs all ranks take the same size, so that they capture together: NCCL needs that."""
        if plan.is_eager:  # an attention kernel may plan anew for each length
            slots.reserve(size := slots.size)
            size = size[0], min(round_up(size[1], _EAGER_COLUMNS), slots.capacity[1])
        else:
            size = slots.rounded((plan.rows, plan.columns))
            capacity = max(size[0], plan.reserved_rows), max(size[1], plan.reserved_columns)
            if capacity != self._captured_for:
                self._replays, self._captured_for = {}, capacity
            slots.reserve(capacity)
        slots.load()
        step = (replay := None if plan.is_eager else self._replays.get(size)) or slots.step_for(size)
        with self._guard(slots):
            logits = step()
            if not plan.is_eager:
                meanwhile()
            if self._communicator():
                self._forward.check()
        self.replayed_steps += replay is not None
        if rows := sorted(slots.sequences):
            is_prefix = rows[-1] + 1 == len(rows)
            self._sample([slots.sequences[row] for row in rows], logits[: len(rows)] if is_prefix else logits[rows])
        if not (plan.is_eager or replay):  # the step before a capture is a real one, so there is no warm-up to undo
            self._replays[size] = Replay(step, next(iter(self._replays.values()), None))

    def _sample(self, sequences: list[Sequence], logits: Tensor, prefilled: Cohort | None = None) -> None:
        tokens, scores = pick(logits, sequences).tolist(), {}
        if rows := [row for row, sequence in enumerate(sequences) if sequence.top_logprobs is not None]:
            tops = [sequences[row].top_logprobs or 0 for row in rows]
            scores = dict(zip(rows, score(logits[rows], [tokens[row] for row in rows], tops), strict=True))
        for row, (sequence, token) in enumerate(zip(sequences, tokens, strict=True)):
            earlier = prefilled.prompt_scores.pop(sequence.id, None) if prefilled else None
            if earlier and not all(math.isfinite(each.logprob) for each in earlier):
                token = NON_FINITE
            sequence.new.append(token)
            self._tokens.append(Token(sequence.id, token, scores.get(row), earlier))
        self.drop({sequence.id for sequence in sequences if sequence.end_reason})
