"""The trainer's state: one file for each entry, so that an unchanged entry costs nothing."""

import enum
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Final, TypeVar

from rl_checkpoint.errors import DamagedError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec, keys
from rl_checkpoint.format.manifest import StateFile
from rl_checkpoint.read.damage import Damage, DamagedFileError
from rl_checkpoint.read.fetch import expected
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.pool import map_at_once
from rl_checkpoint.sinks.base import Folder
from rl_checkpoint.sinks.objects import PART_BYTES, PARTS_AT_ONCE
from rl_checkpoint.store import state_file
from rl_checkpoint.store.state_file import STATE
from rl_checkpoint.store.state_value import Frozen, thaw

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
"""As the value of a state entry: what this `Checkpointer` last restored or saved under that name."""


def parse_name(name: str) -> tuple[int, int] | None:
    """A state file's epoch, and how many its writer had written before it. None if the name is not ours."""
    found = _NAME.fullmatch(name)
    return (int(found[1]), int(found[2] or "0", 16)) if found else None


def checked(state: Mapping[str, Any] | None) -> dict[str, Any]:
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise InvalidTypeError(f"state must be a dict of named entries, not {type(state).__name__}")
    for entry in state:
        checks.name("the name of a state entry", entry)
    return dict(state)


def check_unchanged(entries: Mapping[str, Any], last: Mapping[str, StateFile]) -> None:
    for entry, value in entries.items():
        if value is UNCHANGED and entry not in last:
            raise InvalidValueError(
                f"state[{entry!r}] is UNCHANGED, but was not in what this Checkpointer last restored or saved"
            )


def freeze_changed(entries: Mapping[str, Any]) -> dict[str, Frozen]:
    return {entry: Frozen(entry, value) for entry, value in entries.items() if value is not UNCHANGED}


def _groups(entries: Mapping[str, Frozen]) -> Iterator[list[str]]:
    """As many entries as can be written at once in little memory."""
    group: list[str] = []
    held = 0
    for entry in sorted(entries, key=lambda entry: entries[entry].size):
        holds = min(entries[entry].size, _UPLOAD_BYTES)
        if held + holds > _BYTES_AT_ONCE:
            yield group
            group, held = [], 0
        group.append(entry)
        held += holds
    yield group


class StateWriter:
    """Writes one epoch's state files. Their names count up, so that a sweep can spare those written later."""

    def __init__(self, folder: Folder, epoch: int) -> None:
        self._folder, self._epoch = folder, epoch
        self.written = 0

    def write(self, entries: Mapping[str, Frozen]) -> dict[str, StateFile]:
        """Write a file for each entry."""
        names = {
            entry: f"{self._epoch}-{count:06x}{keys.token()}"
            for count, entry in enumerate(entries, self.written)
        }
        self.written += len(names)

        def write_one(entry: str) -> tuple[str, StateFile]:
            frozen = entries[entry]
            with self._folder.writing(names[entry], frozen.size) as file:
                return entry, StateFile(
                    names[entry], state_file.write(file, frozen.write_body, frozen.header)
                )

        return dict(written for group in _groups(entries) for written in map_at_once(write_one, group))


def _read(folder: Folder, file: StateFile, clock: Clock, read: Callable[[], T]) -> T:
    path = f"{folder.location}/{file.name}"
    try:
        found = expected(lambda: [read()], clock)
    except DamagedError as error:
        raise DamagedFileError(Damage("state file", path, str(error))) from None
    if found is None:
        raise DamagedFileError(Damage("state file", path, None))
    return found[0]


def _check_digest(file: StateFile, digest: int) -> None:
    if digest != file.digest:
        raise DamagedError("it is not the file that was written")


def damage_to(folder: Folder, file: StateFile, clock: Clock) -> Damage | None:
    """Check a file a piece at a time, since the weights may be larger than this machine's memory."""
    try:
        _read(folder, file, clock, lambda: _check_digest(file, codec.verify(STATE, folder.stream(file.name))))
    except DamagedFileError as error:
        return error.damage
    return None


def newest_files(folder: Folder, count: int) -> list[StateFile]:
    """The files that were written last, newest first, for when no manifest names them."""
    places = {place: name for name in folder.names() if (place := parse_name(name))}
    names = [places[place] for place in sorted(places, reverse=True)[:count]]
    return [StateFile(name, int.from_bytes(folder.get(name)[-8:], "little")) for name in names]


def version_of(folder: Folder, file: StateFile, clock: Clock) -> int:
    """The file's format version. Only torch can load one of version 1."""

    def read() -> int:
        with folder.reading(file.name) as source:
            return int(state_file.Opened(source).version)

    return _read(folder, file, clock, read)


def load(folder: Folder, files: Mapping[str, StateFile], clock: Clock) -> dict[str, Any]:
    """Every entry, with its tensors on the CPU."""

    def value_of(entry: str) -> Any:
        with folder.reading(files[entry].name) as source:
            opened = state_file.Opened(source)
            _check_digest(files[entry], opened.digest)
            return thaw(entry, opened)

    return {entry: _read(folder, file, clock, partial(value_of, entry)) for entry, file in files.items()}
