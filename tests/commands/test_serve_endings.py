"""How `moe-runtime serve` ends: on a signal, and when its Ray dies. Each test has a server of its own."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tiny_models import save_checkpoint

pytest.importorskip("ray")
openai = pytest.importorskip("openai")

from moe_runtime.cluster.embedded_ray import quiet_settings  # noqa: E402
from servers import LETTERS, check_exit_without, ending, serving, until  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
GRACE = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


def test_sigterm_refuses_new_requests_and_gives_accepted_ones_the_grace(folder):
    with serving(folder, f"--grace={GRACE}") as server:
        with ending(server, 143):
            short = server.complete("a", max_tokens=10, logit_bias=LETTERS, stream=True)
            next(short)
            os.kill(rank := server.ranks()[0], signal.SIGSTOP)  # so that it cannot finish early
            start = time.monotonic()
            server.process.terminate()
            until(lambda: server.get("/health") == (503, '{"status":"stopping"}'), 2)
            assert server.post({"prompt": "a"})[0] == 503
            os.kill(rank, signal.SIGCONT)
            assert [chunk.choices[0].finish_reason for chunk in short] == [None] * 8 + ["length"]
        assert GRACE < time.monotonic() - start < GRACE + 10


@pytest.mark.slow
def test_sigterm_ends_it_as_soon_as_the_last_answer_is_out(folder):
    with serving(folder, "--grace=600") as server, server.connect():
        answer = server.complete("a", max_tokens=30, logit_bias=LETTERS, stream=True)
        server.process.terminate()
        assert len(list(answer)) == 30 and server.process.wait(10) == 143


@pytest.mark.slow
@pytest.mark.parametrize("names, code", [(["SIGHUP"], 129), (["SIGTERM", "SIGHUP"], 143)])
def test_other_signals_do_not_wait(folder, names, code):
    with serving(folder, "--grace=600") as server, ending(server, code):
        for name in names:
            server.process.send_signal(signal.Signals[name])
            time.sleep(0.5)


@pytest.mark.slow
def test_sigterm_to_ray_as_well_keeps_the_exit_code(folder):
    with serving(folder) as server, ending(server, 143) as family:
        for process in (server.process, *family):
            process.terminate()


@pytest.mark.slow
def test_it_exits_when_its_gcs_dies(folder):
    """test_serve_clients.py ends by killing its server's raylet."""
    with serving(folder) as server:
        check_exit_without(server, "gcs_server")


HEAD = """
import sys, ray.cluster_utils
node = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 80 << 20, "include_dashboard": False}
nodes = ray.cluster_utils.Cluster(initialize_head=True, head_node_args=node)
print(nodes.address, nodes.head_node.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_it_exits_when_its_node_of_a_cluster_dies(folder, tmp_path):
    environment, pipes = os.environ | quiet_settings(tmp_path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=environment, text=True, **pipes) as head:
        address, raylet = head.stdout.readline().split()
        with serving(folder, "--address", address, environment=environment) as server, ending(server, 1):
            os.kill(int(raylet), signal.SIGKILL)
