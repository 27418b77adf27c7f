"""The official client, unchanged, on real vLLM behind the gateway. The tests that kill servers come last."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import real_engines
from real_engines import Servers, assert_alike, count, status, until_generated
from vllm_setup import ENGINE, MODEL
from waiting import until

SERVER = ENGINE | {
    "enable-scale-out": True,
    "enable-auto-tool-choice": True,
    "tool-call-parser": "hermes",
    "chat-template": Path(__file__).with_name("tools.jinja"),
    "chat-template-content-format": "string",
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {"type": "object", "properties": {"town": {"type": "string"}}},
        },
    }
]
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 12}
IDS = {"return_token_ids": True}
HELLO = [{"role": "user", "content": "Say hello."}]
COUNTING = "one, two, three, four, five,"


@pytest.fixture(scope="module")
def servers():
    command = ["-m", "vllm.entrypoints.openai.api_server", *real_engines.flags(SERVER)]
    with Servers(lambda: real_engines.server(*command)) as servers:
        servers.start({}, {})
        yield servers


@pytest.fixture(scope="module")
def gateway(servers, tmp_path_factory):
    with real_engines.gateway(tmp_path_factory.mktemp("store"), servers.roots) as root:
        yield root


def client(root):
    return openai.OpenAI(base_url=f"{root}/v1", api_key="unused", max_retries=0)


def play(root, town, turns, stream=False, **settings):
    """Asks for the weather twice, and adds each turn to `turns` as it comes."""
    messages, chat = [], client(root).chat.completions
    for question in (town, "Lima"):
        messages.append({"role": "user", "content": f"What is the weather in {question}?"})
        for _ in range(2):
            asked = GREEDY | {"messages": messages, "tools": TOOLS, "max_tokens": 40} | settings
            if stream:
                with chat.stream(**asked) as events:
                    choice = events.get_final_completion().choices[0]
            else:
                choice = chat.create(**asked).choices[0]
            calls = [
                call.model_dump(include={"id": True, "type": True, "function": {"name", "arguments"}})
                for call in choice.message.tool_calls or ()
            ]
            turns.append(
                (choice.message.content or "", [call["function"] for call in calls], choice.finish_reason)
            )
            messages.append(
                {"role": "assistant", "content": choice.message.content}
                | ({"tool_calls": calls} if calls else {})
            )
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": "cold"} for call in calls]
            if not calls:
                break
    return turns


@pytest.fixture(scope="module")
def direct(servers):
    turns = play(servers.roots[0], "Oslo", [])
    assert [reason for *_, reason in turns] == ["tool_calls", "stop"] * 2, turns
    assert json.loads(turns[0][1][0]["arguments"]) == {"town": "Oslo"}
    return turns


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_episode_is_what_the_server_gives_directly(gateway, direct, stream):
    before = count(gateway, "calls", "new")
    assert play(gateway, "Oslo", [], stream) == direct
    assert count(gateway, "calls", "new") == before + 4


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": COUNTING}),
        (
            "/v1/completions",
            IDS | {"prompt": [[1, 5, 9], [7, 8]], "logprobs": 3, "return_tokens_as_token_ids": True},
        ),
        (
            "/v1/completions",
            IDS | {"prompt": ["Hi", "Bye"], "n": 2, "seed": 3, "temperature": 1, "logprobs": 0},
        ),
        ("/v1/completions", IDS | {"prompt": COUNTING, "stop": ["n, e"], "logprobs": 1}),
        ("/v1/completions", {"prompt": COUNTING, "stop": "n, e", "include_stop_str_in_output": True}),
        ("/v1/completions", IDS | {"prompt": COUNTING, "stop_token_ids": [28], "min_tokens": 3}),
        (
            "/v1/chat/completions",
            IDS | {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "max_tokens": 40},
        ),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "return_tokens_as_token_ids": True}),
        ("/v1/chat/completions", {"messages": HELLO, "n": 2, "seed": 3, "temperature": 1}),
        ("/v1/chat/completions", IDS | {"messages": HELLO, "stop": ["o"]}),
        (
            "/inference/v1/generate",
            {"token_ids": [1, 5, 9], "sampling_params": {"max_tokens": 6, "seed": 1, "logprobs": 2}},
        ),
    ],
)
def test_a_reply_has_the_servers_own_fields(servers, gateway, path, body):
    body = {"model": MODEL} | body if "token_ids" in body else GREEDY | body
    expected, got = (json.loads(real_engines.post(root + path, body)) for root in (servers.roots[0], gateway))
    assert got["rl_checkpoint"]
    assert_alike(got, expected)


def test_a_stream_of_completions_adds_up_to_the_servers(servers, gateway):
    def streamed(root):
        options = {
            "prompt": COUNTING,
            "stop": ["n, e"],
            "logprobs": 1,
            "stream_options": {"include_usage": True},
        }
        *chunks, last = client(root).completions.create(**GREEDY, **options, stream=True)
        choices = [chunk.choices[0] for chunk in chunks]
        tokens = [token for choice in choices for token in choice.logprobs.tokens]
        return "".join(choice.text for choice in choices), tokens, choices[-1].finish_reason, last.usage

    assert streamed(gateway) == streamed(servers.roots[0])


@pytest.mark.parametrize("change", [{"model": "other"}, {"max_tokens": 10_000}, {"temperature": -1}])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_an_error_is_the_servers_own(servers, gateway, change, route):
    def error(root):
        with pytest.raises(openai.APIStatusError) as raised:
            if route == "chat":
                client(root).chat.completions.create(**GREEDY | change, messages=HELLO)
            else:
                client(root).completions.create(**GREEDY | change, prompt=[1, 2])
        return raised.value.status_code, raised.value.body

    assert error(gateway) == error(servers.roots[0])


@pytest.mark.parametrize("more", range(1, 7))
def test_text_is_right_after_a_cut_inside_a_character(gateway, servers, more):
    """The client hangs up and retries. Each of these characters takes two or three tokens."""
    body = GREEDY | {"prompt": "猫犬鳥魚猫犬鳥魚猫犬鳥魚猫犬鳥魚", "max_tokens": 20, "seed": more}
    expected = client(servers.roots[0]).completions.create(**body).choices[0].text
    with client(gateway).completions.create(**body, stream=True) as stream:
        for _ in range(more):
            next(stream)
    reply = client(gateway).completions.create(**body)
    assert 0 < reply.rl_checkpoint[0]["reused_tokens"] < 20
    assert reply.choices[0].text == expected and "猫" in expected


def test_a_server_killed_in_mid_answer_shows_no_error(servers, gateway, direct):
    before, turns = count(gateway, "continuations", ""), []
    with ThreadPoolExecutor() as pool:
        playing = pool.submit(play, gateway, "Oslo", turns)
        until_generated(gateway, 8)
        (busy,) = (one["url"] for one in status(gateway)["upstreams"] if one["requests"])
        assert not turns
        servers.kill(busy)
        assert playing.result() == direct
    assert count(gateway, "continuations", "") == before + 1


def test_after_everything_is_killed_replay_returns_finished_turns_and_the_cut_one_goes_on(servers, tmp_path):
    sampled, turns = {"temperature": 0.3}, []
    with ThreadPoolExecutor() as pool:
        with real_engines.gateway(tmp_path, servers.roots) as gateway:
            playing = pool.submit(play, gateway, "Oslo", turns, **sampled)
            until(lambda: len(turns) == 2)
            finished = count(gateway, "tokens", "generated")
            until_generated(gateway, 8)
        servers.kill(*servers.roots)
        assert isinstance(playing.exception(), openai.APIConnectionError) and len(turns) == 2
    with real_engines.gateway(tmp_path, servers.start({}), "--replay") as gateway:
        again = play(gateway, "Oslo", [], **sampled)
        assert again[:2] == turns and len(again) > 2
        assert count(gateway, "calls", "replay") == 3 and count(gateway, "continuations", "") == 1
        assert count(gateway, "tokens", "reused") > finished
