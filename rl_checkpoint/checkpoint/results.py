"""The results of `Checkpointer.save`, `restore` and `recover`, and the lazy mapping of their prefixes."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness, is_version_problem
from rl_checkpoint.read.prefixes import Restored, read_all
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink


@dataclass(frozen=True)
class Saved:
    """What `Checkpointer.save` has committed.

    Attributes:
        step: The checkpoint's step.
        calls: How many calls a restart from this checkpoint continues.
        tokens: How many response tokens of these calls are durable.
        behind: How many of these calls lack their newest changes, because time ran out, the sink failed or
            their capture did not answer.
        problems: The ids in `calls=` that need attention, each with the reason: nothing of the call is
            durable, a batch is damaged, or no capture is known to hold it.
        error: The text of the sink's error, if one kept a capture from writing.
        seconds: How long the save took.
        left_out: How many of the captures' calls are not in the checkpoint, because `calls=` did not
            name them.
    """

    step: int
    calls: int
    tokens: int
    behind: int
    problems: Mapping[str, str]
    error: str | None
    seconds: float
    left_out: int = 0


@dataclass(frozen=True)
class Recovered(Restored):
    """The calls that `Checkpointer.recover` has resumed on the surviving captures.

    Attributes:
        prefixes: Each call's prompt and response so far, by id. Those that went to other processes are read
            from the sink on first use. Use them before later saves delete their batches, or the lookup
            raises `DamagedError`.
        problems: The calls that are missing from `prefixes`, or shorter than they were saved, each with
            the reason.
        assignment: For each call's id, the name of the capture that holds it now.
    """

    assignment: Mapping[str, str]


@dataclass(frozen=True)
class Checkpoint(Recovered):
    """A checkpoint, as `Checkpointer.restore` returns it.

    Attributes:
        prefixes: Each call's prompt and response so far, by id. Those that went to other processes are read
            from the sink on first use. Use them before later saves delete their batches, or the lookup
            raises `DamagedError`.
        problems: The calls that are missing from `prefixes`, or shorter than they were saved, each with
            the reason.
        assignment: For each call's id, the name of the capture that holds it now. It is empty after a
            read-only restore.
        step: The step that was passed to `save`.
        state: The trainer's state. Tensors are on the CPU.
        policy_version: The version of the saved weights, if `save` was given one.
        later: The calls that began after the save, by id. They are not resumed, because the trainer's
            data cursor has gone back. When it draws such a call's prompt again, pass the prefix to
            `Capture.resume`.
        tokens_rolled_forward: How many generated tokens in `prefixes` and `later` were written after
            the save.
    """

    step: int
    state: dict[str, Any] = field(repr=False)
    policy_version: int | None = None
    later: Mapping[str, Prefix] = field(default_factory=dict)
    tokens_rolled_forward: int = 0


class LazyPrefixes(Mapping[str, Prefix]):
    """A mapping from call id to prefix that loads tokens on first use, to keep them out of the driver.

    Args:
        table: The calls, and the batches that hold them.
        held: The prefixes that captures in this process have already read.
        read: Reads the other calls from the sink.
        known_problems: The problems that the restore has reported. Any new one raises `DamagedError`.
    """

    def __init__(
        self,
        table: ReceiptTable,
        held: list[Mapping[str, Prefix]],
        read: Callable[[ReceiptTable], Restored],
        known_problems: Mapping[str, str],
    ) -> None:
        self._table = table
        self._held = held
        self._read = read
        self._known_problems = known_problems
        self._loaded: dict[str, Prefix] = {}

    def __len__(self) -> int:
        return len(self._table.call_ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.call_ids)

    def __contains__(self, call_id: object) -> bool:
        return call_id in self._table.rows

    def __getitem__(self, call_id: str) -> Prefix:
        if not self._load_if_held(call_id):
            # Load the other calls of its last batch too, or a loop over the ids would read it once for each.
            last_batches = self._table.links[self._table.bounds[1:] - 1]
            self._load(np.flatnonzero(last_batches == last_batches[self._table.rows[call_id]]).tolist())
        return self._loaded[call_id]

    def only(self, call_ids: Iterable[str]) -> "LazyPrefixes":
        """Returns the mapping for those of these calls that it has.

        The result's `values` reads each batch once, and loads no other call.
        """
        rows = [self._table.rows[call_id] for call_id in call_ids if call_id in self]
        return LazyPrefixes(self._table.take(rows), self._held, self._read, self._known_problems)

    def _load_if_held(self, call_id: str) -> bool:
        """Takes the prefix from a capture in this process, if one has it. Returns whether it is loaded."""
        if call_id not in self._loaded:
            self._loaded.update(
                (call_id, prefixes[call_id]) for prefixes in self._held if call_id in prefixes
            )
        return call_id in self._loaded

    def items(self) -> ItemsView[str, Prefix]:
        return self._all().items()

    def values(self) -> ValuesView[Prefix]:
        return self._all().values()

    def _all(self) -> dict[str, Prefix]:
        call_ids = self._table.call_ids
        # If captures in this process hold all the calls, making their prefixes together is fastest.
        if len(self._loaded) < len(call_ids) == sum(map(len, self._held)):
            made = {call_id: prefix for prefixes in self._held for call_id, prefix in prefixes.items()}
            self._loaded = made | self._loaded
        if missing := [row for row, call_id in enumerate(call_ids) if call_id not in self._loaded]:
            self._load(missing)
        return {call_id: self._loaded[call_id] for call_id in call_ids}

    def _load(self, rows: list[int]) -> None:
        restored = self._read(
            self._table.take([row for row in rows if not self._load_if_held(self._table.call_ids[row])])
        )
        for call_id, problem in restored.problems.items():
            if problem != self._known_problems.get(call_id) and not is_version_problem(problem):
                raise DamagedError(
                    f"call {call_id!r} can no longer be read as it was restored: {problem}. "
                    "Later saves sweep its records, so read prefixes before saving, or ask the capture"
                )
        self._loaded.update(restored.prefixes)

    def __repr__(self) -> str:
        return f"<{len(self)} prefixes>"


def lazy_prefixes(
    table: ReceiptTable,
    held: list[Mapping[str, Prefix]],
    source: Fetcher,
    freshness: Freshness,
    problems: Mapping[str, str],
) -> Mapping[str, Prefix]:
    """Returns the table's prefixes as a mapping that loads them on first use.

    Those that are not `held` are read from the sink of `source`, with the same timeout.
    """
    read = partial(_read, source.sink, freshness, source.deadline.clock, source.deadline.seconds)
    return LazyPrefixes(table, held, read, problems) if table.call_ids else {}


def _read(sink: Sink, freshness: Freshness, clock: Clock, timeout: float, table: ReceiptTable) -> Restored:
    """Reads a table's prefixes. This is not a closure, so that the result of a restore can be pickled."""
    return read_all(Fetcher(sink, Deadline(clock, timeout)), table, freshness)
