import threading

import pytest
from scripted import ScriptedWorker

from rl_checkpoint import Checkpointer
from rl_checkpoint.rollouts import EpisodeError, RolloutPool


@pytest.mark.timeout(30)
def test_a_blocking_step_with_no_thread_fails_its_episode_and_can_be_played_again(tmp_path, monkeypatch):
    start = threading.Thread.start
    refusing = []
    refused = []

    def start_or_refuse(thread):
        if threading.current_thread() in refusing:
            refused.append(refusing.pop())
            raise RuntimeError("can't start new thread")
        start(thread)

    async def play(episode, task):
        if not refused:
            refusing.append(threading.current_thread())
        return await episode.step(abs, task)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    with Checkpointer(tmp_path) as run, RolloutPool(run, [ScriptedWorker], play, [-5]) as pool:
        with pytest.raises(EpisodeError, match="can't start new thread"):
            pool.take(1)
        assert refused
        assert pool.take(1)[0].results == [5]
