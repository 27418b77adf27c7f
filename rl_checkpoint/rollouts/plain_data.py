"""Plain data: the values that an episode may record, and digests of them that all processes agree on.

Plain data is what msgpack holds: None, booleans, numbers, strings, bytes, and lists and dicts of those.
Tuples, arrays and tensors become lists. The digests are stored in checkpoints, so they must never change.
"""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import msgpack
import xxhash

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec

_LONG_INTEGER = 1
"""The msgpack extension type of an integer that does not fit 64 bits."""


def stored(what: str, value: object) -> Any:
    """Converts a value to the form in which a call's metadata holds it.

    Raises `InvalidTypeError` or `InvalidValueError` if it is not plain data. The message calls it `what`.
    """
    return _converted(what, value, _storable)


def loaded(value: object) -> Any:
    """Returns a new copy of a `stored` value. `play` gets this form the first time and in every replay."""
    return msgpack.unpackb(
        codec.pack(value),
        strict_map_key=False,
        unicode_errors="surrogatepass",
        ext_hook=lambda _, data: int.from_bytes(data, "little", signed=True),
    )


def digest(what: str, value: object) -> str:
    """Returns a digest of plain data, and raises for any other value as `stored` does."""
    return _digest_of_stored(stored(what, value))


def digest_if_plain(value: object) -> str | None:
    """Returns the value's digest, or None if it is not plain data. A path counts as its text."""
    with suppress(InvalidTypeError, InvalidValueError):
        return digest("a value", str(value) if isinstance(value, PurePath) else value)
    return None


def task_digest(task: object) -> str | None:
    """Returns a task's digest, or None if it is not plain data.

    Here an integer of over 64 bits does not count as plain, because stored digests were computed that way.
    """
    try:
        return _digest_of_stored(_converted("a task", task, _as_list))
    except (InvalidTypeError, InvalidValueError):
        return None


def dataset_digest(dataset: Any, tasks: int) -> str:
    """Returns a digest of `tasks` evenly spaced tasks. They reveal a changed order, and are cheap to read."""
    count = min(tasks, len(dataset))
    return digest("a dataset", [outline(dataset[len(dataset) * index // count]) for index in range(count)])


def outline(value: object) -> object:
    """Returns the part of a task that is the same in every process.

    That is its plain data, also inside dataclasses and containers, and the type name of anything else.
    """
    if (plain := task_digest(value)) is not None:
        return plain
    if dataclasses.is_dataclass(value):
        value = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: outline(item) for key, item in value.items() if isinstance(key, str)}
    return list(map(outline, value)) if isinstance(value, list | tuple) else type(value).__name__


def _converted(what: str, value: object, convert: Callable[[Any], Any]) -> Any:
    try:
        return codec.unpack(codec.pack(value, convert))
    except (TypeError, ValueError, OverflowError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidValueError
        raise kind(f"{what} must be plain data, such as strings, numbers, lists and dicts: {error}") from None


def _storable(value: Any) -> Any:
    if isinstance(value, int):
        size = value.bit_length() // 8 + 1
        return msgpack.ExtType(_LONG_INTEGER, value.to_bytes(size, "little", signed=True))
    return _as_list(value)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.tolist()


def _digest_of_stored(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(codec.pack(_in_order(value)))


def _in_order(value: object) -> object:
    """Sorts the keys of all dicts, because their order may differ between two processes."""
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value, key=codec.pack)}
    return list(map(_in_order, value)) if isinstance(value, list) else value
