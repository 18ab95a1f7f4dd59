"""The host's choices for a layer with many tokens. They are plain arithmetic."""

import itertools

import pytest

from moe_kernels import tiles
from moe_kernels.formats import PROGRESS_WORDS


def test_copied_rows_spare_the_tokens_and_fit_their_counters_and_shared_memory():
    planned = 0
    for tokens, top_k, experts, hidden in itertools.product(
        (100, 7001, 8192, 1 << 20), (1, 2, 8), (1, 128, 448, 512), (16, 2048, 14080, 14096)
    ):
        rows = tokens * top_k
        if copies := tiles.plan_copies(rows / experts, rows, tokens, experts, hidden, 768, 132):
            planned += 1
            assert tokens <= copies.first_row < rows and copies.span_bits >= 7
            assert 1 + experts + ((rows - 1) >> copies.span_bits) < PROGRESS_WORDS
            assert 1 <= copies.batch <= 32 and copies.batch * hidden <= 14080
    assert planned > 10


@pytest.mark.parametrize(
    "arguments, relays",
    [
        ((512, 128, 768, "fp8", False), True),
        ((256, 32, 2048, "fp8_rows", False), True),
        ((2048, 32, 2048, "fp8", False), False),
        ((128, 8, 14336, "fp8", False), False),
        ((512, 513, 768, "fp8", False), False),
        ((512, 128, 768, "mxfp4", False), False),
        ((512, 128, 768, "fp8", True), False),
    ],
)
def test_the_second_gemm_starts_early_only_where_it_can_and_gains(arguments, relays):
    assert tiles.relays(*arguments) == relays


def test_feeders_come_in_pairs_and_leave_most_sms_to_the_gemm():
    for mean, experts, transposed, sms in itertools.product((384, 512, 3072), (16, 128), (False, True), (78, 114, 132)):
        feeders = tiles.plan_feeders(mean, experts, 1 << 23, transposed, sms)
        assert feeders.ctas % 2 == 0 and 0 < feeders.ctas < sms / 3 and 0 < feeders.experts < experts
    assert not tiles.plan_feeders(128, 128, 1 << 23, True, 132) and not tiles.plan_feeders(512, 8, 1 << 26, True, 132)
