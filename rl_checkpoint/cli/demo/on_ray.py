"""The demo with `--ray`: on a local Ray cluster, kills a worker and then the trainer, and restarts."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from rl_checkpoint.cli.demo.local import SAMPLING, run_uninterrupted, saved_prefixes, verdict
from rl_checkpoint.cluster import local_cluster
from rl_checkpoint.errors import CheckpointError


def run_demo(model: str, max_new_tokens: int) -> int:
    with tempfile.TemporaryDirectory(prefix="rl-checkpoint-demo-") as name:
        folder = Path(name)
        flags, whole = run_uninterrupted(folder, model, max_new_tokens)
        expected = {f"{row['id']}/{row['sample']}": row["token_ids"] for row in whole.rows}
        plan = {
            "model": model,
            "prompts": flags[0],
            "calls": list(expected),
            "begin": {"max_new_tokens": max_new_tokens, "sampling": SAMPLING},
            "store": str(folder / "store"),
            "every": whole.latest["done"]["seconds"] / 16,
        }
        with local_cluster(nodes=2, cpus=1):
            print("2. The same on two Ray workers that stream their tokens...", flush=True)
            _train(plan | {"workers": 2, "kill_worker_at": whole.generated // 4}, whole.generated // 2)
            saved = saved_prefixes(folder / "store")
            print("3. A new trainer, with one worker...", flush=True)
            generated = _train(plan | {"workers": 1}, None)
        final = saved_prefixes(folder / "store")

    recovered = sum(len(prefix.token_ids) for prefix in saved.values())
    partial = sum(prefix.finish_reason is None for prefix in saved.values())
    again = generated - (sum(len(prefix.token_ids) for prefix in final.values()) - recovered)
    same = sum(final[call_id].token_ids.tolist() == ids for call_id, ids in expected.items())
    print(f"\ntokens recovered              {recovered} ({partial} samples were in mid-generation)")
    print(f"saved tokens generated again  {again}")
    print(f"identical to uninterrupted    {same} of {len(expected)} samples")
    return verdict(killed_mid_sample=partial > 0, identical=not again and same == len(expected))


def _train(plan: dict[str, object], kill_at: int | None) -> int:
    """Runs the trainer, and returns the number of tokens that it generated.

    With `kill_at`, kills it once it has recovered a dead worker's calls and saved that many tokens,
    and returns 0.
    """
    command = [sys.executable, "-m", "rl_checkpoint.cli.demo.trainer", json.dumps(plan)]
    has_moved = False
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None
        try:
            for event in (json.loads(line) for line in child.stdout if line.startswith('{"event"')):
                if event["event"] == "moved":
                    has_moved = True
                    print(
                        "   SIGKILL to {source}: {calls} calls and {tokens} tokens move to {target}".format(
                            **event
                        ),
                        flush=True,
                    )
                elif event["event"] == "done" and kill_at is None:
                    child.wait()
                    return int(event["generated"])
                elif event["event"] == "saved" and has_moved and kill_at and event["tokens"] >= kill_at:
                    took = 1000 * event["seconds"]
                    print(
                        f"   SIGKILL to the trainer, after it saved {event['tokens']} tokens in {took:.0f} ms"
                    )
                    return 0
        finally:
            child.kill()
    raise CheckpointError("the demo failed: the trainer ended before its time")
