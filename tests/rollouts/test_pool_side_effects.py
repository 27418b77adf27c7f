"""A world that outlives the job names things by an episode's id. No restart may use an id a second time."""

from functools import partial

import pytest
from test_pool_catch_up import Trainer
from waiting import until


@pytest.fixture
def world():
    return {}


@pytest.fixture
def trainer_with(tmp_path, world):
    async def append(name, idempotency_key):
        world.setdefault(name, []).append(idempotency_key)
        return len(world[name])

    async def play(episode, task):
        await episode.generate([task])
        return await episode.step(append, episode.id)

    return partial(Trainer, tmp_path / "store", play, samples=1)


def until_ended(trainer, call_ids):
    def has_ended(call_id):
        captures = [worker.capture for worker in trainer.workers]
        return any(call_id in one.calls() and one.prefix(call_id).finish_reason for one in captures)

    until(lambda: all(map(has_ended, call_ids)))


def test_a_save_in_a_catch_up_keeps_an_episode_that_was_drawn_again(trainer_with):
    with trainer_with(ahead=3) as trainer:
        one = partial(trainer.take, 1)
        trainer.train_to(1, every=1, take=one)
        trainer.pool.redraw(2)
        trainer.train_to(2, take=one)
        until_ended(trainer, ["2.1/0"])
        trainer.kill()
        trainer.pool.redraw(2)  # To do the same again ends no catch-up.
        trainer.train_to(2, every=2, take=one)
        ((_, _, (prefix,), results),) = one()
    assert (prefix.call_id, results) == ("2.1/0", [1]) and trainer.causes() == [None]


@pytest.mark.slow
def test_groups_that_a_lower_ahead_leaves_waiting_keep_their_calls(trainer_with, world):
    with trainer_with(ahead=30) as trainer:
        one = partial(trainer.take, 1)
        trainer.train_to(1, take=one)
        until_ended(trainer, [f"{number}/0" for number in range(1, 30)])
        trainer.kill(ahead=0)
        trainer.train_to(30, every=5, take=one)
    assert list(map(len, world.values())) == [1] * 30


def test_an_evaluation_after_a_restart_has_other_ids_than_one_before_the_save(trainer_with, world):
    with trainer_with() as trainer:
        for _ in range(3):
            assert trainer.pool.evaluate([1])[0].results == [1]
            trainer.pool.save(0)
            trainer.kill()
    assert len(world) == 3


def test_to_drop_a_step_in_which_nothing_was_played_starts_nothing_over(trainer_with):
    with trainer_with() as trainer:
        trainer.train_to(1)
        trainer.kill()
        groups = trainer.take(3)
    assert trainer.causes() == ["the trainer takes other batches than before"]
    assert [(group[2][0].call_id, group[3]) for group in groups] == [(f"{n}/0", [1]) for n in range(3)]


def test_after_dropped_steps_the_episodes_that_had_ended_start_over_too(trainer_with):
    """To keep them, and not those that were under way, would favour short ones."""
    with trainer_with(ahead=4) as trainer:
        trainer.train_to(3)
        trainer.kill(catch_up=False)
        assert [group[2][0].call_id for group in trainer.take(in_order=False, count=4)] == [
            f"{number}-1/0" for number in range(4)
        ]
