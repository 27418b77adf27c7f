"""What an episode has done so far, kept in its call's metadata. docs/format.md has the layout.

Invariants:

1. An entry is stored in the same change of the call as the tokens that it speaks of. So every saved prefix
   has a journal that fits its tokens.
2. A replay finds an entry by its name and arguments. Among equal steps, it takes the one that followed the
   same entry in its branch. So two branches never get each other's results.
3. A replay gives results in the order in which they first came, so races end as they did.
4. Nothing new starts until all that is recorded has been replayed.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NoReturn

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.config import REPLAY_WAIT
from rl_checkpoint.errors import FormatVersionError, ReplayError
from rl_checkpoint.rollouts import plain_data
from rl_checkpoint.rollouts.bound import likeness
from rl_checkpoint.runtime.clock import Clock

VERSION, TASK, RESULT = "episode_format", "episode_task", "episode_result"
HAS_EFFECTS = "episode_has_effects"
FORMAT = 2
_ENTRY = "episode/"
_SETTLING_ROUNDS = 20
"""Rounds of the event loop in which code such as `asyncio.wait` reacts to one result before the next."""

Entry = dict[str, Any]

_previous: ContextVar[str] = ContextVar("previous", default="")
"""The short name of the last entry in this branch. A new asyncio task inherits it from its parent."""


def task_identity(task: object) -> str | None:
    return plain_data.task_digest(task) or plain_data.task_digest(plain_data.outline(task))


def has_ended(entry: Entry) -> bool:
    return not entry.keys().isdisjoint(("result", "end", "error", "cancelled"))


class Journal:
    """The entries of one call. An entry's *place* is its key in the metadata."""

    def __init__(
        self, capture: Capture, call_id: str, sampling: Mapping[str, Any], task: object, prefix: Prefix | None
    ) -> None:
        self._capture, self._call_id, self._sampling = capture, call_id, sampling
        self.recorded: Mapping[Any, Any] = {} if prefix is None else prefix.metadata
        """The call's metadata as the replay began."""
        self.format: int = self.recorded.get(VERSION, FORMAT)
        if self.format > FORMAT:
            raise FormatVersionError(f"a newer release has recorded its steps, in format {self.format}")
        self._first = {VERSION: FORMAT, TASK: task_identity(task)}
        if self.recorded.get(TASK) not in (None, self._first[TASK]):
            raise ReplayError("it began with another task: the dataset or its order has changed")
        self.is_begun = prefix is not None
        entries = {key: entry for key, entry in self.recorded.items() if str(key).startswith(_ENTRY)}
        self._unclaimed: dict[str, dict[str, Entry]] = {}
        """By digest, the entries that the replay has not reached."""
        self._counts: Counter[str] = Counter()
        for place, entry in sorted(entries.items(), key=lambda item: int(item[0].rpartition("/")[2])):
            _, digest, count = place.split("/")
            self._unclaimed.setdefault(digest, {})[place] = entry
            self._counts[digest] = 0 if self.format == 1 else int(count) + 1
        self._left = {
            place: entry for place, entry in entries.items() if has_ended(entry) or "start" in entry
        }
        """What must be replayed. A step that had only started need not be."""
        self._due = deque(sorted(entry["order"] for entry in entries.values() if "order" in entry))
        self._followed = {entry.get("after") for entry in entries.values()}
        self._order = self._due[-1] + 1 if self._due else 0
        self._progress = asyncio.Event()
        self._last_given = ""
        self._cancellations = 0
        self._divergence: str | None = None
        self._notes: dict[str, Any] = {}
        """What the next change of the call takes along, such as the starts of steps."""
        self._failures: dict[str, Entry] = {}
        """Errors and cancellations. They are recorded only if the episode goes on after them."""

    async def claim(self, name: str, identity: Sequence[object], bound: bytes = b"") -> tuple[str, Entry]:
        """The place and entry of a turn or step, once it is its time. If that has not ended, it may run.

        `bound` has hashes of what a step's function holds. They only decide between equal steps.
        """
        self._check()
        digest, after = plain_data.digest(f"the arguments of {name}", [name, *identity]), _previous.get()
        equals = self._unclaimed.get(digest, {})
        if self.format == 1:  # It tells equal steps apart only by the order in which they start.
            place: str | None = self._new_place(digest)
        else:
            place = _best_of({at: entry for at, entry in equals.items() if entry["after"] == after}, bound)
        if place not in equals and not await self._until(lambda: not self._left):
            place = _best_of(equals, bound) if self.format > 1 else None  # No other branch has come for it.
            if place is None:
                self._diverge(f"it asks for {name}, with arguments that it did not have before")
        place = place or self._new_place(digest)
        entry: Entry = {"name": name, "after": after, "bound": bound} | equals.pop(place, {})
        _previous.set(_short(place))
        if "order" in entry:
            await self._until_due(entry, place)
        if self._left.pop(place, None) is not None:
            self._tell_progress()
        if not has_ended(entry):
            if "start" not in entry and not await self._until(lambda: not self._left):
                self._diverge(f"it goes on with {name}")
            self._notes[place] = dict(entry)
        self._check()
        return place, entry

    async def until_cancelled(self, place: str, entry: Entry) -> NoReturn:
        """Replays a cancellation, by waiting for the episode's code to cancel it again.

        A branch that went on afterwards had a timeout of its own, which an error can stand in for at once.
        One that ended there may be watched by `asyncio.wait`, and must not end earlier than it did.
        """
        self._cancellations += 1
        try:
            await asyncio.sleep(REPLAY_WAIT + (0 if _short(place) in self._followed else entry["cancelled"]))
        finally:
            self._cancellations -= 1
        raise TimeoutError(f"{entry['name']} was cancelled when the episode was first played")

    def end(self, place: str, entry: Entry, *, is_urgent: bool = True) -> None:
        """Records an entry that has its result. One that is not urgent waits for the next change."""
        self._notes[place] = self._ordered(entry)
        if is_urgent:
            self.write()

    def fail(self, place: str, entry: Entry) -> None:
        self._failures[place] = entry if "cancelled" in entry else self._ordered(entry)

    def keep_failures(self) -> None:
        """The episode goes on after its failures, so a replay must meet them too."""
        if self._failures:
            failures, self._failures = self._failures, {}
            self.write(failures)

    def note(self, key: str, value: object) -> None:
        self._notes[key] = value

    def write(self, metadata: Mapping[str, Any] | None = None, context: Sequence[int] = ()) -> None:
        """The call begins with whatever comes first. After a step, the first turn's ids are context."""
        changes, self._notes = self._notes | dict(metadata or {}), {}
        if self.is_begun:
            self._capture.append_context(self._call_id, context, metadata=changes)
        else:
            self._capture.begin(
                self._call_id, context, sampling=self._sampling, metadata=self._first | changes
            )
            self.is_begun = True

    def check_all_replayed(self) -> None:
        if self._left:
            self._diverge("it has returned")
        self._check()

    def _new_place(self, digest: str) -> str:
        self._counts[digest] += 1
        return f"{_ENTRY}{digest}/{self._counts[digest] - 1}"

    def _ordered(self, entry: Entry) -> Entry:
        self._order += 1
        return entry | {"order": self._order - 1}

    async def _until_due(self, entry: Entry, place: str) -> None:
        try:
            await self._until(lambda: self._due[0] == entry["order"])
            for _ in range(0 if entry["after"] == self._last_given else _SETTLING_ROUNDS):
                await asyncio.sleep(0)
        finally:
            self._due.remove(entry["order"])
            self._last_given = _short(place)

    async def _until(self, condition: Callable[[], bool]) -> bool:
        """Waits while other branches replay. It returns False if they have stopped without meeting it.

        It counts its own pauses and not the time, since a busy event loop holds up those branches too.
        """
        waited = 0.0
        while not condition():
            progress = self._progress
            with suppress(TimeoutError):
                async with asyncio.timeout(Clock.poll):
                    await progress.wait()
            waited = 0 if progress.is_set() or self._cancellations else waited + Clock.poll
            if waited > REPLAY_WAIT:
                return False
        return True

    def _tell_progress(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

    def _diverge(self, how: str) -> None:
        missed = ", ".join(dict.fromkeys(entry["name"] for entry in self._left.values()))
        self._divergence = self._divergence or f"{how}, and has not repeated its recorded {missed}"
        self._check()

    def _check(self) -> None:
        """It raises every time, since the episode's code may have caught the first error."""
        if self._divergence:
            raise ReplayError(
                f"the episode took another path when it was run again: {self._divergence}. Its code must "
                "stay the same, and depend only on the task and on what its turns and steps return. So must "
                "the arguments of episode.environment, where a folder or a sandbox that it makes belongs"
            )


def _best_of(entries: Mapping[str, Entry], bound: bytes) -> str | None:
    """The first of those whose functions held most of the same values."""
    return max(entries, key=lambda place: likeness(entries[place]["bound"], bound), default=None)


def _short(place: str) -> str:
    return place[-16:]
