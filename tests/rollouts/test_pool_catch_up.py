"""A pool that saves seldom. A kill is a copy of its store, and a token names the weights that drew it."""

import asyncio
import importlib.util
import itertools
import sys
from contextlib import ExitStack
from functools import partial

import pytest
from scripted import WORDS, ScriptedWorker
from waiting import until
from witness import left_by_a_kill

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.checkpoint import identity
from rl_checkpoint.errors import EpisodeError, InvalidTypeError, ReplayError
from rl_checkpoint.rollouts import RolloutPool
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store

pytestmark = pytest.mark.slow

results = itertools.count()


def tool():
    return next(results)


async def two_turns(episode, task):
    await episode.generate([task], max_tokens=30)
    result = await episode.step(tool, pure=True)
    await episode.generate([1], max_tokens=30)
    return result


class Trainer(ExitStack):
    """The weights of a step are `1000 * life + step`, so a token also tells which life drew it."""

    def __init__(self, store, play=two_turns, workers=2, **options):
        super().__init__()
        self.store, self.play, self.life = store, play, 0
        self.options = {"samples": 2} | options
        self.batches, self.drawn, self.tasks = {}, [], list(range(1, 2_000))
        self.start(workers)

    def start(self, workers):
        self.run = self.enter_context(Checkpointer(self.store, config=SaveConfig(stream_every=0.01)))
        self.workers = []
        pool = RolloutPool(self.run, [self.worker] * workers, self.play, self.tasks, **self.options)
        self.pool, self.step = self.enter_context(pool), pool.step
        self.pool.update_weights(self.step, 1000 * self.life + self.step)

    def worker(self, spec):
        def told(call_id, before, after, version):
            self.drawn += [(call_id, at) for at in range(before, after)]

        self.workers.append(ScriptedWorker(spec, seed=self.life * 10 + len(self.workers), on_tokens=told))
        return self.workers[-1]

    def kill(self, workers=2, **options):
        """All that was generated is durable, and nothing more is until the copy is made."""
        self.pool.close()
        self.store, self.life = left_by_a_kill(self.store), self.life + 1
        self.close()
        self.options |= options
        self.start(workers)

    def take(self, count=2, **options):
        groups = self.pool.take(count, **options)
        return [(group.number, group.task, group.prefixes, group.results) for group in groups]

    def train_to(self, step, every=None, take=None):
        while self.step < step:
            self.step += 1
            self.batches[self.life, self.step] = (take or self.take)()
            self.pool.update_weights(self.step, 1000 * self.life + self.step)
            if every and self.step % every == 0:
                self.pool.save(self.step, {"step": self.step})

    def lives_of(self, step):
        """The lives whose tokens this life's batch has."""
        prefixes = [prefix for group in self.batches[self.life, step] for prefix in group[2]]
        return {int(token) // WORDS // 1000 for one in prefixes for token in one.token_ids[one.loss_mask]}

    def causes(self):
        return [event["cause"] for event in read_history(Store(self.store)) if event["event"] == "catch_up"]


@pytest.mark.parametrize(("ahead", "in_order"), [(7, False), (0, True), (7, True)])
def test_lost_batches_come_back_as_they_were_and_no_token_is_generated_twice(tmp_path, ahead, in_order):
    with Trainer(tmp_path / "store", ahead=ahead) as trainer:
        train_to = partial(trainer.train_to, take=partial(trainer.take, in_order=in_order))
        train_to(3, every=3)
        train_to(8)
        for workers, step in [(3, 5), (1, 7), (2, 12)]:
            trainer.kill(workers)
            assert trainer.step == 3 and trainer.pool.catching_up
            before = len(trainer.drawn)
            train_to(min(step, 7))
            assert len(trainer.drawn) == before
            train_to(step)
        assert not trainer.pool.catching_up and trainer.causes() == [None]
    assert all(trainer.batches[3, step] == trainer.batches[0, step] for step in range(4, 9))
    assert len(set(trainer.drawn)) == len(trainer.drawn)
    numbers = [group[0] for step in range(1, 13) for group in trainer.batches[3 * (step > 3), step]]
    assert len(set(numbers)) == len(numbers) == 24


@pytest.mark.parametrize("saves_first", [False, True])
def test_a_save_in_the_middle_loses_nothing_and_warns_of_nothing(tmp_path, saves_first, caplog):
    with Trainer(tmp_path / "store", ahead=7) as trainer:
        trainer.train_to(2, every=2)
        trainer.train_to(7)
        trainer.kill()
        trainer.train_to(3)
        caplog.clear()
        trainer.take()
        if not saves_first:
            trainer.pool.update_weights(4, 4)
        trainer.pool.save(4, {"step": 4})
        assert not caplog.records
        trainer.kill()
        trainer.train_to(11)
    assert all(trainer.batches[2, step] == trainer.batches[0, step] for step in range(5, 8))
    assert len(set(trainer.drawn)) == len(trainer.drawn)


def test_closing_saves_the_tokens_that_come_while_an_episode_is_being_stopped(tmp_path):
    async def play(episode, task):
        try:
            await episode.generate([task])
            await asyncio.sleep(0 if task == 1 else 60)
        except asyncio.CancelledError:
            await asyncio.sleep(0.1)
            episode.worker.capture.append(episode.id, [77], [-1.0])
            raise

    with Trainer(tmp_path / "store", play, samples=1, ahead=2) as trainer:
        trainer.take(1)
        trainer.pool.close()
        with Checkpointer(left_by_a_kill(trainer.store), read_only=True) as run:
            assert run.restore().later["1/0"].token_ids[-1] == 77


def test_weights_that_are_served_less_often_than_they_are_saved(tmp_path):
    def train(trainer, steps):
        batches = []
        for step in steps:
            batches.append(trainer.take())
            if step % 3 == 0:
                trainer.pool.update_weights(step, step)
            if step == 4:
                trainer.pool.save(step, {"step": step})
        return batches

    with Trainer(tmp_path / "store", ahead=4) as trainer:
        first = train(trainer, range(1, 11))
        trainer.kill()
        assert train(trainer, range(5, 11)) == first[4:]


def test_skips_and_redraws_come_back_with_their_groups(tmp_path):
    failing = {"2/0", "5/1"}

    async def play(episode, task):
        await episode.generate([task])
        if episode.id in failing:
            raise RuntimeError("its sandbox is gone")

    def take():
        try:
            return trainer.take()
        except EpisodeError as error:
            (trainer.pool.skip if error.group == 2 else trainer.pool.redraw)(error.group)
            return take()

    with Trainer(tmp_path / "store", play) as trainer:
        trainer.train_to(4, take=take)
        failing.clear()
        trainer.kill()
        trainer.train_to(5)
    assert [group[0] for step in range(1, 6) for group in trainer.batches[1, step]] == [0, 1, *range(3, 11)]
    assert (
        trainer.batches[1, 3] == trainer.batches[0, 3] and trainer.batches[1, 3][0][2][0].call_id == "5.1/0"
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"identity": {"lr": 2}}, "has changed: identity"),
        ({"sampling": {"temperature": 0.5}}, "has changed: sampling"),
        ({"catch_up": False}, "catch_up is False"),
    ],
)
def test_a_job_that_does_not_catch_up_keeps_the_saved_weights_groups_only_if_unchanged(
    tmp_path, change, cause, caplog
):
    with Trainer(tmp_path / "store", identity={"lr": 1}) as trainer:
        trainer.train_to(4)
        trainer.kill(**change)
        assert not trainer.pool.catching_up
        trainer.train_to(4)
    is_unchanged = "catch_up" in change
    assert [trainer.lives_of(step) for step in range(1, 5)] == [{0 if is_unchanged else 1}, {1}, {1}, {1}]
    assert [found[-len(cause) :] for found in trainer.causes()] == [cause]
    assert ("that are not trained start over" in caplog.text) != is_unchanged


