"""Runs a function on each rank of a real process group. On a GPU the ranks share it, over NCCL."""

import multiprocessing
import os
import queue
import tempfile
import traceback

import torch
import torch.distributed as dist

from moe_dispatch import communicator
from moe_dispatch.watchdog import Watchdog
from moe_runtime.cluster.here import join_local_group

_context = multiprocessing.get_context("forkserver")
# These take each rank seconds to import. They may ask for GPUs, after which a fork could not use one.
_SLOW = [] if torch.cuda.is_available() else ["torch.distributed.fsdp", "transformers.modeling_utils"]
_context.set_forkserver_preload(["torch", "moe_runtime", "pytest", *_SLOW])


def as_on_nccl():
    """Makes this rank take gloo for NCCL: its host reads no header unless it waits anyway, and a watchdog counts."""
    communicator.Communicator.is_nccl = lambda self, device: device.type == "cpu"
    communicator.Watchdog = lambda device, timeout, on_stuck, _: Watchdog(device, timeout, on_stuck, lambda: False)


def _main(function, rank, size, on_gpu, rendezvous, args, results, finished, nodes):
    try:
        if nodes:
            os.environ["MOE_RUNTIME_NODE"] = nodes[rank]
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # or torch ends the survivors of a killed rank
        device = join_local_group(rank, size, rendezvous, gpus=int(on_gpu))
        if "OMP_NUM_THREADS" in os.environ:  # other tests run beside this one, and threads that spin would starve them
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        torch.manual_seed(0)
        function(dist.group.WORLD, device, *args)
        results.put(None)
    except BaseException:
        results.put(f"rank {rank}:\n{traceback.format_exc()}")
    finished.poll(300)  # leaving early would look like a death to the others


def run_ranks(function, size, device, *args, survivors=None):
    """Calls function(group, device, *args) in `size` processes, and fails with the first of them that does.

    `size` may also name each rank's node with a letter, as "aabb" does.
    """
    nodes, size = (size, len(size)) if isinstance(size, str) else (None, size)
    results, (finished, _held_open) = _context.Queue(), _context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        shared = size, device.type == "cuda", f"{folder}/rendezvous", args, results, finished, nodes
        processes = [_context.Process(target=_main, args=(function, rank, *shared)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            for _ in range(survivors or size):
                failure = results.get(timeout=180)
                assert failure is None, failure
        except queue.Empty:
            raise AssertionError(f"a rank hangs or died; exit codes: {[p.exitcode for p in processes]}") from None
        finally:
            for process in processes:
                process.kill()
                process.join()
