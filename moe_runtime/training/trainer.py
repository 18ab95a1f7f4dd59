"""One rank's part in training: its share of the experts, a copy of the other weights, and their optimiser."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.utils.deterministic
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import moe_runtime
from moe_runtime.generation.forward import without_padding
from moe_runtime.loading.finite import first_not_finite
from moe_runtime.loading.model import choose_formats
from moe_runtime.loading.waiting import loading_together
from moe_runtime.models.llama4 import is_llama4_experts
from moe_runtime.models.parallelize import blocks_of, experts_modules, layers_of, parallelize, top_k_of
from moe_runtime.models.rounded_masters import warn_of_rounded_masters
from moe_runtime.training import adapter, balance, packing, tensors
from moe_runtime.training.data import Sequence
from moe_runtime.training.manifest import Place
from moe_runtime.training.settings import Settings
from moe_scheduling import Workspace

_IGNORED = -100
_MAX_GRADIENT_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADVICE = "a new run with a lower --learning-rate may do better"


@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    """Attention's backward pass on a GPU otherwise adds in any order."""
    options: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    filled, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
        options.fill_uninitialized_memory = filled


def _recompute_activations(model: Any) -> None:
    """A layer is always run again to its end, so that every rank repeats the same exchanges."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable  # older
    enable({"use_reentrant": False, "early_stop": False})
    model.disable_input_require_grads()  # or the backward pass would go on through the frozen first layers


def _decays(name: str, weight: Tensor) -> bool:
    """Only matrices do. The shape alone does not tell: experts' biases, and some norms, are stacks of vectors."""
    return weight.squeeze().dim() > 1 and "bias" not in name and "norm" not in name


def _counted(sequences: list[Sequence]) -> int:
    return sum(int(sequence.learned.sum()) for sequence in sequences)


