"""An episode's code is run again from the top. Most tests have it fail once at its end, to get that."""

import asyncio
import sys
import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scripted import ScriptedEngine, ScriptedWorker
from waiting import until

from rl_checkpoint import FormatVersionError
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.rollouts import EpisodeError, ReplayError, StepError, journal


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(journal, "REPLAY_WAIT", 0.2)


def test_an_episode_is_run_again_from_the_top_and_its_cut_step_gets_the_same_key(open_pool):
    calls = []

    async def tool(name, words, idempotency_key):
        calls.append((name, words, idempotency_key))
        if len(calls) == 3:
            raise RuntimeError("the sandbox is down")
        return len(calls)

    async def play(episode, task):
        setup = await episode.step(tool, "reset", [])
        turn = await episode.generate([task])
        return [setup, *await asyncio.gather(*(episode.step(tool, name, turn.token_ids) for name in "ab"))]

    with open_pool(play) as pool, pytest.raises(EpisodeError, match=r"(?s)'0/0'.*sandbox is down.*in tool"):
        pool.take(1)
    with open_pool(play, workers=[partial(ScriptedWorker, seed=1)]) as pool:
        (group,) = pool.take(1)
    assert group.results == [[1, 2, 4]] and calls[3] == calls[2] and len({call[2] for call in calls}) == 3
    assert group.prefixes[0].token_ids.tolist() == [100, *calls[2][1]] and not group.prefixes[0].loss_mask[0]


def test_a_failure_that_the_episode_handled_is_replayed_and_take_tries_again(open_pool):
    ran, seen = [], []

    async def play(episode, task):
        try:
            await episode.step(lambda: ran.append(1) or 1 / 0)
        except StepError as error:
            seen.append(str(error))
        await episode.generate([task])
        assert len(seen) == 2

    with open_pool(play) as pool:
        with pytest.raises(EpisodeError):
            pool.take(1)
        assert len(pool.take(1)) == 1
    assert ran == [1] and seen == ["<lambda> raised ZeroDivisionError: division by zero"] * 2


def test_a_step_waits_for_a_timed_save_and_starts_none_but_a_pure_one_does_not_wait(open_pool):
    ran, workers = [], []

    async def play(episode, task):
        workers.append(episode.worker)
        await episode.generate([task])
        await episode.step(ran.append, "pure", pure=True)
        await episode.step(ran.append, "tool")

    def save_when_it_waits():
        until(lambda: ran and workers[0].capture._interface.watchers._waiting)
        ran.append(workers[0].capture.metrics()["batches_saved"])
        workers[0].capture.cut()

    with open_pool(play, every=10_000) as pool:
        threading.Thread(target=save_when_it_waits).start()
        pool.take(1)
    assert ran == ["pure", 0, "tool"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ([3, 2], "asks for generate, with arguments that it did not have"),
        ([2, 1], "asks for generate"),
        ([1, "step"], "asks for len.*not repeated its recorded generate"),
        ([1], "has returned"),
    ],
)
def test_code_that_takes_another_path_is_told_so(open_pool, path, cause):
    paths = [[1, 2, "raise"], path]

    async def play(episode, task):
        for what in paths.pop(0):
            with suppress(ReplayError):  # Catching it does not help.
                await (episode.step(len, []) if what == "step" else episode.generate([int(what)]))

    with open_pool(play) as pool:
        with pytest.raises(EpisodeError, match="invalid literal"):
            pool.take(1)
        with pytest.raises(ReplayError, match=cause):
            pool.take(1)


def test_steps_of_a_newer_format_are_refused():
    with pytest.raises(FormatVersionError, match="format 3"):
        journal.Journal(None, "0/0", {}, None, SimpleNamespace(metadata={"episode_format": 3}))


@pytest.mark.parametrize(
    ("step", "cause"),
    [((len, object()), "arguments of len must be plain data"), ((object,), "result of object must be plain")],
)
def test_what_a_step_cannot_record_is_named(open_pool, step, cause):
    with (
        open_pool(lambda episode, task: episode.step(*step)) as pool,
        pytest.raises(EpisodeError, match=cause),
    ):
        pool.take(1)


