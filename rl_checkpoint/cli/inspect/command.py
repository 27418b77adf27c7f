"""Registers the commands that look inside a store, and implements `ls`, `verify` and `gc`.

A store holds a checkpoint for each kept training step. A checkpoint's *manifest* lists its calls, which are
its generations, and its files. The tokens lie in batches in a *sink*, which is usually inside the store.
These commands may run beside a job that is writing to the store.
"""

import argparse
from collections.abc import Callable
from typing import Any

from rl_checkpoint.cli.inspect import export, history, show
from rl_checkpoint.cli.inspect.packed_calls import PackedCalls, pack_entries
from rl_checkpoint.cli.inspect.steps import SampleFileChecker, damage_after
from rl_checkpoint.cli.inspect.values import date, dumps, escaped, jsonable
from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import statuses
from rl_checkpoint.sinks.base import abilities_of
from rl_checkpoint.store import garbage
from rl_checkpoint.store.leftovers import find_leftovers
from rl_checkpoint.store.reader import KeptSteps, ReplacedError, StoreReader, open_reader
from rl_checkpoint.store.verify import StoreVerdict, verify_store

_CANNOT_TELL = 3
_COUNTS = ("calls", "saved", "behind", "failed", "tokens", "batches")


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds the six commands and their flags to the parser."""

    def add(name: str, run: Callable[[argparse.Namespace], int], text: str, step: str | None) -> Any:
        """Adds a command with the common flags. `step` describes the default of `--step`, if it has one."""
        parser = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        parser.set_defaults(run=run)
        parser.add_argument(
            "store", metavar="STORE", help="the run's store: a directory, or a URL such as s3://bucket/prefix"
        )
        if step:
            parser.add_argument(
                "--step",
                type=int,
                metavar="N",
                help=f"read only the checkpoint of this step (default: {step})",
            )
        parser.add_argument(
            "--sink",
            metavar="LOCATION",
            help="the directory or URL of the tokens, if the job gave a sink= (default: inside STORE)",
        )
        parser.add_argument("--json", action="store_true", help="print one JSON object (default: text)")
        return parser

    add("ls", ls, "list a store's checkpoints", "all")
    show.add_flags(
        add("show", show.run, "show a checkpoint's calls (generations), or one of them", "the newest")
    )
    history.add_flags(add("history", history.run, "tell what each restart kept and lost", None))
    exits = f"0 if whole, 1 if damaged, 2 if it is no store, {_CANNOT_TELL} if it cannot tell"
    add("verify", verify, f"check a store for damage; the status is {exits}", "all").set_defaults(
        failure=_CANNOT_TELL
    )
    export.add_flags(
        add("export", export.run, "write a checkpoint's calls as JSONL or Parquet", "the newest")
    )
    add(
        "gc", gc, "find files that no checkpoint needs; this is safe beside a running job", None
    ).add_argument("--delete", action="store_true", help="delete those files (default: only list them)")


def ls(args: argparse.Namespace) -> int:
    """Prints a line for each kept checkpoint. A damaged manifest raises after the others are printed."""
    reader = open_reader(args.store, args.sink)
    rows, damage = reader.retrying(lambda kept: _listing(reader, kept, args.step))
    if args.json:
        print(dumps(jsonable({"store": reader.store.location, "steps": rows, "damage": damage})))
    elif rows:
        print(f"{'step':>8}  {'time (UTC)':<19}", *(f"{name:>10}" for name in _COUNTS), " state")
        for row in rows:
            notes = [", ".join(row["state"]) or "-"]
            notes += ["(tokens in an outside sink)"] if row["external"] else []
            notes += [f"(sink error: {row['error']})"] if row["error"] else []
            counts = (f"{row[name]:>10,}" for name in _COUNTS)
            print(f"{row['step']:>8}  {date(row['time']):<19}", *counts, "", escaped(" ".join(notes)))
    elif not damage:
        print("No checkpoint yet.")
    if damage:
        raise DamagedError("; ".join(damage))
    return 0


def _listing(
    reader: StoreReader, kept: KeptSteps, step: int | None
) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns a summary of each checkpoint that can be read, and the error of each that cannot."""
    rows = []
    damage = [str(kept.error)] if kept.error else []
    for number in reader.chosen(kept, step):
        try:
            rows.append(_summary(reader, reader.manifest(kept, number)))
        except DamagedError as error:
            # A manifest that a running job has deleted since the listing is no damage.
            if kept.steps[number] in reader.steps().values():
                damage.append(str(error))
    if kept.steps and not (rows or damage):
        raise ReplacedError  # Every listed checkpoint was replaced, so the reader lists them again.
    return rows, damage


