"""A layer's call as operators, for autograd and torch.compile.

An operator takes no module, so it finds its layer by a handle. That is a tensor on the host: a number would make
the compiler specialise a block's graph for each layer.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from moe_kernels.operators import define, only_needed
from moe_runtime.autograd.rows import Target, gradient_dtype
from moe_runtime.torch_guards import is_tracked
from moe_scheduling.kept import Kept, KeptSizes

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()

_INPUTS = "Tensor x, Tensor ids, Tensor router_weights, Tensor? shared_weights"
_MASTERS = "Tensor? gate_up, Tensor? down"


def new_handle(layer: Any) -> Tensor:
    _layers[number := next(_numbers)] = layer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def _define(name: str, arguments: str, results: str, run: Any, fake: Any, autograd: Any = None) -> Any:
    # The compiler's own CUDA graphs leave these out: they may wait for the host, and they own the workspace.
    return define(name, f"(Tensor handle, {arguments}) -> {results}", run, fake, autograd, [torch.Tag.cudagraph_unsafe])


def _hold_layer(ctx: Any, handle: Tensor) -> None:
    """A graph may outlive every other reference to its layer. While tracing, the handle has no value."""
    ctx.layer = _layers[int(handle)] if type(handle) is Tensor else None


def _serve(handle: Tensor, *arguments: Any) -> Tensor:
    """Keeps nothing but its inputs. Its backward pass repeats the dispatch and the first GEMM."""
    return _layers[int(handle)]._run(arguments[:4], arguments[6], arguments[4:6])[0]


def _fake_serve(handle: Tensor, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _repeat(handle: Tensor, gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    layer, top_k = _layers[int(handle)], inputs[1].shape[1]
    of_x, of_slots = layer._run_backward(gradient, layer._repeat(inputs), (), True, [None, None])
    of_shared = of_slots[:, top_k : top_k + layer._config.shared].sum(1)
    return of_x, of_slots[:, :top_k].clone(memory_format=torch.contiguous_format), of_shared


def _fake_repeat(handle: Tensor, gradient: Tensor, x: Tensor, ids: Tensor, *others: Any) -> tuple[Tensor, ...]:
    floats = (x.new_empty(shape, dtype=torch.float32) for shape in (ids.shape, ids.shape[:1]))
    return gradient.new_empty(gradient.shape), *floats


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _hold_layer(ctx, inputs[0])
    ctx.save_for_backward(*inputs[:5])


def _differentiate_served(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    handle, *inputs = ctx.saved_tensors
    of_x, of_weights, of_shared = _experts_backward(handle, gradient, *inputs)
    return only_needed(ctx, None, of_x, None, of_weights, of_shared, None, None, None)


_experts = _define(
    "experts",
    f"{_INPUTS}, {_MASTERS}, str? layout",
    "Tensor",
    _serve,
    _fake_serve,
    (_save_inputs, _differentiate_served),
)
_experts_backward = _define(
    "experts_backward", f"Tensor gradient, {_INPUTS}", "(Tensor, Tensor, Tensor)", _repeat, _fake_repeat
)


def _keep(handle: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The output and `Kept.pack()`. `peers` is the group's size or 0, and `anchor` is `Masters.anchor`."""
    out, kept = _layers[int(handle)]._run(arguments[:4], arguments[6], arguments[4:6], keeps=True)
    return out, *kept.pack()


def _fake_keep(handle: Tensor, x: Tensor, ids: Tensor, *others: Any) -> tuple[Tensor, ...]:
    down, peers = others[3], others[5]
    if peers:
        nbytes: Any = torch.library.get_ctx().new_dynamic_size()
    else:
        nbytes = KeptSizes(x.shape[0], ids.shape[-1], ids.numel(), *down.shape).nbytes()
    return x.new_empty(x.shape), x.new_empty(nbytes, dtype=torch.uint8), handle.new_empty(Kept.header_length(peers))


def _empty_for_masters(masters: tuple[Tensor, ...], wanted: list[bool], adds: bool) -> list[Tensor]:
    pairs = zip(masters, wanted, strict=True)
    return [m.new_empty(m.shape if on and not adds else 0, dtype=gradient_dtype(m)) for m, on in pairs]


