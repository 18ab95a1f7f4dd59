"""One rank of `generate`: a whole model but for the other ranks' experts, and some of the prompts."""

import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moe_runtime.models import layers_of, parallelize

_TIMEOUT = timedelta(minutes=10)


def join_local_group(rank: int, ranks: int, rendezvous: str, gpus: int) -> torch.device:
    """Joins the default process group of ranks on this machine, which meet in a file. Returns this rank's device."""
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    if gpus:
        torch.cuda.set_device(device)
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if ranks > gpus:  # NCCL refuses two ranks on one GPU unless they seem to be on different hosts
            os.environ["NCCL_HOSTID"] = f"moe-runtime-{rank}"
    store = dist.FileStore(rendezvous, ranks)
    dist.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    return device


@dataclass
class RankResult:
    tokens: list[list[int]]  # for each of this rank's prompts, up to and including the end token
    seconds: float
    device: str
    experts: int  # in each layer
    rows: int  # (token, expert) pairs that this rank computed, over all layers


class Rank:
    """The methods are a run's stages, in order."""

    def connect(self, rank: int, ranks: int, rendezvous: str, gpus: int) -> None:
        self._device = join_local_group(rank, ranks, rendezvous, gpus)

    def read(self, folder: str) -> None:
        from transformers import AutoModelForCausalLM

        self._model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"the checkpoint in {folder} lacks {len(missing)} tensors, such as {missing[0]}")

    def shard(self, max_tokens: int, max_decode_tokens: int) -> None:
        limits = {"max_tokens": max_tokens, "max_decode_tokens": max_decode_tokens}
        parallelize(self._model, dist.group.WORLD, device=self._device, **limits).to(self._device)
        self._layers = layers_of(self._model)
        self._layers[0].warmup()

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> RankResult:
        self._steps, start = 0, time.perf_counter()
        tokens = self._continue(prompts, max_new_tokens, end_tokens) if prompts else []
        while self._begin_step(busy=False):
            for layer in self._layers:
                nothing = layer._no_tokens()
                layer(nothing.x, nothing.ids, nothing.weights)
        for layer in self._layers:
            layer.check()
        seconds = time.perf_counter() - start
        rows = sum(int(layer._dispatcher().load.sum()) for layer in self._layers)
        return RankResult(tokens, seconds, str(self._device), len(self._layers[0].local_experts), rows)

    def _begin_step(self, busy: bool) -> bool:
        """Whether any rank still has tokens. The first step is every rank's prefill; the others decode."""
        anyone = torch.tensor([int(busy)], device=self._device)
        dist.all_reduce(anyone, dist.ReduceOp.MAX)
        for layer in self._layers:
            layer.layout = "masked" if self._steps else "contiguous"
        self._steps += 1
        return busy or bool(anyone)

    def _continue(self, prompts: list[list[int]], max_new_tokens: int, end_tokens: list[int]) -> list[list[int]]:
        from transformers import GenerationConfig

        def before_forward(*_: Any) -> None:
            self._begin_step(busy=True)

        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=self._device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        # A fresh configuration: a checkpoint's own may ask for sampling or penalties.
        self._model.generation_config = GenerationConfig(
            max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=end_tokens or None, pad_token_id=0
        )
        with self._model.register_forward_pre_hook(before_forward):
            rows = self._model.generate(input_ids=ids, attention_mask=mask)[:, width:].tolist()
        return [row[: next((i + 1 for i, token in enumerate(row) if token in end_tokens), None)] for row in rows]
