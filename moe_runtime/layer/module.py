"""How a layer answers the tools that work on any `nn.Module`: moves, copies, state dicts and FSDP."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from moe_kernels.backend import expert_kernels_for
from moe_runtime.layer import wrappers
from moe_runtime.layer.fp8_formats import converts
from moe_runtime.layer.masters import Masters, is_dtensor, local
from moe_runtime.layer.runner import Runner
from moe_runtime.layer.sharding import Sharding
from moe_runtime.layer.store import NAMES, WeightStore
from moe_runtime.layer.weights import QuantizedStore
from moe_scheduling.config import LayerConfig

# An attribute of the master weights in a state dict: their experts' ids. It goes through pickle with them, and
# unlike a further entry it does not keep a checkpoint that lacks it from loading.
_LABEL = "moe_runtime_experts"


class LayerModule(nn.Module):
    """A base of `Experts`."""

    trainable: bool
    gate_up: nn.Parameter  # these three only if the layer is trainable
    down: nn.Parameter
    _masters: Masters
    gate_up_bias: nn.Parameter  # these two if it has biases as well
    down_bias: nn.Parameter
    _weights: QuantizedStore  # and this only if it is not trainable
    _config: LayerConfig
    _sharding: Sharding
    _runner: Runner

    @property
    def _store(self) -> WeightStore:
        return self._runner.store

    def _take_format(self, format: str | None) -> bool:
        """Changes from one format of FP8 to the other, so that weights in that one keep their bits. Says if it has.

        A captured graph has the old format's kernels and buffers, so under one the format stays.
        """
        runner = self._runner
        if self.trainable or not format or not converts(format, self._config.weight_format):
            return False
        if runner.workspace._captured and runner.current_pipeline:
            return False
        config = replace(self._config, weight_format=format)
        if runner.current_pipeline:
            expert_kernels_for(runner.current_pipeline.device, config.kind)  # compiles now, never inside an exchange
        self._weights.convert(config)
        self._config = runner.config = self._sharding.config = config
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES and "_masters" in vars(self) and self._masters.is_new_shard(name, value):
            if self._masters.mesh is None:  # torch itself refuses two meshes that overlap
                wrappers.check_fsdp2(self, value)
            self._masters.note_shard(name, value)
        elif name == "_is_fsdp_managed_module":
            wrappers.check_fsdp1(self)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        wrappers.guard(self)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ValueError(
            "DataParallel would share one layer's memory among GPUs; start a process for each, with torchrun"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.trainable:
            self._masters.after_move()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if wrappers.is_spread(self) and not keep_vars:
            for name in filter(self._parameters.__contains__, NAMES):
                setattr(destination[prefix + name], _LABEL, list(self._store.experts))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        errors, errors_before = args[-1], len(args[-1])
        names = [name for name in NAMES if name in self._parameters and prefix + name in state_dict]
        for name in names:
            if state_dict[prefix + name] is self._parameters[name]:  # a hook has filled it already
                continue
            if error := self._check_origin(prefix, name, state_dict[prefix + name]):
                errors.append(error)
                return
        if not self.trainable:
            self._take_format(self._weights.format_in(state_dict, f"{prefix}_weights."))
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if len(errors) == errors_before and self.trainable and len(names) == len(self._masters.shapes):
            self._masters.missing.clear()
        self._store.finish_load()

    def _check_origin(self, prefix: str, name: str, stored: Any) -> str | None:
        """An error if these master weights are another rank's, and a warning if they may be."""
        own, label = self._store.experts, getattr(stored, _LABEL, None)
        if label is not None and label != own:
            return f"{prefix}{name} holds experts {label}; it must hold this rank's, {own}"
        if wrappers.is_spread(self) and self._masters.mesh is None and isinstance(stored, Tensor):
            # torch.distributed.checkpoint fills a layer's own state dict, whose label then says nothing.
            parameter = getattr(self, name)
            is_own = is_dtensor(stored) == is_dtensor(parameter) and stored.numel() and not stored.is_meta
            if label is None or (is_own and local(stored).data_ptr() == local(parameter).data_ptr()):
                warnings.warn(
                    "the state dict does not say which experts it holds, and each rank has different ones. It must be "
                    "one that this rank saved by itself; for one checkpoint of all ranks, pass a DeviceMesh as group",
                    stacklevel=1,
                )
        return None
