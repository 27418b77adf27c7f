"""Keys, limits, metrics, and a store that fails."""

import asyncio
import logging
import shutil
from pathlib import Path

import pytest
from gateways import COMPLETIONS, ROUTES, RefusedError, drawn, eventually
from prometheus_client.parser import text_string_to_metric_families

from rl_checkpoint import Checkpointer, FencedError
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway import replica, settings


@pytest.mark.parametrize("route", ROUTES)
async def test_a_client_that_hangs_up_ends_its_upstream_request(world, route):
    server = await world.server(route)
    server.hold_at(4)
    gateway = await world.gateway(server)
    asking = gateway.begin(route)
    await gateway.until_generated(2)
    assert server.running == 1
    asking.cancel()
    await eventually(lambda: not server.running)


async def test_a_store_that_is_down_never_stops_the_serving(world, caplog):
    gateway = await world.gateway(await world.server())
    store = Path(gateway.settings.store)
    aside = store.rename(store.with_name("aside"))
    store.write_text("")
    assert (await gateway.sample(seed=1)).ids == drawn(1, 8)
    await gateway.update(1)
    assert (await gateway.sample(seed=2)).ids == drawn(2, 8, weights=1)
    with pytest.raises(RefusedError, match=r"503.*could not save"):
        await gateway.tell("saved", step=1, trained=[])
    assert (await gateway.status())["store"]["error"] and caplog.text.count("a checkpoint failed") == 1
    store.unlink()
    aside.rename(store)
    await gateway.service.save()
    gateway = await world.after_a_kill(gateway)
    assert (await gateway.tell("restored", step=1))["calls"] == 2


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("restarts", [1, 2])
async def test_a_trained_call_is_not_replayed_if_its_report_dies_with_the_gateway(world, is_lost, restarts):
    gateway = await world.gateway(await world.server())
    await gateway.tell("restored", step=0)
    trained = await gateway.sample(prompt=[1])
    await gateway.sample(prompt=[2])
    await gateway.update(1)
    without_the_report = {"store": await world.copy_of_store(gateway)}
    await gateway.tell("serving", step=1, trained=[trained.note["call_id"]])
    gateway = await world.after_a_kill(gateway, **(without_the_report if is_lost else {}))
    status = await gateway.status()
    assert (status["step"], status["kept"]["calls"]) == (0 if is_lost else 1, 2)

    await gateway.update(2)
    await gateway.tell("serving", step=2, trained=[])
    if restarts == 2:
        gateway = await world.after_a_kill(gateway)
    await gateway.update(3)
    await gateway.tell("serving", step=3, trained=[])
    await gateway.sample(prompt=[3])
    await gateway.tell("saved", step=3, trained=[])
    await gateway.tell("restored", step=3)
    reused = [(await gateway.sample(prompt=[token])).note["reused_tokens"] for token in (1, 2, 3)]
    assert reused == [0, 0 if is_lost else 8, 8]


async def test_a_second_gateway_on_the_store_stops_the_first(world):
    server = await world.server()
    first = await world.gateway(server)
    await world.gateway(server, store=first.settings.store)
    await first.service.save()
    with pytest.raises(FencedError):
        await first.running


async def test_a_store_of_another_kind_is_refused_and_left_whole(world, tmp_path):
    with Checkpointer(tmp_path / "trainer") as run:
        capture = run.capture("worker")
        capture.begin("a", [1])
        run.save(3, [capture])
    with pytest.raises(InvalidValueError, match="not a gateway's store"):
        await world.gateway(await world.server(), store=str(tmp_path / "trainer"))
    assert list(Checkpointer(tmp_path / "trainer", read_only=True).restore().prefixes) == ["a"]


async def test_no_key_and_no_prompt_is_logged_or_stored(world, caplog):
    caplog.set_level(logging.DEBUG)
    gateway = await world.gateway(await world.server(), key="secret-one")
    for headers in ({}, {"Authorization": "Bearer secret-wrong"}):
        with pytest.raises(RefusedError, match="401"):
            await gateway.sample(headers=headers)
    await gateway.sample(headers={"Authorization": "Bearer secret-one"}, prompt="secret words")
    headers = {"RL-Checkpoint-Key": "secret-one", "Authorization": "Bearer secret-two"}
    await gateway.sample(headers=headers | {"Idempotency-Key": "secret-three"})
    await gateway.stop()
    stored = b"".join(path.read_bytes() for path in Path(gateway.settings.store).rglob("*") if path.is_file())
    assert b"finish_reason" in stored and b"secret" not in stored and "secret" not in caplog.text


