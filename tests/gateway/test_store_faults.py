"""A gateway's store with a flipped bit in it, or on a full disk.

The full disks are real ones. Each of those scenarios runs as `python test_store_faults.py NAME FOLDER`, in a
mount namespace of its own.
"""

import asyncio
import errno
import itertools
import logging
import os
import random
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
from gateways import RefusedError, World, drawn

from rl_checkpoint import Checkpointer, DamagedError, config
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.read import chains
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.store.reader import open_reader

LENGTHS = {1: 3, 2: 12, 3: 2, 4: 12, 5: 5, 6: 12}
"""The token limit for each seed."""


def ask(gateway, seed):
    return gateway.begin(seed=seed, limit=LENGTHS[seed], prompt=[seed, seed])


async def settle(gateway):
    await gateway.service.save()
    await asyncio.to_thread(wait_for_sweep, gateway.service._storage.run)


async def killed_store(world, server, folder, *, is_updated):
    """Short and long calls, before and after the last save. It returns the id and the tokens of each seed."""
    gateway = await world.gateway(server)
    if is_updated:
        await gateway.update(1)
    asking = {}
    generated = {}
    for seeds, tokens in [((1, 2), 4), ((3, 4), 7), ((5, 6), 9)]:
        server.hold_at(2 + tokens)
        asking |= {seed: ask(gateway, seed) for seed in seeds}
        generated = {seed: min(LENGTHS[seed], tokens) for seed in asking}
        await gateway.until_generated(sum(generated.values()))
        await asyncio.gather(*(asking[seed] for seed in asking if LENGTHS[seed] <= tokens))
        await gateway.until_restorable()
        if tokens == 4:
            await gateway.tell("saved", step=1, trained=[])
            await settle(gateway)
    ids = {entry.seed: call_id for call_id, entry in gateway.entries().items()}
    shutil.copytree(gateway.settings.store, folder, ignore=shutil.ignore_patterns(".*"))
    await gateway.stop()
    server.hold_at(None)
    return {seed: (ids[seed], tokens) for seed, tokens in generated.items()}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    bit = random.Random(len(data)).randrange(8 * len(data))
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def with_each_file_damaged(store):
    """Yields each file that has a bit to flip, with a copy of the store in which it is flipped."""
    files = sorted(path for path in store.rglob("*") if path.is_file() and path.stat().st_size)
    for number, path in enumerate(files):
        copy = shutil.copytree(store, store.with_name(f"damaged-{number}"))
        flip_a_bit(copy / path.relative_to(store))
        yield path, str(copy)


def starts_in(path):
    """For each call with a record in this file, how many of its tokens come before that record."""
    if path.parent.name != "batches":
        return {}
    reader = open_reader(str(path.parent.parent))
    batch = chains.load(Fetcher(reader.store.batches, reader.deadline), path.name).contents
    return {call_id: int(batch.records.starts[row]) for call_id, row in batch.rows.items()}


def newest_manifest(store):
    return max((store / "manifests").iterdir())


async def reused_by_seed(gateway, weights):
    samples = {seed: await ask(gateway, seed) for seed in LENGTHS}
    for seed, sample in samples.items():
        assert sample.ids == drawn(seed, LENGTHS[seed], weights=weights)
    await gateway.stop()
    return {seed: sample.note["reused_tokens"] for seed, sample in samples.items()}


@pytest.mark.slow
@pytest.mark.parametrize("is_updated", [False, True], ids=["--replay", "restored"])
async def test_a_flipped_bit_costs_only_what_its_file_held(world, tmp_path, caplog, is_updated):
    server = await world.server()
    store = tmp_path / "killed"
    calls = await killed_store(world, server, store, is_updated=is_updated)
    saved_batches = open_reader(str(store)).log.newest().table.keys
    fired = set()
    for path, copy in with_each_file_damaged(store):
        caplog.clear()
        gateway = await world.gateway(server, store=copy, replay=not is_updated)
        assert await gateway.states() == ["serving"]
        if is_updated:
            await gateway.tell("restored", step=1)
        # A call is cut where its damaged record begins, which is by time, whether it is short or long.
        starts = starts_in(path)
        expected = {seed: starts.get(call_id, tokens) for seed, (call_id, tokens) in calls.items()}
        if path == newest_manifest(store):
            expected = dict.fromkeys(calls, 0)
        assert await reused_by_seed(gateway, int(is_updated)) == expected, path
        if sum(expected.values()) < sum(tokens for _, tokens in calls.values()) or path.name in caplog.text:
            assert path.name in caplog.text
            fired.add("saved batches" if path.name in saved_batches else path.parent.name)
        assert Checkpointer(copy, read_only=True).restore().problems == {}
    assert fired == {"saved batches", "batches", "state", "manifests"}


