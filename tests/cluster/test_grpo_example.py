"""The example as users run it, on the real model."""

import os
import random
import signal
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from fleet import until

from rl_checkpoint import Checkpointer
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.reader import open_reader

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow, pytest.mark.timeout(900)]
EXAMPLE = Path(__file__).parents[2] / "docs/examples/grpo.py"


def start(store, *flags):
    return subprocess.Popen(
        [sys.executable, EXAMPLE, store, *flags], env=os.environ | {"OMP_NUM_THREADS": "1"}
    )


def newest(store):
    return Checkpointer(store, read_only=True).restore()


def events(store, kind):
    return [event for event in read_history(Store(store)) if event["event"] == kind]


def has_streamed_since(store, step):
    """Whether that step is served, and a worker has written since. It reads no weights."""
    newest = events(store, "save") and open_reader(str(store)).retrying(lambda kept: kept.newest)
    if not newest or max([newest.step, *newest.forward.steps.reached_versions]) < step:
        return False
    return (store / "batches").stat().st_mtime > newest.time


def kill_a_worker():
    """The cluster's processes are this one's descendants."""
    ours = psutil.Process().children(recursive=True)
    next(process for process in ours if process.name().startswith("ray::Worker")).kill()


def run_until(store, flags, *moments):
    """At each `(condition, action)` in turn. After the last, the trainer is killed."""
    with start(store, *flags) as trainer:
        try:
            for condition, action in moments:
                until(lambda: condition() or trainer.poll() is not None, patience=600)  # noqa: B023
                action()
        finally:
            trainer.kill()
    assert trainer.returncode == -signal.SIGKILL
    return newest(store)


def test_it_learns_and_trains_each_prompt_once_though_it_and_its_workers_are_killed(tmp_path):
    rng, flags, store = random.Random(0), ["--prompts=28"], tmp_path / "store"
    for step in (1, 6):
        worker_dies = partial(has_streamed_since, store, step), kill_a_worker
        job_dies = partial(has_streamed_since, store, step + 2), partial(time.sleep, 2 * rng.random())
        run_until(store, flags, worker_dies, job_dies)
    assert start(store, *flags).wait() == 0
    last = newest(store)
    assert [number for step in last.state["log"] for number in step["groups"]] == list(range(28))
    assert last.step == last.state["optimizer"]["state"][0]["step"] == 14 and not last.prefixes
    assert len(events(store, "recovery")) == 2
    assert (
        sum(event.get("restored", 0) + event.get("rolled_forward", 0) for event in events(store, "start")) > 0
    )
    caught_up = events(store, "catch_up")
    print(caught_up)
    assert sum(event["tokens"] for event in caught_up) and not any(event["cause"] for event in caught_up)
    rewards = [step["reward"] for step in last.state["log"]]
    early, late = statistics.mean(rewards[:4]), statistics.mean(rewards[-4:])
    print(f"reward {early:.2f} -> {late:.2f}; {len(os.listdir(f'{store}-orders'))} orders for 224 episodes")
    assert late > early + 0.1
