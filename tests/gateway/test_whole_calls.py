"""What cannot go on from its tokens is recorded whole."""

import asyncio
import json
import logging

import pytest
from gateways import CHAT, COMPLETIONS, GENERATE, PROMPT, RefusedError, body_for, drawn, eventually

from rl_checkpoint.wire.whole_replies import was_aborted, with_labels

PENALTY = {"presence_penalty": 1}


def text_of(events):
    return "".join(choice["text"] for event in events for choice in event["choices"])


async def ask(gateway, headers=None, **options):
    """The answer's text, and the gateway's note."""
    events = await gateway.post(COMPLETIONS, body_for(COMPLETIONS, **PENALTY | options), headers)
    return text_of(events), events[-1]["rl_checkpoint"][0]


async def begin(gateway, server, **options):
    before = server.running + len(server.requests)
    task = asyncio.create_task(ask(gateway, **options))
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    await eventually(lambda: server.running + len(server.requests) > before)
    return task


@pytest.mark.parametrize(
    ("path", "change", "reason"),
    [
        (COMPLETIONS, PENALTY, "penalty"),
        (COMPLETIONS, {"structured_outputs": {"regex": "a"}}, "grammar"),
        (COMPLETIONS, {"echo": True}, "setting"),
        (COMPLETIONS, {"vllm_xargs": {"a": 1}}, "setting"),
        (COMPLETIONS, {"trace_decode_token_ids": [1]}, "setting"),
        (COMPLETIONS, {"max_tokens": 3, "n": 0}, "not_understood"),
        (GENERATE, {"sampling_params": {"custom_params": {"return_top_p_token_ids": True}}}, "setting"),
        ("/v1/messages", body_for(CHAT), "route"),
    ],
)
async def test_it_is_sent_as_it_came_and_comes_back_in_a_replay(world, path, change, reason):
    server = await world.server(path)
    server.keys_noise = False
    gateway, body = await world.gateway(server), body_for(path) | change
    (first,) = await gateway.post(path, body)
    (sent,) = server.requests
    assert sent.get("sampling_params", {}).pop("sampling_seed", None) or path != GENERATE
    assert sent == body
    counts = (await gateway.status())["counts"]
    assert (counts["requests"], counts["recorded_whole"]) == ({"whole": 1}, {reason: 1})
    gateway = await world.after_a_kill(gateway, replay=True)
    (again,) = await gateway.post(path, body)
    assert (
        again.pop("rl_checkpoint")[0]["reused_tokens"] > 0 == first.pop("rl_checkpoint")[0]["reused_tokens"]
    )
    assert again == first and len(server.requests) == 1


async def test_the_log_says_once_what_becomes_of_each_kind_of_request(world, caplog):
    caplog.set_level(logging.INFO, "rl_checkpoint.gateway")
    server = await world.server()
    server.renders = False
    gateway = await world.gateway(server)
    for _ in range(2):
        await gateway.sample()
        await gateway.post(CHAT, body_for(CHAT))
        await ask(gateway)
        await gateway.post(COMPLETIONS, body_for(COMPLETIONS, background=True))
    assert [line.partition(": ")[2] for line in caplog.messages if line.startswith("/v1/")] == [
        "calls go on from their tokens after a break",
        "calls with an upstream without --enable-scale-out are recorded whole, and start over after a break",
        "calls with 'presence_penalty' are recorded whole, and start over after a break",
        "requests with 'background', which depends on the server's own state, pass through unrecorded",
    ]
    assert (await gateway.status())["counts"]["requests"] == {"continued": 2, "whole": 4, "passed_through": 2}
    await world.after_a_kill(gateway, replay=True)
    assert "the store has 6 finished and 0 cut calls, with 48 tokens; replay is open" in caplog.messages


