"""The journal of an episode: a record of its turns and steps, from which `episode.py` replays it.

The journal lives in the metadata of the episode's call, with one *entry* for each turn or step. An entry's id
is its metadata key, "episode/DIGEST/N". DIGEST covers its name and arguments, and N counts the entries with
that digest. A *branch* is an asyncio task of the episode, such as `asyncio.gather` starts.

Invariants:

1. An entry is stored in the same update of the call as the tokens that it describes. So every saved prefix
   has a journal that matches its tokens.
2. A replay finds an entry by its name and arguments. Among equal steps, it takes the one that followed the
   same entry in its branch. So two branches never get each other's results.
3. A replay returns results in the order in which they first came, so races end as they did.
4. No new turn or step starts until all recorded ones have been replayed.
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
from rl_checkpoint.rollouts.bound import shared_hashes
from rl_checkpoint.runtime.clock import Clock

# Keys of the call's metadata.
VERSION = "episode_format"
TASK = "episode_task"
RESULT = "episode_result"
HAS_EFFECTS = "episode_has_effects"

FORMAT = 2
_ENTRY = "episode/"
_SETTLING_ROUNDS = 20
"""How many rounds of the event loop a replay leaves between two results of different branches.

Code such as `asyncio.wait` needs a few rounds to react to the first result.
"""

JournalEntry = dict[str, Any]
"""The record of one turn or step.

