"""Writes and reads the trainer's state, the dict that is saved with each checkpoint.

Each entry of the dict gets a file of its own, so an entry marked `UNCHANGED` can reuse its old file.
`state_value.py` encodes an entry, and `state_file.py` adds the checksums.
"""

import enum
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Final, TypeVar

from rl_checkpoint.errors import DamagedError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec, keys
from rl_checkpoint.format.manifest import StateFile
from rl_checkpoint.read.fetch import Damage, DamagedFileError, read_expected
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import map_at_once
from rl_checkpoint.sinks.base import Folder
from rl_checkpoint.sinks.objects import PART_BYTES, PARTS_AT_ONCE
from rl_checkpoint.store import state_file
from rl_checkpoint.store.state_file import STATE
from rl_checkpoint.store.state_value import PreparedEntry, load_entry

_UPLOAD_BYTES = PARTS_AT_ONCE * PART_BYTES
"""About what one upload holds in memory, however large its file."""
_BYTES_AT_ONCE = 3 * _UPLOAD_BYTES
_NAME = re.compile(r"([0-9]{1,19})-(?:([0-9a-f]{1,16})[0-9a-f]{12}|[0-9a-f]+)")

T = TypeVar("T")


class _Unchanged(enum.Enum):
    """The type of `UNCHANGED`. As an enum, it survives pickling and copying."""

    UNCHANGED = "UNCHANGED"

    def __repr__(self) -> str:
        return "UNCHANGED"


UNCHANGED: Final = _Unchanged.UNCHANGED
"""Use this as the value of a state entry to keep what this `Checkpointer` last restored or saved under that
name, without writing it again."""


def parse_name(name: str) -> tuple[int, int] | None:
    """Returns a state file's epoch and its sequence number in that epoch, or None for any other name."""
    found = _NAME.fullmatch(name)
    return (int(found[1]), int(found[2] or "0", 16)) if found else None


def checked(state: Mapping[str, Any] | None) -> dict[str, Any]:
    """Checks a user's `state` argument, and returns a shallow copy. None gives an empty dict."""
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise InvalidTypeError(f"state must be a dict of named entries, not {type(state).__name__}")
    for entry in state:
        checks.name("the name of a state entry", entry)
    return dict(state)


def check_unchanged(entries: Mapping[str, Any], last: Mapping[str, StateFile]) -> None:
    """Raises `InvalidValueError` if an entry is `UNCHANGED` but has no file in `last`."""
    for entry, value in entries.items():
        if value is UNCHANGED and entry not in last:
            raise InvalidValueError(
                f"state[{entry!r}] is UNCHANGED, but was not in what this Checkpointer last restored or saved"
            )


def prepare_changed(entries: Mapping[str, Any]) -> dict[str, PreparedEntry]:
    """Checks that each entry other than `UNCHANGED` can be stored, and prepares it for writing."""
    return {entry: PreparedEntry(entry, value) for entry, value in entries.items() if value is not UNCHANGED}


def _upload_groups(entries: Mapping[str, PreparedEntry]) -> Iterator[list[str]]:
    """Splits the entries into groups that can each be written in parallel in bounded memory."""
    group: list[str] = []
    held = 0
    for entry in sorted(entries, key=lambda entry: entries[entry].size):
        upload_bytes = min(entries[entry].size, _UPLOAD_BYTES)
        if held + upload_bytes > _BYTES_AT_ONCE:
            yield group
            group = []
            held = 0
        group.append(entry)
        held += upload_bytes
    yield group


class StateWriter:
    """Writes one epoch's state files. Their names count up, so a sweep can tell which were written later."""

    def __init__(self, folder: Folder, epoch: int) -> None:
        self._folder = folder
        self._epoch = epoch
        self.written = 0

    def write(self, entries: Mapping[str, PreparedEntry]) -> dict[str, StateFile]:
        """Writes a file for each entry, and returns the files by entry name."""
        names = {
            entry: f"{self._epoch}-{count:06x}{keys.token()}"
            for count, entry in enumerate(entries, self.written)
        }
        self.written += len(names)

        def write_one(entry: str) -> tuple[str, StateFile]:
            frozen = entries[entry]
            with self._folder.writing(names[entry], frozen.size) as file:
                digest = state_file.write(file, frozen.write_body, frozen.header)
            return entry, StateFile(names[entry], digest)

        return dict(written for group in _upload_groups(entries) for written in map_at_once(write_one, group))


def _read_checked(folder: Folder, file: StateFile, clock: Clock, read: Callable[[], T]) -> T:
    """Runs `read`, and raises `DamagedFileError` if the file is damaged or stays missing."""
    path = f"{folder.location}/{file.name}"
    try:
        # The list tells an entry whose value is None from a file that is missing.
        found = read_expected(lambda: [read()], clock)
    except DamagedError as error:
        raise DamagedFileError(Damage("state file", path, str(error))) from None
    if found is None:
        raise DamagedFileError(Damage("state file", path, None))
    return found[0]


def _check_digest(file: StateFile, digest: int) -> None:
    if digest != file.digest:
        raise DamagedError("it is not the file that was written")


def damage_to(folder: Folder, file: StateFile, clock: Clock) -> Damage | None:
    """Returns what is wrong with a file, or None. It reads in pieces, as weights may not fit in memory."""
    try:
        _read_checked(
            folder, file, clock, lambda: _check_digest(file, codec.verify(STATE, folder.stream(file.name)))
        )
    except DamagedFileError as error:
        return error.damage
    return None


def newest_files(folder: Folder, count: int) -> list[StateFile]:
    """Returns the files that were written last, newest first, for when no manifest can name them."""
    by_position = {position: name for name in folder.names() if (position := parse_name(name))}
    names = [by_position[position] for position in sorted(by_position, reverse=True)[:count]]
    return [StateFile(name, int.from_bytes(folder.get(name)[-8:], "little")) for name in names]


def version_of(folder: Folder, file: StateFile, clock: Clock) -> int:
    """Returns the file's format version. A file of version 1 can be loaded only with torch."""

    def read() -> int:
        with folder.reading(file.name) as source:
            return int(state_file.StateFileReader(source).version)

    return _read_checked(folder, file, clock, read)


def load(folder: Folder, files: Mapping[str, StateFile], clock: Clock) -> dict[str, Any]:
    """Loads every entry, with its tensors on the CPU. Raises `DamagedFileError` for a bad file."""

    def value_of(entry: str) -> Any:
        with folder.reading(files[entry].name) as source:
            opened = state_file.StateFileReader(source)
            _check_digest(files[entry], opened.digest)
            return load_entry(entry, opened)

    return {
        entry: _read_checked(folder, file, clock, partial(value_of, entry)) for entry, file in files.items()
    }
