"""Asynchronous GRPO that can be killed at any moment. Run it again, and it goes on.

    python docs/examples/grpo.py runs/grpo

The task has two turns: ask a tool for a thing's code, then report it. Workers keep decoding while the
trainer takes a step, and get the new weights in mid-call. To suit a CPU, only the last layers learn.
On Ctrl-C, a scheduler's signal or the time limit, it saves once more and exits: see docs/preemption.md.
"""

import argparse
import asyncio
import os
import random

import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from rl_checkpoint import UNCHANGED, Checkpointer
from rl_checkpoint.cluster import CaptureActor, local_cluster
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.site import Preemption
from rl_checkpoint.trainers import padded_batch

THINGS = "lamp door boat clock chair piano truck phone table stove bike tent".split()  # noqa: SIM905
MAX_STALENESS = 2
CLIP = 0.2


def task(prompt):
    """The thing that prompt number `prompt` asks about, and its code."""
    rng = random.Random(prompt)
    return rng.choice(THINGS), str(rng.randrange(10, 100))


def load_model(name):
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


class Worker(CaptureActor):
    def __init__(self, spec, model_name):
        super().__init__(spec)
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        self.model = load_model(model_name)
        self.engine = TransformersEngine(self.model, self.tokenizer, self.capture)
        self.turns = {}

    async def decode_for_ever(self):
        while True:
            for call_id, reason in self.engine.step().items():
                self.turns.pop(call_id).set_result(reason)
            await asyncio.sleep(0.001 if self.engine.pending else 0.02)

    async def load(self, weights, version):
        self.model.load_state_dict(weights, strict=False)
        self.engine.weights_updated(version)

    async def begin(self, call_ids, prompt, seed):
        question = self.tokenizer.encode(f'# Find the code of the {task(prompt)[0]}.\n>>> look_up("')
        for call_id in call_ids:
            self.capture.begin(call_id, question, max_new_tokens=10, sampling={"seed": seed, "stop": ['"']})

    async def episode(self, call_id, prompt):
        """Plays a call to its end, from wherever it stands. All that it knows is in the capture."""
        capture, (thing, code) = self.capture, task(prompt)
        while capture.prefix(call_id).finish_reason is None:
            self.engine.submit(call_id, keep_open=True)
            self.turns[call_id] = asyncio.get_running_loop().create_future()
            reason = await self.turns[call_id]
            prefix = capture.prefix(call_id)
            said = self.tokenizer.decode(prefix.token_ids[prefix.metadata.get("turn_at", 0) :].tolist())
            if reason == "stop" and "turn_at" not in prefix.metadata:
                found = thing in said.lower()
                result = self.tokenizer.encode(f'\n{code if found else None}\n>>> report(code="')
                turn_at = len(prefix.token_ids) + len(result)
                capture.append_context(call_id, result, metadata={"found": found, "turn_at": turn_at})
            else:
                found = prefix.metadata.get("found", False)
                reward = 0.5 * found + 0.5 * (found and code in said)
                capture.append(call_id, [], [], finish_reason=reason, metadata={"reward": reward})
        return capture.prefix(call_id)

    async def release(self, call_id):
        self.capture.release(call_id)


