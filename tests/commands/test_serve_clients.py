"""What any one client can ask of `moe-runtime serve`, or do to it. Costs are CPU time, so other load changes little."""

import asyncio
import contextlib
import resource
import select
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from transformers import AutoTokenizer

from overflowing import TILDE, save_overflowing

pytest.importorskip("ray")
openai = pytest.importorskip("openai")

from bad_requests import CHAT, COSTLY, flood, mixed, tiny_chunks  # noqa: E402
from servers import LETTERS, check_exit_without, http_post, serving, until  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
END, HELLO = 256, [{"role": "user", "content": "Hi"}]
TEMPLATE = """{% for m in messages %}{{ m.name }}{{ m.reasoning_content }}{{ m.content }}.{% endfor %}{{ extra }}
{%- if add_generation_prompt %} A:{% endif %}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_overflowing(tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))  # for our own sockets
    with serving(folder, descriptors=1024) as server:
        ask(server)
        yield server
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def ask(server, **fields):
    """The text, the reason for its end, and the number of its tokens."""
    status, body = server.post({"prompt": "abc", "max_tokens": 8, "temperature": 0, "logit_bias": LETTERS, **fields})
    assert status == 200, body
    return body["choices"][0]["text"], body["choices"][0]["finish_reason"], body["usage"]["completion_tokens"]


def refusal(server, body, path="/v1/completions"):
    status, reply = server.post(body, path)
    assert status == 400, reply
    return reply["error"]["message"]


def test_non_finite_logits_fail_their_request_alone_and_are_counted(server):
    want = ask(server)[0]
    neighbour = server.complete("abc", max_tokens=40, logit_bias=LETTERS, stream=True)
    first = next(neighbour)
    for temperature in (0, 1):  # in a prefill
        status, body = server.post({"prompt": "a~", "temperature": temperature})
        assert status == 500 and "NaN or infinite" in body["error"]["message"]
    broken = server.complete("abc", logit_bias={str(TILDE): 100}, stream=True)  # in a decode step
    assert next(broken).choices[0].text == "~"
    with pytest.raises(openai.APIError, match="NaN or infinite"):
        next(broken)
    text = "".join(chunk.choices[0].text for chunk in (first, *neighbour))
    assert len(text) == 40 and text[:8] == want[:8]
    assert server.metric("moe_non_finite_sequences_total") == 3 and server.metric("moe_recoveries_total") == 0


def test_ignore_eos_goes_on_past_the_end_token(server):
    ending = {"logit_bias": {END: 100}}
    assert ask(server, **ending) == ("", "stop", 1)
    assert ask(server, ignore_eos=True, **ending) == ("", "length", 8)
    assert ask(server, ignore_eos=True, skip_special_tokens=False, **ending)[0] == "<end>" * 8


def test_min_tokens_holds_off_end_tokens_and_stop_strings(server):
    assert ask(server, min_tokens=3, logit_bias={END: 100, 64: 50}) == ("aaa", "stop", 4)
    assert ask(server, min_tokens=3, stop_token_ids=[65], logit_bias={65: 100, 64: 50}) == ("aaa", "stop", 4)
    assert ask(server, min_tokens=3, stop="a", logit_bias={64: 100}) == ("aaa", "stop", 4)
    assert "at most max_tokens, 16" in refusal(server, {"prompt": "a", "min_tokens": 17})
    assert "may get 5000 more" in refusal(server, {"messages": HELLO, "min_tokens": 5000}, CHAT)


def test_stop_tokens_end_an_answer_and_a_stop_can_be_kept(server):
    only_a = {"logit_bias": {64: 100}}
    assert ask(server, stop_token_ids=[64], ignore_eos=True, **only_a) == ("", "stop", 1)
    assert ask(server, stop_token_ids=[64], include_stop_str_in_output=True, **only_a) == ("a", "stop", 1)
    assert ask(server, stop="aaa", include_stop_str_in_output=True, **only_a) == ("aaa", "stop", 3)
    assert "stop_token_ids has the token 999" in refusal(server, {"prompt": "a", "stop_token_ids": [999]})


def test_min_p_narrows_the_draw(server):
    sampled = {"temperature": 2, "seed": 3}
    assert ask(server, min_p=1, **sampled) == ask(server) != ask(server, **sampled)


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.complete("abc", max_tokens=3, logit_bias=LETTERS, stream=True, stream_options=options)
    assert [chunk.usage and chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_the_prompt_follows_its_fields(server):
    def length(path=CHAT, **fields):
        return server.post({"messages": HELLO, "max_tokens": 1, **fields}, path)[1]["usage"]["prompt_tokens"]

    assert length() == len("Hi. A:") == length(add_special_tokens=True) - 1
    assert length(add_generation_prompt=False) == len("Hi.")
    assert length(add_generation_prompt=False, continue_final_message=True) == len("Hi")
    assert length(chat_template_kwargs={"extra": "1234"}) == len("Hi.1234 A:")
    assert length(messages=[{**HELLO[0], "name": "Al", "reasoning": "hm"}]) == len("AlhmHi. A:")
    assert [length("/v1/completions", prompt="Hi", add_special_tokens=add) for add in (False, True)] == [2, 3]
    for name in ("chat_template", "tokenize", "tools"):
        assert name in refusal(server, {"messages": HELLO, "chat_template_kwargs": {name: "x"}}, CHAT)
    assert "tool_calls" in refusal(server, {"messages": [{**HELLO[0], "tool_calls": [{"id": "1"}]}]}, CHAT)


@pytest.mark.parametrize(
    "name, neutral, value",
    [
        ("guided_choice", None, ["yes", "no"]),
        ("guided_json", None, {}),
        ("guided_regex", "", "a+"),
        ("structured_outputs", {}, {"choice": ["yes"]}),
        ("allowed_token_ids", None, [1]),
        ("bad_words", [], ["a"]),
        ("use_beam_search", False, True),
        ("truncate_prompt_tokens", None, 1),
        ("prompt_logprobs", None, 0),
        ("return_token_ids", False, True),
        ("tool_choice", "auto", "required"),
        ("modalities", ["text"], ["text", "audio"]),
        ("reasoning_effort", None, "low"),
        ("thinking_token_budget", -1, 0),
        ("web_search_options", None, {}),
        ("chat_template", None, "x"),
    ],
)
def test_a_field_that_is_not_followed_is_refused_unless_it_asks_for_nothing(server, name, neutral, value):
    for path in ("/v1/completions", CHAT):
        body = {"prompt": "a", "messages": HELLO, "max_tokens": 1, "user": "me", "priority": 0, "unheard_of": [1]}
        assert server.post({**body, name: neutral}, path)[0] == 200
        assert f"{name} is not supported" in refusal(server, {**body, name: value}, path)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"stop": list("abcdefghijklmnopq")}, "stop: it has 17 strings; it may have 16"),
        ({"stop": ["a", ""]}, "stop.1: String should have at least 1 character"),
        ({"stop": ["a" * 257]}, "stop.0: String should have at most 256 characters"),
        ({"prompt": [1, "a"]}, "prompt: it must be a text, a list of token ids, or a list of either"),
        ({"logit_bias": {"1": float("nan")}}, "logit_bias: it must be"),
        ({"prompt": [{}] * 20000}, "the body has 20002 objects and lists; it may have 13568"),
        ({"prompt": '\\"{' * 20000}, "a prompt has at least"),  # braces in a text are no objects
        ({"messages": HELLO * 4097}, "messages: they have 4097 texts or more; the limit is 4096 tokens"),
        ({"logit_bias": {"1": 101}}, "logit_bias: it must be an object from token ids to numbers from -100 to 100"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type: Input"),
    ],
)
def test_a_refusal_names_the_cause(server, fields, message):
    assert message in refusal(server, {"prompt": "a", **fields}, CHAT if "messages" in fields else "/v1/completions")


def peak_megabytes(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


@pytest.mark.parametrize("name", COSTLY)
def test_a_megabyte_is_refused_for_little_work(server, name):
    path, body = COSTLY[name](10**6)
    before = server.cpu_seconds()
    assert len(refusal(server, body, path)) < 200
    assert server.cpu_seconds() - before < 0.3


def test_thirty_long_prompts_at_once_take_little_work_and_memory(server):
    before, peak = server.cpu_seconds(), peak_megabytes(server)
    with ThreadPoolExecutor(30) as pool:
        messages = list(pool.map(lambda _: refusal(server, COSTLY["text"](10**6)[1]), range(30)))
    assert server.cpu_seconds() - before < 2 and peak_megabytes(server) - peak < 100
    assert all("the limit is 4096" in message for message in messages)


def is_closed(client):
    client.setblocking(False)
    try:
        while client.recv(65536):
            pass
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def test_unfinished_bodies_hold_bounded_memory_and_keep_no_small_request_out(server):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect(http_post(b" " * 2**20)[:-1])) for _ in range(80)]
        assert ask(server)[1] == "length"
        refused, _, _ = select.select(clients, [], [], 10)
        assert 0 < len(refused) <= 16 and refused[0].recv(12) == b"HTTP/1.1 429"
    until(lambda: server.post(COSTLY["text"](10**6)[1])[0] == 400, 20)  # their room is free again


def test_a_body_in_tiny_chunks_is_read_slowly(server):
    with server.connect() as client:
        client.settimeout(2)
        before, start = server.cpu_seconds(), time.monotonic()
        with contextlib.suppress(TimeoutError):
            client.sendall(tiny_chunks(10**6))
        time.sleep(max(start + 2 - time.monotonic(), 0))
        assert server.cpu_seconds() - before < 0.5 + 0.2 * (time.monotonic() - start)


def test_a_flood_gets_a_small_share_of_the_server_and_no_line_in_its_log(server):
    requests, lines = mixed(), len(server.log)
    before, start = server.cpu_seconds(), time.monotonic()
    assert asyncio.run(flood(server.address, requests, clients=20, idle=0, seconds=6)) > 20
    assert server.cpu_seconds() - before < 1.2 + 0.4 * (time.monotonic() - start)
    assert len(server.log) == lines


def test_1100_idle_and_slow_connections_make_room_and_time_out(server):
    beginnings = [b"POST /v1/compl", http_post({"prompt": "a"})[:-1]] * 550
    process, lines = psutil.Process(server.process.pid), len(server.log)
    with contextlib.ExitStack() as stack:
        answer = stack.enter_context(server.complete("abc", max_tokens=4000, logit_bias=LETTERS, stream=True))
        clients = [stack.enter_context(server.connect()) for _ in range(1100)]
        # The kernel hands silent connections over seconds later. They would then be newer than the others.
        until(lambda: sum(map(is_closed, clients)) > 150, 30)
        clients += [stack.enter_context(server.connect(data)) for data in beginnings]
        assert server.get("/health")[0] == 200 and ask(server)[1] == "length"
        assert process.num_fds() < 950 and not is_closed(clients[-1])
        assert server.metric("moe_running_sequences") == 1  # on the oldest connection of all
        answer.close()
        dripping = stack.enter_context(server.connect(http_post(b" " * 1000)[:-1000]))

        def all_closed():
            time.sleep(0.5)
            with contextlib.suppress(OSError):
                dripping.send(b" ")
            return all(map(is_closed, [dripping, *clients]))

        until(all_closed, 30)
    assert len(server.log) == lines


def test_it_exits_when_its_raylet_dies(server):
    """This one comes last, and saves the start of another server."""
    check_exit_without(server, "raylet")
