"""`rl-checkpoint show`: a checkpoint's calls. It prints once all are read, since it may start again."""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterable
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

from rl_checkpoint.cli.inspect import values
from rl_checkpoint.cli.inspect.packed_calls import PackedCalls
from rl_checkpoint.cli.inspect.restart import as_restored
from rl_checkpoint.cli.inspect.samples import warn_of_samples
from rl_checkpoint.cli.inspect.steps import read_step, show_state
from rl_checkpoint.cli.inspect.values import dumps, inert, plain
from rl_checkpoint.cli.terminal import require
from rl_checkpoint.engines.model_facts import text_after
from rl_checkpoint.errors import DamagedError, InvalidValueError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.read.windows import StoredCall, calls_in
from rl_checkpoint.runtime import checks
from rl_checkpoint.store.reader import Reader, open_reader

_FILE = "tokenizer.json"
_SPOOL_BYTES = 64 << 20
_LINE = "{:<8} {:>8} {:>8} {:>9} {:>11} {:>9}  {:<8} {}"


class Decoder:
    """Turns token ids into text. It reads `tokenizer.json` itself, as transformers would load torch."""

    def __init__(self, name: str) -> None:
        require("transformers", "tokenizers", "huggingface_hub")
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(_find(name))
        except Exception as error:  # tokenizers raises no narrower type.
            raise InvalidValueError(f"cannot load {_FILE} of {name}: {error}") from None

    def __call__(self, token_ids: list[int]) -> str:
        """With special tokens, and with a mark for each id that the tokenizer lacks and would drop."""
        runs = groupby(token_ids, lambda token: self._tokenizer.id_to_token(token) is not None)
        return "".join(
            self._tokenizer.decode(list(run), skip_special_tokens=False)
            if is_known
            else "".join(f"<id {token}>" for token in run)
            for is_known, run in runs
        )


def _find(name: str) -> str:
    path = Path(name)
    if path.exists() or name.startswith(("/", ".")):
        return str(path if path.is_file() else path / _FILE)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, _FILE)
    return cached if isinstance(cached, str) else hf_hub_download(name, _FILE)


def add_flags(parser: argparse.ArgumentParser) -> None:
    # With nargs="?", Python 3.11 would refuse a call that comes after a flag.
    parser.add_argument("call", metavar="[CALL]", help="a call's id, to see all of it").required = False
    parser.add_argument("--tokenizer", metavar="NAME", help="decode with this Hugging Face name or folder")
    parser.add_argument(
        "--state",
        nargs="*",
        metavar="ENTRY",
        help="print these entries of the trainer's state, or all, and no call",
    )
    parser.add_argument(
        "--policy-version",
        type=int,
        metavar="N",
        help="count staleness from this version (default: the newest in the checkpoint)",
    )


def run(args: argparse.Namespace) -> int:
    if args.policy_version is not None:
        checks.whole_number("--policy-version", args.policy_version)
    reader = open_reader(args.store, args.sink)
    if args.state is not None:
        return show_state(reader, args.step, args.state, as_json=args.json)
    decoder = None if args.tokenizer is None else Decoder(args.tokenizer)
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES, "w+") as spool:
        head = read_step(reader, args.step, lambda manifest: _gather(reader, manifest, args, decoder, spool))
        spool.seek(0)
        rows = (_with_staleness(json.loads(line), head["policy_version"]) for line in spool)
        (_print_json if args.json else _print_text)(head, rows)
    if damaged := head["statuses"].get("damaged"):
        raise DamagedError(f"calls of step {head['step']} are damaged: {damaged:,}. verify names the files")
    return 0


def _gather(
    reader: Reader, manifest: Manifest, args: argparse.Namespace, decoder: Decoder | None, spool: IO[str]
) -> dict[str, Any]:
    """Writes a row for each call that is to be shown, and returns what is said of them all."""
    manifest = as_restored(reader, manifest)
    table, packed = manifest.table, PackedCalls(reader, manifest)
    if args.call not in table.rows:
        warn_of_samples(reader, manifest)
    if args.call is not None and args.call not in table.rows and args.call not in packed:
        raise InvalidValueError(f"step {manifest.step} has no call {checks.shown(args.call)}")
    if args.call is not None and args.policy_version is not None:
        table = table.only({args.call})
    spool.seek(0)
    spool.truncate()
    statuses, is_hurt = Counter[str](), False
    newest = packed.newest_version
    for call in chain(calls_in(reader.checked_tokens_of(manifest), table), packed.read(args.call)):
        is_hurt |= call.status == "damaged"
        if call.prefix and len(call.prefix.token_ids):
            newest = max(newest or 0, int(call.prefix.policy_versions[-1]))
        if args.call in (None, call.call_id):
            statuses[call.status] += 1
            details = {} if args.call is None else values.contents(call)
            spool.write(f"{dumps(_row(call, decoder) | details)}\n")
    if is_hurt:
        reader.check_still_kept(manifest.number)
    return {
        "store": plain(reader.store.location),
        "step": manifest.step,
        "policy_version": newest if args.policy_version is None else args.policy_version,
        "statuses": dict(statuses),
    }


def _row(call: StoredCall, decoder: Decoder | None) -> dict[str, Any]:
    prefix = call.prefix
    versions: Any = prefix.policy_versions[prefix.loss_mask] if prefix else []
    row = values.facts(call) | {
        "prompt_tokens": len(prefix.prompt_ids) if prefix else 0,
        "tokens": len(prefix.token_ids) if prefix else 0,
        "generated": len(versions),
        "oldest_version": int(versions[0]) if len(versions) else None,
        "newest_version": int(versions[-1]) if len(versions) else None,
    }
    if decoder:
        row["prompt_text"] = prefix and plain(decoder(prefix.prompt_ids.tolist()))
        row["text"] = prefix and plain(
            text_after(decoder, prefix.prompt_ids.tolist(), prefix.token_ids.tolist())
        )
    return row


def _with_staleness(row: dict[str, Any], version: int) -> dict[str, Any]:
    return row | {"staleness": None if row["oldest_version"] is None else version - row["oldest_version"]}


def _print_json(head: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    print(dumps(head)[:-1], '"calls": [', sep=", ", end="")
    for at, row in enumerate(rows):
        print("," if at else "", dumps(row), sep="\n", end="")
    print("]}")


def _print_text(head: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    counts = ", ".join(f"{count:,} {status}" for status, count in head["statuses"].items()) or "no calls"
    version = head["policy_version"]
    since = "" if version is None else f"; staleness counts from policy version {version}"
    print(f"step {head['step']}: {counts}{since}")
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
        print(inert(line))
        for name in ("reason", "problem", "prompt_text", "text"):
            if row.get(name) is not None:
                print(f"  {name}: {inert(row[name])}")
        if row.get("token_ids") is not None:
            shapes = {name: f"{info['dtype']}{info['shape']}" for name, info in row["columns"].items()}
            for name in ("max_new_tokens", *values.MAPS, *values.ARRAYS, "columns"):
                print(f"  {name}: {dumps(shapes if name == 'columns' else row[name])}")
