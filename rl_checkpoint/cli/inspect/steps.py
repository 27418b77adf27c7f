"""Reads one step for the commands that need a checkpoint, and the parts of its state that they show."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from rl_checkpoint.cli.inspect.values import dumps, inert, plain
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.generate.identity import STATE_KEY, files_in
from rl_checkpoint.generate.samples import read_files
from rl_checkpoint.read.damage import Damage, DamagedFileError
from rl_checkpoint.runtime import checks
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import Reader

T = TypeVar("T")


def read_step(reader: Reader, step: int | None, read: Callable[[Manifest], T]) -> T:
    found = reader.read_step(step, read)
    if found is None:
        raise InvalidValueError(f"{reader.store.location} has no checkpoint yet")
    return found


def show_state(reader: Reader, step: int | None, entries: list[str], *, as_json: bool) -> int:
    def read(manifest: Manifest) -> tuple[int, dict[str, Any]]:
        if unknown := [entry for entry in entries if entry not in manifest.state]:
            known = checks.some(manifest.state) or "none"
            raise InvalidValueError(
                f"step {manifest.step} has no entry {checks.some(unknown)}; it has {known}"
            )
        found: dict[str, Any] = {}
        for entry in entries or manifest.state:  # One at a time, since the weights may fill the memory.
            found |= _described(
                state.load(reader.store.state, {entry: manifest.state[entry]}, reader.deadline.clock)
            )
        return manifest.step, found

    step, found = read_step(reader, step, read)
    if as_json:
        print(dumps(plain({"store": reader.store.location, "step": step, "state": found})))
    else:
        print(f"step {step}: {len(found)} state {'entry' if len(found) == 1 else 'entries'}")
        for entry, value in found.items():
            print(f"{inert(entry)}: {dumps(plain(value))}")
    return 0


def _described(value: Any) -> Any:
    """The value as plain data. Anything else is described, and a tensor or array by its type and shape."""
    if isinstance(value, dict):
        return {
            key if isinstance(key, str | int) else repr(key): _described(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, np.generic):
        return _described(value.item())
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    return f"<{value.dtype} {list(value.shape)}>" if hasattr(value, "shape") else f"<{value!r}>"


def _sample_files(reader: Reader, manifest: Manifest) -> Mapping[str, int]:
    file = manifest.state.get(STATE_KEY)
    folder = reader.store.state
    clock = reader.deadline.clock
    with suppress(DamagedFileError):  # `verify` names a damaged state, and the calls can be read without it.
        # A state of version 1 is older than `samples/`.
        if file and state.version_of(folder, file, clock) > 1:
            return files_in(state.load(folder, {STATE_KEY: file}, clock))
    return {}


class SampleCheck:
    """Checks `generate`'s files of samples, oldest step first. Steps share most, and each is read once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._checked: Mapping[str, int] = {}
        self._damage: list[Damage] = []

    def damage_to(self, manifest: Manifest) -> list[Damage]:
        files = _sample_files(self._reader, manifest)
        if any(files.get(writer, 0) < count for writer, count in self._checked.items()):
            self._checked = {}
            self._damage = []
        results = read_files(self._reader.store.root, files, skip=self._checked)
        self._damage += (result for result in results if isinstance(result, Damage))
        self._checked = files
        return list(self._damage)


def warn_of_samples(reader: Reader, manifest: Manifest) -> None:
    """Says so if the checkpoint's calls are only a part of what its run has generated."""
    if _sample_files(reader, manifest):
        print(
            "rl-checkpoint: warning: this leaves out the finished samples that `generate` has moved to "
            "samples/. They are in its --out, or in OUT.partial until it is done",
            file=sys.stderr,
        )
