"""The demo with no flag: a training run is killed some steps after its save, is restarted, and catches up.

To *catch up* is to train the unsaved steps again on the rollouts that they had, with no new generation.
`training_job.py` is the trainer. This file starts it twice, prints its progress, and compares the two runs.
"""

import json
import signal
from dataclasses import dataclass, field
from pathlib import Path

from rl_checkpoint.cli.demo.shared import Event, child_process, events_of, print_checks, temporary_folder
from rl_checkpoint.errors import CheckpointError

SAVE_EVERY = 5
KILL_IN_STEP = 9
STREAM_EVERY = 0.1
UNSAVED_STEPS = range(SAVE_EVERY + 1, KILL_IN_STEP)


@dataclass
class TrainingLog:
    """What one process of the trainer has reported."""

    generated: int = 0
    """The tokens that its engine has sampled."""
    steps: dict[int, Event] = field(default_factory=dict)
    """The event of each step that it has trained, with the value that `generated` had then."""
    continued: list[int] = field(default_factory=list)
    """For each answer that it has continued, the tokens that the answer already had."""
    kill: Event = field(default_factory=dict)
    """How many answers were in flight at the kill, and how many of their tokens were not saved yet."""


def run_demo(model: str) -> None:
    """Runs the demo on this model. Raises `CheckpointError` if the trainer or a check fails."""
    with temporary_folder() as folder:
        print(f"1. Training the last layer of {model} on the CPU.")
        print(
            f"   Weights are saved every {SAVE_EVERY} steps, and tokens every {STREAM_EVERY} s.", flush=True
        )
        killed = run_trainer(folder, model, KILL_IN_STEP)
        print(f"   step {KILL_IN_STEP}: SIGKILL, with {killed.kill['answers']} answers half written")
        print(f"2. Restarting from the weights of step {SAVE_EVERY}.", flush=True)
        restarted = run_trainer(folder, model, None)
    compare(killed, restarted)


def run_trainer(folder: Path, model: str, kill_in_step: int | None) -> TrainingLog:
    """Runs the trainer on the store in `folder` until it is killed or done, and prints each step."""
    arguments = {
        "store": str(folder / "store"),
        "model_name": model,
        "steps": KILL_IN_STEP,
        "save_every": SAVE_EVERY,
        "stream_every": STREAM_EVERY,
        "kill_in_step": kill_in_step,
    }
    log = TrainingLog()
    with child_process("rl_checkpoint.cli.demo.training_job", json.dumps(arguments)) as trainer:
        for event in events_of(trainer):
            match event["event"]:
                case "generated":
                    log.generated = event["total"]
                case "continued":
                    log.continued.append(event["tokens"])
                case "trained":
                    _print_step(event, log)
                    log.steps[event["step"]] = event | {"generated": log.generated}
                case "killed":
                    log.kill = event
                case "error":
                    raise CheckpointError(event["message"])
    if trainer.returncode != (-signal.SIGKILL if log.kill else 0) or bool(log.kill) != bool(kill_in_step):
        raise CheckpointError(f"the trainer ended unexpectedly, with status {trainer.returncode}")
    return log


def _print_step(event: Event, log: TrainingLog) -> None:
    new_tokens = log.generated - log.steps.get(event["step"] - 1, {}).get("generated", 0)
    line = f"   step {event['step']}: generated {new_tokens:2} tokens, reward {event['reward']:.2f}"
    line += f", weights {event['weights'][:6]}"
    if event["is_saved"]:
        line += "  (saved)"
    elif log.continued:
        line += f"  (continued {len(log.continued)} answers from {sum(log.continued)} saved tokens)"
    elif not new_tokens:
        line += "  (rollouts from the store)"
    print(line, flush=True)


def compare(killed: TrainingLog, restarted: TrainingLog) -> None:
    """Prints what the kill cost, and raises `CheckpointError` unless the restarted trainer has caught up."""
    checkpoint = killed.steps[SAVE_EVERY]
    since_checkpoint = killed.generated - checkpoint["generated"]
    # With no kill, the steps after the checkpoint would have generated just the tokens that they trained on.
    needed = sum(len(answer) for event in restarted.steps.values() for answer in event["answers"])
    generated_twice = since_checkpoint + restarted.generated - needed
    print("\nTokens generated twice because of the kill:")
    print(f"   with rl_checkpoint           {generated_twice:4}")
    print(f"   starting over from step {SAVE_EVERY}    {since_checkpoint:4}")

    def is_repeated(key: str) -> bool:
        return all(
            restarted.steps.get(step, {}).get(key) == killed.steps[step][key] for step in UNSAVED_STEPS
        )

    last_step = killed.steps[max(killed.steps)]
    last_save = max(step for step, event in killed.steps.items() if event["is_saved"])
    in_flight = killed.generated - last_step["generated"]
    is_in_mid_answer = in_flight > 0 and killed.kill["answers"] > 0
    steps = f"steps {UNSAVED_STEPS[0]} to {UNSAVED_STEPS[-1]}"
    print_checks(
        {
            f"the kill came in mid-answer, with {steps} trained and not saved": (
                is_in_mid_answer and (last_save, last_step["step"]) == (SAVE_EVERY, UNSAVED_STEPS[-1])
            ),
            f"{steps} got the same rollouts again, token for token": is_repeated("answers"),
            f"{steps} led to the same weights again, bit for bit": (
                is_repeated("weights") and last_step["weights"] != checkpoint["weights"]
            ),
            "the answers that were cut went on from their saved tokens": (
                sum(restarted.continued) >= in_flight - killed.kill["unsaved"] > 0
            ),
            "no saved token was generated again": 0 <= generated_twice <= killed.kill["unsaved"],
        }
    )