def damage(store, files):
    states = sorted((store / "state").iterdir())
    for path in {"a state file": states[:1], "both state files": states}.get(files, [newest_manifest(store)]):
        flip_a_bit(path)


@pytest.mark.parametrize("files", ["a state file", "both state files", "the manifest"])
async def test_damage_never_lets_a_server_serve_that_has_lost_an_update(world, tmp_path, files):
    server = await world.server()
    store = tmp_path / "killed"
    await killed_store(world, server, store, is_updated=True)
    damage(store, files)
    await server.kill()
    await server.start()
    gateway = await world.gateway(server, store=str(store))
    cause = "the store is damaged" if files == "both state files" else "it has restarted"
    for _ in range(2):
        (upstream,) = (await gateway.status())["upstreams"]
        assert upstream["state"] == "unconfirmed" and cause in upstream["reason"]
        gateway = await world.after_a_kill(gateway)
    await gateway.update(1)
    assert (await ask(gateway, 1)).ids == drawn(1, 3, weights=1)


@pytest.mark.parametrize("replay", [False, True])
async def test_without_its_state_a_gateway_that_saw_no_update_drops_its_calls(
    world, tmp_path, caplog, replay
):
    server = await world.server()
    store = tmp_path / "killed"
    await killed_store(world, server, store, is_updated=False)
    damage(store, "both state files")
    gateway = await world.gateway(server, store=str(store), replay=replay)
    assert caplog.text.count("the state file is damaged") == 2 and "calls are dropped" in caplog.text
    assert (await gateway.status())["kept"]["calls"] == 0
    assert not any((await reused_by_seed(gateway, 0)).values())
    gateway = await world.gateway(server, store=str(store), replay=True)
    assert await reused_by_seed(gateway, 0) == LENGTHS


async def test_a_damaged_store_of_another_kind_is_left_alone(world, tmp_path):
    server = await world.server()
    for saves, error in [(1, DamagedError), (2, InvalidValueError)]:
        store = tmp_path / f"trainer-{saves}"
        with Checkpointer(store) as run:
            for step in range(saves):
                run.save(step, state={"model": step})
        damage(store, "the manifest")
        before = sorted(store.rglob("*"))
        with pytest.raises(error):
            await world.gateway(server, store=str(store))
        assert sorted(store.rglob("*")) == before


def in_layout_1(source, store):
    """The same calls, each in a batch of its own. The state and three are saved, and three are streamed."""
    last = Checkpointer(source, read_only=True).restore()
    stored = last.state["gateway"]
    metadata = {"layout": 1, "salt": stored["salt"], "start": 0, "reports": 1, "confirmed": [], "alive": 0.0}
    with Checkpointer(store) as run:
        own = run.capture("state")
        own.begin("gateway", [], metadata=metadata | {"weights": stored["weights"]["versions"]})
        replica = run.capture("replica-0")
        for number, prefix in enumerate([*last.prefixes.values(), *last.later.values()]):
            if number == 3:
                run.save(1, [own, replica], policy_version=last.policy_version)
            replica.resume(prefix)
            replica.cut()
        own.update("gateway", metadata={"alive": 1.0})
        own.cut()


@pytest.mark.slow
async def test_a_flipped_bit_in_layout_1_is_not_taken_for_an_update(world, tmp_path):
    server = await world.server()
    calls = await killed_store(world, server, tmp_path / "killed", is_updated=False)
    store = tmp_path / "layout1"
    in_layout_1(tmp_path / "killed", store)
    lost = []
    for path, copy in with_each_file_damaged(store):
        if path == newest_manifest(store):  # It is the only one, so nothing says whose store this is.
            with pytest.raises(DamagedError, match=path.name):
                await world.gateway(server, store=copy, replay=True)
            continue
        starts = starts_in(path)
        expected = {seed: starts.get(call_id, tokens) for seed, (call_id, tokens) in calls.items()}
        if "gateway" in starts and path.name.endswith("000000"):
            expected = dict.fromkeys(calls, 0)
        gateway = await world.gateway(server, store=copy, replay=True)
        assert await reused_by_seed(gateway, 0) == expected, path
        lost.append(list(expected.values()).count(0))
    assert sorted(filter(None, lost)) == [1, 1, 1, 1, 1, 1, 6]