def test_branches_may_start_their_steps_in_another_order_on_replay(play_twice):
    ran = []

    async def tool(name, seconds):
        await asyncio.sleep(seconds)
        ran.append(name)
        return len(ran)

    async def play(episode, task):
        async def branch(name, seconds):
            return [await episode.step(tool, f"{name}{number}", seconds, pure=True) for number in (1, 2)]

        return await asyncio.gather(branch("a", 0.1), branch("b", 0))

    first, second, _ = play_twice(play)
    assert first == second == [[3, 4], [1, 2]] and ran == ["b1", "b2", "a1", "a2"]


def test_a_new_step_waits_for_the_replay_of_another_branch(open_pool):
    ran, b_has_ended = [], asyncio.Event()

    async def tool(name):
        ran.append(name)
        if name == "a" and ran.count("a") == 1:
            await b_has_ended.wait()
            raise ConnectionError

    async def play(episode, task):
        async def b():
            await asyncio.sleep(0.06)
            await episode.step(tool, "b")
            ran.append("b is over")
            b_has_ended.set()

        await asyncio.gather(episode.step(tool, "a"), b())

    with open_pool(play) as pool:
        with pytest.raises(EpisodeError, match="ConnectionError"):
            pool.take(1)
        assert pool.take(1)[0].prefixes[0].call_id == "0/0"
    assert ran == ["a", "b", "b is over", "b is over", "a"]


@pytest.mark.parametrize("seconds", [0.05, 0.4], ids=["it fires again", "the replay does not wait for it"])
@pytest.mark.parametrize("what", ["turn", "step"])
def test_a_timeout_that_the_episode_handled_is_replayed(play_twice, what, seconds):
    ran = []

    async def hang():
        ran.append(1)
        await asyncio.Event().wait()

    async def play(episode, task):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(seconds):
                await (episode.generate([task]) if what == "turn" else episode.step(hang, pure=True))
        return await episode.generate([7], max_tokens=3)

    first, second, prefix = play_twice(play, workers=[partial(ScriptedWorker, median=10**9)])
    assert first == second and prefix.token_ids[first.start :].tolist() == first.token_ids
    assert len(ran) == (what == "step")


def test_a_refused_step_that_was_handled_is_refused_again(play_twice):
    async def play(episode, task):
        with pytest.raises(TypeError, match="plain data"):
            await episode.step(object)
        return await episode.generate([7], max_tokens=3)

    first, second, prefix = play_twice(play, workers=[partial(ScriptedWorker, median=10**9)])
    assert first == second and prefix.loss_mask.tolist() == [0, 1, 1, 1]


def test_the_loser_of_a_race_loses_again(play_twice):
    async def play(episode, task):
        racers = [asyncio.create_task(episode.step(asyncio.sleep, s, s, pure=True)) for s in (100, 0.01)]
        (winner,), (loser,) = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await asyncio.wait([loser])
        return await episode.step(str, winner.result())

    assert play_twice(play)[:2] == ("0.01", "0.01")


async def cancelled():
    raise asyncio.CancelledError


async def exits():
    sys.exit(3)


@pytest.mark.parametrize(
    ("tool", "error"),
    [
        (partial(sys.exit, 3), "SystemExit: 3"),
        (exits, "SystemExit: 3"),
        (partial(next, iter([])), "StopIteration"),
        (cancelled, "CancelledError"),
        (partial(threading.Event().wait, 2), "TimeoutError: it did not end within 0.2 s"),
    ],
)
def test_whatever_ends_a_tool_is_a_step_error(play_twice, tool, error):
    async def play(episode, task):
        with pytest.raises(StepError) as failure:
            await episode.step(tool, timeout=0.2)
        await episode.generate([task])
        return str(failure.value)

    first, second, _ = play_twice(play)
    assert first == second and error in first


@pytest.mark.parametrize("ending", [exits, cancelled])
def test_whatever_ends_an_episode_is_an_episode_error(open_pool, ending):
    with open_pool(lambda episode, task: ending()) as pool, pytest.raises(EpisodeError, match="'0/0' failed"):
        pool.take(1)


