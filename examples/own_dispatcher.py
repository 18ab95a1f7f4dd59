"""A transport of your own: torchrun --nproc-per-node 2 examples/own_dispatcher.py

It shows every token to every rank, and sums the results with an all-reduce. That is wasteful, but short.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from moe_dispatch import Arrived, Dispatcher, Outgoing, PeerError, Setup
from moe_kernels import quantize
from moe_runtime import Experts


class AllGatherDispatcher(Dispatcher):
    def __init__(self, setup: Setup) -> None:
        if setup.batch_invariant:
            raise ValueError("batch_invariant is True; with AllGatherDispatcher it must be False")
        super().__init__(setup)

    def waits(self, masked: bool) -> bool:
        return True

    def _gather(self, own: Tensor, rows: int) -> Tensor:
        parts = [own.new_empty(rows, own.shape[1]) for _ in range(self.setup.group.size())]
        dist.all_gather(parts, pad(own, (0, 0, 0, rows - len(own)), value=-1), self.setup.group)
        return torch.cat(parts)

    def start_dispatch(self, outgoing: Outgoing) -> SimpleNamespace:
        facts = outgoing.addresses.new_tensor([[len(outgoing.x), outgoing.more, outgoing.refused]])
        counts, more, refused = self._gather(facts, 1).T.tolist()
        if any(refused):
            raise PeerError(f"rank {refused.index(1)} refused its input")
        rows, rank, each = max(counts), self.setup.group.rank(), self.setup.experts_per_rank
        values, scales = quantize(outgoing.x)
        tokens = self._gather(values.view(torch.int8), rows).view(values.dtype), self._gather(scales, rows)
        ids = self._gather(outgoing.addresses, rows) - rank * each
        ids = ids.where((ids >= 0) & (ids < each), -1)
        weights = self._gather(outgoing.weights, rows)
        arrived = Arrived(tokens=tokens, ids=ids, weights=weights, rows=int((ids >= 0).sum()), more=any(more))
        return SimpleNamespace(arrived=arrived, own=slice(rank * rows, rank * rows + len(outgoing.x)))

    def finish_dispatch(self, handle: SimpleNamespace) -> Arrived:
        return handle.arrived

    def start_combine(self, handle: SimpleNamespace, y: Tensor, positions: Any, slot_values: Tensor | None) -> None:
        handle.sums = pad(y, (0, 0, 0, 1))[positions].sum(1, dtype=torch.float32)  # position -1 is the row of zeros
        handle.values = slot_values
        summed = [part for part in (handle.sums, slot_values) if part is not None]
        handle.works = [dist.all_reduce(part, group=self.setup.group, async_op=True) for part in summed]

    def finish_combine(self, handle: SimpleNamespace, out: Tensor) -> Tensor | None:
        for work in handle.works:
            work.wait()
        out.copy_(handle.sums[handle.own])
        return None if handle.values is None else handle.values[handle.own]


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    weights = torch.randn(8, 256, 256) / 16, torch.randn(8, 256, 128) / 11
    experts = Experts.from_weights(*weights, dist.group.WORLD, top_k=2, dispatcher=AllGatherDispatcher)
    scores, ids = torch.randn(10 + dist.get_rank(), 8).topk(2)
    y = experts(torch.randn(len(ids), 256), ids, scores.softmax(1))
    print(f"rank {dist.get_rank()} over {experts.dispatcher}: {list(y.shape)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
