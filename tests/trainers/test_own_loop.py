"""The manual's own loop, on a real model, killed in mid-rollout of a step that is not saved."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from manual import function_in_the_manual
from tiny_llama import make_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from waiting import until

from rl_checkpoint import Checkpointer
from rl_checkpoint.engines.transformers import TransformersEngine

PROMPTS = ["Once upon", "a time", "there was"]


def restored(store):
    with Checkpointer(store, read_only=True) as run:
        return run.restore()


def train(store, folder, killed=False):
    """Returns the policy version of each decode step. With `killed`, it dies ten tokens into step 1."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    decode, steps = TransformersEngine.step, []

    def learn(batch):
        optimizer.zero_grad()
        labels = batch.input_ids.masked_fill(batch.loss_mask == 0, -100)
        model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss.backward()
        optimizer.step()

    def step(engine):
        steps.append(engine.policy_version)
        if killed and steps.count(1) > 10:
            until(lambda: not engine.capture.metrics()["unsaved_tokens"])
            os.kill(os.getpid(), signal.SIGKILL)
        return decode(engine)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersEngine, "step", step)
        function_in_the_manual("train")(store, model, optimizer, tokenizer, PROMPTS, learn)
    return steps


@pytest.mark.slow
def test_the_manuals_loop_goes_on_after_a_kill_and_ends_with_the_same_weights(tmp_path, one_thread):
    folder = make_model(tmp_path / "model", layers=1, context=128)
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, cut, folder]
    assert subprocess.run([*command, "killed"], env=environment).returncode == -9
    assert restored(cut).step == 0

    uninterrupted = train(whole, folder)
    resumed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    # A batch that comes back whole takes one step, which only finds that its calls have ended.
    assert json.loads(resumed.stdout.splitlines()[-1]) == [0, *uninterrupted[uninterrupted.index(1) + 10 :]]
    assert restored(cut).step == len(PROMPTS)
    torch.testing.assert_close(restored(cut).state["model"], restored(whole).state["model"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(train(*sys.argv[1:]))
