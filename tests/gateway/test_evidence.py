"""What the gateway makes of restarts, labels and fingerprints, when nobody tells it of the weights."""

import asyncio
import shutil
from pathlib import Path

import pytest
from aiohttp import web
from gateways import COMPLETIONS, GENERATE, PROMPT, Client, RefusedError, drawn, eventually
from scripted_server import ScriptedServer, weights_of
from test_weights import until_states, versions_of

from rl_checkpoint import Checkpointer, config
from rl_checkpoint.errors import InvalidValueError

pytestmark = pytest.mark.slow

both_servers = pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])


async def update_directly(world, server, weights, label=None):
    body = {"method": "reload_weights", "weights": weights, "weight_version": label}
    await Client(world.session, server.root).post("/collective_rpc", body)


async def held_call(gateway, server, route=COMPLETIONS, **options):
    before = await gateway.count("tokens", "generated")
    server.hold_at(len(PROMPT) + 3)
    asking = gateway.begin(route, **options)
    await gateway.until_generated(before + 3)
    return asking


async def restart(server, **changes):
    await server.kill()
    vars(server).update(changes)
    server.hold_at(None)
    await server.start()


async def upstream(gateway):
    return (await gateway.status())["upstreams"][0]


@both_servers
async def test_an_update_with_a_new_label_is_counted_however_quick_it_is(world, monkeypatch, route):
    monkeypatch.setattr(config, "UPSTREAM_POLL_UP", 60)
    server = await world.server(route)
    server.scores_alike = True
    gateway = await world.gateway(server)
    asking = await held_call(gateway, server, route)
    await update_directly(world, server, 1, "step-1")
    server.hold_at(None)
    sample = await asking
    assert versions_of(sample) == weights_of(sample.logprobs) and versions_of(sample)[3:] == [1] * 5
    with pytest.raises(InvalidValueError, match="has seen a weight update"):
        await world.after_a_kill(gateway, replay=True)


async def test_tokens_before_a_pause_keep_their_version_and_are_not_drawn_again(world, monkeypatch):
    monkeypatch.setattr(config, "LABEL_CHECK_EVERY", 0.01)
    server = await world.server()
    gateway = await world.gateway(server)
    asking = await held_call(gateway, server, stream=True)
    (lease,) = gateway.service._server._replica.upstreams.leases.open
    await eventually(lambda: lease.review() or lease.verified == 3)
    await update_directly(world, server, 1, "step-1")
    await asyncio.sleep(config.LABEL_CHECK_SILENCE)
    server.hold_at(None)
    sample = await asking
    assert versions_of(sample) == weights_of(sample.logprobs) == [0] * 3 + [1] * 5


async def test_streamed_tokens_that_may_be_of_either_weights_have_no_version(world, monkeypatch):
    for name in ("UPSTREAM_POLL_UP", "LABEL_CHECK_EVERY", "LABEL_CHECK_SILENCE"):
        monkeypatch.setattr(config, name, 60)
    server = await world.server()
    gateway = await world.gateway(server)
    server.hold_at(len(PROMPT) + 1)
    asking = gateway.begin(stream=True)
    await gateway.until_generated(1)
    await update_directly(world, server, 1, "step-1")
    server.hold_at(len(PROMPT) + 4)
    (running,) = gateway.service._server._replica._running.values()
    await eventually(lambda: running.output.sent_tokens == 4)
    await gateway.service.save()
    (stored,) = Checkpointer(gateway.settings.store, read_only=True).restore().prefixes.values()
    assert len(stored.token_ids) == 1  # A kill now must not leave the other three under the old version.
    await gateway.service.control.fleet.check(server.root, False)
    monkeypatch.setattr(config, "LABEL_CHECK_SILENCE", 0)
    server.hold_at(None)
    sample = await asking
    assert weights_of(sample.logprobs) == [0] + [1] * 7
    assert versions_of(sample) == [0, None, None, None, 1, 1, 1, 1]
    await gateway.stop()
    assert (await (await world.gateway(server, store=gateway.settings.store)).status())["kept"]["calls"] == 1


