"""One rank of `generate`: it holds the whole model except the other ranks' experts."""

import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from moe_runtime.generation.decoding import Decoder
from moe_runtime.generation.forward import Forward
from moe_runtime.generation.runner import Runner
from moe_runtime.generation.sequence import Sequence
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
        self._group, self._device = group, device
        self._forward = Forward(load_model(model, group, device=device, fuse_shared=True, **limits))
        self._layers = self._forward.layers
        self._layers[0].warmup()

    def generate(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> RankResult:
        decoder = Decoder(self._forward, self._group)
        limit = max(len(prompts), 1), max(map(len, prompts), default=0) + max_new_tokens
        runner = Runner(self._forward, limit, PREFILL_TOKENS) if decoder.eager_reason else None
        start = time.perf_counter()
        if runner:
            ends = frozenset(end_tokens)
            sequences = [Sequence(i, prompt, max_new_tokens, end_tokens=ends) for i, prompt in enumerate(prompts)]
            runner.run(sequences)
            tokens = [sequence.new for sequence in sequences]
        else:
            tokens = decoder.run(prompts, max_new_tokens, end_tokens)
        self._forward.check()
        seconds = time.perf_counter() - start
        experts = len(self._layers[0].local_experts)
        rows = sum(layer._sharding.own_rows() for layer in self._layers)
        replays = decoder.replayed_steps, decoder.eager_reason
        return RankResult(tokens, seconds, str(self._device), experts, rows, *replays, self._layers[0].dispatcher)
