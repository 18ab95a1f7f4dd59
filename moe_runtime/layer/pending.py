"""A call in three parts, between which the caller's own work hides the time that tokens and replies travel."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from moe_dispatch.communicator import PeerError
from moe_kernels.checks import is_tracked
from moe_runtime.layer.operators import attach_backward
from moe_runtime.layer.runner import Call, Runner, backward_pass_id
from moe_runtime.layer.store import MasterTensors
from moe_runtime.mlp.pipeline import Batch, Exchange, compute
from moe_runtime.mlp.saved import SavedActivations
from moe_scheduling.workspace import lease


class PendingCall:
    """What `Experts.start` returns. All ranks take its steps in the same order, on the stream that they began on."""

    _call: Call
    _exchange: Exchange  # of the first chunk; any others run in `finish`

    def __init__(self, runner: Runner, batch: Batch, layout: str | None, masters: MasterTensors) -> None:
        self._runner, self._batch, self._masters, self._device = runner, batch, masters, runner.store.device
        self._is_tracked = is_tracked(batch.x, batch.weights, batch.shared_weights, *masters)
        batch.saves, batch.overlapped = runner.store.trainable and self._is_tracked, True
        batch.masked, batch.counted = runner.is_masked(layout) and not batch.saves, backward_pass_id() < 0
        self._stream, self._held = self._current_stream(), ExitStack()
        self._computed = False
        self._refusal: Exception | None = None
        self._error: Exception | None = None
        self._out: Tensor | None = None
        with self._step():
            if runner.sharding.ranks:
                self._start()
            else:  # nothing travels, so there is nothing to wait for
                self._set_output(*runner.run(batch, masters))

    def _start(self) -> None:
        runner = self._runner
        self._call = call = runner.admit(runner.pipeline(self._masters), self._batch, self._masters)
        self._refusal = call.error if call.batch.refused else None
        chunk, self._chunk_out = runner.chunk(call, 0)
        arena = self._held.enter_context(lease(None if chunk.saves else runner.workspace, self._device))
        self._exchange = call.pipeline.start_dispatch(chunk, arena)
        self._held.callback(call.pipeline.close, self._exchange)

    def compute(self) -> None:
        """Waits for the tokens that come here, runs this rank's experts and sends the replies on their way."""
        if self._computed or self._out is not None or self._error:
            return
        with self._step():
            self._computed, pipeline, exchange = True, self._call.pipeline, self._exchange
            pipeline.finish_dispatch(exchange)
            pipeline.start_combine(exchange, compute(pipeline, exchange, self._call.weights))

    def finish(self) -> Tensor:
        """The call's output. It does what `compute` does first, if that has not been called."""
        self.compute()
        if self._out is None and not self._error:
            with self._step():
                call, exchange = self._call, self._exchange
                call.pipeline.finish_combine(exchange, self._chunk_out)
                self._held.close()
                if exchange.more and call.batch.saves:
                    self._runner.serve_other_ranks(call)
                elif exchange.more:
                    self._runner.serve(call, first_chunk=1)
                self._runner.raise_errors(call)
                self._set_output(call.out, exchange.saved)
                del self._call, self._exchange  # their buffers
        if self._error:
            raise self._error
        assert self._out is not None
        return self._out

    def _current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    @contextmanager
    def _step(self) -> Iterator[None]:
        """An error waits for `finish`, so that this rank goes on with the calls that the others have in flight."""
        if self._current_stream() != self._stream:
            raise RuntimeError(f"the current stream is {self._current_stream()}; the call began on {self._stream}")
        try:
            with self._runner.sharding.lock, torch.no_grad():
                yield
        except Exception as error:
            self._error = (self._refusal or error) if isinstance(error, PeerError) else error
            self._held.close()

    def _set_output(self, out: Tensor, saved: SavedActivations | None) -> None:
        with torch.enable_grad():
            self._out = (
                attach_backward(self._runner, self._batch, self._masters, out, saved) if self._is_tracked else out
            )
