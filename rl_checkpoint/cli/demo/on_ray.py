"""The demo with `--ray`: on a local Ray cluster, it kills a worker and then the trainer, and restarts.

`ray_job.py` is the trainer, which kills the worker itself. This file starts that trainer twice, and compares
its answers with those of an uninterrupted `generate`.
"""

import json
from typing import Any

from rl_checkpoint.cli.demo.generation import CHATS, SAMPLES, SAMPLING, run_uninterrupted, saved_prefixes
from rl_checkpoint.cli.demo.shared import child_process, events_of, print_checks, temporary_folder
from rl_checkpoint.cluster import local_cluster
from rl_checkpoint.errors import CheckpointError

_TRAINER = "rl_checkpoint.cli.demo.ray_job"
_SAVES_PER_RUN = 16
_ENDED_EARLY = "the demo failed: the trainer ended before its time"


def run_demo(model: str, max_new_tokens: int) -> None:
    """Runs the demo on this model. Raises `CheckpointError` if the trainer or a check fails."""
    with temporary_folder() as folder:
        _, uninterrupted = run_uninterrupted(folder, model, max_new_tokens)
        expected = {call_id: row["token_ids"] for call_id, row in uninterrupted.samples.items()}
        settings = {
            "model": model,
            "chats": {call_id: CHATS[number // SAMPLES] for number, call_id in enumerate(expected)},
            "max_new_tokens": max_new_tokens,
            "sampling": SAMPLING,
            "store": str(folder / "store"),
            "save_every": uninterrupted.seconds / _SAVES_PER_RUN,
        }
        with local_cluster(nodes=2, cpus=1):
            print("2. The same on two Ray workers that stream their tokens...", flush=True)
            first_settings = settings | {"workers": 2, "kill_worker_at": uninterrupted.generated // 4}
            _run_until_killed(first_settings, kill_at=uninterrupted.generated // 2)
            saved = saved_prefixes(folder / "store")
            print("3. A new trainer, with one worker...", flush=True)
            generated = _run_to_the_end(settings | {"workers": 1, "kill_worker_at": None})
        final = saved_prefixes(folder / "store")

    recovered = sum(len(prefix.token_ids) for prefix in saved.values())
    cut = sum(prefix.finish_reason is None for prefix in saved.values())
    missing = sum(len(prefix.token_ids) for prefix in final.values()) - recovered
    identical = sum(final[call_id].token_ids.tolist() == ids for call_id, ids in expected.items())
    print(f"\ntokens recovered              {recovered} ({cut} samples were in mid-generation)")
    print(f"saved tokens generated again  {generated - missing}")
    print(f"identical to uninterrupted    {identical} of {len(expected)} samples")
    print_checks(
        {
            "the kill came in mid-answer": cut > 0,
            "no saved token was generated again": generated == missing,
            "the tokens are those of the uninterrupted run": identical == len(expected),
        }
    )


def _run_until_killed(settings: dict[str, Any], kill_at: int) -> None:
    """Runs the trainer, and kills it once it has moved a dead worker's calls and saved `kill_at` tokens."""
    has_recovered = False
    with child_process(_TRAINER, json.dumps(settings)) as trainer:
        for event in events_of(trainer):
            if event["event"] == "recovered":
                has_recovered = True
                moved = f"{event['calls']} calls and {event['tokens']} tokens"
                print(f"   SIGKILL to {event['source']}: {moved} move to {event['target']}", flush=True)
            elif event["event"] == "saved" and has_recovered and event["tokens"] >= kill_at:
                trainer.kill()
                saved = f"{event['tokens']} tokens in {1000 * event['seconds']:.0f} ms"
                print(f"   SIGKILL to the trainer, after it saved {saved}")
                return
    raise CheckpointError(_ENDED_EARLY)


def _run_to_the_end(settings: dict[str, Any]) -> int:
    """Runs the trainer, and returns the number of tokens that it generated."""
    with child_process(_TRAINER, json.dumps(settings)) as trainer:
        last_events = {event["event"]: event for event in events_of(trainer)}
    if "done" not in last_events:
        raise CheckpointError(_ENDED_EARLY)
    return int(last_events["done"]["generated"])
