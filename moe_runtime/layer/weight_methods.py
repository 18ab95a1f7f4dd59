"""The methods of `Experts` that write and read its weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels.checks import check_choice, check_flag, check_size
from moe_kernels.formats import FLOATS, Weight, WeightOperand, part_of, weight_of
from moe_runtime.layer.arguments import check_biases, check_format, check_weights, is_meta
from moe_runtime.layer.fp8_formats import in_format, warn_of_rounding
from moe_runtime.layer.module import LayerModule
from moe_runtime.layer.shared_expert import biases_of_pieces, check_shared, pieces_of
from moe_runtime.layer.store import Biases, Exported


def _in_blocks(exported: Any) -> Exported:
    gate_up, down = (tuple(in_format(weight_of(*pair), "fp8")) for pair in (exported.gate_up, exported.down))
    return exported._replace(gate_up=gate_up, down=down)


class WeightMethods(LayerModule):
    """A base of `Experts`. A trainable layer loads weights of any format, and a serving one those of its own.

    The two formats of FP8 also take each other's. A layer in "fp8_rows" that is given routed experts in floats or in
    blocks changes to "fp8", unless a CUDA graph has captured its workspace.
    """

    def load_weights(self, gate_up: WeightOperand, down: WeightOperand, biases: Biases | None = None) -> None:
        """Loads all experts' weights, or just this rank's, in place: captured graphs stay valid."""
        own, total = self._sharding.local_experts, self._config.num_experts
        weights = self._check_experts(gate_up, down, biases, *dict.fromkeys([(total,), (len(own),)]))
        if weights[1].format == "fp8":
            self._take_format("fp8")
        self._load(range(len(own)), own if weights[1].shape[0] == total else range(len(own)), *weights, biases)

    def load_expert(
        self, expert: int, gate_up: WeightOperand, down: WeightOperand, biases: Biases | None = None
    ) -> None:
        """Loads one expert's gate_up [2I, H] and down [H, I] in place. Another rank's expert is passed over."""
        check_size("expert", expert, least=0)
        if expert >= self._config.num_experts:
            raise ValueError(f"expert is {expert}; it must be from 0 to {self._config.num_experts - 1}")
        weights = self._check_experts(gate_up, down, biases, ())
        if weights[1].format == "fp8" and self._take_format("fp8"):
            warn_of_rounding("fp8_rows", "fp8")  # of the other experts
        if expert in (own := self._sharding.local_experts):
            self._store.missing.add(expert)
            self._store.load(own.index(expert), *weights, biases)
            self._store.finish_load()

    def load_shared(self, gate_up: WeightOperand, down: WeightOperand, biases: Biases | None = None) -> None:
        """Loads the shared expert's gate_up [2W, H] and down [H, W] in place, on every rank.

        Its `biases` are [2W] and [H]. They need a layer with biases, in which they may also be left out.
        """
        config, halves = self._config, self._config.activation.halves
        if not config.shared:
            raise ValueError("the layer has no shared expert; build it with shared_intermediate")
        whole = check_shared(gate_up, down, halves, config.hidden, config.intermediate, config.shared_intermediate)
        check_biases(biases, whole[1], halves, config.bias and biases is not None)
        self._prepare_load(*whole, "shared ")
        first, biases = len(self._sharding.local_experts), biases_of_pieces(biases, config, whole[1].device)
        self._load(range(first, first + config.shared), range(config.shared), *pieces_of(*whole, config), biases)

    def export_weights(self, dtype: torch.dtype | None = None, *, as_stored: bool = False) -> Iterator[Exported]:
        """This rank's quantised experts, one by one, as the arguments of another layer's `load_expert`.

        FP8 pairs have a scale for each block. So a layer in "fp8_rows" quantises them again, unless `as_stored`.
        Master weights are first cast to `dtype`, as FSDP2's `param_dtype` does. Under FSDP2 all ranks call it together.
        """
        check_choice("dtype", dtype, (None, *FLOATS))
        check_flag("as_stored", as_stored)
        if self._store.device.type == "meta" or self._store.missing:
            raise ValueError("the layer lacks weights; load them with load_weights or load_expert")
        experts = map(self._store.exporter(dtype), list(self._sharding.local_experts))
        return map(_in_blocks, experts) if self._config.weight_format == "fp8_rows" and not as_stored else experts

    def reset_parameters(self) -> None:
        """Draws new master weights, and zeroes the biases.

        With the same torch seed an expert gets the same weights on any number of ranks.
        """
        if self.trainable:
            self._masters.reset()

    def refresh_weights(self) -> None:
        """With `cache_weights`, quantises the master weights anew, in place. Needed after a write to `.data`."""
        if self.trainable:
            self._masters.refresh()

    def accumulate_into(
        self,
        gate_up: Tensor | None,
        down: Tensor | None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        """Makes backward passes add the parameters' gradients to these FP32 buffers, and leave `.grad` alone.

        There is one for each parameter, shaped as this rank's part of it. None for all of them ends it.
        """
        if not self.trainable:
            raise ValueError("the layer has no master weights; build it with trainable=True")
        self._masters.accumulate_into((gate_up, down, gate_up_bias, down_bias))

    def _check_experts(self, gate_up: Any, down: Any, biases: Any, *leads: tuple[int, ...]) -> tuple[Weight, Weight]:
        config, halves = self._config, self._config.activation.halves
        weights = check_weights(gate_up, down, halves, *leads, hidden=config.hidden, intermediate=config.intermediate)
        check_biases(biases, weights[1], halves, config.bias)
        self._prepare_load(*weights)
        return weights

    def _prepare_load(self, gate_up: Weight, down: Weight, prefix: str = "") -> None:
        """Makes the last checks, and moves a layer from the meta device to the weights'."""
        if not self.trainable:
            check_format(gate_up, down, self._config.weight_format, prefix, any_fp8=True)
        if is_meta(gate_up) or is_meta(down):
            raise ValueError(f"{prefix}gate_up or down is on the meta device; both must hold data")
        if self._store.device.type == "meta":
            self._leave_meta(down.device)

    def _load(
        self, indices: Sequence[int], sources: Sequence[int], gate_up: Weight, down: Weight, biases: Biases | None
    ) -> None:
        """Overwrites the local experts at `indices` with those at `sources` in the given stacks."""
        store = self._store
        # A load that fails half-way must not leave a mix that serves.
        store.missing.update(store.experts[index] for index in indices)
        for index, source in zip(indices, sources, strict=True):
            own_biases = None if biases is None else (biases[0][source], biases[1][source])
            store.load(index, part_of(gate_up, source), part_of(down, source), own_biases)
        store.finish_load()

    @torch.inference_mode(False)
    def _leave_meta(self, device: torch.device) -> None:
        self.to_empty(device=device)
        self._store.missing = set(self._store.experts)
