import asyncio
import errno
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from fleet import until
from ray._private import internal_api
from unit_backings import NodeLocal, Steered

from rl_checkpoint import Checkpointer, DamagedError, StorageError, open_sink, sweep
from rl_checkpoint.cluster.sink import RaySink
from rl_checkpoint.cluster.unit import _ByteBudget, shard_of
from rl_checkpoint.runtime.threads import spawn_future
from rl_checkpoint.testing import SinkConformance
from rl_checkpoint.testing.conformance import sample_batches

BUFFER = 2**20


@pytest.fixture(scope="module")
def backing(tmp_path_factory):
    return Steered(tmp_path_factory.mktemp("backing"), tmp_path_factory.mktemp("signals"))


@pytest.fixture(scope="module")
def shared(cluster, backing):
    with RaySink(backing, units=2, nodes=node_ids()[:2], buffer_bytes=BUFFER) as sink:
        yield sink


@pytest.fixture
def sink(shared, backing):
    shared.delete(shared.keys())
    yield shared
    for file in backing.signals.iterdir():
        file.unlink()


def node_ids():
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]]


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(lambda _: function()), timeout=60)


def node_of(actor):
    return inside(actor, lambda: ray.get_runtime_context().get_node_id())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stored_bytes():
    """In the cluster's object stores, not counting copies."""
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_primary_copy


def for_unit(at, count, tokens=3):
    return [batch for batch in sample_batches(4 * count + 30, tokens) if shard_of(batch.key, 2) == at][:count]


class TestRaySink(SinkConformance):
    machine_runs = 3

    @pytest.fixture(autouse=True)
    def _use(self, sink):
        self.sink = sink

    def make_sink(self, tmp_path):
        self.sink.delete(self.sink.keys())
        return self.sink


def test_units_stand_on_their_nodes_and_reserve_no_cpu(sink):
    assert [node_of(actor) for actor in sink.actors] == node_ids()[:2]
    assert "CPU" not in inside(sink.actors[0], lambda: ray.get_runtime_context().get_assigned_resources())
    assert sink.durable


def test_other_units_read_it_all_and_end_with_close(sink, backing):
    batches = sample_batches(12)
    for batch in batches:
        sink.put(batch)
    with RaySink(backing.folder.location, units=1) as other:
        pickle.loads(pickle.dumps(other)).close()
        assert set(map(other.get, other.keys())) == set(batches)
        pid = inside(other.actors[0], os.getpid)
    until(lambda: has_ended(pid))
    other.close()
    with pytest.raises(StorageError, match="closed"):
        other.get(batches[0].key)
    assert len(backing.keys()) == len(batches) + 1, "only the open sink's marker may stay"


def test_errors_arrive_as_themselves(sink, backing):
    first, second = sample_batches(2)
    with pytest.raises(KeyError) as absent:
        sink.get(first.key)
    backing.folder.put(first.key, [first.to_bytes()[:-1]])
    with pytest.raises(DamagedError) as damaged:
        sink.get(first.key)
    (backing.signals / "full").touch()
    with pytest.raises(StorageError, match="No space") as full:
        sink.put(second)
    assert (absent.type, damaged.type, full.type) == (KeyError, DamagedError, StorageError)
    assert full.value.errno == errno.ENOSPC


def test_writers_wait_with_their_bytes_while_the_backing_is_slow(sink, backing):
    batches = for_unit(0, 12, tokens=40_000)
    fit = BUFFER // batches[0].nbytes

    before = stored_bytes()
    (backing.signals / "hold").touch()
    puts = [spawn_future(sink.put, batch) for batch in batches]
    until(lambda: len(list(backing.signals.glob("held-*"))) >= fit)
    time.sleep(0.3)
    assert len(list(backing.signals.glob("held-*"))) == fit < len(batches)
    assert 0 < stored_bytes() - before <= BUFFER
    assert not any(put.done() for put in puts) and sink.keys() == []
    (backing.signals / "hold").unlink()
    assert [put.result(60) for put in puts] == [None] * len(batches)
    assert set(map(sink.get, sink.keys())) == set(batches)


