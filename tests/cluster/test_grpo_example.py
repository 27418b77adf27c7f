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

import pytest
import torch
from fleet import until

from rl_checkpoint import Checkpointer
from rl_checkpoint.store.reader import open_reader

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow, pytest.mark.timeout(900)]
EXAMPLE = Path(__file__).parents[2] / "docs/examples/grpo.py"


def start(store, *flags):
    command = [sys.executable, EXAMPLE, store, "--save-every=0.2", *flags]
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})


def newest(store):
    return Checkpointer(store, read_only=True).restore()


def commits(store):
    return max((int(path.name) for path in store.glob("manifests/0*")), default=0)


def open_tokens(checkpoint):
    return sum(len(prefix.token_ids) for prefix in checkpoint.prefixes.values() if not prefix.finish_reason)


def is_amid(store, step):
    """Whether the newest checkpoint is of that step, with tokens in open calls. It reads no weights."""
    manifest = commits(store) > 1 and open_reader(store).read_step(None, lambda newest: newest)
    return manifest and manifest.step >= step and manifest.table.tokens[manifest.table.remaining > 0].any()


def killed(store, flags, moment, delay=0):
    """Kill it `delay` seconds after the moment has come, and give the checkpoint that stands."""
    with start(store, *flags) as trainer:
        try:
            until(lambda: moment() or trainer.poll() is not None, patience=600)
            time.sleep(delay)
        finally:
            trainer.kill()
    assert trainer.returncode == -signal.SIGKILL
    return newest(store)


def test_it_learns_and_trains_each_prompt_once_though_it_is_killed_five_times(tmp_path):
    rng, flags = random.Random(0), ["--prompts=48"]
    steps = [rng.randrange(first, first + 3) for first in range(0, 20, 4)]
    left = [killed(tmp_path, flags, partial(is_amid, tmp_path, step), 2 * rng.random()) for step in steps]
    assert sum(map(open_tokens, left)) > 0
    assert start(tmp_path, *flags).wait() == 0
    last = newest(tmp_path)
    data = last.state["data"]
    assert (sorted(data["trained"]), data["drawn"], dict(last.prefixes)) == (list(range(48)), {}, {})
    assert last.step == last.state["optimizer"]["state"][0]["step"] == 24
    early, late = statistics.mean(data["rewards"][:6]), statistics.mean(data["rewards"][-6:])
    print(f"killed at steps {[one.step for one in left]}; reward {early:.2f} -> {late:.2f}")
    assert late > early + 0.1


def test_synchronous_training_ends_with_the_weights_of_an_uninterrupted_run(tmp_path):
    flags = ["--prompts=8", "--sync", "--workers=1"]
    store = tmp_path / "killed"
    first, later = [killed(store, flags, partial(is_amid, store, step)) for step in (0, 2)]
    assert first.step == 0 and later.step >= 2 and open_tokens(first) + open_tokens(later) > 0
    for name in ("killed", "whole"):
        assert start(tmp_path / name, *flags).wait() == 0
    resumed, whole = newest(tmp_path / "killed").state, newest(tmp_path / "whole").state
    assert resumed["data"] == whole["data"]

    def distance(a, b):
        return (
            torch.cat([(a["model"][name] - b["model"][name]).flatten() for name in a["model"]]).norm().item()
        )

    share = distance(resumed, whole) / distance(first.state, whole)
    print(f"the runs differ by {share:.1e} of what training changed")
    assert share < 0.01