async def test_require_recorded_refuses_only_a_generation_that_would_pass_through(world):
    server = await world.server()
    gateway = await world.gateway(server, require_recorded=True)
    with pytest.raises(RefusedError, match=r"400.*--require-recorded.*background"):
        await gateway.post(COMPLETIONS, body_for(COMPLETIONS, background=True))
    assert not server.requests
    await ask(gateway)
    await gateway.post("/tokenize", {"prompt": "a"})
    (scores,) = await gateway.post(COMPLETIONS, body_for(COMPLETIONS, 1, prompt_logprobs=0))
    assert "rl_checkpoint" not in scores and (await gateway.status())["kept"]["calls"] == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_it_is_sent_again_with_the_same_seed_when_its_server_dies(world, stream):
    first, second = await world.server(), await world.server()
    first.hold_at(len(PROMPT) + 5)
    gateway = await world.gateway(first, second)
    asking = await begin(gateway, first, stream=stream)
    await eventually(lambda: first.generated == 5)
    await first.kill()
    text, _ = await asking
    assert first.requests == second.requests
    assert text == bytes(drawn(first.requests[0]["seed"], 8)).decode()


async def test_a_stream_that_comes_out_otherwise_the_second_time_ends_with_an_error(world):
    server = await world.server()
    server.keys_noise = False
    server.hold_at(len(PROMPT) + 5)
    gateway = await world.gateway(server)
    body = body_for(COMPLETIONS, stream=True, **PENALTY)
    async with world.session.post(gateway.root + COMPLETIONS, json=body) as response:
        await response.content.readuntil(b"\n\n")
        await eventually(lambda: server.generated == 5)
        assert server.break_stream()
        server.hold_at(None)
        rest = await response.text()
    assert "came out otherwise" in rest and '"finish_reason": "length"' not in rest


async def test_equal_prompts_in_one_request_get_no_common_seed(world):
    server = await world.server()
    await (await world.gateway(server)).post(COMPLETIONS, body_for(COMPLETIONS, prompt=[[1], [1]], **PENALTY))
    assert "seed" not in server.requests[0]


async def test_an_error_is_not_recorded(world):
    server = await world.server()
    server.errors = [(400, {"error": "its own words"})]
    gateway = await world.gateway(server)
    with pytest.raises(RefusedError, match="its own words"):
        await ask(gateway)
    await eventually(lambda: not gateway.entries())


@pytest.mark.parametrize("hides", [False, True])
async def test_an_aborted_reply_is_never_replayed(world, hides):
    server = await world.server()
    server.hold_at(len(PROMPT) + 3)
    gateway = await world.gateway(server, hide_aborts=hides)
    asking = await begin(gateway, server)
    await eventually(lambda: server.generated == 3)
    server.abort_all()
    server.hold_at(None)
    assert len((await asking)[0]) == (8 if hides else 3)
    gateway = await world.after_a_kill(gateway, replay=True)
    text, note = await ask(gateway)
    assert (len(text), note["reused_tokens"]) == (8, 8 if hides else 0)


