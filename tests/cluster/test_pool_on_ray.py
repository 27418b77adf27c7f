import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
import scripted
from scripted import WORDS, ScriptedWorker
from waiting import until

from rl_checkpoint import Checkpointer, CheckpointError, SaveConfig
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.rollouts import RolloutPool
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow]
CONFIG = SaveConfig(stream_every=0.05)


@pytest.fixture(autouse=True)
def workers_get_our_code():
    for module in (scripted, sys.modules[__name__]):
        ray.cloudpickle.register_pickle_by_value(module)


def order(folder, fatal, task, words, idempotency_key):
    """It kills its worker the first time that it runs for a fatal task."""
    with open(f"{folder}/orders", "a") as orders:
        print(task, idempotency_key, words, file=orders)
    if fatal and not Path(folder, f"died-{task}").exists():
        Path(folder, f"died-{task}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


async def play(episode, task):
    turn = await episode.generate([1])
    await episode.step(order, *task, turn.token_ids)
    await episode.generate([2])
    return os.getpid()


@pytest.mark.parametrize("workers", [1, 2])
def test_dead_workers_are_replaced_and_their_groups_go_on_together(tmp_path, workers):
    tasks = [(str(tmp_path), number in (2, 5), number) for number in range(8)]
    makers, weights = [ray.remote(num_cpus=0)(ScriptedWorker).remote] * workers, 7
    with (
        Checkpointer(tmp_path / "store", config=CONFIG) as run,
        RolloutPool(run, makers, play, tasks, samples=3, ahead=3) as pool,
    ):
        pool.update_weights(0, weights)
        groups = []
        while taken := pool.take(2):
            groups += taken
            pool.save(pool.step + 1)
    assert [group.number for group in groups] == list(range(8))
    assert {
        int(token) // WORDS for g in groups for one in g.prefixes for token in one.token_ids[one.loss_mask]
    } == {7}
    orders = (tmp_path / "orders").read_text().splitlines()
    assert len(orders) >= 26 and len(set(orders)) == 24
    assert [event["event"] for event in read_history(Store(tmp_path / "store"))].count("recovery") == 2


def test_a_dead_workers_sandboxes_are_rebuilt_elsewhere_and_released(tmp_path):
    class Folder:
        def __init__(self, environment_id):
            self.path = tmp_path / "boxes" / environment_id
            self.path.mkdir(parents=True)

        def make(self, name):
            (self.path / name).touch()

        def list(self):
            return sorted(os.listdir(self.path))

        def close(self):
            shutil.rmtree(self.path)

        @classmethod
        def release_abandoned(cls, is_abandoned):
            for path in filter(is_abandoned, tmp_path.glob("boxes/*")):
                shutil.rmtree(path, ignore_errors=True)

    async def play(episode, task):
        async with episode.environment(Folder) as box:
            await box.make("a")
            await episode.step(order, str(tmp_path), task == 1, task, [])
            await box.make("b")
            return await box.list()

    makers = [ray.remote(num_cpus=0)(ScriptedWorker).remote] * 2
    with (
        Checkpointer(tmp_path / "store", config=CONFIG) as run,
        RolloutPool(run, makers, play, range(4), samples=2) as pool,
    ):
        assert [group.results for group in pool.take(4)] == [[["a", "b"]] * 2] * 4
    assert (tmp_path / "died-1").exists() and not os.listdir(tmp_path / "boxes")


def freeze_once(folder, call_id):
    if call_id == "1/1" and not Path(folder, "frozen").exists():
        Path(folder, "frozen").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_that_gets_sigstop_is_replaced_and_loses_no_episode(tmp_path, caplog, workers):
    async def play(episode, task):
        first = await episode.generate([1])
        await episode.step(partial(freeze_once, str(tmp_path)), episode.id)
        return first.token_ids + (await episode.generate([2])).token_ids

    makers = [ray.remote(num_cpus=0)(ScriptedWorker).remote] * workers
    with (
        Checkpointer(tmp_path / "store", config=CONFIG) as run,
        RolloutPool(run, makers, play, range(4), samples=2, stall_seconds=5) as pool,
    ):
        began = time.monotonic()
        groups = pool.take(4, timeout=120)
        print(f"the groups came after {time.monotonic() - began:.1f} s")
        frozen = int((tmp_path / "frozen").read_text())
        until(lambda: not psutil.pid_exists(frozen))
    assert "has not answered for" in caplog.text
    assert [one.call_id for group in groups for one in group.prefixes] == [
        f"{n // 2}/{n % 2}" for n in range(8)
    ]
    assert all(
        group.results == [one.token_ids[one.loss_mask].tolist() for one in group.prefixes] for group in groups
    )
    assert next(event for event in read_history(Store(tmp_path / "store")) if event["event"] == "recovery")[
        "tokens"
    ]


def test_a_pool_whose_workers_cannot_be_replaced_says_so(tmp_path):
    class Once(ScriptedWorker):
        def __init__(self, spec):
            Path(tmp_path, "started").touch(exist_ok=False)
            super().__init__(spec)

    with (
        Checkpointer(tmp_path / "store", config=CONFIG) as run,
        RolloutPool(run, [ray.remote(num_cpus=0)(Once).remote], play, [(str(tmp_path), True, 0)]) as pool,
        pytest.raises(CheckpointError, match="every worker has died"),
    ):
        pool.take(1)


def test_a_restart_rolls_forward_with_no_batch_read_in_the_driver(tmp_path, monkeypatch):
    makers, tasks = (
        [ray.remote(num_cpus=0)(ScriptedWorker).remote],
        [(str(tmp_path), False, n) for n in range(6)],
    )
    with (
        Checkpointer(tmp_path / "store", config=CONFIG) as run,
        RolloutPool(run, makers * 2, play, tasks, ahead=6) as pool,
    ):
        pool.take(1)
        pool.save(1)
        lost = pool.take(5)
    monkeypatch.setattr(Fetcher, "batch", lambda *_: pytest.fail("the driver read a batch"))
    with (
        Checkpointer(tmp_path / "store", config=CONFIG) as run,
        RolloutPool(run, makers, play, tasks, catch_up=False) as pool,  # It reads lost batches for itself.
    ):
        pool.update_weights(1, 0)
        assert pool.take(5) == lost


def test_it_catches_up_through_a_step_in_which_a_worker_died(tmp_path):
    makers = [ray.remote(num_cpus=0)(ScriptedWorker).remote] * 2
    tasks = [(str(tmp_path), number == 5, number) for number in range(12)]

    def train():
        with (
            Checkpointer(tmp_path / "store", config=CONFIG) as run,
            RolloutPool(run, makers, play, tasks, samples=2, ahead=4) as pool,
        ):
            batches = []
            for step in range(1, 7):
                batches.append(pool.take(2))
                pool.update_weights(step, step)
            assert pool.take(2) == []
            return batches, (tmp_path / "orders").read_text()

    assert train() == train()
    events = read_history(Store(tmp_path / "store"))
    assert [event["event"] for event in events[-3:]] == ["recovery", "start", "catch_up"]
    assert events[-1]["steps"] == [1, 2, 3, 4, 5, 6]
