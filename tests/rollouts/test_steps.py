"""Which recorded result a step gets on replay, what it may work on, and where it runs."""

import asyncio
import datetime
import itertools
import math
import os
import signal
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from waiting import after_rounds, until

from rl_checkpoint.rollouts import ReplayError, StepError, journal


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(journal, "REPLAY_WAIT", 0.3)


def weather(city):
    return f"rain in {city}"


class Station:
    def __init__(self, city):
        self.city, self.parameters = None, {"city": city, "made": time.time_ns()}

    def weather(self):
        return weather(self.parameters["city"])


ASKING = {
    "a keyword": lambda episode, city: episode.step(weather, city=city, pure=True),
    "a partial": lambda episode, city: episode.step(partial(weather, city=city), pure=True),
    "a closure": lambda episode, city: episode.step(lambda: weather(city), pure=True),
    "a method": lambda episode, city: episode.step(Station(city).weather, pure=True),
}


@pytest.mark.parametrize("waits_in_a_step", [False, True])
@pytest.mark.parametrize("how", ASKING)
def test_two_branches_never_get_each_others_results(play_twice, how, waits_in_a_step):
    """Either way the branches start their steps in the other order on replay."""
    waits = [(0, 0.05), (0.05, 0)]

    async def play(episode, task):
        async def branch(city, seconds):
            await (
                episode.step(asyncio.sleep, seconds, pure=True) if waits_in_a_step else asyncio.sleep(seconds)
            )
            return await ASKING[how](episode, city)

        return await asyncio.gather(
            *map(branch, ["Paris", "Rome"], waits[1] if waits_in_a_step else waits.pop())
        )

    assert play_twice(play)[:2] == (["rain in Paris", "rain in Rome"],) * 2


def test_equal_steps_are_told_apart_by_their_branch(play_twice):
    tickets = itertools.count()

    async def draw():
        return next(tickets)

    async def play(episode, task):
        async def late():  # On replay it is the first, since its step then takes no time.
            await episode.step(after_rounds, 200, pure=True)
            return await episode.step(draw, pure=True)

        async def early():
            await episode.step(after_rounds, 0, pure=True)
            await after_rounds(100)
            return await episode.step(draw, pure=True)

        return await asyncio.gather(late(), early())

    assert play_twice(play)[:2] == ([1, 0], [1, 0])


def test_results_come_in_the_order_in_which_they_first_did(play_twice):
    async def play(episode, task):
        def racers():
            return [asyncio.create_task(episode.step(after_rounds, n, pure=True)) for n in (200, 0, 100)]

        order = [await racer for racer in asyncio.as_completed(racers())]
        winners, others = await asyncio.wait(racers(), return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(others)
        return order, [winner.result() for winner in winners]

    assert play_twice(play)[:2] == (([0, 100, 200], [0]),) * 2


def test_a_wait_that_timed_out_does_so_again(play_twice):
    async def play(episode, task):
        step = asyncio.create_task(episode.step(asyncio.sleep, 1_000, pure=True))
        done, _ = await asyncio.wait([step], timeout=0.5)
        step.cancel()
        await asyncio.wait([step])
        await episode.generate([task])
        return len(done)

    assert play_twice(play)[:2] == (0, 0)


def test_integers_of_any_size_are_plain_data(open_pool):
    async def play(episode, task):
        factorial = await episode.step(math.factorial, 25)
        return await episode.step(dict, n=factorial, others=[-(10**21), {10**5000: 2**64}])

    for _ in range(2):
        with open_pool(play) as pool:
            assert pool.take(1)[0].results == [
                {"n": math.factorial(25), "others": [-(10**21), {10**5000: 2**64}]}
            ]


def write(folder):
    Path(folder, "answer").write_text("x")


def grade(folder):
    return float(Path(folder, "answer").exists())


class Board:
    def __init__(self):
        self.marks = []

    def mark(self):
        self.marks.append("x")

    def count(self):
        return len(self.marks)


def steps_on(folder):
    board, scores, owner, cells = Board(), {}, Station(folder), np.zeros(3)
    tools = SimpleNamespace(board=board)
    return {
        "an argument": [(write, folder), (grade, folder)],
        "a partial": [(partial(write, Path(folder)),), (partial(grade, Path(folder)),)],
        "a closure": [(lambda: write(folder),), (lambda: grade(folder),)],
        "an attribute": [(lambda: write(owner.parameters["city"]),), (grade, f"{folder}/.")],
        "an object": [(board.mark,), (board.count,)],
        "a file in it": [(Path(folder, "answer").write_text, "x"), (grade, folder)],
        "a wrapper": [(lambda: tools.board.mark(),), (board.count,)],
        "an array": [(lambda: cells.fill(1),), (cells.sum,)],
        "a dict": [(lambda: scores.update(a=1),), (lambda: len(scores),)],
    }


@pytest.mark.parametrize("kind", steps_on("."))
def test_a_replay_does_not_go_on_with_what_play_has_made_anew(across_a_restart, kind):
    async def play(episode, cut):
        with tempfile.TemporaryDirectory() as folder:
            change, read = steps_on(folder)[kind]
            await episode.step(*change)
            await cut()
            return await episode.step(*read, pure=True)

    with pytest.raises(ReplayError, match=r"episode\.environment"):
        across_a_restart(play)


BOARDS = {}


def test_it_goes_on_with_objects_that_outlive_play_and_with_data_that_steps_only_read(across_a_restart):
    BOARDS["shared"] = Board()

    async def play(episode, cut):
        board, settings = BOARDS["shared"], SimpleNamespace(names=["a"], day=datetime.date(2020, 1, 1))
        await episode.step(lambda: settings.names and board.mark())
        await cut()
        return await episode.step(lambda: settings.names and board.count())

    assert across_a_restart(play) == 1


def grade_with_an_alarm():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(0)
    return os.getpid()


def test_a_step_in_a_process_may_set_an_alarm_and_a_timeout_ends_it(open_pool):
    async def play(episode, task):
        step = partial(episode.step, process=True, pure=True)
        with pytest.raises(StepError, match="main thread"):
            await episode.step(grade_with_an_alarm, pure=True)
        pid = await step(grade_with_an_alarm)
        with pytest.raises(StepError, match="ZeroDivisionError"):
            await step(lambda: 1 / 0)
        assert await step(os.getpid) == pid
        with pytest.raises(StepError, match=r"within 0\.2 s"):
            await step(lambda: 9**9**9**9, timeout=0.2)
        assert not psutil.pid_exists(pid)
        os.kill(await step(os.getpid), signal.SIGKILL)  # It is idle, so the next step gets another.
        return await step(os.getpid)

    with open_pool(play) as pool:
        (pid,) = pool.take(1)[0].results
    until(lambda: not psutil.pid_exists(pid))
