"""`rl-checkpoint tune`: measures the save path on the user's storage, and writes a profile."""

import argparse
import json
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from rl_checkpoint.cli.output import check_writable, whole_file
from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.cli.tune.sweeps import CALLS, MIN_REPEATS, Sweep, fitting_calls, sweeps
from rl_checkpoint.cli.tune.trials import Trial, Writers, scratch_in
from rl_checkpoint.errors import CheckpointError, InvalidValueError, StorageError
from rl_checkpoint.runtime import checks
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site.profile import Profile, load_profile, settings_of, site_of, usable_cores

_MOST_WRITERS = 16
_HIGH_NOISE = 0.2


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
    add("store", metavar="STORE", help="a directory or s3://bucket/prefix; it need not exist")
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
    began, base = time.monotonic(), load_profile(args.profile)
    cores = min(base.cores, usable_cores())
    max_writers = min(2 * cores, _MOST_WRITERS) if args.max_writers is None else args.max_writers
    out = (args.out or Path(f"{site_of() or 'site'}.toml")).expanduser()
    _check_flags(args, max_writers)
    _check_out(out, force=args.force)
    store = open_folder(args.store)
    if not store.durable:
        raise InvalidValueError(f"{args.store} is no storage to measure: give a directory or an s3:// URL")
    store.exists()  # An unreachable server fails here, where an interrupt still acts at once.

    def say(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    start = Trial(replace(base.config, stream_every=None), args.calls or CALLS[-1], args.tokens)
    say(f"Tuning {one_line(store.location)} for up to {args.seconds:g} s, on {cores} cores.")
    done, deadline = [], began + args.seconds
    with _signals_deferred() as check, scratch_in(store) as scratch, closing(Writers(scratch, check)) as pool:
        if args.calls is None:
            start = replace(start, calls=fitting_calls(pool, start, deadline))
        say(f"In each cut, a writer saves {start.calls:,} calls of {start.tokens:,} new tokens.")
        for sweep in sweeps(pool, start, cores=cores, max_writers=max_writers, deadline=deadline):
            done.append(sweep)
            say(_table(sweep))
    shrunk = args.calls is None and start.calls < min(base.config.batch_size, CALLS[-1])
    if not (chosen := _chosen(done, base, cores, shrunk=shrunk)):
        raise CheckpointError(f"{args.seconds:g} s was too short to measure anything: raise --seconds")
    if shrunk:
        say("\nOnly cuts of less than a batch fitted, so no save setting is lowered. Raise --seconds.")
    say(
        f"\nA writer takes {pool.idle_bytes / 2**20:.0f} MiB idle, {pool.peak_bytes / 2**20:.0f} at its peak."
    )

    method = f"{store.location} on {date.today()}, with cuts of {start.calls} calls of {args.tokens} tokens"
    _write(out, _profile_text(base, chosen, method), force=args.force)
    settings = ", ".join(f"{key} = {value}" for key, value in chosen.items())
    say(one_line(f"Wrote {settings} to {out}. To use it, set RL_CHECKPOINT_PROFILE={out.absolute()}"))
    if args.json:
        about = {"store": store.location, "out": str(out), "calls": start.calls, "tokens": args.tokens}
        memory = {"idle_bytes": pool.idle_bytes, "peak_bytes": pool.peak_bytes}
        found = {"chosen": chosen, "sweeps": {sweep.setting: _as_json(sweep) for sweep in done}}
        print(json.dumps(about | {"seconds": time.monotonic() - began, "writer_memory": memory} | found))
    return 0


def _check_flags(args: argparse.Namespace, max_writers: int) -> None:
    if not 0 < args.seconds < math.inf:
        raise InvalidValueError(f"--seconds must be finite and above zero, not {args.seconds:g}")
    for flag, number in (("--calls", args.calls), ("--tokens", args.tokens), ("--max-writers", max_writers)):
        if number is not None:
            checks.whole_number(flag, number, minimum=1)


def _check_out(out: Path, *, force: bool) -> None:
    """Fails before the work is done, and makes nothing."""
    if out.exists() and not out.is_file():
        raise InvalidValueError(f"cannot write {out}: it exists and is not a regular file")
    if out.exists() and not force:
        raise InvalidValueError(f"{out} exists: give another --out, or --force to replace it")
    folder = next(parent for parent in out.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise StorageError(f"cannot write {out}: {folder} is not a directory that may be written to")


@contextmanager
def _signals_deferred() -> Iterator[Callable[[], None]]:
    """A signal acts only where the function given is called, so that none can break off the clean-up."""
    received: list[int] = []

    def check() -> None:
        if received:
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

    earlier = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield check
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    check()


def _chosen(done: Sequence[Sweep], base: Profile, cores: int, *, shrunk: bool) -> dict[str, int]:
    chosen = {sweep.setting: sweep.chosen.value for sweep in done if sweep.points and sweep.chosen.value}
    for sweep in done:
        # What suits small cuts is no reason to lower a setting for large ones.
        if sweep.points and (sweep.at_limit or (shrunk and sweep.limit < math.inf)):
            chosen[sweep.setting] = max(chosen[sweep.setting], settings_of(base)[sweep.setting])
    if "threads" in chosen:  # Pinning won. The cores are shared among the writers that were chosen.
        chosen["threads"] = max(1, cores // chosen.get("writers", 1))
    return chosen


def _table(sweep: Sweep) -> str:
    if not sweep.points:
        return f"\n{sweep.setting}: not measured, as {MIN_REPEATS} rounds did not fit. Raise --seconds."
    rounds = len(sweep.points[0].rates)
    lines = [
        f"\n{sweep.setting:<14}{'tokens/s':>14}{'noise':>14}   (median of {rounds}, all writers together)"
    ]
    for point in sweep.points:
        notes = {
            "chosen": point is sweep.chosen,
            "best": point is sweep.best,
            "slower": point in sweep.slower,
        }
        marks = ", ".join(note for note, holds in notes.items() if holds)
        lines.append(f"{point.value or 'unpinned':>14}{point.rate:>14,.0f}{point.noise:>14,.0f}   {marks}")
    lines.append(_verdict(sweep))
    if max(sweep.chosen.noise, sweep.best.noise) > _HIGH_NOISE * sweep.best.rate:
        lines.append("The noise is high: raise --seconds, or use a quieter node.")
    return "\n".join(map(str.rstrip, lines))


def _verdict(sweep: Sweep) -> str:
    if sweep.setting == "threads":
        free, pinned = sweep.points
        ratio = f"{pinned.rate / free.rate:.2f} times" if free.rate else "more than"
        within = "" if free.slower_than(pinned) or pinned.slower_than(free) else ", which is within noise"
        return f"With matrix products beside each cut, pinning gives {ratio} the throughput{within}."
    if sweep.at_limit:
        return f"Cuts this small cannot use more than {sweep.chosen.value}, so a higher setting is kept."
    if sweep.chosen is sweep.points[-1]:
        return f"Throughput has not levelled off at {sweep.chosen.value}, the most that was tried."
    slower = f", and is slower at {', '.join(str(p.value) for p in sweep.slower)}" if sweep.slower else ""
    return f"Throughput levels off at {sweep.chosen.value}{slower}."


def _as_json(sweep: Sweep) -> dict[str, Any] | None:
    if not sweep.points:
        return None
    return {
        "chosen": sweep.chosen.value,
        "at_limit": sweep.at_limit,
        "best": sweep.best.value,
        "slower": [point.value for point in sweep.slower],
        "points": [
            {"value": p.value, "tokens_per_second": p.rate, "noise": p.noise, "repeats": p.rates}
            for p in sweep.points
        ],
    }


def _profile_text(base: Profile, chosen: Mapping[str, int], method: str) -> str:
    def lines(values: Mapping[str, Any]) -> list[str]:
        return [f"{key} = {json.dumps(value)}" for key, value in values.items()]

    measured = {"measured": True, **chosen}
    kept = {key: value for key, value in settings_of(base).items() if key in base.from_file - measured.keys()}
    text = [one_line(f"# Measured by `rl-checkpoint tune` at {method}."), *lines(measured)]
    if kept:
        text += ["", one_line(f"# Kept from the profile {base.name}."), *lines(kept)]
    return "".join(f"{line}\n" for line in text)


def _write(out: Path, text: str, *, force: bool) -> None:
    check_writable(out)
    with whole_file(out) as file:
        file.write(text.encode())
        out.resolve().touch(exist_ok=force)  # It may have appeared meanwhile.
