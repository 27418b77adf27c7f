"""Calls that no request has move from memory into packs, and are given out from there as they were."""

import asyncio
import gc
import json
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgpack
import numpy as np
import pytest
from gateways import COMPLETIONS, PROMPT, ROUTES, Client, RefusedError, body_for, drawn, eventually
from hypothesis import given
from hypothesis import strategies as st
from minio_server import BUCKET, minio_server
from test_catching_up import Job, ids_of, reused
from test_serve_command import replicas_of_this_test, serving
from test_store_faults import flip_a_bit, settle

from rl_checkpoint import Capture, Checkpointer, StorageError, config, open_sink
from rl_checkpoint.cli.main import main
from rl_checkpoint.gateway import archive
from rl_checkpoint.gateway.deliveries import Deliveries
from rl_checkpoint.gateway.entries import EntryTable, IndexEntry
from rl_checkpoint.gateway.outputs import SampleOutput, columns_of
from rl_checkpoint.gateway.packs import pack_of, prefixes_in
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.replica_set import ReplicaHandle
from rl_checkpoint.gateway.server import GatewayServer
from rl_checkpoint.gateway.trained import TrainedCalls, count_overlap
from rl_checkpoint.store.reader import open_reader
from rl_checkpoint.wire.streams import Piece

pytestmark = pytest.mark.anyio


def files_of(store):
    """The path of each entry of the newest checkpoint's state."""
    return {
        name: Path(store, "state", file.name) for name, file in open_reader(store).log.newest().state.items()
    }


def packs_of(gateway):
    return sorted(name for name in files_of(gateway.settings.store) if name.count("-") == 1)


async def ask(gateway, prompts):
    return [await gateway.sample(prompt=[prompt], seed=prompt) for prompt in prompts]


async def packed(world, *groups, **settings):
    """A gateway with a pack for each group of prompts."""
    gateway = await world.gateway(server := await world.server(), **settings)
    for prompts in groups:
        await ask(gateway, prompts)
        await gateway.pack()
    await settle(gateway)
    return gateway, server


marks = st.lists(st.sampled_from([b"\xcb", b"\0", b"a"]), max_size=20).map(b"".join)
pieces = st.tuples(
    st.lists(st.tuples(st.integers(0, 2**32 - 1), st.floats(width=32)), min_size=1, max_size=4), marks
)


@given(st.lists(st.lists(pieces, min_size=1, max_size=3), min_size=1, max_size=3), st.sampled_from([1, 50]))
def test_a_pack_gives_back_every_bit(calls, repeats):
    capture, entries = Capture(open_sink("memory://")), []
    for slot, call in enumerate(calls * repeats):
        entry = IndexEntry("0" * 32, [0, slot + 1], 0.5, None)
        capture.begin(entry.call_id, [], max_new_tokens=slot + 99, metadata=entry.metadata())
        for version, (tokens, junk) in enumerate(call):
            ids, logprobs = map(list, zip(*tokens, strict=True))
            logprobs = [np.nan if value != value else value for value in logprobs]
            piece = Piece(ids, "Ë", [logprobs], None, version, junk)
            capture.append(entry.call_id, ids, logprobs, version, columns_of(piece))
        entries.append(IndexEntry.of(capture.prefix(entry.call_id), ""))
        entries[-1].slot = slot
    prefixes = list(map(capture.prefix, capture.calls()))
    assert prefixes_in(pack_of(prefixes).blocks, entries[::-1]) == prefixes[::-1]


@given(st.none() | st.integers(-(2**63), 2**63 - 1), st.booleans())
def test_a_row_gives_back_its_entry(seed, is_plain):
    ticket, sent, left = (None, None, None) if is_plain else (["1" + "0" * 15, "f" * 16, 3], [8, 2.5], 3.5)
    entry = IndexEntry(
        "0f" * 16, [7, 2**32 - 1], 1.5, seed, seed, ticket, is_plain, True, 4, left, sent, "whole"
    )
    table = EntryTable()
    assert table.entry(table.append(entry)).metadata() == entry.metadata()
    others = [entry.call_id.replace("0f", "0e"), f"{entry.call_id}0", "", "\ud800"]
    assert table.find([entry.call_id, *others]).tolist() == [0, -1, -1, -1, -1]


