"""Runs the commands of `deploy/` against a real Ray, with one CPU rank in place of each pod's or node's GPUs.

The test does KubeRay's and Slurm's own part. `IMAGE_BIN` is the `bin` folder of an environment in which the
Dockerfile's `pip install` has run; without it the commands come from this one.

`ray start` joins a cluster only in a mode in which it looks for an outside address, and it takes fixed ports. So these
tests need a network of their own: `unshare -n sh -c 'ip link set lo up && pytest tests/project/test_deploy_runs.py'`.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from moe_runtime.cluster.descendants import no_process_left
from moe_runtime.cluster.embedded_ray import quiet_settings
from tiny_models import save_checkpoint

DEPLOY, BIN = Path(__file__).parents[2] / "deploy", Path(os.environ.get("IMAGE_BIN") or Path(sys.executable).parent)
# The nodes are at 127.0.0.2 and up: Ray would replace 127.0.0.1 by an address that others can reach.
KEY, DASHBOARD, API = "the-api-key", "http://127.0.0.2:8265", "http://127.0.0.1:8000"
IS_APART = all(name == "lo" for name, state in psutil.net_if_stats().items() if state.isup)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IS_APART, reason="needs a network with only loopback")]


@pytest.fixture
def machine():
    """The variables of a machine on which Ray stays on loopback, and has no token yet."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, no_process_left():
        variables = {**os.environ, **quiet_settings(Path(home)), "RAY_TMPDIR": home, "CUDA_VISIBLE_DEVICES": ""}
        variables |= {"PATH": f"{home}:{BIN}:{os.environ['PATH']}", "RES_OPTIONS": "attempts:0"}
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or `ray start` joins no cluster
        yield {name: value for name, value in variables.items() if not name.startswith("RAY_AUTH")}


def request(url, body=None, key=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        urllib.request.Request(url, data, headers), timeout=60
    )


def wait_until_ok(url, *processes):
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        assert all(process.poll() is None for process in processes)
        with suppress(OSError), request(url):
            return
        time.sleep(0.5)
    raise AssertionError(f"{url} does not answer")


def finishes_its_stream(stop):
    """`stop` begins while an answer is under way, and returns once the server has ended."""
    with request(f"{API}/v1/models", key=KEY) as models:
        model = json.load(models)["data"][0]["id"]
    body = {"model": model, "prompt": "Hi", "max_tokens": 150, "temperature": 0, "stream": True}
    with request(f"{API}/v1/completions", body, KEY) as stream:
        stream.readline()
        stop()
        rest = stream.read().decode()
    assert '"finish_reason":"length"' in rest.replace(" ", "") and rest.strip().endswith("[DONE]")
    with pytest.raises(OSError):
        request(f"{API}/health")


class Pods:
    """A manifest's pods, as processes that share one machine. So each worker's ports are moved."""

    def __init__(self, name, variables, replaced):
        text = (DEPLOY / f"kuberay-{name}.yaml").read_text()
        for old, new in {"--ranks 16": "--ranks 2", **replaced}.items():
            assert old in text
            text = text.replace(old, str(new))
        self.job = next(yaml.safe_load_all(text))["spec"]
        cluster, self.processes = self.job["rayClusterSpec"], []
        has_token = cluster.get("authOptions") == {"mode": "token"} and "rayVersion" in cluster
        self.variables = variables | ({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "ab" * 32} if has_token else {})
        self.head = self._start(cluster["headGroupSpec"], 0, "--head --dashboard-host=127.0.0.2")
        (workers,) = cluster["workerGroupSpecs"]
        for index in range(workers["replicas"]):
            self._start(workers, 1 + index, "--address=127.0.0.2:6379 --num-cpus=1")

    def _start(self, group, index, options):
        (container,) = group["template"]["spec"]["containers"]
        options += "".join(f" --{name}={value}" for name, value in group["rayStartParams"].items())
        options += f" --node-ip-address=127.0.0.{2 + index}"
        options += f" --dashboard-agent-listen-port={52365 + index} --min-worker-port=0 --max-worker-port=0"
        variables = self.variables | {entry["name"]: entry.get("value", KEY) for entry in container.get("env", [])}
        variables["MOE_RUNTIME_NODE"] = f"pod {index}"
        self.processes.append(subprocess.Popen(["bash", "-c", f"ray start --block {options}"], env=variables))
        for probe in (container[name]["httpGet"] for name in ("readinessProbe", "livenessProbe")):
            wait_until_ok(f"http://127.0.0.{2 + index}:{probe['port'] + index}{probe['path']}", *self.processes)
        return container

    def submit(self):
        wait_until_ok(f"{DASHBOARD}/api/gcs_healthz")
        command = f"ray job submit --address {DASHBOARD} -- {self.job['entrypoint']}"
        return subprocess.Popen(["bash", "-c", command], env=self.variables, stdout=subprocess.PIPE, text=True)


