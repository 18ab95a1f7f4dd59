"""The server's text, thinking, scores and engine, without Ray or HTTP."""

import copy
import ctypes
import gc
import random
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from moe_runtime import RankError
from moe_runtime.generation.sequence import Sequence, Token
from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.serving.heap import freeze_heap
from moe_runtime.serving.logprobs import Spelling
from moe_runtime.serving.reasoning import markers_of
from moe_runtime.serving.text import TextStream
from tiny_models import save_checkpoint

HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


def test_a_stream_gives_whole_characters_and_nothing_of_a_stop_string(folder):
    tokenizer, rng = AutoTokenizer.from_pretrained(folder), random.Random(0)
    for _ in range(200):
        text, *stops = ("".join(rng.choices("ab é😀", k=length)) for length in (12, 2, 3))
        stream, tokens, pieces = TextStream(tokenizer, tokenizer("é").input_ids, stops), tokenizer(text).input_ids, []
        while tokens and not stream.has_stopped:
            pieces.append(stream.add(tokens.pop(0), not tokens))
        ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
        assert "".join(pieces) == text[: min(ends)[1] if ends else None] and stream.has_stopped == bool(ends)


@pytest.mark.parametrize(
    "added, prompt, written, fields, thinking, answer",
    [
        (["<think>", "</think>"], "Q", "\n<think>é<</think>a <think>", {}, "é<", "\na "),
        (["<think>", "</think>"], "Q <think>\n", "hm</think>a", {}, "hm", "a"),
        (["<think>", "</think>"], "Q <think></think>\n", "a", {}, "", "a"),
        (["<think>", "</think>"], "<think>? A:", "a</think>b", {}, "", "ab"),
        (["<think>", "</think>"], "Q", "<think>cut short", {}, "cut short", ""),
        (["<think>", "</think>"], "Q", "<think>hm</think>a", {"include_reasoning": False}, "", "a"),
        (["<think>", "</think>"], "Q", "<think>one t</think>tw", {"stop": "two"}, "one t", "tw"),
        (["<think>", "</think>"], "Q", "<think>one two</think>a", {"stop": "two"}, "one ", ""),
        (["[THINK]", "[/THINK]"], "Q", "[THINK]hm[/THINK]a", {}, "hm", "a"),
        (["<|channel>", "<channel|>"], "Q", "<|channel>thought\nhm<channel|>a", {}, "hm", "a"),
        (HARMONY, "Q", f"<|channel|>analysis<|message|>h<|end|>m<|end|><|start|>assistant{FINAL}a", {}, "hm", "a"),
        (HARMONY, "Q", f"{FINAL}a", {}, "", "a"),
        ([], "Q", "<think>hm</think>a", {}, "", "<think>hm</think>a"),
    ],
)
def test_thinking_is_kept_apart_from_the_answer(folder, added, prompt, written, fields, thinking, answer):
    protocol = pytest.importorskip("moe_runtime.serving.protocol")
    from moe_runtime.serving.choice import Choice

    (tokenizer := AutoTokenizer.from_pretrained(folder)).add_tokens(added, special_tokens=True)
    body, tokens = protocol.ChatBody(messages=[{"role": "user", "content": ""}], **fields), tokenizer(written).input_ids
    choice, deltas = (
        Choice(tokenizer, Spelling(tokenizer), markers_of(tokenizer), body, 0, tokenizer.encode(prompt)),
        [],
    )
    while not choice.reason:
        choice.add(Token(0, tokens.pop(0)), None if tokens else "length")
        deltas.append(choice.take("delta")["delta"])
    for name, text in {"reasoning": thinking, "reasoning_content": thinking, "content": answer}.items():
        assert "".join(delta.get(name, "") for delta in deltas) == text


def test_tokens_bytes_add_up_to_the_text(folder):
    tokenizer, text = AutoTokenizer.from_pretrained(folder), " naïve 😀\n<end>"
    assert b"".join(map(Spelling(tokenizer).bytes_of, tokenizer(text).input_ids)) == text.encode()


def allocated_bytes():
    """By `malloc`. The resident size would hide what fits into memory that earlier tests have freed."""

    class Counts(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    libc.mallinfo2.restype = Counts
    values = libc.mallinfo2().values
    return values[4] + values[7]  # in mappings of their own, and in the heaps


def test_new_words_in_prompts_leave_nothing_behind(folder):
    protocol = pytest.importorskip("moe_runtime.serving.protocol")
    from moe_runtime.serving.prompts import Prompts
    from moe_runtime.serving.settings import ServerSettings

    prompts, rng, sizes = Prompts(Checkpoint(folder), ServerSettings(folder), 300), random.Random(0), []
    for _ in range(4):
        words = ["".join(rng.choices("abcdefgh", k=200)) for _ in range(250)]
        assert {len(tokens) for tokens in prompts.of(protocol.CompletionBody(prompt=words))} == {200}
        sizes.append(allocated_bytes())
    assert sizes[-1] - sizes[0] < 2**20  # the tokenizer's cache would take 6 KiB for each word


def test_old_cycles_are_still_collected_after_the_heap_is_frozen():
    class Cycle:
        def __init__(self):
            self.itself = self

    imported = [[] for _ in range(400_000)]
    gc.collect()
    freeze_heap()
    try:
        assert len(gc.get_objects()) < len(imported) / 100
        old = weakref.ref(cycle := Cycle())
        gc.collect(1)  # as a connection that outlasts two of the collector's passes
        del cycle
        for _ in range(600_000):
            Cycle()
        assert old() is None
    finally:
        gc.unfreeze()


def test_a_request_that_makes_a_rank_raise_fails_alone(folder):
    engine_module = pytest.importorskip("moe_runtime.serving.engine")
    from moe_runtime.serving.metrics import Metrics
    from moe_runtime.serving.rank import ServingRank
    from moe_runtime.serving.recovery import Recovery
    from moe_runtime.serving.settings import ServerSettings

    settings, events = ServerSettings(folder), {0: [], 1: [], 2: []}
    rank = ServingRank(folder, 6, settings, 64, None, torch.device("cpu"))

    def call_each(method, args, timeout):
        try:
            return [getattr(rank, method)(*copy.deepcopy(args[0]))]
        except RuntimeError as error:
            raise RankError(str(error), 0, lost=False) from error

    def deliver(number, token, reason):
        events[number].append(reason)
        if all(reasons and reasons[-1] for reasons in events.values()):
            engine.stop()

    cluster = SimpleNamespace(ranks=1, processes=[("here", 0)], call_each=call_each, refill=lambda _: True)
    cluster.recover = lambda _: (rank.leave_group(), rank.regroup(None, False))
    engine = engine_module.Engine(cluster, Recovery(cluster, ServingRank, folder, None), settings, Metrics())
    prompts = enumerate([[1, 2], [10**6], [3]])  # no such token
    engine.submit([engine_module.Job(Sequence(0, prompt, 12), partial(deliver, i)) for i, prompt in prompts])
    engine.run()
    rank.leave_group()
    assert events == {0: [None] * 11 + ["length"], 1: ["error"], 2: [None] * 11 + ["length"]}
