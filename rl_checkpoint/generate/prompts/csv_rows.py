"""Reads the rows of a CSV or TSV file, as spreadsheets save them. Every cell is text."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.rows import CONTENT_KEYS, SETTING_KEYS, ReadOptions
from rl_checkpoint.generate.prompts.values import MAX_ROW_CHARACTERS, TOO_LONG, BadRowError, Rows, Warn, show

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20


def csv_rows(lines: Iterator[str], delimiter: str, options: ReadOptions, warn: Warn) -> Rows:
    """Yields each row with its place in the file. `delimiter` applies unless the header shows another."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not (filled := [line for line in top if line.strip()]):
        return
    skipped = 0  # How many lines stand above the header.
    is_spaced = False
    if options.header:
        skipped, delimiter = _find_header(top, options.prompt_keys[:1] or CONTENT_KEYS, delimiter)
        if any(line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep=") for line in top[:skipped]):
            warn(f"skipping what stands above the header, which is line {skipped + 1}")
        # Spaces after a delimiter belong to the cell, unless the header has them too.
        later = next(csv.reader([top[skipped]], delimiter=delimiter))[1:]
        is_spaced = bool(later) and all(cell.startswith(" ") for cell in later)
    elif delimiter == "," and any(all(mark in line for line in filled) for mark in ";\t|"):
        raise InvalidValueError("its delimiter may not be a comma: add a header, which shows the delimiter")
    quote = '"' if options.quotes else None
    dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced, "quotechar": quote}
    names: list[str] = []
    header = None
    for place, cells in _cells(itertools.chain(top[skipped:], lines), skipped, dialect, warn):
        if not names:
            header = cells if options.header else None
            names = _column_names(place, header, options) if header else list(map(str, range(len(cells))))
        elif cells == header:
            warn("skipping each row that repeats the header")
        has_extra = len(cells) > len(names) and (
            not options.older_rules or "".join(cells[len(names) :]).strip()
        )
        # Without a header, a shorter row may show that the first one had an unquoted delimiter.
        if has_extra or (not header and len(cells) < len(names)):
            first = "under a header" if header else "after a first row"
            advice = f"a cell that holds {delimiter!r} must be in double quotes"
            raise BadRowError(f"{place}: {len(cells)} cells {first} of {len(names)}; {advice}")
        if cells != header:
            yield place, {name: cell or None for name, cell in itertools.zip_longest(names, cells) if name}


def _find_header(lines: list[str], prompt_keys: Sequence[str], usual: str) -> tuple[int, str]:
    """Returns the index and delimiter of the line that names the prompt's column, below a title at most."""
    wanted = {name.casefold() for key in prompt_keys for name in (key, key.partition(".")[0])}
    filled = {mark: [_filled_cells(line, mark) for line in lines] for mark in usual + _DELIMITERS}
    for at, (mark, rows) in itertools.product(range(len(lines)), filled.items()):
        is_below_a_title = all(len(row) < max(2, len(rows[at])) for row in rows[:at])
        if is_below_a_title and wanted & set(map(str.casefold, rows[at])):
            return at, mark
    first = max((next(filter(None, rows), []) for rows in filled.values()), key=len)
    raise InvalidValueError(
        f"no header names a column {' or '.join(prompt_keys)}; --prompt-key chooses another, and "
        f"--no-header numbers the columns from 0. The first row has {show(first, 400)}"
    )


def _filled_cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return list(filter(None, map(str.strip, cells)))
    return []


def _column_names(place: str, header: list[str], options: ReadOptions) -> list[str]:
    """Reads a column such as "Max new tokens" as "max_new_tokens", unless another has that very name."""
    known = [*options.prompt_keys, options.id_key or "id", *options.carry.values()]
    known += [*CONTENT_KEYS, *SETTING_KEYS]
    given = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    spaces = {} if options.older_rules else str.maketrans(" -", "__")
    spelling = {key.casefold().translate(spaces): key for key in reversed(known) if key not in given}
    names = [n if n in known else spelling.get(n.casefold().translate(spaces), n) for n in given]
    if repeated := [name for name in known if names.count(name) > 1]:
        raise BadRowError(f"{place}: the header has the column {repeated[0]!r} twice")
    return names


def _cells(lines: Iterator[str], skipped: int, dialect: dict[str, Any], warn: Warn) -> Rows:
    """Yields the cells of each row that is not blank, with the line on which the row begins."""

    def watched(line: str) -> str:
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRowError(f"{place}: {TOO_LONG}")
        # Spreadsheets quote the cells of a TSV file, and many programs do not.
        if dialect["delimiter"] == "\t" and dialect["quotechar"] and '\t"' in f"\t{line}":
            warn("double quotes around a cell are taken off; if they belong to the text, give --no-quotes")
        return line

    place = f"line {skipped + 1}"
    reader = csv.reader(map(watched, lines), strict=True, **dialect)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield place, cells
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        cause = "a quoted cell must end with a quote and double each one inside, or else give --no-quotes"
        raise BadRowError(f"{place}: not valid CSV ({error}): {cause}") from None
