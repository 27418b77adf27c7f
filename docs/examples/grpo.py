"""Asynchronous GRPO that can be killed at any moment, and so can its workers. Run it again, and it goes on.

    python docs/examples/grpo.py runs/grpo

An episode is a chat of two turns: order a thing from a shop, then report the order's number. Workers keep
decoding while the trainer takes a step. It saves every fifth step, and after a kill it trains the later ones
again on the rollouts that they had. To suit a CPU, only the last layers learn.

With --shell, the tool is a real shell instead: see shell_task.py.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import ray
import torch
from renderers import Qwen3Renderer, Qwen3RendererConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_checkpoint import Checkpointer
from rl_checkpoint.cluster import local_cluster
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.rollouts import Chat, RolloutPool, RolloutWorker
from rl_checkpoint.trainers import padded_batch

THINGS = "lamp door boat clock chair piano truck phone table stove bike tent".split()  # noqa: SIM905


class Worker(RolloutWorker):
    def open_engine(self):
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        # SmolLM2 has Qwen's chat format, but lacks the other tags that the renderer looks up.
        tags = [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]
        self.tokenizer = AutoTokenizer.from_pretrained(args.model, unk_token=None)
        self.tokenizer.add_tokens(tags)
        self.renderer = Qwen3Renderer(self.tokenizer, Qwen3RendererConfig(thinking_retention="all"))
        return TransformersEngine(self.model, self.tokenizer, self.capture)

    def load_weights(self, weights):
        self.model.load_state_dict(weights, strict=False)


def place_order(wish, idempotency_key):
    """A tool with a side effect. If a kill makes it run twice, the key keeps that to one order."""
    Path(args.store + "-orders", idempotency_key).write_text(wish)
    return next((str(10 + 7 * number) for number, thing in enumerate(THINGS) if thing in wish.lower()), None)


async def play(episode, thing):
    chat = Chat(episode, episode.worker.renderer)
    wish = await chat.send(
        [{"role": "user", "content": f"I need a {thing}. What shall I order?"}], max_tokens=6
    )
    number = await episode.step(place_order, wish.content)
    receipt = f"Order {number} is placed." if number else "The shop does not have that."
    report = await chat.send([{"role": "user", "content": f"{receipt} Which number is it?"}], max_tokens=6)
    is_reported = number is not None and number in report.content
    return {"reward": 0.5 * (thing in wish.content.lower()) + 0.5 * is_reported}


def learn(model, optimizer, groups):
    """One clipped policy-gradient step. Each token is weighed against the weights that drew it."""
    rewards = torch.tensor([[result["reward"] for result in group.results] for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    batch = padded_batch([prefix for group in groups for prefix in group.prefixes])
    mask = batch.loss_mask[:, 1:]
    hidden = model.base_model(batch.input_ids, attention_mask=batch.attention_mask).last_hidden_state
    logits = model.get_output_embeddings()(hidden[:, :-1][mask])
    logprobs = -torch.nn.functional.cross_entropy(logits, batch.input_ids[:, 1:][mask], reduction="none")
    ratio = (logprobs - batch.logprobs[:, 1:][mask]).exp()
    advantage = advantages.reshape(-1, 1).expand_as(mask)[mask]
    optimizer.zero_grad()
    (-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()).backward()
    optimizer.step()
    return rewards.mean().item()


def train(run, play):
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    model.base_model.layers[-4:].requires_grad_(True)
    weights = {name: value for name, value in model.named_parameters() if value.requires_grad}
    optimizer = torch.optim.Adam(weights.values(), lr=args.lr)
    dataset = [THINGS[number % len(THINGS)] for number in range(args.prompts)]
    workers, ahead = [ray.remote(Worker).remote] * args.workers, 0 if args.sync else 2 * args.batch
    settings = {"samples": args.samples, "ahead": ahead, "max_staleness": 2, "sampling": {"seed": args.seed}}
    identity = {"model": args.model, "lr": args.lr}  # With other values, the lost steps are not used.
    with RolloutPool(run, workers, play, dataset, identity=identity, retries=2, **settings) as pool:
        if pool.state:
            model.load_state_dict(pool.state["model"], strict=False)
            optimizer.load_state_dict(pool.state["optimizer"])
            pool.update_weights(pool.step, weights)
        print(f"starting at step {pool.step}", flush=True)
        log = pool.state.get("log", [])
        state = {"model": weights, "log": log}
        while groups := pool.take(args.batch):
            reward = learn(model, optimizer, groups)
            numbers, results = [group.number for group in groups], [group.results for group in groups]
            log.append({"groups": numbers, "results": results, "reward": reward})
            step = len(log)
            pool.update_weights(step, weights)
            if step % args.save_every == 0:
                pool.save(step, state | {"optimizer": optimizer.state_dict()})
            print(f"step {step}: reward {reward:.2f}", flush=True)
        if len(log) > pool.step:  # The dataset has ended, or the job has been told to stop.
            pool.save(len(log), state | {"optimizer": optimizer.state_dict()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--sync", action="store_true", help="generate each batch with the newest weights")
    parser.add_argument(
        "--shell", choices=["rebuild", "snapshot"], help="how a shell comes back after a kill"
    )
    defaults = {"prompts": 32, "batch": 2, "samples": 8, "workers": 2, "lr": 3e-4, "seed": 0, "save-every": 5}
    for name, default in (defaults | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    args = parser.parse_args()
    if args.shell:
        import shell_task

        play = partial(shell_task.play, shell_task.KINDS[args.shell])
    else:
        os.makedirs(args.store + "-orders", exist_ok=True)
    cluster = ray.init() if "RAY_ADDRESS" in os.environ else local_cluster()
    with cluster, Checkpointer(args.store, keep=2) as checkpointer:
        train(checkpointer, play)