@pytest.mark.slow
async def test_a_flipped_bit_in_the_sample_of_layout_1_gives_no_wrong_token(world, tmp_path):
    store = shutil.copytree(Path(__file__).with_name("layout1"), tmp_path / "sample")
    outcomes = set()
    for _, copy in with_each_file_damaged(store):
        gateway = await world.gateway(await world.server(), store=copy)
        assert await gateway.states() == ["unconfirmed"]
        await gateway.update(1)
        await gateway.tell("restored", step=1, checkpoint="c")
        samples = [await gateway.sample(seed=seed) for seed in (1, 2)]
        # If the call of seed 1 is lost, replay gives it that of seed 2, and seed 2 gets a new sample.
        assert samples[0].ids in (drawn(1, 8, weights=1), drawn(2, 8, weights=1))
        assert samples[1].ids != samples[0].ids and samples[1].logprobs == samples[0].logprobs
        outcomes.add(sum(sample.note["reused_tokens"] for sample in samples))
        await gateway.stop()
    assert min(outcomes) == 0 and max(outcomes) == 11 and len(outcomes) > 2


async def test_saves_on_news_of_the_weights_pile_up_no_files_and_no_warnings(world, caplog, monkeypatch):
    monkeypatch.setattr("rl_checkpoint.store.history.HISTORY_EVENTS", 5)
    gateway = await world.gateway(await world.server())
    store = Path(gateway.settings.store)
    for outage in (1, 2):
        aside = store.rename(store.with_name("aside"))
        store.write_text("")
        for weights in range(4):
            await gateway.update(weights)
            await settle(gateway)
        store.unlink()
        aside.rename(store)
        for weights in range(4):
            await gateway.update(weights)
            await gateway.tell("saved", step=weights, trained=[])
        await settle(gateway)
        assert caplog.text.count("a checkpoint failed") == caplog.text.count("old files stay") == outage
        assert len(caplog.records) == 2 * outage
    counts = {folder.name: len(os.listdir(folder)) for folder in store.iterdir()}
    assert counts == {"batches": 0, "state": 2, "manifests": 2, "history": 6, "id": 4}


# Full disks