@pytest.mark.parametrize("route", ROUTES)
async def test_a_replay_from_a_pack_is_the_first_answer(world, route):
    gateway = await world.gateway(server := await world.server(route))
    asked = [{"prompt": [65], "stream": True}, {"prompt": [66]}, {"prompt": [67], "presence_penalty": 1}]
    first = [await gateway.post(route, body_for(route, **options)) for options in asked]
    await gateway.pack()
    await settle(gateway)
    assert not os.listdir(Path(gateway.settings.store, "batches"))
    gateway, generated = await world.after_a_kill(gateway, replay=True), server.generated
    assert (await gateway.status())["kept"]["bytes_in_memory"] == 0
    again = [await gateway.post(route, body_for(route, **options)) for options in asked]
    assert [replies[-1]["rl_checkpoint"][0]["reused_tokens"] for replies in again] == [8, 8, 8]
    for replies in (first, again):
        for reply in replies[1] + replies[2]:
            for name in ("id", "created", "request_id", "rl_checkpoint"):
                reply.pop(name, None)
                reply.get("meta_info", {}).pop(name, None)
    assert again[1:] == first[1:] and server.generated - generated < 8


async def test_a_cut_call_goes_on_from_its_pack_and_its_newer_copy_counts(world):
    gateway = await world.gateway(server := await world.server())
    for tokens in (3, 5):
        server.hold_at(len(PROMPT) + tokens)
        request = gateway.begin(seed=1)
        await gateway.until_generated(tokens)
        request.cancel()
        await eventually(lambda: not server.running)
        if tokens == 3:
            await gateway.pack()
    server.hold_at(None)
    gateway = await world.after_a_kill(gateway)
    sample = await gateway.sample(seed=1)
    assert (sample.ids, sample.note["reused_tokens"]) == (drawn(1, 8), 5)
    await gateway.pack()
    assert packs_of(gateway) == ["pack-2"] and (await gateway.status())["kept"]["calls"] == 1


async def test_a_delivered_answer_in_a_pack_goes_to_no_other_request(world):
    gateway = await world.gateway(await world.server())
    first = await gateway.sample(headers={"Idempotency-Key": "a"})
    await gateway.sample()
    await gateway.pack()
    for _ in range(2):
        await gateway.service.control.calls.forget_deliveries()
    assert not Path(gateway.settings.store, "deliveries").read_text()
    gateway = await world.after_a_kill(gateway)
    assert reused([await gateway.sample()]) == [0]
    retried = await gateway.sample(headers={"Idempotency-Key": "a"})
    assert (retried.ids, retried.note["reused_tokens"]) == (first.ids, 8)


async def test_a_call_stays_in_memory_until_a_save_has_its_pack(world, monkeypatch):
    gateway = await world.gateway(await world.server())
    await ask(gateway, [1, 2])
    run, failures = gateway.service._storage.run, []

    def fails(*_, state, **__):
        failures.append("pack-1" in state)
        raise StorageError("the store is down")

    with monkeypatch.context() as patch:
        patch.setattr(run, "save", fails)
        with pytest.raises(AssertionError, match="still in memory"):
            await gateway.pack()
        copy = await world.copy_of_store(gateway)
    await settle(gateway)
    await gateway.pack()
    assert failures[0] and packs_of(gateway) == ["pack-1"]
    for store in (copy, await world.copy_of_store(gateway)):
        restarted = await world.gateway(**vars(gateway.settings) | {"store": store, "replay": True})
        assert reused(await ask(restarted, [1, 2])) == [8, 8]


async def test_a_replay_writes_no_pack_again(world):
    gateway, _ = await packed(world, [1, 2])
    before = files_of(gateway.settings.store)["pack-1"]
    for _ in range(2):
        await gateway.tell("replay")
        assert reused(await ask(gateway, [1, 2])) == [8, 8]
        await gateway.pack()
    assert packs_of(gateway) == ["pack-1"] and files_of(gateway.settings.store)["pack-1"] == before


