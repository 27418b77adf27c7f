"""The trainer's state: one file for each entry, so that an unchanged entry costs nothing."""

import enum
import io
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Final

from rl_checkpoint.errors import CheckpointError, DamagedError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec, keys
from rl_checkpoint.format.manifest import StateFile
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, looks
from rl_checkpoint.sinks.base import Folder

STATE = codec.Kind("state file", b"RLCS")
_NAME = re.compile(r"([0-9]{1,19})-[0-9a-f]+")


class _Unchanged(enum.Enum):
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
    return torch


def epoch_of(name: str) -> int | None:
    found = _NAME.fullmatch(name)
    return int(found[1]) if found else None


def checked(state: Mapping[str, Any] | None, last: Mapping[str, StateFile]) -> dict[str, Any]:
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise InvalidTypeError(f"state must be a dict of named entries, not {type(state).__name__}")
    for entry, value in state.items():
        checks.name("the name of a state entry", entry)
        if value is UNCHANGED and entry not in last:
            raise InvalidValueError(
                f"state[{entry!r}] is UNCHANGED, but was not in what this Checkpointer last restored or saved"
            )
    return dict(state)


def freeze(entry: str, value: Any) -> codec.Frame:
    """The entry's bytes, proven to load with `weights_only=True`."""
    torch, buffer = _torch(), io.BytesIO()
    try:
        torch.save(value, buffer)
        try:
            buffer.seek(0)
            torch.load(buffer, weights_only=True, map_location="meta")  # It copies no tensor.
        except Exception:
            buffer.seek(0)
            torch.load(
                buffer, weights_only=True, map_location="cpu"
            )  # Some, such as quantized ones, need data.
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


def write(folder: Folder, epoch: int, frame: codec.Frame) -> StateFile:
    name = f"{epoch}-{keys.token()}"
    folder.put(name, frame.parts)
    return StateFile(name, frame.digest)


def verified(folder: Folder, file: StateFile, clock: Clock) -> memoryview:
    where = f"{folder.location}/{file.name}"
    for _ in looks(clock):
        try:
            frame = codec.unseal(STATE, folder.get(file.name))
        except KeyError:
            continue
        except DamagedError as error:
            raise DamagedError(f"{where}: {error}") from None
        if frame.digest != file.digest:
            raise DamagedError(f"{where}: damaged state file: it is not the one that was written")
        return frame.body
    raise DamagedError(f"{where}: the state file is missing")


def load(folder: Folder, files: Mapping[str, StateFile], clock: Clock) -> dict[str, Any]:
    """Every entry, with its tensors on the CPU."""
    state = {}
    for entry, file in files.items():
        torch, data = _torch(), io.BytesIO(verified(folder, file, clock))
        try:
            state[entry] = torch.load(data, weights_only=True, map_location="cpu")
        except Exception as error:
            raise CheckpointError(
                f"state[{entry!r}] is whole, but torch cannot load it here: {error}"
            ) from error
    return state
