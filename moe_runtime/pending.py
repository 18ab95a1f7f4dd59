"""A call in three parts, between which the caller's own work hides the time that tokens and replies travel."""

from typing import Any

import torch
from torch import Tensor

from moe_dispatch.courier import Batch
from moe_runtime.autograd.layer_operators import track
from moe_runtime.calls import ExpertCalls, Results
from moe_runtime.torch_guards import is_tracked


class PendingCall:
    """What `Experts.start` returns. All ranks take its steps in the same order, on the stream that they began on."""

    def __init__(self, layer: ExpertCalls, inputs: tuple[Any, ...], layout: str | None) -> None:
        if layer.trainable and layer._forward_pre_hooks:
            raise RuntimeError("the layer has a forward hook, as from FSDP, which start() would skip; call the layer")
        masters = layer._local_masters()
        self._arguments = (layer, inputs, masters) if is_tracked(*inputs, *masters) else None
        keeps = layer.trainable and self._arguments is not None
        batch = Batch(inputs[0], inputs[1], inputs[2], layer._is_masked(layout, keeps), shared_weights=inputs[3])
        batch.keeps, batch.overlapped = keeps, True
        self._steps, self._device = layer._steps(batch, masters), layer._device
        self._stream, self._computed = self._current_stream(), False
        self._out: Tensor | None = None
        self._error: Exception | None = None
        self._advance()

    def compute(self) -> None:
        """Waits for the tokens that come here, runs this rank's experts and sends the replies on their way."""
        if not self._computed:
            self._advance()
            self._computed = True

    def finish(self) -> Tensor:
        """The call's output. It does what `compute` does first, if that has not been called."""
        while self._out is None:
            self._advance()
            if self._error:
                raise self._error
        return self._out

    def _current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    def _advance(self) -> None:
        """An error waits for `finish`, so that this rank goes on with the calls that its peers have in flight."""
        if self._out is not None or self._error:
            return
        if self._current_stream() != self._stream:
            raise RuntimeError(f"the current stream is {self._current_stream()}; the call began on {self._stream}")
        try:
            with torch.no_grad():
                next(self._steps)
        except StopIteration as end:
            self._out = self._output(end.value)
        except Exception as error:
            self._error = error

    def _output(self, results: Results) -> Tensor:
        if self._arguments is None:
            return results[0]
        with torch.enable_grad():
            return track(*self._arguments, results)
