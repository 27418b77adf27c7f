"""Runs the real `generate` command on the demos' questions, in a child process."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
