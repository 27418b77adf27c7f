"""`rl-checkpoint show`: prints a checkpoint's calls, which are its generations, or the trainer's state.

Nothing is printed until every call is read, because reading starts again if a running job replaces the
checkpoint. Until then the rows wait in a temporary file.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterable
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from rl_checkpoint.cli.inspect import values
from rl_checkpoint.cli.inspect.packed_calls import PackedCalls, pack_entries
from rl_checkpoint.cli.inspect.steps import as_restored, read_step, warn_of_samples
from rl_checkpoint.cli.inspect.values import dumps, escaped, jsonable
from rl_checkpoint.cli.terminal import require
from rl_checkpoint.engines.model_facts import text_after
from rl_checkpoint.errors import DamagedError, InvalidValueError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.read.prefixes import StoredCall, calls_in
from rl_checkpoint.runtime import checks
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import StoreReader, open_reader

_TOKENIZER_FILE = "tokenizer.json"
_SPOOL_BYTES = 64 << 20
_LINE = "{:<8} {:>8} {:>8} {:>9} {:>11} {:>9}  {:<8} {}"


class _TokenDecoder:
    """Turns token ids into text. It reads `tokenizer.json` itself, since transformers would load torch."""

    def __init__(self, name: str) -> None:
        require("transformers", "tokenizers", "huggingface_hub")
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(_tokenizer_path(name))
        except Exception as error:  # tokenizers raises no narrower type.
            raise InvalidValueError(f"cannot load {_TOKENIZER_FILE} of {name}: {error}") from None

    def __call__(self, token_ids: list[int]) -> str:
        """Keeps special tokens, and writes `<id N>` for an id that the tokenizer lacks and would drop."""
        runs = groupby(token_ids, lambda token: self._tokenizer.id_to_token(token) is not None)
        return "".join(
            self._tokenizer.decode(list(run), skip_special_tokens=False)
            if is_known
            else "".join(f"<id {token}>" for token in run)
            for is_known, run in runs
        )


def _tokenizer_path(name: str) -> str:
    path = Path(name)
    if path.exists() or name.startswith(("/", ".")):
        return str(path if path.is_file() else path / _TOKENIZER_FILE)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, _TOKENIZER_FILE)
    return cached if isinstance(cached, str) else hf_hub_download(name, _TOKENIZER_FILE)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that only `show` has."""
    # With nargs="?", Python 3.11 would refuse a call that comes after a flag.
    call = parser.add_argument(
        "call",
        metavar="[CALL]",
        help="a call's id, to print all of that call (default: a line for each call)",
    )
    call.required = False
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="also print text, decoded by this tokenizer, a Hugging Face name or path (default: no text)",
    )
    parser.add_argument(
        "--state",
        nargs="*",
        metavar="ENTRY",
        help="print the trainer's state in place of the calls: these entries, or all if none is named "
        "(default: the calls)",
    )
    parser.add_argument(
        "--policy-version",
        type=int,
        metavar="N",
        help="count staleness from this policy version (default: the newest in the checkpoint)",
    )


def run(args: argparse.Namespace) -> int:
    """Prints the calls or the state, and returns the exit status. Damage raises after the printing."""
    if args.policy_version is not None:
        checks.whole_number("--policy-version", args.policy_version)
    reader = open_reader(args.store, args.sink)
    if args.state is not None:
        return _show_state(reader, args.step, args.state, as_json=args.json)
    decoder = None if args.tokenizer is None else _TokenDecoder(args.tokenizer)
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES, "w+") as spool:
        summary = read_step(
            reader, args.step, lambda manifest: _gather(reader, manifest, args, decoder, spool)
        )
        spool.seek(0)
        rows = (_with_staleness(json.loads(line), summary["policy_version"]) for line in spool)
        (_print_json if args.json else _print_text)(summary, rows)
    if damaged := summary["statuses"].get("damaged"):
        raise DamagedError(
            f"calls of step {summary['step']} are damaged: {damaged:,}. verify names the files"
        )
    return 0


def _gather(
    reader: StoreReader,
    manifest: Manifest,
    args: argparse.Namespace,
    decoder: _TokenDecoder | None,
    spool: IO[str],
) -> dict[str, Any]:
    """Writes a JSON line to `spool` for each call to be shown, and returns the summary of them all."""
    manifest = as_restored(reader, manifest)
    table = manifest.table
    packed = PackedCalls(reader, manifest)
    if args.call not in table.rows:
        warn_of_samples(reader, manifest)
    if args.call is not None and args.call not in table.rows and args.call not in packed:
        raise InvalidValueError(f"step {manifest.step} has no call {checks.shown(args.call)}")
    # Without --policy-version, even one call's staleness needs the newest version among all calls.
    if args.call is not None and args.policy_version is not None:
        table = table.only({args.call})
    spool.seek(0)
    spool.truncate()
    statuses = Counter[str]()
    has_damage = False
    newest = packed.newest_version
    for call in chain(calls_in(reader.checked_tokens_of(manifest), table), packed.read(args.call)):
        has_damage |= call.status == "damaged"
        if call.prefix and len(call.prefix.token_ids):
            newest = max(newest or 0, int(call.prefix.policy_versions[-1]))
        if args.call in (None, call.call_id):
            statuses[call.status] += 1
            details = {} if args.call is None else values.content_fields(call)
            spool.write(f"{dumps(_row(call, decoder) | details)}\n")
    if has_damage:  # What looks like damage may be a running job that has deleted this checkpoint.
        reader.check_still_kept(manifest.number)
    return {
        "store": jsonable(reader.store.location),
        "step": manifest.step,
        "policy_version": newest if args.policy_version is None else args.policy_version,
        "statuses": dict(statuses),
    }


