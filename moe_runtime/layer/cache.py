"""The FP8 copies that `cache_weights` keeps of the master weights, and how they stay true.

The host sees three kinds of change: another tensor, a write that autograd counts, and an optimiser's step, which
autograd does not count if it is fused. The next forward pass then quantises again. A write through `.data`, or by a
replayed graph, shows only in the values, so each forward pass also compares a sample of those on the device.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_dispatch.communicator import is_capturing
from moe_kernels.backend import expert_kernels_for, kernels_for
from moe_kernels.checks import Fault
from moe_kernels.formats import BLOCK, FloatWeight, Quantized, empty_quantized
from moe_kernels.launch_cache import CachedCall, key_of
from moe_runtime.mlp.backward import for_both_passes
from moe_runtime.mlp.compute import MlpWeights
from moe_runtime.mlp.torch_guards import not_compiled
from moe_scheduling.config import LayerConfig

_SAMPLED = 128  # values of each expert's matrix

_followers: weakref.WeakSet[Any] = weakref.WeakSet()


def follow_optimizers(follower: Any) -> None:
    """From now on `follower.after_step` gets the ids of the parameters of every torch optimiser that takes a step."""
    _hook_optimizers()
    _followers.add(follower)


@functools.cache
def _hook_optimizers() -> None:
    hook: Any = not_compiled(_after_step)
    register_optimizer_step_post_hook(hook)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> Any:
    if followers := list(_followers):
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        for follower in followers:
            follower.after_step(stepped)


def _diagonal(master: Tensor) -> Tensor:
    """A view of evenly spaced values, from the first row and column of each expert's matrix to the last."""
    (experts, rows, columns), (first, second, third) = master.shape, master.stride()
    count = min(rows, columns, _SAMPLED)
    step = count and rows // count * second + columns // count * third
    return master.detach().as_strided((experts, count), (first, step))


class _Sample:
    """Some of the values that were quantised. Graphs hold the addresses, so these tensors stay where they are."""

    def __init__(self, masters: Sequence[Tensor]) -> None:
        sizes, self._device = [_diagonal(master).numel() for master in masters], masters[0].device
        self._memory = [torch.empty(size, dtype=torch.int32, device=self._device) for size in sizes]  # for any dtype
        self._kept: list[Tensor] = []
        self._changed = Fault(self._device)

    def keep(self, masters: Sequence[Tensor]) -> None:
        pairs = zip(self._memory, map(_diagonal, masters), strict=True)
        self._kept = [memory.view(view.dtype)[: view.numel()].view(view.shape).copy_(view) for memory, view in pairs]

    def compare(self, masters: Sequence[Tensor]) -> None:
        call = CachedCall(key_of(("find_changes", self._changed.word.data_ptr()), (*masters, *self._kept)))
        if not call.replay():
            with call.recording():
                views = [_diagonal(master) for master in masters]
                kernels_for(self._device).find_changes(views, self._kept, self._changed.word)

    def take_miss(self, wait: bool = False) -> bool:
        """Whether a comparison has failed, once. Unless it waits, it knows only of those that the device has done."""
        if not (wait or self._changed) or is_capturing(self._device):
            return False
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # also so that no comparison that is on its way reports it again
        return bool(self._changed.take())


def address_of(parameter: Tensor) -> int:
    """Of a DTensor's local part too, in a fraction of the time of `to_local`."""
    return getattr(parameter, "_local_tensor", parameter).data_ptr()


def _versions(parameters: Sequence[Tensor]) -> list[int]:
    return [0 if parameter.is_inference() else parameter._version for parameter in parameters]


class WeightCache:
    """`parameters` are always the tensors that an optimiser updates, and `masters` their whole, local form.

    Both are gate_up and down alone: the kernels read biases as they are.
    """

    def __init__(self, config: LayerConfig) -> None:
        self._config = config
        self.weights: MlpWeights | None = None
        self.is_stale = True
        self.is_captured = False  # a graph reads the copies, and no code of ours runs before its replays
        self._is_stepped = False  # since they were made
        self._sample: _Sample | None = None
        # Not weak references, which would keep torch from swapping a DTensor when the module is moved.
        self._sources: list[tuple[Tensor, int, torch.dtype]] = []
        self._versions: list[int] = []

    def after_move(self, device: torch.device) -> None:
        self.is_stale, self._sources = True, []
        self._drop_unless_on(device)

    def after_step(self) -> None:
        self._is_stepped |= self.weights is not None and not is_capturing(self.weights.down.device)

    def _drop_unless_on(self, device: torch.device) -> None:
        if self.weights is not None and self.weights.down.device != device:
            self.weights, self._sample, self.is_stale, self.is_captured = None, None, True, False

    def _is_from(self, parameters: Sequence[Tensor], masters: Sequence[Tensor]) -> bool:
        return not self.is_stale and all(
            source is parameter and address == address_of(parameter) and dtype == master.dtype
            for (source, address, dtype), parameter, master in zip(self._sources, parameters, masters, strict=True)
        )

    def notice_changes(self, parameters: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
        """Before a forward pass. A backward pass keeps the copies that its forward pass had."""
        if self._is_stepped or self._versions != _versions(parameters) or not self._is_from(parameters, masters):
            self.is_stale = True
        elif self._sample is not None:
            self._sample.compare(masters)
            if not masters[0].is_cuda:  # the answer is there already
                self.is_stale = self._sample.take_miss()

    def for_call(self, parameters: Sequence[Tensor], masters: Sequence[Tensor]) -> MlpWeights:
        if self.weights is None or not self._is_from(parameters, masters):
            self.is_stale = True
            self.weights = self.fill(parameters, masters)
        self.is_captured |= is_capturing(masters[0].device)
        return self.weights

    def raise_if_missed(self, wait: bool = False) -> None:
        if self._sample is not None and self._sample.take_miss(wait):
            self.is_stale = True
            raise RuntimeError(
                "a call has used cached weights that were older than the master weights; with cache_weights, call "
                "refresh_weights() after a change that neither autograd nor a torch optimiser sees, as through .data"
            )

    @torch.inference_mode(False)
    def fill(self, parameters: Sequence[Tensor], masters: Sequence[Tensor]) -> MlpWeights:
        """In place where there are copies already, so that captured graphs stay valid."""
        device = masters[0].device
        self._drop_unless_on(device)
        old: Any = self.weights
        if (capturing := is_capturing(device)) and not old:
            raise RuntimeError("the weight cache is empty in a CUDA graph's capture; call refresh_weights() before it")
        places = iter((old.gate_up[0], old.transposed[0], old.down, old.transposed[1]) if old else ())

        def allocate(shape: tuple[int, ...]) -> Quantized:
            return next(places, None) or empty_quantized(shape, device, BLOCK)

        was_stale, self.is_stale = self.is_stale, True  # in case this fails half-way
        kernels, activation = expert_kernels_for(device, self._config.kind, training=True), self._config.activation
        gate_up, down = (FloatWeight(master.detach()) for master in masters)
        self.weights = for_both_passes(kernels, gate_up, down, activation, allocate)
        self._sample = self._sample or _Sample(masters)
        self._sample.keep(masters)
        self._sources = [(p, address_of(p), m.dtype) for p, m in zip(parameters, masters, strict=True)]
        self._versions = _versions(parameters)
        self.is_stale = capturing and (was_stale or self._is_stepped)  # a capture runs nothing
        self._is_stepped = False
        return self.weights