def _padded(sequences: list[Sequence], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and which positions are padding, all [B, S]. No sequences give one position of padding.

    Padding comes last, where causal attention needs no mask for it.
    """
    shape = max(len(sequences), 1), max((len(sequence.learned) for sequence in sequences), default=1)
    inputs, targets, padding = np.zeros(shape, np.int64), np.full(shape, _IGNORED, np.int64), np.ones(shape, bool)
    for row, (tokens, learned, _) in enumerate(sequences):
        place = row, slice(len(learned))
        inputs[place], targets[place], padding[place] = tokens[:-1], np.where(learned, tokens[1:], _IGNORED), False
    return torch.as_tensor(inputs).to(device), torch.as_tensor(targets).to(device), torch.as_tensor(padding).to(device)


class Trainer:
    """Takes over a transformers model. Every rank of the group makes the same calls with the same arguments."""

    def __init__(self, model: Any, settings: Settings, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._model, self._settings, self._group, self._device = model.train(), settings, group, device
        self._rank, self._ranks = (0, 1) if group is None else (group.rank(), group.size())
        self._share = math.ceil(settings.batch_size / self._ranks)
        self._loss_weight = balance.loss_weight(model) if settings.load_balancing else 0.0
        self._top_k = top_k_of(experts_modules(model)[0])
        self._trained = self._shard()
        self._biases = balance.routing_biases(model, settings)
        for name, (bias, _) in self._biases.items():
            bias.data = bias.data.float()  # BF16 would round its steps away
            self._trained.pop(name, None)
        if settings.lora:
            adapter.add_to(model, settings)
            self._trained = {name: (weight, None) for name, weight in model.named_parameters() if weight.requires_grad}
        self._layers = layers_of(model)
        for layer in self._layers:
            layer.register_forward_pre_hook(self._skip_padding)
        if settings.packing:
            packing.check_parts_are_apart(model, self._total_loss, settings.sequence_length)
        if settings.activation_checkpointing:
            _recompute_activations(model)
        self._done = 0
        decayed = [weight for name, (weight, _) in self._trained.items() if _decays(name, weight)]
        others = [weight for name, (weight, _) in self._trained.items() if not _decays(name, weight)]
        groups: list[dict[str, Any]] = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": others}]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
        for weight in decayed + others:  # now, so that a checkpoint has somewhere to go
            moments = {kind: torch.zeros_like(weight) for kind in _MOMENTS}
            self._optimizer.state[weight] = {"step": torch.zeros((), device=device), **moments}

    def _shard(self) -> dict[str, tuple[nn.Parameter, list[int] | None]]:
        """Returns this rank's trained parameters by their first names, each with the experts that it holds."""
        model, settings = self._model, self._settings
        stacked: dict[str, Any] = tensors.stacked_weights(model)
        tokens = min(settings.micro_batch_size, self._share) * settings.sequence_length
        options: dict[str, Any] = {"device": self._device, "max_tokens": tokens, "workspace": Workspace()}
        masters: dict[str, Any] = {"trainable": True, "dtype": torch.float32, "cache_weights": True}
        trained: dict[str, Any] = {}
        for name, weight in model.named_parameters():
            if name not in stacked:
                # Always a copy: transformers may have mapped the source's file, and would show a later write to it.
                weight.data = weight.data.to(self._device, torch.float32, copy=True)
                if weight.requires_grad_(settings.trains_weight(name)).requires_grad:
                    trained[name] = weight, None
        for buffer in model.buffers():
            buffer.data = buffer.data.clone()
        for name, (module, part) in stacked.items():
            if not layers_of(module):  # one by one, so that frozen experts keep nothing but FP8
                if settings.lora and hasattr(module, "stored"):  # quantised ones keep their format
                    choose_formats({module: module.stored}, {})
                whole = blocks_of(model, [module])[0] if is_llama4_experts(module) else module  # its block calls it
                parallelize(whole, self._group, **options, **(masters if settings.trains_weight(name) else {}))
            if settings.trains_weight(name) and (experts := module.parallel.local_experts):
                trained[name] = getattr(module.parallel, part), experts
        with loading_together(self._group, self._device):
            for module in dict.fromkeys(module for module, _ in stacked.values() if hasattr(module, "stored")):
                read = module.stored.read if settings.lora else module.stored.read_floats
                for expert in module.parallel.local_experts:
                    module.parallel.load_expert(expert, *read(expert))
                del module.stored  # its files may be mapped
        model.to(self._device)
        warn_of_rounded_masters(layers_of(model))
        return trained

    def _skip_padding(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return without_padding(inputs, self._padding)

    def _forward(self, sequences: list[Sequence], **options: Any) -> tuple[Tensor, Any]:
        """The sum of the tokens' losses, and the routers' logits if `options` ask for them."""
        inputs, targets, self._padding = _padded(sequences, self._device)
        if self._settings.packing:
            options["position_ids"] = packing.positions_of(sequences, inputs.shape).to(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda"):
            output = self._model(input_ids=inputs, use_cache=False, **options)
        logits = output.logits.flatten(0, 1).float()
        total = cross_entropy(logits, targets.flatten(), ignore_index=_IGNORED, reduction="sum")
        return total, getattr(output, "router_logits", None)

    def _total_loss(self, sequences: list[Sequence]) -> Tensor:
        return self._forward(sequences)[0]

    def _with_router_sums(self, sequences: list[Sequence]) -> tuple[Tensor, Tensor]:
        total, logits = self._forward(sequences, output_router_logits=True)
        return total, balance.router_sums(logits, self._padding, self._top_k)

    def _summed(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self._group is not None:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def _backward(self, micro_batches: list[list[Sequence]], count: int) -> tuple[Tensor, Tensor]:
        """Adds this rank's part to the gradients. Returns that of the mean loss, and of the auxiliary one."""
        losses, auxiliary, whole = [], torch.zeros((), device=self._device), None
        if self._loss_weight and len(micro_batches) > 1:  # the first of them needs the whole batch's routing
            with torch.no_grad(), torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                whole = self._summed(torch.stack([self._with_router_sums(each)[1] for each in micro_batches]).sum(0))
        for sequences in micro_batches:
            if self._loss_weight:
                total, own = self._with_router_sums(sequences)
                whole = self._summed(own.detach().clone()) if whole is None else whole
                part = balance.auxiliary_loss(own, whole, self._top_k)
                (total / count + self._loss_weight * part).backward()
                auxiliary += part.detach()
            else:
                ((total := self._total_loss(sequences)) / count).backward()
            losses.append(total.detach().double() / count)
        return torch.stack(losses).sum(), auxiliary

    def step(self, batch: list[Sequence]) -> dict[str, Any]:
        """One optimiser step on the whole batch, of which this rank takes every Nth sequence. Returns its log entry."""
        settings, step = self._settings, self._done + 1
        mine, size = batch[self._rank :: self._ranks], settings.micro_batch_size
        count = _counted(batch)
        torch.manual_seed(int(np.random.RandomState([settings.seed, step, self._rank]).randint(2**32)))  # for dropout
        for _, module in self._biases.values():
            module.parallel.expert_load(reset=True)
        with _repeatable():
            # A rank that has run out of sequences goes on, since the others need its experts.
            loss, auxiliary = self._backward([mine[at : at + size] for at in range(0, self._share, size)], count)
            # An expert's gradient is the sum over all ranks already.
            dense = [weight.grad for weight, experts in self._trained.values() if experts is None]
            for tensor in (loss, *(gradient for gradient in dense if gradient is not None)):
                self._summed(tensor)
            norm = float(moe_runtime.clip_grad_norm_(self._model, _MAX_GRADIENT_NORM))
        for layer in self._layers:
            layer.check()
        if not math.isfinite(float(loss) + norm):
            raise RuntimeError(
                f"step {step} has a loss of {float(loss):.4g} and a gradient norm of {norm:.4g}, so it was not taken; "
                f"{_ADVICE}"
            )
        rate = settings.learning_rate_at(step)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._model.zero_grad()
        for bias, module in self._biases.values():
            balance.update_bias(bias, module.parallel.expert_load())
        self._advance_to(step)
        entry = {"step": step, "loss": float(loss), "gradient_norm": norm, "learning_rate": rate, "tokens": count}
        return entry | ({"aux_loss": float(self._summed(auxiliary))} if self._loss_weight else {})

    @torch.no_grad()
    def check(self, batch: list[Sequence]) -> None:
        """Raises if the last step has ruined the model. Otherwise only the next step would show it, after a save."""
        loss = self._total_loss(batch[self._rank :: self._ranks][: self._settings.micro_batch_size])
        for layer in self._layers:
            layer.check()
        state = {f"{kind}/{name}": tensor for name in self._trained for kind, tensor in self._tensors_of(name).items()}
        if ruined := first_not_finite(state | {"the loss": loss}):
            raise RuntimeError(f"after step {self._done}, {ruined} is not finite, so it was not saved; {_ADVICE}")

    @torch.no_grad()
    def evaluate(self, sequences: list[Sequence]) -> float:
        """The mean loss over all counted tokens, without dropout. It leaves the random state as it was."""
        mine, size = sequences[self._rank :: self._ranks], min(self._settings.micro_batch_size, self._share)
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        self._model.eval()
        try:
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []), _repeatable():
                for start in range(0, math.ceil(len(sequences) / self._ranks), size):  # as often on every rank
                    total += self._total_loss(mine[start : start + size])
        finally:
            self._model.train()
        self._summed(total)
        for layer in self._layers:
            layer.check()
        return float(total) / _counted(sequences)

    def _advance_to(self, step: int) -> None:
        self._done = step
        for layer in self._layers:
            layer.refresh_weights()

    def _tensors_of(self, name: str) -> dict[str, Tensor]:
        weight, _ = self._trained[name]
        return {"weights": weight, **{kind: self._optimizer.state[weight][kind] for kind in _MOMENTS}}

    def _state(self, names: Iterable[str]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name in names:
            for kind, tensor in self._tensors_of(name).items():
                state |= tensors.entries(kind, name, tensor, self._trained[name][1])
        return state

    def _bias_state(self) -> dict[str, Tensor]:
        return {f"weights/{name}": bias.detach() for name, (bias, _) in self._biases.items()}

    def save(self, folder: Path) -> dict[str, Place]:
        """Writes this rank's experts, and its share of the weights that all ranks have. Returns where they are."""
        names, written = [], [0] * self._ranks
        for name, (weight, experts) in self._trained.items():
            writer = self._rank
            if experts is None:
                written[writer := written.index(min(written))] += weight.numel()
            if writer == self._rank:
                names.append(name)
        return tensors.save(self._state(names) | ({} if self._rank else self._bias_state()), folder, self._rank)

    def load(self, folder: Path, step: int) -> None:
        """Goes on from the checkpoint that any number of ranks saved after `step`."""
        tensors.load(self._state(self._trained) | self._bias_state(), folder)
        for state in self._optimizer.state.values():
            state["step"].fill_(step)
        self._advance_to(step)
