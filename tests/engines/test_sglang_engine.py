"""Faults that a real SGLang shows only in a race. tests/sglang_env has the tests on a real one."""

import asyncio
import time

import pytest
from completions_server import Server, event
from waiting import until

from rl_checkpoint import config
from rl_checkpoint.engines import EngineError, WeightsError
from rl_checkpoint.engines.sglang import SGLangEngine

LENGTH = {"type": "length", "length": 4}


def chunk(ids, count, finish=None, version="default", spans=None, **meta):
    meta |= {
        "output_token_logprobs": [[-token / 128, token, None] for token in ids],
        "completion_tokens": count,
        "finish_reason": finish,
        "weight_version": version,
    }
    if spans:
        meta["weight_versions"] = [{"version": v, "start": start, "end": end} for v, start, end in spans]
    return event({"output_ids": ids, "meta_info": meta})


@pytest.fixture
def play(capture, monkeypatch):
    """Generates a call of 4 tokens on a server that answers each request with the next list of events."""
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0.001))
    capture.begin("a", [0], max_new_tokens=4)

    def run(*replies, **options):
        async def scenario():
            async with SGLangEngine(server.url, capture, retries=1, **options) as engine:
                return await engine.generate("a")

        server.faults = [lambda body, reply=reply: reply for reply in replies]
        reason = asyncio.run(scenario())
        assert not server.faults
        prefix = capture.prefix("a")
        assert prefix.logprobs.tolist() == [-token / 128 for token in prefix.token_ids.tolist()]
        return reason, prefix.token_ids.tolist(), [body["input_ids"] for body in server.requests]

    with Server(route="/generate") as server:
        yield run


@pytest.mark.parametrize(
    "events",
    [
        [chunk([1], 1), chunk([1, 2, 3], 3), chunk([1, 2, 3, 4], 4, LENGTH)],
        [chunk([1], 1), chunk([2, 3], 3), chunk([4], 4, LENGTH)],
        [chunk([1, 2], 1), chunk([1, 2, 3, 4], 2), chunk([1, 2, 3, 4], 4, LENGTH)],
    ],
    ids=["cumulative", "incremental", "lists that run ahead of the count"],
)
def test_each_kind_of_stream_gives_each_token_once(play, events):
    assert play(events) == ("length", [1, 2, 3, 4], [[0]])


def test_a_lost_event_is_noticed_by_the_servers_count(play):
    lossy = [chunk([1], 1), chunk([3], 3), chunk([4], 4, LENGTH)]
    assert play(lossy, [chunk([2, 3, 4], 3)]) == ("length", [1, 2, 3, 4], [[0], [0, 1]])


def test_the_abort_of_a_waiting_request_repeats_no_token(play):
    events = [chunk([1], 1), chunk([2], 2), chunk([1, 2], 2, {"type": "abort"})]
    assert play(events) == ("abort", [1, 2], [[0]])


@pytest.mark.parametrize(
    "last",
    [
        chunk([], 1, {"type": "length", "length": 1}),
        chunk([99], 2, {"type": "stop", "matched": "NaN happened"}),
        chunk([], 1, {"type": "abort", "status_code": 503, "message": "busy"}),
    ],
    ids=["a lowered limit", "NaN", "overload"],
)
def test_an_end_that_is_not_the_calls_own_is_not_taken(play, last):
    assert play([chunk([1], 1), last], [chunk([2, 3, 4], 3)]) == ("length", [1, 2, 3, 4], [[0], [0, 1]])


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        (chunk([], 0, {"type": "abort", "status_code": 400, "message": "too long"}), "400: too long"),
        (chunk([1], 1, prompt_tokens=0), "truncated the prompt"),
        (chunk([1], 1, version="best"), "must be a number, not 'best'"),
        (event({"text": "Hi"}), "unexpected form"),
    ],
)
def test_a_refusal_is_named(play, capture, first, cause):
    with pytest.raises(EngineError, match=f"call 'a'.*{cause}"):
        play([first], server_versions=True)
    assert not len(capture.prefix("a").token_ids)


def test_a_label_that_runs_a_token_early_stamps_no_token_wrongly(play, capture):
    early = [chunk([1], 1, version="3"), chunk([9], 2, version="4")]
    later = [chunk([2, 3, 4], 3, version="4")]
    assert play(early, later, server_versions=True)[1] == [1, 2, 3, 4]
    assert capture.prefix("a").policy_versions.tolist() == [3, 4, 4, 4]


def test_the_last_events_spans_overrule_the_labels(play, capture):
    wrong = [chunk([8], 1, version="4"), chunk([9] * 3, 4, LENGTH, "4", [("3", 0, 1), ("4", 1, 4)])]
    again = [chunk([1, 2, 3, 4], 4, LENGTH, "4", [("4", 0, 4)])]
    assert play(wrong, again, server_versions=True) == ("length", [1, 2, 3, 4], [[0], [0]])
    assert "weights changed" in capture.prefix("a").metadata["engine_restarts"][0]["reason"]


def test_an_update_that_the_engine_was_not_told_of_is_refused(play, capture):
    with pytest.raises(WeightsError, match="not inside weight_update"):
        play([chunk([1, 2, 3, 4], 4, LENGTH, "4", [("3", 0, 1), ("4", 1, 4)])])
    assert not len(capture.prefix("a").token_ids)


def test_routes_need_their_shape(play):
    with pytest.raises(ValueError, match=r"routes=\(layers, experts per token\)"):
        play(routes=True)


def test_an_update_begins_only_when_the_server_has_ended_our_requests(capture):
    ended = []

    def until_aborted(body):
        yield chunk([1], 1)
        until(lambda: server.aborted == [body["rid"]])
        time.sleep(0.05)  # The scheduler ends it at its next step.
        ended.append(body["rid"])
        yield chunk([1, 2], 2, {"type": "abort"})

    async def scenario():
        async with SGLangEngine(server.url, capture) as engine:
            running = asyncio.create_task(engine.generate("a"))
            while not engine.tokens_generated:
                await asyncio.sleep(0.001)
            async with engine.weight_update(1):
                assert len(ended) == 1
            return await running

    capture.begin("a", [0], max_new_tokens=2)
    with Server(route="/generate") as server:
        server.faults = [until_aborted, lambda body: [chunk([3], 1, {"type": "length", "length": 1})]]
        assert asyncio.run(scenario()) == "length" and server.aborted == ended
    prefix = capture.prefix("a")
    assert (prefix.token_ids.tolist(), prefix.policy_versions.tolist()) == ([1, 3], [0, 1])
