"""One rank of a command: a whole model but for the other ranks' experts."""

import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moe_runtime.decoding import Decoder
from moe_runtime.models import layers_of, parallelize

_TIMEOUT = timedelta(minutes=10)


def _take_device(rank: int, ranks: int, gpus: int) -> torch.device:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    if not gpus:
        return torch.device("cpu")
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


def join_local_group(rank: int, ranks: int, rendezvous: str, gpus: int) -> torch.device:
    """Joins the default process group of ranks on this machine, which meet in a file. Returns this rank's device."""
    device = _take_device(rank, ranks, gpus)
    if gpus:
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if ranks > gpus:  # NCCL refuses two ranks on one GPU unless they seem to be on different hosts
            os.environ["NCCL_HOSTID"] = f"moe-runtime-{rank}"
    store = dist.FileStore(rendezvous, ranks)
    dist.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    return device


def read_model(folder: str) -> Any:
    """The whole model on the CPU, in the checkpoint's own dtype."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint in {folder} lacks {len(missing)} tensors, such as {missing[0]}")
    return model


class BaseRank:
    """An actor whose methods are a run's stages, in order. Every command begins with these two."""

    def connect(self, rank: int, ranks: int, rendezvous: str, gpus: int) -> None:
        self._device = join_local_group(rank, ranks, rendezvous, gpus) if ranks > 1 else _take_device(rank, ranks, gpus)
        self._group = dist.group.WORLD if ranks > 1 else None

    def read(self, folder: str) -> None:
        self._model = read_model(folder)


@dataclass
class RankResult:
    tokens: list[list[int]]  # for each of this rank's prompts, up to and including the end token
    seconds: float
    device: str
    experts: int  # in each layer
    rows: int  # (token, expert) pairs that this rank computed, over all layers
    replayed_steps: int
    eager_reason: str | None  # why no step can be replayed
    dispatcher: str


class Rank(BaseRank):
    """One rank of `generate`, with some of the prompts."""

    def shard(self, max_tokens: int, max_decode_tokens: int) -> None:
        limits: dict[str, Any] = {"max_tokens": max_tokens, "max_decode_tokens": max_decode_tokens}
        parallelize(self._model, self._group, device=self._device, fuse_shared=True, **limits).to(self._device)
        self._layers = layers_of(self._model)
        self._layers[0].warmup()

    def generate(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> RankResult:
        decoder, start = Decoder(self._model, self._group), time.perf_counter()
        tokens = decoder.run(prompts, max_new_tokens, end_tokens)
        for layer in self._layers:
            layer.check()
        seconds = time.perf_counter() - start
        experts = len(self._layers[0].local_experts)
        rows = sum(int(layer._courier().load.sum()) for layer in self._layers)
        replays = decoder.replayed_steps, decoder.eager_reason
        return RankResult(tokens, seconds, str(self._device), experts, rows, *replays, self._layers[0].dispatcher)
