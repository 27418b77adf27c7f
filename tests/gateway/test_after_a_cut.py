"""What a call needs of its server in order to go on, while that server fails or is updated."""

import asyncio
import json

import pytest
from aiohttp import web
from gateways import CHAT, PROMPT, RefusedError, drawn, eventually
from scripted_server import ScriptedServer, text_of

from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.traits import ServerTraits

TRIGGER_AT = 8


class WithStrictTools(ScriptedServer):
    """The token at `TRIGGER_AT` is "T", which opens a tool call."""

    def _page(self, path, body):
        page = super()._page(path, body)
        if path.endswith("chat/completions/render"):
            tag = json.dumps({"format": {"type": "triggered_tags", "triggers": ["T"]}})
            page["sampling_params"]["structured_outputs"] = {"structural_tag": tag}
        elif path.endswith("derender") and not body.get("stream"):
            asked = body["generate_response"]["choices"][0]["logprobs"] or {"content": []}
            names = [{"token": text_of([entry["token_id"]])} for entry in asked["content"]]
            page["choices"][0]["logprobs"] = {"content": names}
        return page

    async def _tokens(self, generation):
        position = len(generation.ids)
        async for token, logprob, text, ending in super()._tokens(generation):
            is_trigger = position == TRIGGER_AT and token and not generation.is_probe
            yield (ord("T"), logprob, "T", ending) if is_trigger else (token, logprob, text, ending)
            position += 1


async def grow_to(gateway, server, position):
    before = await gateway.count("tokens", "generated")
    await eventually(lambda: server.running)
    server.hold_at(position)
    await gateway.until_generated(before + 1)
    while before != (before := server.generated):
        await asyncio.sleep(0.02)
    await gateway.until_generated(server.generated)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_update_inside_a_strict_tool_call(world, stream):
    """A stream cannot take back what it has brought, so there the call runs on."""
    server = await world.server(kind=WithStrictTools)
    server.hold_at(len(PROMPT))
    gateway = await world.gateway(server)
    asking = gateway.begin(CHAT, limit=20, seed=1, stream=stream)
    for position, weights in ((5, 1), (12, 2)):
        await grow_to(gateway, server, position)
        await gateway.update(weights)
    server.hold_at(None)
    sample = await asking
    spans = [(span["end"] + len(PROMPT), span["version"]) for span in sample.note["versions"]]
    if stream:
        assert spans == [(5, 0), (12, 1), (22, None)]
        assert sample.ids[7:] == drawn(1, 3, 9, weights=1) + drawn(1, 10, 12, weights=2)
    else:
        assert spans[-1] == (22, 2) and spans[-2][0] <= TRIGGER_AT
        assert sample.ids[7:] == drawn(1, 13, 9, weights=2)


async def test_a_tool_call_that_takes_longer_than_a_step_still_ends(world):
    server = await world.server(kind=WithStrictTools)
    server.hold_at(len(PROMPT))
    gateway = await world.gateway(server)
    asking = gateway.begin(CHAT, limit=20, seed=1)
    await grow_to(gateway, server, 12)
    for weights in range(1, 6):
        await gateway.update(weights)
        await eventually(lambda: server.running)
        await eventually(lambda: _tokens(gateway) == 10)
    server.hold_at(None)
    assert len((await asking).ids) == 20 and len(server.requests) == 4


def _tokens(gateway):
    (sample,) = gateway.service._server._replica._running.values()
    return sample.output.tokens


def failing_once(server, monkeypatch, is_meant):
    """The first request for which `is_meant(path, body)` holds gets 503. The returned list notes it."""
    page, failed = server._page, []
    generate = server._generate

    def check(path, body):
        if not failed and is_meant(path, body):
            failed.append(path)
            raise web.HTTPServiceUnavailable

    monkeypatch.setattr(server, "_page", lambda path, body: check(path, body) or page(path, body))
    monkeypatch.setattr(server, "_generate", lambda got, body: check(got.path, body) or generate(got, body))
    return failed


async def test_text_that_was_held_back_is_not_lost_when_decoding_fails_once(world, monkeypatch):
    server = await world.server()
    failed = failing_once(server, monkeypatch, lambda path, _: path == "/detokenize")
    server.hold_at(len(PROMPT) + 6)
    gateway = await world.gateway(server)
    asking = gateway.begin(limit=12, seed=1, stop=["1234"])
    await gateway.until_generated(6)
    assert server.break_stream()
    server.hold_at(None)
    assert (await asking).text == text_of(drawn(1, 12)) and failed


async def test_a_probe_that_fails_once_is_made_again(world, monkeypatch):
    server = await world.server()
    failed = failing_once(server, monkeypatch, lambda _, body: "min_tokens" in body)
    gateway = await world.gateway(server)
    with pytest.raises(RefusedError, match="503"):
        await gateway.sample()
    assert failed and len((await gateway.sample()).ids) == 8
    assert await ServerTraits(UpstreamCaller(gateway.service._server._replica.upstreams, [])).max_tokens_cap()


async def test_a_probe_that_is_aborted_is_made_again(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample()
    server.is_paused, probes = True, server.probes
    asking = asyncio.create_task(
        ServerTraits(UpstreamCaller(gateway.service._server._replica.upstreams, [])).is_special_token(5)
    )
    await eventually(lambda: server.probes > probes)
    server.is_paused = False
    server.abort_all()
    assert not await asking and server.probes == probes + 2
