"""`rl-checkpoint export`: writes a checkpoint's calls to a file, which appears whole or not at all."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from rl_checkpoint.cli.inspect import values
from rl_checkpoint.cli.inspect.packed_calls import PackedCalls
from rl_checkpoint.cli.inspect.steps import as_restored, read_step, warn_of_samples
from rl_checkpoint.cli.inspect.values import dumps, escaped, jsonable
from rl_checkpoint.cli.terminal import require
from rl_checkpoint.errors import DamagedError, InvalidValueError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.read.prefixes import StoredCall, calls_in
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.output import check_writable, whole_file
from rl_checkpoint.sinks.base import abilities_of
from rl_checkpoint.store.reader import StoreReader, open_reader

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".pq": "parquet"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that only `export` has."""
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="the local file to write; one that exists is replaced (required)",
    )
    parser.add_argument(
        "--format", choices=["jsonl", "parquet"], help="the file's format (default: by the suffix of --out)"
    )
    parser.add_argument(
        "--salvage",
        action="store_true",
        help="export what remains of damaged calls, marked as damaged (default: write nothing)",
    )


def run(args: argparse.Namespace) -> int:
    """Writes the file, and returns the exit status."""
    reader = open_reader(args.store, args.sink)
    out = Path(args.out).expanduser()
    kind = args.format or _FORMATS.get(out.suffix.lower())
    if kind is None:
        raise InvalidValueError(
            f"cannot tell the format of {out}: end it in .jsonl or .parquet, or give --format"
        )
    write = _write_jsonl
    if kind == "parquet":
        require("parquet", "pyarrow")
        from rl_checkpoint.cli.inspect import parquet

        write = parquet.write
    _check_target(reader, out)

    def export(manifest: Manifest) -> tuple[int, Counter[str]]:
        statuses = Counter[str]()
        with whole_file(out) as file:
            write(file, manifest.step, _calls(reader, manifest, args.salvage, statuses))
        warn_of_samples(reader, manifest)
        return manifest.step, statuses

    step, statuses = read_step(reader, args.step, export)
    if statuses["damaged"]:
        print(f"rl-checkpoint: warning: calls marked as damaged: {statuses['damaged']:,}", file=sys.stderr)
    if args.json:
        fields = {"step": step, "out": str(out), "format": kind, "calls": statuses.total()}
        print(dumps(jsonable({"store": reader.store.location, **fields, "statuses": dict(statuses)})))
    else:
        print(escaped(f"Wrote {statuses.total():,} calls of step {step} to {out}."))
    return 0


def _calls(
    reader: StoreReader, manifest: Manifest, salvage: bool, statuses: Counter[str]
) -> Iterator[StoredCall]:
    """Yields the calls to export, and counts them in `statuses`. Damage raises, unless `salvage` is set."""
    manifest = as_restored(reader, manifest)
    packed = PackedCalls(reader, manifest, skips_damage=salvage)
    for call in chain(calls_in(reader.checked_tokens_of(manifest), manifest.table), packed.read()):
        if call.status == "damaged" and not salvage:
            raise DamagedError(
                f"call {checks.shown(call.call_id)} of step {manifest.step} is damaged: {call.problem}. "
                "Nothing was written. verify names all damage, and --salvage exports what remains"
            )
        statuses[call.status] += 1
        yield call
    if statuses["damaged"]:  # What looks like damage may be a running job that has deleted this checkpoint.
        reader.check_still_kept(manifest.number)


def _write_jsonl(file: BinaryIO, step: int, calls: Iterable[StoredCall]) -> None:
    for call in calls:
        file.write(
            f"{dumps({'step': step} | values.summary_fields(call) | values.content_fields(call))}\n".encode()
        )


def _check_target(reader: StoreReader, out: Path) -> None:
    """Refuses an `--out` inside the store or its sink. Links are followed, since any path may be one."""
    store = reader.store
    target = Path(os.path.realpath(out))
    if not target.parent.is_dir():
        raise InvalidValueError(f"cannot write {out}: --out takes a local file in a folder that exists")
    folders = [
        folder.location
        for folder in (store.root, store.manifests, store.state, store.ids, store.batch_folder)
    ]
    outside = reader.outside and abilities_of(reader.outside).location
    guarded = [folder for folder in (*folders, outside) if folder and os.path.isdir(folder)]
    named_folder = Path(os.path.realpath(out.parent))
    for parent in {*target.parents, named_folder, *named_folder.parents}:
        if any(os.path.samefile(parent, folder) for folder in guarded):
            raise InvalidValueError(f"cannot write {out}: it lies inside the store or its sink")
    check_writable(out)
