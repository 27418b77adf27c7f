"""Real vLLM servers behind the gateway, under load: one hangs, one is slow, one joins and one leaves."""

import itertools
import json
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import real_engines
from real_engines import Servers, count, post, status, until_generated
from vllm_setup import ENGINE
from waiting import until

STALL = 5
CLIENTS = 6
WITH_RAY = Path(__file__).parents[3] / ".venv/bin/python"
LONG_PROMPT = [10 + at % 1_000 for at in range(4_000)]
SETTINGS = ENGINE | {"max_model_len": 4_096, "max_num_batched_tokens": 128}


def serve():
    command = ["-m", "vllm.entrypoints.openai.api_server", *real_engines.flags(SETTINGS)]
    return real_engines.server(*command, VLLM_SERVER_DEV_MODE="1")


@pytest.fixture(scope="module")
def servers():
    with Servers(serve) as servers:
        servers.start({}, {})
        yield servers


@pytest.fixture(params=[1, 2], ids=["one process", "two replicas"])
def gateway(request, servers, tmp_path):
    flags = f"--stall-seconds={STALL}", f"--replicas={request.param}"
    with real_engines.gateway(tmp_path, servers.roots, *flags, interpreter=WITH_RAY) as root:
        complete(root, [10])
        until(lambda: {upstream["fingerprint"] for upstream in status(root)["upstreams"]} == {"compared"})
        yield root


def complete(root, prompt, tokens=24):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    reply = json.loads(post(f"{root}/v1/completions", body | {"return_token_ids": True}))
    return reply["choices"][0]["token_ids"]


def field(gateway, name):
    return [upstream[name] for upstream in status(gateway)["upstreams"]]


def soon(condition):
    until(condition, lambda: time.sleep(0.05))


@contextmanager
def load(gateway, server):
    """Six clients send one new prompt after another. It yields how long each answer has taken.

    The slowest answers are those that a fault has hit, and each must be the server's own.
    """
    firsts, is_over, durations, answers = itertools.count(100), threading.Event(), [], []

    def ask():
        while not is_over.is_set():
            began, prompt = time.monotonic(), [next(firsts), 11, 12]
            ids = complete(gateway, prompt)
            durations.append(duration := time.monotonic() - began)
            answers.append((duration, prompt, ids))

    with ThreadPoolExecutor(CLIENTS) as pool:
        # A replica's first request waits while it probes how the servers sample, so that is left out.
        list(pool.map(lambda first: complete(gateway, [first], 1), range(20, 20 + 2 * CLIENTS)))
        clients = [pool.submit(ask) for _ in range(CLIENTS)]
        try:
            soon(lambda: len(durations) >= CLIENTS)
            yield durations
        finally:
            is_over.set()
        for client in clients:
            client.result()
        _, prompts, given = zip(*sorted(answers)[-2 * CLIENTS :], strict=True)
        assert tuple(pool.map(lambda prompt: complete(server, prompt), prompts)) == given


def engine_core_of(root):
    children = psutil.Process().children()
    (server,) = (child for child in children if f"--port={root.rpartition(':')[2]}" in child.cmdline())
    (core,) = (child for child in server.children() if "EngineCore" in " ".join(child.cmdline()))
    return core


def test_a_stopped_engine_fails_no_request_and_serves_again(servers, gateway):
    hung, other = servers.roots
    core = engine_core_of(hung)
    with load(gateway, other) as durations:
        soon(lambda: field(gateway, "requests")[0])
        usual, stopped_at = max(durations), time.monotonic()
        core.send_signal(signal.SIGSTOP)
        try:
            assert urllib.request.urlopen(f"{hung}/health").status == 200
            soon(
                lambda: (
                    field(gateway, "state") == ["stalled", "serving"] and not field(gateway, "requests")[0]
                )
            )
            moved_after, answered = time.monotonic() - stopped_at, len(durations)
            soon(lambda: len(durations) > answered + 12)
        finally:
            core.send_signal(signal.SIGCONT)
        assert count(gateway, "moves", "stalled") and count(gateway, "faults", "stall") == 1
        soon(lambda: field(gateway, "state") == ["serving"] * 2 and field(gateway, "requests")[0])
    print(
        f"moved after {moved_after:.1f} s; the longest request took {max(durations):.1f} s, not {usual:.1f}"
    )


def test_a_server_is_added_and_another_removed(servers, gateway):
    def remove(root):
        post(f"{gateway}/remove_worker?url={root}", {})

    first, second = servers.roots
    remove(second)
    with load(gateway, first):
        post(f"{gateway}/workers", {"url": second})
        soon(lambda: all(field(gateway, "requests")))
        remove(first)
        until_generated(gateway, 100)
    assert field(gateway, "url") == [second] and count(gateway, "moves", "removed")


def test_a_long_prefill_is_no_stall(gateway):
    began = time.monotonic()
    assert complete(gateway, [int(began) % 1_000, *LONG_PROMPT], 2)
    assert time.monotonic() - began > STALL, "the prompt is too short for this machine"
    assert not count(gateway, "faults", "stall") and not count(gateway, "moves", "stalled")


@pytest.mark.parametrize("is_around_us", [False, True])
def test_a_pause_is_no_stall(servers, gateway, is_around_us):
    roots = servers.roots if is_around_us else [gateway]
    with load(gateway, servers.roots[1]):
        for root in roots:
            post(f"{root}/pause?mode=keep", {})
        try:
            time.sleep(2 * STALL)
            assert field(gateway, "state") == ["paused"] * 2 and any(field(gateway, "requests"))
        finally:
            for root in roots:
                post(f"{root}/resume", {})
        soon(lambda: field(gateway, "state") == ["serving"] * 2)
    assert not count(gateway, "faults", "stall")
