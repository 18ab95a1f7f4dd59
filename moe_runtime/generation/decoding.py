"""One rank's greedy decoding, in step with the other ranks: replayed from a CUDA graph where the model allows it."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import round_up
from moe_runtime.layer.experts import Experts
from moe_runtime.models.parallelize import layers_of

_SPAN = 512  # steps by which the cache grows: attention reads all of it, and a text may end long before its limit
_ALIGNMENT = 16  # of the cache's length; torch would pad the attention mask in every layer
NON_FINITE = -1  # stands for a token whose logits were NaN or infinite, and ends its sequence


def _left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids, torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)


def _peaks(logits: Tensor, out: Tensor | None = None) -> Tensor:
    """Each row's largest magnitude, which is finite only if the whole row is. It takes one kernel."""
    return torch.linalg.vector_norm(logits, math.inf, dim=-1, out=out)


def _checked(token: int, peak: float) -> int:
    return token if math.isfinite(peak) else NON_FINITE


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """transformers has renamed it."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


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
        inputs |= cache_argument(self._model, self.cache)
        return self._model(**inputs, use_cache=True, logits_to_keep=1, output_router_logits=False).logits[:, -1:]


def capture(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Records a step without running it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's threads query events meanwhile
        step()
    return graph


@contextmanager
def no_host_waits() -> Iterator[None]:
    """Raises at a wait or a blocking copy. A capture would too, but may leave the process unable to go on."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _without_experts(model: Any) -> Iterator[None]:
    """The model then sends nothing and counts no rows."""
    layers = layers_of(model)
    for layer in layers:
        vars(layer)["forward"] = lambda x, *args, **kwargs: torch.zeros_like(x)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _frozen(value: Any) -> Any:
    """A copy that stays equal until Python changes `value`. A tensor counts by identity, not by its numbers."""
    if isinstance(value, Tensor):
        return id(value), value  # kept alive, so that its id is not reused
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return [_frozen(item) for item in value] if isinstance(value, list | tuple) else value


@torch.inference_mode()
def graph_unsupported_reason(model: Any) -> str | None:
    """Why this model's decode steps cannot be replayed, or None. A replay runs no Python, so none may matter."""
    from transformers import GenerationMixin, StaticCache, StaticLayer

    if reason := unsupported_reason(model.device):
        return reason
    if type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation:
        return f"{type(model).__name__} prepares each step in its own way"
    try:
        for layer in StaticCache(model.config, max_cache_len=1).layers:
            if type(layer) is not StaticLayer:
                return f"the model's cache has a {type(layer).__name__}"
        with _without_experts(model):
            batch = StaticBatch(model, [[0, 0], [0]], steps=2)
            batch.step()  # may set things up once, as the step before each capture does
            state = [vars(part) for part in (*model.modules(), batch.cache, *batch.cache.layers)]
            before = _frozen(state)
            with no_host_waits():
                batch.step()
            if _frozen(state) != before:
                return "a step changes the model's state in Python"
            batch.reserve(2 * _ALIGNMENT)
    except Exception as error:  # whatever it is, transformers' own loop may still run the model
        return "a trial step on a static cache failed: " + str(error).partition("\n")[0]
    return None


def idle_step(layers: list[Experts]) -> None:
    """The step of a rank without tokens, whose experts still serve the others."""
    for layer in layers:
        nothing = layer._runner.no_tokens()
        layer(nothing.x, nothing.ids, nothing.weights)


class Decoder:
    """Every rank of the group builds one and calls `run`, with or without prompts."""

    def __init__(self, model: Any, group: dist.ProcessGroup | None) -> None:
        self._model, self._group, self._layers = model, group, layers_of(model)
        self._steps = self.replayed_steps = 0
        self.eager_reason = graph_unsupported_reason(model)
        if self._count_ranks(self.eager_reason is not None):  # NCCL wants an exchange captured by all or by none
            self.eager_reason = self.eager_reason or "another rank cannot replay"

    @torch.inference_mode()
    def run(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> list[list[int]]:
        """Each prompt's new tokens, up to and including the end token or `NON_FINITE`."""
        self._steps = self.replayed_steps = 0
        loop = self._run_eagerly if self.eager_reason else self._run_replaying
        rows, ends = loop(prompts, max_new_tokens, end_tokens), {*end_tokens, NON_FINITE}
        return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]

    def _count_ranks(self, condition: bool) -> int:
        if self._group is None:
            return int(condition)
        count = torch.tensor([int(condition)], device=self._model.device)
        dist.all_reduce(count, group=self._group)
        return int(count)

    def _begin_step(self, busy: bool) -> int:
        """How many ranks still have tokens. The first step is every rank's prefill; the others decode."""
        if self._steps < 2:
            for layer in self._layers:
                layer.layout = "masked" if self._steps else "contiguous"
        self._steps += 1
        return self._count_ranks(busy)

    def _idle_step(self) -> None:
        idle_step(self._layers)

    def _run_eagerly(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> list[list[int]]:
        from transformers import GenerationConfig

        def before_forward(*_: Any) -> None:
            self._begin_step(busy=True)

        def after_forward(_: Any, __: Any, output: Any) -> None:
            peaks.append(_peaks(output.logits[:, -1]))

        rows, peaks = [], list[Tensor]()
        if prompts:
            ids, mask = _left_padded(prompts, self._model.device)
            # A fresh configuration: a checkpoint's own may ask for sampling or penalties.
            self._model.generation_config = GenerationConfig(
                max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=end_tokens or None, pad_token_id=0
            )
            with (
                self._model.register_forward_pre_hook(before_forward),
                self._model.register_forward_hook(after_forward),
            ):
                rows = self._model.generate(input_ids=ids, attention_mask=mask)[:, ids.shape[1] :].tolist()
            rows = [list(map(_checked, *pair)) for pair in zip(rows, torch.stack(peaks, 1).tolist(), strict=True)]
        while self._begin_step(busy=False):
            self._idle_step()
        return rows

    def _run_replaying(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> list[list[int]]:
        """All ranks capture at the same steps: after the caches have grown, and after a rank has finished.

        The step before a capture runs eagerly. It is a real one, so there is no warm-up to undo.
        """
        rows: list[list[int]] = [[] for _ in prompts]
        unfinished, batch, graph, captured_for = set(range(len(prompts))), None, None, None
        try:
            while busy_ranks := self._begin_step(busy=bool(unfinished)):
                capacity = min(round_up(max(self._steps - 1, 1), _SPAN), max_new_tokens - 1)
                step = batch.step if batch and unfinished else self._idle_step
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
                    graph = graph or capture(step)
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
