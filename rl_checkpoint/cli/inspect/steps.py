"""Reading one step, for the commands that need a checkpoint."""

from collections.abc import Callable
from typing import TypeVar

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.store.reader import Reader

T = TypeVar("T")


def read_step(reader: Reader, step: int | None, read: Callable[[Manifest], T]) -> T:
    found = reader.read_step(step, read)
    if found is None:
        raise InvalidValueError(f"{reader.store.location} has no checkpoint yet")
    return found