needs_dashboard = pytest.mark.skipif(
    not any(BIN.parent.glob("lib/*/site-packages/aiohttp_cors")), reason="needs ray[default]"
)


@needs_dashboard
def test_the_serving_pods_start_take_only_their_token_and_finish_a_stream_when_they_stop(machine, tmp_path):
    model = save_checkpoint(tmp_path / "tiny")
    pods = Pods("serve", machine, {"Qwen/Qwen3-30B-A3B": model, "--min-ranks 8": "", "0.0.0.0": "127.0.0.1"})
    wait_until_ok(f"{API}/health", job := pods.submit())
    for url in (f"{DASHBOARD}/api/jobs/", f"{API}/v1/models"):
        with pytest.raises(OSError, match="401"):
            request(url)
    hook = pods.head["lifecycle"]["preStop"]["exec"]["command"]
    finishes_its_stream(lambda: subprocess.run(hook, env=pods.variables, check=True))
    assert "exit code 143" in job.communicate(timeout=60)[0]  # a failed job, which KubeRay starts again


@needs_dashboard
def test_the_training_pods_train_and_a_second_job_resumes(machine, tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": f"line {n} " * 9}) + "\n" for n in range(16)))
    smaller = f"--model {save_checkpoint(tmp_path / 'tiny')} --batch-size 2 --sequence-length 32 --steps 2"
    pods = Pods("train", machine, {"--batch-size 64 --steps 1000": smaller, "/runs": tmp_path})
    logs = []
    for steps in (2, 3):
        pods.job["entrypoint"] = re.sub(r"--steps \d+", f"--steps {steps}", pods.job["entrypoint"])
        output, _ = (job := pods.submit()).communicate(timeout=400)
        assert job.returncode == 0, output
        logs.append((tmp_path / "first/losses.jsonl").read_text().splitlines())
    assert len(logs[1]) == 3 and logs[1][:2] == logs[0] and (tmp_path / "first/model/config.json").exists()


def test_the_slurm_script_serves_on_two_nodes_and_stops_the_server_before_ray(machine, tmp_path):
    stand_ins = {
        "scontrol": "echo 127.0.0.2; echo 127.0.0.3",
        "srun": """
            while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && node=${1#*=}; shift; done
            echo $$ >>"$HOME/steps"
            exec "${@/--num-gpus=/--num-cpus=}" --node-ip-address="$node" \\
                --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0""",
    }
    for name, body in stand_ins.items():
        (path := Path(machine["HOME"], name)).write_text(f"#!/bin/bash\n{body}\n")
        path.chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "1"}
    command = "bash", DEPLOY / "slurm.sbatch", "serve", "--model", save_checkpoint(tmp_path / "tiny")
    wait_until_ok(f"{API}/health", script := subprocess.Popen(command, env=machine | slurm))
    finishes_its_stream(lambda: (script.send_signal(signal.SIGTERM), script.wait(90)))
    steps = Path(machine["HOME"], "steps").read_text().split()
    assert script.returncode == 143 and len(steps) == 2 and not any(Path("/proc", pid).exists() for pid in steps)
