"""`moe-runtime serve` in a new process, as a user runs it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

# The tiny model's tokens are bytes. These keep it to the letters a to z, so that a text shows each token.
LETTERS = {str(token): 100 for token in range(64, 90)}


def until(condition, seconds):
    """Its first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"nothing came within {seconds} s"
        time.sleep(0.02)
    return result


def http_post(body, path="/v1/completions"):
    """The bytes of a request."""
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


class Server:
    def __init__(self, process, model, key):
        self.process, self.model, self.key, self.log = process, model, key, []
        threading.Thread(target=lambda: self.log.extend(process.stderr), daemon=True).start()
        line = process.stdout.readline()
        assert line.startswith("Serving"), (process.wait(), "".join(self.log))
        self.url = line.split()[-1]
        self.address = "127.0.0.1", int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=240)

    def get(self, path, data=None, keyed=True):
        """The status and the body."""
        headers = {"Authorization": f"Bearer {self.key}"} if keyed else {}
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def post(self, body, path="/v1/completions"):
        """The status and the parsed body."""
        status, text = self.get(path, json.dumps(body, separators=(",", ":")).encode())
        return status, json.loads(text)

    def connect(self, data=b""):
        client = socket.create_connection(self.address, timeout=60)
        client.sendall(data)
        return client

    def cpu_seconds(self):
        """Of the server's own process."""
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def metric(self, name):
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics")[1], re.MULTILINE)))

    def ranks(self):
        """Their process ids."""
        lines = until(lambda: [line for line in self.log if " ranks: " in line], 10)
        return [int(pid) for pid in re.findall(r"pid (\d+)", lines[-1])]

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.model, prompt=prompt, **{"temperature": 0, **options})


@contextlib.contextmanager
def serving(model, *args, gpu=False, key=None, environment=None, descriptors=None):
    environment = {**(environment or os.environ), **({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})}
    environment |= {"MOE_RUNTIME_API_KEY": key} if key else {}
    command = sys.executable, "-m", "moe_runtime", "serve", "--model", model, "--port=0", *args
    if descriptors:
        command = "sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *command
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            yield (server := Server(process, model, key))
            assert "Traceback" not in "".join(server.log), "".join(server.log)
        finally:
            process.terminate()
            process.wait(30)


@contextlib.contextmanager
def ending(server, code):
    """The block has to end the server. A stream and a whole answer are under way, and must each get an error."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    endless = {"max_tokens": 4000, "logit_bias": LETTERS}
    with ThreadPoolExecutor(2) as pool:
        stream = pool.submit(lambda: list(server.complete("a", stream=True, **endless)))
        whole = pool.submit(server.post, {"prompt": "a", **endless})
        try:
            until(lambda: server.metric("moe_running_sequences") == 2, 30)
            yield family
            assert server.process.wait(45) == code
        finally:
            server.process.terminate()
    with pytest.raises(openai.APIError, match="shutting down"):
        stream.result()
    assert whole.result()[0] == 503 and not [process for process in family if process.is_running()]


def check_exit_without(server, name):
    """Kills that process of its private Ray."""
    with ending(server, 1) as family:
        (victim,) = [process for process in family if process.name() == name]
        scratch = victim.environ()["HOME"]
        victim.kill()
    until(lambda: f"error: Ray's {name} on this machine has died" in "".join(server.log), 5)
    assert not os.path.exists(scratch)
