"""The rows of a JSON file: `json` reads those that are one to a line, and ijson streams all others."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.values import (
    MAX_ROW_CHARACTERS,
    BadRowError,
    UniqueKeys,
    parse_json,
    too_long,
)

_BLANK = " \t\n\f\xa0\u200b\ufeff\x1a"
_PIECE = 2**14
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*+"|NaN|Infinity')
_CONSTANTS = {"NaN": "null", "Infinity": "1e999"}
"""Python writes these, NaN for a missing value, and ijson reads neither."""


def json_rows(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    for number, line in lines:
        if not (text := line.strip(_BLANK).removesuffix(",")):
            continue
        place = f"line {number}"
        if not text.startswith("["):
            if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
                raise too_long(place)
            try:
                row = parse_json(text)
            except json.JSONDecodeError as error:
                if error.pos < len(text) and not text.startswith("{", error.pos):
                    cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                    hint = "" if error.pos else " (the name of a CSV file must end in .csv or .tsv)"
                    raise BadRowError(place, f"not valid JSON: {cause}{hint}") from None
            except RecursionError:
                raise BadRowError(place, "nested too deeply") from None
            except ValueError as error:
                raise BadRowError(place, error) from None
            else:
                yield place, row
                continue
        yield from _streamed(itertools.chain([(number, line.lstrip(_BLANK))], lines), text.startswith("["))


def _streamed(lines: Iterator[tuple[int, str]], is_array: bool) -> Iterator[tuple[str, Any]]:
    """The items of one array, or else values that follow one another over any number of lines."""
    # The faster backends turn half of a character into "?", and refuse integers above 64 bits.
    from ijson import JSONError, ObjectBuilder, sendable_list
    from ijson.backends.python import basic_parse_coro

    events = sendable_list()
    parser = basic_parse_coro(events, multiple_values=not is_array)
    row = None
    place = ""
    depth = -1 if is_array else 0  # A row begins and ends at depth 0.
    items = 0
    length = 0
    try:
        for number, piece in _pieces(lines):
            fault = None
            try:
                parser.send(piece.encode()) if piece else parser.close()
            except (JSONError, ValueError) as error:
                fault = re.sub(r"( at \d+|( at)?: line 1 column.*)$", "", str(error))
            for event, value in events:
                depth -= event.startswith("end_")
                if depth >= 0 and row is None:
                    row = ObjectBuilder(map_type=UniqueKeys)
                    items += 1
                    length = 0
                    place = f"line {number} (item {items})" if is_array else f"line {number}"
                depth += event.startswith("start_")
                if row is not None:
                    _build(row, event, value, place)
                    if depth == 0:
                        yield place, row.value
                        row = None
            events.clear()
            at = place if row else f"line {number}"
            if fault:
                raise BadRowError(at, f"not valid JSON: {fault} at line {number}")
            if (length := length + len(piece)) > MAX_ROW_CHARACTERS + 2 * _PIECE:
                raise too_long(at)
    finally:
        with suppress(JSONError, ValueError):  # Left open, it would complain when it is collected.
            parser.close()


def _build(row: Any, event: str, value: Any, place: str) -> None:
    try:
        row.event(event, float(value) if isinstance(value, Decimal) else value)
    except InvalidValueError as error:
        raise BadRowError(place, error) from None


def _pieces(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Short pieces, so that few rows are in memory at once. An empty one marks the end."""
    last = 0
    for number, line in lines:
        if number != last and any(name in line for name in _CONSTANTS):
            line = _STRING_OR_CONSTANT.sub(lambda found: _CONSTANTS.get(found[0], found[0]), line)
        last = number
        for start in range(0, len(line), _PIECE):
            yield number, line[start : start + _PIECE]
    yield last, ""
