"""The gateway's count of the weights. The stand-in's log-probs tell which weights really drew a token."""

import asyncio

import pytest
from gateways import COMPLETIONS, GENERATE, RefusedError, eventually
from scripted_server import weights_of

from rl_checkpoint.errors import InvalidValueError


def versions_of(sample):
    return [span["version"] for span in sample.note["versions"] for _ in range(span["start"], span["end"])]


async def until_states(gateway, *states):
    async def has_them():
        return await gateway.states() == list(states)

    await eventually(has_them)


async def test_each_token_has_its_true_version_across_an_update_on_every_upstream(world):
    servers = [await world.server() for _ in range(2)]
    for server in servers:
        server.hold_at(5)
    gateway = await world.gateway(*servers)
    asking = [gateway.begin(prompt=[1, at]) for at in range(2)]
    await gateway.until_generated(6)
    await gateway.post("/pause", {})
    await gateway.update(1)
    await gateway.update(1)
    for server in servers:
        server.hold_at(None)
    await asyncio.sleep(0.02)
    assert not any(task.done() for task in asking)
    await gateway.post("/resume", {})
    for sample in await asyncio.gather(*asking):
        assert weights_of(sample.logprobs) == versions_of(sample) == [0] * 3 + [1] * 5
        assert sample.note["age"] == 1
    assert servers[0].admin == servers[1].admin == ["/pause", *["/collective_rpc"] * 2, "/resume"]


async def test_sglang_ends_its_running_requests_under_the_old_weights(world):
    server = await world.server(GENERATE)
    gateway = await world.gateway(server)
    before = await gateway.sample(GENERATE)
    await gateway.post("/update_weights_from_disk", {"weights": 1})
    after = await gateway.sample(GENERATE)
    assert (versions_of(before), versions_of(after)) == ([0] * 8, [1] * 8)


@pytest.mark.parametrize("is_killed", [False, True])
async def test_a_restore_cuts_each_call_at_the_weights_that_were_saved(world, is_killed):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.update(1)
    await gateway.tell("saved", step=1, trained=[])
    server.hold_at(5)
    asking = gateway.begin()
    await gateway.until_generated(3)
    await gateway.update(2)
    server.hold_at(None)
    lost = await asking
    await gateway.sample(prompt=[9])
    assert weights_of(lost.logprobs) == [1] * 3 + [2] * 5
    if is_killed:
        gateway = await world.after_a_kill(gateway)
    await gateway.update(1)  # The trainer publishes its checkpoint's weights.
    assert (await gateway.tell("restored", step=1))["tokens_cut"] == 13
    again, other = await gateway.sample(), await gateway.sample(prompt=[9])
    assert weights_of(again.logprobs) == weights_of(other.logprobs) == [1] * 8
    assert again.ids[:3] == lost.ids[:3] and again.note["reused_tokens"] == 3
    assert again.note["age"] == 0 and versions_of(again)[-1] > 2


@pytest.mark.parametrize("told", [{"step": 0}, {"step": 1, "checkpoint": "another"}, {"step": 2}])
async def test_no_call_comes_back_with_a_checkpoint_that_was_not_the_last_saved(world, told):
    gateway = await world.gateway(await world.server())
    await gateway.sample()
    await gateway.tell("saved", step=1, checkpoint="one", trained=[])
    assert (await gateway.tell("restored", **told))["calls"] == 0
    assert (await gateway.sample()).note["reused_tokens"] == 0


async def test_a_restore_ends_the_requests_of_the_trainer_that_died(world):
    server = await world.server()
    server.hold_at(5)
    gateway = await world.gateway(server)
    await gateway.tell("restored", step=0)
    asking = gateway.begin()
    await gateway.until_generated(3)
    await gateway.tell("restored", step=0)
    with pytest.raises(RefusedError, match="409"):
        await asking
    server.hold_at(None)
    assert (await gateway.sample()).note["reused_tokens"] == 3


@pytest.mark.parametrize(("max_staleness", "reused"), [(None, 8), (2, 8), (1, 0)])
async def test_a_restored_call_keeps_its_age_under_an_adapters_new_name(world, max_staleness, reused):
    gateway = await world.gateway(await world.server())
    for version in (1, 2, 3):
        await gateway.post("/v1/load_lora_adapter", {"lora_name": f"a-v{version}", "weights": version})
    await gateway.tell("restored", step=0, adapter_suffix=r"-v\d+")
    for version in (3, 4, 5):
        await gateway.post("/v1/load_lora_adapter", {"lora_name": f"a-v{version}", "weights": version})
    await gateway.sample(model="a-v3", cache_salt="3")
    await gateway.tell("saved", step=2, trained=[])
    gateway = await world.after_a_kill(gateway)
    await gateway.post("/v1/load_lora_adapter", {"lora_name": "a-v6", "weights": 5})
    await gateway.tell("restored", step=2, max_staleness=max_staleness)
    sample = await gateway.sample(model="a-v6", cache_salt="6")
    assert (sample.note["reused_tokens"], sample.note["age"]) == (reused, 2 if reused else 0)
    assert weights_of(sample.logprobs) == [3 if reused else 5] * 8


