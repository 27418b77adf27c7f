"""Servers join, drain and leave, and each has an address of its own."""

import asyncio
import json
from urllib.parse import quote

import pytest
from fleet_server import FleetServer
from gateways import GENERATE, PROMPT, ROUTES, TOKENS, RefusedError, body_for, drawn, eventually
from scripted_server import weights_of

from rl_checkpoint import config

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def workers(gateway):
    return json.loads((await gateway.ask("GET", "/workers"))[1])["workers"]


async def test_the_list_of_models_waits_for_a_server_that_is_still_loading(world):
    server = await world.server()
    await server.kill()
    gateway = await world.gateway(server)
    asking = asyncio.create_task(gateway.ask("GET", "/v1/models"))

    async def is_waiting():
        return (await gateway.status())["waiting"] == 1

    await eventually(is_waiting)
    assert (await gateway.ask("GET", "/health"))[0] == 503
    await server.start()
    status, text = await asking
    assert status == 200 and "owned_by" in text


async def test_a_request_waits_for_the_first_server_to_join(world):
    gateway, server = await world.gateway(), await world.server(GENERATE)
    status, text = await gateway.ask("GET", "/health")
    assert status == 503 and "none has joined" in text
    asking = gateway.begin(GENERATE, seed=1)

    async def is_counted():
        return "rl_checkpoint_gateway_waiting 1.0" in (await gateway.ask("GET", "/rl-checkpoint/metrics"))[1]

    await eventually(is_counted)
    assert (
        'faults_total{kind="deadly_request"} 0.0' in (await gateway.ask("GET", "/rl-checkpoint/metrics"))[1]
    )
    await gateway.post("/workers", {"url": server.root, "worker_type": "regular"})
    assert (await asking).ids == drawn(1, 8)
    (worker,) = await workers(gateway)
    assert (worker["url"], worker["is_healthy"], worker["state"]) == (server.root, True, "serving")
    assert (await gateway.ask("GET", "/health"))[0] == 200 and not (await gateway.status())["waiting"]


async def test_the_older_routes_of_the_router(world):
    gateway, server = await world.gateway(), await world.server()
    for leave in (
        ("POST", f"/remove_worker?url={server.root}"),
        ("DELETE", f"/workers/{quote(server.root, safe='')}"),
    ):
        assert (await gateway.ask("POST", f"/add_worker?url={server.root}"))[0] == 200
        assert json.loads((await gateway.ask("GET", "/list_workers"))[1]) == {"urls": [server.root]}
        assert (await gateway.ask(*leave))[0] == 200 and await workers(gateway) == []
        assert (await gateway.ask(*leave))[0] == 404


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "name the server"),
        ({"url": "127.0.0.1:1"}, "must be like"),
        ({"url": "http://127.0.0.1:1/v1"}, "leave /v1 off"),
        ({"url": "http://127.0.0.1:1/a\nb"}, "URL"),
        ({"url": "http://127.0.0.1:1", "worker_type": "prefill"}, "only regular"),
        ({"url": "http://127.0.0.1:1", "api_key": "k"}, "keeps no key"),
        (None, "is a gateway"),
    ],
)
async def test_a_bad_registration_is_told_why(world, body, words):
    gateway = await world.gateway()
    with pytest.raises(RefusedError, match=f"400.*{words}"):
        await gateway.post("/workers", {"url": f"{gateway.root}/x"} if body is None else body)
    assert await workers(gateway) == []


@pytest.mark.parametrize("route", ROUTES)
async def test_a_removed_server_hands_over_its_calls(world, route):
    gateway, (first,) = await world.fleet(1, route)
    second = await world.server(route)
    first.hold_at(len(PROMPT) + 3)
    asking = gateway.begin(route, seed=1, stream=True)
    await gateway.until_generated(3)
    await gateway.add(second)
    await gateway.remove(first)
    assert (await asking).ids == drawn(1, 8) and second.generated == 5
    assert await gateway.count("moves", "removed") == 1
    await eventually(lambda: not first.running)