async def test_servers_with_one_new_label_share_its_version(world):
    servers = [await world.server() for _ in range(2)]
    gateway = await world.gateway(*servers)

    async def versions():
        return [server["version"] for server in (await gateway.status())["upstreams"]]

    for at, expected in enumerate([[1, 0], [1, 1]]):
        await update_directly(world, servers[at], 1, "step-1")
        async with asyncio.timeout(30):
            while await versions() != expected:
                await asyncio.sleep(0.01)
        for sample in await asyncio.gather(*(gateway.sample(prompt=[first]) for first in range(1, 5))):
            assert versions_of(sample) == weights_of(sample.logprobs)


@both_servers
async def test_a_server_that_restarts_after_an_update_around_us_waits_for_the_next(world, route):
    server = await world.server(route)
    server.scores_alike = True
    gateway = await world.gateway(server)
    await update_directly(world, server, 5, "step-5")
    asking = await held_call(gateway, server, route)
    await restart(server)
    with pytest.raises(RefusedError, match=r"503.*has restarted"):
        await asking
    await update_directly(world, server, 5, "step-5")
    await until_states(gateway, "serving")
    assert weights_of((await gateway.sample(route)).logprobs) == [5] * 8


async def test_an_adapter_that_is_loaded_again_around_us_gets_a_new_version(world):
    server = await world.server()
    gateway, direct = await world.gateway(server), Client(world.session, server.root)
    for weights in (1, 2):
        await direct.post("/v1/load_lora_adapter", {"lora_name": "a", "weights": weights})
        sample = await gateway.sample(model="a")
        assert (versions_of(sample), weights_of(sample.logprobs)) == ([weights - 1] * 8, [weights] * 8)


@pytest.mark.parametrize("hides_start_time", [False, True])
async def test_one_broken_stream_takes_no_healthy_server_out(world, hides_start_time):
    server = await world.server()
    server.hides_start_time = hides_start_time
    gateway = await world.gateway(server)
    await gateway.update(1)
    asking = await held_call(gateway, server, seed=1)
    assert server.break_stream()
    server.hold_at(None)
    assert (await asking).ids == drawn(1, 8, weights=1) and await gateway.states() == ["serving"]


async def test_an_update_that_is_answered_with_400_leaves_the_weights_unknown(world):
    server = await world.server(GENERATE)
    gateway = await world.gateway(server)
    server.fails_next_update = True
    with pytest.raises(RefusedError, match="partially updated"):
        await gateway.post("/update_weights_from_disk", {"weights": 1})
    with pytest.raises(RefusedError, match=r"503.*update failed"):
        await gateway.sample(GENERATE)
    await gateway.post("/update_weights_from_disk", {"weights": 2})
    assert versions_of(await gateway.sample(GENERATE)) == [2] * 8


OTHER_CHECKPOINTS = pytest.mark.parametrize(
    ("changes", "cause"),
    [({"path": "/models/other", "scores_alike": True}, "another checkpoint"), ({}, "other log-probs")],
)


@both_servers
@OTHER_CHECKPOINTS
async def test_replay_on_another_checkpoint_is_refused_and_loses_nothing(world, route, changes, cause):
    server = await world.server(route)
    server.scores_alike = bool(changes)
    gateway = await world.gateway(server)
    first = await gateway.sample(route)
    await gateway.stop()
    await restart(server, first_weights=7, **changes)
    gateway = await world.gateway(server, store=gateway.settings.store, replay=True)
    with pytest.raises(RefusedError, match=f"503.*{cause}"):
        await gateway.sample(route)
    await restart(server, first_weights=0, path="/models/first")
    await until_states(gateway, "serving")
    assert (await gateway.sample(route)).ids == first.ids


