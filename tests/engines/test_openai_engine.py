import asyncio
import json
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from completions_server import END, Server, after, chunk, event, events
from manual import function_in_the_manual

from rl_checkpoint import Capture, config, restore
from rl_checkpoint.engines import EngineError
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.vllm_request import PROBE_ANSWER
from rl_checkpoint.wire.client import ServerClient
from rl_checkpoint.wire.vllm import RESET_CACHE


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0.001))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Server() as server:
        yield server


@pytest.fixture
def generate(server, capture):
    def run(capture=capture, keep_open=False, **options):
        async def scenario():
            async with OpenAIEngine(server.url, "m", capture, **options) as engine:
                return await asyncio.gather(
                    *(engine.generate(c, keep_open=keep_open) for c in capture.calls())
                )

        return asyncio.run(scenario())

    return run


def begin(capture, first=0, saved=0, limit=8, **sampling):
    capture.begin("a", [first], max_new_tokens=limit, sampling=sampling)
    ids = list(range(first + 1, first + 1 + saved))
    capture.append("a", ids, [-token / 128 for token in ids])


def tokens(capture):
    prefix = capture.prefix("a")
    assert prefix.logprobs.tolist() == [-token / 128 for token in prefix.token_ids.tolist()]
    return prefix.token_ids.tolist()


def restarted(sink, capture):
    again = Capture(sink)
    again.resume(restore(sink, capture.cut()).prefixes["a"])
    return again


def test_limit_8_cut_at_5_asks_for_3_and_leaves_no_setting_to_the_server(server, capture, generate):
    begin(capture, saved=5, min_tokens=7)
    assert generate() == ["length"] and tokens(capture) == [*range(1, 9)]
    (body,) = server.requests
    assert (body["prompt"], body["max_tokens"], body["min_tokens"]) == ([*range(6)], 3, 2)
    assert {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"} <= body.keys()
    assert [headers["Authorization"] for headers in server.headers] == [None]


def test_a_cut_at_the_limit_makes_no_request(server, capture, generate):
    begin(capture, saved=8)
    assert generate() == ["length"] and not server.requests
    assert capture.prefix("a").finish_reason == "length"


def test_the_context_that_the_server_lists_limits_a_call(server, capture, generate):
    begin(capture, saved=2, limit=None)
    with pytest.raises(EngineError, match="needs max_new_tokens"):
        generate()
    server.context_length = 6
    assert generate() == ["length"] and tokens(capture) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "tail",
    [
        [],
        [b"data: [DONE]\n\n"],
        [chunk([4])[:30]],
        [chunk([4])[:30] + b"\n\n"],
        [event({"error": {"message": "the worker died", "code": 500}}), b"data: [DONE]\n\n"],
        [event({"error": "the worker died"})],
        [chunk([], "error")],
    ],
)
def test_a_broken_stream_goes_on_from_the_prefix(server, capture, generate, tail):
    begin(capture)
    server.faults = [after(3, *tail), after(3, *tail)]
    assert generate(retries=0) == ["length"] and tokens(capture) == [*range(1, 9)]
    assert server.prompts == [[0], [0, 1, 2], [0, 1, 2, 3, 4]]


def final_count(count):
    return event({"choices": [], "usage": {"completion_tokens": count}})