class FullDisk:
    """A gateway's store on a small file system."""

    def __init__(self, world, folder):
        self.world = world
        self.folder = folder
        self.store = str(folder / "store")
        self._seeds = itertools.count(1)
        self.log = BufferingHandler(10_000)
        logging.getLogger("rl_checkpoint").addHandler(self.log)

    def warnings(self, words=""):
        return [record.getMessage() for record in self.log.buffer if words in record.getMessage()]

    async def sample(self, gateway, seed=None):
        seed = seed or next(self._seeds)
        sample = await gateway.sample(seed=seed, limit=100, prompt=[1 + seed // 100, seed % 100])
        assert sample.ids == drawn(seed, 100)
        return seed, sample.note["reused_tokens"]

    async def fill(self, gateway):
        """Saved calls take most of the disk, and streamed ones the rest. It returns the saved seeds."""
        saved = []
        while shutil.disk_usage(self.folder).free > 64 * 1024:
            saved.append((await self.sample(gateway))[0])
            await settle(gateway)
        assert not (await gateway.status())["store"]["error"]
        for _ in range(20):
            await self.sample(gateway)
        await settle(gateway)
        assert os.strerror(errno.ENOSPC) in (await gateway.status())["store"]["error"]
        return saved

    async def kill(self, gateway):
        """Another program takes the last free blocks."""
        with pytest.raises(Exception, match="the last save failed"):
            await gateway.stop()
        with pytest.raises(OSError, match="No space"), open(self.folder / "other", "ab", buffering=0) as file:
            while True:
                file.write(bytes(1024))
        assert shutil.disk_usage(self.folder).free == 0


async def a_restart_with_a_smaller_limit_makes_room(disk, server):
    gateway = await disk.world.gateway(server, store=disk.store)
    saved = await disk.fill(gateway)
    await disk.kill(gateway)
    gateway = await disk.world.gateway(server, store=disk.store, keep_bytes=50_000, replay=True)
    await settle(gateway)
    status = await gateway.status()
    assert not status["store"]["error"]
    # Seeds count from 1, and the oldest calls go. How many streamed calls have reached the disk varies.
    dropped = await gateway.count("calls_dropped", "full")
    assert dropped and dropped + status["kept"]["calls"] >= len(saved)
    assert (await disk.sample(gateway, dropped + 1))[1] == 100
    assert (await disk.sample(gateway, dropped))[1] == 0
    seed, _ = await disk.sample(gateway)
    await gateway.stop()
    gateway = await disk.world.gateway(server, store=disk.store, replay=True)
    assert (await disk.sample(gateway, seed))[1] == 100
    assert not disk.warnings("not restored whole")


async def restarts_with_the_same_limit_serve_and_lose_no_call(disk, server):
    gateway = await disk.world.gateway(server, store=disk.store)
    saved = await disk.fill(gateway)
    for restart in range(6):
        await disk.kill(gateway)
        gateway = await disk.world.gateway(server, store=disk.store, replay=True)
        assert (await disk.sample(gateway, saved[restart]))[1] == 100
        for _ in range(4):
            await disk.sample(gateway)
    await disk.kill(gateway)
    gateway = await disk.world.gateway(server, store=disk.store, keep_bytes=0)
    await settle(gateway)
    assert not (await gateway.status())["store"]["error"]
    assert (disk.folder / "store/id/reserve").exists()


async def a_running_gateway_recovers_once_calls_expire(disk, server):
    gateway = await disk.world.gateway(server, store=disk.store, keep_versions=0)
    await disk.fill(gateway)
    for step in range(3):
        with pytest.raises(RefusedError, match=r"503.*No space"):
            await gateway.tell("saved", step=step, trained=[])
    assert len(disk.warnings("a checkpoint failed")) == 1 and len(disk.warnings()) == 2
    await gateway.update(0)
    seed, _ = await disk.sample(gateway)
    await gateway.service.control._expire()
    await gateway.tell("saved", step=3, trained=[])
    await settle(gateway)
    assert shutil.disk_usage(disk.folder).free > shutil.disk_usage(disk.folder).total / 3
    await gateway.stop()
    gateway = await disk.world.gateway(server, store=disk.store)
    assert (await gateway.tell("restored", step=3))["calls"] == 1
    assert (await disk.sample(gateway, seed))[1] == 100


async def packs_that_expire_make_room_for_the_save_that_drops_them(disk, server):
    gateway = await disk.world.gateway(server, store=disk.store)
    for _ in range(8):
        await disk.sample(gateway)
        await gateway.pack()
    await settle(gateway)
    with pytest.raises(OSError, match="No space"), open(disk.folder / "other", "ab", buffering=0) as file:
        while True:
            file.write(bytes(1024))
    await settle(gateway)
    assert os.strerror(errno.ENOSPC) in (await gateway.status())["store"]["error"]
    assert (await gateway.tell("saved", step=1))["released"] == 8
    assert not (await gateway.status())["store"]["error"]


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        a_restart_with_a_smaller_limit_makes_room,
        restarts_with_the_same_limit_serve_and_lose_no_call,
        a_running_gateway_recovers_once_calls_expire,
        packs_that_expire_make_room_for_the_save_that_drops_them,
    )
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_a_full_disk(name, tmp_path):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    mount = ["mount", "-t", "tmpfs", "-o", "size=768k", "tmpfs", str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*unshare, *mount]).returncode:
        pytest.skip("it needs a mount namespace")
    script = f'{" ".join(mount)} && exec "$@"'
    paths = os.pathsep.join(filter(None, sys.path))
    command = [*unshare, "sh", "-c", script, "sh", sys.executable, __file__, name, str(tmp_path)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)


async def main(name, folder):
    config.UPSTREAM_POLL_DOWN = 0.01
    async with AsyncExitStack() as stack:
        world = World(Path(folder), stack)
        await SCENARIOS[name](FullDisk(world, Path(folder)), await world.server())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
