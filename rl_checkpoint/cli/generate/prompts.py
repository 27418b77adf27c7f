"""Reads a prompts file, as JSON lines or a JSON array, in the forms that editors and exporters save."""

import json
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from rl_checkpoint.errors import InvalidValueError

MAX_RECORD_CHARACTERS = 8_000_000

_CONTENT_KEYS = ("prompt", "messages", "prompt_ids")
_KEYS = {*_CONTENT_KEYS, "id", "max_new_tokens"}
# What may stand between records. Concatenated files have a byte order mark in the middle, and old
# Windows tools end a file with Ctrl-Z.
_GAP = re.compile(r"[\s\ufeff\u200b\x1a]*")


@dataclass(frozen=True, slots=True)
class Prompt:
    """One record of the file."""

    where: str
    """The record's file and line, for error messages."""
    id: str | int
    content: "str | list[dict[str, Any]] | array[int]"
    """Plain text, chat messages or token ids."""
    max_new_tokens: int | None
    sampling: dict[str, Any] = field(default_factory=dict)
    """Fields of `Sampling` that the row sets for itself."""
    carried: dict[str, Any] = field(default_factory=dict)
    """Fields to copy into the output, as JSON values. They are no part of `digest`."""

    def digest(self) -> str:
        """Returns a hash of the record's content, which the file's formatting and encoding do not affect."""
        content = self.content.tolist() if isinstance(self.content, array) else self.content
        return xxhash.xxh3_64_hexdigest(
            json.dumps([self.id, content, self.max_new_tokens], sort_keys=True).encode()
        )


def read_prompts(path: Path) -> tuple[list[Prompt], list[str]]:
    """Returns every prompt, and the keys that were ignored. The first bad record raises, naming its line."""
    prompts: dict[str, Prompt] = {}
    ignored: set[str] = set()
    for place, record in _Records(path, _read_text(path)):
        where = f"{path}, {place}"
        try:
            prompt = _prompt(record, where, default_id=len(prompts))
        except InvalidValueError as error:
            raise InvalidValueError(f"{where}: {error}") from None
        if (earlier := prompts.setdefault(str(prompt.id), prompt)) is not prompt:
            hint = " (a prompt without an id gets its index)" if isinstance(earlier.id, int) else ""
            raise InvalidValueError(f"{where}: id {prompt.id!r} is already used at {earlier.where}{hint}")
        ignored |= record.keys() - _KEYS
    if not prompts:
        raise InvalidValueError(f"{path} holds no prompts")
    return list(prompts.values()), sorted(ignored)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        return _unix_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _unix_lines(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise InvalidValueError(f"{path}, line {line}: not {name} text; save the file as UTF-8") from None


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Records:
    """The top-level JSON values of a text, or the items of its one array, each with its first line."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text
        self._at = 0
        self._line = 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        self._move(0)
        if not self._take("["):
            while self._at < len(self._text):
                place = f"line {self._line}"
                yield place, self._value(place)
                self._take(",")
            return
        item = 0
        while not self._take("]"):
            item += 1
            place = f"line {self._line} (item {item})"
            yield place, self._value(place)
            if not self._take(",") and not self._text.startswith("]", self._at):
                raise self._error(place, "expected ',' or ']' after this item")
        if self._at < len(self._text):
            raise self._error(f"line {self._line}", "there is more after the end of the array")

    def _value(self, place: str) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise self._error(place, f"not valid JSON: {cause}") from None
        except RecursionError:
            raise self._error(place, "nested too deeply") from None
        except ValueError as error:
            raise self._error(place, str(error)) from None
        if (size := end - self._at) > MAX_RECORD_CHARACTERS:
            raise self._error(place, f"{size:,} characters long; the limit is {MAX_RECORD_CHARACTERS:,}")
        self._move(end)
        return value

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._move(self._at + 1)
        return found

    def _move(self, to: int) -> None:
        gap = _GAP.match(self._text, to)
        assert gap is not None
        self._line += self._text.count("\n", self._at, gap.end())
        self._at = gap.end()

    def _error(self, place: str, cause: str) -> InvalidValueError:
        return InvalidValueError(f"{self._path}, {place}: {cause}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key. Drops nulls, which table exporters write for the keys that a row lacks."""
    seen: set[str] = set()
    for key, _ in pairs:
        if key in seen:
            raise ValueError(f"the key {key!r} appears twice")
        seen.add(key)
    return {key: value for key, value in pairs if value is not None}


def _prompt(record: Any, where: str, default_id: int) -> Prompt:
    if not isinstance(record, dict):
        raise InvalidValueError(f'expected an object such as {{"prompt": "..."}}, not {_show(record)}')
    given = [key for key in _CONTENT_KEYS if key in record]
    if len(given) != 1:
        found = _show(given or list(record))
        raise InvalidValueError(f"needs exactly one of prompt, messages and prompt_ids; it has {found}")
    name = record.get("id", default_id)
    if not (isinstance(name, str) and name):
        name = _whole(name, -(2**63), 2**64, "id must be a string that is not empty, or an integer")
    limit = record.get("max_new_tokens")
    if limit is not None:
        limit = _whole(limit, 1, 2**32, "max_new_tokens must be an integer of at least 1")
    content = _content(given[0], record[given[0]])
    try:
        json.dumps([name, None if isinstance(content, array) else content], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidValueError("holds a \\u escape that is only half of a character") from None
    return Prompt(where, name, content, limit)


def _content(key: str, value: Any) -> "str | list[dict[str, Any]] | array[int]":
    if value in ("", []):
        raise InvalidValueError(f"{key} is empty")
    if key == "prompt" and isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise InvalidValueError(
            f"{key} must be {'a string' if key == 'prompt' else 'a list'}, not {_show(value)}"
        )
    if key == "prompt_ids":
        return array("I", (_whole(token, 0, 2**32, "prompt_ids must hold token ids") for token in value))
    for message in value:
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise InvalidValueError(
                f"each message in {key} must be an object with a role, not {_show(message)}"
            )
        if not isinstance(message.get("content", "" if "tool_calls" in message else None), str):
            raise InvalidValueError(f"the content of each message must be a string: {_show(message)}")
    return value


def _whole(value: Any, least: int, below: int, rule: str) -> int:
    """Checks an integer. It accepts 8.0 for 8, since pandas writes a column with gaps as floats."""
    exact = type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)
    if not exact or not least <= value < below:
        raise InvalidValueError(f"{rule}, not {_show(value)}")
    return int(value)


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
