"""One rank of `generate`: it holds the whole model except the other ranks' experts."""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from moe_runtime.generation.decoding import Decoder
from moe_runtime.loading.model import load_model
from moe_runtime.models.parallelize import layers_of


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
        self, model: str, limits: dict[str, int], group: dist.ProcessGroup | None, device: torch.device
    ) -> None:
        self._group, self._device = group, device
        self._model = load_model(model, group, device=device, fuse_shared=True, **limits)
        self._layers = layers_of(self._model)
        self._layers[0].warmup()

    def generate(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> RankResult:
        decoder, start = Decoder(self._model, self._group), time.perf_counter()
        tokens = decoder.run(prompts, max_new_tokens, end_tokens)
        for layer in self._layers:
            layer.check()
        seconds = time.perf_counter() - start
        experts = len(self._layers[0].local_experts)
        rows = sum(layer._sharding.own_rows() for layer in self._layers)
        replays = decoder.replayed_steps, decoder.eager_reason
        return RankResult(tokens, seconds, str(self._device), experts, rows, *replays, self._layers[0].dispatcher)
