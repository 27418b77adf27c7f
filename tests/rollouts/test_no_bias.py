"""Kills, restarts and updates must not shift the lengths of the answers that a pool gives.

vLLM here does not key its noise, so a token that is dropped and drawn again is another token.
"""

import time
from contextlib import contextmanager

import pytest
from lengths import LIMIT, assert_half_have_length, assert_mean_is_unbiased
from scripted_server import ScriptedServer
from served import Job, ServerThread
from waiting import returns, until

from rl_checkpoint import config
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.sglang import SGLangEngine

GROUPS, SAMPLES, STARTERS = 50, 10, 2
PROMPT = [1, 2]

pytestmark = pytest.mark.slow


async def one_turn(episode, is_starter):
    """Only `take` starts a pool's episodes, and it waits for one group. So the first ones are never held."""
    if not is_starter:
        return len((await episode.generate(PROMPT, max_tokens=LIMIT)).token_ids)
    await episode.generate(PROMPT[:1], max_tokens=1)


class Experiment:
    """A pool whose answers all grow together, as far as they are allowed."""

    def __init__(self, thread, server, job):
        self.thread, self.server, self.job = thread, server, job
        self.step = 0

    def grow_to(self, tokens):
        """Waits until the server has drawn all that it may, and the pool has had time to read that."""
        self.thread.call(self.server.hold_at, len(PROMPT) + tokens)
        until(lambda: self.server.running)
        before = None
        while before != (now := (self.server.generated, len(self.server.requests))):
            before = now
            time.sleep(0.1)

    def update(self):
        self.step += 1
        returns(self.job.pool.update_weights, self.step, {"weights": self.step})

    def save(self):
        self.update()
        returns(self.job.pool.save, self.step)

    def kill(self):
        self.job.stream_now()
        self.job.kill()
        self.job.start()
        self.step = self.job.pool.step
        returns(self.job.pool.update_weights, self.step, {"weights": self.step})
        returns(self.job.pool.take, 1)

    def restart_server(self):
        self.thread.run(self.server.kill())
        self.thread.run(self.server.start())

    def lengths(self):
        self.thread.call(self.server.hold_at, None)
        groups = self.job.pool.take(STARTERS + GROUPS)
        lengths = [length for group in groups if not group.task for length in group.results]
        assert len(lengths) == GROUPS * SAMPLES
        return lengths


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0.05, longest=0.2))

    @contextmanager
    def open_(engine_class, end_chance):
        server = ScriptedServer("sglang" if engine_class is SGLangEngine else "vllm")
        server.end_chance = end_chance
        server.keys_noise = engine_class is SGLangEngine  # SGLang always does.
        server.hold_at(len(PROMPT))
        tasks = [True] * STARTERS + [False] * GROUPS
        options = {"samples": SAMPLES, "ahead": len(tasks), "sampling": {"seed": 1}}
        with (
            ServerThread() as thread,
            Job(tmp_path / "store", [thread.start(server)], engine_class, one_turn, tasks, **options) as job,
        ):
            job.start()
            returns(job.pool.take, 1)
            until(lambda: server.running == GROUPS * SAMPLES)
            yield Experiment(thread, server, job)

    return open_


@pytest.mark.parametrize("event", ["update", "kill", "restart_server"])
def test_a_token_just_before_a_cut_is_kept_whether_or_not_it_ends_its_answer(experiment, event):
    with experiment(OpenAIEngine, end_chance=0.5) as run:
        run.server.ends_from = len(PROMPT) + 1  # A first token would be drawn again with the same seed.
        run.grow_to(2)
        getattr(run, event)()
        assert_half_have_length(run.lengths(), 2)


@pytest.mark.parametrize("engine_class", [OpenAIEngine, SGLangEngine])
def test_updates_kills_and_lost_weights_leave_the_mean_length_alone(experiment, engine_class):
    with experiment(engine_class, end_chance=0.2) as run:
        for tokens, event in [(2, run.save), (4, run.update), (7, run.kill)]:
            run.grow_to(tokens)
            event()
        assert_mean_is_unbiased(run.lengths(), 0.2)
