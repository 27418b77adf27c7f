"""The trainer's state: one file for each entry, so that an unchanged entry costs nothing."""

import enum
import io
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Final, TypeVar

from rl_checkpoint.errors import CheckpointError, DamagedError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec, keys
from rl_checkpoint.format.manifest import StateFile
from rl_checkpoint.read.damage import Damage, DamagedFileError
from rl_checkpoint.read.fetch import expected
from rl_checkpoint.runtime import checks, versions
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.pool import map_at_once
from rl_checkpoint.sinks.base import Folder

STATE = codec.Kind("state file", b"RLCS")
_NAME = re.compile(r"([0-9]{1,19})-(?:([0-9a-f]{1,16})[0-9a-f]{12}|[0-9a-f]+)")

T = TypeVar("T")


class _Unchanged(enum.Enum):
    """The type of `UNCHANGED`. As an enum, it survives pickling and copying."""

    UNCHANGED = "UNCHANGED"

    def __repr__(self) -> str:
        return "UNCHANGED"


UNCHANGED: Final = _Unchanged.UNCHANGED
"""As the value of a state entry: what this `Checkpointer` last restored or saved under that name."""


def _torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(
            "state is stored with torch: install rl-checkpoint with its extra [torch]"
        ) from error
    versions.check("torch")
    return torch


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


def freeze_changed(entries: Mapping[str, Any]) -> dict[str, codec.Frame]:
    return {entry: freeze(entry, value) for entry, value in entries.items() if value is not UNCHANGED}


def freeze(entry: str, value: Any) -> codec.Frame:
    """The entry's bytes, proven to load with `weights_only=True`."""
    torch, buffer = _torch(), io.BytesIO()
    try:
        torch.save(value, buffer)
        try:
            buffer.seek(0)
            torch.load(buffer, weights_only=True, map_location="meta")  # It copies no tensor.
        except Exception:
            buffer.seek(0)  # Some tensors, such as quantized ones, load only with their data.
            torch.load(buffer, weights_only=True, map_location="cpu")
    except MemoryError:
        raise
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it needs {culprit[1]}" if culprit else str(error).strip().partition("\n")[0][:300]
        raise InvalidTypeError(
            f"state[{entry!r}] could not be loaded back with weights_only=True ({cause}). "
            "Use tensors, numbers, strings, lists and dicts; UNCHANGED stands only for a whole entry"
        ) from error
    return codec.seal(STATE, {}, buffer.getbuffer())


class StateWriter:
    """Writes one epoch's state files. Their names count up, so that a sweep can spare those written later."""

    def __init__(self, folder: Folder, epoch: int) -> None:
        self._folder, self._epoch = folder, epoch
        self.written = 0

    def write(self, frames: Mapping[str, codec.Frame]) -> dict[str, StateFile]:
        """Write a file for each entry, all at once."""
        files = {
            entry: StateFile(f"{self._epoch}-{count:06x}{keys.token()}", frame.digest)
            for count, (entry, frame) in enumerate(frames.items(), self.written)
        }
        self.written += len(files)
        map_at_once(lambda entry: self._folder.put(files[entry].name, frames[entry].parts), files)
        return files


def _read(folder: Folder, file: StateFile, clock: Clock, read: Callable[[], tuple[int, T]]) -> T:
    """`read` gives the file's digest and what it has made of the file."""
    path = f"{folder.location}/{file.name}"
    try:
        found = expected(read, clock)
    except DamagedError as error:
        raise DamagedFileError(Damage("state file", path, str(error))) from None
    if found is None or found[0] != file.digest:
        raise DamagedFileError(Damage("state file", path, found and "it is not the file that was written"))
    return found[1]


def damage_to(folder: Folder, file: StateFile, clock: Clock) -> Damage | None:
    """Check a file a piece at a time, since the weights may be larger than this machine's memory."""
    try:
        _read(folder, file, clock, lambda: (codec.verify(STATE, folder.stream(file.name)), None))
    except DamagedFileError as error:
        return error.damage
    return None


def _body(folder: Folder, file: StateFile, clock: Clock) -> memoryview:
    def read() -> tuple[int, memoryview]:
        opened = codec.unseal(STATE, folder.get(file.name))
        return opened.frame.digest, opened.body

    return _read(folder, file, clock, read)


def load(folder: Folder, files: Mapping[str, StateFile], clock: Clock) -> dict[str, Any]:
    """Every entry, with its tensors on the CPU."""
    state = {}
    for entry, file in files.items():
        torch, data = _torch(), io.BytesIO(_body(folder, file, clock))
        try:
            state[entry] = torch.load(data, weights_only=True, map_location="cpu")
        except Exception as error:
            raise CheckpointError(
                f"state[{entry!r}] is whole, but torch cannot load it here: {error}"
            ) from error
    return state
