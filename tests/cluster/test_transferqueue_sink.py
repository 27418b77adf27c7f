import asyncio
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from rl_checkpoint import Capture, Checkpointer, SaveConfig, SaveError, StorageError, restore, sweep
from rl_checkpoint.runtime.threads import spawn_future
from rl_checkpoint.testing import SinkConformance
from rl_checkpoint.testing.conformance import sample_batches

tq = pytest.importorskip("transfer_queue")

import torch  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402
from transfer_queue.storage.managers.simple_storage_manager import AsyncSimpleStorageManager  # noqa: E402

from rl_checkpoint.sinks.transferqueue import TransferQueueSink  # noqa: E402


class Deployment:
    """The trainer's TransferQueue."""

    units = 0

    def stop(self):
        tq.close()
        self.units = 0
        while any("TransferQueue" in actor["name"] for actor in ray.util.list_named_actors(True)):
            time.sleep(0.02)

    def start(self, units):
        self.stop()
        tq.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": units}}}))
        self.units = units


@pytest.fixture(scope="module")
def deployment(cluster):
    deployment = Deployment()
    yield deployment
    deployment.stop()


@pytest.fixture
def running(deployment):
    if not deployment.units:
        deployment.start(2)


@pytest.fixture
def sink(running, request):
    return TransferQueueSink(request.node.name)


def decode(capture, calls=12):
    ids = [str(number) for number in range(calls)]
    for call_id in ids:
        capture.begin(call_id, [1, 2])
        capture.append(call_id, [int(call_id)] * 5, [-0.5] * 5)
    return {call_id: capture.prefix(call_id) for call_id in ids}


def hold(monkeypatch, method):
    """Stop the next such request after its row was looked up. Returns the events (held, go on)."""
    held, go_on, real = threading.Event(), threading.Event(), getattr(AsyncSimpleStorageManager, method)

    async def late(*args):
        if not held.is_set():
            held.set()
            await asyncio.to_thread(go_on.wait, 60)
        return await real(*args)

    monkeypatch.setattr(AsyncSimpleStorageManager, method, late)
    return held, go_on


@pytest.mark.soak
def test_restarts_with_a_snapshot_and_empty_with_other_units(deployment, tmp_path, rounds):
    config = SaveConfig(batch_size=2)
    deployment.start(rounds(1, 4))
    sink = TransferQueueSink()
    capture = Capture(sink, config)
    expected, receipt = decode(capture), capture.cut()
    tq.save_checkpoint(tmp_path / "snapshot")
    with Checkpointer(tmp_path / "store", sink=sink, config=config) as checkpointer:
        worker = checkpointer.capture("worker")
        decode(worker)
        assert not checkpointer.save(1, [worker]).problems
    if rounds(False, True):  # Each start takes seconds, since every actor imports torch.
        deployment.start(deployment.units)
    else:
        sink.delete(sink.keys())
    assert sink.keys() == []
    tq.load_checkpoint(tmp_path / "snapshot")
    assert restore(sink, receipt).prefixes == expected

    with Checkpointer(tmp_path / "store", sink=sink, config=config) as checkpointer:
        worker = checkpointer.capture("worker")
        assert checkpointer.restore([worker]).prefixes == expected
        worker.append("0", [7], [-1.0])
        expected["0"] = worker.prefix("0")
        assert worker.cut().complete  # These tokens are in TransferQueue alone, and go down with it.
        deployment.stop()
        for request in (TransferQueueSink, lambda: sink.get(receipt._table.keys[0])):
            with pytest.raises(StorageError, match=r"transfer_queue\.init"):
                request()
        deployment.start(2)
        assert sink.keys() == []
        with pytest.raises(SaveError, match="has lost"):
            checkpointer.save(2, [worker])
        assert not checkpointer.save(2, [worker]).problems
    sink.delete(sink.keys())
    with Checkpointer(tmp_path / "store", sink=sink) as checkpointer:
        found = checkpointer.restore([checkpointer.capture("worker")])
    assert (found.step, found.prefixes, found.problems) == (2, expected, {})


@pytest.mark.usefixtures("running")
class TestTransferQueueSink(SinkConformance):
    machine_runs = 3

    def make_sink(self, tmp_path):
        return TransferQueueSink(str(tmp_path))


