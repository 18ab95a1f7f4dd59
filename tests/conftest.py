import os

import pytest
import torch

from moe_kernels import launch_cache
from moe_kernels.backend import unsupported_reason

pytest.register_assert_rewrite("kernel_checks", "moe_runtime.testing")
# On a GPU, transformers would download kernels for its own layers.
os.environ.setdefault("USE_HUB_KERNELS", "0")

# These files take minutes each. Started last, they would leave the other core idle.
SLOW = [
    "test_serve",
    "test_serve_faults",
    "test_serve_clients",
    "test_serve_endings",
    "test_cluster",
    "test_train_command",
    "test_generate",
    "test_stacks",
]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*SLOW, item.path.stem].index(item.path.stem))
    reason = unsupported_reason(torch.device("cuda", 0)) if torch.cuda.is_available() else "no GPU"
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    launch_cache.clear()