Every entry has its "name", the short id of the entry that it came "after" in its branch, and the hashes of
its function's "bound" values. A turn gets its "start" and "end" in the response. A step gets a "result".
Either may get an "error", or the seconds after which it was "cancelled". "order" ranks the outcomes by time.
"""

_previous: ContextVar[str] = ContextVar("previous", default="")
"""The short id of the last entry in this branch. A new asyncio task inherits it from its parent."""


def task_identity(task: object) -> str | None:
    """Returns a digest of the task, or of its plain parts, by which a replay notices a changed dataset."""
    return plain_data.task_digest(task) or plain_data.task_digest(plain_data.outline(task))


def has_ended(entry: JournalEntry) -> bool:
    """Whether the turn or step has an outcome: a result, an error or a cancellation."""
    return not entry.keys().isdisjoint(("result", "end", "error", "cancelled"))


class Journal:
    """Replays the recorded entries of one call, and writes its new ones to the capture.

    `prefix` is the call as it was restored, or None for a new episode. The constructor raises `ReplayError`
    if the call began with another task, and `FormatVersionError` if a newer release recorded it.
    """

    def __init__(
        self, capture: Capture, call_id: str, sampling: Mapping[str, Any], task: object, prefix: Prefix | None
    ) -> None:
        self._capture = capture
        self._call_id = call_id
        self._sampling = sampling
        self.recorded: Mapping[Any, Any] = {} if prefix is None else prefix.metadata
        """The call's metadata as it was when the replay began."""
        self.format: int = self.recorded.get(VERSION, FORMAT)
        if self.format > FORMAT:
            raise FormatVersionError(f"a newer release has recorded its steps, in format {self.format}")
        self._header = {VERSION: FORMAT, TASK: task_identity(task)}
        if self.recorded.get(TASK) not in (None, self._header[TASK]):
            raise ReplayError("it began with another task: the dataset or its order has changed")
        self.is_begun = prefix is not None
        """Whether the call exists in the capture yet."""
        entries = {key: entry for key, entry in self.recorded.items() if str(key).startswith(_ENTRY)}
        self._unclaimed: dict[str, dict[str, JournalEntry]] = {}
        """The recorded entries that the replay has not reached, by digest and then by id."""
        self._counts: Counter[str] = Counter()
        """The N of the next new entry with each digest."""
        for entry_id, entry in sorted(entries.items(), key=lambda item: int(item[0].rpartition("/")[2])):
            _, digest, count = entry_id.split("/")
            self._unclaimed.setdefault(digest, {})[entry_id] = entry
            self._counts[digest] = 0 if self.format == 1 else int(count) + 1
        self._unreplayed = {
            entry_id: entry for entry_id, entry in entries.items() if has_ended(entry) or "start" in entry
        }
        """The entries that must still be replayed. A step that had only started need not be."""
        self._due = deque(sorted(entry["order"] for entry in entries.values() if "order" in entry))
        """The "order" of each outcome that the replay has yet to return, in rising order."""
        self._followed = {entry.get("after") for entry in entries.values()}
        """The short ids of the entries after which their branch went on."""
        self._order = self._due[-1] + 1 if self._due else 0
        self._progress = asyncio.Event()
        self._last_given = ""
        self._cancellations = 0
        """How many branches are waiting to be cancelled again."""
        self._divergence: str | None = None
        """How the replay has left the recorded path, once it has."""
        self._notes: dict[str, Any] = {}
        """Metadata that waits for the next write, such as the entries of steps that have started."""
        self._failures: dict[str, JournalEntry] = {}
        """Entries that ended in an error or a cancellation.

        They are stored only if the episode goes on after them. Otherwise a replay tries them again.
        """

    async def claim(
        self, name: str, identity: Sequence[object], bound: bytes = b""
    ) -> tuple[str, JournalEntry]:
        """Finds or creates the entry of a turn or step, waits until it is due, and returns its id and itself.

        If the entry has no outcome, the caller may now run the turn or step.

        Args:
            name: The name of the step's function or environment, or "generate".
            identity: Its arguments, as plain data.
            bound: The hashes of its function's bound values. They only decide between equal steps.

        Raises:
            ReplayError: The replay has taken another path than the recorded one.
        """
        self._check()
        digest = plain_data.digest(f"the arguments of {name}", [name, *identity])
        after = _previous.get()
        equals = self._unclaimed.get(digest, {})
        if self.format == 1:  # Journal format 1 tells equal steps apart only by their order.
            entry_id: str | None = self._new_entry_id(digest)
        else:
            in_this_branch = {key: entry for key, entry in equals.items() if entry["after"] == after}
            entry_id = _best_match(in_this_branch, bound)
        if entry_id not in equals and not await self._until(lambda: not self._unreplayed):
            # The replay is stuck. No other branch has claimed an equal entry, so this branch may take it.
            entry_id = _best_match(equals, bound) if self.format > 1 else None
            if entry_id is None:
                self._diverge(f"it asks for {name}, with arguments that it did not have before")
        entry_id = entry_id or self._new_entry_id(digest)
        entry: JournalEntry = {"name": name, "after": after, "bound": bound} | equals.pop(entry_id, {})
        _previous.set(_short_id(entry_id))
        if "order" in entry:
            await self._until_due(entry, entry_id)
        if self._unreplayed.pop(entry_id, None) is not None:
            self._signal_progress()
        if not has_ended(entry):
            if "start" not in entry and not await self._until(lambda: not self._unreplayed):
                self._diverge(f"it goes on with {name}")
            self._notes[entry_id] = dict(entry)
        self._check()
        return entry_id, entry

    async def until_cancelled(self, entry_id: str, entry: JournalEntry) -> NoReturn:
        """Replays a cancellation: waits for `play` to cancel this task again, or else raises `TimeoutError`.

        If the branch went on after the cancellation, it had a timeout of its own, and the error can stand in
        for that without waiting it out. If the branch ended there, `asyncio.wait` may be watching it, so it
        must not end earlier than it did the first time.
        """
        has_gone_on = _short_id(entry_id) in self._followed
        self._cancellations += 1
        try:
            await asyncio.sleep(REPLAY_WAIT + (0 if has_gone_on else entry["cancelled"]))
        finally:
            self._cancellations -= 1
        raise TimeoutError(f"{entry['name']} was cancelled when the episode was first played")

    def end(self, entry_id: str, entry: JournalEntry, *, is_urgent: bool = True) -> None:
        """Records an entry that has its result. Unless `is_urgent`, it waits for the next write."""
        self._notes[entry_id] = self._ordered(entry)
        if is_urgent:
            self.write()

    def fail(self, entry_id: str, entry: JournalEntry) -> None:
        """Notes an entry that ended in an error or a cancellation. Only `keep_failures` stores it."""
        self._failures[entry_id] = entry if "cancelled" in entry else self._ordered(entry)

    def keep_failures(self) -> None:
        """Stores the noted failures, which a replay must repeat once the episode has gone on after them."""
        if self._failures:
            failures = self._failures
            self._failures = {}
            self.write(failures)

    def note(self, key: str, value: object) -> None:
        """Sets a metadata key with the next write."""
        self._notes[key] = value

    def write(self, metadata: Mapping[str, Any] | None = None, context: Sequence[int] = ()) -> None:
        """Writes the pending and the given metadata to the call, together with the tokens `context`.

        The first write begins the call, with `context` as its prompt. So if a step comes before the first
        turn, the prompt is empty, and that turn's ids are appended as context.
        """
        changes = self._notes | dict(metadata or {})
        self._notes = {}
        if self.is_begun:
            self._capture.append_context(self._call_id, context, metadata=changes)
        else:
            self._capture.begin(
                self._call_id, context, sampling=self._sampling, metadata=self._header | changes
            )
            self.is_begun = True

    def check_all_replayed(self) -> None:
        """Raises `ReplayError` if `play` has returned without repeating every recorded entry."""
        if self._unreplayed:
            self._diverge("it has returned")
        self._check()

    def _new_entry_id(self, digest: str) -> str:
        self._counts[digest] += 1
        return f"{_ENTRY}{digest}/{self._counts[digest] - 1}"

    def _ordered(self, entry: JournalEntry) -> JournalEntry:
        self._order += 1
        return entry | {"order": self._order - 1}

    async def _until_due(self, entry: JournalEntry, entry_id: str) -> None:
        """Waits until all outcomes that first came before this entry's have been returned."""
        try:
            await self._until(lambda: self._due[0] == entry["order"])
            for _ in range(0 if entry["after"] == self._last_given else _SETTLING_ROUNDS):
                await asyncio.sleep(0)
        finally:
            self._due.remove(entry["order"])
            self._last_given = _short_id(entry_id)

    async def _until(self, condition: Callable[[], bool]) -> bool:
        """Waits for `condition` while other branches replay. Returns False if they get stuck first.

        The wait is measured in polls and not by the clock, because a busy event loop holds up the other
        branches too.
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

    def _signal_progress(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

    def _diverge(self, how: str) -> None:
        missed = ", ".join(dict.fromkeys(entry["name"] for entry in self._unreplayed.values()))
        self._divergence = self._divergence or f"{how}, and has not repeated its recorded {missed}"
        self._check()

    def _check(self) -> None:
        """Raises if the replay has diverged. It raises every time, since `play` may have caught the error."""
        if self._divergence:
            raise ReplayError(
                f"the episode took another path when it was run again: {self._divergence}. Its code must "
                "stay the same, and depend only on the task and on what its turns and steps return. So must "
                "the arguments of episode.environment, where a folder or a sandbox that it makes belongs"
            )


def _best_match(entries: Mapping[str, JournalEntry], bound: bytes) -> str | None:
    """Returns the id of the first entry whose bound values match `bound` best, or None if there is none."""
    return max(entries, key=lambda entry_id: shared_hashes(entries[entry_id]["bound"], bound), default=None)


def _short_id(entry_id: str) -> str:
    return entry_id[-16:]
