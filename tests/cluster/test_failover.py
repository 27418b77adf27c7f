"""Each failure strikes while decoding is under way, on a cluster of several nodes."""

import json
import os
import signal
import subprocess
import sys

import driver
import pytest
import ray
from fleet import LENGTH, finish_all, start, until
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from workload import kept, lengths

from rl_checkpoint import Checkpointer, SaveConfig, open_sink
from rl_checkpoint.cluster import RaySink

pytestmark = pytest.mark.usefixtures("cluster")


class Trainer:
    """Two workers with four calls each, on `nodes` if given."""

    def __init__(self, folder, sink=None, nodes=None, stream_every=0.05):
        self.store, self.hurry, self.sink = folder / "store", folder / "hurry", sink
        config = SaveConfig(stream_every=stream_every, batch_size=1, max_in_flight=1)
        self.run = Checkpointer(self.store, sink=sink, config=config)
        self.calls = {name: [f"{name}/{number}" for number in range(4)] for name in ("victim", "survivor")}
        self.ids = [call_id for calls in self.calls.values() for call_id in calls]
        self.workers = {}
        for name, node in zip(
            self.calls, nodes or [node["NodeID"] for node in ray.nodes() if node["Alive"]], strict=True
        ):
            self.workers |= start(
                self.run, [name], scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)
            )
        self.victim, self.survivor = self.workers.values()
        self.pid = ray.get(self.victim.pid.remote())
        ray.get([worker.begin.remote(self.calls[name]) for name, worker in self.workers.items()])
        for worker in self.workers.values():
            worker.decode.remote(self.hurry)
        until(lambda: min(self.save().values()) >= 2)

    def save(self, **arguments):
        """The tokens that each call has in the checkpoint. They never become fewer."""
        self.saved = self.run.save(1, self.workers.values(), calls=self.ids, **arguments)
        before, self.acknowledged = getattr(self, "acknowledged", {}), kept(self.store, sink=self.sink)[1]
        assert all(self.acknowledged[call_id] >= count for call_id, count in before.items())
        return self.acknowledged

    def recover(self):
        moved = self.run.recover("victim", [self.survivor], calls=self.calls["victim"])
        assert not moved.problems and list(moved.assignment.values()) == ["survivor"] * 4
        recovered = lengths(moved.prefixes)
        assert all(self.acknowledged[call_id] <= count < LENGTH for call_id, count in recovered.items())
        return recovered

    def finish(self, workers):
        finish_all(workers, self.hurry, self.ids)
        assert self.save() == dict.fromkeys(self.ids, LENGTH) and not self.saved.behind


def test_a_worker_killed_between_cuts(tmp_path):
    trainer = Trainer(tmp_path)
    streamed = set((trainer.store / "batches").iterdir())
    until(lambda: len(set((trainer.store / "batches").iterdir()) - streamed) > 40)
    os.kill(trainer.pid, signal.SIGKILL)
    assert all(count > trainer.acknowledged[call_id] for call_id, count in trainer.recover().items())
    trainer.finish([trainer.survivor])


class Fatal:
    """Kills the process named in the file `doomed`, just after that has stored a batch."""

    durable = True

    def __init__(self, folder):
        self.doomed, self.sink = folder / "doomed", open_sink(folder / "sink")
        self.get, self.delete, self.keys = self.sink.get, self.sink.delete, self.sink.keys

    def put(self, batch):
        self.sink.put(batch)
        if self.doomed.exists() and self.doomed.read_text() == str(os.getpid()):
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_killed_during_a_cut(tmp_path):
    sink = Fatal(tmp_path)
    trainer = Trainer(tmp_path, sink, stream_every=None)
    sink.doomed.write_text(str(trainer.pid))
    until(lambda: trainer.save() and trainer.saved.behind == 4)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(trainer.victim.pid.remote())
    trainer.recover()
    trainer.finish([trainer.survivor])


def test_a_worker_frozen_and_woken_counts_no_more(tmp_path, caplog):
    trainer = Trainer(tmp_path)
    os.kill(trainer.pid, signal.SIGSTOP)
    try:
        trainer.save(timeout=1)
        assert trainer.saved.behind >= 4
        trainer.recover()
    finally:
        os.kill(trainer.pid, signal.SIGCONT)
    trainer.save()
    trainer.finish([trainer.survivor])
    assert len(ray.get(trainer.victim.finished.remote())) == 4 and "retired by recover" in caplog.text


def test_a_storage_unit_killed(tmp_path):
    with RaySink(tmp_path / "sink", units=2) as sink:
        trainer = Trainer(tmp_path, sink)
        unit = sink.actors[0]
        pid = ray.get(unit.__ray_call__.remote(lambda _: os.getpid()))
        os.kill(pid, signal.SIGKILL)
        trainer.save()
        assert ray.get(unit.__ray_call__.remote(lambda _: os.getpid())) != pid
        trainer.finish(list(trainer.workers.values()))


def test_a_node_removed(tmp_path, cluster):
    node = cluster.add_node(num_cpus=1)
    trainer = Trainer(tmp_path, nodes=[node.node_id, cluster.head_node.node_id])
    cluster.remove_node(node, allow_graceful=False)
    until(lambda: trainer.save() and trainer.saved.behind == 4)
    trainer.recover()
    trainer.finish([trainer.survivor])
    # Until Ray has noticed, it would place the actors of later tests there.
    until(lambda: not any(one["Alive"] for one in ray.nodes() if one["NodeID"] == node.node_id))


def test_the_driver_killed_and_restarted_with_4_workers_become_2_and_2_become_5(tmp_path):
    acknowledged = 0
    for workers in (4, 2, 5):
        if workers == 5:
            (tmp_path / "hurry").touch()
        command = [sys.executable, driver.__file__, tmp_path / "store", str(workers), tmp_path / "hurry"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            reports = (json.loads(line[1:]) for line in process.stdout if line.startswith("="))
            restored = next(reports)
            assert acknowledged <= sum(restored.values()) < LENGTH * len(driver.CALLS)
            assert sorted(restored) == (sorted(driver.CALLS) if acknowledged else [])
            for acknowledged in reports:
                if acknowledged > sum(restored.values()) + 3 * len(driver.CALLS):
                    process.kill()
                    break
        assert process.returncode == (0 if workers == 5 else -signal.SIGKILL)
