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
import torch
from fleet import until

from rl_checkpoint import Checkpointer
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store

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
    """Whether that step is saved, and a worker has written since. It reads no weights."""
    saves = [event["time"] for event in events(store, "save") if event["step"] >= step]
    return saves and (store / "batches").stat().st_mtime > saves[0]


def has_rolled_forward(store, step):
    return has_streamed_since(store, step) and newest(store).tokens_rolled_forward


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
    for step in (2, 7):
        worker_dies = partial(has_streamed_since, store, step), kill_a_worker
        job_dies = partial(has_streamed_since, store, step + 3), partial(time.sleep, 2 * rng.random())
        run_until(store, flags, worker_dies, job_dies)
    assert start(store, *flags).wait() == 0
    last = newest(store)
    assert [number for step in last.state["log"] for number in step["groups"]] == list(range(28))
    assert last.step == last.state["optimizer"]["state"][0]["step"] == 14 and not last.prefixes
    assert len(events(store, "recovery")) == 2
    assert (
        sum(event.get("restored", 0) + event.get("rolled_forward", 0) for event in events(store, "start")) > 0
    )
    rewards = [step["reward"] for step in last.state["log"]]
    early, late = statistics.mean(rewards[:4]), statistics.mean(rewards[-4:])
    print(f"reward {early:.2f} -> {late:.2f}; {len(os.listdir(f'{store}-orders'))} orders for 224 episodes")
    assert late > early + 0.1


def test_synchronous_training_ends_with_the_weights_of_an_uninterrupted_run(tmp_path):
    flags, store = ["--prompts=8", "--sync", "--workers=1"], tmp_path / "killed"
    first, later = [
        run_until(store, flags, (partial(has_rolled_forward, store, step), print)) for step in (1, 2)
    ]
    assert first.tokens_rolled_forward and later.tokens_rolled_forward
    for name in ("killed", "whole"):
        assert start(tmp_path / name, *flags).wait() == 0
    resumed, whole = newest(store).state, newest(tmp_path / "whole").state
    assert resumed["log"] == whole["log"]

    def distance(a, b):
        return (
            torch.cat([(a["model"][name] - b["model"][name]).flatten() for name in a["model"]]).norm().item()
        )

    share = distance(resumed, whole) / distance(first.state, whole)
    print(f"the runs differ by {share:.1e} of what training changed")
    assert share < 0.01