def test_processes_make_their_first_puts_at_once(sink):
    def write(_, sink, batches, start):
        time.sleep(max(0, start - time.time()))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(sink.put, batches))

    # These processes have imported torch already.
    others = [ray.get_actor(f"TransferQueueStorageUnit#{at}") for at in range(2)]
    ray.get([other.__ray_call__.remote(write, sink, [], 0) for other in others])
    shares, start = [sample_batches(16, tokens) for tokens in (1, 50, 500)], time.time() + 0.2
    writing = [other.__ray_call__.remote(write, sink, shares[at], start) for at, other in enumerate(others)]
    write(None, pickle.loads(pickle.dumps(sink)), shares[2], start)
    ray.get(writing)
    assert set(map(sink.get, sink.keys())) == {batch for share in shares for batch in share}


def test_it_leaves_the_trainer_s_rows_and_threads_alone(sink):
    (batch,), threads = sample_batches(1), torch.get_num_threads()
    tq.kv_put(batch.key, "train", {"reward": torch.tensor([3.0])})
    torch.set_num_threads(threads + 1)
    try:
        sink.put(batch)
        assert sink.get(batch.key) == batch
        assert spawn_future(torch.get_num_threads).result() == threads + 1
    finally:
        torch.set_num_threads(threads)
    sink.delete(sink.keys())
    assert not sink.durable
    assert tq.kv_batch_get(batch.key, "train")["reward"][0].item() == 3.0


def test_a_read_never_gets_the_batch_that_took_its_row(sink, monkeypatch):
    def row_of(batch):
        return tq.get_client().kv_retrieve_meta(batch.key, sink._rows.partition).global_indexes

    # Cleared rows are used again in their order, so those that other tests have left are taken first.
    tq.get_client().kv_retrieve_meta([str(at) for at in range(10_000)], "filler", create=True)
    first, second = sample_batches(2)
    sink.put(first)
    row = row_of(first)
    held, go_on = hold(monkeypatch, "get_data")
    reading = spawn_future(sink.get, first.key)
    assert held.wait(60)
    sink.delete([first.key])
    sink.put(second)
    assert row_of(second) == row
    go_on.set()
    with pytest.raises(KeyError):
        reading.result()


def test_an_unfinished_put_is_unseen_and_swept_only_once_it_has_given_up(sink, monkeypatch):
    partition, (batch,) = sink._rows.partition, sample_batches(1)
    hasty = TransferQueueSink(partition, timeout=0.3)
    held, go_on = hold(monkeypatch, "put_data")
    with pytest.raises(StorageError, match="did not answer"):
        hasty.put(batch)
    go_on.set()
    assert held.is_set() and sink.keys() == []
    with pytest.raises(KeyError):
        sink.get(batch.key)
    sweep(hasty, [], others=True)
    assert list(tq.kv_list(partition)[partition]) == [batch.key]
    time.sleep(0.7)
    sweep(hasty, [], others=True)
    assert tq.kv_list(partition)[partition] == {}


def test_a_put_that_the_controller_missed_raises(sink, monkeypatch):
    async def lost(*args):
        pass

    monkeypatch.setattr(AsyncSimpleStorageManager, "notify_data_update", lost)
    with pytest.raises(StorageError, match="did not record"):
        sink.put(sample_batches(1)[0])
    assert sink.keys() == []


def test_a_cut_that_cannot_be_written_ends_at_its_deadline_and_the_next_works(sink, monkeypatch):
    capture = Capture(sink)
    expected, (held, go_on) = decode(capture), hold(monkeypatch, "put_data")
    assert not capture.cut(timeout=0.3).complete
    assert held.wait(60)
    receipt = capture.cut()
    go_on.set()
    assert restore(sink, receipt).prefixes == expected


def test_a_store_that_cannot_be_written_fails_one_save(sink, tmp_path):
    with Checkpointer(tmp_path, sink=sink) as checkpointer:
        worker = checkpointer.capture("worker")
        expected = decode(worker)
        (tmp_path / "batches").rename(tmp_path / "away")
        with pytest.raises(StorageError):
            checkpointer.save(1, [worker])
        (tmp_path / "away").rename(tmp_path / "batches")
        assert not checkpointer.save(1, [worker]).problems
    assert Checkpointer(tmp_path, read_only=True).restore().prefixes == expected


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="partition"):
        TransferQueueSink("")
    with pytest.raises(ValueError, match="timeout"):
        TransferQueueSink(timeout=-1)