async def test_replay_is_refused_on_a_store_that_has_seen_an_update(world):
    gateway = await world.gateway(await world.server())
    await gateway.update(1)
    with pytest.raises(InvalidValueError, match="has seen a weight update"):
        await world.after_a_kill(gateway, replay=True)


async def test_an_update_that_reaches_no_upstreams_handler_is_no_update(world):
    gateway = await world.gateway(await world.server())
    await gateway.sample()
    with pytest.raises(RefusedError, match="404"):
        await gateway.post("/update_weights_from_tensor", {})
    with pytest.raises(RefusedError, match="no such weights"):
        await gateway.post("/v1/load_lora_adapter", {"lora_name": "new", "refuse": True})
    sample = await (await world.after_a_kill(gateway, replay=True)).sample()
    assert (sample.note["reused_tokens"], sample.note["age"]) == (8, 0)


@pytest.mark.parametrize("misses_it", [False, True])
@pytest.mark.parametrize("mend", ["update", "confirm"])
async def test_an_upstream_that_may_hold_old_weights_serves_nothing(world, misses_it, mend):
    steady, shaky = await world.server(), await world.server()
    gateway = await world.gateway(steady, shaky)
    if not misses_it:
        await gateway.update(1)
    await shaky.kill()
    await until_states(gateway, "serving", "down")
    if misses_it:
        await gateway.update(1)
    await shaky.start()
    await until_states(gateway, "serving", "unconfirmed")
    gateway = await world.after_a_kill(gateway)
    for sample in await asyncio.gather(*(gateway.sample(prompt=[at]) for at in range(1, 5))):
        assert weights_of(sample.logprobs) == [1] * 8
    await (gateway.update(2) if mend == "update" else gateway.tell("confirm", upstream=shaky.root))
    assert await gateway.states() == ["serving", "serving"] and not shaky.requests


async def test_a_request_is_refused_at_once_if_no_upstream_holds_the_weights(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.update(1)
    server.hold_at(5)
    running = gateway.begin()
    await gateway.until_generated(3)
    await server.kill()
    await until_states(gateway, "down")
    await server.start()
    for asking in (running, gateway.sample(COMPLETIONS)):
        with pytest.raises(RefusedError, match=r"503.*has restarted.*confirm"):
            await asking
    async with world.session.get(f"{gateway.root}/health") as response:
        assert response.status == 503 and "has restarted" in await response.text()


async def test_a_transfer_to_one_server_is_refused_when_there_are_several(world):
    first, second = await world.server(), await world.server()
    with pytest.raises(RefusedError, match=r"409.*several"):
        await (await world.gateway(first, second)).post("/update_weights", {})
    await (await world.gateway(first)).post("/update_weights", {})
    assert (first.admin, second.admin) == (["/update_weights"], [])


async def test_calls_expire_by_versions(world):
    gateway = await world.gateway(await world.server(), keep_versions=1)
    await gateway.sample()
    for weights in (1, 2):
        await gateway.update(weights)
    assert await (await world.after_a_kill(gateway)).count("calls_dropped", "versions") == 1


async def test_a_retry_that_waits_during_a_restore_gets_no_token_of_the_lost_weights(world):
    server, key = await world.server(), {"Idempotency-Key": "k"}
    gateway = await world.gateway(server)
    await gateway.tell("saved", step=1, trained=[])
    await gateway.update(5)
    server.hold_at(6)
    first = gateway.begin(headers=key)
    await gateway.until_generated(4)
    second = gateway.begin(headers=key)
    await eventually(lambda: gateway.service._server._replica._admitted_samples == 2)
    await gateway.update(0)
    await gateway.tell("restored", step=1)
    server.hold_at(None)
    assert weights_of((await second).logprobs) == [0] * 8
    assert first.exception().status == 409


@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
@pytest.mark.parametrize("meanwhile", ["nothing", "a restart", "no start time"])
async def test_a_restarted_gateway_trusts_only_the_process_that_had_the_update(world, route, meanwhile):
    server = await world.server(route)
    server.hides_start_time = meanwhile == "no start time"
    gateway = await world.gateway(server)
    await gateway.update(1)
    await gateway.stop()
    if meanwhile == "a restart":
        await server.kill()
        await server.start()
    gateway = await world.gateway(server, store=gateway.settings.store)
    assert await gateway.states() == ["serving" if meanwhile == "nothing" else "unconfirmed"]


async def test_a_start_that_is_refused_leaves_the_running_gateway_alone(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.update(1)
    with pytest.raises(InvalidValueError, match="--replay"):
        await world.gateway(server, store=gateway.settings.store, replay=True)
    assert await gateway.tell("saved", step=1, trained=[]) == {"version": 1, "released": 0}


async def test_an_adapter_that_was_restored_ages_with_later_ones(world):
    gateway = await world.gateway(await world.server())
    await gateway.post("/v1/load_lora_adapter", {"lora_name": "a-v1", "weights": 1})
    await gateway.tell("restored", step=0, adapter_suffix=r"-v\d+")
    for version in (2, 3, 4):
        await gateway.post("/v1/load_lora_adapter", {"lora_name": f"a-v{version}", "weights": version})
    assert [(await gateway.sample(model=name)).note["age"] for name in ("a-v1", "a-v4")] == [3, 0]