def test_a_unit_killed_in_a_put_comes_back_syncs_and_is_swept(sink, backing):
    earlier, batch = for_unit(0, 2)
    sink.put(earlier)
    pid = inside(sink.actors[0], os.getpid)
    (backing.signals / "die-before-rename").touch()
    sink.put(batch)
    assert has_ended(pid) and [sink.get(earlier.key), sink.get(batch.key)] == [earlier, batch]

    pid = inside(sink.actors[0], os.getpid)
    os.kill(pid, signal.SIGKILL)
    assert sink.get(batch.key) == batch
    assert (backing.signals / f"synced-{inside(sink.actors[0], os.getpid)}").exists()
    assert has_ended(pid)

    def partial():
        return [name for name in os.listdir(backing.folder.location) if name.endswith(".tmp")]

    sweep(sink, [])
    assert len(partial()) == 1
    sweep(sink, [], others=True)
    assert partial() == []


def test_a_frozen_unit_is_an_error_and_no_absence(sink):
    (batch,), hasty = for_unit(1, 1), pickle.loads(pickle.dumps(sink))
    hasty._units._timeout = 0.2
    sink.put(batch)
    pid = inside(sink.actors[1], os.getpid)
    os.kill(pid, signal.SIGSTOP)
    try:
        for request in (hasty.keys, lambda: hasty.get(batch.key), lambda: hasty.put(batch)):
            with pytest.raises(StorageError, match="unit 1 did not answer"):
                request()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert sink.get(batch.key) == batch


def test_room_that_a_dead_writer_asked_for_is_given_back(monkeypatch):
    monkeypatch.setattr("rl_checkpoint.cluster.unit.RESERVATION_TIMEOUT", 0.05)

    async def play():
        budget = _ByteBudget(10)
        await budget.reserve(10)
        waiting = asyncio.create_task(budget.reserve(50))
        await asyncio.sleep(0)
        assert not waiting.done()
        await asyncio.wait_for(waiting, 60)

    asyncio.run(play())


def test_workers_write_through_it_and_units_end_with_their_creator(sink, backing, tmp_path):
    @ray.remote(num_cpus=0)
    class Worker:
        async def decode(self, spec):
            capture = spec.open()
            capture.begin("call", [1])
            capture.append("call", [2, 3], [-1.0, -2.0])
            assert (await asyncio.to_thread(capture.cut)).complete
            return capture.prefix("call")

        def create(self, location):
            self.sink = RaySink(location, units=1)
            return self.sink

    worker = Worker.remote()
    with Checkpointer(tmp_path / "store", sink=sink) as checkpointer:
        prefix = ray.get(worker.decode.remote(checkpointer.capture_spec("worker")))
        theirs = ray.get(worker.create.remote(tmp_path / "theirs"))
        pid = inside(theirs.actors[0], os.getpid)
        ray.kill(worker)
        found = checkpointer.recover("worker", [checkpointer.capture("heir")], calls=["call"])
    assert found.prefixes == {"call": prefix}
    until(lambda: has_ended(pid))
    with pytest.raises(StorageError, match="gone"):
        theirs.get("absent")


def test_a_path_local_to_each_node_is_refused(cluster, tmp_path):
    with pytest.raises(StorageError, match="must be shared"):
        RaySink(NodeLocal(tmp_path), nodes=node_ids()[:2])
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []


def test_units_of_a_removed_node_come_back_or_say_why_not(cluster, tmp_path):
    node, (batch,) = cluster.add_node(num_cpus=0, object_store_memory=80 * 2**20), sample_batches(1)
    with ThreadPoolExecutor() as pool:
        backings = [tmp_path / "shared", NodeLocal(tmp_path)]
        moved, stranded = pool.map(lambda backing: RaySink(backing, 1, nodes=[node.node_id]), backings)
    with moved, stranded:
        assert moved.durable and not stranded.durable
        moved.put(batch)
        stranded.put(batch)
        assert node_of(moved.actors[0]) == node.node_id
        cluster.remove_node(node)
        assert moved.get(batch.key) == batch
        assert node_of(moved.actors[0]) != node.node_id
        with pytest.raises(StorageError, match="must be shared"):
            stranded.get(batch.key)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backing": "memory://"}, "cannot share"),
        ({"backing": open_sink("memory://")}, "cannot share"),
        ({"backing": 3}, "not a sink"),
        ({"units": 0}, "units"),
        ({"buffer_bytes": 0}, "buffer_bytes"),
        ({"nodes": []}, "live Ray nodes"),
        ({"nodes": ["elsewhere"]}, "live Ray nodes"),
        ({"nodes": "abc"}, "list of Ray node ids"),
    ],
)
def test_bad_arguments_are_refused(cluster, tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        RaySink(**{"backing": tmp_path, **arguments})