def _summary(reader: StoreReader, manifest: Manifest) -> dict[str, Any]:
    table = manifest.table
    packed = PackedCalls(reader, manifest)
    counts = statuses(table)
    pack_names = set(pack_entries(manifest))
    return {
        "step": manifest.step,
        "manifest": manifest.number,
        "time": manifest.time,
        "calls": len(table.call_ids) + packed.calls,
        **counts | {"saved": counts["saved"] + packed.calls},
        "tokens": int(table.tokens.sum()) + packed.tokens,
        "batches": len(table.keys),
        "state": [name for name in manifest.state if name not in pack_names],
        "external": manifest.external,
        "error": table.error,
    }


def verify(args: argparse.Namespace) -> int:
    """Reads all that the kept checkpoints need, and prints the damage. Returns 1 if there is any, else 0."""
    reader = open_reader(args.store, args.sink)
    samples = SampleFileChecker(reader)
    found = verify_store(
        reader, args.step, lambda step: [*samples.damage_to(step), *damage_after(reader, step)]
    )
    whole = not found.files and all(finding.whole for finding in found.steps)
    if args.json:
        print(dumps(jsonable({"store": reader.store.location, "whole": whole, **_verdict_fields(found)})))
    else:
        _print_verdict(found, whole)
    return 0 if whole else 1


def _verdict_fields(found: StoreVerdict) -> dict[str, Any]:
    return {
        "files": [{"path": path, "problem": problem} for path, problem in found.files.items()],
        "steps": [
            {
                "step": finding.step,
                "whole": finding.whole,
                "restores": finding.restores,
                "files": list(finding.files),
                "calls": [{"call_id": call_id, "problem": why} for call_id, why in finding.calls.items()],
            }
            for finding in found.steps
        ],
        "replaced": found.replaced,
    }


def _print_verdict(found: StoreVerdict, whole: bool) -> None:
    for finding in found.steps:
        losses = (
            "with losses in these calls" if finding.calls else "without some finished samples or later tokens"
        )
        verdict = f"restores, {losses}" if finding.restores else "does not restore"
        print(f"step {finding.step}: {'whole' if finding.whole else f'damaged; it {verdict}'}")
        for call_id, problem in finding.calls.items():
            print(escaped(f"  call {call_id}: {problem}"))
    for step in found.replaced:
        print(f"step {step}: replaced by a running job before it was read")
    for path, problem in found.files.items():
        print(escaped(f"file {path}: {problem}"))
    if whole:
        print("Whole." if found.steps else "Whole, with no checkpoint yet.")
    else:
        steps = ", ".join(str(finding.step) for finding in found.steps if finding.whole)
        print(f"Damaged. Of the steps checked, these still restore whole: {steps or 'none'}")


def gc(args: argparse.Namespace) -> int:
    """Lists the files that no checkpoint needs, and deletes them if `--delete` is given."""
    reader = open_reader(args.store, args.sink)
    plan = find_leftovers(reader)
    if args.delete and (errors := garbage.collect(plan.garbage, reader.deadline)):
        raise StorageError(f"all else was deleted, but: {'; '.join(map(str, errors))}")
    found = _paths(plan.garbage)
    unjudged = _paths(plan.unjudged)
    notes = [f"Files that could not be judged: {len(unjudged):,}; {plan.why}."] if unjudged else []
    if plan.unseen_sink:
        notes.append(
            "The sink outside the store was not looked at: name it with --sink. Each save sweeps it."
        )
    if args.json:
        fields = {"deleted": args.delete, "garbage": found, "unjudged": unjudged, "notes": notes}
        print(dumps(jsonable({"store": reader.store.location, **fields})))
        return 0
    verb = "Deleted" if args.delete else "Dry run. With --delete, it would delete"
    for line in [*found, f"{verb} {len(found):,} {'file' if len(found) == 1 else 'files'}.", *notes]:
        print(escaped(line))
    return 0


def _paths(piles: list[garbage.GarbageFiles]) -> list[str]:
    """Returns the path of each file. A write that never finished is given as a glob pattern."""
    return [
        f"{abilities_of(pile.sink).location}/{name}"
        for pile in piles
        for name in (*pile.names, *(f".{name}.*.tmp" for name in pile.unfinished))
    ]
