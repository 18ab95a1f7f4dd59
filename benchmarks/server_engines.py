"""For the vLLM and SGLang commands: engines that each have a process, so that they start side by side."""

import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

OURS = "moe_runtime", "moe_runtime+dense"  # the flag; the variable
UNDER_DEEP_GEMM = "deep_gemm+moe_runtime"  # the variable, with the server's deep_gemm backend


class EngineProcess:
    """Runs `work(pipe, log, *args)`, which starts an engine and then answers what comes through the pipe."""

    def __init__(self, side: str, log: Path, work: Callable[..., None], *args: Any) -> None:
        self.side, self.log = side, log
        log.write_text("")
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=work, args=(theirs, log, *args))
        self._process.start()
        theirs.close()

    def ask(self, function: Callable[..., Any], *args: Any) -> None:
        """Has the engine call `function(engine, *args)`, after what it was asked before."""
        try:
            self._pipe.send((function, args))
        except OSError:
            raise RuntimeError(f"the engine has ended; see {self.log}") from None

    def answer(self, deadline: float) -> Any:
        """The next one, by a time of `time.monotonic`."""
        if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
            self.stop()
            raise RuntimeError(f"the engine has not answered in time; see {self.log}")
        try:
            result = self._pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"the engine has ended; see {self.log}") from None
        if isinstance(result, RuntimeError):
            raise result
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
