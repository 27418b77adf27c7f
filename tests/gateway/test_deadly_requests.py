"""A request that kills whichever server takes it kills two at most, and no other is blamed."""

import asyncio

import pytest
from fleet_server import DEADLY, FleetServer
from gateways import COMPLETIONS, PROMPT, RefusedError, body_for, drawn, eventually

from rl_checkpoint import config

pytestmark = pytest.mark.anyio


def deaths(servers):
    return sum(server.deaths for server in servers)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stream": True},
        {"n": 4},
        {"prompt": [DEADLY, 20], "limit": 40, "seed": 1},
        {"presence_penalty": 1},
        {"presence_penalty": 1, "stream": True},
        {"limit": 1, "prompt_logprobs": 0},
        {"background": True},
    ],
    ids=str,
)
async def test_a_deadly_request_and_its_retries_kill_two_servers(world, options):
    gateway, servers = await world.fleet(6)
    for _ in range(3):
        with pytest.raises(RefusedError, match=r"422.*two servers have died"):
            await gateway.post(COMPLETIONS, body_for(COMPLETIONS, **{"prompt": [DEADLY, 0]} | options))
    assert deaths(servers) == 2 and await gateway.count("faults", "deadly_request") == 1
    assert (await gateway.sample(seed=1)).ids == drawn(1, 8)


async def test_the_samples_of_a_deadly_prompt_do_not_kill_a_server_each(world):
    gateway, servers = await world.fleet(6)
    await gateway.sample()
    for server in servers:
        server.is_prefilling = True
    group = [gateway.begin(prompt=[DEADLY, 0]) for _ in range(6)]
    await eventually(lambda: max(server.running for server in servers) == 6)
    for server in servers:
        server.go_on()
    errors = await asyncio.gather(*group, return_exceptions=True)
    assert [error.status for error in errors] == [422] * 6 and deaths(servers) == 2


async def test_new_samples_of_a_prompt_that_kills_late_are_refused_after_the_second(world):
    gateway, servers = await world.fleet(6)
    for _ in range(4):
        with pytest.raises(RefusedError, match="422"):
            await gateway.sample(prompt=[DEADLY, 20], limit=40)
    assert deaths(servers) == 4


@pytest.mark.parametrize("options", [{}, {"presence_penalty": 1}], ids=["continued", "whole"])
async def test_the_requests_beside_it_are_not_blamed(world, options, monkeypatch):
    monkeypatch.setattr(config, "TRIAL_LEAD", 0.05)
    gateway, servers = await world.fleet(3, pace=0.002)
    for server in servers:
        server.hold_at(2)
    others = [
        asyncio.create_task(gateway.post(COMPLETIONS, body_for(COMPLETIONS, prompt=[at], seed=at, **options)))
        for at in range(1, 19)
    ]
    await eventually(lambda: sum(len(server.requests) for server in servers) == 18)
    deadly = gateway.begin(prompt=[DEADLY, 0])
    await eventually(lambda: deaths(servers))
    for server in servers:
        server.hold_at(None)
    with pytest.raises(RefusedError, match="422"):
        await deadly
    answers = [reply["choices"][0]["token_ids"] for (reply,) in await asyncio.gather(*others)]
    assert answers == [drawn(at, 8, 1) for at in range(1, 19)] and deaths(servers) == 2


async def test_a_new_request_keeps_off_the_server_of_a_suspect(world):
    gateway, servers = await world.fleet(4)
    for server in servers:
        server.hold_at(len(PROMPT))
    innocent = gateway.begin(seed=1)
    await (await eventually(lambda: next((server for server in servers if server.running), None))).kill()
    host = await eventually(
        lambda: next((server for server in servers if server.is_up and server.running), None)
    )
    for server in set(servers) - {host}:
        await gateway.tell("drain", upstream=server.root)
    deadly = gateway.begin(prompt=[DEADLY, 0])

    async def waits():
        return (await gateway.status())["waiting"]

    await eventually(waits)
    deadly.cancel()
    host.hold_at(None)
    assert (await innocent).ids == drawn(1, 8)


@pytest.mark.parametrize("path", ["/tokenize", COMPLETIONS])
async def test_a_text_that_kills_the_tokenizer_is_stopped_too(world, path):
    class Fragile(FleetServer):
        async def _handle(self, request):
            if request.path == "/tokenize":
                self.deaths += 1
                self._dying = asyncio.create_task(self.kill())
                await asyncio.Event().wait()
            return await super()._handle(request)

    gateway = await world.gateway(*(servers := [await world.server(kind=Fragile) for _ in range(5)]))
    with pytest.raises(RefusedError, match="422"):
        await gateway.post(path, {"prompt": "deadly"})
    assert deaths(servers) == 2


async def test_a_long_answer_outlives_many_preemptions(world):
    gateway, servers = await world.fleet(6)
    for server in servers:
        server.hold_at(len(PROMPT) + 5)
    asking = gateway.begin(seed=1, limit=30)
    for kill in range(1, 6):
        await gateway.until_generated(5 * kill)
        await next(server for server in servers if server.is_up and server.running).kill()
        for server in servers:
            server.hold_at(len(PROMPT) + 5 * kill + 5)
    assert (await asking).ids == drawn(1, 30)


async def test_servers_that_die_together_blame_no_request(world):
    gateway, servers = await world.fleet(3)
    for server in servers:
        server.hold_at(len(PROMPT))
    asking = [gateway.begin(seed=seed) for seed in range(24)]
    await eventually(lambda: sum(server.running for server in servers) == 24)
    await asyncio.gather(servers[0].kill(), servers[1].kill())
    servers[2].hold_at(None)
    assert [sample.ids for sample in await asyncio.gather(*asking)] == [drawn(seed, 8) for seed in range(24)]


async def test_a_servers_error_is_tried_on_one_other(world):
    gateway, servers = await world.fleet(6)
    await gateway.sample()
    for server in servers:
        server.errors = [(500, {"error": {"message": "the kernel has failed"}})]
    with pytest.raises(RefusedError, match=r"500.*the kernel"):
        await gateway.sample()
    assert sum(not server.errors for server in servers) == 2


async def test_an_error_in_the_middle_of_a_whole_stream_is_tried_again(world):
    gateway, (server,) = await world.fleet(1)
    events, faults = server._vllm_events, [{"error": {"message": "the engine has failed", "code": 500}}]

    async def failing(generation):
        async for count, event in events(generation):
            yield count, faults.pop() if count == 3 and faults and not generation.is_probe else event

    server._vllm_events = failing
    sample = await gateway.sample(seed=1, presence_penalty=1, stream=True)
    assert sample.ids == drawn(1, 8) and not faults
