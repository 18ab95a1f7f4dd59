"""Dispatch and combine by DeepEP's `Buffer` in normal mode, and what its other modes share with that.

DeepEP gets our addresses as its expert ids. So the number of experts need not be a multiple of the number of ranks,
and a replica is just one more expert.
"""

import importlib
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.ep_group import EPGroup
from moe_dispatch.interface import Arrived, Dispatcher, ExpertRows, Outgoing, Setup
from moe_dispatch.steps import Header, Says, StepCheck
from moe_kernels.backend import group_kernels_for
from moe_kernels.formats import Quantized
from moe_scheduling.config import LayerConfig

Limit = tuple[str, object, bool, str]  # a setting's name, its value, whether that is allowed, and the allowed values
NODE_RANKS = 8
_RANKS = (2, 4, 8, 16, 24, 32, 64, 128, 144, 160)  # that DeepEP has a configuration for


def deep_ep() -> ModuleType:
    try:
        return importlib.import_module("deep_ep")
    except ImportError as error:
        raise ImportError(
            f"the deepep dispatchers need the package deep_ep ({error}); run `pip install 'moe-runtime[deepep]'`, "
            "or build DeepEP from its source. PyPI's deep-ep is not a working copy"
        ) from error


def require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"the experts are on {device}; DeepEP needs them on a GPU")