@OTHER_CHECKPOINTS
@pytest.mark.parametrize("stream", [False, True])
async def test_no_answer_goes_on_under_another_checkpoint(world, changes, cause, stream):
    server = await world.server()
    server.scores_alike = bool(changes)
    gateway = await world.gateway(server)
    asking = await held_call(gateway, server, stream=stream)
    await restart(server, first_weights=7, **changes)
    if stream:
        with pytest.raises(RefusedError, match="other weights than those that began this answer"):
            await asking
    else:
        sample = await asking
        assert weights_of(sample.logprobs) == [7] * 8 and versions_of(sample) == [1] * 8


async def test_two_upstreams_with_different_checkpoints_are_refused_until_the_user_confirms_one(world):
    first, second = await world.server(), await world.server(first_weights=7)
    gateway = await world.gateway(first, second)
    with pytest.raises(RefusedError, match=r"503.*other log-probs"):
        await gateway.sample()
    await gateway.tell("confirm", upstream=second.root)
    assert weights_of((await gateway.sample()).logprobs) == [7] * 8 and not first.requests


async def test_the_odd_one_among_three_upstreams_is_taken_out(world):
    servers = [await world.server(first_weights=weights) for weights in (7, 0, 0)]
    gateway = await world.gateway(*servers)
    await asyncio.gather(*(gateway.sample(prompt=[first]) for first in range(1, 7)))
    assert await gateway.states() == ["unconfirmed", "serving", "serving"] and not servers[0].requests


async def test_an_update_with_no_label_is_found_by_the_next_fingerprint(world, monkeypatch):
    monkeypatch.setattr(config, "FINGERPRINT_EVERY", 0.01)
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample()
    await update_directly(world, server, 5)
    async with asyncio.timeout(30):
        while versions_of(await gateway.sample()) == [0] * 8:
            await asyncio.sleep(0.01)
    await restart(server)
    await until_states(gateway, "unconfirmed")


async def test_an_update_that_the_store_has_missed_is_found_after_a_kill(world, tmp_path):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample()
    await gateway.until_restorable()
    await gateway.until_state_is_saved()
    store = Path(gateway.settings.store)
    left = store.rename(tmp_path / "left")
    store.write_text("")
    await gateway.update(1)
    assert (await gateway.status())["store"]["error"]
    again = await world.gateway(server, store=str(shutil.copytree(left, tmp_path / "again")), replay=True)
    with pytest.raises(RefusedError, match=r"503.*other log-probs"):
        await again.sample()


@pytest.mark.parametrize(("fault", "words"), [("refuses_scoring", "cannot"), ("hangs_on_scoring", "within")])
async def test_a_server_that_does_not_score_serves_and_the_status_says_so(world, monkeypatch, fault, words):
    monkeypatch.setattr(config, "FINGERPRINT_TIMEOUT", 2 if fault == "hangs_on_scoring" else 30)
    server = await world.server()
    setattr(server, fault, True)
    gateway = await world.gateway(server)
    assert (await gateway.sample(seed=1)).ids == drawn(1, 8)
    assert words in (await upstream(gateway))["fingerprint"]


