"""What a rank warns of reaches the user of a command."""

import logging
import threading
import warnings

import pytest
from test_generate import Run

from moe_runtime.cluster.commands import started_ranks
from moe_runtime.testing import local_cluster
from quantizers import publish_mxfp8
from servers import serving, until
from tiny_models import save_checkpoint

QUANTISED_AGAIN = "warning from rank 0: the experts' scales do not fit the layer's format"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return publish_mxfp8(save_checkpoint(tmp_path_factory.mktemp("model")))


def test_generate_says_once_that_the_experts_are_quantised_again(folder):
    _, err = Run("--model", folder, "--ranks=2", "--max-new-tokens=1", "x").finish()
    assert err.count(QUANTISED_AGAIN) == err.count("warning") == 1, err


def test_serve_says_so_before_it_gets_a_request(folder):
    with serving(folder) as server:
        assert until(lambda: [line for line in server.log if QUANTISED_AGAIN in line], 10)


class Worker:
    def __init__(self, group, device):
        self._rank = group.rank()
        (log := logging.getLogger("moe_runtime")).setLevel(logging.INFO)
        log.warning("a slower %s", "transport")
        log.info("no warning")
        warnings.warn("for a library's authors", FutureWarning, stacklevel=1)

    def work(self, message=None):
        if message and self._rank:
            (thread := threading.Thread(target=warnings.warn, args=(message,))).start()
            thread.join()
        return self._rank, message


def test_logged_and_later_warnings_are_shown_once_and_leave_the_results_as_they_are(caplog):
    def shown():
        return [record.getMessage() for record in caplog.records if record.name == "moe_runtime"]

    with local_cluster(nodes=1, cpus=2) as nodes, started_ranks(Worker, 2, lambda *_: None, nodes.address) as cluster:
        assert cluster.call("work") == [(0, None), (1, None)]
        assert shown() == ["warning from rank 0: a slower transport"]
        cluster.reform()
        assert cluster.stage("working", "work", [("100% late",)] * 2) == [(0, "100% late"), (1, "100% late")]
        assert shown()[1:] == ["warning from rank 1: 100% late"]
