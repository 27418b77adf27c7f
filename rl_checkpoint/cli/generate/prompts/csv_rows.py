"""The rows of a CSV file, as spreadsheets save them."""

import csv
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from rl_checkpoint.cli.generate.prompts.lines import BadRowError, too_long
from rl_checkpoint.cli.generate.prompts.rows import CONTENT_KEYS, SETTING_KEYS, Choices
from rl_checkpoint.cli.generate.prompts.values import MAX_ROW_CHARACTERS, show
from rl_checkpoint.errors import InvalidValueError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20
_JSON_COLUMNS = ("max_new_tokens", "add_generation_prompt", "continue_final_message")


def csv_rows(
    lines: Iterator[tuple[int, str]], usual: str, choices: Choices, warn: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    """`usual` is the delimiter to take if the header has one column, and so shows none."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    prompt_keys = choices.prompt_keys[:1] or CONTENT_KEYS
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not top:
        return
    at, delimiter = _find_header([line for _, line in top], prompt_keys, usual)
    if any(line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep=") for _, line in top[:at]):
        warn(f"skipping what stands above the header, which is line {top[at][0]}")
    spaced = f"{delimiter} " in top[at][1]
    rows = _cells(itertools.chain(top[at:], lines), delimiter, spaced)
    place, header = next(rows)
    known = [*choices.prompt_keys, choices.id_key or "id", *choices.carry.values()]
    names = _names(header, [*known, *CONTENT_KEYS, *SETTING_KEYS])
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise BadRowError(place, f"the header has the column {repeated[0]!r} twice")
    for place, cells in rows:
        if cells == header:
            warn("skipping each row that repeats the header")
        if cells == header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[len(names) :])):
            cause = f"{len(cells)} cells under a header of {len(names)}"
            raise BadRowError(place, f"{cause}; a cell that holds {delimiter!r} must be in double quotes")
        row: dict[str, Any] = dict.fromkeys(filter(None, names))
        for column, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            row[name or f"column {column}"] = _value(name, cell)
        yield place, row


def _find_header(lines: list[str], prompt_keys: Sequence[str], usual: str) -> tuple[int, str]:
    """The header is the first line that names the prompt's column, and it shows the delimiter."""
    wanted = {key.casefold() for key in prompt_keys}
    splits = [(at, mark) for at, line in enumerate(lines) for mark in usual + _DELIMITERS if line.strip()]
    widest: list[str] = []
    for at, mark in splits:
        with suppress(csv.Error):
            cells = [
                cell.strip() for cell in next(csv.reader([lines[at]], delimiter=mark, skipinitialspace=True))
            ]
            if wanted & set(map(str.casefold, cells)):
                return at, mark
            if at == splits[0][0]:
                widest = max(widest, cells, key=len)
    raise InvalidValueError(
        f"no header names a column {' or '.join(prompt_keys)}; --prompt-key chooses another. "
        f"The first row has {show(widest, 400)}"
    )


def _names(header: list[str], known: list[str]) -> list[str]:
    """A column called "Prompt" is the column "prompt", unless there is one of that very name."""
    given = [cell.strip() for cell in header]
    spelling = {key.casefold(): key for key in reversed(known) if key not in given}
    return [name if name in known else spelling.get(name.casefold(), name) for name in given]


def _cells(lines: Iterator[tuple[int, str]], delimiter: str, spaced: bool) -> Iterator[tuple[str, list[str]]]:
    first, length = 0, 0

    def counted() -> Iterator[str]:
        nonlocal first, length
        for number, line in lines:
            first, length = first or number, length + len(line)
            if length > MAX_ROW_CHARACTERS:
                raise too_long(f"line {first}")
            yield line

    try:
        for cells in csv.reader(counted(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            yield f"line {first}", cells
            first, length = 0, 0
    except csv.Error as error:
        cause = "a cell that starts with a double quote must end with one, and double each one inside"
        raise BadRowError(f"line {first}", f"not valid CSV ({error}): {cause}") from None


def _value(name: str, cell: str) -> Any:
    if name in _JSON_COLUMNS:
        with suppress(ValueError):
            return json.loads(cell.strip().lower() or "null")
    return cell or None
