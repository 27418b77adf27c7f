"""A server that hangs is found by its lack of progress, and a slow one is not taken for it."""

import asyncio

import pytest
from fleet_server import FleetServer
from gateways import CHAT, COMPLETIONS, GENERATE, PROMPT, ROUTES, RefusedError, body_for, drawn, eventually
from scripted_server import weights_of
from waiting import STUCK_TIMEOUT

from rl_checkpoint import config

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

STALL = 1.0


async def with_one_call_on_the_first(world, route=COMPLETIONS, **options):
    """The call has three tokens."""
    gateway, (first,) = await world.fleet(1, route, stall_seconds=STALL)
    first.hold_at(len(PROMPT) + 3)
    asking = gateway.begin(route, seed=1, **options)
    await gateway.until_generated(3)
    await gateway.add(second := await world.server(route, FleetServer))
    return gateway, first, second, asking


@pytest.mark.parametrize(("route", "wholly"), [*((route, False) for route in ROUTES), (CHAT, True)])
async def test_the_calls_of_a_hung_server_finish_on_another(world, route, wholly):
    gateway, first, second, asking = await with_one_call_on_the_first(world, route, stream=True)
    first.hang(wholly=wholly)
    assert (await asking).ids == drawn(1, 8) and second.generated == 5
    assert await gateway.states() == ["stalled", "serving"]
    assert await gateway.count("moves", "stalled") == await gateway.count("faults", "stall") == 1
    await asyncio.gather(*(gateway.sample(route, seed=seed) for seed in range(2, 6)))
    assert (await gateway.ask("GET", "/health"))[0] == 200 and len(second.requests) == 5
    first.hold_at(None)
    first.go_on()
    await gateway.until_states("serving", "serving")
    await asyncio.gather(*(gateway.sample(route, prompt=[token]) for token in b"abcdefgh"))
    assert len(first.requests) > 1


@pytest.mark.parametrize(
    "body",
    [
        body_for(COMPLETIONS, seed=1, presence_penalty=1),
        body_for(COMPLETIONS, limit=1, prompt_logprobs=0),
        body_for(COMPLETIONS, background=True),
        body_for(CHAT),
    ],
    ids=["whole", "scoring", "passed through", "the first, with its probes"],
)
async def test_any_other_request_leaves_a_hung_server_too(world, body):
    gateway, (first, second) = await world.fleet(2, stall_seconds=STALL)
    if "messages" not in body:
        await gateway.sample()
    await gateway.tell("drain", upstream=second.root)
    first.hang(wholly="messages" in body)
    asking = asyncio.create_task(gateway.post(CHAT if "messages" in body else COMPLETIONS, body))
    await gateway.until_states("stalled", "draining")
    await gateway.add(second)
    assert (await asking)[0]["choices"] and second.requests[-1]


async def test_the_only_server_is_waited_for_and_the_health_check_says_so(world):
    gateway, (server,) = await world.fleet(1, stall_seconds=STALL)
    server.hold_at(len(PROMPT) + 3)
    asking = gateway.begin(seed=1)
    await gateway.until_generated(3)
    server.hang()
    await gateway.until_states("stalled")
    later = gateway.begin(seed=2)
    status, text = await gateway.ask("GET", "/health")
    assert status == 503 and "all are stalled" in text
    server.hold_at(None)
    server.go_on()
    assert [(await asking).ids, (await later).ids] == [drawn(1, 8), drawn(2, 8)]
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        *((COMPLETIONS, cause) for cause in ("pause", "pause around us", "prefill", "queue")),
        (GENERATE, "pause around us"),
    ],
)
async def test_a_server_that_has_a_reason_for_its_silence_is_not_stalled(world, route, cause):
    gateway, first, second, asking = await with_one_call_on_the_first(world, route)
    root = gateway.root if cause == "pause" else first.root
    if "pause" in cause:
        await world.session.post(f"{root}/pause_generation", json={"mode": "in_place"})
    if cause == "pause around us":
        await world.session.post(f"{second.root}/pause_generation", json={"mode": "in_place"})
    first.is_prefilling = cause == "prefill"
    await asyncio.sleep(2 * STALL)
    assert not asking.done() and (await gateway.states())[0] == ("paused" if "pause" in cause else "serving")
    await world.session.post(f"{root}/continue_generation")
    first.hold_at(None)
    first.go_on()
    assert (await asking).ids == drawn(1, 8)
    assert not second.requests and not await gateway.count("faults", "stall")


