"""The trainer process of `demo --ray`. It joins a running cluster, and reports events as JSON lines."""

import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

import ray

from rl_checkpoint import CaptureSpec, Checkpointer, SaveConfig
from rl_checkpoint.cluster import CaptureActor
from rl_checkpoint.generate import pretrained
from rl_checkpoint.generate.prompts.file import PromptFile
from rl_checkpoint.generate.prompts.rows import ReadOptions
from rl_checkpoint.runtime.clock import Clock

Plan = dict[str, Any]


class Worker(CaptureActor):
    """A rollout worker: a Ray actor that decodes on the CPU and records the tokens in its capture."""

    def __init__(self, spec: CaptureSpec, plan: Plan) -> None:
        from rl_checkpoint.engines.transformers import TransformersEngine

        super().__init__(spec)
        self.plan = plan
        self.tokenizer = pretrained.load("AutoTokenizer", plan["model"])
        model = pretrained.load("AutoModelForCausalLM", plan["model"], dtype="float32")
        self.engine = TransformersEngine(model, self.tokenizer, self.capture, batch_size=len(plan["calls"]))

    def begin(self, call_ids: list[str]) -> int:
        """Begins these calls, and returns the worker's process id so that the trainer can kill it."""
        prompts = PromptFile(Path(self.plan["prompts"]), ReadOptions(), logging.warning)
        for call_id in call_ids:
            prompt_ids = pretrained.encode(self.tokenizer, prompts.of_call(call_id), logging.warning)
            self.capture.begin(call_id, prompt_ids, **self.plan["begin"])
        return os.getpid()

    def decode(self, call_ids: list[str]) -> None:
        for call_id in call_ids:
            self.engine.submit(call_id)
        self.engine.run()

    def tokens_generated(self) -> int:
        return self.engine.tokens_generated


def report(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


def train(plan: Plan) -> None:
    """Decodes and saves. Once `kill_worker_at` tokens are saved, kills a worker and recovers its calls."""
    with Checkpointer(plan["store"], config=SaveConfig(stream_every=plan["every"] / 4)) as run:
        names = [f"worker-{number}" for number in range(plan["workers"])]
        actor = ray.remote(Worker)
        workers: dict[str, Any] = {name: actor.remote(run.capture_spec(name), plan) for name in names}
        last = run.restore(workers.values(), timeout=None)
        calls = plan["calls"]
        owners = last.assignment if last else {call: names[at % len(names)] for at, call in enumerate(calls)}
        held = {name: [call_id for call_id in calls if owners[call_id] == name] for name in names}
        pids = {name: ray.get(workers[name].begin.remote([] if last else held[name])) for name in names}
        busy = {name: workers[name].decode.remote(held[name]) for name in names}
        kill_at = plan.get("kill_worker_at")
        while len(ray.wait(list(busy.values()), num_returns=len(busy), timeout=plan["every"])[0]) < len(busy):
            saved = run.save(0, workers.values(), calls=calls)
            report("saved", tokens=saved.tokens, seconds=saved.seconds)
            if kill_at is not None and saved.tokens >= kill_at:
                Clock().sleep(plan["every"] / 2)  # This puts the kill halfway between two checkpoints.
                kill_at = None
                survivor, victim = names
                os.kill(pids[victim], signal.SIGKILL)
                del workers[victim], busy[victim]
                moved = run.recover(victim, workers.values(), calls=held[victim])
                tokens = sum(len(prefix.token_ids) for prefix in moved.prefixes.values())
                report("moved", calls=len(moved.prefixes), tokens=tokens, source=victim, target=survivor)
                busy[survivor] = workers[survivor].decode.remote(held[victim])
        ray.get(list(busy.values()))
        run.save(0, workers.values())
        counts = ray.get([worker.tokens_generated.remote() for worker in workers.values()])
        report("done", generated=sum(counts))


if __name__ == "__main__":
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    train(json.loads(sys.argv[1]))
