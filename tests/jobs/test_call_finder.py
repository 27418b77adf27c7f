"""Which stored calls a restarted job finds again, and which it begins anew."""

import shutil

import pytest

from rl_checkpoint import Checkpointer
from rl_checkpoint.jobs.calls import CallFinder, read_later

INPUTS = {"prompt_ids": [1, 2], "max_new_tokens": 8, "sampling": {"seed": 1}, "metadata": {"weights": ["a"]}}


@pytest.fixture
def restored(tmp_path):
    """A capture in which "saved" is live, and a `later` that holds "later". Each has two tokens."""
    with Checkpointer(tmp_path) as run:
        capture = run.capture("worker")
        for call_id in ("saved", "later"):
            capture.begin(call_id, **INPUTS)
            capture.append(call_id, [5, 6], [-0.1, -0.2], metadata={"note": "an engine's"})
            if call_id == "saved":
                run.save(0, [capture], policy_version=0)
        capture.cut()
    with Checkpointer(tmp_path) as run:
        capture = run.capture("worker")
        later = run.restore([capture]).later
        assert (capture.calls(), list(later)) == (["saved"], ["later"])
        yield capture, later


@pytest.mark.parametrize("call_id", ["saved", "later"])
def test_a_call_with_the_same_inputs_goes_on(restored, call_id):
    capture, later = restored
    finder = CallFinder(capture, later)
    assert finder.find_or_begin(call_id, **INPUTS).token_ids.tolist() == [5, 6]
    capture.append(call_id, [7], [-0.3])
    assert finder.find(call_id).token_ids.tolist() == [5, 6, 7]
    assert finder.replaced == 0


@pytest.mark.parametrize("call_id", ["saved", "later"])
@pytest.mark.parametrize(
    "change",
    [{"prompt_ids": [1]}, {"max_new_tokens": None}, {"sampling": {}}, {"metadata": {"weights": ["b"]}}],
)
def test_a_call_with_other_inputs_begins_anew(restored, call_id, change):
    capture, later = restored
    finder = CallFinder(capture, later)
    assert finder.find_or_begin(call_id, **INPUTS | change) is None
    assert len(finder.find_or_begin(call_id, **INPUTS | change).token_ids) == 0
    assert finder.replaced == 1


@pytest.mark.parametrize("call_id", ["saved", "later"])
def test_a_released_call_is_not_found_again(restored, call_id):
    capture, later = restored
    finder = CallFinder(capture, later)
    assert finder.find(call_id)
    capture.release(call_id)
    assert finder.find(call_id) is None


def test_a_later_call_that_cannot_be_read_begins_anew_with_a_warning(restored, tmp_path, caplog):
    capture, later = restored
    shutil.rmtree(tmp_path / "batches")
    assert CallFinder(capture, later).find_or_begin("later", **INPUTS) is None
    assert "call 'later' starts again from its prompt" in caplog.text
    assert len(capture.prefix("later").token_ids) == 0


def test_only_the_later_calls_that_are_asked_for_are_read(restored):
    assert list(read_later(restored[1], ["saved", "later", "new"])) == ["later"]
