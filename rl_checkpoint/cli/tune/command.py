"""`rl-checkpoint tune`: measures the save path on the user's storage, and writes a profile."""

import argparse
import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.cli.tune.scratch import scratch_in, signals_deferred
from rl_checkpoint.cli.tune.sweeps import CALLS, Sweep, as_json, as_table, fitting_calls, sweeps
from rl_checkpoint.cli.tune.trial import Trial
from rl_checkpoint.cli.tune.writers import Writers
from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.output import check_writable, whole_file
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site.profile import Profile, load_profile, settings_of, site_of, usable_cores

_MOST_WRITERS = 16


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "tune",
        help="measure saving on your storage, and write a site profile",
        description="Sweeps batch size, puts in flight, writer processes and thread pinning through real "
        "cuts, and writes a profile with the smallest settings within noise of the best. It works in a "
        "folder of its own under STORE, removes it, and never opens a checkpoint.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("store", metavar="STORE", help="a directory or a bucket's URL; it need not exist")
    add("--seconds", type=float, default=60, metavar="S", help="the time budget (default: %(default)s)")
    add(
        "--out", type=Path, metavar="FILE", help="the profile to write (default: ./SITE.toml, after the host)"
    )
    add("--force", action="store_true", help="replace FILE if it exists")
    add("--profile", metavar="NAME|FILE", help="the profile to start from (default: the one that applies)")
    add(
        "--calls",
        type=int,
        metavar="N",
        help=f"calls in a writer's cut (default: up to {CALLS[-1]}, as time allows)",
    )
    add("--tokens", type=int, default=512, metavar="N", help="new tokens in a call (default: %(default)s)")
    add(
        "--max-writers",
        type=int,
        metavar="N",
        help=f"the most processes to try (default: twice the cores, at most {_MOST_WRITERS})",
    )
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    clock, base = Clock(), load_profile(args.profile)
    cores = min(base.cores, usable_cores())
    max_writers = min(2 * cores, _MOST_WRITERS) if args.max_writers is None else args.max_writers
    out = (args.out or Path(f"{site_of() or 'site'}.toml")).expanduser()
    _check_flags(args, max_writers)
    _check_out(out, force=args.force)
    began, budget = clock.now(), Deadline(clock, args.seconds)
    store = open_folder(args.store)
    if not store.durable:
        raise InvalidValueError(f"{args.store} is no storage to measure: give a directory or a bucket's URL")
    store.exists()  # An unreachable server fails here, while Ctrl-C still takes effect at once.

    def say(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    start = Trial(args.calls or CALLS[-1], args.tokens, base.config.batch_size, base.config.max_in_flight)
    say(f"Tuning {one_line(store.location)} for up to {args.seconds:g} s, on {cores} cores.")
    done = []
    # The writers end before the scratch folder is removed, so that no put lands afterwards.
    with (
        signals_deferred() as check,
        scratch_in(store) as scratch,
        closing(Writers(scratch, base.config, check)) as pool,
    ):
        if args.calls is None:
            start = replace(start, calls=fitting_calls(pool, start, budget))
        say(f"In each cut, a writer saves {start.calls:,} calls of {start.tokens:,} new tokens.")
        for sweep in sweeps(pool, start, budget, cores=cores, max_writers=max_writers):
            done.append(sweep)
            say(as_table(sweep))
    shrunk = args.calls is None and start.calls < min(base.config.batch_size, CALLS[-1])
    if not (chosen := _chosen(done, base, cores, shrunk=shrunk)):
        raise CheckpointError(f"{args.seconds:g} s was too short to measure anything: raise --seconds")
    if shrunk:
        say("\nOnly cuts of less than a batch fitted, so no save setting is lowered. Raise --seconds.")
    say(
        f"\nA writer takes {pool.idle_bytes / 2**20:.0f} MiB idle, {pool.peak_bytes / 2**20:.0f} at its peak."
    )

    method = f"{store.location} on {date.today()}, with cuts of {start.calls} calls of {args.tokens} tokens"
    check_writable(out)
    with whole_file(out) as file:
        file.write(_profile_text(base, chosen, method).encode())
        out.resolve().touch(exist_ok=args.force)  # Another process may have made the file meanwhile.
    settings = ", ".join(f"{key} = {value}" for key, value in chosen.items())
    say(one_line(f"Wrote {settings} to {out}. To use it, set RL_CHECKPOINT_PROFILE={out.absolute()}"))
    if args.json:
        about = {"store": store.location, "out": str(out), "calls": start.calls, "tokens": args.tokens}
        memory = {"idle_bytes": pool.idle_bytes, "peak_bytes": pool.peak_bytes}
        found = {"chosen": chosen, "sweeps": {sweep.setting: as_json(sweep) for sweep in done}}
        print(json.dumps(about | {"seconds": clock.now() - began, "writer_memory": memory} | found))
    return 0


def _check_flags(args: argparse.Namespace, max_writers: int) -> None:
    if not 0 < args.seconds < math.inf:
        raise InvalidValueError(f"--seconds must be finite and above zero, not {args.seconds:g}")
    for flag, number in (("--calls", args.calls), ("--tokens", args.tokens), ("--max-writers", max_writers)):
        if number is not None:
            checks.whole_number(flag, number, minimum=1)


def _check_out(out: Path, *, force: bool) -> None:
    """Refuses a bad `--out` before the measuring starts. Unlike `check_writable`, it makes no folder."""
    if out.exists() and not out.is_file():
        raise InvalidValueError(f"cannot write {out}: it exists and is not a regular file")
    if out.exists() and not force:
        raise InvalidValueError(f"{out} exists: give another --out, or --force to replace it")
    folder = next(parent for parent in out.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise StorageError(f"cannot write {out}: {folder} is not a directory that may be written to")


def _chosen(done: Sequence[Sweep], base: Profile, cores: int, *, shrunk: bool) -> dict[str, int]:
    """Returns the settings to write. `shrunk` says that the budget allowed only cuts of less than a batch."""
    chosen = {sweep.setting: sweep.chosen.value for sweep in done if sweep.points and sweep.chosen.value}
    for sweep in done:
        # A result from small cuts is no reason to lower a setting that large cuts may need.
        if sweep.points and (sweep.at_limit or (shrunk and sweep.limit < math.inf)):
            chosen[sweep.setting] = max(chosen[sweep.setting], settings_of(base)[sweep.setting])
    if "threads" in chosen:  # Pinning won. The cores are shared among the writers that were chosen.
        chosen["threads"] = max(1, cores // chosen.get("writers", 1))
    return chosen


def _profile_text(base: Profile, chosen: Mapping[str, int], method: str) -> str:
    def lines(values: Mapping[str, Any]) -> list[str]:
        return [f"{key} = {json.dumps(value)}" for key, value in values.items()]

    measured = {"measured": True, **chosen}
    kept = {key: value for key, value in settings_of(base).items() if key in base.from_file - measured.keys()}
    text = [one_line(f"# Measured by `rl-checkpoint tune` at {method}."), *lines(measured)]
    if kept:
        text += ["", one_line(f"# Kept from the profile {base.name}."), *lines(kept)]
    return "".join(f"{line}\n" for line in text)
