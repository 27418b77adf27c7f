"""The parsing and checking of single values, which the readers of all formats share."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

from rl_checkpoint.errors import InvalidValueError

Rows = Iterator[tuple[str, Any]]
"""What each reader yields: a row's place in the file, such as "line 3", and the row."""
Warn = Callable[[str], None]
_NOT_FINITE = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}
MAX_ROW_CHARACTERS = 8_000_000
TOO_LONG = f"the row is too long; the limit is {MAX_ROW_CHARACTERS:,} characters"
_GROUPED = r"[1-9]\d{0,2}([GROUP]\d{2,3}){0,9}[GROUP]\d{3}([POINT]\d{1,40})?"
_NUMBER = rf"[+-]?({_GROUPED}|\d{{1,40}}([POINT]\d{{1,40}})?(e[+-]?\d\d?)?)"
"""A number as spreadsheets write it. GROUP stands for the thousands' mark, and POINT for the decimal one."""


class BadRowError(InvalidValueError):
    """A fault in a prompts file. The message starts with its place, such as "line 3"."""


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise InvalidValueError(f"the key {repeated!r} appears twice")
    return fields


JSON = json.JSONDecoder(object_pairs_hook=_without_repeated_keys, parse_constant=_NOT_FINITE.get)
"""Refuses a repeated key, of which `json.loads` would drop one value, and reads NaN as null."""


def present(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields without those that are null or NaN, which tables hold for keys that a row lacks."""
    # NaN is the only value that differs from itself.
    return {key: value for key, value in fields.items() if value is not None and value == value}


def nested(name: str, value: Any, kind: type) -> Any:
    """Returns a value of type `kind`, list or dict. CSV files and many datasets hold those as JSON text."""
    if isinstance(value, str):
        try:
            value = JSON.decode(value)
        except json.JSONDecodeError:
            raise InvalidValueError(f"{name} is text that is not valid JSON: {show(value)}") from None
    if not isinstance(value, kind):
        noun = "a list" if kind is list else "an object"
        raise InvalidValueError(f"{name} must be {noun}, not {show(value)}")
    return value


def numbers_in(text: str) -> list[int | float]:
    """Returns each number that the text may mean: first with a decimal point, then with a decimal comma."""
    numbers = []
    for point, group in ((".", r",\s'\u2019"), (",", r".\s'\u2019")):
        if re.fullmatch(_NUMBER.replace("POINT", point).replace("GROUP", group), text.strip().lower()):
            numbers.append(Fraction(re.sub(f"[{group}]", "", text).replace(",", ".")))
    return [int(number) if number.denominator == 1 else float(number) for number in dict.fromkeys(numbers)]


def whole(value: Any, least: int, below: int, rule: str) -> int:
    """Returns an integer in the range, or raises `rule`. 8.0 passes, as pandas writes a column with gaps."""
    exact = type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)
    if not exact or not least <= value < below:
        raise InvalidValueError(f"{rule}, not {show(value)}")
    return int(value)


def show(value: Any, longest: int = 80) -> str:
    """Returns the value as JSON, shortened for an error message."""
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def children(value: Any) -> dict[str, Any]:
    """Returns an object's values by key, or a list's by index. Either may be given as JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):
            value = JSON.decode(value)
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def value_at(row: Any, path: str) -> Any:
    """Returns the value at a key, or at a path such as `turns.0`. Returns None if there is none."""
    if isinstance(row, dict) and path in row:
        return row[path]
    for part in path.split("."):
        row = children(row).get(part)
    return row