async def test_a_draining_server_finishes_its_calls_and_gets_no_others(world):
    gateway, (first, second) = await world.fleet(2)
    await gateway.tell("drain", upstream=second.root)
    first.hold_at(len(PROMPT) + 3)
    asking = gateway.begin(seed=1)
    await gateway.until_generated(3)
    await gateway.add(second)
    assert await gateway.tell("drain", upstream=first.root) == {"draining": first.root, "requests": 1}
    await asyncio.gather(*(gateway.sample(seed=seed) for seed in range(2, 6)))
    first.hold_at(None)
    assert (await asking).ids == drawn(1, 8) and len(first.requests) == 1
    gateway = await world.after_a_kill(gateway)
    assert await gateway.states() == ["draining", "serving"]
    await gateway.tell("drain", upstream=second.root)
    assert (await gateway.ask("GET", "/health"))[0] == 503


async def test_a_server_that_joins_after_an_update_waits_for_the_weights(world):
    gateway, (first,) = await world.fleet(1, GENERATE)
    await gateway.post("/update_weights_from_disk", {"weights": 1, "weight_version": "1"})
    await gateway.add(late := await world.server(GENERATE))
    assert "joined after" in (await workers(gateway))[1]["reason"]
    await asyncio.gather(*(gateway.sample(GENERATE) for _ in range(4)))
    assert not late.requests
    for server in (first, late):  # As slime does it.
        body = {"weights": 2, "weight_version": "2"}
        await world.session.post(f"{server.root}/update_weights_from_disk", json=body)
    await gateway.until_states("serving", "serving")
    await gateway.tell("serving", step=2)
    samples = await asyncio.gather(*(gateway.sample(GENERATE, prompt=[seed]) for seed in range(1, 9)))
    assert late.requests and {sample.note["versions"][0]["version"] for sample in samples} == {2}


@pytest.mark.parametrize("label", [{}, {"weight_version": "by hand"}])
async def test_a_newcomer_that_is_given_the_present_weights_makes_no_version(world, label):
    gateway, _ = await world.fleet(1, GENERATE)
    await gateway.post("/update_weights_from_disk", {"weights": 1})
    await gateway.add(late := await world.server(GENERATE))
    body = {"weights": 1, "model_path": "/checkpoints/1"} | label
    await world.session.post(f"{late.root}/update_weights_from_disk", json=body)
    await gateway.tell("confirm", upstream=late.root)
    assert [(worker["state"], worker["version"]) for worker in await workers(gateway)] == [("serving", 1)] * 2


@pytest.mark.parametrize("sign", ["a peer follows", "restored"])
async def test_new_weights_that_reach_a_newcomer_first_count_at_the_next_sign(world, sign):
    gateway, (first,) = await world.fleet(1, GENERATE)
    await gateway.post("/update_weights_from_disk", {"weights": 1})
    await gateway.add(late := await world.server(GENERATE))
    body = {"weights": 2, "weight_version": "2"}
    await world.session.post(f"{late.root}/update_weights_from_disk", json=body)
    await gateway.add(late)
    assert await gateway.states() == ["serving", "unconfirmed"]
    if sign == "restored":
        await gateway.tell("restored", step=0)
        await gateway.until_states("unconfirmed", "serving")
    else:
        await world.session.post(f"{first.root}/update_weights_from_disk", json=body)
        await gateway.until_states("serving", "serving")
    assert set(weights_of((await gateway.sample(GENERATE)).logprobs)) == {2}


async def test_a_restart_remembers_a_sleep(world):
    gateway, (server,) = await world.fleet(1, GENERATE)
    await gateway.post("/release_memory_occupation", {})
    gateway = await world.after_a_kill(gateway)
    asking = gateway.begin(GENERATE, seed=1)
    assert await gateway.states() == ["paused"]
    await gateway.post("/resume_memory_occupation", {})
    assert (await asking).ids == drawn(1, 8) and not server.asked_asleep
    assert await (await world.after_a_kill(gateway)).states() == ["serving"]


async def test_a_restart_remembers_the_servers_that_are_still_the_same(world):
    gateway = await world.gateway()
    stays, dies, restarts = servers = [await world.server() for _ in range(3)]
    for server in servers:
        await gateway.add(server)
    await gateway.until_state_is_saved()
    await gateway.stop()
    await dies.kill()
    await restarts.kill()
    await restarts.start()
    gateway = await world.gateway(store=gateway.settings.store)
    assert [worker["url"] for worker in await workers(gateway)] == [stays.root]
    await gateway.add(restarts)
    await stays.kill()
    await gateway.until_states("down", "serving")
    assert [worker["url"] for worker in await workers(gateway)] == [restarts.root]
    await gateway.tell("restored", step=0)
    assert await gateway.states() == ["serving"]


