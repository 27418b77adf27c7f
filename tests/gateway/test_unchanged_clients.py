"""Clients that send no seed and no key of their own, that time out, or that stop reading."""

import asyncio
import json
import tracemalloc

import pytest
from gateways import CHAT, COMPLETIONS, PROMPT, ROUTES, RefusedError, body_for, eventually
from test_retries_and_replay import KEY, cut_off

from rl_checkpoint import config
from rl_checkpoint.gateway.settings import MAX_PROMPT_TOKENS

RETRY = {"X-Stainless-Retry-Count": "1"}


async def killed_in_mid_answer(world, server, gateway, route=COMPLETIONS, **settings):
    before = await gateway.count("tokens", "generated")
    server.hold_at(len(PROMPT) + 5)
    gateway.begin(route)
    await gateway.until_generated(before + 5)
    gateway = await world.after_a_kill(gateway, **settings)
    server.hold_at(None)
    return gateway


@pytest.mark.parametrize("route", ROUTES)
async def test_a_call_that_the_gateways_death_has_cut_goes_to_the_next_request_of_its_key(world, route):
    server = await world.server(route)
    gateway = await killed_in_mid_answer(world, server, await world.gateway(server), route)
    assert [(await gateway.sample(route)).note["reused_tokens"] for _ in range(2)] == [5, 0]


async def test_a_call_that_was_delivered_after_the_last_save_is_not_taken_for_a_cut_one(world, monkeypatch):
    server = await world.server()
    server.hold_at(len(PROMPT) + 5)
    gateway = await world.gateway(server, stream_every=600)
    asking = gateway.begin()
    await gateway.until_generated(5)
    await gateway.service.save()
    server.hold_at(None)
    delivered = await asking
    monkeypatch.setattr(gateway, "until_restorable", lambda: asyncio.sleep(0))
    gateway = await world.after_a_kill(gateway)
    assert (await gateway.status())["kept"]["calls"] == 1
    assert gateway.entries()[delivered.note["call_id"]].extent.tokens == 5
    assert (await gateway.sample()).note["reused_tokens"] == 0


@pytest.mark.parametrize(("headers", "reused"), [(RETRY, 5), ({"X-Stainless-Retry-Count": "0"}, 0)])
async def test_a_call_whose_client_hung_up_needs_the_sign_of_a_retry(world, headers, reused):
    server = await world.server()
    gateway = await world.gateway(server)
    await cut_off(gateway, server, 5)
    assert (await gateway.sample(headers=headers)).note["reused_tokens"] == reused


async def test_a_retry_gets_no_call_that_was_given_up_long_ago_or_delivered(world, monkeypatch):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample()
    await cut_off(gateway, server, 5)
    monkeypatch.setattr(config, "RETRY_WINDOW", 0)
    assert (await gateway.sample(headers=RETRY)).note["reused_tokens"] == 0


async def test_a_harness_that_outlives_the_gateway_gets_no_sample_twice_despite_the_flag(world, caplog):
    server = await world.server()
    gateway = await world.gateway(server)
    samples = [await gateway.sample() for _ in range(4)]
    gateway = await killed_in_mid_answer(world, server, gateway, replay=True)
    samples += [await gateway.sample(headers=RETRY), *[await gateway.sample() for _ in range(3)]]
    assert len({bytes(sample.ids) for sample in samples}) == 8 and samples[4].note["reused_tokens"] == 5
    assert "replay is closed again" in caplog.text


async def test_a_harness_that_starts_over_says_so_to_a_gateway_that_stayed_up(world):
    server = await world.server()
    gateway = await world.gateway(server)
    first = await gateway.sample()
    await cut_off(gateway, server, 5)
    assert await gateway.tell("replay") == {"calls": 2}
    assert (await gateway.status())["replayable"] == 2
    again = [await gateway.sample() for _ in range(3)]
    assert [sample.note["reused_tokens"] for sample in again] == [8, 5, 0] and again[0].ids == first.ids
    await gateway.update(1)
    with pytest.raises(RefusedError, match=r"409.*restored"):
        await gateway.tell("replay")


@pytest.mark.parametrize("penalty", [0, 1])
async def test_a_chat_comes_as_it_is_generated_and_stays_alive_while_its_server_is_down(
    world, monkeypatch, penalty
):
    monkeypatch.setattr(config, "KEEP_ALIVE", 0.01)
    server = await world.server()
    server.hold_at(len(PROMPT) + 3)
    gateway = await world.gateway(server)
    body = body_for(CHAT, stream=True, presence_penalty=penalty)
    async with world.session.post(gateway.root + CHAT, json=body) as response:

        async def next_delta():
            line = await response.content.readuntil(b"\n\n")
            return json.loads(line[6:])["choices"][0]["delta"] if line != b"data: [DONE]\n\n" else None

        text = ""
        while len(text) < 3:
            text += (await next_delta())["content"]
        await server.kill()
        assert [await next_delta() for _ in range(3)] == [{}] * 3
        server.hold_at(None)
        await server.start()
        while (delta := await next_delta()) is not None:
            text += delta.get("content", "")
    assert text == (await gateway.sample(CHAT, seed=server.requests[0]["seed"])).text


async def test_a_retry_does_not_wait_for_a_first_try_whose_client_has_stopped_reading(world, monkeypatch):
    monkeypatch.setattr(config, "GRACE", 0.02)
    server = await world.server()
    gateway = await world.gateway(server)
    options = {"prompt": [10**9] * 500_000, "n": 4, "stream": True}  # Its reply is too long for any buffer.
    async with world.session.post(
        gateway.root + COMPLETIONS, json=body_for(COMPLETIONS, **options), headers=KEY
    ):
        await eventually(lambda: server.generated == 32)
        assert gateway.service._server._replica._running
        samples = await gateway.samples(headers=KEY, **options)
    assert [sample.note["reused_tokens"] for sample in samples] == [8] * 4


async def test_n_times_the_prompts_length_has_a_limit(world):
    server = await world.server()
    gateway = await world.gateway(server)
    with pytest.raises(RefusedError, match=f"400.*{MAX_PROMPT_TOKENS:,}, not 40,000,000"):
        await gateway.sample(prompt=[5] * 100_000, n=400)
    assert not server.requests


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0, 1])
async def test_a_running_prompt_takes_about_four_bytes_a_token(world, monkeypatch, penalty):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample()
    generate, running, ends = server._generate, [], asyncio.Event()

    async def hold_without_the_prompt(request, body):
        body["prompt"], request._read_bytes = body["prompt"][:1], b""
        running.append(1)
        await ends.wait()
        return await generate(request, body)

    monkeypatch.setattr(server, "_generate", hold_without_the_prompt)
    calls, tokens = 10, 100_000
    data = json.dumps(body_for(COMPLETIONS, prompt=[100_000] * tokens, presence_penalty=penalty)).encode()
    tracemalloc.start()
    try:
        asking = [
            asyncio.ensure_future(world.session.post(gateway.root + COMPLETIONS, data=data))
            for _ in range(calls)
        ]
        await eventually(lambda: len(running) == calls)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    ends.set()
    assert [response.status for response in await asyncio.gather(*asking)] == [200] * calls
    assert held / (calls * tokens) < 6
