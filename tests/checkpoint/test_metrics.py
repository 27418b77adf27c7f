import pytest
from workload import grow, size_of

from rl_checkpoint import Checkpointer, SaveError


def test_a_run_sums_its_captures_and_counts_its_saves(tmp_path):
    with Checkpointer(tmp_path) as run:
        captures = [run.capture(name) for name in "ab"]
        for capture in captures:
            grow(capture, capture.name, 3)
        with pytest.raises(SaveError):
            run.save(1, captures, timeout=0)
        saved = run.save(1, captures, calls=["a", "b", "ghost"])
        grow(captures[0], "a", 4)
        metrics = run.metrics(captures)
    expected = {
        "saves": 1,
        "save_failures": 1,
        "last_save_seconds": saved.seconds,
        "last_save_tokens": 6,
        "last_save_problems": 1,
        "cuts": 4,
        "failures/deadline": 2,
        "tokens_saved": 6,
        "unsaved_tokens": 4,
        "bytes_saved": size_of(tmp_path / "batches"),
    }
    assert {name: metrics[name] for name in expected} == expected
    assert all(isinstance(value, int | float) for value in metrics.values())
    with Checkpointer(tmp_path) as run:
        captures = [run.capture("c")]
        run.restore(captures)
        assert run.metrics(captures)["tokens_recovered"] == 6
