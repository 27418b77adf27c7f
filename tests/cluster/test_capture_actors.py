import os
import re
import signal
import socket
import threading
import time
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
import ray
from fleet import Decoder, start, until
from workload import grow, kept, lengths

from rl_checkpoint import Checkpointer, CheckpointError, SaveError, open_sink
from rl_checkpoint.checkpoint.handles import handle_of
from rl_checkpoint.cluster import CaptureActor, channel
from rl_checkpoint.cluster.remote import RemoteHandle
from rl_checkpoint.format.receipt import table_of
from rl_checkpoint.runtime.clock import Clock, Deadline

pytestmark = pytest.mark.usefixtures("cluster")


class Spinning(CaptureActor):
    """Busy in pure Python, until a file appears."""

    def spin(self, folder, name):
        grow(self.capture, name, 3)
        (folder / name).touch()
        while not (folder / "stop").exists():
            sum(range(10_000))


class SpinningLoop(Spinning):
    async def spin(self, folder, name):
        super().spin(folder, name)


def test_a_cut_is_answered_while_the_actor_is_busy(tmp_path):
    with Checkpointer(tmp_path / "store") as run:
        workers = (
            start(run, ["plain"], Spinning)
            | start(run, ["threaded"], Spinning, max_concurrency=2)
            | start(run, ["asyncio"], SpinningLoop)
        )
        busy = [worker.spin.remote(tmp_path, name) for name, worker in workers.items()]
        busy.append(workers["threaded"].spin.remote(tmp_path, "second thread"))
        names = [*workers, "second thread"]
        until(lambda: all((tmp_path / name).exists() for name in names))
        run.save(1, [*workers.values(), run.capture("local")])
        assert ray.wait(busy, timeout=0)[0] == []
        (tmp_path / "stop").touch()
    assert kept(tmp_path / "store") == {1: dict.fromkeys(names, 3)}


class Watched:
    """A directory sink that notes which processes read from it."""

    durable = True

    def __init__(self, folder):
        self.folder, self.sink = folder, open_sink(folder / "sink")
        self.put, self.delete, self.keys = self.sink.put, self.sink.delete, self.sink.keys

    def get(self, key):
        (self.folder / f"read-by-{os.getpid()}").touch()
        return self.sink.get(key)


def test_the_driver_reads_no_token_until_it_is_asked_for_one(tmp_path):
    sink, mine = Watched(tmp_path), tmp_path / f"read-by-{os.getpid()}"
    with Checkpointer(tmp_path / "store", sink=sink) as run:
        capture = run.capture("old")
        for call_id in "abcd":
            capture.begin(call_id, [1], max_new_tokens=9)
            grow(capture, call_id, 5)
        run.save(1, [capture])
    with Checkpointer(tmp_path / "store", sink=sink) as run:
        workers = start(run, "xy")
        last = run.restore(workers.values())
        assert sorted(last.assignment.values()) == list("xxyy")
        ray.get(workers["x"].step.remote())
        run.save(2, workers.values())
        held = ray.get(workers["x"].calls.remote())
        ray.kill(workers["x"])
        moved = run.recover("x", [workers["y"]], calls=held)
        assert not mine.exists() and len(list(tmp_path.glob("read-by-*"))) == 2
        assert lengths(moved.prefixes) == dict.fromkeys(held, 6) and mine.exists()


