"""pytest fixtures. Turn them on with `pytest_plugins = ["moe_runtime.testing.fixtures"]`."""

from collections.abc import Iterator

import pytest

from moe_runtime.testing.nodes import LocalNodes, local_cluster
from moe_runtime.testing.tiny import save_tiny_model


@pytest.fixture
def local_nodes(request: pytest.FixtureRequest) -> Iterator[LocalNodes]:
    """New Ray nodes for one test. An indirect parameter is a dict of `local_cluster`'s arguments."""
    with local_cluster(**getattr(request, "param", {})) as nodes:
        yield nodes


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory: pytest.TempPathFactory) -> str:
    """The folder of a tiny Qwen3-MoE and its tokenizer. All tests share it, so none should change it."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))
