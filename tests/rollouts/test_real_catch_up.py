"""A real model on a pool, saved every tenth step, and killed with SIGKILL in step 17."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rl_checkpoint import Checkpointer
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
A_STEP = 40
"""The tokens of one step."""
AT_THE_KILL = 16 * A_STEP + 24


def train(folder, *flags, status=0):
    path = os.pathsep.join([str(folder), *sys.path])
    command = [sys.executable, "-B", Path(__file__).with_name("real_trainer.py"), folder / "store", *flags]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE, check=False)
    assert done.returncode == status
    return [json.loads(line) for line in done.stdout.splitlines()]


def write_reward(folder, value):
    (folder / "own_reward.py").write_text(f"def score(text):\n    return {value}\n")


def cause(folder):
    (event,) = [event for event in read_history(Store(folder / "store")) if event["event"] == "catch_up"]
    return event["cause"]


@pytest.fixture(scope="module")
def first_life(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    write_reward(folder, "float(len(text))")
    *_, last, death = train(folder, f"--die-after-tokens={AT_THE_KILL - 4}", status=-signal.SIGKILL)
    assert (last["step"], death["generated"]) == (16, AT_THE_KILL)
    return folder


@pytest.fixture
def killed(first_life, tmp_path):
    return Path(shutil.copytree(first_life, tmp_path / "killed"))


def test_it_ends_with_the_weights_of_an_uninterrupted_run_though_it_is_killed_again(killed, tmp_path):
    assert train(killed, "--die-after-step=13", status=-signal.SIGKILL)[-1] == {"generated": 0}
    generated = AT_THE_KILL + train(killed)[-1]["generated"]
    write_reward(tmp_path, "float(len(text))")
    twice, at_stake = generated - train(tmp_path)[-1]["generated"], AT_THE_KILL - 10 * A_STEP
    print(f"{twice} of the {at_stake} tokens at stake were generated twice")
    assert twice < 0.03 * at_stake and cause(killed) is None

    def weights(folder, step):
        return Checkpointer(folder / "store", read_only=True).restore(step=step).state["layers"]

    torch.testing.assert_close(weights(killed, 18), weights(tmp_path, 18), rtol=0, atol=0)
    assert not all(map(torch.equal, weights(killed, 10).values(), weights(killed, 18).values()))


def test_after_an_edit_of_its_reward_nothing_of_the_lost_steps_is_used(killed):
    write_reward(killed, "-1.0 - len(text)")
    steps = train(killed, "--steps=12")
    assert [step["generated"] for step in steps] == [A_STEP, 2 * A_STEP]
    assert max(reward for step in steps for reward in step["rewards"]) < 0
    assert cause(killed).endswith("the source of own_reward")


def test_with_its_loss_reversed_the_fingerprint_ends_the_catch_up(killed):
    steps = train(killed, "--sign=-1", "--steps=14")
    print(cause(killed), [step["generated"] for step in steps])
    assert "fingerprint" in cause(killed) and steps[0]["generated"] == 0 < steps[-1]["generated"]
