"""The four routes answer as their server would, also when it dies in mid-answer."""

import asyncio
import itertools

import pytest
from gateways import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    PROMPT,
    ROUTES,
    TOKENS,
    RefusedError,
    body_for,
    drawn,
    eventually,
)
from scripted_server import END

every_route = pytest.mark.parametrize(("route", "stream"), list(itertools.product(ROUTES, [False, True])))


async def kill_the_busy_one(gateway, servers, tokens):
    await gateway.until_generated(tokens)
    (busy,) = (server for server in servers if server.running)
    await busy.kill()
    for server in servers:
        server.hold_at(None)
    return busy, next(server for server in servers if server is not busy)


async def held_pair(world, route, position, script=None):
    servers = [await world.server(route) for _ in range(2)]
    for server in servers:
        server.script = script
        server.hold_at(position)
    return await world.gateway(*servers), servers


@every_route
async def test_a_request_outlives_its_server(world, route, stream):
    gateway, servers = await held_pair(world, route, len(PROMPT) + 5)
    asking = gateway.begin(route, limit=12, seed=3, stream=stream)
    _, heir = await kill_the_busy_one(gateway, servers, 5)
    sample = await asking
    assert (sample.ids, sample.reason) == (drawn(3, 12), "length")
    assert sample.logprobs == ([] if route == CHAT else [-1.0] * 12)
    assert sample.text in (None, bytes(sample.ids).decode())
    assert heir.generated == 7 and await gateway.count("continuations", "") == 1


async def test_a_request_waits_for_its_only_server_to_come_back(world):
    server = await world.server()
    server.hold_at(6)
    gateway = await world.gateway(server)
    asking = gateway.begin(seed=3)
    await gateway.until_generated(4)
    await server.kill()
    server.hold_at(None)
    await eventually(gateway.states)
    await asyncio.sleep(0.05)
    assert not asking.done() and await gateway.states() == ["down"]
    await server.start()
    assert (await asking).ids == drawn(3, 8) and server.generated == 8


async def test_a_server_that_restarts_its_generator_gets_a_new_seed(world):
    gateway, servers = await held_pair(world, COMPLETIONS, len(PROMPT) + 20)
    for server in servers:
        server.keys_noise = False
    asking = gateway.begin(limit=40, seed=3)
    await kill_the_busy_one(gateway, servers, 20)
    ids = (await asking).ids
    assert ids[:20] == drawn(3, 20, start=1) and ids[20:] != ids[:20]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, GENERATE])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cut", [2, 3, 7, 8])
async def test_text_is_right_wherever_the_cut_falls(world, route, stream, cut):
    """The first two cuts are inside a character, and the last two inside the stop string."""
    gateway, servers = await held_pair(world, route, 2 + cut, [*"Hia€ bENDmore".encode(), END])
    asking = gateway.begin(route, limit=30, stop=["END"], stream=stream)
    await kill_the_busy_one(gateway, servers, cut)
    sample = await asking
    assert (sample.text, sample.reason) == ("a€ b", "stop")
    assert route == CHAT or bytes(sample.ids).decode() == "a€ bEND"


@every_route
async def test_n_gives_samples_of_their_own(world, route, stream):
    gateway = await world.gateway(await world.server(route))
    samples = await gateway.samples(route, n=3, stream=stream)
    assert len({bytes(sample.ids) for sample in samples}) == 3
    assert len({sample.note["call_id"] for sample in samples}) == 3


async def test_a_list_of_prompts_in_text_is_answered_in_order_with_its_usage(world):
    gateway = await world.gateway(await world.server())
    (reply,) = await gateway.post(COMPLETIONS, body_for(COMPLETIONS, 4, ["a", "bcd"], n=2, seed=5))
    expected = [drawn(5, 4, 1), drawn(6, 4, 1), drawn(5, 4, 3), drawn(6, 4, 3)]
    assert [choice["token_ids"] for choice in reply["choices"]] == expected
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [[97]] * 2 + [[98, 99, 100]] * 2
    assert reply["usage"] == {"prompt_tokens": 4, "completion_tokens": 16, "total_tokens": 20}


async def test_masks_stay_in_step_with_the_tokens_across_a_cut(world):
    gateway, servers = await held_pair(world, TOKENS, 5)
    asking = asyncio.create_task(gateway.post(TOKENS, body_for(TOKENS, seed=1)))
    await kill_the_busy_one(gateway, servers, 3)
    assert (await asking)[0]["choices"][0]["sampling_mask"] == [[token, END] for token in drawn(1, 8)]


@pytest.mark.parametrize("route", [COMPLETIONS, TOKENS, GENERATE])
async def test_unknown_settings_and_headers_reach_the_server(world, route):
    server = await world.server(route)
    await (await world.gateway(server)).sample(route, new_knob={"a": 1}, headers={"X-Team": "b"})
    (body,) = server.requests
    assert body.get("sampling_params", body)["new_knob"] == {"a": 1}
    assert any(headers.get("X-Team") == "b" for headers in server.headers)


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_upstreams_error_reaches_the_client_as_it_was(world, status, stream):
    server = await world.server()
    server.errors = [(status, {"error": {"message": "its own words"}})]
    with pytest.raises(RefusedError) as raised:
        await (await world.gateway(server)).sample(stream=stream)
    assert (raised.value.status, raised.value.text) == (status, '{"error": {"message": "its own words"}}')


