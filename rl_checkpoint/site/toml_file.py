"""Reads a profile's TOML file, and names the cause if it cannot."""

import re
import tomllib
from pathlib import Path
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import checks

_MAX_CHARACTERS = 2**20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        # Every valid key and value is ASCII, so a byte that is not UTF-8 can only be accepted in a comment.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InvalidValueError(f"cannot read the profile {path}: {error.strerror}") from None
    if len(text) > _MAX_CHARACTERS:
        raise InvalidValueError(f"{path} is too large to be a profile")
    if "\0" in text:
        raise InvalidValueError(f"{path} holds zero bytes, as UTF-16 text does: save it as UTF-8")
    try:
        return tomllib.loads(f"{text}\n")
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("Cannot overwrite a value", "a key is set twice")
        if place := re.search(r"at line (\d+)", cause):
            line = text.split("\n")[int(place[1]) - 1]
            cause += f": {checks.shown(line)}"
            if not line.partition("#")[0].isascii():
                cause += "; type it again in ASCII, with straight quotes and plain spaces"
        raise InvalidValueError(f"{path} is not valid TOML: {cause}") from None
