"""`moe-runtime serve` on three ranks, which are killed and stopped under load. MOE_RUNTIME_FAULTS sets how often."""

import contextlib
import os
import random
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from moe_runtime import load_model
from tiny_models import save_checkpoint

pytest.importorskip("ray")
pytest.importorskip("openai")

from moe_runtime.generation.sampling import pick
from moe_runtime.generation.sequence import Sequence
from moe_runtime.serving.protocol import CompletionBody
from servers import LETTERS, serving, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
FAULTS = int(os.environ.get("MOE_RUNTIME_FAULTS", 2))
RANKS, BATCH, PROMPT, NEW, TIMEOUT = 3, 3, 80, 40, 4
CLIENTS = (RANKS - 1) * BATCH  # so that the survivors have room for all
OPTIONS = {"max_tokens": NEW, "temperature": 2, "logit_bias": LETTERS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(folder, request):
    options = f"--ranks={RANKS}", f"--max-batch={BATCH}", f"--timeout={TIMEOUT}", "--spare-slots=2"
    with serving(folder, *options, "--rebalance-every=1", gpu=request.param == "cuda") as server:
        yield server


class Load:
    """Clients that each stream one answer after another."""

    def __init__(self, server):
        self.server, self.answers, self.latest, self.is_done = server, [], [0.0] * CLIENTS, threading.Event()

    def keep_asking(self, client):
        rng = random.Random(client)
        while not self.is_done.is_set():
            prompt, seed, text = "".join(rng.choices("abcdefgh ,.", k=PROMPT)), rng.getrandbits(32), ""
            for chunk in self.server.complete(prompt, stream=True, seed=seed, **OPTIONS):
                text, self.latest[client] = text + chunk.choices[0].text, time.monotonic()
            self.answers.append((prompt, seed, text))

    def wait_for_all(self):
        """Until each client has got another token."""
        now = time.monotonic()
        until(lambda: min(self.latest) > now, 120)


@contextlib.contextmanager
def under_load(server, folder):
    """In the end each token is drawn again on one rank. A draw depends on its position, so a lost or repeated token
    would change most of those after it. Rounding tips one now and then.
    """
    load, prefilled = Load(server), server.metric("moe_prefilled_tokens_total")
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load.keep_asking, client) for client in range(CLIENTS)]
        try:
            load.wait_for_all()
            yield load
        finally:
            load.is_done.set()
    assert not any(client.result() for client in clients)
    load.prefilled_again = server.metric("moe_prefilled_tokens_total") - prefilled - PROMPT * len(load.answers)
    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def misses(prompt, seed, text):
        tokens, sampling = (
            tokenizer(prompt + text).input_ids,
            CompletionBody(prompt="", seed=seed, **OPTIONS).sampling(0),
        )
        logits, new = model(torch.tensor([tokens], device=model.device)).logits[0, PROMPT - 1 : -1], tokens[PROMPT:]
        draws = pick(logits, [Sequence(0, [], NEW, sampling, new=new[:place]) for place in range(len(new))])
        return sum(map(int.__ne__, draws.tolist(), new))

    assert {len(text) for *_, text in load.answers} == {NEW}
    counts = [misses(*answer) for answer in load.answers]
    print(f"{len(counts)} answers; {sum(counts)} tokens differ from one rank's draws, at most {max(counts)} in one")
    prompt, seed, text = load.answers[0]
    assert max(counts) <= 3 < misses(prompt, seed, text[:20] + text[19:-1])  # as if a token had come twice


def megabytes(pids):
    """Without the pages of files, which the kernel takes back as it likes."""
    sizes = [psutil.Process(pid).memory_info() for pid in pids]
    return [round((size.rss - size.shared) / 2**20, 1) for size in sizes]


@pytest.mark.timeout(180 + 90 * FAULTS)
def test_survivors_go_on_in_place_and_a_replacement_joins(server, folder, request):
    pause = 3 if request.node.callspec.params["server"] == "cpu" else 10  # NCCL has to abort, and to connect anew
    rng, seconds, sizes = random.Random(0), {signal.SIGKILL: [], signal.SIGSTOP: []}, []
    (head,) = [child.pid for child in psutil.Process(server.process.pid).children() if child.name() == "gcs_server"]
    with under_load(server, folder) as load:
        for fault in range(FAULTS):
            time.sleep(rng.random())
            number, rank = list(seconds)[fault % 2], fault if fault < 2 else rng.randrange(RANKS)
            survivors, start = server.ranks(), time.monotonic()
            os.kill(victim := survivors.pop(rank), number)
            until(lambda gone=victim: gone not in server.ranks(), 60)
            assert server.ranks() == survivors, "".join(server.log[-9:])
            load.wait_for_all()
            seconds[number].append(time.monotonic() - start)
            until(lambda gone=victim: len(server.ranks()) == RANKS and not psutil.pid_exists(gone), 120)
            load.wait_for_all()
            assert set(survivors) < set(server.ranks()), "".join(server.log[-9:])
            sizes.append(megabytes([server.process.pid, head, *server.ranks()]))
            took = f"tokens after {seconds[number][-1]:.2f} s, whole after {time.monotonic() - start:.1f} s"
            print(f"{number.name} to rank {rank}: {took}; MiB {sizes[-1]}; load {os.getloadavg()[0]:.1f}", flush=True)
    for number, times in seconds.items():
        print(f"{len(times)} {number.name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")
    print(f"{load.prefilled_again:.0f} tokens were prefilled again")
    assert server.metric("moe_recoveries_total") == FAULTS and server.metric("moe_restarts_total") == 0
    assert load.prefilled_again <= FAULTS * BATCH * (PROMPT + NEW) < FAULTS * CLIENTS * PROMPT
    assert max(seconds[signal.SIGKILL]) < pause and max(seconds[signal.SIGSTOP]) < TIMEOUT + pause
    first, last = sizes[0], sizes[-1]
    assert last[0] - first[0] < 10 and last[1] - first[1] < 20 and max(last[2:]) - max(first[2:]) < 30


def test_all_ranks_start_anew_if_the_models_files_have_changed(server, folder):
    """Survivors would otherwise mix old experts with new ones."""
    with under_load(server, folder) as load:
        before = server.ranks()
        os.utime(f"{folder}/model.safetensors")
        os.kill(before[1], signal.SIGKILL)
        until(lambda: server.get("/health")[0] == 503, 5)
        until(lambda: set(before).isdisjoint(server.ranks()), 120)
        load.wait_for_all()
    assert server.metric("moe_restarts_total") == 1 and load.prefilled_again > PROMPT
