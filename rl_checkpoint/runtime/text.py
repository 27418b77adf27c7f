"""Turns the bytes of a file that a user saved into text."""

import io
import json
import re

UNDECODED = re.compile("[\udc80-\udcff]")
"""Matches what stands in the text for a byte that is not valid in the file's encoding."""


def as_text(file: io.BufferedReader, encoding: str | None = None) -> io.TextIOWrapper:
    """The text in `encoding`, or else in UTF-8, UTF-16 or UTF-32. Every kind of line end becomes "\\n"."""
    return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
