"""What `save`, `restore` and `recover` return."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.prefixes import Restored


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


class LazyPrefixes(Mapping[str, Prefix]):
    """Prefixes that went straight from the sink to their workers. Here they are read on first use."""

    def __init__(
        self,
        table: Table,
        loaded: dict[str, Prefix],
        read: Callable[[Table], Restored],
        known: Mapping[str, str],
    ) -> None:
        self._table, self._loaded, self._read, self._known_problems = table, loaded, read, known

    def __len__(self) -> int:
        return len(self._table.call_ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.call_ids)

    def __contains__(self, call_id: object) -> bool:
        return call_id in self._table.rows

    def __getitem__(self, call_id: str) -> Prefix:
        if call_id not in self._loaded:
            # Load the other calls of its last batch too, or a loop over the ids would read it once for each.
            lasts = self._table.links[self._table.bounds[1:] - 1]
            self._load(np.flatnonzero(lasts == lasts[self._table.rows[call_id]]).tolist())
        return self._loaded[call_id]

    def items(self) -> ItemsView[str, Prefix]:
        self._load(list(range(len(self))))
        return super().items()

    def values(self) -> ValuesView[Prefix]:
        self._load(list(range(len(self))))
        return super().values()

    def _load(self, rows: list[int]) -> None:
        restored = self._read(
            self._table.take([row for row in rows if self._table.call_ids[row] not in self._loaded])
        )
        for call_id, problem in restored.problems.items():
            if problem != self._known_problems.get(call_id):
                raise DamagedError(
                    f"call {call_id!r} can no longer be read as it was restored: {problem}. "
                    "Later saves sweep its records, so read prefixes before saving, or ask the capture"
                )
        self._loaded.update(restored.prefixes)

    def __repr__(self) -> str:
        return f"<{len(self)} prefixes>"
