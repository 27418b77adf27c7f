"""Reads a prompts file of any length. Its first bytes choose the reader, or for CSV its name."""

import bz2
import gzip
import io
import lzma
import pickle
import re
import zlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts import arrow_rows
from rl_checkpoint.generate.prompts.csv_rows import csv_rows
from rl_checkpoint.generate.prompts.json_rows import json_rows
from rl_checkpoint.generate.prompts.rows import Prompt, ReadOptions, RowReader
from rl_checkpoint.generate.prompts.values import MAX_ROW_CHARACTERS, BadRowError
from rl_checkpoint.generate.scratch import ScratchTable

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
_UNDECODED = re.compile("[\udc80-\udcff]")
"""What "surrogateescape" puts in the text for a byte that is not valid in the file's encoding."""


class PromptFile:
    """The prompts of a file, in order. The constructor reads them, and raises at the first bad row.

    The file is read once, into a table on disk. So memory does not grow with the file, the file may be a
    pipe, and an edit during a run cannot change prompts that were already checked.
    """

    def __init__(self, path: Path, options: ReadOptions, warn: Callable[[str], None]) -> None:
        self._table = ScratchTable()
        self.has_text = False
        """Whether any prompt needs a tokenizer."""
        reader = RowReader(options)
        digest = xxhash.xxh3_64()
        for where, row in _located_rows(path, options, warn):
            try:
                prompt = reader.prompt(row, where, len(self))
                self._add(prompt)
            except InvalidValueError as error:
                raise InvalidValueError(f"{where}: {error}") from None
            except RecursionError:
                raise InvalidValueError(f"{where}: nested too deeply") from None
            digest.update(prompt.digest().encode())
        if not len(self):
            raise InvalidValueError(f"{path} holds no prompts")
        self.digest = digest.hexdigest()
        for warning in reader.warnings(path):
            warn(warning)

    def _add(self, prompt: Prompt) -> None:
        self.has_text |= not isinstance(prompt.content, array) or bool(prompt.sampling.get("stop"))
        if not self._table.add(str(prompt.id), pickle.dumps(prompt)):
            earlier = self.of_call(prompt.call_ids(1)[0])
            hint = " (a prompt without an id gets its index)" if isinstance(earlier.id, int) else ""
            raise InvalidValueError(f"id {prompt.id!r} is already used at {earlier.where}{hint}")

    def find(self, call_id: str) -> Prompt | None:
        """The prompt that a call is a sample of, if the file has it."""
        stored = self._table.get(call_id.rpartition("/")[0])
        return None if stored is None else pickle.loads(stored)

    def of_call(self, call_id: str) -> Prompt:
        prompt = self.find(call_id)
        assert prompt is not None
        return prompt

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Prompt]:
        return map(pickle.loads, self._table.values())


def _located_rows(path: Path, options: ReadOptions, warn: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
    """Yields each row with its file and its place there."""
    try:
        for place, row in _rows(path, options, warn):
            yield f"{path}, {place}", row
    except BadRowError as error:
        raise InvalidValueError(f"{path}, {error}") from None
    except (InvalidValueError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        file = getattr(error, "filename", None) or path
        cause = getattr(error, "strerror", None) or error
        raise InvalidValueError(f"cannot read {file}: {cause}") from None


def _rows(path: Path, options: ReadOptions, warn: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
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
        lines = _numbered_lines(io.TextIOWrapper(file, options.encoding or "utf-8-sig", "surrogateescape"))
        delimiters = [
            _DELIMITERS[suffix] for suffix in map(str.lower, path.suffixes) if suffix in _DELIMITERS
        ]
        if delimiters and delimiters[-1] and not file.peek(2).startswith((b'{"', b"[{")):
            yield from csv_rows(lines, delimiters[-1], options, warn)
        else:
            yield from json_rows(lines)


def _by_start(file: io.BufferedReader, table: dict[bytes, Any]) -> Any:
    start = file.peek(32)
    return next((value for magic, value in table.items() if start.startswith(magic)), None)


def _numbered_lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. One that is longer than a row may be comes in several pieces."""
    number = 1
    name = text.encoding.upper().removesuffix("-SIG")
    advice = f"not {name} text. Save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            if "\0" in line:
                cause = "a zero byte means UTF-16 or binary data. Save it as UTF-8, or pass --encoding utf-16"
                raise BadRowError(f"line {number}", cause)
            if not line.isascii() and _UNDECODED.search(line):
                raise BadRowError(f"line {number}", advice)
            # Joined files have a byte order mark in the middle, and old Windows tools end one with Ctrl-Z.
            if kept := line.lstrip("\ufeff") if line != "\x1a" else "":
                yield number, kept
            number += line.endswith("\n")
    except UnicodeError:
        raise BadRowError(f"line {number} or later", advice) from None
