"""A sandbox dies with its job, and an episode must not notice. This one is a string that grows."""

import asyncio
import sqlite3
import threading
import time
from contextlib import suppress

import pytest
from waiting import after_rounds, until

from rl_checkpoint.rollouts import EpisodeError, InfrastructureError, StepError


@pytest.fixture
def events():
    return []


@pytest.fixture
def Box(events):
    class Box:
        def __init__(self, text=""):
            self.text = text
            events.append(f"make {text}")

        def add(self, text, times=1):
            events.append(f"add {text}")
            self.text += text * times
            return time.time_ns()

        def read(self):
            return self.text

        def close(self):
            events.append("close")

    return Box


def with_snapshots(kind):
    class Saved(kind):
        def snapshot(self):
            return self.text

        @classmethod
        def restore(cls, snapshot):
            return cls(snapshot)

    return Saved


@pytest.mark.parametrize(
    ("has_snapshots", "again"),
    [(False, ["make <", "add a", "add b", "add c"]), (True, ["make <abb", "add c"])],
)
def test_it_is_rebuilt_before_the_first_new_call(across_a_restart, Box, events, has_snapshots, again):
    results = []

    async def play(episode, cut):
        async with episode.environment(with_snapshots(Box) if has_snapshots else Box, "<") as box:
            results.append(await box.add("a"))
            await episode.generate([1])
            await box.add("b", times=2)
            await episode.generate([1])
            await box.add("c")
            await cut()
            await episode.generate([1])
            events.append("a new turn")
            return await box.read()

    assert across_a_restart(play, between=events.clear) == "<abbc"
    assert events == ["a new turn", *again, "close"] and results[0] == results[1]


def test_none_is_made_while_recorded_results_last(play_twice, Box, events):
    async def play(episode, task):
        async with episode.environment(Box) as box:
            await episode.generate([task])
            return await box.add("a")

    first, second, prefix = play_twice(play)
    assert first == second and events == ["make ", "add a", "close"] and prefix.prompt_ids.tolist() == [100]


def test_calls_of_several_branches_on_several_sandboxes_are_rebuilt_in_their_order(across_a_restart, Box):
    async def play(episode, cut):
        async with episode.environment(Box) as one, episode.environment(Box) as other:

            async def branch(letter, rounds):
                await episode.step(after_rounds, rounds, pure=True)
                await asyncio.gather(one.add(letter), other.add(letter.upper()))

            await asyncio.gather(branch("a", 200), branch("b", 0))
            await cut()
            return [await one.read(), await other.read()]

    assert across_a_restart(play) == ["ba", "BA"]


def test_calls_that_failed_or_were_cut_off_are_rebuilt_too(across_a_restart, Box):
    class Moody(Box):
        def fail(self):
            self.add("f")
            raise KeyError("no such file")

        async def hang(self):
            self.add("h")
            await asyncio.Event().wait()

    async def play(episode, cut):
        async with episode.environment(Moody) as box:
            with pytest.raises(StepError, match="no such file"):
                await box.fail()
            with pytest.raises(StepError, match=r"within 0\.05 s"):
                await episode.step(box.hang, timeout=0.05)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.hang(), 0.05)
            await box.add(".")
            await cut()
            return await box.read()

    assert across_a_restart(play) == "fhh."


def test_the_time_of_a_rebuild_does_not_count_against_a_call(across_a_restart, Box):
    class Slow(Box):
        async def install(self):
            await asyncio.sleep(0.5)

        async def read(self):
            return "ok"

    async def play(episode, cut):
        async with episode.environment(Slow) as box:
            await box.install()
            await cut()
            async with asyncio.timeout(0.2):
                return await box.read()

    assert across_a_restart(play) == "ok"


def test_a_deadline_that_passes_while_it_starts_comes_late_and_is_not_lost(open_pool, Box):
    async def start():
        await asyncio.sleep(0.2)
        return Box()

    async def play(episode, task):
        async with episode.environment(start) as box:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    while True:
                        await box.read()

    with open_pool(play) as pool:
        assert pool.take(1, timeout=30)


def test_a_blocking_call_that_timed_out_ends_before_the_next_also_in_a_rebuild(across_a_restart, Box):
    class Slow(Box):
        def slowly(self):
            time.sleep(0.15)
            self.add("s")

        async def fail(self):
            self.add("f")
            raise KeyError

    async def play(episode, cut):
        async with episode.environment(Slow) as box:
            await box.read()
            with suppress(StepError):
                await episode.step(box.slowly, timeout=0.01)

            async def add_and_stop():
                await box.add("n")
                await cut()

            await asyncio.gather(box.fail(), add_and_stop(), return_exceptions=True)
            return await box.read()

    assert across_a_restart(play) == "sfn"


