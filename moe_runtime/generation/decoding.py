"""`generate`'s greedy decoding of one fixed batch, replayed from a CUDA graph over transformers' static cache.

It is in use where it applies because it has run on a GPU, which the graphs of `Runner` have not.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import round_up
from moe_runtime.generation import graphs
from moe_runtime.generation.forward import Forward, cache_name
from moe_runtime.generation.sequence import NON_FINITE

_SPAN = 512  # steps by which the cache grows: attention reads all of it, and a text may end long before its limit
_ALIGNMENT = 16  # of the cache's length; torch would pad the attention mask in every layer


def _left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids, torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)


def _peaks(logits: Tensor, out: Tensor | None = None) -> Tensor:
    """Each row's largest magnitude, which is finite only if the whole row is. It takes one kernel."""
    return torch.linalg.vector_norm(logits, math.inf, dim=-1, out=out)


def _checked(token: int, peak: float) -> int:
    return token if math.isfinite(peak) else NON_FINITE


class StaticBatch:
    """Sequences whose whole state is in tensors that stay where they are. Building one runs the prefill."""

    def __init__(self, model: Any, prompts: list[list[int]], steps: int) -> None:
        from transformers import StaticCache

        ids, mask = _left_padded(prompts, model.device)
        self._model, self._width = model, ids.shape[1]
        length = round_up(self._width + steps, _ALIGNMENT)
        self.cache = StaticCache(model.config, max_cache_len=length)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = self._logits(ids, mask, positions)
        self.tokens = logits.argmax(-1)  # [B, 1]: each sequence's newest
        self._peaks = _peaks(logits)
        self._positions = positions[:, -1:] + 1
        self._mask = pad(mask.bool(), (0, length - self._width), value=True)  # causality hides the unwritten part

    def step(self) -> Tensor:
        """Replaces `tokens` by the next ones, and returns their logits [B, 1, vocabulary]."""
        logits = self._logits(self.tokens, self._mask, self._positions)
        self.tokens.copy_(logits.argmax(-1))
        _peaks(logits, out=self._peaks)
        self._positions += 1
        return logits

    def newest(self) -> list[int]:
        """Each sequence's token, or `NON_FINITE`. It waits for the device."""
        return list(map(_checked, self.tokens[:, 0].tolist(), self._peaks[:, 0].tolist()))

    def reserve(self, steps: int) -> None:
        """Grows the cache to hold this many steps since the prefill. A graph captured earlier is invalid afterwards."""
        if (more := round_up(self._width + steps, _ALIGNMENT) - self._mask.shape[1]) > 0:
            self._mask = pad(self._mask, (0, more), value=True)
            for layer in self.cache.layers:
                layer.keys, layer.values = (pad(tensor, (0, 0, 0, more)) for tensor in (layer.keys, layer.values))
                layer.max_cache_len += more

    def _logits(self, ids: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        inputs |= {cache_name(self._model): self.cache}
        return self._model(**inputs, use_cache=True, logits_to_keep=1, output_router_logits=False).logits[:, -1:]


@torch.inference_mode()
def graph_unsupported_reason(forward: Forward) -> str | None:
    """Why this model's decode steps cannot be replayed, or None. A replay runs no Python, so none may matter."""
    from transformers import GenerationMixin, StaticCache, StaticLayer

    model = forward.model
    if reason := unsupported_reason(model.device):
        return reason
    if type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation:
        return f"{type(model).__name__} prepares each step in its own way"
    try:
        for layer in StaticCache(model.config, max_cache_len=1).layers:
            if type(layer) is not StaticLayer:
                return f"the model's cache has a {type(layer).__name__}"
        with forward.without_experts() as called:
            batch = StaticBatch(model, [[0, 0], [0]], steps=2)
            forward.calls = called.copy()
            graphs.check_replayable(batch.step, [*model.modules(), batch.cache, *batch.cache.layers])
            batch.reserve(2 * _ALIGNMENT)
    except Exception as error:  # whatever it is, the runner may still run the model
        return "a trial step on a static cache failed: " + str(error).partition("\n")[0]
    return None


class Decoder:
    """Every rank of the group builds one. Unless it has an `eager_reason`, all call `run`, with or without prompts."""

    def __init__(self, forward: Forward, group: dist.ProcessGroup | None) -> None:
        self._forward, self._model, self._group = forward, forward.model, group
        self._steps = self.replayed_steps = 0
        self.eager_reason = graph_unsupported_reason(forward)
        if self._count_ranks(self.eager_reason is not None):  # NCCL wants an exchange captured by all or by none
            self.eager_reason = self.eager_reason or "another rank cannot replay"

    @torch.inference_mode()
    def run(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> list[list[int]]:
        """Each prompt's new tokens, up to and including the end token or `NON_FINITE`."""
        self._steps = self.replayed_steps = 0
        rows, ends = self._run_replaying(prompts, max_new_tokens, end_tokens), {*end_tokens, NON_FINITE}
        return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]

    def _count_ranks(self, condition: bool) -> int:
        if self._group is None:
            return int(condition)
        count = torch.tensor([int(condition)], device=self._model.device)
        dist.all_reduce(count, group=self._group)
        return int(count)

    def _begin_step(self, busy: bool) -> int:
        """How many ranks still have tokens. The first step is every rank's prefill; the others decode."""
        self._forward.use_layout("masked" if self._steps else "contiguous")
        self._steps += 1
        return self._count_ranks(busy)

    def _run_replaying(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> list[list[int]]:
        """All ranks capture at the same steps: after the caches have grown, and after a rank has finished.

        The step before a capture runs eagerly. It is a real one, so there is no warm-up to undo.
        """
        rows: list[list[int]] = [[] for _ in prompts]
        unfinished, batch, graph, captured_for = set(range(len(prompts))), None, None, None
        try:
            while busy_ranks := self._begin_step(busy=bool(unfinished)):
                capacity = min(round_up(max(self._steps - 1, 1), _SPAN), max_new_tokens - 1)
                step = batch.step if batch and unfinished else self._forward.idle
                if self._steps == 1 and prompts:
                    batch = StaticBatch(self._model, prompts, capacity)
                elif self._steps == 1:
                    step()
                elif captured_for != (busy_ranks, capacity):
                    captured_for, graph = (busy_ranks, capacity), None
                    if batch and unfinished:
                        batch.reserve(capacity)
                    step()
                else:
                    graph = graph or graphs.capture(step)
                    graph.replay()
                    self.replayed_steps += 1
                if batch and unfinished:
                    for row, token in zip(rows, batch.newest(), strict=True):
                        row.append(token)
                    at_limit = self._steps == max_new_tokens
                    unfinished -= {i for i in unfinished if at_limit or rows[i][-1] in (*end_tokens, NON_FINITE)}
        finally:
            graph = None  # a traceback would keep it, and a group cannot be destroyed while a graph holds its work
        return rows
