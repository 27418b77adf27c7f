"""A call's metadata as a log of changes, so that an update costs what it brings, and not what is there."""

from collections.abc import Collection
from typing import Any, NamedTuple

from rl_checkpoint.capture import inputs
from rl_checkpoint.format import codec
from rl_checkpoint.format.prefix import merged

_PART_BYTES = 100
"""What a part is taken to cost beside its bytes, in memory and in the time to read it."""
_MAP_HEADER_BYTES = 5
_ONE_ENTRY = b"\x81"
"""The header of a msgpack map with one entry."""


class _Log:
    """Packed maps, each laid over those before it. They only grow."""

    def __init__(self, parts: list[bytes]) -> None:
        self.parts = parts
        self.entries: dict[Any, bytes] = {}
        self.indexed = -1
        """`entries` has each key with its packed entry, as of this many parts."""


class Metadata(NamedTuple):
    """The changes to a call's first metadata, as of one instant. Later instants share `log`."""

    log: _Log
    parts: int
    weight: int
    """The cost of those parts."""
    size: int
    """The bytes of the entries that they and the first metadata come to, or 0 until the next update."""

    @classmethod
    def of(cls, parts: list[bytes], size: int) -> "Metadata":
        return cls(_Log(parts), len(parts), sum(map(len, parts)) + _PART_BYTES * len(parts), size)

    def changes(self, since: "Metadata | None" = None) -> list[bytes]:
        return self.log.parts[since.parts if since and since.log is self.log else 0 : self.parts]


def updated(metadata: Metadata | None, first: bytes, packed: bytes) -> Metadata | None:
    """The metadata with a packed map laid over it. If that changes nothing, it is the same object."""
    log, parts, weight, size = metadata or Metadata.of([], 0)
    if log.indexed != parts:
        log.indexed, log.entries = -1, _entries(merged([first, *log.parts[:parts]]))
        log.indexed = parts
    if metadata is None or not size:
        size = sum(map(len, log.entries.values()))
    given = codec.unpack(packed)
    new = {key: entry for key, entry in _entries(given).items() if entry != log.entries.get(key)}
    if not new:
        return metadata
    size += sum(len(entry) - len(log.entries.get(key, b"")) for key, entry in new.items())
    inputs.check_size("metadata", size + _MAP_HEADER_BYTES)
    part = packed if len(new) == len(given) else codec.pack({key: given[key] for key in new})
    weight += len(part) + _PART_BYTES
    if weight > 2 * (size + _PART_BYTES * len(log.entries)) + 4 * _PART_BYTES:
        return Metadata.of([joined([*log.parts[:parts], part])], size)
    log.indexed = -1
    log.parts[parts:] = [part]  # An interrupted update may have left one there.
    log.entries |= new
    log.indexed = parts + 1
    return Metadata(log, parts + 1, weight, size)


def selected(metadata: Metadata | None, first: bytes, keys: Collection[Any] | None) -> dict[Any, Any]:
    """The entries with these keys, or with None all of them. Hold the lock of the call's table for `keys`."""
    if keys is not None and metadata and metadata.log.indexed == metadata.parts:
        entries = metadata.log.entries
        return merged([_ONE_ENTRY + entries[key] for key in keys if key in entries])
    whole = merged([first, *(metadata.changes() if metadata else ())])
    return whole if keys is None else {key: whole[key] for key in keys if key in whole}


def joined(parts: list[bytes]) -> bytes:
    return parts[0] if len(parts) == 1 else codec.pack(merged(parts))


def _entries(values: dict[Any, Any]) -> dict[Any, bytes]:
    return {key: codec.pack({key: value})[1:] for key, value in values.items()}
