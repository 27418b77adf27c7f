"""What the readers of every format share: the errors of a row, and the checks of its values."""

import json
import math
from typing import Any

from rl_checkpoint.errors import InvalidValueError

MAX_ROW_CHARACTERS = 8_000_000


class BadRowError(InvalidValueError):
    """A fault at a place in the file, such as "line 3"."""

    def __init__(self, place: str, cause: object) -> None:
        super().__init__(f"{place}: {cause}")


def too_long(place: str) -> BadRowError:
    return BadRowError(place, f"the row is too long; the limit is {MAX_ROW_CHARACTERS:,} characters")


class UniqueKeys(dict[str, Any]):
    """A JSON object that refuses a repeated key, of which a plain dict would drop one value."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise InvalidValueError(f"the key {key!r} appears twice")
        super().__setitem__(key, value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = UniqueKeys()
    for key, value in pairs:
        unique[key] = value
    return dict(unique)


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)


parse_json = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant).decode


def present(fields: dict[str, Any]) -> dict[str, Any]:
    """Leaves out null and NaN, which tables hold for the keys that a row lacks."""
    return {
        key: value
        for key, value in fields.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def nested(name: str, value: Any, kind: type) -> Any:
    """A list or an object. CSV files and many datasets hold one as JSON text."""
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except (json.JSONDecodeError, RecursionError):
            raise InvalidValueError(f"{name} is text that is not valid JSON: {show(value)}") from None
    if not isinstance(value, kind):
        noun = "a list" if kind is list else "an object"
        raise InvalidValueError(f"{name} must be {noun}, not {show(value)}")
    return value


def whole(value: Any, least: int, below: int, rule: str) -> int:
    """Checks an integer. It accepts 8.0 for 8, since pandas writes a column with gaps as floats."""
    exact = type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)
    if not exact or not least <= value < below:
        raise InvalidValueError(f"{rule}, not {show(value)}")
    return int(value)


def show(value: Any, longest: int = 80) -> str:
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= longest else f"{text[: longest - 3]}..."
