"""Chooses the reader for a prompts file: by its first bytes, or for CSV by its name."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rl_checkpoint.cli.generate.prompts import arrow_rows
from rl_checkpoint.cli.generate.prompts.csv_rows import csv_rows
from rl_checkpoint.cli.generate.prompts.json_rows import json_rows
from rl_checkpoint.cli.generate.prompts.lines import BadRowError, numbered_lines
from rl_checkpoint.cli.generate.prompts.rows import Choices
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime.text import as_text

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: arrow_rows.pyarrow().CompressedInputStream(file, "zstd"),
}
_TABLES = {
    b"PAR1": arrow_rows.parquet_batches,
    b"ARROW1": arrow_rows.feather_batches,
    b"\xff\xff\xff\xff": arrow_rows.stream_batches,
}
_UNREADABLE = {
    b"PK\x03\x04": "it is a workbook or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "it is an Excel workbook: save it as CSV",
    b"version https://git-lfs": "it is a Git LFS pointer: run `git lfs pull` to get the data",
}
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".json": "", ".jsonl": ""}


def rows_of(
    path: Path, encoding: str | None, choices: Choices, warn: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    """Yields each row with its file and its place there."""
    try:
        for place, row in _rows(path, encoding, choices, warn):
            yield f"{path}, {place}", row
    except BadRowError as error:
        raise InvalidValueError(f"{path}, {error}") from None
    except (InvalidValueError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        file, cause = getattr(error, "filename", None) or path, getattr(error, "strerror", None) or error
        raise InvalidValueError(f"cannot read {file}: {cause}") from None


def _rows(
    path: Path, encoding: str | None, choices: Choices, warn: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    if path.is_dir():
        yield from arrow_rows.arrow_rows(arrow_rows.dataset_batches(path), warn)
        return
    with path.open("rb") as stored:
        decompress = _by_start(stored, _COMPRESSED)
        file = io.BufferedReader(decompress(stored)) if decompress else stored
        if cause := _by_start(file, _UNREADABLE):
            raise InvalidValueError(cause)
        if batches := _by_start(file, _TABLES):
            yield from arrow_rows.arrow_rows(batches(file), warn)
            return
        lines = numbered_lines(as_text(file, encoding))
        delimiters = [
            _DELIMITERS[suffix] for suffix in map(str.lower, path.suffixes) if suffix in _DELIMITERS
        ]
        if delimiters and delimiters[-1] and not file.peek(2).startswith((b'{"', b"[{")):
            yield from csv_rows(lines, delimiters[-1], choices, warn)
        else:
            yield from json_rows(lines)


def _by_start(file: io.BufferedReader, table: dict[bytes, Any]) -> Any:
    start = file.peek(32)
    return next((value for magic, value in table.items() if start.startswith(magic)), None)