@pytest.mark.parametrize("kills", [1, 2])
@pytest.mark.parametrize("change", [{"identity": {"reward": 2}}, {"sampling": {"temperature": 0.5}}])
def test_a_job_that_changes_right_after_a_save_trains_on_no_group_of_the_old_job(tmp_path, change, kills):
    with Trainer(tmp_path / "store", ahead=6, identity={"reward": 1}) as trainer:
        trainer.train_to(2)
        until(lambda: any(call_id.startswith("4/") for call_id, _ in trainer.drawn))
        trainer.pool.save(2)
        for _ in range(kills):
            trainer.kill(**change)
        trainer.train_to(5)
    assert all(0 not in trainer.lives_of(step) for step in range(3, 6))
    assert [group[0] for step in range(3, 6) for group in trainer.batches[kills, step]] == list(range(4, 10))


def test_another_batch_size_ends_it_there_and_calls_in_flight_are_cut_at_that_step(tmp_path):
    with Trainer(tmp_path / "store", ahead=9) as trainer:
        trainer.train_to(6)
        trainer.kill()
        trainer.train_to(2)
        trainer.train_to(7, take=partial(trainer.take, 3))
    assert trainer.causes() == ["the trainer takes other batches than before"]
    groups = [group for step in range(1, 8) for group in trainer.batches[1, step]]
    assert [group[0] for group in groups] == list(range(19))
    weights = {
        int(token) // WORDS for group in groups for one in group[2] for token in one.token_ids[one.loss_mask]
    }
    assert {0, 1, 2} <= weights and not weights & {3, 4, 5, 6}


def test_a_task_that_was_edited_does_not_get_its_old_result(tmp_path):
    with Trainer(tmp_path / "store") as trainer:
        trainer.train_to(3)
        trainer.tasks[2] = 5_000  # The dataset's digest does not cover it.
        trainer.kill()
        with pytest.raises(ReplayError, match="another task"):
            trainer.train_to(2)
    assert trainer.causes() == ["group 2, which it was trained on, had another task"]


