"""Greedy generation over Ray actors on this machine."""

from functools import partial
from typing import Any

from moe_kernels.formats import round_up
from moe_runtime.cluster.commands import Report, started_ranks
from moe_runtime.generation.rank import PREFILL_TOKENS, Rank, RankResult
from moe_runtime.generation.sequence import NON_FINITE
from moe_runtime.loading.checkpoint import Checkpoint

_ALIGNMENT = 16  # of the cache's length; torch would pad the attention mask in every layer


def _run_ranks(
    folder: str,
    shares: list[list[list[int]]],
    max_new_tokens: int,
    end_tokens: list[int],
    report: Report,
    address: str | None,
) -> list[RankResult]:
    prefill = min(max(len(share) * max(map(len, share), default=0) for share in shares), PREFILL_TOKENS)
    worker = partial(Rank, folder, {"max_tokens": prefill, "max_decode_tokens": len(shares[0])})
    length = max(len(prompt) for share in shares for prompt in share) + max_new_tokens
    request = max_new_tokens, end_tokens, (len(shares[0]), round_up(length, _ALIGNMENT))
    with started_ranks(worker, len(shares), report, address) as cluster:
        return cluster.stage("Generating", "generate", [(share, *request) for share in shares])


def generate(
    model: str,
    prompts: list[str],
    ranks: int,
    max_new_tokens: int,
    chat: bool,
    report: Report,
    address: str | None = None,
) -> dict[str, Any]:
    """Continues each prompt; rank r takes prompts r, r + ranks and so on. Returns what `--json` prints.

    A prompt's text is None if its logits became NaN or infinite.
    """
    report("Finding the model", 0, 1)
    checkpoint = Checkpoint(model)
    encoded = [checkpoint.encode(prompt, chat, max_new_tokens) for prompt in prompts]
    folder = checkpoint.name_for_ranks(is_here=address is None)
    report("Finding the model", 1, 1)
    shares = [encoded[rank::ranks] for rank in range(ranks)]
    results = _run_ranks(folder, shares, max_new_tokens, checkpoint.end_tokens, report, address)

    new = [results[i % ranks].tokens[i // ranks] for i in range(len(prompts))]
    texts = [None if NON_FINITE in own else checkpoint.decode(ids, own) for ids, own in zip(encoded, new, strict=True)]
    tokens, seconds = sum(len(own) - own.count(NON_FINITE) for own in new), max(result.seconds for result in results)
    return {
        "texts": texts,
        "model": model,
        "dispatcher": results[0].dispatcher,
        "new_tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "ranks": [
            {
                "rank": rank,
                "device": r.device,
                "experts": r.experts,
                "prompts": len(r.tokens),
                "rows": r.rows,
                "replayed_steps": r.replayed_steps,
                "eager_reason": r.eager_reason,
            }
            for rank, r in enumerate(results)
        ],
    }
