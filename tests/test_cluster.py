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
from moe_runtime.descendants import no_process_left
from moe_runtime.embedded_ray import quiet_settings
from tiny_models import save_checkpoint

pytest.importorskip("ray")


def test_four_ranks_on_two_nodes_match_one_rank_survive_faults_and_stay_on_loopback(tmp_path):
    trace = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto",
        "-e",
        "signal=none",
        "-o",
        tmp_path / "trace",
    )
    command = sys.executable, Path(__file__).with_name("two_nodes.py"), save_checkpoint(tmp_path / "model")
    with tempfile.TemporaryDirectory(dir="/tmp") as home, no_process_left():
        environment = {**os.environ, **quiet_settings(Path(home)), "RAY_TMPDIR": home, "CUDA_VISIBLE_DEVICES": ""}
        environment["RES_OPTIONS"] = "attempts:0"  # torch's store would ask a name server, for its log lines
        with (tmp_path / "log").open("w") as log:
            prefix = trace if shutil.which("strace") else ()
            code = subprocess.call([*prefix, *command], env=environment, stdout=log, stderr=log, timeout=500)
    print((tmp_path / "log").read_text())
    assert code == 0
    if prefix:
        addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
        assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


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