def test_a_lower_max_staleness_holds_for_the_lost_batches_too(tmp_path):
    with Trainer(tmp_path / "store", ahead=8) as trainer:
        trainer.train_to(4)
        trainer.kill(max_staleness=0)
        trainer.train_to(4)
    for step in range(1, 5):
        prefixes = [prefix for group in trainer.batches[1, step] for prefix in group[2]]
        assert {version for one in prefixes for version in one.policy_versions[one.loss_mask]} == {step - 1}
    assert "max_staleness" in trainer.causes()[0]


def test_a_batch_that_the_job_dies_on_three_times_is_drawn_anew(tmp_path):
    with Trainer(tmp_path / "store", ahead=6) as trainer:
        deadly = []
        for _ in range(3):
            trainer.train_to(3)
            deadly.append(trainer.take())
            trainer.kill()
        trainer.train_to(4)
    assert deadly[0] == deadly[2] and trainer.batches[3, 3] == trainer.batches[0, 3]
    assert "died 3 times" in trainer.causes()[-2] and trainer.lives_of(4) == {3}
    assert [group[2][0].call_id[:2] for group in trainer.batches[3, 4]] == ["6-", "7-"]  # A new generation.


@pytest.mark.parametrize("holder", ["step", "worker", "task"])
def test_an_edit_of_code_that_only_a_worker_meets_leaves_nothing_of_the_lost_steps(
    tmp_path, monkeypatch, holder
):
    """The grader is loaded from its path, so a restart cannot find it by its name."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(reward):
        (tmp_path / "own_grader.py").write_text(f"class Grader:\n    def grade(self): return {reward}\n")

    def grader():
        spec = importlib.util.spec_from_file_location("own_grader", tmp_path / "own_grader.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.Grader()

    async def play(episode, task):
        await episode.generate([1])
        if holder == "step":
            return await episode.step(grader().grade, pure=True)
        return (episode.worker.grader if holder == "worker" else task).grade()

    class WithGraders(Trainer):
        def start(self, workers):
            self.tasks = [grader()] * 100 if holder == "task" else self.tasks
            super().start(workers)

        def worker(self, spec):
            worker = super().worker(spec)
            worker.grader = grader() if holder == "worker" else None
            return worker

    edit(1)
    with WithGraders(tmp_path / "store", play, ahead=5) as trainer:
        trainer.train_to(2, every=2)
        trainer.train_to(5)
        trainer.kill()
        assert trainer.pool.catching_up
        edit(200)
        trainer.kill()
        trainer.kill()
        trainer.train_to(7)
    assert trainer.causes()[0].endswith("the source of own_grader")
    batches = [trainer.batches[3, step] for step in range(3, 8)]
    assert {result for batch in batches for group in batch for result in group[3]} == {200}
    assert [group[0] for batch in batches for group in batch] == list(range(4, 14))


@pytest.mark.parametrize(
    ("change", "count", "generation"),
    [({}, 2, ""), ({"identity": 2}, 2, "-2"), ({"catch_up": False}, 2, "-1"), ({}, 3, "-1")],
    ids=["caught up", "another job", "no catching up", "other batches"],
)
def test_a_world_that_outlives_the_job_never_gets_a_step_twice(tmp_path, change, count, generation):
    world = {}

    def open_file(idempotency_key):
        world.setdefault(idempotency_key, "")
        return idempotency_key

    def append(name):
        world[name] += "x"

    async def play(episode, task):
        name = await episode.step(open_file)
        await episode.generate([task])
        await episode.step(append, name)
        return await episode.step(world.get, name, pure=True)

    with Trainer(tmp_path / "store", play) as trainer:
        trainer.train_to(4)
        for options in (change, {}):  # The second restart finds no new cause, and keeps the new ids.
            trainer.kill(**options)
            trainer.train_to(5, take=partial(trainer.take, count))
    groups = [group for step in range(1, 6) for group in trainer.batches[2, step]]
    assert set(world.values()) == {"x"} == {result for group in groups for result in group[3]}
    generation = "-2" if "catch_up" in change else generation
    assert groups[-1][2][0].call_id == f"{5 * count - 1}{generation}/0"


def test_an_edit_of_the_code_leaves_no_old_result_without_catching_up_either(tmp_path, monkeypatch):
    with Trainer(tmp_path / "store", catch_up=False, ahead=6) as trainer:
        trainer.train_to(5)
        monkeypatch.setattr(identity, "text_of", lambda path: "another source")
        trainer.kill()
        trainer.train_to(3)
    assert [trainer.lives_of(step) for step in (1, 2, 3)] == [{1}] * 3


def test_a_batch_that_is_taken_group_by_group_does_not_commit_each(tmp_path):
    def commits():
        return int(max((tmp_path / "store/manifests").iterdir()).name)

    with Trainer(tmp_path / "store", ahead=60) as trainer:
        first = [trainer.take(1) for _ in range(60)]
        trainer.pool.update_weights(1, 1)
        assert commits() < 50
        trainer.kill()
        assert [trainer.take(1) for _ in range(60)] == first


@pytest.mark.parametrize("options", [{"identity": object()}, {"catch_up": "no"}])
def test_a_bad_argument_is_refused(open_pool, options):
    with pytest.raises(InvalidTypeError, match=next(iter(options))), open_pool(**options):
        pass