def test_an_address_beyond_loopback_needs_a_key():
    with pytest.raises(InvalidValueError, match="needs a key"):
        settings.GatewaySettings(store="s", upstreams=("http://127.0.0.1:1",), host="0.0.0.0")


async def test_a_redirect_is_not_followed(world):
    server = await world.server()
    server.errors = [(307, {})]
    gateway = await world.gateway(server)
    body = {"prompt": [1]}
    async with world.session.post(gateway.root + COMPLETIONS, json=body, allow_redirects=False) as response:
        assert response.status == 307


async def test_what_is_over_a_limit_is_refused_at_once(world, monkeypatch):
    monkeypatch.setattr(settings, "MAX_BODY_BYTES", 1_000)
    monkeypatch.setattr(replica, "MAX_RUNNING", 2)
    server = await world.server()
    server.hold_at(3)
    gateway = await world.gateway(server)
    with pytest.raises(RefusedError, match=r"413.*1,000 bytes"):
        await gateway.sample(prompt=[1] * 1_000)
    with pytest.raises(RefusedError, match=r"400.*8,192 samples"):
        await gateway.sample(n=10**9)
    asking = [gateway.begin() for _ in range(2)]
    await gateway.until_generated(2)
    with pytest.raises(RefusedError, match=r"429.*limit of 2 calls"):
        await gateway.sample()
    monkeypatch.setattr(settings, "MAX_CONNECTIONS", 2)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.root.rpartition(":")[2])
    assert b"503" in await reader.readline()
    writer.close()
    server.hold_at(None)
    assert [len(sample.ids) for sample in await asyncio.gather(*asking)] == [8, 8]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("saved", {"step": 1, "trained": "all"}, "400.*trained"),
        ("saved", {"step": -1, "trained": []}, "400.*step"),
        ("restored", {"stp": 1}, "400.*stp"),
        ("restored", {"step": 1, "adapter_suffix": "("}, "400.*regular expression"),
        (
            "confirm",
            {"upstream": "http://127.0.0.1:1"},
            "400.*no upstream has that id or URL. The ids are: 127.0.0.1-",
        ),
        ("other", {}, "404.*saved, restored, replay, confirm and drain"),
    ],
)
async def test_a_bad_control_request_is_told_why(world, route, body, words):
    with pytest.raises(RefusedError, match=words):
        await (await world.gateway(await world.server())).tell(route, **body)


async def test_the_metrics_are_the_status_for_prometheus(world):
    gateway = await world.gateway(await world.server())
    await gateway.sample()
    async with world.session.get(f"{gateway.root}/rl-checkpoint/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    values = {
        (metric.name, metric.labels.get("kind")): metric.value
        for family in families
        for metric in family.samples
    }
    assert values["rl_checkpoint_gateway_tokens_total", "generated"] == 8
    assert values["rl_checkpoint_gateway_kept_calls", None] == 1


async def test_a_finished_call_of_layout_1_is_not_given_again_once_it_is_trained(world, tmp_path):
    store = shutil.copytree(Path(__file__).with_name("layout1"), tmp_path / "sample")
    gateway = await world.gateway(await world.server(), store=str(store))
    await gateway.update(1)
    await gateway.tell("restored", step=1, checkpoint="c")
    trained = await gateway.sample(seed=1)
    await gateway.update(2)
    await gateway.tell("serving", step=2)
    await gateway.tell("saved", step=2, trained=[])
    await gateway.tell("restored", step=2)
    again = await gateway.sample(seed=1)
    assert trained.note["reused_tokens"] == 8 and again.note["call_id"] != trained.note["call_id"]


async def test_the_stored_sample_of_layout_1_replays(world, tmp_path):
    """It has a finished call and one cut after 3 tokens, both untrained at step 1."""
    store = shutil.copytree(Path(__file__).with_name("layout1"), tmp_path / "sample")
    gateway = await world.gateway(await world.server(), store=str(store))
    await gateway.update(1)
    assert (await gateway.tell("restored", step=1, checkpoint="c"))["calls"] == 2
    samples = [await gateway.sample(seed=seed) for seed in (1, 2)]
    assert [sample.note["reused_tokens"] for sample in samples] == [8, 3]
    assert [sample.text.encode() for sample in samples] == [
        bytes(drawn(seed, 8, weights=1)) for seed in (1, 2)
    ]