async def test_a_server_that_a_restarted_trainer_has_left_out_serves_nothing(world):
    gateway, (kept, orphan) = await world.fleet(2, GENERATE)
    for label, servers in (("7", (kept, orphan)), ("1", (kept,))):
        for server in servers:
            body = {"weights": int(label), "weight_version": label}
            await world.session.post(f"{server.root}/update_weights_from_disk", json=body)
        await gateway.tell("restored", step=0)
    assert await gateway.states() == ["serving", "unconfirmed"]


async def own_addresses(world, count, **settings):
    gateway, servers = await world.fleet(count, **settings)
    return gateway, servers, [f"/workers/{worker['id']}" for worker in await workers(gateway)]


TRANSFER = ("/start_weight_update", "/update_weights", "/finish_weight_update")


@pytest.mark.parametrize(
    "paths", [("/pause", *TRANSFER, "/resume"), TRANSFER, ("/areal_update_weights_xccl",)], ids=len
)
@pytest.mark.parametrize("server_by_server", [False, True])
async def test_a_transfer_to_each_servers_own_address_is_one_update(world, paths, server_by_server):
    gateway, servers, addresses = await own_addresses(world, 3)
    for server in servers:
        server.hold_at(len(PROMPT) + 3)
    asking = gateway.begin(seed=1)
    await gateway.until_generated(3)
    with pytest.raises(RefusedError, match=r"409.*own address"):
        await gateway.post(paths[-2:][0], {"weights": 1})
    pairs = [(address, path) for address in addresses for path in paths]
    for address, path in pairs if server_by_server else sorted(pairs, key=lambda pair: paths.index(pair[1])):
        await gateway.post(address + path, {"weights": 1})
    for server in servers:
        server.hold_at(None)
    sample = await asking
    assert weights_of(sample.logprobs) == [0] * 3 + [1] * 5
    assert [span["version"] for span in sample.note["versions"]] == [0, 1]
    assert await gateway.states() == ["serving"] * 3 and all(
        len(server.admin) == len(paths) for server in servers
    )


async def test_a_server_that_a_transfer_has_left_out_serves_nothing(world, monkeypatch):
    monkeypatch.setattr(config, "UPDATE_SPREAD", 0.1)
    gateway, _, addresses = await own_addresses(world, 2)
    await gateway.post(f"{addresses[0]}/update_weights", {"weights": 1})
    assert set(weights_of((await gateway.sample()).logprobs)) == {1}
    assert await gateway.states() == ["serving", "unconfirmed"]
    # Nothing says that these are the other's weights, and they must not put that one out.
    await gateway.post(f"{addresses[1]}/update_weights", {"weights": 2})
    assert set(weights_of((await gateway.sample()).logprobs)) == {1}
    assert await gateway.states() == ["serving", "unconfirmed"]


async def test_a_transfer_that_fails_on_its_first_server_leaves_the_others_serving(world):
    gateway, servers, addresses = await own_addresses(world, 2)
    servers[0].fails_next_update = True
    with pytest.raises(RefusedError, match="400"):
        await gateway.post(f"{addresses[0]}/update_weights", {"weights": 1})
    assert await gateway.states() == ["unconfirmed", "serving"]
    assert set(weights_of((await gateway.sample()).logprobs)) == {0}
    await gateway.remove(servers[0])
    await gateway.add(servers[0])
    assert await gateway.states() == ["serving", "unconfirmed"]


async def test_two_labels_at_two_addresses_are_not_one_version(world):
    gateway, _, addresses = await own_addresses(world, 2)
    for weights, address in enumerate(addresses, 1):
        await gateway.post(f"{address}/update_weights", {"weights": weights, "weight_version": str(weights)})
    assert await gateway.states() == ["unconfirmed", "serving"]