async def test_trained_calls_leave_their_packs_for_good_and_the_disk_is_freed(world):
    gateway = await world.gateway(await world.server())
    await gateway.tell("restored", step=0)
    samples = []
    for prompts in ([1, 2], [3, 4, 5], [6, 7, 8]):
        samples += await ask(gateway, prompts)
        await gateway.pack()
    trained = ids_of(samples[:4] + samples[5:6])
    assert (await gateway.tell("saved", step=1, trained=trained))["released"] == 5
    assert packs_of(gateway) == ["pack-2", "pack-3"]
    await gateway.pack()
    await settle(gateway)
    assert packs_of(gateway) == ["pack-3", "pack-4"]
    assert len(os.listdir(Path(gateway.settings.store, "state"))) == 6
    gateway = await world.after_a_kill(gateway)
    await gateway.tell("restored", step=1)
    assert reused(await ask(gateway, range(1, 9))) == [0, 0, 0, 0, 8, 0, 8, 8]


async def test_a_key_expires_whole_across_packs_and_memory(world):
    gateway, _ = await packed(world, [1, 2], [3])
    for _ in range(2):
        await gateway.sample(prompt=[1])
        await gateway.pack()
    await gateway.sample(prompt=[1])
    kept = (await gateway.status())["kept"]["bytes"]
    gateway = await world.after_a_kill(gateway, replay=True, keep_bytes=kept - 100)
    assert await gateway.count("calls_dropped", "full") == 4
    gateway = await world.after_a_kill(gateway, replay=True, keep_bytes=2**20)
    assert reused(await ask(gateway, [1, 2, 3])) == [0, 8, 8]


async def test_gc_deletes_the_packs_that_a_dead_gateway_has_dropped(world, capsys):
    gateway, _ = await packed(world, [1])
    store = gateway.settings.store
    dropped = {path: path.read_bytes() for name, path in files_of(store).items() if "pack" in name}
    await gateway.tell("saved", step=1)
    await gateway.stop()
    for path, data in dropped.items():  # It has died before its sweep.
        path.write_bytes(data)
    Checkpointer(store).close()
    assert main(["gc", store, "--delete"]) == 0 and not any(path.exists() for path in dropped)


@pytest.mark.parametrize(("reports", "is_readable"), [(True, True), (False, True), (False, False)])
async def test_a_restore_cuts_a_packed_call_or_catches_up_with_it(
    world, caplog, monkeypatch, reports, is_readable
):
    monkeypatch.setattr(config, "LABEL_CHECK_EVERY", 0.002)
    job = await Job(world, server := await world.server(), await world.gateway(server)).restore(0)
    trained = await job.ask(0)
    server.hold_at(len(PROMPT) + 3)
    long = job.gateway.begin(seed=7)
    await job.gateway.until_generated(8 + 3)
    await (job.serve(1, trained) if reports else job.gateway.update(1))
    server.hold_at(None)
    long = await long
    await job.ask(1)
    await job.gateway.pack()
    await job.kill_everything()
    with monkeypatch.context() as patch:
        if not is_readable:
            patch.setattr(archive, "read_entry", unreadable)
        await job.restore(0)
    if reports:
        assert "to step 1: 13 tokens" in caplog.text
        assert reused(await job.train(0, 1) + await job.ask(1)) == [8, 8]
    else:
        assert job.answer["tokens_cut"] == (13 if is_readable else 8)
    again = await job.gateway.sample(seed=7)
    assert (again.ids, reused([again])) == ((long.ids, [8]) if reports else (drawn(7, 8), [3]))


