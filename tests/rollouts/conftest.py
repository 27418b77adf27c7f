from contextlib import contextmanager

import pytest
from scripted import ScriptedWorker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.rollouts import RolloutPool


async def one_turn(episode, task):
    return len((await episode.generate([task])).token_ids)


@pytest.fixture
def open_pool(tmp_path):
    @contextmanager
    def open_(play=one_turn, tasks=6, workers=(ScriptedWorker,), every=0.01, **options):
        tasks = range(100, 100 + tasks) if isinstance(tasks, int) else tasks
        with (
            Checkpointer(tmp_path, config=SaveConfig(stream_every=every)) as run,
            RolloutPool(run, workers, play, tasks, **options) as pool,
        ):
            yield pool

    return open_
