"""Reads the rows of a JSON file: objects that follow one another, or the items of one array.

A row may span lines, and a line may hold many rows. So each row is parsed from the text read so far, and if
that text ends inside the row, more is read and the row is parsed again.
"""

import json
import re
from collections.abc import Iterator

from rl_checkpoint.generate.prompts.values import JSON, MAX_ROW_CHARACTERS, TOO_LONG, BadRowError, Rows

_ROW_START = re.compile(r"[^\s,\u200b]|\Z")
_LONGEST_TOKEN = 16
"""An error this near the end of the text may only mean that a token such as `-Infinity` is cut in two."""


def json_rows(lines: Iterator[str]) -> Rows:
    """Yields each row with its place in the file. Memory holds little more than the current row or line."""
    text = ""
    start = end = 0  # Where in `text` the last row began and ended.
    rows = 0
    line = 1
    brackets = ""  # The outer array's brackets so far: "", "[" or "[]".
    while found := _ROW_START.search(text, end):
        line += text.count("\n", start, found.start())
        start, end = found.span()
        place = f"line {line} (item {rows + 1})" if brackets == "[" else f"line {line}"
        if (found[0] == "[" and not brackets and not rows) or (found[0] == "]" and brackets == "["):
            brackets += found[0]
            continue
        if found[0] and brackets == "[]":
            raise BadRowError(f"{place}: not valid JSON: more follows the end of the array")
        try:
            row, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
            if is_cut and len(text) - start > MAX_ROW_CHARACTERS:
                raise BadRowError(f"{place}: {TOO_LONG}") from None
            if is_cut and (more := _read(lines, len(text) - start)):
                text = text[start:] + more
                start = end = 0
                continue
            if not found[0] and brackets != "[":  # The file ends between two rows.
                return
            line += text.count("\n", start, error.pos)
            rest = text[error.pos : error.pos + 20]
            cause = f"{error.msg.removesuffix(' at')} at {rest!r} in line {line}" if rest else "cut short"
            hint = " (the name of a CSV file must end in .csv or .tsv)" if found[0].isalpha() else ""
            raise BadRowError(f"{place}: not valid JSON: {cause}{hint}") from None
        except (ValueError, RecursionError) as error:
            cause = "nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise BadRowError(f"{place}: {cause}") from None
        if end - start > MAX_ROW_CHARACTERS:
            raise BadRowError(f"{place}: {TOO_LONG}")
        rows += 1
        yield place, row


def _read(lines: Iterator[str], characters: int) -> str:
    """Reads more than `characters`, so that the text doubles and a long row is parsed only a few times."""
    parts = []
    while characters >= 0 and (line := next(lines, "")):
        parts.append(line)
        characters -= len(line)
    return "".join(parts)
