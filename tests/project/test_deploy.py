"""What can be checked of `deploy/` without a container engine, Kubernetes or Slurm."""

import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer.main
import yaml

from moe_runtime.cli.app import app

ROOT = Path(__file__).parents[2]


def parsed(words):
    """The options of a command line, or an error if the command does not take them."""
    assert words[0] == "moe-runtime"
    return typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:]).params


@pytest.mark.parametrize("name", ["serve", "train"])
def test_a_manifest_runs_a_real_command_with_a_rank_for_each_gpu(name):
    job, *others = yaml.safe_load_all((ROOT / f"deploy/kuberay-{name}.yaml").read_text())
    words = shlex.split(re.sub(r"\$\(.*echo (.*)\)", r"\1", job["spec"]["entrypoint"]))
    options, cluster = parsed(shlex.split(words[2]) if words[0] == "sh" else words), job["spec"]["rayClusterSpec"]
    (workers,), head = cluster["workerGroupSpecs"], cluster["headGroupSpec"]["template"]
    gpus = int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert options["ranks"] == gpus * workers["replicas"] and options["address"] == "auto"
    for service in others:
        assert service["spec"]["selector"] == head["metadata"]["labels"]
        assert service["spec"]["ports"][0]["targetPort"] == options["port"]
        assert head["spec"]["containers"][0]["env"][0]["name"] == "MOE_RUNTIME_API_KEY"


@pytest.mark.parametrize("name", ["serve", "train"])
def test_a_manifest_has_a_token_the_images_ray_and_what_rdma_needs(name):
    cluster = next(yaml.safe_load_all((ROOT / f"deploy/kuberay-{name}.yaml").read_text()))["spec"]["rayClusterSpec"]
    image, pod = (ROOT / "deploy/Dockerfile").read_text(), cluster["workerGroupSpecs"][0]["template"]["spec"]
    assert cluster["authOptions"] == {"mode": "token"} and f'"ray[default]=={cluster["rayVersion"]}"' in image
    (worker,), volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    assert worker["securityContext"] == {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}
    assert any(name.startswith("rdma/") for name in worker["resources"]["limits"]) and " libibverbs1 " in image
    (shm,) = (volumes[mount["name"]] for mount in worker["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert shm["emptyDir"]["medium"] == "Memory"


def test_the_serving_pods_outlast_the_servers_grace():
    job = next(yaml.safe_load_all((ROOT / "deploy/kuberay-serve.yaml").read_text()))["spec"]
    cluster, options = job["rayClusterSpec"], parsed(shlex.split(job["entrypoint"]))
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        *others, seconds = re.findall(r"\d+", pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1])
        assert options["grace"] < int(seconds) < pod["terminationGracePeriodSeconds"]
        assert others in ([], [str(options["port"])])


def test_the_image_gets_all_that_the_package_is_built_from():
    lines, project = (
        (ROOT / "deploy/Dockerfile").read_text().splitlines(),
        tomllib.loads((ROOT / "pyproject.toml").read_text()),
    )
    copied = {word for line in lines if line.startswith("COPY") for word in line.split()[1:-1]}
    folders = {Path(folder).parts[0] for folder in project["tool"]["setuptools"]["package-dir"].values()}
    assert copied == folders | {"pyproject.toml", project["project"]["readme"], "LICENSE"}


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_slurm_script_passes_shellcheck():
    done = subprocess.run(["shellcheck", ROOT / "deploy/slurm.sbatch"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
