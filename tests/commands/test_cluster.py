"""`Cluster`, on a real Ray."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from moe_runtime import Cluster
from moe_runtime.cluster.descendants import no_process_left
from moe_runtime.cluster.embedded_ray import quiet_settings
from tiny_models import save_checkpoint

pytest.importorskip("ray")


def run_quietly(script, folder, prefix=(), **variables):
    command = sys.executable, Path(__file__).parents[1] / "support" / script, save_checkpoint(folder / "model")
    with tempfile.TemporaryDirectory(dir="/tmp") as home, no_process_left():
        environment = {**os.environ, **quiet_settings(Path(home)), "RAY_TMPDIR": home, **variables}
        environment["RES_OPTIONS"] = "attempts:0"  # torch's store would ask a name server, for its log lines
        with (folder / "log").open("w") as log:
            code = subprocess.call([*prefix, *command], env=environment, stdout=log, stderr=log, timeout=500)
    print((folder / "log").read_text())
    assert code == 0


def test_four_ranks_on_two_nodes_match_one_rank_survive_faults_and_stay_on_loopback(tmp_path):
    trace = "strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-e", "signal=none"
    prefix = (*trace, "-o", tmp_path / "trace") if shutil.which("strace") else ()
    run_quietly("two_nodes.py", tmp_path, prefix, CUDA_VISIBLE_DEVICES="")
    if prefix:
        addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
        assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.gpu
def test_a_rank_reserves_a_gpu_and_takes_it_again_after_a_kill(tmp_path):
    run_quietly("one_gpu.py", tmp_path, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="")


def test_bad_arguments_and_a_silent_address_are_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="where no Ray cluster answers"):
            Cluster(dict, 2, f"127.0.0.1:{unused.getsockname()[1]}")
    for args, options, message in [
        ((dict, 2), {}, "address is None; it must be a running Ray cluster's"),
        ((dict, 2, "head"), {}, "it must be HOST:PORT"),
        ((dict, 0), {}, "ranks is 0"),
        ((dict, 1), {"timeout": 0}, "timeout is 0"),
        (("dict", 1), {}, "worker is 'dict'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Cluster(*args, **options)
