"""Every release must roll the committed sample forward, and go on with its episode."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from make_forward1 import Worker, make, play

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.rollouts import RolloutPool
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store


@pytest.fixture(params=["committed", "made now"])
def sample(request, tmp_path):
    if request.param == "committed":
        shutil.copytree(Path(__file__).parent / "forward1", tmp_path / "sample")
    else:
        make(tmp_path / "sample")
    return tmp_path / "sample"


def ids(prefixes):
    return {call_id: prefix.token_ids.tolist() for call_id, prefix in prefixes.items()}


def test_the_store_rolls_forward_and_tells_its_history(sample):
    with Checkpointer(sample / "store") as run:
        last = run.restore([run.capture("new")])
        assert (last.step, last.policy_version, last.state, last.problems) == (4, 4, {"cursor": 2}, {})
        assert ids(last.prefixes) == {"held": [10, 11, 90, 12]}
        assert (ids(last.later), last.tokens_rolled_forward) == ({"carried": [30], "streamed": [40]}, 4)
    save, first, second = read_history(Store(sample / "store"))
    assert (save["event"], save["tokens"], first["rolled_forward"]) == ("save", 1, 2)
    assert (second["restored"], second["rolled_forward"], second["discarded"]) == (1, 4, {"newer weights": 1})


def test_the_episode_goes_on_in_mid_turn_and_runs_no_step_again(sample):
    ran = []

    def search(query):
        ran.append(query)

    with (
        Checkpointer(sample / "pool", config=SaveConfig(stream_every=0.05)) as run,
        RolloutPool(run, [partial(Worker, first=20)], partial(play, search), [7]) as pool,
    ):
        (group,) = pool.take(1)
    assert (group.results, ran) == ([[10, 11, 22]], [])
    assert group.prefixes[0].token_ids.tolist() == [10, 11, 12, 60, 61, 62, 10, 11, 22]
