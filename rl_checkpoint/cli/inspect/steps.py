"""Reads one step for the commands that need a checkpoint, and shows its state."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rl_checkpoint.cli.inspect.packed_calls import pack_entries
from rl_checkpoint.cli.inspect.values import dumps, inert, plain
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.manifest import Manifest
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
        of_packs = set(pack_entries(manifest))
        # One at a time, since the weights may fill the memory.
        for entry in entries or [entry for entry in manifest.state if entry not in of_packs]:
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
