"""The rows of a CSV file, as spreadsheets save them."""

import csv
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.rows import CONTENT_KEYS, MESSAGES_AS_TEXT, SETTING_KEYS, ReadOptions
from rl_checkpoint.generate.prompts.values import MAX_ROW_CHARACTERS, BadRowError, parse_json, show, too_long

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20
_JSON_COLUMNS = ("max_new_tokens", "add_generation_prompt", "continue_final_message")


def csv_rows(
    lines: Iterator[tuple[int, str]], usual: str, options: ReadOptions, warn: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    """`usual` is the delimiter to take if the header has one column, and so shows none."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    prompt_keys = options.prompt_keys[:1] or CONTENT_KEYS
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not top:
        return
    at, delimiter = _find_header([line for _, line in top], prompt_keys, usual)
    if any(line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep=") for _, line in top[:at]):
        warn(f"skipping what stands above the header, which is line {top[at][0]}")
    # Spaces after a delimiter belong to the cell, unless the header has them too.
    later = next(csv.reader([top[at][1]], delimiter=delimiter))[1:]
    spaced = bool(later) and all(cell.startswith(" ") for cell in later)
    dialect = {
        "delimiter": delimiter,
        "skipinitialspace": spaced,
        "quotechar": '"' if options.quotes else None,
    }
    rows = _cells(itertools.chain(top[at:], lines), dialect, warn)
    place, header = next(rows)
    known = [
        *options.prompt_keys,
        options.id_key or "id",
        *options.carry.values(),
        *CONTENT_KEYS,
        *SETTING_KEYS,
    ]
    names = _names(header, known)
    if repeated := [name for name in known if names.count(name) > 1]:
        raise BadRowError(place, f"the header has the column {repeated[0]!r} twice")
    advice = f"a cell that holds {delimiter!r} must be in double quotes"
    for place, cells in rows:
        if cells == header:
            warn("skipping each row that repeats the header")
        if cells == header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[len(names) :])):
            raise BadRowError(place, f"{len(cells)} cells under a header of {len(names)}; {advice}")
        if len(cells) > len(names):
            warn(f"skipping empty cells past the last column; {advice}")
        row: dict[str, Any] = dict.fromkeys(filter(None, names))
        for column, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            row[name or f"column {column}"] = (
                _prompt(cell, place) if name in prompt_keys else _value(name, cell)
            )
        yield place, row


def _find_header(lines: list[str], prompt_keys: Sequence[str], usual: str) -> tuple[int, str]:
    """The header names the prompt's column, and shows the delimiter. Only a title may stand above it."""
    wanted = {key.casefold() for key in prompt_keys}
    filled = {mark: [_filled_cells(line, mark) for line in lines] for mark in usual + _DELIMITERS}
    for at in range(len(lines)):
        for mark, rows in filled.items():
            is_below_a_title = all(len(row) < max(2, len(rows[at])) for row in rows[:at])
            if is_below_a_title and wanted & set(map(str.casefold, rows[at])):
                return at, mark
    first = max((next(filter(None, rows), []) for rows in filled.values()), key=len)
    raise InvalidValueError(
        f"no header names a column {' or '.join(prompt_keys)}; --prompt-key chooses another. "
        f"The first row has {show(first, 400)}"
    )


def _filled_cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return list(filter(None, map(str.strip, cells)))
    return []


def _names(header: list[str], known: list[str]) -> list[str]:
    """A column called "Prompt" is the column "prompt", unless there is one of that very name."""
    given = [cell.strip() for cell in header]
    spelling = {key.casefold(): key for key in reversed(known) if key not in given}
    return [name if name in known else spelling.get(name.casefold(), name) for name in given]


def _cells(
    lines: Iterator[tuple[int, str]], dialect: dict[str, Any], warn: Callable[[str], None]
) -> Iterator[tuple[str, list[str]]]:
    first = 0  # The line on which the current row begins.
    length = 0

    def counted() -> Iterator[str]:
        nonlocal first, length
        for number, line in lines:
            first = first or number
            length += len(line)
            if length > MAX_ROW_CHARACTERS:
                raise too_long(f"line {first}")
            # Spreadsheets quote the cells of a TSV file, and many programs do not.
            if dialect["delimiter"] == "\t" and dialect["quotechar"] and '\t"' in f"\t{line}":
                warn(
                    "double quotes around a cell are taken off; if they belong to the text, give --no-quotes"
                )
            yield line

    try:
        for cells in csv.reader(counted(), strict=True, **dialect):
            yield f"line {first}", cells
            first = 0
            length = 0
    except csv.Error as error:
        cause = "a quoted cell must end with a quote and double each one inside, or else give --no-quotes"
        raise BadRowError(f"line {first}", f"not valid CSV ({error}): {cause}") from None


def _prompt(cell: str, place: str) -> Any:
    """A cell has no type, so one that is a JSON list of messages is taken for that."""
    if cell.startswith("[{'") and MESSAGES_AS_TEXT.match(cell):
        raise BadRowError(
            place, "the messages are in Python's notation: write them with json.dumps, or use Parquet"
        )
    if MESSAGES_AS_TEXT.match(cell):
        with suppress(ValueError, RecursionError):
            return parse_json(cell)
    return cell or None


def _value(name: str, cell: str) -> Any:
    if name in _JSON_COLUMNS:
        with suppress(ValueError):
            return json.loads(cell.strip().lower() or "null")
    return cell or None
