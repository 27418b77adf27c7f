"""An evaluation survives a kill, and its results are those of the weights that it names."""

import asyncio
from argparse import Namespace
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from manual import function_in_the_manual
from scripted import WORDS
from test_pool_catch_up import Trainer

from rl_checkpoint.rollouts import EpisodeError, EpisodeTimeoutError
from rl_checkpoint.rollouts.evaluation import evaluation_key, weights_digest
from rl_checkpoint.rollouts.position import TaskSource

HELD_OUT = [5_001, 5_002, 5_003]
stuck = set()


async def weights_used(episode, task):
    first = await episode.generate([task], max_tokens=5)
    await asyncio.sleep(1_000 * (task in stuck))
    second = await episode.generate([task], max_tokens=5)
    return sorted({token // WORDS for token in first.token_ids + second.token_ids})


def interrupt(trainer, play=None):
    """Leaves the last task of an evaluation between its two turns."""
    stuck.add(HELD_OUT[-1])
    while True:
        with pytest.raises(EpisodeTimeoutError) as timeout:
            trainer.pool.evaluate(HELD_OUT, play, timeout=0.05)
        if (
            timeout.value.group == 2
            and str(timeout.value).count("has waited") == 1
            and "code" in str(timeout.value)
        ):
            return stuck.clear()


def results(trainer, **options):
    return [group.results[0] for group in trainer.pool.evaluate(HELD_OUT, **options)]


def step_to(trainer, step, weights):
    trainer.take()
    trainer.pool.update_weights(step, weights)


@pytest.mark.parametrize("saved", ["before it", "in its middle", "never"])
def test_it_goes_on_after_a_kill_and_generates_nothing_twice(tmp_path, saved):
    with Trainer(tmp_path / "store", weights_used, ahead=4) as trainer:
        step_to(trainer, 1, 1_001)
        if saved == "before it":
            trainer.pool.save(1)
        interrupt(trainer)
        if saved == "in its middle":
            trainer.pool.save(1)
        generated = []
        for _ in range(2):
            trainer.kill()
            if saved == "never":
                trainer.take()
            trainer.pool.update_weights(1, 1_001)
            assert results(trainer) == [[1_001]] * 3
            generated.append([drawn for drawn in trainer.drawn if drawn[0].startswith("evaluation-1-")])
        assert generated[0] == generated[1] and len(set(generated[0])) == len(generated[0])
        assert len({call_id for call_id, _ in generated[0]}) == 3
        assert [group[0] for group in trainer.take()] == [2, 3]


def test_another_step_of_the_same_number_is_evaluated_anew(tmp_path):
    evaluate = function_in_the_manual("evaluate")
    with Trainer(tmp_path / "store", weights_used) as trainer:
        step_to(trainer, 1, 5)
        assert evaluate(trainer.pool, HELD_OUT) == [[5]] * 3
        trainer.kill()
        step_to(trainer, 1, 7)
        assert evaluate(trainer.pool, HELD_OUT) == [[7]] * 3


def test_an_update_ends_one_that_was_interrupted(tmp_path):
    with Trainer(tmp_path / "store", weights_used) as trainer:
        interrupt(trainer)
        trainer.pool.update_weights(1, 9)
        assert results(trainer) == [[9]] * 3
        trainer.pool.save(1)
        assert results(trainer, samples=2) == [[9]] * 3


def test_its_failed_samples_can_be_drawn_again_or_skipped(open_pool):
    async def play(episode, task):
        assert task == 1 or ".1/" in episode.id
        return task

    with open_pool(ahead=3) as pool:
        pool.take(1)
        for mend in (pool.skip, pool.redraw):
            with pytest.raises(EpisodeError) as failure:
                pool.evaluate([1, 2, 3], play)
            mend(failure.value.group)
        assert len(pool.evaluate([1, 2, 3], play)) == 2
        assert [group.prefixes[0].call_id for group in pool.take(2)] == ["1/0", "2/0"]


@dataclass
class Grading:
    scale: int


@pytest.mark.parametrize("kind", [dict, Namespace, Grading])
@pytest.mark.parametrize("scale", [1, 2])
def test_it_goes_on_after_a_kill_only_if_what_play_closes_over_is_the_same(tmp_path, kind, scale):
    def play_with(settings):
        async def play(episode, task):
            await weights_used(episode, task)
            return settings["scale"] if isinstance(settings, dict) else settings.scale

        return play

    with Trainer(tmp_path / "store", weights_used) as trainer:
        interrupt(trainer, play_with(kind(scale=1)))
        trainer.kill()
        trainer.pool.update_weights(0, 0)
        assert results(trainer, play=play_with(kind(scale=scale))) == [scale] * 3
    assert len(set(trainer.drawn)) == len(trainer.drawn)
    assert len({call_id for call_id, _ in trainer.drawn}) == 3 * scale


def test_a_play_that_adds_to_its_own_list_goes_on_after_a_failure(open_pool):
    played = []

    async def play(episode, task):
        played.append(task)
        assert task != 2

    with open_pool() as pool:
        with pytest.raises(EpisodeError) as failure:
            pool.evaluate([1, 2, 3], play)
        pool.skip(failure.value.group)
        assert len(pool.evaluate([1, 2, 3], play)) == 2
    assert sorted(played) == [1, 2, 3]


class Question:
    def __init__(self, text):
        self.text = text


def test_the_key_covers_every_tensor_task_and_bound_value():
    def key(weight=1.0, task="a", limit=5, top_k=1):
        weights = weights_digest({"model": {"layer": torch.tensor([0.5, weight], dtype=torch.bfloat16)}})
        tasks = TaskSource([*range(999), Question(task)], {"top_k": top_k})
        return evaluation_key(tasks, partial(max, limit), 1, weights)

    keys = [key(), key(weight=1.01), key(task="b"), key(limit=6), key(top_k=2)]
    assert key() == keys[0] and len(set(keys)) == 5


def test_unsaved_weights_that_are_known_only_by_their_path_are_evaluated_anew(tmp_path):
    class FromFiles(Trainer):
        def worker(self, spec):
            worker = super().worker(spec)
            worker.load_weights = lambda path: setattr(worker.engine, "weights", 5 + self.life)
            return worker

    with FromFiles(tmp_path / "store", weights_used) as trainer:
        for weights in (5, 6):
            step_to(trainer, 1, "weights/1")
            assert results(trainer) == [[weights]] * 3
            trainer.kill()
