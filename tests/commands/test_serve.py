"""`moe-runtime serve`, with a real Ray and the official client."""

import json
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, starmap

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_runtime import load_model
from tiny_models import save_checkpoint

pytest.importorskip("ray")
openai = pytest.importorskip("openai")

from moe_runtime.cli.generate import DEFAULT_MODEL  # noqa: E402
from servers import LETTERS, serving, until  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
NEAR_TIE = 0.25  # logits spread by about 0.9
LOGPROB_ERROR = 0.1  # on average


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(folder, request):
    limits = "--max-batch=8", "--max-queue=40", "--max-length=2000", "--max-body-bytes=20000", "--timeout=4"
    balancing = "--spare-slots=2", "--rebalance-every=1", "--prefill-tokens=128"
    with serving(folder, "--ranks=2", *limits, *balancing, key="secret", gpu=request.param == "cuda") as server:
        yield server


def text_of(server, prompt, **options):
    return server.complete(prompt, **{"logit_bias": LETTERS, **options}).choices[0].text


def streamed(server, prompt, **options):
    return [chunk.choices[0].text for chunk in server.complete(prompt, stream=True, logit_bias=LETTERS, **options)]


def test_completions_chat_and_streams_agree(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    whole = server.complete("Q: Hi A:", max_tokens=12, logit_bias=LETTERS)
    text = whole.choices[0].text
    assert text.isalpha() and len(text) == 12 and whole.choices[0].finish_reason == "length"
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (8, 20)
    assert streamed(server, "Q: Hi A:", max_tokens=12) == list(text)

    options = {"model": server.model, "temperature": 0, "logit_bias": LETTERS, "max_completion_tokens": 12}
    options["messages"] = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert server.client.chat.completions.create(**options).choices[0].message.content == text
    with server.client.chat.completions.stream(
        **options, stop=text[6:9], stream_options={"include_usage": True}
    ) as stream:
        final = stream.get_final_completion()
    assert (
        final.choices[0].message.content == text[: text.index(text[6:9])] and final.choices[0].finish_reason == "stop"
    )
    assert final.choices[0].message.role == "assistant" and final.usage.prompt_tokens == 8

    ended = server.complete("Hi", logit_bias={"256": 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


def test_sampling_options(server):
    greedy, sampled = text_of(server, "abc"), {"temperature": 2, "seed": 7}
    choices = server.complete(["abc", "de"], n=2, logit_bias=LETTERS, **sampled).choices
    assert [c.index for c in choices] == [0, 1, 2, 3] and len({greedy, *(c.text for c in choices)}) == 5
    assert text_of(server, "abc", **sampled) == choices[0].text != text_of(server, "abc", temperature=2)
    assert (
        text_of(server, "abc", top_p=0, **sampled)
        == text_of(server, "abc", extra_body={"top_k": 1}, **sampled)
        == greedy
    )
    assert text_of(server, [64, 65, 66]) == greedy
    plain = text_of(server, "abc", max_tokens=60)
    for penalty in ({"frequency_penalty": 2}, {"presence_penalty": 2}, {"extra_body": {"repetition_penalty": 50}}):
        assert len(set(text_of(server, "abc", max_tokens=60, **penalty))) > len(set(plain))


@pytest.mark.parametrize(
    "body, status, message",
    [
        ({"prompt": "x" * 30000}, 413, "more than 20000 bytes"),
        ({"prompt": "x" * 1990}, 400, "1990 tokens and may get 16 more; the limit is 2000"),
        ({"prompt": ""}, 400, "no tokens"),
        ({"prompt": [257]}, 400, "has the token 257"),
        ({"prompt": "x", "logit_bias": {"999": 1}}, 400, "logit_bias has the token 999"),
        ({"prompt": "\ud800"}, 400, "the body"),
        ({"prompt": "x", "temperature": -1}, 400, "temperature"),
        ({"prompt": "x", "top_p": float("nan")}, 400, "top_p"),
        ({"prompt": "x", "logprobs": 21}, 400, "logprobs: Input should be less than or equal to 20"),
        ({"prompt": "x", "max_tokens": 0}, 400, "without echo it must be at least 1"),
        ({"prompt": "x", "n": 41}, 400, "it may have 40"),
        ({"prompt": "x", "model": "other"}, 404, "this server has only"),
        ([], 400, "the body"),
        ({}, 400, "prompt: Field required"),
    ],
)
def test_bad_requests_get_a_quick_answer(server, body, status, message):
    start = time.monotonic()
    got, text = server.get("/v1/completions", json.dumps(body).encode())
    assert got == status and message in json.loads(text)["error"]["message"] and time.monotonic() - start < 2


def test_only_the_health_needs_no_key(server):
    assert server.get("/health", keyed=False) == (200, '{"status":"ok"}')
    for path, data in [
        ("/metrics", None),
        ("/v1/models", None),
        ("/v1/models/x", None),
        ("/v1/completions", b"{}"),
        ("/v1/chat/completions", b"{}"),
    ]:
        assert server.get(path, data, keyed=False)[0] == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_places(server, stream):
    body = json.dumps({"prompt": "x", "n": 40, "max_tokens": 1900, "logit_bias": LETTERS, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: server.metric("moe_running_sequences") == 16, 20)
        assert server.metric("moe_waiting_sequences") == 24
        with pytest.raises(openai.RateLimitError):
            server.complete("x", n=17)
    until(lambda: server.metric("moe_running_sequences") + server.metric("moe_waiting_sequences") == 0, 5)


def prompts(count):
    rng = random.Random(0)
    return ["".join(rng.choices("abcdefgh ,.", k=rng.randint(1, 40))) for _ in range(count)]


@pytest.fixture(scope="module")
def logits_of(folder):
    """From a prompt and its answer to each new token, and the logits that a model on one rank gives for its place."""
    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def logits_of(prompt, answer):
        tokens = tokenizer(prompt + answer, return_tensors="pt").input_ids.to(model.device)
        return tokens[0, len(prompt) :].tolist(), model(tokens).logits[0, len(prompt) - 1 : -1].float()

    return logits_of


def test_500_requests_from_32_clients_get_their_own_answers_in_flat_memory(server, logits_of):
    alone = {prompt: text_of(server, prompt, max_tokens=8) for prompt in prompts(50)}
    processes = [psutil.Process(pid) for pid in (server.process.pid, *server.ranks())]

    def ask(number):
        prompt, length = list(alone)[number % len(alone)], 3 + number % 6
        answer = "".join((streamed if number % 3 else text_of)(server, prompt, max_tokens=length))
        assert len(answer) == length
        return prompt, answer

    rows, tokens = server.metric("moe_expert_rows_total"), server.metric("moe_generated_tokens_total")
    answers, sizes = [], []
    with ThreadPoolExecutor(32) as pool:
        for numbers in (range(150), range(150, 500)):
            answers += pool.map(ask, numbers)
            sizes.append([process.memory_info().rss for process in processes])
    growth = [round((after - before) / 2**20, 1) for before, after in zip(*sizes, strict=True)]
    others, gaps = [pair for pair in answers if not alone[pair[0]].startswith(pair[1])], [0.0]
    for new, logits in starmap(logits_of, others):
        gaps += (logits[:, 64:90].amax(1) - logits[range(len(new)), new]).tolist()
    print(f"{len(others)} answers differ from those alone, by {max(gaps):.3f} in a logit; memory grew by {growth} MiB")
    assert len(others) < 50 and max(gaps) < NEAR_TIE and len(set(alone.values())) > 30 and max(growth) < 20
    assert server.metric("moe_generated_tokens_total") - tokens == sum(3 + number % 6 for number in range(500))
    assert server.metric("moe_expert_rows_total") > rows and server.metric("moe_rebalances_total") > 0
    assert server.metric("moe_request_seconds_count") >= 500 and server.metric("moe_recoveries_total") == 0


@torch.no_grad()
def test_logprobs_are_transformers_within_fp8s_rounding(server, folder):
    """With `echo`, as lm-eval asks for them. The long prompt takes several prefill steps."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    texts, options = ["naïve café", "".join(prompts(12))], {"echo": True, "logprobs": 3, "logit_bias": LETTERS}
    for text, choice in zip(texts, server.complete(texts, max_tokens=5, **options).choices, strict=True):
        tokens, scores = tokenizer(choice.text).input_ids, choice.logprobs
        want = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
        got, own = torch.tensor(scores.token_logprobs[1:]), want[range(len(want)), tokens[1:]]
        best = torch.tensor([max(top.values()) for top in scores.top_logprobs[1:]])
        errors = [float((ours - theirs).abs().mean()) for ours, theirs in [(got, own), (best, want.amax(1))]]
        print(f"{len(got)} log-probabilities differ by {errors[0]:.3f} on average")
        assert max(errors) < LOGPROB_ERROR < (got[1:] - own[:-1]).abs().mean()  # as it would be, one place off
        assert choice.text.startswith(text) and len(choice.text) == len(text) + 5
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None and scores.text_offset[-1] == len(text) + 4
        assert all(
            len(top) in (3, 4) and t in top for t, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True)
        )
    only = server.complete(texts[0], max_tokens=0, **options)
    assert (only.choices[0].text, only.usage.completion_tokens) == (texts[0], 0)
    assert only.choices[0].logprobs.tokens[:4] == ["n", "a", r"bytes:\xc3", r"bytes:\xaf"]


def test_streams_and_chats_have_the_same_logprobs(server):
    options = {"max_tokens": 4, "logit_bias": LETTERS}
    whole = server.complete("Q: Hi A:", logprobs=2, **options).choices[0].logprobs
    chunks = server.complete(
        "Q: Hi A:", logprobs=0, stream=True, extra_body={"return_tokens_as_token_ids": True}, **options
    )
    pieces = [chunk.choices[0].logprobs for chunk in chunks]
    assert [piece.tokens for piece in pieces] == [[f"token_id:{ord(letter) - 33}"] for letter in whole.tokens]
    assert [piece.text_offset[0] for piece in pieces] == whole.text_offset == [0, 1, 2, 3]
    options |= {"model": server.model, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    chat = server.client.chat.completions.create(logprobs=True, top_logprobs=2, **options).choices[0].logprobs.content
    for got in [piece.token_logprobs[0] for piece in pieces], [entry.logprob for entry in chat]:
        assert got == pytest.approx(whole.token_logprobs, abs=LOGPROB_ERROR)
    assert [(e.token, bytes(e.bytes).decode(), len(e.top_logprobs)) for e in chat] == [(t, t, 2) for t in whole.tokens]
    with pytest.raises(openai.BadRequestError, match="logprobs must then be true"):
        server.client.chat.completions.create(top_logprobs=2, **options)


def test_the_model_is_found_by_its_name(server):
    assert server.client.models.retrieve(server.model).id == server.model
    assert [server.get(f"/v1/models/{name}")[0] for name in (server.model, "other/model")] == [200, 404]


def test_steps_go_on_while_the_server_is_paused(server):
    """So no call of Ray's lies between two of them."""
    stream = server.complete("a", max_tokens=1900, logit_bias=LETTERS, stream=True)
    next(stream)
    server.process.send_signal(signal.SIGSTOP)
    try:
        time.sleep(0.2)
        before = sum(psutil.Process(server.ranks()[0]).cpu_times()[:2])
        time.sleep(1)
        worked = sum(psutil.Process(server.ranks()[0]).cpu_times()[:2]) - before
    finally:
        server.process.send_signal(signal.SIGCONT)
    with stream:
        assert len(list(islice(stream, 20))) == 20 and worked > 0.1


@pytest.mark.parametrize(
    "args, message",
    [
        (["--host=0.0.0.0"], "beyond loopback; set MOE_RUNTIME_API_KEY"),
        (["--spare-slots=1"], "with --ranks 1 it may be 0"),
        pytest.param(["--recovery=no"], "--recovery is 'no'; it must be", marks=pytest.mark.slow),
        pytest.param(["--grace=nan"], "--grace is nan; it must be", marks=pytest.mark.slow),
    ],
)
def test_bad_options_are_refused_before_the_ranks_start(folder, args, message):
    command = sys.executable, "-m", "moe_runtime", "serve", "--model", folder, "--port=0", *args
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and message in done.stderr and "Starting" not in done.stderr


@pytest.mark.slow
@pytest.mark.real_model
def test_the_official_client_talks_to_granite():
    with serving(DEFAULT_MODEL, "--ranks=2", gpu=torch.cuda.is_available()) as server:
        assert server.complete("The capital of France is", max_tokens=2).choices[0].text == " Paris"
        messages = [{"role": "user", "content": "What is the capital of Japan?"}]
        options = {"model": DEFAULT_MODEL, "messages": messages, "temperature": 0, "max_tokens": 12, "stream": True}
        pieces = [chunk.choices[0].delta.content for chunk in server.client.chat.completions.create(**options)]
        assert len(pieces) > 3 and "Tokyo" in "".join(pieces)
