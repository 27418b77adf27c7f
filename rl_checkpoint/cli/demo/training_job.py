"""The job that `rl-checkpoint demo` kills: a small policy-gradient trainer on a `RolloutPool`.

It teaches a model's last layer to tell stories in short words. `train` is an ordinary training loop, and the
same code runs before and after the kill. Only `DemoEngine` and the calls of `report` are there for the demo.
"""

import hashlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from rl_checkpoint import CaptureSpec, Checkpointer, CheckpointError, SaveConfig
from rl_checkpoint.cli.demo.shared import report
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.generate import pretrained
from rl_checkpoint.rollouts import Episode, Group, RolloutPool, RolloutWorker
from rl_checkpoint.trainers import padded_batch

ANIMALS = ["fox", "whale", "mouse", "crow", "horse", "frog", "bear", "goat"]
SAMPLES = 4
ANSWER_TOKENS = 12


class DemoEngine(TransformersEngine):
    """Reports what it generates, and kills its own process halfway through the answers of one step."""

    kill_in_step: int | None = None

    def submit(self, call_id: str, **options: Any) -> None:
        """Queues an answer, and reports it if it already has tokens from before the kill."""
        if saved_tokens := len(self.capture.prefix(call_id).token_ids):
            report("continued", tokens=saved_tokens)
        super().submit(call_id, **options)

    def step(self) -> dict[str, str]:
        """Adds one token to each answer in flight."""
        ended = super().step()
        report("generated", total=self.tokens_generated)
        in_flight = self.tokens_generated % (SAMPLES * ANSWER_TOKENS)
        if self.policy_version + 1 == self.kill_in_step and in_flight >= SAMPLES * ANSWER_TOKENS / 2:
            # On a slow disk, no token of these answers may be saved yet, and there would be none to continue.
            while (unsaved := self.capture.metrics()["unsaved_tokens"]) >= in_flight:
                time.sleep(0.01)
            report("killed", answers=self.pending, unsaved=unsaved)
            os.kill(os.getpid(), signal.SIGKILL)
        return ended


class StoryWorker(RolloutWorker):
    """Generates in the trainer's process, with the trainer's own model."""

    def __init__(self, spec: CaptureSpec, model: Any, tokenizer: Any, kill_in_step: int | None) -> None:
        super().__init__(spec)
        self.model = model
        self.tokenizer = tokenizer
        self.kill_in_step = kill_in_step

    async def open_engine(self) -> DemoEngine:
        """Returns the engine that the pool generates with. It records each token in `self.capture`."""
        engine = DemoEngine(self.model, self.tokenizer, self.capture)
        engine.kill_in_step = self.kill_in_step
        return engine

    async def load_weights(self, weights: None) -> None:
        """There is nothing to load, since the optimizer has changed the shared model in place."""


async def play(episode: Episode, animal: str) -> float:
    """Generates the start of a story, and returns its reward: the share of its words that are short."""
    prompt_ids = episode.worker.tokenizer.encode(f"Once upon a time, a {animal}")
    turn = await episode.generate(prompt_ids, max_tokens=ANSWER_TOKENS)
    words = (turn.text or "").split()
    return sum(len(word) <= 4 for word in words) / max(len(words), 1)


def learn(model: Any, optimizer: torch.optim.Optimizer, group: Group) -> None:
    """Takes one step of REINFORCE, with the group's mean reward as the baseline."""
    rewards = torch.tensor(group.results)
    token_ids = padded_batch(group.prefixes).input_ids
    logits = model(token_ids[:, :-1], logits_to_keep=ANSWER_TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(-1, token_ids[:, -ANSWER_TOKENS:, None]).sum((1, 2))
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * logprobs).mean().backward()
    optimizer.step()


def train(
    store: str, model_name: str, steps: int, save_every: int, stream_every: float, kill_in_step: int | None
) -> None:
    """Trains up to step `steps`, from the store's last checkpoint if it has one."""
    tokenizer = pretrained.load("AutoTokenizer", model_name)
    model = pretrained.load("AutoModelForCausalLM", model_name, dtype=torch.float32).requires_grad_(False)
    layer = model.base_model.layers[-1].requires_grad_(True)
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3)
    worker = partial(StoryWorker, model=model, tokenizer=tokenizer, kill_in_step=kill_in_step)
    sampling = {"seed": 0, "temperature": 0.8, "ignore_eos": True}
    with (
        Checkpointer(store, config=SaveConfig(stream_every=stream_every)) as run,
        RolloutPool(run, [worker], play, ANIMALS, samples=SAMPLES, epochs=None, sampling=sampling) as pool,
    ):
        if pool.state:  # This is a restart.
            layer.load_state_dict(pool.state["layer"])
            optimizer.load_state_dict(pool.state["optimizer"])
            pool.update_weights(pool.step, None)
        for step in range(pool.step + 1, steps + 1):
            (group,) = pool.take(1)  # After a restart, the unsaved steps get the groups that they had.
            learn(model, optimizer, group)
            pool.update_weights(step, None)
            if step % save_every == 0:
                pool.save(step, {"layer": layer.state_dict(), "optimizer": optimizer.state_dict()})
            report(
                "trained",
                step=step,
                is_saved=pool.step == step,
                reward=sum(group.results) / SAMPLES,
                answers=[prefix.token_ids.tolist() for prefix in group.prefixes],
                weights=_digest(layer.state_dict()),
            )


def _digest(weights: Mapping[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values())).hexdigest()


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)  # The demo tells of the catch-up in its own words.
    try:
        train(**json.loads(sys.argv[1]))
    except CheckpointError as error:
        report("error", message=str(error))
        sys.exit(1)