def test_one_deadline_covers_all_frozen_workers_and_a_late_adoption_is_undone(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("old")
        grow(capture, "a", 5)
        run.save(1, [capture])
        workers = list(start(run, "xyz").values())
        pids = ray.get([worker.pid.remote() for worker in workers])
        handles = [handle_of(worker) for worker in workers]
        table = table_of(capture.cut())
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            started = time.monotonic()
            with pytest.raises(SaveError, match="3 of the captures did not answer"):
                run.save(2, workers, timeout=2)
            assert time.monotonic() - started < 3 * 2
            with pytest.raises(CheckpointError, match="did not answer"):
                handles[0].adopt(table, dict.fromkeys(table.keys, 1), (None, None), Deadline(Clock(), 1))
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        until(lambda: ray.get(workers[0].metrics.remote())["tokens_recovered"] == 5)
        until(lambda: ray.get(workers[0].calls.remote()) == [])
        assert run.restore(workers).assignment.keys() == {"a"}


class Forgetful(CaptureActor):
    def __init__(self, spec):
        if spec.name == "broken":
            raise RuntimeError("no weights")


def test_an_actor_without_a_capture_is_named(tmp_path):
    with Checkpointer(tmp_path) as run:
        workers = start(run, ["forgetful", "broken"], Forgetful)
        with pytest.raises(TypeError, match=r"Forgetful.*super\(\).__init__"):
            run.save(1, [workers["forgetful"]])
        with pytest.raises(SaveError, match="no weights"):
            run.save(1, [workers["broken"]])
        unplaceable = start(run, ["waiting"], resources={"absent": 1})
        with pytest.raises(SaveError, match="has not started"):
            run.save(1, unplaceable.values(), timeout=0)
        with pytest.raises(TypeError, match="capture_spec"):
            Decoder("worker-0")


def test_an_actor_that_ray_restarts_fails_the_save_until_its_calls_are_recovered(tmp_path):
    with Checkpointer(tmp_path) as run:
        worker = start(run, "w", max_restarts=1, max_task_retries=-1)["w"]
        pid, *_ = ray.get([worker.pid.remote(), worker.begin.remote(["a"]), worker.step.remote()])
        run.save(1, [worker])
        os.kill(pid, signal.SIGKILL)
        until(lambda: ray.get(worker.pid.remote()) != pid)
        with pytest.raises(SaveError, match="restarted: recover the calls that 'w' held"):
            run.save(2, [worker])
        assert run.recover("w", [worker], calls=["a"]).assignment == {"a": "w"}
        ray.get(worker.step.remote())
        run.save(2, [worker])
    assert kept(tmp_path)[2] == {"a": 2}


def test_the_channel_answers_only_who_has_the_secret():
    asked = []
    address = channel.serve(
        "127.0.0.1", lambda question: channel.ChannelReply(asked.append(question) or "hello")
    )
    with pytest.raises(ConnectionError):
        channel.ask(address._replace(secret=bytes(32)), "first", 30, Deadline(Clock()))
    with socket.create_connection(address[:2]):  # One who says nothing holds up nobody.
        assert channel.ask(address, "second", 30, Deadline(Clock())) == "hello"
    assert asked == ["second"]


def test_metrics_reach_the_driver_and_prometheus(tmp_path):
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")  # Older releases of Ray have no token.
    token = {"Authorization": f"Bearer {Path(path).read_text().strip()}"} if path else {}

    def scraped():
        ports = [node["MetricsExportPort"] for node in ray.nodes() if node["Alive"]]
        return "".join(
            urlopen(Request(f"http://127.0.0.1:{port}/metrics", headers=token)).read().decode()
            for port in ports
        )

    with Checkpointer(tmp_path) as run:
        workers = start(run, ["watched", "dead"])
        ray.get([workers["watched"].begin.remote("abc"), workers["watched"].step.remote()])
        run.save(1, workers.values())
        ray.kill(workers["dead"])
        metrics = until(lambda: (found := run.metrics(workers.values()))["silent_captures"] == 1 and found)
        assert metrics["tokens_saved"] == 3
        until(
            lambda: re.search(
                r'^ray_rl_checkpoint_tokens_saved_total{.*capture="watched".*} 3', scraped(), re.M
            )
        )


def test_a_look_up_that_hangs_counts_as_silence():
    head_is_back = threading.Event()
    with pytest.raises(CheckpointError, match="head does not answer"):
        RemoteHandle("actor", lambda *_: head_is_back.wait(), print).status(Deadline(Clock(), 0))
    head_is_back.set()


def test_the_local_cluster_is_on_loopback_and_leaves_home_alone():
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    assert Path.home() != Path(os.environ["RAY_TMPDIR"])