def merge_repeats(addresses: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Where a token names an expert twice, its first such slot gets the sum of the weights and the others get -1."""
    same = addresses[:, :, None] == addresses[:, None, :]
    return addresses.masked_fill(same.tril(-1).any(2), -1), weights[:, None, :].where(same, 0).sum(2)


def not_empty(outgoing: Outgoing) -> Outgoing:
    """DeepEP takes the null pointer of an empty tensor for a missing one. So an idle rank sends one unrouted token."""
    if len(outgoing.x):
        return outgoing
    x, addresses, weights = (t.new_zeros(1, t.shape[1]) for t in (outgoing.x, outgoing.addresses, outgoing.weights))
    return replace(outgoing, x=x, addresses=addresses.fill_(-1), weights=weights)


@dataclass
class DeepEPHandle:
    outgoing: Outgoing
    arrived: Any
    handle: Any  # DeepEP's
    event: Any  # of the step that is under way, if that is overlapped
    combined: Any = None
    slot_values: Tensor | None = None


class DeepEPBase(Dispatcher):
    _compares_tags = True
    buffer_names: tuple[str, ...] = ("Buffer",)  # of DeepEP's class, in the releases that have one
    releases = "DeepEP 2.5 has dropped it, so use 'deepep-elastic' or an earlier release"
    has_nodes_of_eight = True  # DeepEP does not ask where the ranks are
    least_nccl: tuple[int, ...] = ()

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        require_gpu(setup.device)
        self._deep_ep, self._kernels = deep_ep(), group_kernels_for(setup.device)
        self._ep_group = EPGroup.of(setup.group, setup.timeout)
        self._communicator = self._ep_group.communicator
        self._communicator.check_device(setup.device)
        self._steps = StepCheck(self._ep_group, setup.device)
        self._experts = self._communicator.size * setup.experts_per_rank
        self._id_type = getattr(self._deep_ep, "topk_idx_t", torch.int64)
        self._buffer = self._ep_group.shared((type(self), setup.device, *self._buffer_sizes()), self._checked_buffer)

    @classmethod
    def limits(cls, config: LayerConfig, ranks: int, experts_per_rank: int, trainable: bool) -> list[Limit]:
        return [
            ("batch_invariant", config.batch_invariant, not config.batch_invariant, "False"),
            ("hidden", config.hidden, config.hidden % 256 == 0, "a multiple of 256"),
            ("top_k, with a shared expert's pieces,", config.slots, config.slots <= 32, "at most 32"),
        ]

    @classmethod
    def buffer_limits(cls, module: Any, config: LayerConfig, ranks: int, experts_per_rank: int) -> list[Limit]:
        """Those that need the package."""
        return []

    @classmethod
    def buffer_class(cls, module: Any) -> Any:
        return next((getattr(module, name) for name in cls.buffer_names if hasattr(module, name)), None)

    @classmethod
    def needs_rdma(cls, ranks: int) -> str | None:
        """When it needs an RDMA card, if it does."""
        return f"for more than {NODE_RANKS} ranks" if ranks > NODE_RANKS else None

    def finish_dispatch(self, handle: DeepEPHandle) -> Arrived | ExpertRows:
        self._wait(handle)
        return handle.arrived

    def finish_combine(self, handle: DeepEPHandle, out: Tensor) -> Tensor | None:
        self._wait(handle)
        out.copy_(handle.combined[: len(out)])
        return None if handle.slot_values is None else handle.slot_values[: len(out)]

    def _buffer_sizes(self) -> tuple[int, ...]:
        """Layers that agree in these share a buffer."""
        raise NotImplementedError

    def _new_buffer(self) -> Any:
        raise NotImplementedError

    def _checked_buffer(self) -> Any:
        if self.setup.device.type == "cuda" and (current := torch.cuda.current_device()) != self.setup.device.index:
            raise ValueError(f"the current GPU is {current}; DeepEP needs it to be the experts', {self.setup.device}")
        return self._new_buffer()

    def _wait(self, handle: DeepEPHandle) -> None:
        if handle.event is not None:
            handle.event.current_stream_wait()

    def _exchange_flags(self, outgoing: Outgoing) -> bool:
        """Exchanges the tag, `more` and `refused`, and returns whether any rank has further chunks.

        DeepEP carries no such flags, and its own waits end the process when they expire.
        """
        if torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory():
            raise RuntimeError(
                "torch.utils.deterministic.fill_uninitialized_memory is True; with DeepEP it must be False"
            )
        if not self.waits(outgoing.masked):
            return False
        header = Header(self._steps, outgoing._tag, outgoing, waits=True)
        header.raise_refusal()
        return header.any_rank(Says.MORE)

    def _quantized(self, outgoing: Outgoing) -> Quantized:
        tokens = outgoing._arena.quantized(outgoing.x.shape)
        self._kernels.quantize_scatter(outgoing.x, tokens)
        return tokens


class DeepEPDispatcher(DeepEPBase):
    """The host waits in every dispatch, for the number of tokens."""

    @classmethod
    def limits(cls, config: LayerConfig, ranks: int, experts_per_rank: int, trainable: bool) -> list[Limit]:
        hidden, experts, where = (8192, 64, " between nodes") if ranks > NODE_RANKS else (16384, 128, "")
        return [
            *super().limits(config, ranks, experts_per_rank, trainable),
            ("hidden", config.hidden, config.hidden < hidden, f"under {hidden}{where}"),
            ("the group's size", ranks, ranks in _RANKS, f"one of {_RANKS}"),
            (
                "the number of experts on a rank",
                experts_per_rank,
                experts_per_rank <= experts,
                f"at most {experts}{where}",
            ),
        ]

    def waits(self, masked: bool) -> bool:
        return True

    def start_dispatch(self, outgoing: Outgoing) -> DeepEPHandle:
        more, outgoing = self._exchange_flags(outgoing), not_empty(outgoing)
        ids = outgoing.addresses.to(self._id_type)
        per_rank, per_node, per_expert, goes, _ = self._buffer.get_dispatch_layout(ids, self._experts)
        tokens, local_ids, weights, counts, handle, event = self._buffer.dispatch(
            self._quantized(outgoing),
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=goes,
            num_tokens_per_expert=per_expert,
            topk_idx=ids,
            topk_weights=outgoing.weights,
            async_finish=outgoing.overlapped,
        )
        arrived = Arrived(tokens=tokens, ids=local_ids, weights=weights, rows=sum(counts), more=more)
        return DeepEPHandle(outgoing, arrived, handle, event if outgoing.overlapped else None)

    def start_combine(self, handle: DeepEPHandle, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        sums, overlapped = handle.outgoing.empty((len(positions), y.shape[1]), y.dtype), handle.outgoing.overlapped
        self._kernels.sum_rows(y, positions, sums)
        handle.combined, handle.slot_values, event = self._buffer.combine(
            sums, handle.handle, topk_weights=slot_values, async_finish=overlapped
        )
        handle.event = event if overlapped else None

    def _buffer_sizes(self) -> tuple[int, ...]:
        kind, ranks, row_bytes = self._deep_ep.Buffer, self._communicator.size, 2 * self.setup.hidden
        configs = kind.get_dispatch_config(ranks), kind.get_combine_config(ranks)
        nvlink = max(config.get_nvl_buffer_size_hint(row_bytes, ranks) for config in configs)
        if ranks <= NODE_RANKS:  # a build without NVSHMEM raises when asked for the RDMA size
            return nvlink, 0
        return nvlink, max(config.get_rdma_buffer_size_hint(row_bytes, ranks) for config in configs)

    def _new_buffer(self) -> Any:
        return self._deep_ep.Buffer(self.setup.group, *self._buffer_sizes())
