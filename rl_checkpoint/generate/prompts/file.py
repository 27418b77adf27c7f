"""Opens a prompts file, chooses the reader for its format, and holds its prompts for a `generate` run."""

import bz2
import gzip
import io
import lzma
import pickle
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
from rl_checkpoint.generate.prompts.values import MAX_ROW_CHARACTERS, BadRowError, Rows, Warn, value_at
from rl_checkpoint.generate.scratch import ScratchTable

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: arrow_rows.pyarrow().CompressedInputStream(file, "zstd"),
}
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".json": "", ".jsonl": ""}


class PromptFile:
    """The prompts of a file, in order. The constructor reads them all, and raises at the first bad row.

    The file is read once, into a table on disk. So memory does not grow with the file, the file may be a
    pipe, and an edit during a run cannot change prompts that were already checked.
    """

    def __init__(self, path: Path, options: ReadOptions, warn: Warn) -> None:
        self._table = ScratchTable()
        self.has_text = False
        """Whether any prompt needs a tokenizer."""
        suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() in _DELIMITERS]
        delimiter = _DELIMITERS[suffixes[-1]] if suffixes else ""
        reader = RowReader(options, warn, is_csv=bool(delimiter))
        digest = xxhash.xxh3_64()
        for where, row in _located_rows(path, delimiter, options, warn):
            try:
                prompt = reader.prompt(row, where, len(self))
                self._add(prompt)
            except (InvalidValueError, RecursionError) as error:
                cause = "nested too deeply" if isinstance(error, RecursionError) else error
                raise InvalidValueError(f"{where}: {cause}") from None
            digest.update(prompt.digest().encode())
        if not len(self):
            raise InvalidValueError(f"{path} holds no prompts")
        self.digest = digest.hexdigest()
        reader.finish(path)

    def _add(self, prompt: Prompt) -> None:
        self.has_text |= not isinstance(prompt.content, array) or bool(prompt.sampling.get("stop"))
        if not self._table.add(str(prompt.id), pickle.dumps(prompt)):
            earlier = self.of_call(prompt.call_ids(1)[0])
            hint = " (a prompt without an id gets its index)" if isinstance(earlier.id, int) else ""
            raise InvalidValueError(f"id {prompt.id!r} is already used at {earlier.where}{hint}")

    def find(self, call_id: str) -> Prompt | None:
        """Returns the prompt that a call is a sample of, or None if the file lacks it."""
        stored = self._table.get(call_id.rpartition("/")[0])
        return None if stored is None else pickle.loads(stored)

    def of_call(self, call_id: str) -> Prompt:
        """Like `find`, for a call whose prompt is known to be in the file."""
        prompt = self.find(call_id)
        assert prompt is not None
        return prompt

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Prompt]:
        return map(pickle.loads, self._table.values())


def _located_rows(path: Path, delimiter: str, options: ReadOptions, warn: Warn) -> Rows:
    """Yields each row with its file and its place there, and names the file in every error."""
    try:
        for place, row in _rows(path, delimiter, options, warn):
            if options.rows_key is None:
                yield f"{path}, {place}", row
            elif isinstance(row, dict) and isinstance(items := value_at(row, options.rows_key), list):
                if others := sorted(row.keys() - {options.rows_key.partition(".")[0]}):
                    warn(f"ignoring these keys beside the rows of {path}: {', '.join(others)}")
                yield from ((f"{path}, {place} (item {n})", item) for n, item in enumerate(items, 1))
            else:
                raise BadRowError(f"{place}: has no list at {options.rows_key!r}, which --rows-key names")
    except BadRowError as error:
        raise InvalidValueError(f"{path}, {error}") from None
    except (InvalidValueError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        file = getattr(error, "filename", None) or path
        raise InvalidValueError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def _rows(path: Path, delimiter: str, options: ReadOptions, warn: Warn) -> Rows:
    if path.is_dir():
        yield from arrow_rows.arrow_rows(arrow_rows.dataset_batches(path), warn)
        return
    with path.open("rb") as stored:
        openers = [opener for magic, opener in _COMPRESSED.items() if stored.peek(8).startswith(magic)]
        file = io.BufferedReader(openers[0](stored)) if openers else stored
        start = file.peek(32)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InvalidValueError("it is a workbook or a zip archive: save it as CSV, or unpack it")
        if start.startswith(b"version https://git-lfs"):
            raise InvalidValueError("it is a Git LFS pointer: run `git lfs pull` to get the data")
        if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from arrow_rows.arrow_rows(arrow_rows.file_batches(file, start), warn)
        else:
            lines = _lines(io.TextIOWrapper(file, options.encoding or "UTF-8"))
            yield from csv_rows(lines, delimiter, options, warn) if delimiter else json_rows(lines)


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    """Yields each line. One that is longer than a row may be comes in several pieces."""
    number = 1
    advice = "Save it as UTF-8, or pass --encoding cp1252 or --encoding utf-16"
    try:
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            if "\0" in line:
                raise BadRowError(f"line {number}: a zero byte means UTF-16 or binary data. {advice}")
            # Joined files have a byte order mark in the middle, and old Windows tools end a file with Ctrl-Z.
            yield line.lstrip("\ufeff").removesuffix("\x1a")
            number += line.endswith("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # The decoder reads ahead of the current line.
            number += len(error.object[: error.start + 1].splitlines()) - 1
        raise BadRowError(
            f"line {number}: not {text.encoding} text, but perhaps UTF-16 or a code page. {advice}"
        ) from None