@pytest.mark.parametrize(
    ("wrong", "second_prompt"),
    [
        ([chunk([1, 2], count=2), chunk([4], count=4), chunk([5], count=5)], [0, 1]),
        ([chunk([1], count=1), chunk([1, 2], count=2)], [0]),
        ([chunk([1, 2]), chunk([4, 5, 6, 7, 8], "length"), final_count(8)], [0]),
        ([chunk([1]), chunk([1, 2]), chunk([1, 2, 3]), chunk([1, 2, 3, 4])], [0]),
    ],
    ids=["dropped", "cumulative", "dropped, with only a final count", "cumulative, with no count"],
)
def test_a_stream_that_drops_or_repeats_ids_is_noticed(server, capture, generate, wrong, second_prompt):
    begin(capture)
    server.faults = [lambda body: wrong]
    assert generate() == ["length"] and tokens(capture) == [*range(1, 9)]
    assert server.prompts == [[0], second_prompt]
    assert server.requests[0]["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}


def test_a_server_that_always_miscounts_is_named(server, capture, generate):
    begin(capture)
    server.faults = [lambda body: [chunk([1], count=1), chunk([1, 2], count=2)]] * 3
    with pytest.raises(EngineError, match="brought 3 tokens, but the server counts 2"):
        generate(retries=2)
    assert tokens(capture) == []


def test_options_reach_the_server(server, capture):
    begin(capture, min_p=0.1, logit_bias={5: -1})

    async def scenario():
        async with OpenAIEngine(server.url, "m", capture) as engine:
            await engine.generate("a", lora="adapter", priority=-2, cache_salt="s", data_parallel_rank=1)

    asyncio.run(scenario())
    sent = {"model": "adapter", "priority": -2, "cache_salt": "s", "min_p": 0.1, "logit_bias": {"5": -1.0}}
    assert server.requests[0].items() >= sent.items() and server.headers[0]["X-data-parallel-rank"] == "1"


def test_routes_are_refused_on_a_server_of_unknown_kind(generate):
    with pytest.raises(EngineError, match="routes need vLLM or SGLang"):
        generate(routes=True)


def test_an_image_placeholder_that_the_tokenizer_knows_is_refused(server, capture, generate):
    begin(capture, first=7)
    with pytest.raises(ValueError, match="call 'a': token 7 stands for an image"):
        generate(tokenizer=SimpleNamespace(decode=str, get_added_vocab=lambda: {"<|image_pad|>": 7}))
    assert not server.requests


def test_a_silent_server_is_asked_again(server, capture, generate):
    begin(capture)
    server.faults = [server.stall(3)]
    assert generate(timeout=0.3) == ["length"] and tokens(capture) == [*range(1, 9)]
    assert len(server.requests) >= 2


def test_events_may_be_split_anywhere_and_hold_several_tokens(server, capture, generate):
    begin(capture)
    data = (b": ping\n\n" + chunk([1, 2, 3]) + chunk([4, 5], "stop")).replace(b"\n", b"\r\n")
    server.faults = [lambda body: [data[at : at + 7] for at in range(0, len(data), 7)]]
    assert generate() == ["stop"] and tokens(capture) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("fault", [(503, "busy"), (429, "slow down"), after(0)])
def test_retries_end(server, capture, generate, fault):
    begin(capture, saved=2)
    server.faults = [fault] * 9
    with pytest.raises(EngineError, match=r"call 'a'.*tried 3 times"):
        generate(retries=2)
    assert len(server.requests) == 3 and tokens(capture) == [1, 2]
    assert capture.prefix("a").finish_reason is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((400, '{"error": {"message": "too long"}}'), "400: too long"),
        ((404, ""), "ends in /v1"),
        ((200, "{}"), "not with a stream"),
        (after(0, event({"error": {"message": "too long", "code": 400}})), "400: too long"),
        (after(0, event({"choices": [{"text": "Hi"}]})), "return_token_ids"),
        (after(0, event({"choices": [{"token_ids": [1]}]})), "a log-prob for each"),
        (after(0, chunk([-1])), "a valid id"),
    ],
)
def test_a_refusal_is_not_tried_again(server, capture, generate, fault, cause):
    begin(capture)
    server.faults = [fault]
    with pytest.raises(EngineError, match=f"call 'a'.*{cause}"):
        generate()
    assert len(server.requests) == 1 and tokens(capture) == []


