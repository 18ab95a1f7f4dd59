"""Every kernel on seeded random shapes: 512 each on a GPU, and 12 each on the reference."""

import random

import pytest
import torch

import kernel_checks as checks

MODES = ["add", "fp32", "bf16"]


def size(draw, most):
    """Mostly small, and half of the time aligned, which takes other paths."""
    value = draw.randint(1, draw.choice([most // 16, most // 3, most]))
    return value + -value % draw.choice([1, 1, 8, 128])


def sizes(draw, most):
    return [draw.randrange(draw.choice([2, 40, most])) for _ in range(draw.randint(1, draw.choice([4, 12, 40])))]


def sms(draw):
    return {"max_sms": draw.choice([None, None, 2, 7, 30])}


def indexer(draw):
    return draw.choice([32, 64]), draw.choice([32, 64, 128])


def logit_options(draw):
    return {"fill": draw.random() < 0.5, "dtype": draw.choice([torch.float32, torch.bfloat16]), **sms(draw)}


def dense(draw, device):
    checks.check_dense(size(draw, 700), size(draw, 5000), size(draw, 1500), device, **sms(draw))


def grouped(draw, device):
    checks.check_gemm(sizes(draw, 500), size(draw, 1500), size(draw, 900), draw.random() < 0.5, device, **sms(draw))


def swiglu(draw, device):
    checks.check_swiglu(sizes(draw, 400), size(draw, 600), size(draw, 700), draw.random() < 0.5, device)


def padded(draw, device):
    checks.check_padded(sizes(draw, 500), size(draw, 900), size(draw, 600), draw.random() < 0.5, device)


def wgrad(draw, device):
    checks.check_wgrad(size(draw, 2500), size(draw, 1500), size(draw, 1500), draw.choice(MODES), device, **sms(draw))


def grouped_wgrad(draw, device):
    shape = sizes(draw, 700), size(draw, 700), size(draw, 700)
    checks.check_grouped_wgrad(*shape, draw.random() < 0.5, draw.choice(MODES), device, **sms(draw))


def mqa(draw, device):
    queries, length = size(draw, 200), size(draw, 3000)
    starts = [draw.choice([0, draw.randint(-3, length)]) for _ in range(queries)]
    ends = [start + draw.randint(-3, draw.choice([3, length])) for start in starts]
    window = {"columns": draw.choice([None, size(draw, 3000)]), "relative": draw.random() < 0.3}
    checks.check_mqa(starts, ends, length, *indexer(draw), device, **window, **logit_options(draw))


def paged_mqa(draw, device):
    lengths = [length + -length % draw.choice([1, 64]) for length in sizes(draw, 2500)]
    checks.check_paged(lengths, draw.randint(1, 5), *indexer(draw), device, draw.random() < 0.5, **logit_options(draw))


@pytest.mark.parametrize("kernel", [dense, grouped, swiglu, padded, wgrad, grouped_wgrad, mqa, paged_mqa])
def test_random_shapes(device, kernel):
    for seed in range(512 if device.type == "cuda" else 12):
        torch.manual_seed(seed)
        try:
            kernel(random.Random(seed), device)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
