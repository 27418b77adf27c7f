"""The GRPO example on a real shell, the real model and Ray, beside a run that nothing interrupts."""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import pytest
from test_grpo_example import events, has_streamed_since, kill_a_worker, newest, run_until, start

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(1_800)]
FLAGS = ["--sync", "--prompts=24", "--samples=4", "--lr=1e-4"]
ROOT = Path(tempfile.gettempdir())


def shells():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "bash"]


def results(store):
    return [step["results"] for step in newest(store).state["log"]]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, cluster):
    store = tmp_path_factory.mktemp("whole") / "store"
    assert start(store, *FLAGS, "--shell=rebuild").wait() == 0
    return results(store)


@pytest.mark.parametrize("way", ["rebuild", "snapshot"])
def test_every_episode_has_the_reward_and_the_files_of_an_uninterrupted_run(tmp_path, uninterrupted, way):
    store, flags, others = tmp_path / "store", [*FLAGS, f"--shell={way}"], set(ROOT.glob("rlc-*"))
    left = []

    def has_notes_in(step):
        """Whether a sandbox that is open now has a turn's words, so that a kill loses state."""
        notes = {path.parents[1] for path in ROOT.glob("rlc-*/notes/*.txt")} - others - set(left)
        return notes and has_streamed_since(store, step)

    def note_folders():
        left.extend(ROOT.glob("rlc-*"))

    for worker_step, job_step in [(1, 3), (None, 6), (7, 9)]:
        worker_dies = [(partial(has_notes_in, worker_step), kill_a_worker)] if worker_step else []
        run_until(store, flags, *worker_dies, (partial(has_notes_in, job_step), note_folders))
        assert set(ROOT.glob("rlc-*")) - others, "the kill has left no sandbox"
    assert start(store, *flags).wait() == 0
    assert len(events(store, "recovery")) == 2 and len(events(store, "catch_up")) == 3
    assert results(store) == uninterrupted and len(uninterrupted) == 12
    assert set(ROOT.glob("rlc-*")) <= others and not shells()
    rewards = Counter(result["reward"] for step in uninterrupted for group in step for result in group)
    print(rewards, events(store, "catch_up"))
    assert len(rewards) > 1
