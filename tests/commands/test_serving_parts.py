"""The server's batch, text and engine, without Ray or HTTP."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from moe_runtime import RankError
from moe_runtime.serving.batch import RunningBatch
from moe_runtime.serving.sampling import Sampling, Sequence
from moe_runtime.serving.text import TextStream
from tiny_models import FAMILIES, save_checkpoint, tiny_model

GREEDY = Sampling(0, temperature=0)


@pytest.mark.parametrize(
    "family, changes", [*((family, {}) for family in FAMILIES), ("mixtral", {"sliding_window": 5})]
)
@torch.inference_mode()
def test_sequences_that_join_and_leave_get_transformers_tokens(family, changes):
    model, rng = tiny_model(family, **changes), random.Random(0)
    batch = RunningBatch(model)
    sequences = [Sequence(i, rng.choices(range(256), k=length), GREEDY) for i, length in enumerate((12, 1, 20, 4))]
    for sequence, leaving in zip(sequences, (set(), set(), {0}, {2}), strict=True):
        batch.admit(sequence)
        batch.decode()
        batch.drop(leaving)
        batch.decode()
    for sequence in sequences:
        logits = model(torch.tensor([sequence.prompt + sequence.new])).logits[0, len(sequence.prompt) - 1 : -1]
        assert logits.argmax(1).tolist() == sequence.new


def test_a_stream_gives_whole_characters_and_nothing_of_a_stop_string(tmp_path):
    tokenizer, rng = AutoTokenizer.from_pretrained(save_checkpoint(tmp_path)), random.Random(0)
    for _ in range(200):
        text, *stops = ("".join(rng.choices("ab é😀", k=length)) for length in (12, 2, 3))
        stream, tokens, pieces = TextStream(tokenizer, tokenizer("é").input_ids, stops), tokenizer(text).input_ids, []
        while tokens and not stream.has_stopped:
            pieces.append(stream.add(tokens.pop(0), not tokens))
        ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
        assert "".join(pieces) == text[: min(ends)[1] if ends else None] and stream.has_stopped == bool(ends)


def test_a_request_that_makes_the_ranks_raise_fails_alone():
    engine_module = pytest.importorskip("moe_runtime.serving.engine")
    from moe_runtime.serving.metrics import Metrics
    from moe_runtime.serving.settings import ServerSettings

    model, events = tiny_model("olmoe"), {0: [], 1: []}
    batches = [RunningBatch(model), RunningBatch(model)]

    @torch.inference_mode()
    def step(batch, ended, is_prefill, newcomer):
        batch.drop(ended)
        try:
            if is_prefill or not batch.sequences:
                return batch.admit(copy.deepcopy(newcomer)) if newcomer else {}
            return batch.decode()
        except IndexError as error:
            raise RankError(str(error), 0, lost=False) from error

    def deliver(number, token, reason):
        events[number].append(reason)
        if all(reasons and reasons[-1] for reasons in events.values()):
            engine.stop()

    cluster = SimpleNamespace(ranks=2, processes=[], call=lambda *_, **__: [[]], check=list)
    cluster.call_each = lambda _, args, timeout: [step(b, *own) for b, own in zip(batches, args, strict=True)]
    cluster.reform = lambda _: [batch.drop({0, 1}) for batch in batches]
    engine = engine_module.Engine(cluster, ServerSettings(""), Metrics())
    prompts = enumerate([[1, 2], [10**6]])  # no such token
    engine.submit([engine_module.Job(Sequence(i, p, GREEDY), 12, partial(deliver, i)) for i, p in prompts])
    engine.run()
    assert events == {0: [None] * 11 + ["length"], 1: ["error"]}