@pytest.mark.parametrize(
    ("entries", "tokens"),
    [
        (["pack-2"], [8, 0, 0, 0, 8]),
        (["pack-2-index"], [8, 8, 3, 8, 8]),
        (["pack-2", "pack-2-index"], [0] * 5),
        (["gateway"], [8, 8, 3, 8, 8]),
    ],
)
async def test_damage_to_a_pack_spares_no_long_call_that_began_among_its_own(world, capsys, entries, tokens):
    gateway, server = await packed(world, [1])
    await ask(gateway, [2])
    server.hold_at(1 + 3)
    long = gateway.begin(prompt=[3], seed=3)
    await gateway.until_generated(2 * 8 + 3)
    await gateway.sample(prompt=[4], seed=4, limit=2)
    await gateway.pack(running=1)
    long.cancel()
    await eventually(lambda: not server.running)
    server.hold_at(None)
    await ask(gateway, [5])
    await gateway.stop()
    store = gateway.settings.store
    for entry in entries:
        flip_a_bit(path := files_of(store)[entry])
    assert main(["verify", store]) == 1 and path.name in capsys.readouterr().out
    assert main(["export", store, "--out", f"{store}.jsonl"]) == ("pack-2" in entries)
    assert main(["export", store, "--out", f"{store}.jsonl", "--salvage"]) == 0
    assert ("warning" in capsys.readouterr().err) == ("pack-2" in entries)
    gateway = await world.gateway(**vars(gateway.settings) | {"replay": True})
    limits = {seed: 2 if seed == 4 else 8 for seed in range(1, 6)}
    samples = [await gateway.sample(prompt=[seed], seed=seed, limit=limit) for seed, limit in limits.items()]
    assert [one.ids for one in samples] == [drawn(seed, limit, start=1) for seed, limit in limits.items()]
    assert reused(samples) == list(map(min, tokens, limits.values()))
    await gateway.stop()
    assert main(["verify", store]) == 0


def unreadable(*_):
    raise StorageError("the store is down")


async def test_a_store_that_cannot_be_read_costs_no_call(world, caplog, monkeypatch):
    gateway, _ = await packed(world, [1, 2])
    await gateway.tell("replay")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "read_entry", unreadable)
        for prompts in ([[1]], [[3], [2]]):
            with pytest.raises(RefusedError, match=r"503.*the store is down"):
                await gateway.samples(prompt=prompts)
        assert reused(await ask(gateway, [3])) == [0]
    assert caplog.text.count("the store is down") == 1 and reused(await ask(gateway, [1, 2])) == [8, 8]


async def test_a_table_that_is_emptied_while_its_calls_are_packed(world, monkeypatch):
    gateway, _ = await packed(world)
    await ask(gateway, [1])
    control, pack = gateway.service.control, Replica.pack

    async def meanwhile(replica, call_ids):
        result = await pack(replica, call_ids)
        await gateway.tell("saved", step=1)
        control.calls.table.compact()
        assert result[0] and not len(control.calls.table)
        return result

    monkeypatch.setattr(Replica, "pack", meanwhile)
    await gateway.pack()
    assert packs_of(gateway) == []


async def test_a_delivery_while_old_ones_are_forgotten_is_noted(tmp_path):
    deliveries = Deliveries.open(str(tmp_path), b"")
    await deliveries.note(["old", "older", "oldest"], are_delivered=True)
    cancelled = asyncio.create_task(deliveries.note(["gone"], are_delivered=True))
    forgetting = asyncio.create_task(deliveries.keep_only(()))
    noting = asyncio.create_task(deliveries.note(["new"], are_delivered=True))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.gather(forgetting, noting)
    assert list(Deliveries.open(str(tmp_path), b"")) == ["new"]


async def test_the_seeds_of_a_requests_samples_may_pass_63_bits(world):
    gateway, _ = await packed(world)
    first = await gateway.samples(seed=2**63 - 1, n=2)
    await gateway.pack()
    await gateway.tell("replay")
    again = await gateway.samples(seed=2**63 - 1, n=2)
    assert [one.ids for one in again] == [one.ids for one in first] and reused(again) == [8, 8]


async def test_a_slow_read_holds_up_no_other_request_and_a_restart_meanwhile_loses_nothing(
    world, monkeypatch
):
    gateway, _ = await packed(world, [1])
    await gateway.tell("replay")
    read, has_begun, may_end = archive.read_entry, threading.Event(), threading.Event()

    def slowly(*arguments):
        has_begun.set()
        may_end.wait()
        return read(*arguments)

    monkeypatch.setattr(archive, "read_entry", slowly)
    try:
        slow = gateway.begin(prompt=[1], seed=1)
        await eventually(has_begun.is_set)
        await ask(gateway, [2])
        await gateway.tell("replay")
        again = gateway.begin(prompt=[1], seed=1)
    finally:
        may_end.set()
    with pytest.raises(RefusedError, match="409"):
        await slow
    assert reused([await again]) == [8]


