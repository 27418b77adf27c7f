import asyncio
import dataclasses
import os
import shutil
import signal
import threading
from functools import partial
from types import SimpleNamespace

import pytest
from manual import function_in_the_manual
from scripted import WORDS, ScriptedWorker
from waiting import until

from rl_checkpoint import Checkpointer, CheckpointError
from rl_checkpoint.engines import Sampling
from rl_checkpoint.rollouts import EpisodeError


def test_groups_come_in_order_and_each_task_once_in_each_epoch(open_pool):
    with open_pool(tasks=3, samples=4, ahead=4, epochs=2, workers=[ScriptedWorker] * 2) as pool:
        batches = list(iter(partial(pool.take, 4), []))
    assert [[(group.number, group.task) for group in batch] for batch in batches] == [
        [(0, 100), (1, 101), (2, 102), (3, 100)],
        [(4, 101), (5, 102)],
    ]
    for group in batches[0]:
        assert group.results == [len(prefix.token_ids) for prefix in group.prefixes]
        assert [prefix.prompt_ids.tolist() for prefix in group.prefixes] == [[group.task]] * 4


def test_out_of_order_it_takes_those_that_end_first(open_pool):
    go_on = threading.Event()

    async def play(episode, task):
        if task == 100:
            await episode.step(go_on.wait)

    with open_pool(play, ahead=2) as pool:
        assert [group.task for group in pool.take(1, in_order=False)] == [101]
        go_on.set()
        assert [group.task for group in pool.take(1)] == [100]


def test_a_restart_goes_back_to_the_save_and_generates_and_runs_nothing_again(open_pool):
    ran = []

    async def play(episode, task):
        first = await episode.generate([task], max_tokens=5)
        result = await episode.step(lambda ids: ran.append(task) or (ids[0], {"n": 1}), first.token_ids)
        second = await episode.generate([7, 8], max_tokens=5)
        return [result, first.start, second.start - len(first.token_ids)]

    with open_pool(play, samples=2, ahead=2) as pool:
        pool.take(1)
        pool.save(1, {"weights": 5})
        lost = pool.take(2) + pool.take(3)
    with open_pool(play, samples=2, workers=[partial(ScriptedWorker, seed=1)] * 3) as pool:
        assert (pool.step, pool.state) == (1, {"weights": 5})
        with pytest.raises(ValueError, match=r"call update_weights\(1"):
            pool.take(1)
        pool.update_weights(1, 5)
        assert pool.take(9) == lost and len(ran) == 12
    assert lost[0].results[0] == [[lost[0].prefixes[0].token_ids[0], {"n": 1}], 0, 2]


def test_new_weights_reach_calls_in_mid_turn_and_stale_groups_are_drawn_again(open_pool):
    go_on = threading.Event()

    async def play(episode, task):
        await episode.generate([task])
        await episode.step(lambda: task == 100 or go_on.wait(), pure=True)
        await episode.generate([task])

    def versions(group):
        (prefix,) = group.prefixes
        generated = prefix.policy_versions[prefix.loss_mask].tolist()
        assert (prefix.token_ids[prefix.loss_mask] // WORDS).tolist() == generated
        return prefix.call_id, set(generated)

    with open_pool(play, ahead=3, max_staleness=1) as pool:
        pool.take(1)
        until(
            lambda: all(
                any("end" in entry for entry in c.prefix(i).metadata.values() if isinstance(entry, dict))
                for c in pool._workers.captures
                for i in c.calls()
                if i != "0/0"
            )
        )
        pool.update_weights(1, 1)
        go_on.set()
        assert versions(*pool.take(1)) == ("1/0", {0, 1})
        pool.update_weights(2, 2)
        assert versions(*pool.take(1)) == ("2.1/0", {2})


def test_a_failed_update_holds_every_worker_until_one_succeeds(open_pool):
    class Choosy(ScriptedWorker):
        def load_weights(self, weights):
            self.engine.weights = int(weights)

    with open_pool(workers=[Choosy, ScriptedWorker], ahead=2) as pool:
        with pytest.raises(ValueError, match="invalid literal"):
            pool.update_weights(1, "half")
        with pytest.raises(ValueError, match="call it again"):
            pool.take(1)
        pool.update_weights(1, 3)
        assert {int(token) // WORDS for group in pool.take(2) for token in group.prefixes[0].token_ids} == {3}


def test_on_a_signal_take_returns_nothing_and_the_last_tokens_are_kept(open_pool, tmp_path):
    async def play(episode, task):
        await episode.generate([task], max_tokens=3, sampling={"min_tokens": 0})
        os.kill(os.getpid(), signal.SIGUSR1)
        await asyncio.Event().wait()

    with pytest.raises(SystemExit, match="75"), open_pool(play, every=10_000) as pool:
        taken = pool.take(1), pool.stopping
    with Checkpointer(tmp_path, read_only=True) as reader:
        assert taken == ([], True) and reader.restore().tokens_rolled_forward > 0


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda pool: pool.take(0), "count"),
        (lambda pool: pool.take(1, timeout="1"), "timeout"),
        (lambda pool: pool.evaluate("tasks.jsonl"), "tasks must hold"),
        (lambda pool: (pool.take(1), pool.save(0)), "higher once groups have been taken"),
        (lambda pool: (pool.take(1), pool.update_weights(0, 1)), "higher once"),
        (lambda pool: (pool.save(100), pool.update_weights(4, 1)), "before step 100"),
        (lambda pool: pool.save(1, {"rollout_pool": 1}), "the pool's own"),
        (lambda pool: (pool.close(), pool.take(1)), "closed"),
        (lambda pool: (pool.close(), pool.save(1)), "closed"),
        (lambda pool: (pool.take(1), pool.skip(0)), "has been taken"),
    ],
)
def test_what_would_mix_up_weights_and_versions_is_refused(open_pool, misuse, cause):
    with open_pool() as pool, pytest.raises(CheckpointError, match=cause):
        misuse(pool)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"samples": 2}, "saved with 1 samples"),
        ({"tasks": 7}, "saved with 6 tasks"),
        ({"tasks": 0}, "dataset"),
        ({"tasks": "data.jsonl"}, "dataset"),
        ({"play": None}, "play must be"),
        ({"shuffle": "yes"}, "shuffle"),
        ({"retries": -1}, "retries"),
        ({"stall_seconds": 0}, "stall_seconds"),
        ({"sampling": Sampling()}, "must be a dict"),
        ({"workers": ScriptedWorker}, "list of callables"),
        ({"workers": [lambda spec: 3]}, "must be a RolloutWorker"),
        ({"sampling": {"temprature": 1}}, "temperature"),
    ],
)
def test_a_pool_that_does_not_fit_is_refused(open_pool, options, cause):
    with open_pool():
        pass
    with pytest.raises(CheckpointError, match=cause), open_pool(**options):
        pass