async def test_another_upstream_takes_what_one_is_too_busy_for(world):
    first, second = await world.server(), await world.server()
    first.errors = [(429, {})]
    gateway = await world.gateway(first, second)
    assert [(await gateway.sample(seed=1, prompt=[at, 1])).ids for at in (1, 2)] == [drawn(1, 8)] * 2
    assert not first.errors


async def test_a_stream_that_drops_a_token_is_noticed_and_mended(world):
    server = await world.server()
    server.drops_token = 3
    assert (await (await world.gateway(server)).sample(seed=2)).ids == drawn(2, 8)
    assert server.drops_token is None and len(server.requests) == 2


@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
@pytest.mark.parametrize("hides", [False, True])
async def test_an_abort_is_shown_unless_the_user_asks_to_hide_it(world, route, hides):
    server = await world.server(route)
    server.hold_at(5)
    gateway = await world.gateway(server, hide_aborts=hides)
    asking = gateway.begin(route, seed=4)
    await gateway.until_generated(3)
    await gateway.post("/abort_request", {"abort_all": True})
    server.hold_at(None)
    sample = await asking
    assert (sample.ids, sample.reason) == ((drawn(4, 8), "length") if hides else (drawn(4, 3), "abort"))


async def test_an_episodes_turns_stay_on_one_upstream_and_episodes_spread(world):
    servers = [await world.server() for _ in range(3)]
    gateway = await world.gateway(*servers)

    async def play(first):
        ids = [first]
        for _ in range(4):
            ids += [*(await gateway.sample(prompt=ids)).ids, 10]

    await asyncio.gather(*map(play, range(1, 7)))
    episodes = [[body["prompt"][0] for body in server.requests] for server in servers]
    assert all(len(seen) == 8 and len(set(seen)) == 2 for seen in episodes)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", [2**62 + 1, 2**63 - 1, -5])
async def test_any_seed_that_a_server_takes_is_recorded(world, route, seed):
    gateway = await world.gateway(await world.server(route))
    assert (await gateway.sample(route, seed=seed)).ids == drawn(seed, 8)


async def test_each_cause_for_not_understanding_a_body_is_logged_once(world, caplog):
    server = await world.server()
    gateway = await world.gateway(server)
    for change in [{"max_tokens": True}, {"n": 0}] * 2:
        body = body_for(COMPLETIONS, prompt=list(b"private"), seed=1) | change
        await gateway.post(COMPLETIONS, body)
        assert server.requests[-1] == body
    assert caplog.text.count("$.max_tokens") == caplog.text.count("$.n") == 1


async def test_a_huge_min_tokens_is_left_to_the_server(world):
    server = await world.server()
    await (await world.gateway(server)).sample(min_tokens=2**62)
    assert server.requests[0]["min_tokens"] == 2**62


@pytest.mark.parametrize("header", [b"Idempotency-Key", b"Authorization", b"X-Request-Id", b"X-Other"])
async def test_a_header_that_is_not_utf8_is_refused(world, header):
    gateway = await world.gateway(await world.server())
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.root.rpartition(":")[2])
    body = b'{"prompt": [1]}'
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n%b: a\xff\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % (header, len(body)) + body)
    assert b"400" in await reader.readline()
    writer.close()


async def test_a_claim_is_settled_though_its_request_fails_half_way(world, monkeypatch):
    gateway = await world.gateway(await world.server())
    replica, options = gateway.service._server._replica, {"n": 2, "headers": {"Idempotency-Key": "k"}}
    with monkeypatch.context() as patch:
        patch.setattr(replica, "_start_sample", lambda *_: 1 / 0)
        with pytest.raises(RefusedError, match=r"500.*ZeroDivisionError"):
            await gateway.samples(**options)
    assert len(await gateway.samples(**options)) == 2


@pytest.mark.parametrize(
    "finish", [{"type": "stop", "matched": "NaN happened"}, {"type": "length", "length": 3}]
)
async def test_an_end_on_sglang_that_is_not_the_calls_own_is_not_taken(world, monkeypatch, finish):
    server = await world.server(GENERATE)
    events = server._sglang_events

    async def end_the_first_request_early(generation):
        async for count, event in events(generation):
            if count == 3 and len(server.requests) == 1 and not generation.is_probe:
                event["meta_info"]["finish_reason"] = finish
                yield count, event
                return
            yield count, event

    monkeypatch.setattr(server, "_sglang_events", end_the_first_request_early)
    sample = await (await world.gateway(server)).sample(GENERATE, seed=1)
    assert (sample.ids, sample.reason, len(server.requests)) == (drawn(1, 8), "length", 2)
