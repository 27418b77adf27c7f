"""Every release must go on with the committed sample of episodes in format 2.

`PYTHONPATH=benchmarks python tests/format/test_episode2_sample.py FOLDER` writes such a store. The committed
`episode2/` stands for users' stores. If a release cannot read it, mend the release.
"""

import math
import shutil
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from make_forward1 import Worker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.checkpoint import lost_steps
from rl_checkpoint.rollouts import EpisodeError, RolloutPool

ran = []


class Box:
    def __init__(self, items):
        self.items = items

    def add(self, item):
        ran.append(item)
        self.items.append(item)
        return self.items

    def snapshot(self):
        return self.items

    @classmethod
    def restore(cls, snapshot):
        return cls(snapshot)


def factorial(number, times):
    ran.append("factorial")
    return math.factorial(number) * times


async def play(episode, task):
    assert episode.id != "0/0"
    async with episode.environment(Box, [task]) as box:
        await box.add("before the snapshot")
        await episode.generate([task], max_tokens=8)
        await box.add(await episode.step(partial(factorial, 25), times=2))
        return await box.add((await episode.generate([1])).token_ids)


@contextmanager
def open_pool(store, **worker):
    with (
        Checkpointer(store, keep=1, config=SaveConfig(stream_every=0.05)) as run,
        RolloutPool(run, [partial(Worker, **worker)], play, [7, 8, 9], shuffle=3) as pool,
    ):
        yield pool


def make(store):
    with open_pool(store, first=10, breaks=True) as pool:
        with suppress(EpisodeError):
            pool.take(1)
        pool.redraw(0, [0])
        with suppress(EpisodeError):
            pool.take(1)
        pool.save(0)


@pytest.mark.parametrize("is_committed", [True, False])
def test_it_goes_on_in_mid_turn_from_its_snapshot(tmp_path, monkeypatch, is_committed):
    if is_committed:
        shutil.copytree(Path(__file__).with_name("episode2"), tmp_path / "sample")
        # An earlier text of this file wrote the sample, and a job whose source has changed starts over.
        monkeypatch.setattr(lost_steps, "changed_parts", lambda *_: [])
    else:
        make(tmp_path / "sample")
    ran.clear()
    with open_pool(tmp_path / "sample", first=20) as pool:
        (group,) = pool.take(1)
    assert group.results == [[group.task, "before the snapshot", 2 * math.factorial(25), [10, 11, 22]]]
    assert ran == [[10, 11, 22]] and (group.task, group.prefixes[0].call_id) == (8, "0.1/0")


if __name__ == "__main__":
    make(sys.argv[1])