async def test_a_restore_ends_an_update_that_hangs(world):
    gateway, (first, _), addresses = await own_addresses(world, 2)
    await gateway.post(f"{addresses[0]}/start_weight_update", {})
    first.never_answers = "/collective_rpc"
    hanging = asyncio.create_task(gateway.ask("POST", f"{addresses[0]}/collective_rpc", json={"weights": 1}))
    await eventually(lambda: not first.never_answers)
    await gateway.tell("restored", step=0)
    assert (await hanging)[0] == 502 and not (await gateway.status())["updating"]


async def test_a_generation_at_an_own_address_goes_to_any_server(world):
    gateway, (first, _), addresses = await own_addresses(world, 2)
    await gateway.post(f"{addresses[0]}/pause", {})
    assert await gateway.states() == ["paused", "serving"]
    (reply,) = await gateway.post(addresses[0] + TOKENS, body_for(TOKENS, seed=1))
    assert reply["choices"][0]["token_ids"] == drawn(1, 8) and not first.requests
    pages = [json.loads((await gateway.ask("GET", f"{address}/is_paused"))[1]) for address in addresses]
    assert pages == [{"is_paused": True}, {"is_paused": False}]
    assert (await gateway.ask("GET", "/workers/nobody/health"))[0] == 404


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/areal_update_weights", {}),
        ("/update_weights", {"weight_dir": "/weights/1"}),
        ("/skyrl/v1/load_lora_adapter", {"lora_name": "m"}),
        ("/my_update", {}),
    ],
)
async def test_a_trainers_own_update_reaches_all_and_counts(world, path, body):
    gateway, servers = await world.fleet(2, update_routes=("/my_update",))
    await gateway.post(path, body | {"weights": 1})
    samples = await asyncio.gather(*(gateway.sample(prompt=[first]) for first in range(1, 9)))
    assert all(server.requests for server in servers)
    assert {
        (*set(weights_of(sample.logprobs)), sample.note["versions"][0]["version"]) for sample in samples
    } == {(1, 1)}


async def test_an_unknown_post_goes_to_none_of_several_servers(world):
    gateway, servers = await world.fleet(2, broadcast_routes=("/my_reset",))
    for method in ("POST", "PUT"):
        status, text = await gateway.ask(method, "/my_update", json={"weights": 1})
        assert status == 409 and "--update-route" in text
    await gateway.post("/my_reset", {})
    assert await gateway.post("/tokenize", {"prompt": "a"}) == [{"tokens": [97]}]
    assert [server.admin for server in servers] == [["/flush_cache"]] * 2
    assert (await gateway.status())["version"] == 0


async def test_weights_that_a_checker_has_reset_do_not_generate(world):
    gateway, servers = await world.fleet(2)
    await gateway.post("/weight_checker", {"action": "checksum"})
    assert await gateway.states() == ["serving"] * 2
    await gateway.post("/weight_checker", {"action": "reset"})
    for route in (TOKENS, "/skyrl/v1/generate", "/v1/embeddings"):
        with pytest.raises(RefusedError, match="503"):
            await gateway.post(route, body_for(TOKENS))
    assert not any(server.requests for server in servers)
    await gateway.update(1)
    assert await gateway.states() == ["serving"] * 2


@pytest.mark.parametrize("refusal", ["status", "event"])
@pytest.mark.parametrize("is_around_us", [False, True])
async def test_a_request_waits_out_a_pause_that_would_refuse_it(world, refusal, is_around_us):
    server = await world.server(kind=FleetServer)
    gateway = await world.gateway(server, hide_aborts=True)
    root = server.root if is_around_us else gateway.root
    server.refuses_in_a_pause = refusal
    server.hold_at(len(PROMPT) + 3)
    asking = gateway.begin(seed=1)
    await gateway.until_generated(3)
    await world.session.post(f"{root}/pause?mode=abort")
    await gateway.until_states("paused")
    later = gateway.begin(seed=2)

    async def both_wait():
        return (await gateway.status())["waiting"] == 2

    await eventually(both_wait)
    server.hold_at(None)
    await world.session.post(f"{root}/resume")
    assert [(await asking).ids, (await later).ids] == [drawn(1, 8), drawn(2, 8)]
    assert bool(server.refused_in_a_pause) == is_around_us
