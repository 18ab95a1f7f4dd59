"""For sglang_speed.py: SGLang engines that each have a process, and what the benchmark changes in their schedulers."""

import contextlib
import functools
import itertools
import os
import pickle
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from server_engines import OURS, UNDER_DEEP_GEMM, EngineProcess
from server_models import alternate_experts, fill_weights

_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # a first pass compiles the few kernels that are used
}
_SPARE_BYTES = 10 << 30  # about what a server that has an H100 to itself leaves free


class Engine(EngineProcess):
    """An `sglang.Engine(**options)` with random weights. Its first answer is the seconds that it took to start."""

    def __init__(self, side: str, log: Path, folder: Path, variables: dict[str, str], **options: Any) -> None:
        """`side` is a name for `--moe-runner-backend`, or one of the two that set the variable."""
        by_variable = {OURS[1]: "auto", UNDER_DEEP_GEMM: "deep_gemm"}
        variables = _SETTINGS | variables | {"MOE_RUNTIME_KERNELS": str(int(side in by_variable))}
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"  # opens no port
        options |= {"moe_runner_backend": by_variable.get(side, side), "load_format": "dummy", "log_level": "info"}
        options |= {"skip_tokenizer_init": True, "disable_radix_cache": True, "sleep_on_idle": True}
        super().__init__(side, log, _work, folder, variables, options)

    def stop(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True) if self._process.is_alive() else ():
                child.kill()
        super().stop()


def _work(pipe: Connection, log: Path, folder: Path, variables: dict[str, str], options: dict[str, Any]) -> None:
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.environ.update(variables)
    began = time.perf_counter()
    from sglang.srt.entrypoints.engine import Engine as Theirs

    Theirs.run_scheduler_process_func = staticmethod(_run_scheduler)
    engine = Theirs(**options)
    engine.result_file = folder / "result"
    pipe.send(time.perf_counter() - began)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(function(engine, *args))
        except Exception as error:
            traceback.print_exc()
            pipe.send(RuntimeError(f"{error!r}; see {log}"))


def generate(engine: Any, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    """Exactly `tokens` greedy tokens after each prompt."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return [answer["output_ids"] for answer in engine.generate(input_ids=prompts, sampling_params=sampling)]


def watching(engine: Any, prompts: list[list[int]], tokens: int, watcher: str, **options: Any) -> tuple[Any, Any]:
    """`generate`'s result, and what one of the `_WATCHERS` saw meanwhile in the scheduler."""
    engine.result_file.unlink(missing_ok=True)
    engine.collective_rpc(watcher, file=str(engine.result_file), **options)
    answers = generate(engine, prompts, tokens)
    return answers, pickle.loads(engine.result_file.read_bytes())


def _run_scheduler(*args: Any, **options: Any) -> None:
    from sglang.srt.managers import scheduler

    _prepare_dummy_model()
    for watcher in _WATCHERS:
        setattr(scheduler.Scheduler, watcher.__name__, watcher)
    scheduler.run_scheduler_process(*args, **options)


def _prepare_dummy_model() -> None:
    """Gives weights that spread tokens over the experts, and that take little memory.

    The layers alternate between two sets of expert weights, and share one KV cache. A set is over ten times the L2
    cache, so each layer still reads its weights from memory.
    """
    from sglang.srt.layers.moe.moe_runner import deep_gemm as runner
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool as Pool
    from sglang.srt.model_loader import loader

    sets: list[tuple[Any, Any]] = []
    create, set_budget = Fp8MoEMethod.create_weights, runner.set_masked_standard_layout_memory_budget

    def create_shared(method: Any, layer: Any, *args: Any, **options: Any) -> None:
        create(method, layer, *args, **options)
        alternate_experts(layer, sets)

    Fp8MoEMethod.create_weights = create_shared
    Pool._create_buffers_normal = functools.partialmethod(_allocate_one_cache, Pool._create_buffers_normal)
    loader.initialize_dummy_weights = lambda model: fill_weights(model, model.config.hidden_size)
    # The deep_gemm runner picks its layout by the free memory, which here depends on the other engines.
    runner.set_masked_standard_layout_memory_budget = lambda free: set_budget(_SPARE_BYTES)


def _allocate_one_cache(pool: Any, allocate: Callable[[Any], None]) -> None:
    layers, pool.layer_num = pool.layer_num, 1
    allocate(pool)
    pool.layer_num, pool.k_buffer, pool.v_buffer = layers, pool.k_buffer * layers, pool.v_buffer * layers


def _mark_steps(scheduler: Any, batch: int, lead: int, steps: int, mark: Callable[[], None]) -> None:
    """Calls `mark` before and after `steps` decode steps, in each of which all `batch` prompts get a token."""
    process, count = scheduler.process_batch_result, itertools.count(1)

    def counted(done: Any, *args: Any, **options: Any) -> None:
        process(done, *args, **options)
        if done.forward_mode.is_decode() and len(done.reqs) == batch and (step := next(count)) in (lead, lead + steps):
            mark()
            if step > lead:
                del scheduler.process_batch_result

    scheduler.process_batch_result = counted


def time_steps(scheduler: Any, file: str, **steps: int) -> None:
    """Sees the seconds that the steps take."""
    times: list[float] = []

    def mark() -> None:
        times.append(time.perf_counter())
        if len(times) == 2:
            Path(file).write_bytes(pickle.dumps(times[1] - times[0]))

    _mark_steps(scheduler, mark=mark, **steps)


def profile_steps(scheduler: Any, file: str, **steps: int) -> None:
    """Sees each kernel's end, start and name."""
    import torch

    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    actions = [profiler.start, profiler.stop]

    def mark() -> None:
        torch.cuda.synchronize()
        actions.pop(0)()
        if not actions:
            events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
            Path(file).write_bytes(pickle.dumps([(e.time_range.end, e.time_range.start, e.name) for e in events]))

    _mark_steps(scheduler, mark=mark, **steps)


def sample_experts(scheduler: Any, file: str) -> None:
    """Sees some rows of the first MoE layer's next output, and for each layer whether moe-runtime runs it."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    layers = [layer for layer in scheduler.tp_worker.model_runner.model.modules() if isinstance(layer, FusedMoE)]
    functions = [layer.runner and layer.runner.fused_func for layer in layers]
    are_ours = [type(function).__module__.startswith("moe_runtime") for function in functions]

    def save(layer: Any, inputs: Any, output: Any) -> None:
        Path(file).write_bytes(pickle.dumps((output[:256].float().cpu().numpy(), are_ours)))
        handle.remove()

    handle = layers[0].register_forward_hook(save)


_WATCHERS = time_steps, profile_steps, sample_experts
