"""An actor that Ray is restarting is late, not dead."""

import os
import signal

import pytest
import ray
from fleet import Decoder, until
from workload import kept

from rl_checkpoint import Checkpointer, CheckpointError
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn

pytestmark = pytest.mark.usefixtures("cluster")


class Gated(Decoder):
    """Does not open its capture while the file `gate` exists."""

    def __init__(self, spec, gate):
        if gate.exists():
            gate.write_text("waiting")
        until(lambda: not gate.exists(), patience=200)
        super().__init__(spec)


def restarting(run, gate, max_restarts=1):
    """A worker that saved one token of "a", was killed, and is now held in its constructor."""
    actor = ray.remote(Gated).options(num_cpus=0, max_restarts=max_restarts, max_task_retries=-1)
    worker = actor.remote(run.capture_spec("w"), gate)
    pid, *_ = ray.get([worker.pid.remote(), worker.begin.remote(["a"]), worker.step.remote()])
    run.save(1, [worker])
    gate.touch()
    os.kill(pid, signal.SIGKILL)
    until(lambda: not max_restarts or gate.read_text())
    return worker


HANDOVERS = {
    "recover": lambda run, worker, timeout: run.recover("w", [worker], calls=["a"], timeout=timeout),
    "restore": lambda run, worker, timeout: run.restore([worker], timeout=timeout),
}


@pytest.mark.parametrize("hand_over", HANDOVERS.values(), ids=HANDOVERS)
def test_a_handover_waits_for_it_until_its_timeout(tmp_path, hand_over):
    with Checkpointer(tmp_path / "store", keep=1) as run:
        worker = restarting(run, tmp_path / "gate")
        try:
            with pytest.raises(CheckpointError):
                hand_over(run, worker, 0.1)
            waiting = spawn(hand_over, run, worker, 120)
            assert not waiting.wait(Deadline(Clock(), 1))
        finally:
            (tmp_path / "gate").unlink()
        assert waiting.result().assignment == {"a": "w"}
        ray.get(worker.step.remote())
        run.save(2, [worker])
    assert kept(tmp_path / "store") == {2: {"a": 2}}


def test_nothing_waits_for_an_actor_that_is_dead_for_good(tmp_path):
    with Checkpointer(tmp_path / "store") as run:
        worker = restarting(run, tmp_path / "gate", max_restarts=0)
        assert run.save(2, [worker], calls=["a"], timeout=None).behind == 1
        for hand_over in HANDOVERS.values():
            with pytest.raises(CheckpointError, match=r"dead|died"):
                hand_over(run, worker, None)