def _row(call: StoredCall, decoder: _TokenDecoder | None) -> dict[str, Any]:
    prefix = call.prefix
    versions: Any = prefix.policy_versions[prefix.loss_mask] if prefix else []
    row = values.summary_fields(call) | {
        "prompt_tokens": len(prefix.prompt_ids) if prefix else 0,
        "tokens": len(prefix.token_ids) if prefix else 0,
        "generated": len(versions),
        "oldest_version": int(versions[0]) if len(versions) else None,
        "newest_version": int(versions[-1]) if len(versions) else None,
    }
    if decoder:
        row["prompt_text"] = prefix and jsonable(decoder(prefix.prompt_ids.tolist()))
        row["text"] = prefix and jsonable(
            text_after(decoder, prefix.prompt_ids.tolist(), prefix.token_ids.tolist())
        )
    return row


def _with_staleness(row: dict[str, Any], version: int) -> dict[str, Any]:
    return row | {"staleness": None if row["oldest_version"] is None else version - row["oldest_version"]}


def _print_json(summary: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    """Prints one JSON object a call at a time, so that the calls need not fit into memory."""
    print(dumps(summary)[:-1], '"calls": [', sep=", ", end="")
    for at, row in enumerate(rows):
        print("," if at else "", dumps(row), sep="\n", end="")
    print("]}")


def _print_text(summary: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    counts = ", ".join(f"{count:,} {status}" for status, count in summary["statuses"].items()) or "no calls"
    version = summary["policy_version"]
    since = "" if version is None else f"; staleness counts from policy version {version}"
    print(f"step {summary['step']}: {counts}{since}")
    print(_LINE.format("status", "prompt", "tokens", "generated", "versions", "staleness", "finish", "call"))
    for row in rows:
        versions = dict.fromkeys(row[name] for name in ("oldest_version", "newest_version"))
        line = _LINE.format(
            row["status"],
            *(f"{row[name]:,}" for name in ("prompt_tokens", "tokens", "generated")),
            "-".join(map(str, versions)) if row["generated"] else "-",
            row["staleness"] if row["generated"] else "-",
            row["finish_reason"] or "-",
            row["call_id"],
        )
        print(escaped(line))
        for name in ("reason", "problem", "prompt_text", "text"):
            if row.get(name) is not None:
                print(f"  {name}: {escaped(row[name])}")
        if row.get("token_ids") is not None:
            shapes = {name: f"{info['dtype']}{info['shape']}" for name, info in row["columns"].items()}
            for name in ("max_new_tokens", *values.MAPS, *values.ARRAYS, "columns"):
                print(f"  {name}: {dumps(shapes if name == 'columns' else row[name])}")


def _show_state(reader: StoreReader, step: int | None, entries: list[str], *, as_json: bool) -> int:
    """Prints these entries of the trainer's state, or all but a gateway's packs if none is named."""

    def read(manifest: Manifest) -> tuple[int, dict[str, Any]]:
        if unknown := [entry for entry in entries if entry not in manifest.state]:
            known = checks.first_few(manifest.state) or "none"
            raise InvalidValueError(
                f"step {manifest.step} has no entry {checks.first_few(unknown)}; it has {known}"
            )
        found: dict[str, Any] = {}
        pack_names = set(pack_entries(manifest))
        # Entries are loaded one at a time, since the weights may fill the memory.
        for entry in entries or [entry for entry in manifest.state if entry not in pack_names]:
            found |= _described(
                state.load(reader.store.state, {entry: manifest.state[entry]}, reader.deadline.clock)
            )
        return manifest.step, found

    step, found = read_step(reader, step, read)
    if as_json:
        print(dumps(jsonable({"store": reader.store.location, "step": step, "state": found})))
    else:
        print(f"step {step}: {len(found)} state {'entry' if len(found) == 1 else 'entries'}")
        for entry, value in found.items():
            print(f"{escaped(entry)}: {dumps(jsonable(value))}")
    return 0


def _described(value: Any) -> Any:
    """Returns plain data as it is, a tensor or array as its type and shape, and all else as its `repr`."""
    if isinstance(value, dict):
        return {
            key if isinstance(key, str | int) else repr(key): _described(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, np.generic):
        return _described(value.item())
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    return f"<{value.dtype} {list(value.shape)}>" if hasattr(value, "shape") else f"<{value!r}>"