def test_the_key_is_sent_and_never_shown(server, capture, generate, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")
    begin(capture)
    server.faults = [(500, "sk-secret broke it"), (401, json.dumps({"error": {"message": "bad sk-secret"}}))]
    with pytest.raises(EngineError, match="check OPENAI_API_KEY") as caught:
        generate()
    assert [headers["Authorization"] for headers in server.headers] == ["Bearer sk-secret"] * 2
    assert "broke it" in caplog.text and "secret" not in caplog.text + str(caught.value)


def test_an_abort_that_returns_nothing_leaves_5_tokens_and_an_open_call(server, capture, generate):
    begin(capture)
    server.faults = [after(5, chunk([], "abort")), after(0, chunk([], "abort"))]
    for _ in range(2):
        assert generate() == ["abort"] and tokens(capture) == [1, 2, 3, 4, 5]
        assert capture.prefix("a").finish_reason is None


def test_a_stream_cut_between_the_end_token_and_the_finish_does_not_run_on(server, capture, generate):
    begin(capture, first=END - 3)
    server.faults = [after(3)]
    assert generate() == ["stop"] and tokens(capture) == [END - 2, END - 1, END]
    assert len(server.requests) == 2


def test_a_turn_that_the_server_ended_stays_ended_until_context_comes(server, sink, capture, generate):
    begin(capture, first=END - 2)
    assert generate(keep_open=True) == ["stop"]
    again = restarted(sink, capture)
    assert generate(again, keep_open=True) == ["stop"] and len(server.requests) == 1
    again.append_context("a", [10])
    assert generate(again) == ["length"]
    assert again.prefix("a").token_ids.tolist() == [END - 1, END, *range(10, 17)]


class Letters:
    def decode(self, ids, **options):
        return "".join(chr(ord("a") + token) for token in ids)


@pytest.mark.parametrize(("stop", "end"), [("cde", 4), ("cdx", 8)])
def test_a_stop_string_across_the_cut_ends_as_without_it(server, capture, generate, stop, end):
    begin(capture, saved=3, stop=stop)
    server.faults = [lambda body: [chunk([4, 5, 6]), chunk([7, 8], "length")]]
    generate(tokenizer=Letters())
    assert tokens(capture) == [*range(1, end + 1)] and "stop" not in server.requests[0]


def test_no_two_samples_and_no_two_parts_share_a_seed(server, capture, generate):
    for sample in range(4):
        capture.begin(f"p/{sample}", [0], max_new_tokens=8)
    server.faults = [after(3)]
    generate()
    assert len({body["seed"] for body in server.requests}) == len(server.requests) == 5


@pytest.mark.parametrize("loaded", [True, False])
def test_penalties_go_on_only_if_the_server_shows_the_processor(server, capture, generate, loaded):
    begin(capture, saved=3, presence_penalty=0.5)
    server.faults = [after(2), (lambda body: [chunk(PROBE_ANSWER, "length")]) if loaded else events]
    assert generate() == ["length"] and tokens(capture) == [*range(1, 9)]
    assert server.prompts[-1] == ([0, 1, 2, 3] if loaded else [0])
    assert ("engine_restarts" in capture.prefix("a").metadata) != loaded
    assert len(server.requests) == 3


def test_concurrency_is_bounded(server, capture, generate):
    together, open_now, most = threading.Barrier(3, timeout=20), set(), []

    def counted(body):
        open_now.add(body["seed"])
        together.wait()
        most.append(len(open_now))
        together.wait()
        open_now.remove(body["seed"])
        return events(body)

    for sample in range(9):
        capture.begin(f"p/{sample}", [0], max_new_tokens=2)
    server.faults = [counted] * 9
    assert generate(concurrency=3) == ["length"] * 9 and max(most) == 3


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1/v1", "", "http://127.0.0.1:x/v1", "http://me:secret@127.0.0.1/v1"]
)
def test_a_bad_url_is_refused_and_not_quoted(capture, url):
    with pytest.raises(ValueError, match="the server's URL must be like") as caught:
        OpenAIEngine(url, "m", capture)
    assert "secret" not in str(caught.value)


def test_it_needs_neither_torch_nor_transformers():
    code = "import sys, rl_checkpoint.engines.openai; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_in_the_docs_continues_its_run(server, tmp_path, monkeypatch):
    roll_out = function_in_the_manual("roll_out")
    monkeypatch.chdir(tmp_path)
    server.faults = [after(3), (400, "refused")]
    with pytest.raises(EngineError, match="refused"):
        asyncio.run(roll_out(server.url, "m", {"a": [0]}))
    (prefix,) = asyncio.run(roll_out(server.url, "m", {"a": [0]}))
    assert prefix.token_ids.tolist() == [*range(1, 65)] and server.prompts[-1] == [0, 1, 2]


@pytest.mark.parametrize("status", [500, 503])
def test_an_update_resets_the_cache_though_the_list_of_models_fails(server, capture, status):
    async def scenario():
        async with OpenAIEngine(server.url, "m", capture) as engine, engine.weight_update(1):
            server.listing = status, "{}"

    server.listing = 200, json.dumps({"data": [{"id": "m", "owned_by": "vllm"}]})
    asyncio.run(scenario())
    assert server.paths == ["/reset_prefix_cache?reset_running_requests=true&reset_external=true"]


