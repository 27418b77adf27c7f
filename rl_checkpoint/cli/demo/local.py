"""The plain demo: it kills a real `generate` in mid-generation, restarts it, and checks the result.

The other demos use its questions, its uninterrupted run and its verdict.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_checkpoint import Checkpointer, Prefix
from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.errors import CheckpointError

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "seed": 1}
_FLAGS = ("--samples=2", "--device=cpu", *(f"--{key.replace('_', '-')}={SAMPLING[key]}" for key in SAMPLING))
QUESTIONS = (
    "Tell a short story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Explain how a hash table works.",
    "What is the capital of France?",
)

Row = dict[str, Any]
_SAVES_PER_RUN = 8


@dataclass
class Run:
    """What one `generate` process reported and wrote."""

    latest: dict[str, Row] = field(default_factory=dict)
    """The last event of each kind, by the event's name."""
    cut_seconds: list[float] = field(default_factory=list)
    """How long each checkpoint took, leaving out those that held no tokens."""
    rows: list[Row] = field(default_factory=list)
    """The lines of the output file. A run that was killed has none."""

    @property
    def generated(self) -> int:
        return int(self.latest.get("progress", {}).get("generated", 0))


def run_uninterrupted(folder: Path, model: str, max_new_tokens: int) -> tuple[list[str], Run]:
    """Makes the run that a demo compares with. Also returns its arguments; the first is the prompts file."""
    prompts = folder / "prompts.jsonl"
    chats = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]
    prompts.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    flags = [str(prompts), "--model", model, "--max-new-tokens", str(max_new_tokens), *_FLAGS]
    print(f"1. Generating with {model}, uninterrupted...", flush=True)
    whole = run_generate(flags, folder / "whole")
    print(
        f"   {len(whole.rows)} samples, {whole.generated} tokens in {whole.latest['done']['seconds']:.1f} s"
    )
    return flags, whole


def run_generate(flags: Sequence[str], store: Path, kill_at: int | None = None) -> Run:
    """Runs the command. With `kill_at`, kills it once it has generated that many tokens and saved some."""
    out = store.with_suffix(".jsonl")
    command = [sys.executable, "-m", "rl_checkpoint.cli", "generate", *flags, "--json"]
    command += ["--store", str(store), "--out", str(out)]
    run = Run()
    # On a small or busy machine, more threads are slower for a model of this size.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env={"OMP_NUM_THREADS": "1", **os.environ}
    ) as child:
        assert child.stdout is not None
        try:
            for line in child.stdout:
                event = json.loads(line)
                run.latest[event["event"]] = event
                if event["event"] == "saved" and event["tokens"]:
                    run.cut_seconds.append(event["seconds"])
                if kill_at is not None and run.generated >= kill_at and run.cut_seconds:
                    child.send_signal(signal.SIGKILL)
        except BaseException:
            child.kill()
            raise
    expected = 0 if kill_at is None else -signal.SIGKILL
    if child.returncode != expected:
        raise CheckpointError(f"generate ended with status {child.returncode}; the demo expected {expected}")
    if kill_at is None:
        run.rows = [json.loads(line) for line in out.read_text().splitlines()]
    return run


def run_demo(model: str, max_new_tokens: int) -> int:
    with tempfile.TemporaryDirectory(prefix="rl-checkpoint-demo-") as name:
        folder = Path(name)
        flags, whole = run_uninterrupted(folder, model, max_new_tokens)

        # The interval scales with the machine's speed, so that some checkpoints exist before the kill.
        every = whole.latest["done"]["seconds"] / _SAVES_PER_RUN
        flags += ["--save-every", str(every)]
        print(f"2. The same on a new store, saving every {every:.2f} s...", flush=True)
        killed = run_generate(flags, folder / "killed", kill_at=whole.generated // 2)
        print(f"   SIGKILL after {killed.generated} tokens", flush=True)
        saved = saved_prefixes(folder / "killed")

        print("3. The same command again...", flush=True)
        resumed = run_generate(flags, folder / "killed")
        print(f"   {resumed.generated} more tokens")
    return _judge(whole, killed, saved, resumed)


def _judge(whole: Run, killed: Run, saved: Mapping[str, Prefix], resumed: Run) -> int:
    rows = {f"{row['id']}/{row['sample']}": row for row in resumed.rows}
    recovered = sum(len(prefix.token_ids) for prefix in saved.values())
    partial = [prefix for prefix in saved.values() if prefix.finish_reason is None and len(prefix.token_ids)]
    # The engine counts the tokens that it samples. Any beyond those missing from the store were repeats.
    again = resumed.generated - (sum(len(row["token_ids"]) for row in resumed.rows) - recovered)
    intact = all(_starts_with(rows[call_id], prefix) for call_id, prefix in saved.items())
    pairs = list(zip(whole.rows, resumed.rows, strict=True))
    same = sum({**a, "logprobs": None} == {**b, "logprobs": None} for a, b in pairs)
    drift = max(abs(x - y) for a, b in pairs for x, y in zip(a["logprobs"], b["logprobs"], strict=False))
    cuts = ", ".join(f"{1000 * seconds:.0f}" for seconds in killed.cut_seconds)

    if partial:
        print(f"\nSample {partial[0].call_id}, killed with {len(partial[0].token_ids)} tokens saved:")
        print(f"   {one_line(rows[partial[0].call_id]['text'])}")
    print(f"\ntokens recovered              {recovered} ({len(partial)} samples were in mid-generation)")
    print(f"tokens lost                   {killed.generated - recovered} (generated after the last cut)")
    print(f"time of each cut and commit   {cuts} ms, while decoding went on")
    print(f"saved tokens generated again  {again}")
    print(f"saved prefixes in the output  {'bit for bit' if intact else 'CHANGED'}")
    print(f"identical to uninterrupted    {same} of {len(pairs)} samples (log-probs within {drift:.0e})")
    return verdict(killed_mid_sample=bool(partial), identical=not again and intact and same == len(pairs))


def _starts_with(row: Row, prefix: Prefix) -> bool:
    count = len(prefix.token_ids)
    kept = (row["token_ids"][:count], row["logprobs"][:count])
    return bool(kept == (prefix.token_ids.tolist(), prefix.logprobs.tolist()))


def saved_prefixes(store: Path) -> dict[str, Prefix]:
    """Returns the calls of the store's last checkpoint, by their ids."""
    with Checkpointer(store, read_only=True) as run:
        last = run.restore()
        return dict(last.prefixes) if last else {}


def verdict(*, killed_mid_sample: bool, identical: bool) -> int:
    """Returns the exit status 0, or raises. A kill that interrupted no sample proves nothing, so it fails."""
    if not killed_mid_sample:
        raise CheckpointError("the demo failed: the kill found no sample in mid-generation")
    if not identical:
        raise CheckpointError("the demo failed: the resumed run is not the uninterrupted one")
    print("\nThe resumed tokens are identical to the uninterrupted ones.")
    return 0