def test_a_group_that_has_failed_can_be_skipped_or_drawn_again(open_pool):
    async def play(episode, task):
        await episode.generate([task])
        assert task == 102 or episode.id.startswith("1.1/")

    with open_pool(play, tasks=3, samples=2) as pool:
        for number, mend in enumerate([pool.skip, pool.redraw]):
            with pytest.raises(EpisodeError) as failure:
                pool.take(1)
            assert failure.value.group == number
            mend(number)
        pool.save(0)
    with open_pool(play, tasks=3, samples=2) as pool:
        assert [group.prefixes[0].call_id for group in pool.take(3)] == ["1.1/0", "2/0"]


@dataclasses.dataclass
class Task:
    number: int
    image: object = dataclasses.field(default_factory=object)


@pytest.mark.parametrize("kind", [int, Task])
def test_a_dataset_in_another_order_is_refused_unless_that_is_meant(open_pool, kind):
    async def play(episode, task):
        return (await episode.generate([getattr(task, "number", task)])).start

    order = [*range(1, 41)]
    with open_pool(play, list(map(kind, order))) as pool:
        pool.take(1)
    with open_pool(play, list(map(kind, order))):
        pass
    order[:4] = order[0], order[3], order[2], order[1]
    with pytest.raises(ValueError, match=r"order has changed.*allow_new_dataset"):
        open_pool(play, list(map(kind, order))).__enter__()
    with open_pool(play, list(map(kind, order[::-1])), allow_new_dataset=True) as pool:
        assert pool.take(1)[0].prefixes[0].prompt_ids.tolist() == [40]


def test_each_epoch_has_a_seeded_order_of_its_own_which_a_restart_keeps(open_pool, tmp_path):
    with open_pool(tasks=8, epochs=3, shuffle=5) as pool:
        order = [group.task for group in pool.take(24)]
    epochs = [order[:8], order[8:16], order[16:]]
    assert all(sorted(epoch) == list(range(100, 108)) for epoch in epochs) and len({*map(tuple, epochs)}) == 3
    shutil.rmtree(tmp_path)
    with open_pool(tasks=8, epochs=3, shuffle=5, ahead=6) as pool:
        taken = pool.take(5)
        pool.save(1)
    with pytest.raises(ValueError, match="saved with shuffle=5"), open_pool(tasks=8, epochs=3, shuffle=6):
        pass
    with open_pool(tasks=8, epochs=3, shuffle=5) as pool:
        pool.update_weights(1, 1)
        assert [group.task for group in taken + pool.take(30)] == order


def test_a_restart_with_other_epochs_and_ahead_draws_what_a_fresh_run_would(open_pool):
    async def play(episode, task):
        await episode.step(asyncio.sleep, 0.3 * (episode.id == "1/0"), pure=True)

    def numbers(count, **options):
        with open_pool(play, tasks=3, **options) as pool:
            pool.update_weights(pool.step, 0)
            groups = pool.take(count, in_order=pool.step != 1)
            pool.save(pool.step + 1)
        return [group.number for group in groups]

    assert numbers(1, epochs=3, ahead=8) == [0]
    assert numbers(1, epochs=3) == [1]  # Later groups have ended, but a pool with no `ahead` draws only one.
    assert numbers(9, epochs=1, workers=[ScriptedWorker] * 2) == [2]
    assert numbers(9, epochs=2) == [3, 4, 5]


def test_each_run_draws_a_seed_of_its_own_and_keeps_it(open_pool, tmp_path):
    def seed(**options):
        with open_pool(**options) as pool:
            (group,) = pool.take(1)
            return group.prefixes[0].sampling["seed"]

    first = seed()
    with open_pool() as pool:
        assert {group.prefixes[0].sampling["seed"] for group in pool.take(3)} == {first}
    shutil.rmtree(tmp_path)
    assert seed() != first
    shutil.rmtree(tmp_path)
    assert seed(sampling={"seed": 0}) == 0


def test_the_readmes_episode_reuses_its_tools_result_after_a_restart(open_pool):
    class Worker(ScriptedWorker):
        tokenizer = SimpleNamespace(encode=lambda text: [7], decode=lambda ids, **_: "x" * len(ids))

    ran, results = [], []
    solve = function_in_the_manual("solve", run_tool=ran.append, score=len)
    for _ in range(2):
        with open_pool(lambda episode, task: solve(episode, [task]), workers=[Worker]) as pool:
            results += pool.take(1)[0].results
    assert len(ran) == 1 and results[0] == results[1] > 0
