import asyncio
import threading
from contextlib import contextmanager

import pytest
from scripted import ScriptedWorker

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.rollouts import EpisodeError, EpisodeTimeoutError, RolloutPool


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


@pytest.fixture
def play_twice(open_pool):
    """Plays an episode to its last line, restarts, and plays it again. It gives both results and the call."""

    def run(play, **options):
        results = []

        async def failing_once(episode, task):
            results.append(await play(episode, task))
            assert len(results) == 2, "the first time"

        with open_pool(failing_once, **options) as pool, pytest.raises(EpisodeError, match="the first time"):
            pool.take(1)
        with open_pool(failing_once, **options) as pool:
            (group,) = pool.take(1)
        return *results, group.prefixes[0]

    return run


@pytest.fixture
def across_a_restart(open_pool):
    """Plays `play(episode, cut)`. The first `await cut()` stops the job there, and a restart goes past it."""

    def run(play, between=lambda: None, **options):
        is_restarted, is_cut = [], threading.Event()

        async def cut():
            if not is_restarted:
                is_cut.set()
                await asyncio.Event().wait()

        def whole(episode, task):
            return play(episode, cut)

        with open_pool(whole, **options) as pool:
            while not is_cut.is_set():
                with pytest.raises(EpisodeTimeoutError):
                    pool.take(1, timeout=0.01)
        is_restarted.append(True)
        between()
        with open_pool(whole, **options) as pool:
            return pool.take(1)[0].results[0]

    return run
