"""A stand-in for `deep_ep` over gloo, for the modes that need hardware which no test has.

Every call is bound to the signature in the real package's source, which also supplies the defaults and the number of
results. The assertions are conditions that DeepEP's kernels place on their inputs. It shows that the adapters ask for
the right things; it cannot show that DeepEP answers as it does here.
"""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from moe_kernels import quantize

FP8 = torch.float8_e4m3fn


def real_classes(folder):
    trees = (ast.parse(path.read_text()) for path in Path(folder).rglob("*.py"))
    found = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    return {kind.name: {f.name: f for f in kind.body if isinstance(f, ast.FunctionDef)} for kind in found}


def _checked(function, real):
    """`function` takes the instance and a namespace of all arguments."""
    names = [argument.arg for argument in real.args.args if argument.arg != "self"]
    defaults = [inspect.Parameter.empty] * len(names) + [ast.literal_eval(value) for value in real.args.defaults]
    pairs = zip(names, defaults[len(defaults) - len(names) :], strict=True)
    signature = inspect.Signature([inspect.Parameter(name, 1, default=default) for name, default in pairs])

    def call(*args, **kwargs):
        own = args[: len(real.args.args) - len(names)]
        bound = signature.bind(*args[len(own) :], **kwargs)
        bound.apply_defaults()
        result = function(*own, SimpleNamespace(**bound.arguments))
        assert not isinstance(result, tuple) or len(result) == len(real.returns.slice.elts)
        return result

    return call


def _gathered(group, *tensors):
    """For each tensor, all ranks' rows. Then which of them are this rank's."""
    assert len(tensors[0])
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, [t.view(torch.uint8) if t.dtype == FP8 else t.clone() for t in tensors], group)
    first = sum(len(theirs[0]) for theirs in everyone[: group.rank()])
    joined = [torch.cat(parts) for parts in zip(*everyone, strict=True)]
    return *joined, slice(first, first + len(tensors[0]))


def _summed(group, rows, tokens, handle):
    total = torch.zeros(handle.total, rows.shape[1]).index_add_(0, tokens, rows.float())
    dist.all_reduce(total, group=group)
    return total[handle.own].to(rows.dtype)


def _late(*tensors):
    """Corrupts results until the function that it returns is called."""
    values = [t.clone() for t in tensors]
    for tensor in tensors:
        tensor.view(torch.uint8).fill_(255) if tensor.is_contiguous() and tensor.numel() else None
    return lambda: [t.copy_(value) for t, value in zip(tensors, values, strict=True)]


def _event(overlapped, *tensors):
    return SimpleNamespace(current_stream_wait=_late(*tensors) if overlapped else None)


