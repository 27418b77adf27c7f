"""The trainer process of `demo --ray`. It joins a running cluster, and has Ray actors generate its answers.

It takes no gradient steps. It shows the calls that a trainer with its own loop makes: `restore`, `save`, and
`recover` for a worker that has died.
"""

import json
import logging
import os
import signal
import sys
import time
from typing import Any, NamedTuple

import ray

from rl_checkpoint import CaptureSpec, Checkpointer, SaveConfig
from rl_checkpoint.cli.demo.shared import report
from rl_checkpoint.cluster import CaptureActor
from rl_checkpoint.generate import pretrained


class RayJobSettings(NamedTuple):
    """What the demo passes to this process, as JSON."""

    model: str
    chats: dict[str, list[dict[str, str]]]
    """The messages to answer, by the id of the call that answers them."""
    max_new_tokens: int
    sampling: dict[str, Any]
    store: str
    save_every: float
    """The seconds between two checkpoints."""
    workers: int
    kill_worker_at: int | None
    """The second worker is killed once a checkpoint has this many tokens."""


class DecodingActor(CaptureActor):
    """A rollout worker: a Ray actor that decodes on the CPU and records the tokens in its capture."""

    def __init__(self, spec: CaptureSpec, settings: RayJobSettings) -> None:
        # Only the workers need torch, so the trainer does not spend seconds on importing it.
        from rl_checkpoint.engines.transformers import TransformersEngine

        super().__init__(spec)
        self.settings = settings
        self.tokenizer = pretrained.load("AutoTokenizer", settings.model)
        model = pretrained.load("AutoModelForCausalLM", settings.model, dtype="float32")
        self.engine = TransformersEngine(model, self.tokenizer, self.capture, batch_size=len(settings.chats))

    def begin(self, call_ids: list[str]) -> int:
        """Begins these calls, and returns the worker's process id so that the trainer can kill it."""
        settings = self.settings
        for call_id in call_ids:
            prompt_ids = self.tokenizer.apply_chat_template(
                settings.chats[call_id], add_generation_prompt=True, return_dict=False
            )
            self.capture.begin(
                call_id, prompt_ids, max_new_tokens=settings.max_new_tokens, sampling=settings.sampling
            )
        return os.getpid()

    def decode(self, call_ids: list[str]) -> None:
        """Generates these calls to their ends, from whatever tokens they have."""
        for call_id in call_ids:
            self.engine.submit(call_id)
        self.engine.run()

    def tokens_generated(self) -> int:
        """Returns how many tokens this worker has sampled."""
        return self.engine.tokens_generated


def train(settings: RayJobSettings) -> None:
    """Decodes and saves. Once `kill_worker_at` tokens are saved, kills a worker and recovers its calls."""
    with Checkpointer(settings.store, config=SaveConfig(stream_every=settings.save_every / 4)) as run:
        names = [f"worker-{number}" for number in range(settings.workers)]
        actor = ray.remote(DecodingActor)
        workers: dict[str, Any] = {name: actor.remote(run.capture_spec(name), settings) for name in names}
        call_ids = list(settings.chats)
        checkpoint = run.restore(workers.values(), timeout=None)
        if checkpoint:
            owners = checkpoint.assignment
        else:
            owners = {call_id: names[number % len(names)] for number, call_id in enumerate(call_ids)}
        calls_of = {name: [call_id for call_id in call_ids if owners[call_id] == name] for name in names}
        pids = {
            name: ray.get(workers[name].begin.remote([] if checkpoint else calls_of[name])) for name in names
        }
        decoding = {name: workers[name].decode.remote(calls_of[name]) for name in names}

        kill_at = settings.kill_worker_at
        while not _all_end_within(list(decoding.values()), settings.save_every):
            saved = run.save(0, workers.values(), calls=call_ids)
            report("saved", tokens=saved.tokens, seconds=saved.seconds)
            if kill_at is not None and saved.tokens >= kill_at:
                time.sleep(settings.save_every / 2)  # This puts the kill halfway between two checkpoints.
                kill_at = None
                survivor, victim = names
                os.kill(pids[victim], signal.SIGKILL)
                del workers[victim], decoding[victim]
                moved = run.recover(victim, workers.values(), calls=calls_of[victim])
                tokens = sum(len(prefix.token_ids) for prefix in moved.prefixes.values())
                report("recovered", calls=len(moved.prefixes), tokens=tokens, source=victim, target=survivor)
                decoding[survivor] = workers[survivor].decode.remote(calls_of[victim])

        ray.get(list(decoding.values()))
        run.save(0, workers.values())
        counts = ray.get([worker.tokens_generated.remote() for worker in workers.values()])
        report("done", generated=sum(counts))


def _all_end_within(tasks: list[Any], seconds: float) -> bool:
    _, still_running = ray.wait(tasks, num_returns=len(tasks), timeout=seconds)
    return not still_running


if __name__ == "__main__":
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    train(RayJobSettings(**json.loads(sys.argv[1])))
