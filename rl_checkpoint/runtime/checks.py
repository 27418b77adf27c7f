"""Checks of users' arguments that several entry points share, and helpers to quote values in errors.

A check returns the value in its plain Python type, or raises `InvalidTypeError` or `InvalidValueError`. Its
`what` argument is the name by which the error message refers to the value.
"""

import math
import numbers
import operator
import os
import reprlib
from collections.abc import Iterable
from typing import Any

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError

MAX_NAME_CHARS = 65_536
MAX_INTEGER = 2**62

_short = reprlib.Repr()
_short.maxstring = 1_100


def shown(value: object) -> str:
    """Returns a value as an error message quotes it: escaped, and of bounded length."""
    try:
        return _short.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return f"a huge {type(value).__name__}"


def first_few(values: Iterable[object]) -> str:
    """Quotes the first three values for an error message, and says how many more there are."""
    items = list(values)
    more = f" and {len(items) - 3} more" if len(items) > 3 else ""
    return ", ".join(map(shown, items[:3])) + more


def whole_number(what: str, value: Any, minimum: int = 0) -> int:
    """Checks an integer from `minimum` to 2**62. NumPy's integers are accepted, and booleans are not."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{what} must be an integer, not {shown(value)}") from None
    if not minimum <= number <= MAX_INTEGER:
        raise InvalidValueError(f"{what} must be at least {minimum} and at most 2**62, not {shown(number)}")
    return number


def seconds(what: str, value: object) -> float:
    """Checks a duration of zero or more seconds. None stands for no limit, and gives infinity."""
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{what} must be a number of seconds, not {shown(value)}")
    try:
        number = float(value)
    except OverflowError:
        raise InvalidValueError(f"{what} is too large: give None for no limit, not {shown(value)}") from None
    if not number >= 0:
        raise InvalidValueError(f"{what} must be zero or more seconds, not {value}")
    return number


def name(what: str, value: object) -> str:
    """Checks a string that is neither empty nor too long, such as a call id."""
    if not isinstance(value, str):
        raise InvalidTypeError(f"{what} must be a string, not {shown(value)}")
    if not 0 < len(value) <= MAX_NAME_CHARS:
        raise InvalidValueError(f"{what} must have 1 to {MAX_NAME_CHARS:,} characters, not {len(value):,}")
    # This turns a subclass of `str`, such as an enum member, into its plain text.
    return str.__str__(value)


def same_process(what: str, pid: int) -> None:
    """Refuses a forked child, whose copy of an object would write under the same keys as its parent's."""
    if os.getpid() != pid:
        raise InvalidValueError(
            f"{what} belongs to process {pid}, and this process is a fork of it: open a new one here"
        )


def call_ids(calls: Iterable[str]) -> list[str]:
    """Checks a `calls=` argument, and returns its ids in order, without repeats."""
    if isinstance(calls, str | bytes) or not isinstance(calls, Iterable):
        raise InvalidTypeError(f"calls must be a collection of call ids, not {shown(calls)}")
    ids = list(calls)
    if not (set(map(type, ids)) <= {str} and all(ids)):
        ids = [name("a call id", call_id) for call_id in ids]
    return list(dict.fromkeys(ids))
