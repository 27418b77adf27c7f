"""`real_trainer.py STORE` trains SmolLM2 in float32 on a pool, and saves every tenth step.

It imports `own_reward`, which the test writes. It prints how many tokens it has generated, also when it dies.
"""

import argparse
import json
import os
import signal

import torch
from own_reward import score
from transformers import AutoModelForCausalLM, AutoTokenizer
from waiting import until

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.rollouts import RolloutPool, RolloutWorker
from rl_checkpoint.trainers import padded_batch

NAME, SAMPLES, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 10


def tell(**fields):
    print(json.dumps(fields), flush=True)


def die():
    tell(generated=engine.tokens_generated)
    os.kill(os.getpid(), signal.SIGKILL)


class DyingEngine(TransformersEngine):
    """It dies in mid-answer, with one token of each call that has not been streamed yet."""

    def step(self):
        is_time = self.tokens_generated == args.die_after_tokens
        if is_time:
            until(lambda: not self.capture.metrics()["unsaved_tokens"])
        ended = super().step()
        if is_time:
            die()
        return ended


class Worker(RolloutWorker):
    def open_engine(self):
        global engine
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        engine = DyingEngine(model, self.tokenizer, self.capture)
        return engine

    def load_weights(self, weights):
        """It shares the trainer's model."""


async def play(episode, number):
    prompt = episode.worker.tokenizer.encode(f"Story {number}. Once upon a time")
    return score((await episode.generate(prompt, max_tokens=TOKENS)).text)


def learn(group):
    rewards, batch = torch.tensor(group.results), padded_batch(group.prefixes)
    logits = model(batch.input_ids).logits[:, -TOKENS - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(-1, batch.input_ids[:, -TOKENS:, None]).sum((1, 2))
    optimizer.zero_grad()
    (-args.sign * (logprobs * (rewards - rewards.mean())).mean()).backward()
    optimizer.step()


parser = argparse.ArgumentParser()
parser.add_argument("store")
for name, default in {"steps": 18, "sign": 1, "die-after-tokens": None, "die-after-step": None}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
torch.set_num_threads(1)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
layers = model.base_model.layers[-4:].requires_grad_(True)
optimizer = torch.optim.Adam(layers.parameters(), lr=1e-3)
options = {"samples": SAMPLES, "sampling": {"seed": 0, "ignore_eos": True}}
with (
    Checkpointer(args.store, config=SaveConfig(stream_every=0.1)) as run,
    RolloutPool(run, [Worker], play, range(100), **options) as pool,
):
    if pool.state:
        layers.load_state_dict(pool.state["layers"])
        optimizer.load_state_dict(pool.state["optimizer"])
        pool.update_weights(pool.step, None)
    for step in range(pool.step + 1, args.steps + 1):
        (group,) = pool.take(1)
        tell(step=step, generated=engine.tokens_generated, rewards=group.results)
        learn(group)
        pool.update_weights(step, None)
        if step % 10 == 0 or step == args.steps:
            pool.save(step, {"layers": layers.state_dict(), "optimizer": optimizer.state_dict()})
        if step == args.die_after_step:
            die()
