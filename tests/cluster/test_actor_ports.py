"""A capture actor's port, and its address in Ray's store."""

import resource
import socket
import threading
from contextlib import ExitStack
from unittest.mock import Mock

import msgpack
import pytest
import ray
from fleet import Decoder, start, until
from ray.experimental import internal_kv
from workload import kept

from rl_checkpoint import Checkpointer, CheckpointError
from rl_checkpoint.cluster import CaptureActor

IDLE = 1_100


def posted(worker):
    return internal_kv._internal_kv_get(worker._actor_id.hex(), namespace=b"rl_checkpoint")


def address(worker):
    ray.get(worker.pid.remote())
    host, port, *_ = msgpack.unpackb(posted(worker))
    assert host == "127.0.0.1"
    return host, port


class Limited(Decoder):
    def allow_files(self, count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    def threads(self):
        return threading.active_count()

    def close(self):
        self.capture.close()


def test_idle_connections_are_capped_and_keep_no_save_out(cluster, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Checkpointer(tmp_path) as run, ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * IDLE), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        worker = start(run, "w", Limited)["w"]
        ray.get([worker.allow_files.remote(1_024), worker.begin.remote(["a"]), worker.step.remote()])
        where, threads = address(worker), ray.get(worker.threads.remote())
        for _ in range(IDLE):
            stack.enter_context(socket.create_connection(where, timeout=30))
        assert ray.get(worker.threads.remote()) < threads + 300
        assert not run.save(1, [worker]).behind
    assert kept(tmp_path) == {1: {"a": 1}}


class Ranged(Decoder):
    def __init__(self, spec, ports):
        super().__init__(spec, ports=ports)


def ranged(run, name, ports):
    return ray.remote(Ranged).options(num_cpus=0).remote(run.capture_spec(name), ports)


def test_actors_share_a_range_of_ports_and_say_when_it_is_used_up(cluster, tmp_path):
    ports = range(20_000, 20_100)
    with Checkpointer(tmp_path) as run:
        workers = [ranged(run, name, ports) for name in "xy"]
        taken = {address(worker)[1] for worker in workers}
        assert len(taken) == 2 and taken <= set(ports)
        run.save(1, workers)
        late = ranged(run, "z", range(min(taken), min(taken) + 1))
        with pytest.raises(ray.exceptions.RayActorError, match=rf"port.*{min(taken)}"):
            ray.get(late.pid.remote())


@pytest.mark.parametrize("ports", [range(0), range(65_535, 70_000), range(-1, 5), 20_000, "20000"], ids=repr)
def test_what_is_no_range_of_ports_is_refused(tmp_path, ports):
    with Checkpointer(tmp_path) as run, pytest.raises(CheckpointError, match="ports"):
        CaptureActor(run.capture_spec("w"), ports=ports)


def test_a_ray_client_handle_is_refused_by_name(tmp_path):
    from ray.util.client.common import ClientActorClass, ClientActorHandle

    # What `ray.init("ray://...")` hands out, made without a connection.
    handle = ClientActorHandle(Mock(id=bytes(16)), ClientActorClass(Decoder))
    with Checkpointer(tmp_path) as run:
        run.capture("w")
        for use in (
            lambda: run.save(1, [handle]),
            lambda: run.restore([handle]),
            lambda: run.recover("w", [handle], calls=[]),
            lambda: run.metrics([handle]),
        ):
            with pytest.raises(CheckpointError, match="ray://"):
                use()


def test_an_address_goes_with_its_capture_or_its_checkpointer(cluster, tmp_path):
    with Checkpointer(tmp_path) as run:
        closed, killed, left = workers = list(start(run, "xyz", Limited).values())
        run.save(1, workers)
        assert all(map(posted, workers))
        ray.get(closed.close.remote())
        until(lambda: not posted(closed))
        ray.kill(killed)
        assert run.save(2, workers, calls=[]).step == 2 and posted(left)
    assert not any(map(posted, workers))
