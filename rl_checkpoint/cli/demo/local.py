"""The demo without Ray: kills a real `generate` in mid-generation, restarts it, and checks the result."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from rl_checkpoint import Prefix
from rl_checkpoint.cli.demo.generate_runs import Row, Run, run_generate, run_uninterrupted
from rl_checkpoint.cli.demo.verdict import saved_prefixes, verdict
from rl_checkpoint.cli.terminal import one_line

_SAVES_PER_RUN = 8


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
