"""Every release must go on with the committed samples of a pool's state, in formats 1 and 2.

`PYTHONPATH=benchmarks python tests/format/test_pool2_sample.py FOLDER` writes a store in format 2. The
committed `pool2/` stands for users' stores. If a release cannot read it, mend the release.
"""

import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import make_forward1
import pytest
from scripted import ScriptedEngine, ScriptedWorker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.rollouts import RolloutPool

TASKS = [7, 8, 9]
FINGERPRINT = {"probe": [[1, 2]], "logprobs": [-0.5, -1.5], "noise": 0.25}


class Worker(ScriptedWorker):
    """A worker that notes in `expected` each fingerprint that the pool says its engine must have."""

    def __init__(self, spec, expected):
        super().__init__(spec)
        self.expected = expected

    async def fingerprint(self, expected):
        self.expected.append(expected)
        return FINGERPRINT

    async def open_engine(self):
        engine = ScriptedEngine(self.capture, **self.settings)
        engine.fingerprint = self.fingerprint
        return engine


async def play(episode, task):
    await episode.generate([task])
    return task


@contextmanager
def open_pool(store, tasks, worker=None, play=play, **options):
    workers = [worker or partial(Worker, expected=[])]
    with (
        Checkpointer(store, keep=1, config=SaveConfig(stream_every=0.05)) as run,
        RolloutPool(run, workers, play, tasks, **options) as pool,
    ):
        yield pool


def make(store):
    with open_pool(store, TASKS, ahead=2, sampling={"seed": 1234}) as pool:
        pool.take(1)
        pool.update_weights(1, 1)
        pool.save(1, {"model": 1})
        pool.take(1)  # This adds the fingerprint to that checkpoint.


def stored(store):
    return Checkpointer(store, read_only=True).restore().state["rollout_pool"]


@pytest.fixture(params=["committed", "made now"])
def sample(request, tmp_path):
    if request.param == "committed":
        shutil.copytree(Path(__file__).with_name("pool2"), tmp_path / "sample")
    else:
        make(tmp_path / "sample")
    return tmp_path / "sample"


def test_format_2_goes_on_with_its_seed_its_position_and_its_weights(sample):
    state = stored(sample)
    assert len(state.pop("id")) == 16 and len(state.pop("digest")) == 32
    # The fingerprint may come before or after the last task is drawn.
    assert (state.pop("cursor"), list(state.pop("drawn"))) in [(2, [1]), (3, [1, 2])]
    assert not any(
        state.pop(optional, None) for optional in ("generation", "shuffle", "evaluation", "evaluations")
    )
    assert state == {"format": 2, "seed": 1234, "weights": FINGERPRINT, "tasks": 3, "samples": 1}
    expected = []
    with open_pool(sample, TASKS, partial(Worker, expected=expected)) as pool:
        assert (pool.step, pool.state) == (1, {"model": 1})
        pool.update_weights(1, 1)
        assert [group.results for group in pool.take(3)] == [[8], [9]]
        pool.save(2)
    assert expected[0] == FINGERPRINT and stored(sample)["seed"] == 1234


def test_format_2_refuses_another_order(sample):
    with pytest.raises(InvalidValueError, match="its order has changed"), open_pool(sample, [7, 9, 8]):
        pass


@pytest.fixture
def format_1(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "forward1/pool", tmp_path / "sample")
    assert stored(store)["format"] == 1
    return store


def test_format_1_goes_on_with_seed_0(format_1):
    worker = partial(make_forward1.Worker, first=20)
    with open_pool(format_1, [7], worker, partial(make_forward1.play, make_forward1.search)) as pool:
        assert pool.take(1)[0].results == [[10, 11, 22]]
        pool.save(1)
    assert (stored(format_1)["format"], stored(format_1)["seed"]) == (2, 0)


def test_format_1_refuses_another_task_in_the_same_place(format_1):
    with pytest.raises(InvalidValueError, match="its order has changed"), open_pool(format_1, [8]):
        pass


def test_format_1_refuses_another_order(tmp_path):
    """This is the state that a release of format 1 saved for `TASKS`."""
    state = {
        "format": 1,
        "id": "631198c61e9c5ba1",
        "samples": 1,
        "tasks": 3,
        "fingerprint": "6ee49b190cd9a085ff507895d0330282",
        "cursor": 0,
        "drawn": {},
    }
    with Checkpointer(tmp_path) as run:
        run.save(0, state={"rollout_pool": state}, policy_version=0)
    with pytest.raises(InvalidValueError, match="its order has changed"), open_pool(tmp_path, [7, 9, 8]):
        pass
    with open_pool(tmp_path, TASKS) as pool:
        assert [group.results for group in pool.take(3)] == [[7], [8], [9]]


if __name__ == "__main__":
    make(sys.argv[1])