def _local_ids(group, ids, experts, repeats):
    assert ids.dtype == torch.int64 and experts % group.size() == 0
    ordered, each = ids.sort(1).values, experts // group.size()
    assert repeats or not ((ordered.diff(dim=1) == 0) & (ordered[:, 1:] >= 0)).any()
    return (ids - group.rank() * each).where(ids // each == group.rank(), -1), each


def _contiguous(*tensors):
    assert all(tensor.is_contiguous() for tensor in tensors)


class Buffer:
    def __init__(self, a):
        self.group, self.a, self.dirty, self.unreceived = a.group, a, False, False

    def get_dispatch_config(a):
        return SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 1024, get_rdma_buffer_size_hint=None)

    get_combine_config = get_dispatch_config

    def get_low_latency_rdma_size_hint(a):
        return 4 * a.num_max_dispatch_tokens_per_rank * a.num_experts * (2 * a.hidden + a.hidden // 32)

    def get_dispatch_layout(self, a):
        return torch.zeros(self.group.size()), None, torch.zeros(a.num_experts), torch.zeros(0), None

    def dispatch(self, a):
        _contiguous(a.x[0], a.topk_idx, a.topk_weights)
        assert a.x[0].dtype == FP8 and a.topk_weights.dtype == torch.float32 and not self.unreceived
        values, scales, ids, weights, own = _gathered(self.group, *a.x, a.topk_idx, a.topk_weights)
        ids, each = _local_ids(self.group, ids, len(a.num_tokens_per_expert), repeats=True)
        here, self.dirty = (ids >= 0).any(1).nonzero()[:, 0], True
        tokens, counts = (values[here].view(FP8), scales[here]), ids[ids >= 0].bincount(minlength=each).tolist()
        handle = SimpleNamespace(total=len(ids), own=own, here=here)
        return tokens, ids[here], weights[here], counts, handle, _event(a.async_finish, *tokens)

    def combine(self, a):
        _contiguous(a.x)
        assert a.x.dtype == torch.bfloat16 and not self.unreceived
        x, weights = (
            t if t is None else _summed(self.group, t, a.handle.here, a.handle) for t in (a.x, a.topk_weights)
        )
        self.dirty = True
        return x, weights, _event(a.async_finish, x)

    def clean_low_latency_buffer(self, a):
        self.dirty = False

    def _hook(self, a, *tensors):
        assert self.a.low_latency_mode and not (self.dirty or self.unreceived or a.async_finish)
        if not a.return_recv_hook:
            return None
        restore, self.unreceived = _late(*tensors), True
        return lambda: (restore(), setattr(self, "unreceived", False))

    def low_latency_dispatch(self, a):
        _contiguous(a.x, a.topk_idx)
        capacity, hidden = a.num_max_dispatch_tokens_per_rank * self.group.size(), a.x.shape[1]
        assert a.x.dtype == torch.bfloat16 and a.use_fp8 and capacity % 4 == 0
        assert self.a.num_rdma_bytes >= a.num_max_dispatch_tokens_per_rank * hidden * a.num_experts
        x, ids, own = _gathered(self.group, a.x, a.topk_idx)
        ids, each = _local_ids(self.group, ids, a.num_experts, repeats=False)
        assert self.a.num_qps_per_rank >= each
        values = torch.full((each, capacity, hidden), torch.nan).to(FP8)
        scales = torch.full((each, hidden // 128, capacity), torch.nan).mT
        slots = [(ids == expert).nonzero().flip(0) for expert in range(each)]
        for expert, chosen in enumerate(slots):
            values[expert, : len(chosen)], scales[expert, : len(chosen)] = quantize(x[chosen[:, 0]])
        counts = torch.tensor([len(chosen) for chosen in slots], dtype=torch.int32)
        handle = SimpleNamespace(total=len(ids), own=own, slots=slots, shape=values.shape)
        return (values, scales), counts, handle, None, self._hook(a, values, counts)

    def low_latency_combine(self, a):
        _contiguous(a.x, a.topk_idx, a.topk_weights)
        assert a.x.shape == a.handle.shape and a.x.dtype == torch.bfloat16 and a.topk_idx.dtype == torch.int64
        (weights, _), slots = _gathered(self.group, a.topk_weights), torch.cat(a.handle.slots)
        rows = torch.cat([a.x[expert, : len(chosen)] for expert, chosen in enumerate(a.handle.slots)])
        out = _summed(self.group, rows * weights[slots[:, 0], slots[:, 1], None], slots[:, 0], a.handle).bfloat16()
        return out, None, self._hook(a, out)


class ElasticBuffer:
    def __init__(self, a):
        self.group, self.a = a.group, a

    def dispatch(self, a):
        _contiguous(a.x[0], a.topk_idx, a.topk_weights)
        assert len(a.x[0]) <= a.num_max_tokens_per_rank <= self.a.num_max_tokens_per_rank
        assert a.do_expand and a.expert_alignment == 1 and self.a.use_fp8_dispatch and self.a.hidden == a.x[0].shape[1]
        values, scales, ids, weights, own = _gathered(self.group, *a.x, a.topk_idx, a.topk_weights)
        ids, each = _local_ids(self.group, ids, a.num_experts, repeats=False)
        slots = torch.cat([(ids == expert).nonzero().flip(0) for expert in range(each)])
        capacity = self.group.size() * a.num_max_tokens_per_rank * min(each, ids.shape[1])
        rows = [values[slots[:, 0]], scales[slots[:, 0]], weights[slots[:, 0], slots[:, 1]]]
        if not a.do_cpu_sync:
            rows = [torch.cat([t, t.new_full((capacity - len(t), *t.shape[1:]), 127)]) for t in rows]
        handle = SimpleNamespace(total=len(ids), own=own, tokens=slots[:, 0], rows=len(rows[0]))
        handle.num_unaligned_recv_tokens_per_expert = ids[ids >= 0].bincount(minlength=each).int()
        return (rows[0].view(FP8), rows[1]), None, rows[2], handle, _event(a.async_with_compute_stream, *rows)

    def combine(self, a):
        _contiguous(a.x)
        assert len(a.x) == a.handle.rows and a.x.dtype == torch.bfloat16 and a.topk_weights is None
        out = _summed(self.group, a.x[: len(a.handle.tokens)], a.handle.tokens, a.handle)
        return out, None, _event(a.async_with_compute_stream, out)


def module(folder):
    real, kinds = real_classes(folder), {}
    for kind in (Buffer, ElasticBuffer):
        if methods := real.get(kind.__name__):
            own = {name: f for name, f in vars(kind).items() if name == "__init__" or not name.startswith("_")}
            checked = {name: _checked(f, methods[name]) for name, f in own.items()}
            kinds[kind.__name__] = type(kind.__name__, (kind,), {**checked, "num_sms": 20})
    return SimpleNamespace(**kinds)
