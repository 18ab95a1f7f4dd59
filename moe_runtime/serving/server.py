"""`serve` from start to end: checks its options, starts the ranks, and runs the engine beside the HTTP server."""

import contextlib
import ipaddress
import logging
import math
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from moe_kernels.checks import check_choice, check_seconds
from moe_runtime.cluster.commands import Report, started_ranks
from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.serving.answer import Service
from moe_runtime.serving.app import make_app
from moe_runtime.serving.connections import Connections
from moe_runtime.serving.engine import Engine
from moe_runtime.serving.heap import freeze_heap
from moe_runtime.serving.metrics import Metrics
from moe_runtime.serving.rank import ServingRank
from moe_runtime.serving.ray_watch import RayWatch
from moe_runtime.serving.recovery import Recovery
from moe_runtime.serving.settings import RECOVERIES, ServerSettings
from moe_runtime.serving.shutdown import Shutdown

_log = logging.getLogger("moe_runtime")
_DEFAULT_LENGTH = 4096
_SWITCH_SECONDS = 5e-4  # a step takes the interpreter lock many times, and Python's 5 ms for each would add up


def _bind(settings: ServerSettings) -> socket.socket:
    """Before the model loads, so that a port in use is a prompt error. Nothing can connect until it listens."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not (settings.api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(f"--host is {settings.host!r}, beyond loopback; set MOE_RUNTIME_API_KEY or --api-key")
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ValueError(f"--host {settings.host} --port {settings.port} cannot be bound: {error}") from None
    return listener


def _check(settings: ServerSettings) -> None:
    for name in ("timeout", "step_timeout", "rebalance_every"):
        if (seconds := getattr(settings, name)) is not None:
            check_seconds(f"--{name.replace('_', '-')}", seconds)
    check_choice("--recovery", settings.recovery, RECOVERIES)
    if not 0 <= settings.grace < math.inf:
        raise ValueError(f"--grace is {settings.grace}; it must be a finite number of seconds, 0 or more")


def _max_length(checkpoint: Checkpoint, settings: ServerSettings) -> int:
    """The most tokens in a sequence. Raises if the model does not fit the options."""
    positions = checkpoint.positions
    if positions and (settings.max_length or 0) > positions:
        raise ValueError(f"--max-length is {settings.max_length}; it must be at most the model's {positions} positions")
    if settings.spare_slots > (most := checkpoint.experts * (settings.ranks - 1)):
        raise ValueError(f"--spare-slots is {settings.spare_slots}; with --ranks {settings.ranks} it may be {most}")
    return settings.max_length or min(positions or _DEFAULT_LENGTH, _DEFAULT_LENGTH)


@contextlib.contextmanager
def started_server(settings: ServerSettings, report: Report) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields its URL, and a function that answers requests until the process is interrupted."""
    _check(settings)
    shutdown = Shutdown(settings.grace)
    with _bind(settings) as listener, shutdown.installed():
        report("Finding the model", 0, 1)
        checkpoint = Checkpoint(settings.model)
        length = _max_length(checkpoint, settings)
        checkpoint.tokenizer("")  # its first call may change its settings, which threads must not do at once
        model = checkpoint.name_for_ranks(is_here=settings.address is None)
        report("Finding the model", 1, 1)
        for_ranks = replace(settings, api_key=None)
        worker = partial(ServingRank, model, checkpoint.experts, for_ranks, length)
        with started_ranks(worker, settings.ranks, report, settings.address, timeout=settings.timeout) as cluster:
            metrics, (device, no_slots_reason, eager_reason) = Metrics(), cluster.call("describe")[0]
            joiner = partial(worker, joining=True) if settings.recovery == "in-place" else None
            engine = Engine(cluster, Recovery(cluster, joiner, model, settings.min_ranks), settings, metrics)
            service = Service(settings, checkpoint, length, engine, metrics)
            connections = Connections(make_app(service), listener, settings.max_body_bytes)

            def run() -> None:
                if no_slots_reason:
                    _log.info("only sequences that arrive together decode in one pass: %s", no_slots_reason)
                if settings.graphs and device == "cuda" and eager_reason:
                    _log.warning("no step is replayed from a CUDA graph: %s", eager_reason)
                freeze_heap()  # or a body with many lists has the collector walk all of torch and transformers
                sys.setswitchinterval(_SWITCH_SECONDS)
                watch = RayWatch(lambda: bool(engine.problem) or cluster.ranks < settings.ranks)
                shutdown.serve(service, connections, watch.failure)

            host, port = listener.getsockname()[:2]
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}", run
