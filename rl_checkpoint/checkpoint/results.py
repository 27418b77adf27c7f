"""What `save`, `restore` and `recover` return."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness, is_objection
from rl_checkpoint.read.prefixes import Restored, read_all
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink


@dataclass(frozen=True)
class Saved:
    """What a save has committed."""

    step: int
    calls: int
    """Calls that a restart from this checkpoint continues."""
    tokens: int
    """Their durable response tokens."""
    behind: int
    """How many of them lack their newest changes, because of the deadline, the sink or a silent capture."""
    problems: Mapping[str, str]
    """Ids in `calls=` that need attention, and why: nothing is durable, or damage, or no capture is left."""
    error: str | None
    """The text of a sink's error, if one stopped a cut."""
    seconds: float
    left_out: int = 0
    """How many live calls of the captures are not in the checkpoint, because `calls=` did not name them."""


@dataclass(frozen=True)
class Recovered(Restored):
    """Calls that were read back and resumed on captures."""

    assignment: Mapping[str, str]
    """Call id to the name of the capture that holds it now."""


@dataclass(frozen=True)
class Checkpoint(Recovered):
    """A restored checkpoint: its calls, its step and the trainer's state."""

    step: int
    state: dict[str, Any] = field(repr=False)
    policy_version: int | None = None
    """The version of the weights in it, if `save` was told."""
    later: Mapping[str, Prefix] = field(default_factory=dict)
    """The calls that began after the save. They are not resumed: the trainer will draw them again."""
    tokens_rolled_forward: int = 0
    """The generated tokens in `prefixes` and `later` that the save itself did not hold."""


class LazyPrefixes(Mapping[str, Prefix]):
    """Prefixes that are made on first use: from `held`, if a capture here has them, or else from the sink."""

    def __init__(
        self,
        table: Table,
        held: list[Mapping[str, Prefix]],
        read: Callable[[Table], Restored],
        known: Mapping[str, str],
    ) -> None:
        self._table, self._held, self._read, self._known_problems = table, held, read, known
        self._loaded: dict[str, Prefix] = {}

    def __len__(self) -> int:
        return len(self._table.call_ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.call_ids)

    def __contains__(self, call_id: object) -> bool:
        return call_id in self._table.rows

    def __getitem__(self, call_id: str) -> Prefix:
        if not self._is_at_hand(call_id):
            # Load the other calls of its last batch too, or a loop over the ids would read it once for each.
            lasts = self._table.links[self._table.bounds[1:] - 1]
            self._load(np.flatnonzero(lasts == lasts[self._table.rows[call_id]]).tolist())
        return self._loaded[call_id]

    def only(self, call_ids: Iterable[str]) -> "LazyPrefixes":
        """Those of these calls that it has. Their `values` read each batch once, and no other call."""
        rows = [self._table.rows[call_id] for call_id in call_ids if call_id in self]
        return LazyPrefixes(self._table.take(rows), self._held, self._read, self._known_problems)

    def _is_at_hand(self, call_id: str) -> bool:
        if call_id not in self._loaded:
            self._loaded.update((call_id, some[call_id]) for some in self._held if call_id in some)
        return call_id in self._loaded

    def items(self) -> ItemsView[str, Prefix]:
        return self._all().items()

    def values(self) -> ValuesView[Prefix]:
        return self._all().values()

    def _all(self) -> dict[str, Prefix]:
        call_ids = self._table.call_ids
        if len(self._loaded) < len(call_ids) == sum(map(len, self._held)):
            made = {call_id: prefix for some in self._held for call_id, prefix in some.items()}
            self._loaded = made | self._loaded
        if missing := [row for row, call_id in enumerate(call_ids) if call_id not in self._loaded]:
            self._load(missing)
        return {call_id: self._loaded[call_id] for call_id in call_ids}

    def _load(self, rows: list[int]) -> None:
        restored = self._read(
            self._table.take([row for row in rows if not self._is_at_hand(self._table.call_ids[row])])
        )
        for call_id, problem in restored.problems.items():
            if problem != self._known_problems.get(call_id) and not is_objection(problem):
                raise DamagedError(
                    f"call {call_id!r} can no longer be read as it was restored: {problem}. "
                    "Later saves sweep its records, so read prefixes before saving, or ask the capture"
                )
        self._loaded.update(restored.prefixes)

    def __repr__(self) -> str:
        return f"<{len(self)} prefixes>"


def lazily(
    table: Table,
    held: list[Mapping[str, Prefix]],
    source: Fetcher,
    freshness: Freshness,
    problems: Mapping[str, str],
) -> Mapping[str, Prefix]:
    """The table's prefixes. Those that are not `held` are read from the fetcher's sink, with its timeout."""
    read = partial(_read, source.sink, freshness, source.deadline.clock, source.deadline.seconds)
    return LazyPrefixes(table, held, read, problems) if table.call_ids else {}


def _read(sink: Sink, freshness: Freshness, clock: Clock, timeout: float, table: Table) -> Restored:
    """It is no closure, so that the result of a restore can be pickled."""
    return read_all(Fetcher(sink, Deadline(clock, timeout)), table, freshness)
