"""`/generate` on real SGLang behind the gateway. The tests that kill servers come last."""

import json
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import real_engines
import sglang_setup
from real_engines import Servers, assert_alike, count, status, until_generated
from tiny_llama import save_byte_tokenizer

PROMPT = [10, 20, 30]
TIMES = ("e2e_latency", "response_sent_to_client_ts", "cached_tokens", "cached_tokens_details")
"""These depend on the moment at which a request is sent."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The second sends only the new tokens in each event."""
    model = real_engines.make_model(tmp_path_factory.mktemp("moe"), 0, experts=True)
    save_byte_tokenizer(model)
    with Servers(lambda **settings: sglang_setup.serve(model, settings)) as servers:
        servers.start({}, {"incremental-streaming-output": True})
        yield servers


@pytest.fixture(scope="module")
def gateway(servers, tmp_path_factory):
    with real_engines.gateway(tmp_path_factory.mktemp("store"), servers.roots) as root:
        yield root


def asking(limit=12, params=None, **fields):
    params = {"max_new_tokens": limit, "sampling_seed": 7, "ignore_eos": True} | (params or {})
    return {"input_ids": PROMPT, "return_logprob": True, "sampling_params": params} | fields


def generate(root, body):
    return json.loads(real_engines.post(f"{root}/generate", body))


LONG = asking(120, {"temperature": 0.7}, return_routed_experts=True, top_logprobs_num=2)


@pytest.mark.parametrize(
    "body",
    [
        asking(),
        asking(return_logprob=False, input_ids=None, text="Hello"),
        asking(params={"temperature": 0, "n": 2}),
        asking(input_ids=[PROMPT, [7, 8]], top_logprobs_num=3, return_text_in_logprobs=True),
        asking(params={"top_k": 5}, return_sampling_mask=True, return_routed_experts=True),
        asking(40, {"stop": list("abcdefghijklmnopqrstuvwxyz")}),
        asking(40, {"stop_token_ids": list(range(60, 120)), "ignore_eos": False, "min_new_tokens": 3}),
    ],
)
def test_a_reply_has_the_servers_own_fields(servers, gateway, body):
    got = generate(gateway, body)
    assert (got if isinstance(got, dict) else got[0])["rl_checkpoint"]
    assert_alike(got, generate(servers.roots[0], body), ignoring=TIMES)


@pytest.mark.parametrize("which", [0, 1])
def test_a_stream_is_cumulative_or_not_as_the_servers_is(servers, tmp_path, which):
    def streamed(root):
        *lines, done = real_engines.post(f"{root}/generate", asking(stream=True)).split(b"\n\n")[:-1]
        assert done == b"data: [DONE]"
        events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
        shown = events if which else events[-1:]
        ids = [token for event in shown for token in event["output_ids"]]
        return ids, "".join(event["text"] for event in shown), events[-1]["meta_info"]["finish_reason"]

    with real_engines.gateway(tmp_path, [servers.roots[which]]) as gateway:
        assert streamed(gateway) == streamed(servers.roots[which])


@pytest.mark.parametrize("body", [asking(10_000), asking(params={"temperature": -1})])
def test_an_error_is_the_servers_own(servers, gateway, body):
    def error(root):
        with pytest.raises(urllib.error.HTTPError) as raised:
            generate(root, body)
        return raised.value.code, json.load(raised.value)["error"]["message"]

    assert error(gateway) == error(servers.roots[0])


@pytest.mark.parametrize("hides", [False, True])
def test_an_abort_before_an_update_is_hidden_if_the_user_asks(servers, tmp_path, hides):
    expected = generate(servers.roots[0], LONG)["output_ids"]
    with real_engines.gateway(tmp_path, servers.roots, *["--hide-aborts"] * hides) as gateway:
        with ThreadPoolExecutor() as pool:
            running = pool.submit(generate, gateway, LONG)
            until_generated(gateway, 3)
            real_engines.post(f"{gateway}/abort_request", {"abort_all": True}, sglang_setup.ADMIN_KEY)
        ids, reason = running.result()["output_ids"], running.result()["meta_info"]["finish_reason"]["type"]
        assert count(gateway, "continuations", "") == hides
    assert (reason, len(ids) == len(expected)) == ("length" if hides else "abort", hides)
    assert ids == expected[: len(ids)]


def test_a_server_killed_in_mid_answer_shows_no_error(servers, gateway):
    expected = generate(servers.roots[0], LONG)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(generate, gateway, LONG)
        until_generated(gateway, 3)
        (busy,) = (one["url"] for one in status(gateway)["upstreams"] if one["requests"])
        servers.kill(busy)
    assert count(gateway, "continuations", "") == 1
    assert_alike(running.result(), expected, ignoring=TIMES)


def test_after_everything_is_killed_replay_returns_the_finished_call_and_the_cut_one_goes_on(
    servers, tmp_path
):
    expected, unseeded = generate(servers.roots[0], LONG), asking(params={"sampling_seed": None})
    with ThreadPoolExecutor() as pool:
        with real_engines.gateway(tmp_path, servers.roots) as gateway:
            finished = generate(gateway, unseeded)
            running = pool.submit(generate, gateway, LONG)
            until_generated(gateway, 30)
        servers.kill(*servers.roots)
        assert isinstance(running.exception(), OSError)
    with real_engines.gateway(tmp_path, servers.start({}), "--replay") as gateway:
        assert_alike(generate(gateway, unseeded), finished)
        assert count(gateway, "tokens", "generated") == 0
        assert_alike(again := generate(gateway, LONG), expected, ignoring=TIMES)
    assert 0 < again["rl_checkpoint"][0]["reused_tokens"] < 120
