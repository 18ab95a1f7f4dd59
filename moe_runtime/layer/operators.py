"""A layer's call as operators, for autograd and torch.compile. Each finds its `Runner` by a handle."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.checks import is_tracked
from moe_kernels.operators import define, only_needed
from moe_runtime.layer.runner import Runner, runner_of
from moe_runtime.layer.store import NAMES, MasterTensors
from moe_runtime.mlp.backward import GradientTarget, gradient_dtype
from moe_runtime.mlp.pipeline import Batch
from moe_runtime.mlp.saved import SavedActivations, SavedSizes

_INPUTS = "Tensor x, Tensor ids, Tensor router_weights, Tensor? shared_weights"
_MASTERS = "Tensor? gate_up, Tensor? down, Tensor? gate_up_bias, Tensor? down_bias"


class _Arguments(NamedTuple):
    """Of the two forward operators, or something for each of them. The serving one lacks the last two."""

    handle: Any = None
    x: Any = None
    ids: Any = None
    router_weights: Any = None
    shared_weights: Any = None
    gate_up: Any = None
    down: Any = None
    gate_up_bias: Any = None
    down_bias: Any = None
    layout: Any = None
    ranks: Any = None  # the group's size, or 0
    anchor: Any = None  # `Masters.anchor`

    @property
    def masters(self) -> MasterTensors:
        return self.gate_up, self.down, self.gate_up_bias, self.down_bias


def _define(name: str, arguments: str, results: str, run: Any, fake: Any, autograd: Any = None) -> Any:
    # The compiler's own CUDA graphs leave these out: they may wait for the host, and they own the workspace.
    return define(name, f"(Tensor handle, {arguments}) -> {results}", run, fake, autograd, [torch.Tag.cudagraph_unsafe])


def _hold_runner(ctx: Any, handle: Tensor) -> None:
    """A graph may outlive every other reference to its layer. While tracing, the handle has no value."""
    ctx.runner = runner_of(handle) if type(handle) is Tensor else None


def _run(runner: Runner, given: _Arguments, saves: bool) -> tuple[Tensor, Any]:
    masked = runner.is_masked(given.layout) and not saves
    batch = Batch(given.x, given.ids, given.router_weights, given.shared_weights, masked=masked, saves=saves)
    masters = given.masters
    runner.store.before_forward(masters)
    results = runner.run(batch, masters)
    runner.store.check()  # after the exchange, for which the other ranks are waiting
    return results


# A call that saves nothing but its inputs. Its backward pass repeats the dispatch and the first GEMM.


def _serve(*arguments: Any) -> Tensor:
    given = _Arguments(*arguments)
    return _run(runner_of(given.handle), given, saves=False)[0]


def _fake_serve(handle: Tensor, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _recompute(
    handle: Tensor, grad_output: Tensor, x: Tensor, ids: Tensor, router_weights: Tensor, shared_weights: Tensor | None
) -> tuple[Tensor, ...]:
    runner, top_k = runner_of(handle), ids.shape[1]
    saved = runner.recompute_saved(Batch(x, ids, router_weights, shared_weights))
    grad_x, grad_slots = runner.backward(grad_output, saved)
    grad_shared = grad_slots[:, top_k : top_k + runner.config.shared].sum(1)
    return grad_x, grad_slots[:, :top_k].clone(memory_format=torch.contiguous_format), grad_shared


def _fake_recompute(handle: Tensor, grad_output: Tensor, x: Tensor, ids: Tensor, *others: Any) -> tuple[Tensor, ...]:
    floats = (x.new_empty(shape, dtype=torch.float32) for shape in (ids.shape, ids.shape[:1]))
    return grad_output.new_empty(grad_output.shape), *floats


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    given = _Arguments(*inputs)
    _hold_runner(ctx, given.handle)
    ctx.save_for_backward(given.handle, given.x, given.ids, given.router_weights, given.shared_weights)


def _differentiate_served(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    handle, *inputs = ctx.saved_tensors
    grad_x, grad_weights, grad_shared = _experts_backward(handle, grad_output, *inputs)
    gradients = _Arguments(x=grad_x, router_weights=grad_weights, shared_weights=grad_shared)
    return only_needed(ctx, *gradients[: len(ctx.needs_input_grad)])


_experts = _define(
    "experts",
    f"{_INPUTS}, {_MASTERS}, str? layout",
    "Tensor",
    _serve,
    _fake_serve,
    (_save_inputs, _differentiate_served),
)
_experts_backward = _define(
    "experts_backward", f"Tensor gradient, {_INPUTS}", "(Tensor, Tensor, Tensor)", _recompute, _fake_recompute
)


# A trainable layer's call. It returns its output and `SavedActivations.pack()`.


def _train(*arguments: Any) -> tuple[Tensor, ...]:
    given = _Arguments(*arguments)
    out, saved = _run(runner_of(given.handle), given, saves=True)
    return out, *saved.pack()


def _fake_train(*arguments: Any) -> tuple[Tensor, ...]:
    given = _Arguments(*arguments)
    x, ids = given.x, given.ids
    if given.ranks:
        nbytes: Any = torch.library.get_ctx().new_dynamic_size()
    else:
        experts, hidden, intermediate = given.down.shape
        halves = given.gate_up.shape[1] // intermediate
        nbytes = SavedSizes(x.shape[0], ids.shape[-1], ids.numel(), experts, hidden, intermediate, halves).nbytes()
    header = given.handle.new_empty(SavedActivations.header_length(given.ranks))
    return x.new_empty(x.shape), x.new_empty(nbytes, dtype=torch.uint8), header


def _new_master_gradients(masters: MasterTensors, wanted: list[bool], accumulate: bool) -> list[Tensor]:
    """An operator returns an empty tensor for one that is not wanted, or that goes to a buffer."""
    dtypes = gradient_dtype(masters[0]), gradient_dtype(masters[1]), torch.float32, torch.float32
    return [
        masters[0].new_empty(master.shape if on and not accumulate else 0, dtype=dtype)
        for master, on, dtype in zip(masters, wanted, dtypes, strict=True)
    ]


def _use_saved(
    handle: Tensor,
    grad_output: Tensor,
    block: Tensor,
    header: Tensor,
    top_k: int,
    wanted: list[bool],
    accumulate: bool,
    *masters: Any,
) -> tuple[Tensor, ...]:
    """The gradients of x, the router weights and the masters. `wanted` is for x and the masters."""
    runner: Any = runner_of(handle)
    wants_x, *wants_masters = wanted
    grad_masters = _new_master_gradients(masters, wants_masters, accumulate)
    outs = runner.store.gradient_buffers(block.device) if accumulate else grad_masters
    targets = [GradientTarget(out, accumulate) if on else None for out, on in zip(outs, wants_masters, strict=True)]
    grad_x, grad_slots = runner.backward(grad_output, SavedActivations.unpack(block, header), masters, wants_x, targets)
    return grad_x, grad_slots[:, :top_k].contiguous(), *grad_masters


def _fake_use_saved(
    handle: Tensor,
    grad_output: Tensor,
    block: Tensor,
    header: Tensor,
    top_k: int,
    wanted: list[bool],
    accumulate: bool,
    *masters: Any,
) -> tuple[Tensor, ...]:
    grad_weights = grad_output.new_empty((grad_output.shape[0], top_k), dtype=torch.float32)
    grad_masters = _new_master_gradients(masters, wanted[1:], accumulate)
    return grad_output.new_empty(grad_output.shape), grad_weights, *grad_masters


def _save_activations(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    given, (_, block, header) = _Arguments(*inputs), output
    _hold_runner(ctx, given.handle)
    ctx.set_materialize_grads(False)  # or the block would get a gradient of its own size
    ctx.save_for_backward(given.handle, block, header, *given.masters)
    ctx.shape, ctx.dtype, ctx.top_k = given.x.shape, given.x.dtype, given.ids.shape[-1]
    ctx.accumulate = given.anchor is not None


def _differentiate_trained(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs, (handle, block, header, *masters) = _Arguments(*ctx.needs_input_grad), ctx.saved_tensors
    if grad_output is None:  # the other ranks wait for this one all the same
        grad_output = block.new_zeros(ctx.shape, dtype=ctx.dtype)
    grad_x, grad_weights, *grad_masters = _trained_backward(
        handle, grad_output, block, header, ctx.top_k, [needs.x, *needs.masters], ctx.accumulate, *masters
    )
    gradients = _Arguments(x=grad_x, router_weights=grad_weights)
    if not ctx.accumulate:
        gradients = gradients._replace(**dict(zip(NAMES, grad_masters, strict=True)))
    elif not (needs.x or needs.router_weights):
        gradients = gradients._replace(anchor=grad_weights[:1].sum())
    return only_needed(ctx, *gradients)


_trained = _define(
    "trained_experts",
    f"{_INPUTS}, {_MASTERS}, str? layout, int ranks, Tensor? anchor",
    "(Tensor, Tensor, Tensor)",
    _train,
    _fake_train,
    (_save_activations, _differentiate_trained),
)
_trained_backward = _define(
    "trained_experts_backward",
    f"Tensor gradient, Tensor block, Tensor header, SymInt top_k, bool[] wanted, bool accumulate, {_MASTERS}",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _use_saved,
    _fake_use_saved,
)


def call_operator(runner: Any, inputs: tuple[Any, ...], masters: MasterTensors, layout: Any) -> Tensor:
    """`inputs` are x, the ids, the router weights and the shared expert's weights."""
    *required, shared_weights = inputs
    tensors = [t for t in (*inputs, *masters) if isinstance(t, Tensor)]
    saves = runner.store.trainable and is_tracked(*tensors)
    fits = all(isinstance(t, Tensor) for t in required) and isinstance(shared_weights, Tensor | None)
    if not (fits and isinstance(layout, str | None)) or any(t.is_meta for t in tensors):
        given = _Arguments._make((None, *inputs, *masters, layout, None, None))
        return _run(runner, given, saves)[0]  # tells all ranks what is wrong
    if not saves:
        return _experts(runner.handle, *inputs, *masters, layout)
    return _trained(runner.handle, *inputs, *masters, layout, runner.sharding.ranks, runner.store.anchor)[0]


class _Finished(torch.autograd.Function):
    """Takes an operator's arguments, with the results of its work, which is done already, in place of the layout."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        out, saved = _Arguments(*arguments).layout
        ctx.saves = saved is not None
        results: Any = (out, *saved.pack()) if ctx.saves else out
        (_save_activations if ctx.saves else _save_inputs)(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (_differentiate_trained if ctx.saves else _differentiate_served)(ctx, *gradients)


def attach_backward(
    runner: Any, batch: Batch, masters: MasterTensors, out: Tensor, saved: SavedActivations | None
) -> Tensor:
    """The output of a call that ran outside the operators, with the backward pass that they would have given it."""
    arguments = runner.handle, batch.x, batch.ids, batch.weights, batch.shared_weights, *masters, (out, saved)
    if saved is None:
        return _Finished.apply(*arguments)
    return _Finished.apply(*arguments, runner.sharding.ranks, runner.store.anchor)[0]
