"""Reads a TOML file whose keys and values are ASCII, in any encoding that an editor may have saved.

Only comments can hold other characters. So it is safe to treat a character that looks like a space or a quote
as one, and bytes from a legacy code page cannot change a value.
"""

import re
import tomllib
from pathlib import Path
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.text import as_text

_MAX_CHARACTERS = 2**20
# A byte that is not UTF-8 is decoded as \udcXX. Those listed here are Windows-1252's spaces and quotes.
_LOOKALIKES = {
    "[\ufeff\u200b-\u200f\u2060\x1a]": "",
    r"[^\S\t]|\udca0": " ",
    "[\u201c\u201d\u201e\udc84\udc93\udc94]": '"',
    "[\u2018\u2019\udc91\udc92]": "'",
    "[\ud800-\udfff]": "\ufffd",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    # Unicode's own line ends count only in a file that uses no others, so that a comment may hold one.
    has_unicode_ends = "\n" not in text and text.endswith(("\u2028", "\x85"))
    lines = [_plain(line) for line in (text.splitlines() if has_unicode_ends else text.split("\n"))]
    try:
        return tomllib.loads("".join(f"{line}\n" for line in lines))
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("Cannot overwrite a value", "a key is set twice")
        place = re.search(r"at line (\d+)", cause)
        line = f": {checks.shown(lines[int(place[1]) - 1].strip())}" if place else ""
        raise InvalidValueError(f"{path} is not valid TOML: {cause}{line}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            text = as_text(file).read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InvalidValueError(f"cannot read the profile {path}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if len(text) > _MAX_CHARACTERS:
        raise InvalidValueError(f"{path} is too large to be a profile")
    if "\0" in text:
        raise InvalidValueError(f"{path} is not text in one encoding: save it as UTF-8")
    return text


def _plain(line: str) -> str:
    for pattern, plain in _LOOKALIKES.items():
        line = re.sub(pattern, plain, line)
    return line