def test_it_shares_no_list_with_the_episode(across_a_restart):
    class Shelf:
        def __init__(self, items):
            self.items = items

        def put(self, items):
            self.items += items
            items.clear()
            return self.items

    async def play(episode, cut):
        items = ["a"]
        async with episode.environment(Shelf, items) as shelf:
            await shelf.put(items)
            items.append("b")
            await cut()
            return [await shelf.put(items), items]

    assert across_a_restart(play) == [["a", "a", "a", "b"], ["a", "b"]]


@pytest.mark.parametrize(
    ("broken", "error", "cause"),
    [
        ("__init__", OSError, "Saved failed"),
        ("restore", OSError, "Saved failed"),
        ("add", KeyError, "could not be rebuilt"),
        ("snapshot", OSError, "Saved failed"),
        ("snapshot", None, "cannot be stored"),
        ("read", ConnectionResetError, "read raised"),
        ("read", InfrastructureError, "it is gone"),
    ],
)
def test_a_failure_of_the_sandbox_is_never_a_reward(across_a_restart, Box, events, broken, error, cause):
    kind = with_snapshots(Box)

    def fail(*arguments):
        if error:
            raise error("it is gone")
        return bytes(65 * 2**20)

    async def play(episode, cut):
        with suppress(BaseException):
            async with episode.environment(kind) as box:
                await box.add("a")
                await episode.generate([1])
                await box.add("b")
                await cut()
                await box.read()
                await episode.generate([1])
        return 0.0

    with pytest.raises(EpisodeError, match=cause):
        across_a_restart(play, between=lambda: setattr(kind, broken, fail))
    assert events.count("close") == sum(event.startswith("make") for event in events)


def test_a_retry_goes_on_with_the_same_tokens_on_a_new_sandbox(open_pool, Box, events):
    class Flaky(Box):
        def read(self):
            if events.count("make ") == 1:
                raise ConnectionError
            return self.text

    async def play(episode, task):
        async with episode.environment(Flaky) as box:
            await box.add(str((await episode.generate([task])).token_ids))
            return await box.read()

    with open_pool(play, retries=1) as pool:
        (group,) = pool.take(1)
    assert group.results == [str(group.prefixes[0].token_ids.tolist())] and events[:3] == events[3:]


def test_a_sandbox_that_is_still_starting_when_the_pool_closes_is_closed(open_pool, Box, events):
    class Slow(Box):
        @classmethod
        async def start(cls):
            events.append("starting")
            await asyncio.sleep(0.3)
            return cls()

    async def play(episode, task):
        async with episode.environment(Slow.start) as box:
            await box.add("a")

    with open_pool(play) as pool:
        with pytest.raises(TimeoutError):
            pool.take(1, timeout=0)
        until(lambda: events)
    assert events == ["starting", "make ", "close"]


def test_its_blocking_methods_share_one_thread(open_pool):
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def ask(self, query, timeout):
            return [self.connection.execute(query).fetchone()[0], timeout, threading.get_ident()]

    async def play(episode, task):
        async with episode.environment(Database) as database:
            return await asyncio.gather(*(database.ask(f"select {n}", timeout=5) for n in range(9)))

    with open_pool(play) as pool:
        (answers,) = pool.take(1)[0].results
    assert answers == [[n, 5, answers[0][2]] for n in range(9)]


def test_only_what_dead_jobs_of_this_store_left_is_released(open_pool, tmp_path):
    running = {"somebody-else", f"rlc-{'0' * 12}-1-0a0a0a0a-0"}

    class Leaky:
        def __init__(self, environment_id):
            running.add(environment_id)

        def count(self):
            return len(running)

        @classmethod
        def release_abandoned(cls, is_abandoned):
            running.difference_update(list(filter(is_abandoned, running)))

    async def play(episode, task):
        async with episode.environment(Leaky) as box:
            return await box.count()

    with open_pool(play, samples=3) as pool:
        pool.take(1)
        pool.save(1)
    assert len(running) == 5
    with open_pool(play, samples=3) as pool:
        pool.update_weights(1, 1)
        pool.take(2)
    assert len(running) == 2 + 6 and "somebody-else" in running


async def reads_an_attribute(episode, kind):
    async with episode.environment(kind) as box:
        return box.text


async def calls_after_the_block(episode, kind):
    async with episode.environment(kind) as box:
        pass
    await box.read()


async def lacks_restore(episode, kind):
    kind.snapshot = kind.read
    await reads_an_attribute(episode, kind)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (reads_an_attribute, "has no method 'text'"),
        (calls_after_the_block, "after the end of its"),
        (lacks_restore, "both of snapshot and restore"),
        (lambda episode, kind: reads_an_attribute(episode, kind()), "takes a class"),
    ],
)
def test_a_misuse_is_named(open_pool, Box, misuse, cause):
    with (
        open_pool(lambda episode, task: misuse(episode, Box)) as pool,
        pytest.raises(EpisodeError, match=cause),
    ):
        pool.take(1)
