"""`rl-checkpoint tune`: measures saving on the user's storage, and writes the best settings as a profile.

A site profile is a TOML file with one cluster's settings. A *cut* is one save of all the generations (calls)
that a worker holds, and a *writer* is a process that stands for such a worker.
"""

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
from rl_checkpoint.cli.tune.sweeps import CALLS, Sweep, as_json, as_table, fitting_calls, sweeps
from rl_checkpoint.cli.tune.trial import SaveTrial
from rl_checkpoint.cli.tune.writers import WriterProcesses, scratch_in, signals_deferred
from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.output import check_writable, whole_file
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site.profile import Profile, load_profile, settings_of, site_of, usable_cores

_MOST_WRITERS = 16


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds the command and its flags to the parser."""
    parser = commands.add_parser(
        "tune",
        help="measure saving on your storage, and write a site profile",
        description="Measures how fast generations are saved to STORE with different batch sizes, parallel "
        "writes, writer processes and thread limits. It writes a profile with the smallest settings that are "
        "within noise of the best. It works in a folder of its own under STORE, removes that, and never "
        "opens a checkpoint.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "store",
        metavar="STORE",
        help="the storage to measure: a directory or a bucket's URL, which need not exist",
    )
    add(
        "--seconds",
        type=float,
        default=60,
        metavar="S",
        help="how long to measure at most (default: %(default)s)",
    )
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="the profile to write (default: ./SITE.toml, where SITE is the host's name without its digits)",
    )
    add("--force", action="store_true", help="replace --out if it exists (default: refuse)")
    add("--profile", metavar="NAME|FILE", help="the profile to start from (default: the one that applies)")
    add(
        "--calls",
        type=int,
        metavar="N",
        help=f"how many generations each writer saves at once (default: up to {CALLS[-1]}, as time allows)",
    )
    add(
        "--tokens",
        type=int,
        default=512,
        metavar="N",
        help="how many tokens each generation has (default: %(default)s)",
    )
    add(
        "--max-writers",
        type=int,
        metavar="N",
        help=f"the most writer processes to try (default: twice the cores, at most {_MOST_WRITERS})",
    )
    add("--json", action="store_true", help="print one JSON object (default: tables)")


def run(args: argparse.Namespace) -> int:
    """Measures, writes the profile, and returns the exit status."""
    clock = Clock()
    base = load_profile(args.profile)
    cores = min(base.cores, usable_cores())
    max_writers = min(2 * cores, _MOST_WRITERS) if args.max_writers is None else args.max_writers
    out = (args.out or Path(f"{site_of() or 'site'}.toml")).expanduser()
    _check_flags(args, max_writers)
    _check_out(out, force=args.force)
    began = clock.now()
    budget = Deadline(clock, args.seconds)
    store = open_folder(args.store)
    if not store.durable:
        raise InvalidValueError(f"{args.store} is no storage to measure: give a directory or a bucket's URL")
    store.exists()  # An unreachable server fails here, while Ctrl-C still takes effect at once.

    def say(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    start = SaveTrial(args.calls or CALLS[-1], args.tokens, base.config.batch_size, base.config.max_in_flight)
    say(f"Tuning {one_line(store.location)} for up to {args.seconds:g} s, on {cores} cores.")
    done = []
    # The writers end before the scratch folder is removed, so that no write lands afterwards.
    with (
        signals_deferred() as check,
        scratch_in(store) as scratch,
        closing(WriterProcesses(scratch, base.config, check)) as writers,
    ):
        if args.calls is None:
            start = replace(start, calls=fitting_calls(writers, start, budget))
        say(f"In each cut, a writer saves {start.calls:,} calls of {start.tokens:,} new tokens.")
        for sweep in sweeps(writers, start, budget, cores=cores, max_writers=max_writers):
            done.append(sweep)
            say(as_table(sweep))
    has_small_cuts = args.calls is None and start.calls < min(base.config.batch_size, CALLS[-1])
    if not (chosen := _chosen(done, base, cores, has_small_cuts=has_small_cuts)):
        raise CheckpointError(f"{args.seconds:g} s was too short to measure anything: raise --seconds")
    if has_small_cuts:
        say("\nOnly cuts of less than a batch fitted, so no save setting is lowered. Raise --seconds.")
    idle_mib = writers.idle_bytes / 2**20
    say(f"\nA writer takes {idle_mib:.0f} MiB idle, {writers.peak_bytes / 2**20:.0f} at its peak.")

    method = f"{store.location} on {date.today()}, with cuts of {start.calls} calls of {args.tokens} tokens"
    check_writable(out)
    with whole_file(out) as file:
        file.write(_profile_text(base, chosen, method).encode())
        out.resolve().touch(exist_ok=args.force)  # Another process may have made the file meanwhile.
    settings = ", ".join(f"{key} = {value}" for key, value in chosen.items())
    say(one_line(f"Wrote {settings} to {out}. To use it, set RL_CHECKPOINT_PROFILE={out.absolute()}"))
    if args.json:
        about = {"store": store.location, "out": str(out), "calls": start.calls, "tokens": args.tokens}
        memory = {"idle_bytes": writers.idle_bytes, "peak_bytes": writers.peak_bytes}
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


def _chosen(done: Sequence[Sweep], base: Profile, cores: int, *, has_small_cuts: bool) -> dict[str, int]:
    """Returns the settings to write.

    `has_small_cuts` says that the time budget allowed only cuts of fewer calls than one batch holds.
    """
    chosen = {sweep.setting: sweep.chosen.value for sweep in done if sweep.points and sweep.chosen.value}
    for sweep in done:
        # A result from small cuts is no reason to lower a setting that large cuts may need.
        if sweep.points and (sweep.at_limit or (has_small_cuts and sweep.limit < math.inf)):
            chosen[sweep.setting] = max(chosen[sweep.setting], settings_of(base)[sweep.setting])
    if "threads" in chosen:  # A thread limit was faster, so share the cores among the chosen writers.
        chosen["threads"] = max(1, cores // chosen.get("writers", 1))
    return chosen


def _profile_text(base: Profile, chosen: Mapping[str, int], method: str) -> str:
    """Returns the profile's TOML: the chosen settings, and the others that the base profile sets."""

    def lines(values: Mapping[str, Any]) -> list[str]:
        return [f"{key} = {json.dumps(value)}" for key, value in values.items()]

    measured = {"measured": True, **chosen}
    kept = {key: value for key, value in settings_of(base).items() if key in base.from_file - measured.keys()}
    text = [one_line(f"# Measured by `rl-checkpoint tune` at {method}."), *lines(measured)]
    if kept:
        text += ["", one_line(f"# Kept from the profile {base.name}."), *lines(kept)]
    return "".join(f"{line}\n" for line in text)
