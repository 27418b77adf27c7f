"""What an episode has done so far, kept in its call's metadata. docs/format.md has the layout.

Invariant: an entry is stored in the same change of the call as the tokens that it speaks of. So every saved
prefix has a journal that fits its tokens.

A replay finds an entry by its name and arguments. The order of starting would not do: branches that run side
by side start their steps in another order when the earlier ones return at once.
"""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import xxhash

from rl_checkpoint.config import REPLAY_WAIT
from rl_checkpoint.errors import FormatVersionError, InvalidTypeError, InvalidValueError, ReplayError
from rl_checkpoint.format import codec
from rl_checkpoint.runtime.clock import Clock

VERSION, TASK, RESULT = "episode_format", "episode_task", "episode_result"
_FORMAT, _ENTRY = 1, "episode/"

Entry = dict[str, Any]


class Journal:
    """The entries of one call. An entry's *place* is its key in the metadata."""

    def __init__(self, metadata: Mapping[Any, Any]) -> None:
        if (version := metadata.get(VERSION, 0)) > _FORMAT:
            raise FormatVersionError(f"a newer release has recorded its steps, in format {version}")
        self._left: dict[str, Entry] = {
            key: entry for key, entry in metadata.items() if isinstance(key, str) and key.startswith(_ENTRY)
        }
        """The entries that the replay has not reached."""
        self._counts: Counter[str] = Counter()
        self._cancellations = 0
        self._divergence: str | None = None

    def find(self, name: str, arguments: object) -> tuple[str, Entry | None]:
        """The place of a turn or step, and its entry if it is recorded."""
        self._check()
        its = digest(f"the arguments of {name}", [name, arguments])
        place = f"{_ENTRY}{its}/{self._counts[its]}"
        self._counts[its] += 1
        return place, self._left.pop(place, None)

    async def until_replayed(self, name: str) -> None:
        """Holds back something new until other branches have reached all that is recorded.

        It counts its own pauses and not the time, since a busy event loop holds up those branches too.
        """
        waited = 0.0
        while left := len(self._left):
            await asyncio.sleep(Clock.poll)
            waited = 0 if len(self._left) < left or self._cancellations else waited + Clock.poll
            if waited > REPLAY_WAIT:
                self._diverge(f"it asks for {name}, with arguments that it did not have before")
        self._check()

    async def until_cancelled(self, name: str) -> NoReturn:
        """Replays a cancellation. The loser of a race is cancelled again at once, but a timeout is not."""
        self._cancellations += 1
        try:
            await asyncio.sleep(REPLAY_WAIT)
        finally:
            self._cancellations -= 1
        raise TimeoutError(f"{name} was cancelled when the episode was first played")

    def check_all_replayed(self) -> None:
        if self._left:
            self._diverge("it has returned")
        self._check()

    def _diverge(self, how: str) -> None:
        missed = ", ".join(dict.fromkeys(entry["name"] for entry in self._left.values()))
        self._divergence = self._divergence or f"{how}, and has not repeated its recorded {missed}"
        self._check()

    def _check(self) -> None:
        """It raises every time, since the episode's code may have caught the first error."""
        if self._divergence:
            raise ReplayError(
                f"the episode took another path when it was run again: {self._divergence}. Its code must "
                "stay the same, and depend only on the task and on what its turns and steps return"
            )


def first_metadata(task: object) -> dict[str, Any]:
    return {VERSION: _FORMAT, TASK: task_digest(task) or task_digest(_outline(task))}


def task_digest(task: object) -> str | None:
    """It is None for what is not plain data."""
    try:
        return digest("a task", task)
    except (InvalidTypeError, InvalidValueError):
        return None


def dataset_digest(dataset: Any, tasks: int) -> str:
    """Covers that many tasks from all over the dataset. They show another order, and cost little to read."""
    count = min(tasks, len(dataset))
    return digest("a dataset", [_outline(dataset[len(dataset) * at // count]) for at in range(count)])


def _outline(value: object) -> object:
    """What of a task is the same in every process: its plain data, also inside dataclasses."""
    if (plain := task_digest(value)) is not None:
        return plain
    if dataclasses.is_dataclass(value):
        value = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _outline(item) for key, item in value.items() if isinstance(key, str)}
    return list(map(_outline, value)) if isinstance(value, list | tuple) else type(value).__name__


def stored(what: str, value: object) -> Any:
    """The value as a replay would get it. So a tuple or an array is a list from the first time on."""
    try:
        return codec.unpack(codec.pack(value, _as_list))
    except (TypeError, ValueError, OverflowError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidValueError
        raise kind(f"{what} must be plain data, such as strings, numbers, lists and dicts: {error}") from None


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.tolist()


def digest(what: str, value: object) -> str:
    return xxhash.xxh3_128_hexdigest(codec.pack(_in_order(stored(what, value))))


def _in_order(value: object) -> object:
    """The order of a dict's keys may differ between two processes, and must not change the digest."""
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value, key=codec.pack)}
    return list(map(_in_order, value)) if isinstance(value, list) else value