async def test_a_vllm_with_an_adapter_is_not_asked_to_score(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.post("/v1/load_lora_adapter", {"lora_name": "a", "weights": 1})
    assert len((await gateway.sample(model="a")).ids) == len((await gateway.sample()).ids) == 8
    assert not server.scorings
    assert "LoRA" in (await upstream(gateway))["fingerprint"]


async def test_a_fingerprint_holds_up_neither_an_update_nor_the_requests_after_it(world, monkeypatch):
    monkeypatch.setattr(config, "FINGERPRINT_TIMEOUT", 600)
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.sample()
    server.hangs_on_scoring = True
    for weights in (1, 2):
        probes = server.probes
        await gateway.update(weights)
        assert versions_of(await gateway.sample()) == [weights] * 8
        await eventually(lambda probes=probes: server.probes > probes)


@both_servers
async def test_a_server_that_sleeps_is_sent_no_probe(world, route):
    sleep, wake = ("/sleep", "/wake_up") if route == COMPLETIONS else (
        "/release_memory_occupation", "/resume_memory_occupation")  # fmt: skip
    server = await world.server(route)
    server.is_asleep = True
    gateway = await world.gateway(server)
    await gateway.post(sleep, {})
    await gateway.update(1)
    asking = gateway.begin(route)
    await asyncio.sleep(0.2)
    assert not server.probes
    await gateway.post(wake, {})
    await asking
    await eventually(lambda: server.probes)
    assert not server.asked_asleep


KEY = {"Authorization": "Bearer k"}


class WithAKey(ScriptedServer):
    """vLLM guards only some routes, and SGLang nearly all."""

    async def _handle(self, request):
        is_guarded = request.path.startswith("/v1") if self.kind == "vllm" else request.path != "/health"
        if is_guarded and request.headers.get("Authorization") != KEY["Authorization"]:
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await super()._handle(request)


@both_servers
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_server_with_a_key_is_judged_once_a_request_brings_it(world, route, restarts):
    server = await world.server(route, WithAKey)
    gateway = await world.gateway(server)
    await gateway.post("/collective_rpc", {"method": "reload_weights", "weights": 1}, KEY)
    assert versions_of(await gateway.sample(route, headers=KEY)) == [1] * 8
    await gateway.stop()
    if restarts:
        await restart(server)
    gateway = await world.gateway(server, store=gateway.settings.store)
    with pytest.raises(RefusedError, match=r"401.*Unauthorized"):
        await gateway.sample(route)
    if restarts:
        with pytest.raises(RefusedError, match=r"503.*has restarted"):
            await gateway.sample(route, headers=KEY)
    else:
        assert weights_of((await gateway.sample(route, headers=KEY)).logprobs) == [1] * 8


@both_servers
async def test_a_key_does_not_hide_another_checkpoint_from_replay(world, route):
    server = await world.server(route, WithAKey)
    gateway = await world.gateway(server)
    await gateway.sample(route, headers=KEY)
    await gateway.stop()
    await restart(server, first_weights=7)
    gateway = await world.gateway(server, store=gateway.settings.store, replay=True)
    for headers, words in [({}, "401"), (KEY, "503.*other log-probs")]:
        with pytest.raises(RefusedError, match=words):
            await gateway.sample(route, headers=headers)


@pytest.mark.parametrize("is_loaded_first", [False, True])
async def test_an_adapter_that_replaces_none_is_no_update(world, is_loaded_first):
    server = await world.server()
    gateway = None if is_loaded_first else await world.gateway(server)
    await Client(world.session, server.root).post("/v1/load_lora_adapter", {"lora_name": "a", "weights": 3})
    gateway = gateway or await world.gateway(server)
    assert weights_of((await gateway.sample(model="a")).logprobs) == [3] * 8
    gateway = await world.after_a_kill(gateway, replay=True)
    assert (await gateway.sample(model="a")).note["reused_tokens"] == 8


async def test_an_adapter_on_another_base_model_gets_no_stored_token(world):
    server = await world.server()
    gateway, load = await world.gateway(server), {"lora_name": "a", "weights": 1}
    await gateway.post("/v1/load_lora_adapter", load)
    await gateway.sample(model="a")
    await gateway.tell("saved", step=1, trained=[])
    await restart(server, path="/models/other")
    await gateway.post("/v1/load_lora_adapter", load)
    assert (await gateway.tell("restored", step=1))["calls"] == 0
    assert await gateway.states() == ["serving"]


async def test_a_trainer_that_waits_for_health_before_it_sends_weights_is_let_in(world, monkeypatch):
    async def health():
        async with world.session.get(f"{gateway.root}/health") as response:
            return response.status

    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.update(1)
    await restart(server)
    await until_states(gateway, "unconfirmed")
    assert await health() == 503
    gateway = await world.after_a_kill(gateway)
    assert (await gateway.states(), await health()) == (["unconfirmed"], 200)
    monkeypatch.setattr(config, "UNHEALTHY_SECONDS", 0)
    with pytest.raises(RefusedError, match="503"):
        await gateway.sample()
    assert await health() == 200


async def test_an_update_that_is_sent_again_in_the_same_pause_confirms_its_server(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.post("/pause", {})
    server.fails_next_update = True
    with pytest.raises(RefusedError, match="400"):
        await gateway.update(1)
    await gateway.update(1)
    await gateway.post("/resume", {})
    assert versions_of(await gateway.sample()) == [1] * 8


async def test_a_sleep_ends_with_the_process_that_slept(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.post("/sleep", {})
    await restart(server)
    assert (await gateway.sample(seed=1)).ids == drawn(1, 8)


async def test_a_server_that_is_two_labels_behind_catches_up_on_the_same_versions(world):
    servers = [await world.server() for _ in range(2)]
    gateway = await world.gateway(*servers)
    for server in servers:
        for step in (1, 2):
            await update_directly(world, server, step, f"step-{step}")
            await gateway.service.control.fleet.check(server.root, False)
    assert [server["version"] for server in (await gateway.status())["upstreams"]] == [2, 2]


async def test_a_server_that_has_restarted_and_got_a_new_label_unseen_serves(world):
    server = await world.server()
    gateway = await world.gateway(server)
    await gateway.update(1)
    await gateway.stop()
    await restart(server)
    await update_directly(world, server, 2, "step-2")
    gateway = await world.gateway(server, store=gateway.settings.store)
    assert weights_of((await gateway.sample()).logprobs) == [2] * 8


async def test_an_answer_waits_for_a_label_that_is_slow_to_come(world):
    class Slow(ScriptedServer):
        gives_label = None

        async def _handle(self, request):
            if request.path == "/weight_info" and self.gives_label:
                await self.gives_label.wait()
            return await super()._handle(request)

    server = await world.server(kind=Slow)
    server.hides_start_time = True
    gateway = await world.gateway(server)
    asking = await held_call(gateway, server)
    server.gives_label = asyncio.Event()
    await update_directly(world, server, 1, "step-1")
    server.hold_at(None)
    await asyncio.sleep(0.3)
    assert not asking.done()
    server.gives_label.set()
    sample = await asking
    assert versions_of(sample) == weights_of(sample.logprobs) and versions_of(sample)[-1] == 1


async def test_an_ended_answer_is_taken_back_by_the_same_update_as_a_running_one(world, monkeypatch):
    """If its end brought on a check of its own, short answers would be kept and long ones drawn again."""
    for name in ("UPSTREAM_POLL_UP", "LABEL_CHECK_SILENCE"):
        monkeypatch.setattr(config, name, 60)
    monkeypatch.setattr(config, "LABEL_CHECK_EVERY", 3)
    server = await world.server()
    gateway = await world.gateway(server)
    server.hold_at(len(PROMPT) + 1)
    asking = [gateway.begin(limit=limit) for limit in (3, 8)]
    await gateway.until_generated(2)
    server.hold_at(len(PROMPT) + 3)
    await gateway.until_generated(6)
    await update_directly(world, server, 1, "step-1")
    monkeypatch.setattr(config, "LABEL_CHECK_EVERY", 0.01)
    server.hold_at(None)
    short, long = await asyncio.gather(*asking)
    assert weights_of(short.logprobs) == weights_of(long.logprobs)[:3] == versions_of(short)


@pytest.mark.parametrize("is_trained", [False, True])
async def test_a_sample_that_was_asked_for_twice_is_replayed_at_most_once(world, is_trained):
    gateway = await world.gateway(await world.server())
    first, again = await gateway.sample(seed=1), await gateway.sample(seed=1)
    assert first.ids == again.ids and first.note["call_id"] != again.note["call_id"]
    await gateway.tell("saved", step=1, trained=[again.note["call_id"]] * is_trained)
    await gateway.tell("restored", step=1)
    replayed = [(await gateway.sample(seed=seed)).ids for seed in (2, 3)]
    assert replayed.count(first.ids) == (0 if is_trained else 1)