async def test_an_update_does_not_end_it_and_it_is_lost_with_the_newer_weights(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.tell("restored", step=0)
    await ask(gateway, prompt=[1])
    server.hold_at(len(PROMPT) + 3)
    asking = await begin(gateway, server)
    await gateway.update(1)
    server.hold_at(None)
    _, note = await asking
    first, last = note["between_versions"]
    assert last == first + 1 and len(server.requests) == 2
    await gateway.update(0)
    await gateway.tell("restored", step=0)
    assert [(await ask(gateway, prompt=prompt))[1]["reused_tokens"] for prompt in ([1], PROMPT)] == [8, 0]


@pytest.mark.parametrize("how", ["a kill", "a hang-up"])
async def test_a_replay_leaves_out_those_that_began_beside_a_call_that_was_cut(world, how):
    server = await world.server()
    server.hold_at(12)
    gateway = await world.gateway(server)
    await ask(gateway, prompt=[1])
    long = await begin(gateway, server, prompt=[2], limit=50)
    await ask(gateway, prompt=[3])
    await gateway.sample(prompt=[4])
    if how == "a hang-up":
        long.cancel()
        await eventually(lambda: not gateway.service._server._replica._running)
        await ask(gateway, prompt=[5])
        await gateway.tell("replay")
    else:
        gateway = await world.after_a_kill(gateway, replay=True)
    assert await gateway.count("calls_dropped", "after_a_cut") == 1
    reused = [(await ask(gateway, prompt=[prompt]))[1]["reused_tokens"] for prompt in (1, 3, 5)]
    assert reused == [8, 0, 8 if how == "a hang-up" else 0]
    assert (await gateway.sample(prompt=[4])).note["reused_tokens"] == 8


async def test_a_call_that_the_gateway_has_ended_with_an_error_counts_as_cut(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.update(1)
    await gateway.tell("saved", step=1, trained=[])
    server.hold_at(12)
    long = await begin(gateway, server, prompt=[2], limit=50)
    await ask(gateway, prompt=[3])
    await server.kill()
    await server.start()
    with pytest.raises(RefusedError, match="503"):
        await long
    await gateway.update(1)
    await gateway.tell("restored", step=1)
    assert await gateway.count("calls_dropped", "after_a_cut") == 1


async def test_a_call_that_is_cut_in_two_runs_does_not_cost_all_between_them(world):
    server = await world.server()
    server.hold_at(12)
    gateway = await world.gateway(server)
    (await begin(gateway, server, prompt=[1], limit=50)).cancel()
    await eventually(lambda: not gateway.service._server._replica._running)
    for prompt in range(2, 6):
        await ask(gateway, prompt=[prompt])
    gateway = await world.after_a_kill(gateway, replay=True)
    await begin(gateway, server, prompt=[1], limit=50)
    gateway = await world.after_a_kill(gateway, replay=True)
    assert (await gateway.status())["replayable"] == 5


@pytest.mark.parametrize(
    ("reply", "is_aborted"),
    [
        ({"choices": [{"finish_reason": "abort"}]}, True),
        ([{"meta_info": {"finish_reason": {"type": "abort"}}}], True),
        ({"status": "cancelled"}, True),
        ({"type": "message", "content": []}, True),
        (
            {"type": "message", "stop_reason": "tool_use", "content": [{"input": {"status": "cancelled"}}]},
            False,
        ),
        ({"choices": [{"message": {"content": "abort"}, "finish_reason": "stop"}]}, False),
    ],
)
def test_only_the_server_can_say_that_a_reply_was_aborted(reply, is_aborted):
    assert was_aborted([json.dumps(reply).encode()]) == is_aborted


@pytest.mark.parametrize("form", [b"%b", b'event: response.completed\ndata: {"response":%b}\n\n'])
def test_a_replayed_response_repeats_the_new_requests_labels(form):
    replayed = with_labels(form % b'{"user":"a","output":[]}', {"user": "b", "rid": "c"})
    assert replayed == form % b'{"user":"b","output":[]}'


async def test_a_slash_after_the_path_does_not_lead_past_the_gateway(world):
    gateway = await world.gateway(await world.server())
    assert (await gateway.post(f"{COMPLETIONS}/?a=b", body_for(COMPLETIONS)))[0]["rl_checkpoint"]


async def test_a_reply_that_may_hide_its_abort_is_not_replayed(world, monkeypatch):
    server = await world.server()
    generate = server._generate

    async def end_as_any_other(request, body):
        response = await generate(request, body)
        response.body = response.body.replace(b"abort", b"stop") if "messages" in body else response.body
        return response

    server.hold_at(len(PROMPT) + 3)
    gateway = await world.gateway(server)
    await gateway.sample(limit=1)
    monkeypatch.setattr(server, "_generate", end_as_any_other)
    asking = asyncio.create_task(gateway.post("/v1/messages", body_for(CHAT)))
    await eventually(lambda: server.generated == 4)
    await gateway.post("/pause?mode=abort", {})
    assert (await asking)[0]["choices"][0]["finish_reason"] == "stop"
    await gateway.post("/resume", {})
    server.hold_at(None)
    await gateway.tell("replay")
    assert len((await gateway.post("/v1/messages", body_for(CHAT)))[0]["choices"][0]["text"]) == 8


async def test_of_a_stream_whose_events_hold_all_before_them_only_the_last_are_kept(world):
    gateway = await world.gateway(await world.server(GENERATE))
    body = body_for(GENERATE, 300, stream=True, **PENALTY)
    last = (await gateway.post(GENERATE, body))[-1]
    await gateway.tell("replay")
    assert (await gateway.status())["kept"]["bytes"] < 4 * len(json.dumps(last))
    assert (await gateway.post(GENERATE, body))[-1]["output_ids"] == last["output_ids"]