async def test_the_calls_of_a_server_that_alone_is_paused_around_us_move(world):
    gateway, first, second, asking = await with_one_call_on_the_first(world)
    await world.session.post(f"{first.root}/pause")
    assert (await asking).ids == drawn(1, 8) and second.generated == 5
    assert await gateway.states() == ["paused", "serving"]


async def test_a_stalled_server_comes_back_though_no_request_does(world):
    gateway, first, _, asking = await with_one_call_on_the_first(world)
    first.hang()
    await asking
    await gateway.post("/reset_prefix_cache", {})
    first.go_on()
    await gateway.until_states("serving", "serving")


async def test_a_quick_failure_does_not_set_the_pace_of_an_update(world):
    class SlowToLoad(FleetServer):
        async def _update(self, path, body):
            await asyncio.sleep(2 * STALL)
            return await super()._update(path, body)

    failing, slow = await world.server(), await world.server(kind=SlowToLoad)
    gateway = await world.gateway(failing, slow, stall_seconds=STALL)
    failing.fails_next_update = True
    with pytest.raises(RefusedError, match="400"):
        await gateway.update(1)
    assert await gateway.states() == ["unconfirmed", "serving"]


async def test_an_idle_server_that_hangs_holds_up_an_update_only_until_it_is_stalled(world, monkeypatch):
    monkeypatch.setattr(config, "UPSTREAM_POLL_TIMEOUT", 600)
    gateway, (first, _) = await world.fleet(2, stall_seconds=STALL)
    first.hang()
    await asyncio.wait_for(gateway.update(1), STUCK_TIMEOUT)
    assert await gateway.states() == ["stalled", "serving"]


async def test_a_server_that_missed_one_adapter_is_not_confirmed_by_another(world):
    async def load(name, weights):
        await gateway.post(
            "/v1/load_lora_adapter", {"lora_name": name, "lora_path": name, "weights": weights}
        )

    gateway, (first, _) = await world.fleet(2, stall_seconds=STALL)
    await load("x", 1)
    first.hang()
    await load("x", 2)
    first.go_on()
    await gateway.until_states("unconfirmed", "serving")
    await load("y", 3)
    assert await gateway.states() == ["unconfirmed", "serving"]
    await load("x", 4)
    assert await gateway.states() == ["serving", "serving"]


async def test_health_checks_bring_no_probe_on_a_server_that_was_put_to_sleep(world):
    class SlowHealth(FleetServer):
        async def _handle(self, request):
            await asyncio.sleep(2 * STALL * (request.path == "/health"))
            return await super()._handle(request)

    server = await world.server(GENERATE, SlowHealth)
    gateway = await world.gateway(server, stall_seconds=STALL)
    await world.session.post(f"{server.root}/release_memory_occupation")
    assert (await gateway.ask("GET", "/health"))[0] == 200
    assert not server.asked_asleep and await gateway.states() == ["serving"]


async def test_a_prefill_that_stalls_every_server_is_left_to_finish_on_the_third(world):
    class SlowToBegin(FleetServer):
        async def _may_go_on(self, generation, position):
            if not (generation.is_probe or generation.has_begun):
                self.hang()
                asyncio.get_running_loop().call_later(1.6 * STALL, self.go_on)
            return await super()._may_go_on(generation, position)

    servers = [await world.server(kind=SlowToBegin) for _ in range(4)]
    gateway = await world.gateway(*servers, stall_seconds=STALL)
    assert (await gateway.sample(seed=1)).ids == drawn(1, 8)
    assert sum(len(server.requests) for server in servers) == 3


@pytest.mark.parametrize("is_known", [False, True])
async def test_a_hung_server_does_not_hold_up_an_update(world, is_known):
    gateway, first, _, asking = await with_one_call_on_the_first(world)
    first.hang()
    if is_known:
        await asking
    await gateway.post("/pause", {})
    await gateway.update(1)
    await gateway.post("/resume", {})
    assert (await asking).ids[:3] == drawn(1, 3)
    first.go_on()
    await eventually(lambda: gateway.service.control._tracker.servers[first.root].problem)
    samples = await asyncio.gather(*(gateway.sample(prompt=[token]) for token in range(1, 9)))
    assert {weights for sample in samples for weights in weights_of(sample.logprobs)} == {1}