def salts_of_three_versions(server, capture):
    """For each policy version, the `cache_salt` sent for two plain calls and one with a salt of its own."""

    async def scenario():
        async with OpenAIEngine(server.url, "m", capture) as engine:
            for version in range(3):
                if version:
                    async with engine.weight_update(version):
                        pass
                for index, salt in enumerate([None, None, "tenant"]):
                    capture.begin(call_id := f"{version}/{index}", [0], max_new_tokens=2)
                    await engine.generate(call_id, cache_salt=salt)
                    engine._leases.findings.clear()  # As if the server had restarted.

    asyncio.run(scenario())
    salts = [body.get("cache_salt") for body in server.requests if "vllm_xargs" in body]  # Not the probes.
    assert len(salts) == 9
    return salts[:3], salts[3:6], salts[6:]


@pytest.mark.parametrize("owner", ["vllm", "proxy"])
def test_new_weights_never_use_an_old_prefix_cache_that_cannot_be_reset(server, capture, owner):
    server.listing = 200, json.dumps({"data": [{"id": "m", "owned_by": owner}]})
    versions = salts_of_three_versions(server, capture)
    refused_resets = [path for path in server.paths if path.startswith("/reset_prefix_cache")]
    assert len(refused_resets) == (2 if owner == "vllm" else 0)
    assert versions[0] == [None, None, "tenant"]
    assert all(first == second != tenant for first, second, tenant in versions)
    assert len({salt for salts in versions for salt in salts}) == 6


def test_salts_stay_as_they_are_where_the_prefix_cache_is_reset(server, capture, monkeypatch):
    send = ServerClient.json

    async def with_a_reset_route(client, path, *arguments):
        return {} if path == RESET_CACHE else await send(client, path, *arguments)

    monkeypatch.setattr(ServerClient, "json", with_a_reset_route)
    server.listing = 200, json.dumps({"data": [{"id": "m", "owned_by": "vllm"}]})
    assert salts_of_three_versions(server, capture) == ([None, None, "tenant"],) * 3


@pytest.mark.parametrize("logprob", [7.5, float("nan")])
def test_a_number_that_is_no_log_prob_is_refused(server, capture, generate, logprob):
    begin(capture)
    choice = {"token_ids": [1], "logprobs": {"token_logprobs": [logprob]}, "finish_reason": "stop"}
    server.faults = [after(0, event({"choices": [choice]}))]
    with pytest.raises(EngineError, match="NaN or above 0"):
        generate()
    assert tokens(capture) == []


def test_an_adapter_without_a_name_is_refused(server, capture, generate):
    begin(capture)
    with pytest.raises(ValueError, match="lora"):
        generate(lora="")
    assert not server.requests


@pytest.mark.parametrize("keep_open", [False, True])
def test_an_end_token_that_falls_on_the_limit_is_a_stop(server, capture, generate, keep_open):
    begin(capture, limit=2)
    server.faults = [lambda body: [chunk([1]), chunk([2], "stop")]]
    assert generate(keep_open=keep_open) == generate(keep_open=keep_open) == ["stop"]


def test_an_end_token_on_the_limit_is_a_stop_also_if_that_is_said_in_an_event_of_its_own(
    server, capture, generate
):
    begin(capture, first=END - 2, limit=2)

    def slowly(body):
        for data in events(body):
            yield data
            time.sleep(0.02)

    server.faults = [slowly]
    assert generate() == ["stop"]


def test_a_weight_update_keeps_the_token_that_was_held_back(server, capture):
    async def scenario():
        async with OpenAIEngine(server.url, "m", capture) as engine:
            running = asyncio.create_task(engine.generate("a"))
            while engine.tokens_generated < 2:
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.01)
            async with engine.weight_update(1):
                pass
            await running

    begin(capture)
    server.faults = [server.stall(3)]
    asyncio.run(scenario())
    assert (
        tokens(capture) == [*range(1, 9)]
        and capture.prefix("a").policy_versions.tolist() == [0] * 3 + [1] * 5
    )
