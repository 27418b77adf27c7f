"""Chunks on real vLLM with the V2 runner: the replies, the flush before an update, and the cost of a kill."""

import json
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import real_engines
import reciter
import reciting_vllm
from differential import assert_same_replies
from real_engines import count, post, status
from vllm_cases import VLLMDraws
from waiting import until

COMPLETIONS, CHAT, TOKENS = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"
DEFAULT_INTERVAL = "--stream-every=1"
LENGTH = 240


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reciter.make_model(tmp_path_factory.mktemp("model"))


def request_for(number, length=LENGTH):
    """The route and the body of a request for random letters. The routes take turns."""
    settings = {"max_tokens": length, "seed": number, "ignore_eos": True}
    noise = reciter.make_tokenizer().encode(reciter.NOISE)
    path, prompt = [
        (COMPLETIONS, settings | {"prompt": [5, *noise]}),
        (CHAT, settings | {"messages": [{"role": "user", "content": reciter.NOISE}]}),
        (TOKENS, {"token_ids": [5, *noise], "sampling_params": settings}),
    ][number % 3]
    return path, prompt | {"model": "reciter", "return_token_ids": True}


def ask(root, request):
    reply = json.loads(post(root + request[0], request[1]))
    return reply["choices"][0]["token_ids"], reply.get("rl_checkpoint", [None])[0]


def drawn_so_far(server):
    with urllib.request.urlopen(f"{server}/metrics") as response:
        return int(float(re.search(rb"\nvllm:generation_tokens_total\S* (\S+)", response.read())[1]))


def wait_for(condition):
    until(condition, lambda: time.sleep(0.02))


def finish_probes(gateway):
    """The server counts their tokens too. Each route has some of its own."""
    for number in range(100, 103):
        ask(gateway, request_for(number, 4))
    wait_for(lambda: status(gateway)["upstreams"][0]["fingerprint"] == "compared")


class TestOnAServerThatCannotBeUpdated:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model):
        with reciting_vllm.serve(model, reciting_vllm.REASONING, runner=2) as server:
            yield server

    def test_whole_replies_are_the_servers_own(self, server, tmp_path):
        """A chunked stream has few events, so the cuts come early."""
        tokenizer = reciter.make_tokenizer()
        draws = [VLLMDraws(seed, tokenizer, keys_noise=True, reasons=True) for seed in range(5000, 5160)]
        cases = [
            draw.case([draw.chat, draw.completion, draw.tokens][at % 3]) for at, draw in enumerate(draws)
        ]
        cases = [
            case._replace(headers={}, cuts=[cut % 3 for cut in case.cuts])
            for case in cases
            if not case.body.get("stream")
        ]
        seen = assert_same_replies(server, tmp_path, cases, flags=["--stream-every=3"])
        assert seen["chunks"] > 2 * len(cases) and seen["continuations"] > len(cases) / 5

    def test_a_kill_costs_about_one_interval_and_changes_no_token(self, server, tmp_path):
        """It may cost each call one chunk, and the tokens since the last save, which may be late."""
        requests = list(map(request_for, range(3)))
        with ThreadPoolExecutor(len(requests)) as pool:
            expected = [ids for ids, _ in pool.map(lambda request: ask(server, request), requests)]
            with real_engines.gateway(tmp_path, [server], DEFAULT_INTERVAL) as gateway:
                finish_probes(gateway)
                first = drawn_so_far(server)
                running = [pool.submit(ask, gateway, request) for request in requests]
                marks = []
                for share in (0.2, 0.4, 0.6, 0.8):
                    wait_for(
                        lambda share=share: drawn_so_far(server) - first > share * LENGTH * len(requests)
                    )
                    marks.append((time.monotonic(), drawn_so_far(server) - first))
                size = count(gateway, "tokens", "generated") / count(gateway, "chunks", "")
                drawn = drawn_so_far(server) - first
            assert all(request.exception() for request in running)
            with real_engines.gateway(tmp_path, [server], DEFAULT_INTERVAL) as gateway:
                again = list(pool.map(lambda request: ask(gateway, request), requests))
        (began, before), *_, (ended, after) = marks
        rate, lost = (
            (after - before) / (ended - began),
            drawn - sum(note["reused_tokens"] for _, note in again),
        )
        print(f"{rate / len(requests):.0f} tokens a second for each request, in chunks of {size:.0f}")
        print(f"the kill cost {lost} of {drawn} tokens, which are those of {lost / rate:.2f} s")
        assert [ids for ids, _ in again] == expected
        assert size > 2 and 0 < lost <= len(requests) * size + 2 * rate


def test_an_update_in_a_pause_keeps_every_token_that_the_server_has_drawn(model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    requests = [request_for(number, 90) for number in range(3)]
    with (
        reciting_vllm.serve(model, reciting_vllm.TOOLS, runner=2) as server,
        real_engines.gateway(tmp_path, [server], DEFAULT_INTERVAL) as gateway,
        ThreadPoolExecutor(len(requests)) as pool,
    ):
        expected = [ids for ids, _ in pool.map(lambda request: ask(server, request), requests)]
        post(f"{gateway}/update_weight_version", {"new_version": "first"})
        finish_probes(gateway)
        first, had = drawn_so_far(server), count(gateway, "tokens", "generated")
        running = [pool.submit(ask, gateway, request) for request in requests]
        wait_for(lambda: drawn_so_far(server) - first > 20 * len(requests))
        wait_for(lambda: drawn_so_far(server) - first > count(gateway, "tokens", "generated") - had + 3)
        post(f"{gateway}/pause?mode=keep", {})
        drawn, arrived = drawn_so_far(server) - first, count(gateway, "tokens", "generated") - had
        post(f"{gateway}/update_weight_version", {"new_version": "second"})
        post(f"{gateway}/resume", {})
        replies = [request.result() for request in running]
        assert count(gateway, "faults", "lost_chunk") == 0
    print(f"{drawn - arrived} of {drawn} tokens waited on the server at the update")
    assert [ids for ids, _ in replies] == expected
    assert arrived < drawn == sum(note["versions"][0]["end"] for _, note in replies)
    assert all(len(note["versions"]) == 2 for _, note in replies)
