"""A call's metadata, kept as a log of updates on top of the metadata that the call began with.

An episode records its steps in its metadata, which can grow to megabytes. With a log, an update costs time in
proportion to its own size, and a record holds only the updates since the previous record. Each update is a
*part*: a msgpack map whose entries replace earlier ones.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from rl_checkpoint.capture import inputs
from rl_checkpoint.format import codec
from rl_checkpoint.format.prefix import merge_maps

_PART_BYTES = 100
"""The assumed cost of a part beyond its bytes, in memory and in the time to read it."""
_MAP_HEADER_BYTES = 5
_ONE_ENTRY = b"\x81"
"""The header of a msgpack map with one entry."""


class _MetadataLog:
    """The parts, oldest first, and an index of the entries that they add up to."""

    def __init__(self, parts: list[bytes]) -> None:
        self.parts = parts
        self.entries: dict[Any, bytes] = {}
        """Each key with its packed key and value, after the first metadata and `indexed` parts are merged."""
        self.indexed = -1
        """How many parts `entries` covers. It is -1 during a change, so an interrupt leads to a rebuild."""


class MetadataUpdates(NamedTuple):
    """The updates to a call's metadata up to one instant. Later instants share `log`, and see more of it."""

    log: _MetadataLog
    parts: int
    """How many of the log's parts this instant includes."""
    cost: int
    """The bytes of those parts, plus `_PART_BYTES` for each."""
    size: int
    """The packed size of the merged metadata, or 0 if it is not known until the next update."""

    @classmethod
    def of(cls, parts: list[bytes], size: int) -> "MetadataUpdates":
        """Starts a new log with these parts."""
        return cls(_MetadataLog(parts), len(parts), sum(map(len, parts)) + _PART_BYTES * len(parts), size)

    def changes(self, since: "MetadataUpdates | None" = None) -> list[bytes]:
        """Returns the parts added after `since`, or all of them if the log was compacted in between."""
        start = since.parts if since and since.log is self.log else 0
        return self.log.parts[start : self.parts]


def updated(metadata: MetadataUpdates | None, first: bytes, packed: bytes) -> MetadataUpdates | None:
    """Returns the updates with the map `packed` added, or the same object if that changes nothing.

    `first` is the metadata that the call began with. Raises `InvalidValueError` if the result would be too
    large.
    """
    log, parts, cost, size = metadata or MetadataUpdates.of([], 0)
    if log.indexed != parts:
        log.indexed = -1
        log.entries = _pack_entries(merge_maps([first, *log.parts[:parts]]))
        log.indexed = parts
    if metadata is None or not size:
        size = sum(map(len, log.entries.values()))
    given = codec.unpack(packed)
    new = {key: entry for key, entry in _pack_entries(given).items() if entry != log.entries.get(key)}
    if not new:
        return metadata
    size += sum(len(entry) - len(log.entries.get(key, b"")) for key, entry in new.items())
    inputs.check_size("metadata", size + _MAP_HEADER_BYTES)
    part = packed if len(new) == len(given) else codec.pack({key: given[key] for key in new})
    cost += len(part) + _PART_BYTES
    # Once the log costs over twice as much as the entries that it adds up to, it is compacted to one part.
    if cost > 2 * (size + _PART_BYTES * len(log.entries)) + 4 * _PART_BYTES:
        return MetadataUpdates.of([joined([*log.parts[:parts], part])], size)
    log.indexed = -1
    # An interrupted update may have left a part at this index.
    log.parts[parts:] = [part]
    log.entries |= new
    log.indexed = parts + 1
    return MetadataUpdates(log, parts + 1, cost, size)


def selected(metadata: MetadataUpdates | None, first: bytes, keys: Collection[Any] | None) -> dict[Any, Any]:
    """Returns the merged entries with these keys, or all for None. With `keys`, hold the table's lock."""
    if keys is not None and metadata and metadata.log.indexed == metadata.parts:
        entries = metadata.log.entries
        return merge_maps([_ONE_ENTRY + entries[key] for key in keys if key in entries])
    whole = merge_maps([first, *(metadata.changes() if metadata else ())])
    return whole if keys is None else {key: whole[key] for key in keys if key in whole}


def joined(parts: list[bytes]) -> bytes:
    """Merges several parts into one."""
    return parts[0] if len(parts) == 1 else codec.pack(merge_maps(parts))


def _pack_entries(values: dict[Any, Any]) -> dict[Any, bytes]:
    """Returns each entry's packed key and value, without the map's one-byte header."""
    return {key: codec.pack({key: value})[1:] for key, value in values.items()}
