"""The installed package, away from the checkout. Both routes install what is committed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tiny_models import save_checkpoint

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_has_its_cuda_sources_and_generates(tmp_path, route):
    source, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if route == "wheel":
        run("git", "clone", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, tmp_path / "clone")
        (source,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    for package in ("kernels/moe_kernels", "scheduling/moe_scheduling", "dispatch/moe_dispatch", "moe_runtime"):
        files = run("git", "ls-tree", "-r", "--name-only", f"HEAD:{package}", cwd=ROOT).split()
        assert files and [name for name in files if not (site / Path(package).name / name).is_file()] == []

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import moe_kernels as k; print(k.__file__)", **outside).startswith(str(site))
    if route == "git":  # the files are the same
        assert "generate" in run(site / "bin/moe-runtime", "--help", **outside)
        return
    model = save_checkpoint(tmp_path / "model")
    out = run(site / "bin/moe-runtime", "generate", "--model", model, "--max-new-tokens=2", "--json", "Hi", **outside)
    assert json.loads(out)["new_tokens"] == 2
