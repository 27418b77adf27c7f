"""Reads a text file a line at a time, and names the line at which it is not text."""

import io
from collections.abc import Iterator

from rl_checkpoint.cli.generate.prompts.values import MAX_ROW_CHARACTERS
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime.text import UNDECODED


class BadRowError(InvalidValueError):
    """A fault at a place in the file, such as "line 3"."""

    def __init__(self, place: str, cause: object) -> None:
        super().__init__(f"{place}: {cause}")


def too_long(place: str) -> BadRowError:
    return BadRowError(place, f"the row is too long; the limit is {MAX_ROW_CHARACTERS:,} characters")


def numbered_lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. One that is longer than a row may be comes in several pieces."""
    number = 1
    name = text.encoding.upper().removesuffix("-SIG")
    advice = f"not {name} text. Save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            if "\0" in line:
                raise BadRowError(
                    f"line {number}", "holds a zero byte: the file is binary, or mixes encodings"
                )
            if not line.isascii() and UNDECODED.search(line):
                raise BadRowError(f"line {number}", advice)
            # Joined files have a byte order mark in the middle, and old Windows tools end one with Ctrl-Z.
            if kept := line.lstrip("\ufeff") if line != "\x1a" else "":
                yield number, kept
            number += line.endswith("\n")
    except UnicodeError:
        raise BadRowError(f"line {number} or later", advice) from None