def _use_kept(handle: Tensor, gradient: Tensor, block: Tensor, header: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """The gradients of x, the router weights and the masters. `wanted` is for x and the masters."""
    layer, masters, (top_k, (wants_x, *wanted), adds) = _layers[int(handle)], others[:2], others[2:]
    of_masters = _empty_for_masters(masters, wanted, adds)
    outs = layer._masters.gradient_buffers(block.device) if adds else of_masters
    targets = [Target(out, adds) if on else None for out, on in zip(outs, wanted, strict=True)]
    of_x, of_slots = layer._run_backward(gradient, Kept.unpack(block, header), masters, wants_x, targets)
    return of_x, of_slots[:, :top_k].contiguous(), *of_masters


def _fake_use_kept(handle: Tensor, gradient: Tensor, block: Tensor, header: Tensor, *others: Any) -> tuple[Tensor, ...]:
    top_k, wanted, adds = others[2:]
    of_weights = gradient.new_empty((gradient.shape[0], top_k), dtype=torch.float32)
    return gradient.new_empty(gradient.shape), of_weights, *_empty_for_masters(others[:2], wanted[1:], adds)


def _save_kept(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _hold_layer(ctx, inputs[0])
    ctx.set_materialize_grads(False)  # or the block would get a gradient of its own size
    ctx.save_for_backward(inputs[0], *output[1:], *inputs[5:7])
    ctx.shape, ctx.dtype, ctx.top_k = inputs[1].shape, inputs[1].dtype, inputs[2].shape[-1]
    ctx.adds = inputs[9] is not None


def _differentiate_kept(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs, (handle, block, *saved) = ctx.needs_input_grad, ctx.saved_tensors
    if gradient is None:  # the peers wait for this rank all the same
        gradient = block.new_zeros(ctx.shape, dtype=ctx.dtype)
    wanted = [needs[1], needs[5], needs[6]]
    of_x, of_weights, *of_masters = _trained_backward(handle, gradient, block, *saved, ctx.top_k, wanted, ctx.adds)
    of_anchor = of_weights[:1].sum() if ctx.adds and not (needs[1] or needs[3]) else None
    of_masters = [None, None] if ctx.adds else of_masters
    return only_needed(ctx, None, of_x, None, of_weights, None, *of_masters, None, None, of_anchor)


_trained = _define(
    "trained_experts",
    f"{_INPUTS}, {_MASTERS}, str? layout, int peers, Tensor? anchor",
    "(Tensor, Tensor, Tensor)",
    _keep,
    _fake_keep,
    (_save_kept, _differentiate_kept),
)
_trained_backward = _define(
    "trained_experts_backward",
    f"Tensor gradient, Tensor block, Tensor header, {_MASTERS}, SymInt top_k, bool[] wanted, bool adds",
    "(Tensor, Tensor, Tensor, Tensor)",
    _use_kept,
    _fake_use_kept,
)


def call_layer(layer: Any, inputs: tuple[Any, ...], layout: Any) -> Tensor:
    """`inputs` are x, the ids, the router weights and the shared expert's weights."""
    masters = layer._local_masters()
    tensors = [t for t in (*inputs, *masters) if isinstance(t, Tensor)]
    keeps = layer.trainable and is_tracked(*tensors)
    fits = all(isinstance(t, Tensor) for t in inputs[:3]) and isinstance(inputs[3], Tensor | None)
    if not (fits and isinstance(layout, str | None)) or any(t.is_meta for t in tensors):
        return layer._run(inputs, layout, masters, keeps)[0]  # says what is wrong, to the peers too
    if not keeps:
        return _experts(layer._handle, *inputs, *masters, layout)
    return _trained(layer._handle, *inputs, *masters, layout, layer._transport.peers, layer._masters.anchor)[0]


class _Finished(torch.autograd.Function):
    """Takes an operator's arguments, with the results of its work, which is done already, in place of the layout."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out, kept = arguments[7]
        ctx.keeps = kept is not None
        results: Any = (out, *kept.pack()) if ctx.keeps else out
        (_save_kept if ctx.keeps else _save_inputs)(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (_differentiate_kept if ctx.keeps else _differentiate_served)(ctx, *gradients)


def track(layer: Any, inputs: tuple[Any, ...], masters: tuple[Any, ...], results: tuple[Tensor, Kept | None]) -> Tensor:
    """The output of a call that ran outside the operators, with the backward pass that they would have given it."""
    arguments = layer._handle, *inputs, *masters, results
    if results[1] is None:
        return _Finished.apply(*arguments)
    return _Finished.apply(*arguments, layer._transport.peers, layer._masters.anchor)[0]