def test_a_group_starts_over_if_its_failure_was_recorded_by_its_clean_up(open_pool):
    ran = []

    def tool(name, idempotency_key):
        ran.append((name, idempotency_key))
        if len(ran) == 2:
            raise ConnectionError

    async def play(episode, task):
        await episode.step(tool, "open")
        try:
            await episode.step(tool, "use")
        finally:
            await episode.step(tool, "close")

    with open_pool(play) as pool, pytest.raises(EpisodeError, match="ConnectionError"):
        pool.take(1)
    with open_pool(play) as pool:
        assert pool.take(1)[0].prefixes[0].call_id == "0.1/0"
    assert [name for name, _ in ran] == ["open", "use", "close"] * 2 and len(set(ran)) == 6


def test_a_siblings_failure_and_a_close_run_no_step_twice_and_no_clean_up(open_pool):
    ran, failures = [], [RuntimeError("the first time")]

    async def play(episode, task):
        await episode.generate([task])
        if episode.sample == 0 and failures:
            raise failures.pop()
        try:
            await episode.step(ran.append, episode.id)
            if task == 101:
                await asyncio.Event().wait()
        finally:
            await episode.step(ran.append, f"{episode.id} closes")

    with open_pool(play, samples=2) as pool:
        with pytest.raises(EpisodeError, match="the first time"):
            pool.take(1)
        assert len(pool.take(1)) == 1
    with open_pool(play, samples=2, ahead=2) as pool:
        pool.take(1)
        until(lambda: len(ran) == 6)
    assert ran[:4] == ["0/1", "0/1 closes", "0/0", "0/0 closes"] and sorted(ran[4:]) == ["1/0", "1/1"]


def test_many_tools_may_block_at_once(open_pool):
    barrier = threading.Barrier(64)
    with open_pool(lambda episode, task: episode.step(barrier.wait, 30), samples=64) as pool:
        assert sorted(pool.take(1)[0].results) == list(range(64))


def test_each_episode_has_its_own_task_and_may_return_numpy_values(open_pool):
    async def play(episode, task):
        task.append(episode.sample)
        await episode.generate(np.array(task), max_tokens=np.int64(2))
        return [np.float32(0.5), np.array(task), await episode.step(np.isfinite, np.int64(1))]

    with open_pool(play, tasks=[[9]], samples=2) as pool:
        (group,) = pool.take(1)
    assert (group.task, group.results) == ([9], [[0.5, [9, 0], True], [0.5, [9, 1], True]])


def test_a_finished_call_lists_the_settings_of_all_its_turns(across_a_restart, open_pool):
    async def play(episode, cut):
        await episode.generate([1], max_tokens=2)
        await episode.generate([1])
        await episode.generate([1], sampling={"top_k": 3})
        await cut()
        await episode.generate([1], max_tokens=4)

    across_a_restart(play)
    with open_pool() as pool:
        (prefix,) = pool.take(1)[0].prefixes
    turns = prefix.metadata["engine_turns"]
    assert [(turn["max_tokens"], turn["sampling"]) for turn in turns] == [
        (2, None),
        (None, {"top_k": 3}),
        (4, None),
    ]
    assert all(prefix.loss_mask[turn["start"]] for turn in turns)


def test_a_call_never_outgrows_the_models_context(play_twice, monkeypatch):
    monkeypatch.setattr(ScriptedEngine, "facts", ModelFacts(context_length=12))

    async def play(episode, task):
        turns = [await episode.generate([1] * count, max_tokens=4) for count in (3, 5, 1)]
        return [(len(turn.token_ids), turn.finish_reason) for turn in turns]

    first, second, prefix = play_twice(play, workers=[partial(ScriptedWorker, median=10**9)])
    assert first == second == [(4, "length"), (0, "context"), (0, "context")]
    assert (len(prefix.token_ids), prefix.finish_reason) == (4, "length")


def test_a_prompt_that_fills_the_context_is_refused(open_pool, monkeypatch):
    monkeypatch.setattr(ScriptedEngine, "facts", ModelFacts(context_length=1))
    with open_pool() as pool, pytest.raises(EpisodeError, match="fills the context of 1"):
        pool.take(1)