async def test_the_commands_show_packed_calls_as_they_were_in_memory(world, capsys):
    gateway = await world.gateway(await world.server())
    store, samples, seen = gateway.settings.store, await ask(gateway, [1, 2]), []

    def printed(*arguments):
        assert main([arguments[0], store, *arguments[1:], "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    for step in (gateway.until_settled, gateway.pack):
        await step()
        await settle(gateway)
        printed("export", "--out", f"{store}.jsonl")
        rows = list(map(json.loads, Path(f"{store}.jsonl").read_text().splitlines()))
        (listed,) = printed("ls")["steps"]
        shown = printed("show", ids_of(samples)[1])
        for row in rows + shown["calls"]:
            assert row["metadata"].pop("left")
        counts = [listed[name] for name in ("calls", "saved", "tokens", "state")]
        seen.append([rows, counts, printed("show"), shown, list(printed("show", "--state")["state"])])
    assert seen[0] == seen[1] and [row["token_ids"] for row in rows] == [one.ids for one in samples]


def test_a_report_of_many_calls_is_stored_in_a_few_bytes_and_equals_the_older_form():
    numbers = (3 << 32) + np.random.default_rng(0).permutation(np.arange(1, 100_001, dtype=np.uint64))
    names = TrainedCalls(numbers, np.full(len(numbers), 6, np.uint64)).to_names()
    assert len(msgpack.packb(names)) < 1_000
    older = [f"{'0' * 16}-3-1@5", f"{'0' * 16}-3-2@4", "another store's@None"]
    assert count_overlap(names, older) == (100_000, 3, 1)


async def test_an_id_of_another_store_marks_no_call_as_trained(world):
    gateway = await world.gateway(await world.server())
    await gateway.tell("restored", step=0)
    await ask(gateway, [1])
    await gateway.tell("serving", step=0, trained=[f"{'0' * 16}-0-{count}" for count in (1, 2)])
    await ask(gateway, [2])
    assert (await gateway.tell("restored", step=0))["calls"] == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_leaves_memory_without_the_garbage_collector(world, stream):
    gateway = await world.gateway(await world.server())
    gc.collect()
    before = sum(type(one) is SampleOutput for one in gc.get_objects())
    gc.disable()
    try:
        for _ in range(5):
            await gateway.sample(stream=stream)
        await gateway.until_settled()
        assert sum(type(one) is SampleOutput for one in gc.get_objects()) <= before + 1
    finally:
        gc.enable()


@pytest.mark.slow
async def test_packs_in_a_bucket(world, tmp_path, monkeypatch):
    with minio_server(tmp_path) as s3:
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        gateway, server = await packed(world, [1, 2], [3], store=f"s3://{BUCKET}/gateway")
        await gateway.stop()
        gateway = await world.gateway(server, store=gateway.settings.store, replay=True)
        assert (await gateway.status())["kept"]["bytes_in_memory"] == 0
        assert reused(await ask(gateway, [1, 2, 3])) == [8, 8, 8]
        await gateway.stop()


@pytest.mark.parametrize("source", ["its own memory", "a pack", "another replica"])
async def test_a_save_while_the_replicas_are_dead_drops_none_of_their_calls(world, source):
    """Nothing streams, so a call that a replica has taken over is durable only where it came from."""
    gateway = await world.gateway(server := await world.server(), stream_every=3600)
    control, storage = gateway.service.control, gateway.service._storage

    def new_member(name):
        capture = storage.run.capture(name)
        return name, ReplicaHandle(Replica(capture, gateway.settings, control), capture)

    first = await ask(gateway, [1, 2, 3])
    await (gateway.pack() if source == "a pack" else gateway.until_settled())
    await gateway.tell("replay")
    if source == "another replica":
        control.replicas |= [new_member("other")]
        await control.fleet.watcher.publish()
        other = GatewayServer(control.replicas["other"].replica, gateway.settings)
        client = Client(world.session, f"http://127.0.0.1:{await other.listen(0)}")
        assert reused(await ask(client, [1, 2, 3])) == [8, 8, 8]
        await other.close()
    else:
        assert reused(await ask(gateway, [1, 2, 3])) == [8, 8, 8]
        await gateway.until_settled()

    async def successor(name):
        await may_start.wait()
        return new_member(f"after-{name}")

    may_start = asyncio.Event()
    async with control.calls.placement_lock:  # So they die together.
        replacing = asyncio.gather(*(control.replace(name, successor(name)) for name in [*control.replicas]))
        await eventually(lambda: not control.replicas)
    assert not await storage.save(patience=0.5)
    killed = shutil.copytree(gateway.settings.store, f"{gateway.settings.store}-killed")
    may_start.set()
    await replacing
    for member in control.replicas.values():
        await member.replica.close()
    await gateway.stop()

    for store in (gateway.settings.store, killed):
        again = await ask(await world.gateway(server, store=store, replay=True), [1, 2, 3])
        assert reused(again) == [8, 8, 8] and ids_of(again) == ids_of(first)


async def test_replicas_pack_by_default_and_lose_no_saved_call_if_they_die_together(cluster, world, tmp_path):
    server, store = await world.server(), tmp_path / "store"
    prompts = [[[1 + group, 1 + at] for at in range(100)] for group in range(60)]

    async def answers(client, groups):
        replies = [await client.post(COMPLETIONS, body_for(COMPLETIONS, 2, some)) for some in groups]
        return [[choice["token_ids"] for choice in reply["choices"]] for (reply,) in replies]

    async with serving(store, server, "--replicas=2", "--stream-every=3600") as (_, client):
        first = await answers(client, prompts)

        async def has_packed():
            kept = (await client.status())["kept"]
            return kept["bytes_in_memory"] < kept["bytes"]

        await eventually(has_packed)
        await client.tell("replay")
        generated = server.generated
        assert await answers(client, prompts[:8]) == first[:8]
        await client.tell("replay")  # It saves. Nothing streams, so until now a moved call may be in no file.
        for replica in (dead := replicas_of_this_test()):
            replica.kill()

        async def is_whole():
            with suppress(aiohttp.ClientError):
                return (await client.status())["replicas"] == 2

        await eventually(lambda: len(set(replicas_of_this_test()) - set(dead)) == 2)
        await eventually(is_whole)
        await client.tell("replay")
        again = await answers(client, prompts)
        assert [group for group in range(len(first)) if again[group] != first[group]] == []
        assert server.generated == generated
    await eventually(lambda: not replicas_of_this_test())


async def write_sample(world, store):
    """Step 1 is lost. A pack has a trained call, a whole one, and one that spans both steps."""
    job = Job(world, server := await world.server(), await world.gateway(server, store=str(store)))
    trained = await (await job.restore(0)).ask(0)
    await job.gateway.post(COMPLETIONS, body_for(COMPLETIONS, 3, presence_penalty=1))
    server.hold_at(len(PROMPT) + 3)
    long = job.gateway.begin(seed=7)
    await job.gateway.until_generated(8 + 3 + 3)
    await job.serve(1, trained)
    server.hold_at(None)
    await long
    await job.gateway.pack()
    await job.ask(1)
    await job.gateway.stop()


@pytest.mark.parametrize("name", ["layout4", "made now"])
async def test_the_committed_sample_goes_on(world, tmp_path, name):
    """`layout4/` is what `write_sample` wrote. If a release cannot read it, mend the release."""
    store = tmp_path / "sample"
    if name == "made now":
        await write_sample(world, store)
    else:
        shutil.copytree(Path(__file__).with_name(name), store)
    job = await Job(
        world, server := await world.server(), await world.gateway(server, store=str(store))
    ).restore(0)
    (whole,) = await job.gateway.post(COMPLETIONS, body_for(COMPLETIONS, 3, presence_penalty=1))
    samples = [*await job.train(0, 1), *await job.ask(1), await job.gateway.sample(seed=7)]
    assert reused(samples) == [8, 8, 8] and whole["rl_checkpoint"][0]["reused_tokens"] == 3
    assert samples[2].ids == drawn(7, 3) + drawn(7, 5, start=5, weights=1)
