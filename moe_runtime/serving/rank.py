"""One rank of `serve`. All ranks take each step together, those without sequences too."""

from typing import Any

import torch
from torch.distributed import ProcessGroup

from moe_runtime.generation.decoding import idle_step
from moe_runtime.loading.model import load_model
from moe_runtime.models.parallelize import layers_of, use_layout
from moe_runtime.serving.batch import RunningBatch
from moe_runtime.serving.sampling import Sequence
from moe_scheduling import plan_placement


class ServingRank:
    def __init__(
        self,
        model: str,
        experts: int,
        spare_slots: int,
        options: dict[str, Any],
        group: ProcessGroup | None,
        device: torch.device,
    ) -> None:
        """`options` are those of `load_model`."""
        ranks = 1 if group is None else group.size()
        if spare_slots := min(spare_slots, experts * (ranks - 1)):  # a smaller group may have re-formed
            options = {**options, "placement": plan_placement([1] * experts, ranks, spare_slots)}
        self._model = load_model(model, group, device=device, fuse_shared=True, **options)
        self._layers, self._batch = layers_of(self._model), RunningBatch(self._model)
        for layer in self._layers:
            layer.warmup()

    @torch.inference_mode()
    def step(self, ended: set[int], is_prefill: bool, newcomer: Sequence | None) -> dict[int, int]:
        """New tokens by their sequences' ids: the newcomer's in a prefill step, and else all of this rank's."""
        self._batch.drop(ended)
        with use_layout(self._model, "contiguous" if is_prefill else "masked"):
            if newcomer is not None:
                tokens = self._batch.admit(newcomer)
            elif self._batch.sequences and not is_prefill:
                tokens = self._batch.decode()
            else:
                tokens = {}
                idle_step(self._layers)
        for layer in self._layers:
            layer.check()
        return tokens

    def tidy(self, ended: set[int], rebalance: bool) -> list[list[int]]:
        """Each layer's load since it last rebalanced, as it was before this call."""
        with torch.inference_mode():
            self._batch.drop(ended)
        loads = [layer.expert_load().tolist() for layer in self._layers]
        for layer in self._layers if rebalance else ():
            layer.rebalance()
        return loads
