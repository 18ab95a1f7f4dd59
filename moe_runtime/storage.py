"""The part of `Experts` that holds weights: FP8 buffers, or master weights that train."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_kernels import quantize_weights
from moe_kernels.checks import check_choice, check_size, values_of
from moe_kernels.formats import FLOATS, Operand
from moe_runtime.autograd.operands import Weights
from moe_runtime.masters import NAMES, Masters, local
from moe_runtime.shared_expert import check_shared, pieces_of
from moe_runtime.transport import Transport
from moe_runtime.weights import Biases, ExpertWeights, Exported, check_biases, check_weights, select
from moe_scheduling.config import LayerConfig


class ExpertStorage(nn.Module):
    trainable = False
    gate_up: nn.Parameter  # these three only if it is
    down: nn.Parameter
    _masters: Masters
    _weights: ExpertWeights  # and this only if it is not
    _config: LayerConfig
    _transport: Transport

    @property
    def local_experts(self) -> list[int]:
        """The ids of the experts that this rank holds."""
        return list(self._transport.local_experts)

    @property
    def _store(self) -> Masters | ExpertWeights:
        return self._masters if self.trainable else self._weights

    @property
    def _device(self) -> torch.device:
        return self.down.device if self.trainable else self._weights.device

    def _local_masters(self) -> tuple[Any, Any]:
        return (local(self.gate_up), local(self.down)) if self.trainable else (None, None)

    def _operands(self, masters: tuple[Tensor, ...]) -> Weights:
        return self._masters.weights(*masters) if self.trainable else self._weights.operands()

    def load_weights(self, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        """Loads all experts' weights, or just this rank's, in place: captured graphs stay valid."""
        own, total = self.local_experts, self._config.num_experts
        gate_up, down = self._prepare_load(gate_up, down, biases, *dict.fromkeys([(total,), (len(own),)]))
        for index, source in enumerate(own if len(values_of(down)) == total else range(len(own))):
            own_biases = None if biases is None else (biases[0][source], biases[1][source])
            self._load(index, select(gate_up, source), select(down, source), own_biases)
        self._follow_masters()

    def load_expert(self, expert: int, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        """Loads one expert's gate_up [2I, H] and down [H, I] in place. Another rank's expert is passed over."""
        check_size("expert", expert, least=0)
        if expert >= self._config.num_experts:
            raise ValueError(f"expert is {expert}; it must be from 0 to {self._config.num_experts - 1}")
        gate_up, down = self._prepare_load(gate_up, down, biases, ())
        if expert in self.local_experts:
            self._load(self.local_experts.index(expert), gate_up, down, biases)
            self._follow_masters()

    def load_shared(self, gate_up: Operand, down: Operand) -> None:
        """Loads the shared expert's gate_up [2W, H] and down [H, W] in place, on every rank."""
        sizes = self._config
        if not sizes.shared:
            raise ValueError("the layer has no shared expert; build it with shared_intermediate")
        pair = check_shared(gate_up, down, sizes.hidden, sizes.intermediate, sizes.shared_intermediate)
        gate_up, down = self._prepare_load(*pieces_of(*pair, sizes.intermediate), None, (sizes.shared,))
        for piece in range(sizes.shared):
            self._load(len(self.local_experts) + piece, select(gate_up, piece), select(down, piece))

    def export_weights(self, dtype: torch.dtype | None = None) -> Iterator[Exported]:
        """This rank's experts in FP8, one by one, each as the arguments of another layer's `load_expert`.

        Master weights are first cast to `dtype`, as FSDP2's `param_dtype` does. Under FSDP2 all ranks call it together.
        """
        check_choice("dtype", dtype, (None, *FLOATS))
        if self._device.type == "meta" or self._store.missing:
            raise ValueError("the layer lacks weights; load them with load_weights or load_expert")
        return map(self._exporter(dtype), self.local_experts)

    def _exporter(self, dtype: torch.dtype | None) -> Callable[[int], Exported]:
        own = self.local_experts
        if not self.trainable:
            return lambda expert: self._weights.export(own.index(expert))
        masters = self._masters.gathered((self.gate_up, self.down))

        def export(expert: int) -> Exported:
            gate_up, down = (quantize_weights(master[own.index(expert)].to(dtype=dtype)) for master in masters)
            return Exported(expert, gate_up, down)

        return export

    def reset_parameters(self) -> None:
        """Draws new master weights. With the same torch seed an expert gets the same on any number of ranks."""
        if self.trainable:
            self._masters.reset((self.gate_up, self.down))
            self._follow_masters()

    def refresh_weights(self) -> None:
        """With `cache_weights`, quantises the master weights anew, in place. Call it after each optimiser step."""
        if self.trainable:
            self._masters.refresh((self.gate_up, self.down))

    def accumulate_into(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        """Makes backward passes add the weights' gradients to these FP32 buffers, and leave `.grad` alone.

        They are shaped as this rank's master weights. Twice None ends it.
        """
        if not self.trainable:
            raise ValueError("the layer has no master weights; build it with trainable=True")
        self._masters.accumulate_into((gate_up, down), self._device)

    def _prepare_load(self, gate_up: Any, down: Any, biases: Any, *leads: tuple[int, ...]) -> tuple[Operand, Operand]:
        """Checks the weights, and moves a layer from the meta device to theirs."""
        sizes = self._config
        pair = check_weights(gate_up, down, *leads, hidden=sizes.hidden, intermediate=sizes.intermediate)
        check_biases(biases, pair[1], sizes.bias)
        if any(values_of(operand).is_meta for operand in pair):
            raise ValueError("gate_up or down is on the meta device; both must hold data")
        if self._device.type == "meta":
            self._leave_meta(values_of(pair[1]).device)
        return pair

    @torch.inference_mode(False)
    def _leave_meta(self, device: torch.device) -> None:
        self.to_empty(device=device)
        self._store.missing = set(self._store.experts)

    def _load(self, index: int, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        if self.trainable:
            self._masters.load((self.gate_up, self.down), index, gate_up, down)
        else:
            self._weights.load(index, gate_up, down, biases)

    def _follow_masters(self) -> None:
        if self.trainable:
            self._masters.refresh((self.gate_up, self.down), only_if_filled=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.trainable:
            self._masters.moved_to(self._device)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        errors_before = len(args[-1])
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if self.trainable and len(args[-1]) == errors_before and all(prefix + name in state_dict for name in NAMES):
            self._masters.missing.clear()
        self._follow_masters()
