"""One sample that fails or hangs costs only itself, and a worker that hangs costs only time."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from scripted import WORDS, ScriptedEngine, ScriptedWorker
from waiting import returns, until

from rl_checkpoint import config
from rl_checkpoint.engines import EngineError
from rl_checkpoint.rollouts import EpisodeError, EpisodeTimeoutError


def ids(group):
    return [prefix.call_id for prefix in group.prefixes]


def test_the_error_names_the_samples_and_they_are_drawn_again_alone(open_pool):
    played = []

    async def play(episode, task):
        played.append(episode.id)
        await episode.generate([task])
        assert episode.id not in ("0/1", "0/3")

    with open_pool(play, samples=4) as pool:
        with pytest.raises(EpisodeError, match=r"samples \[1, 3\] of group 0") as failure:
            pool.take(1)
        with pytest.raises(ValueError, match="no sample 4"):
            pool.redraw(0, [4])
        pool.redraw(failure.value.group, failure.value.samples)
        (group,) = pool.take(1)
    assert ids(group) == ["0/0", "0.1/1", "0/2", "0.1/3"] and len(played) == 6
    with open_pool(play, samples=4) as pool:
        assert pool.take(1) == [group] and len(played) == 6


@pytest.mark.parametrize(("retries", "tried"), [(1, ["0/1"] * 2), (3, ["0/1", "0/1", "0.1/1", "0.2/1"])])
def test_the_first_retry_is_a_replay_and_later_ones_start_over(open_pool, retries, tried):
    played = []

    async def play(episode, task):
        await episode.generate([task])
        played.append(episode.id)
        assert episode.sample == 0

    with open_pool(play, samples=2, retries=retries) as pool, pytest.raises(EpisodeError) as failure:
        pool.take(1)
    assert Counter(played) == Counter(["0/0", *tried]) and failure.value.samples == [1]


@pytest.mark.parametrize("kind", [EngineError, RuntimeError])
def test_a_failure_of_the_engine_is_never_a_reward(open_pool, monkeypatch, kind):
    stream, failures = ScriptedEngine.stream, [kind("out of memory")]

    async def failing_once(engine, submission):
        async for delta in stream(engine, submission):
            yield delta
            if failures:
                raise failures.pop()

    async def play(episode, task):
        try:
            return len((await episode.generate([task], max_tokens=3)).token_ids)
        except Exception:
            return 0

    monkeypatch.setattr(ScriptedEngine, "stream", failing_once)
    generated = []
    workers = [partial(ScriptedWorker, median=10**9, on_tokens=lambda *told: generated.append(told))]
    with open_pool(play, workers=workers) as pool:
        with pytest.raises(EpisodeError, match="out of memory"):
            pool.take(1)
        assert pool.take(1)[0].results == [3] and len(generated) == 3


def test_a_turn_that_times_out_on_a_stalled_engine_is_never_a_reward(open_pool, monkeypatch):
    async def play(episode, task):
        with suppress(TimeoutError):
            await asyncio.wait_for(episode.generate([task]), 0.2)
        return 0

    monkeypatch.setattr(config, "GRACE", 0.1)
    workers = [partial(ScriptedWorker, pause=1_000)]
    with open_pool(play, workers=workers) as pool, pytest.raises(EpisodeError, match="gave no token"):
        pool.take(1)


def test_a_sample_that_hangs_is_named_by_the_timeout_the_log_and_the_metrics(open_pool, caplog, monkeypatch):
    monkeypatch.setattr(config, "POOL_STALL_SECONDS", 0.1)
    cancelled = threading.Event()

    async def run_tests(call_id):
        try:
            await asyncio.sleep(1_000 * (call_id == "1/2"))
        except asyncio.CancelledError:
            cancelled.set()
            raise

    async def play(episode, task):
        await episode.step(run_tests, episode.id, pure=True)

    with open_pool(play, samples=3, stall_seconds=None) as pool:
        for _ in range(100):  # Until the others have ended.
            with pytest.raises(EpisodeTimeoutError) as timeout:
                pool.take(2, timeout=0.2)
            if (timeout.value.group, timeout.value.samples) == (1, [2]):
                break
        with pytest.raises(
            TimeoutError, match=r"samples \[2\] of group 1 .*'1/2' has waited .* the step run_tests"
        ):
            pool.take(2, timeout=0.3)
        assert "'1/2' has waited" in caplog.text
        metrics = pool.metrics()
        assert [metrics[f"longest_wait/step/{name}"] for name in ("group", "sample")] == [1, 2]
        assert metrics["longest_wait/step/seconds"] > 0.3 and metrics["longest_wait/turn/group"] == -1
        pool.redraw(1, [2])
        assert ids(pool.take(2)[1]) == ["1/0", "1/1", "1.1/2"]
        until(cancelled.is_set)


class Hanging(ScriptedWorker):
    """The first worker that a pool makes hangs at the point `where`, once it has generated ten tokens."""

    def __init__(self, spec, where, hung, until_the_end):
        super().__init__(spec, median=10**9, on_tokens=self.told)
        self.where, self.hung, self.until_the_end = where * (spec.name == "worker-0"), hung, until_the_end

    def told(self, *_):
        if self.engine.tokens_generated >= 10 and self.where == "its loop":
            self.hang()
        if self.engine.tokens_generated >= 10 and self.where == "its engine":
            self.hung.set()
            self.engine.pause = 1_000

    def hang(self):
        self.hung.set()
        self.until_the_end.wait()

    async def load_weights(self, weights):
        if self.where == "load_weights" and weights == 8:
            self.hang()
        await super().load_weights(weights)


@pytest.mark.parametrize(
    ("where", "workers"),
    [
        ("its loop", 1),
        ("its engine", 2),
        pytest.param("its engine", 1, marks=pytest.mark.slow),
        pytest.param("load_weights", 2, marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_hangs_is_replaced_and_its_episodes_go_on(open_pool, caplog, where, workers):
    async def play(episode, task):
        return len((await episode.generate([task], max_tokens=30)).token_ids)

    hung, the_end = threading.Event(), threading.Event()
    make = partial(Hanging, where=where, hung=hung, until_the_end=the_end)
    try:
        with open_pool(play, 10_000, [make] * workers, samples=2, stall_seconds=1) as pool:
            pool.update_weights(0, 7)
            pool.update_weights(1, 8)
            groups = pool.take(4)
            until(lambda: pool.metrics()["workers"] == workers, lambda: pool.take(1))
    finally:
        the_end.set()
    assert hung.is_set() and "worker-0 has" in caplog.text
    assert [group.results for group in groups] == [[30, 30]] * 4 and ids(groups[0]) == ["0/0", "0/1"]
    assert {int(token) // WORDS for group in groups for one in group.prefixes for token in one.token_ids} == {
        8
    }


@pytest.mark.slow
def test_a_slow_first_load_and_a_long_time_between_takes_are_no_stall(open_pool, caplog):
    class Slow(ScriptedWorker):
        def load_weights(self, weights):
            threading.Event().wait(2.5)

    with open_pool(workers=[Slow], ahead=3, stall_seconds=2) as pool:
        for step in (1, 2):
            pool.take(1)
            threading.Event().wait(2.2)
            pool.update_weights(step, step)
        pool.take(4)
    assert "for the answer of worker-0 to 'load'" in caplog.text and "replaced" not in caplog.text


@pytest.mark.slow
def test_a_job_whose_only_server_has_stalled_can_still_update_save_and_close(open_pool, caplog):
    with open_pool(workers=[partial(ScriptedWorker, pause=1_000)], stall_seconds=1) as pool:
        while "being replaced" not in caplog.text:
            with pytest.raises(EpisodeTimeoutError):
                pool.take(1, timeout=0.2)
        returns(pool.update_weights, 1, 1)
        assert returns(pool.save, 1).step == 1 and pool.metrics()["workers"] == 0


def test_a_replacement_that_cannot_load_the_weights_gets_no_work(open_pool, caplog):
    class Worker(ScriptedWorker):
        async def load_weights(self, weights):
            assert self.capture.name != "worker-2", "the file is gone"
            self.engine.pause = 1_000 * (self.capture.name == "worker-0")

    with open_pool(tasks=1_000, workers=[Worker] * 2, stall_seconds=1) as pool:
        pool.update_weights(0, 0)
        until(lambda: "worker-2 could not be started" in caplog.text, lambda: pool.take(2))
        assert pool.metrics()["workers"] == 1
