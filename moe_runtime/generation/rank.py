"""One rank of `generate`: it holds the whole model except the other ranks' experts."""

import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from moe_runtime.generation.forward import Forward
from moe_runtime.generation.runner import Runner
from moe_runtime.generation.sequence import Sequence
from moe_runtime.generation.slots import Size
from moe_runtime.loading.model import load_model

PREFILL_TOKENS = 8192  # of one rank in one step


@dataclass
class RankResult:
    tokens: list[list[int]]  # for each of this rank's prompts, up to and including the end token or NON_FINITE
    seconds: float
    device: str
    experts: int  # in each layer
    rows: int  # (token, expert) pairs that this rank computed, over all layers
    replayed_steps: int
    eager_reason: str | None  # why no step can be replayed
    dispatcher: str


class Rank:
    def __init__(
        self, model: str, limits: dict[str, Any], group: dist.ProcessGroup | None, device: torch.device
    ) -> None:
        self._device = device
        self._forward = Forward(load_model(model, group, device=device, fuse_shared=True, **limits))
        self._layers = self._forward.layers
        self._layers[0].warmup()

    def generate(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int], limit: Size) -> RankResult:
        """`limit` is the most prompts on any rank, and the most tokens in a sequence."""
        runner, ends = Runner(self._forward, limit, PREFILL_TOKENS, graphs=True), frozenset(end_tokens)
        sequences = [Sequence(i, prompt, max_new_tokens, end_tokens=ends) for i, prompt in enumerate(prompts)]
        start = time.perf_counter()
        try:
            is_eager = runner.run(sequences).is_eager
        finally:
            runner.leave_group()
        self._forward.check()
        seconds, tokens = time.perf_counter() - start, [sequence.new for sequence in sequences]
        experts = len(self._layers[0].local_experts)
        rows = sum(layer._sharding.own_rows() for layer in self._layers)
        reason = runner.abilities.eager_reason or ("another rank cannot replay" if is_eager else None)
        replays = runner.replayed_steps, reason
        return RankResult(tokens, seconds, str(self._device), experts, rows, *replays, self._layers[0].dispatcher)
