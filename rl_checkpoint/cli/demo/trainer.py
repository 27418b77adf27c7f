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
from rl_checkpoint.cli.generate.prompts.prompt_file import PromptFile
from rl_checkpoint.cli.generate.prompts.rows import Choices
from rl_checkpoint.cluster import CaptureActor
from rl_checkpoint.runtime.clock import Clock

Plan = dict[str, Any]


class Worker(CaptureActor):
    """A rollout worker: a Ray actor that decodes on the CPU and records the tokens in its capture."""

    def __init__(self, spec: CaptureSpec, plan: Plan) -> None:
        from rl_checkpoint.cli.generate.local_model import LocalModel

        super().__init__(spec)
        self.plan, self.generated = plan, 0
        self.model = LocalModel(
            plan["model"], dtype="float32", device="cpu", batch_size=len(plan["calls"]), warn=logging.warning
        )

    def begin(self, call_ids: list[str]) -> int:
        """Begins these calls, and returns the worker's process id so that the trainer can kill it."""
        prompts = {
            str(prompt.id): prompt
            for prompt in PromptFile(Path(self.plan["prompts"]), Choices(), None, logging.warning)
        }
        for call_id in call_ids:
            prompt_ids = self.model.encode(prompts[call_id.partition("/")[0]])
            self.capture.begin(call_id, prompt_ids, **self.plan["begin"])
        return os.getpid()

    def decode(self, call_ids: list[str]) -> None:
        counts = [0]
        self.model.run(self.capture, iter(call_ids), lambda *_: None, counts.append)
        self.generated += counts[-1]

    def tokens_generated(self) -> int:
        return self.generated


def report(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


def train(plan: Plan) -> None:
    """Decodes and saves. Once `kill_worker_at` tokens are saved, kills a worker and recovers its calls."""
    with Checkpointer(plan["store"], config=SaveConfig(stream_every=plan["every"] / 4)) as run:
        names, actor = [f"worker-{number}" for number in range(plan["workers"])], ray.remote(Worker)
        workers: dict[str, Any] = {name: actor.remote(run.capture_spec(name), plan) for name in names}
        last = run.restore(workers.values(), timeout=None)
        calls = plan["calls"]
        owners = last.assignment if last else {one: names[at % len(names)] for at, one in enumerate(calls)}
        held = {name: [call_id for call_id in calls if owners[call_id] == name] for name in names}
        pids = {name: ray.get(workers[name].begin.remote([] if last else held[name])) for name in names}
        busy = {name: workers[name].decode.remote(held[name]) for name in names}
        kill_at = plan.get("kill_worker_at")
        while len(ray.wait(list(busy.values()), num_returns=len(busy), timeout=plan["every"])[0]) < len(busy):
            saved = run.save(0, workers.values(), calls=calls)
            report("saved", tokens=saved.tokens, seconds=saved.seconds)
            if kill_at is not None and saved.tokens >= kill_at:
                Clock().sleep(plan["every"] / 2)  # This puts the kill halfway between two checkpoints.
                kill_at, (survivor, victim) = None, names
                os.kill(pids[victim], signal.SIGKILL)
                del workers[victim], busy[victim]
                moved = run.recover(victim, workers.values(), calls=held[victim])
                tokens = sum(len(prefix.token_ids) for prefix in moved.prefixes.values())
                report("moved", calls=len(moved.prefixes), tokens=tokens, source=victim, target=survivor)
                busy[survivor] = workers[survivor].decode.remote(held[victim])
        ray.get(list(busy.values()))
        run.save(0, workers.values())
        report("done", generated=sum(ray.get([one.tokens_generated.remote() for one in workers.values()])))


if __name__ == "__main__":
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    train(json.loads(sys.argv[1]))
