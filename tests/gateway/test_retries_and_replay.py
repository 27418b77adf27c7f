"""Which stored call a request gets."""

import asyncio

import pytest
from gateways import PROMPT, ROUTES, RefusedError, drawn, eventually

KEY = {"Idempotency-Key": "k1"}


async def cut_off(gateway, server, tokens, *arguments, **options):
    """A request whose client hangs up after that many tokens."""
    before = await gateway.count("tokens", "generated")
    server.hold_at(len(PROMPT) + tokens)
    asking = gateway.begin(*arguments, **options)
    await gateway.until_generated(before + tokens)
    asking.cancel()
    await eventually(lambda: not server.running)
    server.hold_at(None)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("options", [{"headers": KEY}, {"seed": 5}])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_retry_goes_on_with_its_call(world, route, options, restarts):
    server = await world.server(route)
    gateway = await world.gateway(server)
    await cut_off(gateway, server, 5, route, **options)
    if restarts:
        gateway = await world.after_a_kill(gateway)
    sample = await gateway.sample(route, **options)
    assert (len(sample.ids), sample.note["reused_tokens"], server.generated) == (8, 5, 8)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {}),
        ({"seed": 1}, {"seed": 2}),
        ({"seed": 1}, {"seed": 1, "limit": 9}),
        ({"seed": 1}, {"seed": 1, "temperature": 0.5}),
        ({"seed": 1}, {"seed": 1, "model": "other"}),
        ({"seed": 1}, {"seed": 1, "prompt": list(b"Ho")}),
        ({"seed": 1}, {"seed": 1, "headers": {"Authorization": "Bearer b"}}),
        ({"headers": KEY}, {"headers": KEY | {"Authorization": "Bearer b"}}),
    ],
)
async def test_any_other_request_is_a_new_sample(world, first, second):
    server = await world.server()
    gateway = await world.gateway(server)
    await cut_off(gateway, server, 5, **first)
    assert (await gateway.sample(**second)).note["reused_tokens"] == 0


async def test_a_delivered_call_comes_again_by_its_idempotency_key_but_not_by_its_seed(world):
    gateway = await world.gateway(await world.server())
    first = await gateway.sample(headers=KEY)
    again = await gateway.sample(headers=KEY)
    assert (again.ids, again.note["reused_tokens"]) == (first.ids, 8)
    assert [(await gateway.sample(seed=1)).note["reused_tokens"] for _ in range(2)] == [0, 0]
    with pytest.raises(RefusedError, match=r"422.*another request"):
        await gateway.sample(headers=KEY, limit=9)


async def test_a_retry_that_overtakes_its_first_try_gets_the_same_answer(world):
    server = await world.server()
    server.hold_at(5)
    gateway = await world.gateway(server)
    first = gateway.begin(headers=KEY)
    await gateway.until_generated(3)
    second = gateway.begin(headers=KEY)
    await asyncio.sleep(0.02)
    server.hold_at(None)
    assert (await first).ids == (await second).ids and server.generated == 8


@pytest.mark.parametrize("route", ROUTES)
async def test_replay_gives_each_call_once_in_the_order_they_began(world, route):
    server = await world.server(route)
    gateway = await world.gateway(server)
    first = await gateway.sample(route)
    await cut_off(gateway, server, 3, route)
    third = await gateway.sample(route)
    gateway = await world.after_a_kill(gateway, replay=True)
    again = [await gateway.sample(route, stream=bool(at % 2)) for at in range(4)]
    assert [sample.note["reused_tokens"] for sample in again] == [8, 3, 8, 0]
    assert [again[0][:4], again[2][:4]] == [first[:4], third[:4]]


async def test_without_replay_a_restart_gives_new_samples(world):
    gateway = await world.gateway(await world.server())
    first = await gateway.sample()
    assert (await (await world.after_a_kill(gateway)).sample()).ids != first.ids


async def test_replay_prefers_an_equal_seed_and_never_gives_one_answer_twice(world):
    gateway = await world.gateway(await world.server())
    for seed in (1, 2):
        await gateway.sample(seed=seed)
    gateway = await world.after_a_kill(gateway, replay=True)
    answers = [(await gateway.sample(seed=seed)).ids for seed in (2, 3, 1)]
    assert answers[:2] == [drawn(2, 8), drawn(1, 8)] and answers[2] not in answers[:2]


async def test_a_second_kill_loses_nothing_of_the_first_life(world):
    gateway = await world.gateway(await world.server())
    answers = [(await gateway.sample()).ids]
    gateway = await world.after_a_kill(gateway)
    answers.append((await gateway.sample()).ids)
    gateway = await world.after_a_kill(gateway, replay=True)
    assert [(await gateway.sample()).ids for _ in answers] == answers


async def test_a_trained_call_is_never_claimed(world):
    gateway = await world.gateway(await world.server())
    trained, untrained = await gateway.sample(), await gateway.sample()
    assert (await gateway.tell("saved", step=1, trained=[trained.note["call_id"], "unknown"]))[
        "released"
    ] == 1
    gateway = await world.after_a_kill(gateway)
    assert (await gateway.tell("restored", step=1))["calls"] == 1
    again = [await gateway.sample() for _ in range(2)]
    assert again[0].ids == untrained.ids and again[1].note["reused_tokens"] == 0