def learn(model, optimizer, groups, version):
    """One clipped policy-gradient step. Each token is weighed against the weights that drew it."""
    rewards = torch.tensor([[prefix.metadata["reward"] for prefix in group] for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    batch = padded_batch([prefix for group in groups for prefix in group])
    mask = (batch.loss_mask & (batch.policy_versions >= version - MAX_STALENESS))[:, 1:]
    hidden = model.base_model(batch.input_ids, attention_mask=batch.attention_mask).last_hidden_state
    logits = model.get_output_embeddings()(hidden[:, :-1][mask])
    logprobs = -torch.nn.functional.cross_entropy(logits, batch.input_ids[:, 1:][mask], reduction="none")
    ratio = (logprobs - batch.logprobs[:, 1:][mask]).exp()
    advantage = advantages.reshape(-1, 1).expand_as(mask)[mask]
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    optimizer.zero_grad()
    (-gain.sum() / max(len(gain), 1)).backward()
    optimizer.step()
    return rewards.mean().item()


class Trainer:
    def __init__(self, run, preemption, args):
        self.run, self.preemption, self.args = run, preemption, args
        names = [f"worker-{number}" for number in range(args.workers)]
        self.workers = {name: ray.remote(Worker).remote(run.capture_spec(name), args.model) for name in names}
        self.model = load_model(args.model)
        self.model.base_model.layers[-4:].requires_grad_(True)
        self.weights = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        self.optimizer = torch.optim.Adam(self.weights.values(), lr=args.lr)
        torch.manual_seed(0)
        self.data = {"cursor": 0, "drawn": {}, "trained": [], "rewards": []}  # drawn: prompt -> seed
        self.step, self.owners, self.episodes = 0, {}, {}

    def calls_of(self, prompt):
        return [f"{prompt}/{sample}" for sample in range(self.args.samples)]

    def save(self, *, stepped):
        """The cursor and the calls are one snapshot: `calls` is all that is drawn and not yet trained."""
        heavy = {"model": self.weights, "optimizer": self.optimizer.state_dict()}
        state = {"rng": torch.get_rng_state(), "data": self.data}
        state |= heavy if stepped else dict.fromkeys(heavy, UNCHANGED)
        timeout = self.preemption.timeout  # So a save that a signal meets ends in time, too.
        self.run.save(self.step, self.workers.values(), state=state, calls=list(self.owners), timeout=timeout)

    def restore(self):
        last = self.run.restore(self.workers.values(), timeout=600)
        if last is None:
            return self.save(stepped=True)
        self.step, self.data = last.step, last.state["data"]
        self.model.load_state_dict(last.state["model"], strict=False)
        self.optimizer.load_state_dict(last.state["optimizer"])
        torch.set_rng_state(last.state["rng"])
        self.owners = {call_id: self.workers[name] for call_id, name in last.assignment.items()}
        print(f"restored step {last.step}, with {len(self.owners)} calls", flush=True)

    def publish(self):
        ray.get([worker.load.remote(self.weights, self.step) for worker in self.workers.values()])

    def draw(self):
        """Keeps the workers supplied. A call that a restart did not bring back simply begins again."""
        data, args = self.data, self.args
        while len(data["drawn"]) < args.batch * (1 if args.sync else 2) and data["cursor"] < args.prompts:
            data["drawn"][data["cursor"]] = torch.randint(2**31, ()).item()
            data["cursor"] += 1
        for prompt, seed in data["drawn"].items():
            if new := [call_id for call_id in self.calls_of(prompt) if call_id not in self.owners]:
                worker = self.workers[f"worker-{prompt % args.workers}"]
                ray.get(worker.begin.remote(new, prompt, seed))
                self.owners |= dict.fromkeys(new, worker)
            for call_id in self.calls_of(prompt):
                if call_id not in self.episodes:
                    self.episodes[call_id] = self.owners[call_id].episode.remote(call_id, prompt)

    def train_on(self, prompts):
        groups = [ray.get([self.episodes.pop(one) for one in self.calls_of(prompt)]) for prompt in prompts]
        reward = learn(self.model, self.optimizer, groups, self.step)
        self.step += 1
        for prompt in prompts:
            del self.data["drawn"][prompt]
            for call_id in self.calls_of(prompt):
                self.owners.pop(call_id).release.remote(call_id)
        self.data["trained"] += prompts
        self.data["rewards"].append(reward)
        mixed = sum(len(set(one.policy_versions)) > 1 for group in groups for one in group)
        print(f"step {self.step}: reward {reward:.2f}, {mixed} calls spanned a weight update", flush=True)

    def fit(self):
        self.restore()
        self.publish()
        loops = [worker.decode_for_ever.remote() for worker in self.workers.values()]
        while len(self.data["trained"]) < self.args.prompts:
            self.draw()
            if crashed := ray.wait(loops, timeout=self.args.save_every)[0]:
                ray.get(crashed)  # Raises what ended the worker.
            done = set(ray.wait(list(self.episodes.values()), num_returns=len(self.episodes), timeout=0)[0])
            drawn = self.data["drawn"]
            ready = [one for one in drawn if all(self.episodes[call] in done for call in self.calls_of(one))]
            stepped = len(ready) >= min(self.args.batch, len(drawn))
            if stepped:
                self.train_on(ready[: self.args.batch])
                self.publish()
            stopping = self.preemption.requested  # Looked at first, so that the save comes after the signal.
            self.save(stepped=stepped)
            if stopping:
                return print(f"saved step {self.step}, stopped by {self.preemption.reason}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--batch", type=int, default=2, help="prompts in a step")
    parser.add_argument("--samples", type=int, default=8, help="calls for each prompt")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--save-every", type=float, default=0.5, help="seconds")
    parser.add_argument("--sync", action="store_true", help="generate each batch with the newest weights")
    arguments = parser.parse_args()
    cluster = ray.init() if "RAY_ADDRESS" in os.environ else local_cluster()
    with cluster, Checkpointer(arguments.store, keep=2) as checkpointer, Preemption() as preemption:
        Trainer(checkpointer, preemption, arguments).fit()
