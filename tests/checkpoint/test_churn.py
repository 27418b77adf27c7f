import statistics

import pytest
from churn import play
from workload import grow, size_of

from rl_checkpoint import Checkpointer


@pytest.mark.slow
@pytest.mark.soak
def test_disk_and_memory_follow_the_live_data(tmp_path, rounds):
    saves = rounds(120, 2_000)
    captures, disk, memory = zip(*play(tmp_path, saves, calls=rounds(64, 256)), strict=True)
    assert max(disk) <= 4
    assert statistics.median(memory[-40:]) <= 1.15 * statistics.median(memory[40:80])
    capture = captures[0]
    assert capture.metrics()["calls_rewritten"] > 0
    last = Checkpointer(tmp_path, read_only=True).restore()
    assert last.prefixes == {call_id: capture.prefix(call_id) for call_id in capture.calls()}


@pytest.mark.parametrize("released", ["after the restart", "before it"])
def test_stragglers_leave_dead_batches_however_often_the_job_restarts(tmp_path, released):
    for restart in range(12):
        with Checkpointer(tmp_path, keep=1) as run:
            capture = run.capture("w")
            run.restore([capture])
            for call_id in capture.calls():
                if not call_id.endswith("/0"):
                    capture.release(call_id)
            ids = capture.calls() + [f"{restart}/{number}" for number in range(32)]
            for call_id in set(ids) - set(capture.calls()):
                grow(capture, call_id, 500)
            stragglers = [call_id for call_id in ids if call_id.endswith("/0")]
            run.save(restart, [capture], calls=stragglers if released == "before it" else ids)
    assert size_of(tmp_path) < 2 * 8 * 500 * len(ids)