async def test_a_kill_before_a_report_is_saved_brings_no_trained_call_back(world, monkeypatch):
    gateway = await world.gateway(await world.server())
    trained = await gateway.sample()
    await gateway.until_restorable()

    def fails(*_, **__):
        raise OSError("the manifest cannot be written")

    monkeypatch.setattr(gateway.service._storage.run, "save", fails)
    with pytest.raises(RefusedError, match="manifest"):
        await gateway.tell("saved", step=1, trained=[trained.note["call_id"]])
    gateway = await world.after_a_kill(gateway)
    assert (await gateway.tell("restored", step=1))["calls"] == 0


async def test_the_oldest_key_expires_whole_when_the_bytes_run_out(world):
    gateway = await world.gateway(await world.server(), keep_bytes=8_000)
    for prompt in ([1], [2], [1], [3]):
        await gateway.sample(prompt=prompt)
        await gateway.until_restorable()
    await eventually(lambda: gateway.count("calls_dropped", "full"))
    gateway = await world.after_a_kill(gateway, replay=True)
    assert await gateway.count("calls", "replay") == 0
    assert [(await gateway.sample(prompt=[at])).note["reused_tokens"] for at in (2, 3, 1)] == [8, 8, 0]


async def test_calls_expire_by_age(world):
    gateway = await world.gateway(await world.server())
    await gateway.sample()
    gateway = await world.after_a_kill(gateway, replay=True, keep_seconds=0.001)
    assert await gateway.count("calls_dropped", "seconds") == 1
    assert (await gateway.sample()).note["reused_tokens"] == 0


async def test_a_restart_does_not_forget_that_the_weights_changed_after_a_client_left(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await cut_off(gateway, server, 4, seed=1)
    await eventually(lambda: not gateway.service._server._replica._settling)
    await gateway.update(5)
    gateway = await world.after_a_kill(gateway)
    assert (await gateway.sample(seed=1)).note["reused_tokens"] == 0


async def test_the_seed_of_a_replayed_and_trained_call_does_not_draw_it_again(world):
    gateway = await world.gateway(await world.server())
    await gateway.tell("restored", step=0)
    await gateway.sample(seed=1)
    await gateway.tell("restored", step=0)
    replayed = await gateway.sample(seed=2)
    await gateway.tell("saved", step=1, trained=[replayed.note["call_id"]])
    assert replayed.ids == drawn(1, 8) != (await gateway.sample(seed=1)).ids


@pytest.mark.parametrize("trouble", ["a timeout", "a restart"])
async def test_a_seed_whose_call_went_to_another_request_never_draws_it_again(world, trouble):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample(seed=1)
    gateway = await world.after_a_kill(gateway, replay=True)
    assert (await gateway.sample(seed=0)).ids == drawn(1, 8)
    if trouble == "a restart":
        gateway = await world.after_a_kill(gateway)
    else:
        server.hold_at(len(PROMPT))
        asking = gateway.begin(seed=1)
        await eventually(lambda: server.running)
        asking.cancel()
        await eventually(lambda: not server.running)
        server.hold_at(None)
    assert (await gateway.sample(seed=1)).ids not in (drawn(1, 8), drawn(0, 8))


async def test_a_seed_that_got_its_own_call_back_draws_as_on_the_server(world):
    gateway = await world.gateway(await world.server())
    await gateway.sample(seed=1)
    gateway = await world.after_a_kill(gateway, replay=True)
    assert [(await gateway.sample(seed=1)).ids for _ in range(2)] == [drawn(1, 8)] * 2


async def test_a_call_that_a_kill_has_cut_is_not_continued_updates_and_a_restart_later(world):
    server = await world.server()
    server.hold_at(len(PROMPT) + 7)
    gateway = await world.gateway(server)
    gateway.begin(seed=1)
    await gateway.until_generated(7)
    gateway = await world.after_a_kill(gateway)
    server.hold_at(None)
    for weights in (1, 2, 3):
        await gateway.update(weights)
    gateway = await world.after_a_kill(gateway)
    assert (await gateway.status())["kept"]["calls"] == 1
    assert (await gateway.sample(seed=1)).ids == drawn(1, 8, weights=3)


async def test_a_key_whose_client_gave_up_on_a_call_before_the_save_is_not_replayed(world):
    """Neither the call that was given up, which may be long, nor its sibling, which may be short."""
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample()
    await cut_off(gateway, server, 5)
    await gateway.sample(prompt=[9])
    await eventually(lambda: not gateway.service._server._replica._running)
    await gateway.stop()
    gateway = await world.gateway(server, store=gateway.settings.store)
    await gateway.tell("saved", step=1, trained=[])
    assert await gateway.count("calls_dropped", "given_up") == 2
    assert (await gateway.tell("restored", step=1))["calls"] == 1


@pytest.mark.parametrize("how", ["an abort", "a kill", "a stop"])
@pytest.mark.parametrize("trains_a_sibling", [False, True])
async def test_a_call_that_was_cut_off_comes_back_with_its_siblings(world, how, trains_a_sibling):
    server = await world.server()
    gateway = await world.gateway(server)
    sibling = await gateway.sample()
    server.hold_at(len(PROMPT) + 5)
    asking = gateway.begin()
    await gateway.until_generated(13)
    trained = [sibling.note["call_id"]] * trains_a_sibling
    if how == "an abort":
        server.abort_all()
        trained += [(await asking).note["call_id"]] * trains_a_sibling  # The trainer got it, and dropped it.
    elif how == "a kill":
        gateway = await world.after_a_kill(gateway)
    else:
        await gateway.stop()
        gateway = await world.gateway(server, store=gateway.settings.store)
    await gateway.tell("saved", step=1, trained=trained)
    assert (await gateway.tell("restored", step=1))["calls"] == (0 if trains_a_sibling else 2)
