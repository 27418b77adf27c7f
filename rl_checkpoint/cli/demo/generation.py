"""The demo with `--generate`: it kills a real `generate` in mid-answer, restarts it, and checks the result.

The demos with `--ray` and `--gateway` ask the same questions, and `--ray` compares with the same
uninterrupted run.
"""

import json
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_checkpoint import Checkpointer, Prefix
from rl_checkpoint.cli.demo.shared import Event, child_process, events_of, print_checks, temporary_folder
from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.errors import CheckpointError

QUESTIONS = (
    "Tell a short story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Explain how a hash table works.",
    "What is the capital of France?",
)
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
SAMPLES = 2
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "seed": 1}
_SAVES_PER_RUN = 8


@dataclass
class GenerateLog:
    """What one `generate` process has reported and written."""

    last_events: dict[str, Event] = field(default_factory=dict)
    """The last event of each kind, by the event's name."""
    save_seconds: list[float] = field(default_factory=list)
    """How long each checkpoint took, leaving out those that held no tokens."""
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The rows of the output file, in order, by their call ids. A run that was killed has none."""

    @property
    def generated(self) -> int:
        return int(self.last_events.get("progress", {}).get("generated", 0))

    @property
    def seconds(self) -> float:
        return float(self.last_events["done"]["seconds"])


def run_demo(model: str, max_new_tokens: int) -> None:
    """Runs the demo on this model. Raises `CheckpointError` if `generate` or a check fails."""
    with temporary_folder() as folder:
        flags, uninterrupted = run_uninterrupted(folder, model, max_new_tokens)

        # The interval scales with the machine's speed, so that some checkpoints exist before the kill.
        save_every = uninterrupted.seconds / _SAVES_PER_RUN
        flags += ["--save-every", str(save_every)]
        store = folder / "killed"
        print(f"2. The same on a new store, saving every {save_every:.2f} s...", flush=True)
        killed = _run_generate(flags, store, kill_at=uninterrupted.generated // 2)
        print(f"   SIGKILL after {killed.generated} tokens", flush=True)
        saved = saved_prefixes(store)

        print("3. The same command again...", flush=True)
        resumed = _run_generate(flags, store)
        print(f"   {resumed.generated} more tokens")
    _compare(uninterrupted, killed, saved, resumed)


def run_uninterrupted(folder: Path, model: str, max_new_tokens: int) -> tuple[list[str], GenerateLog]:
    """Makes the run that a demo compares with. Returns the arguments that `generate` had, and its log."""
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in CHATS))
    flags = [str(prompts), f"--model={model}", f"--max-new-tokens={max_new_tokens}"]
    flags += [f"--samples={SAMPLES}", "--device=cpu"]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in SAMPLING.items()]
    print(f"1. Generating with {model}, uninterrupted...", flush=True)
    log = _run_generate(flags, folder / "uninterrupted")
    print(f"   {len(log.samples)} samples, {log.generated} tokens in {log.seconds:.1f} s")
    return flags, log


def saved_prefixes(store: Path) -> dict[str, Prefix]:
    """Returns the calls of the store's last checkpoint, by their ids."""
    with Checkpointer(store, read_only=True) as run:
        checkpoint = run.restore()
        return dict(checkpoint.prefixes) if checkpoint else {}


def _run_generate(flags: Sequence[str], store: Path, kill_at: int | None = None) -> GenerateLog:
    """Runs the command. With `kill_at`, kills it once it has generated that many tokens and saved some."""
    output = store.with_suffix(".jsonl")
    arguments = ["generate", *flags, "--json", f"--store={store}", f"--out={output}"]
    log = GenerateLog()
    with child_process("rl_checkpoint.cli", *arguments) as child:
        for event in events_of(child):
            log.last_events[event["event"]] = event
            if event["event"] == "saved" and event["tokens"]:
                log.save_seconds.append(event["seconds"])
            if kill_at is not None and log.generated >= kill_at and log.save_seconds:
                child.kill()
    expected = 0 if kill_at is None else -signal.SIGKILL
    if child.returncode != expected:
        raise CheckpointError(f"generate ended with status {child.returncode}; the demo expected {expected}")
    if kill_at is None:
        rows = map(json.loads, output.read_text().splitlines())
        log.samples = {f"{row['id']}/{row['sample']}": row for row in rows}
    return log


def _compare(
    uninterrupted: GenerateLog, killed: GenerateLog, saved: Mapping[str, Prefix], resumed: GenerateLog
) -> None:
    recovered = sum(len(prefix.token_ids) for prefix in saved.values())
    cut = [prefix for prefix in saved.values() if prefix.finish_reason is None and len(prefix.token_ids)]
    # The engine counts the tokens that it samples. Any beyond those missing from the store were repeats.
    missing = sum(len(row["token_ids"]) for row in resumed.samples.values()) - recovered
    generated_again = resumed.generated - missing
    is_intact = all(_starts_with(resumed.samples[call_id], prefix) for call_id, prefix in saved.items())

    # A restart computes the saved tokens in one pass, so later log-probs may differ by rounding.
    identical = 0
    drift = 0.0
    for expected, row in zip(uninterrupted.samples.values(), resumed.samples.values(), strict=True):
        identical += expected | {"logprobs": None} == row | {"logprobs": None}
        for expected_logprob, logprob in zip(expected["logprobs"], row["logprobs"], strict=False):
            drift = max(drift, abs(expected_logprob - logprob))
    total = len(resumed.samples)
    save_times = ", ".join(f"{1000 * seconds:.0f}" for seconds in killed.save_seconds)

    if cut:
        print(f"\nSample {cut[0].call_id}, killed with {len(cut[0].token_ids)} tokens saved:")
        print(f"   {one_line(resumed.samples[cut[0].call_id]['text'])}")
    print(f"\ntokens recovered              {recovered} ({len(cut)} samples were in mid-generation)")
    print(f"tokens lost                   {killed.generated - recovered} (generated after the last save)")
    print(f"time of each save             {save_times} ms, while decoding went on")
    print(f"saved tokens generated again  {generated_again}")
    print(f"identical to uninterrupted    {identical} of {total} samples (log-probs within {drift:.0e})")
    print_checks(
        {
            "the kill came in mid-answer": bool(cut),
            "the output has each saved prefix, bit for bit": is_intact,
            "no saved token was generated again": generated_again == 0,
            "the tokens are those of the uninterrupted run": identical == total,
        }
    )


def _starts_with(row: Mapping[str, Any], prefix: Prefix) -> bool:
    count = len(prefix.token_ids)
    has_tokens = row["token_ids"][:count] == prefix.token_ids.tolist()
    return bool(has_tokens and row["logprobs"][:count] == prefix.logprobs.tolist())
