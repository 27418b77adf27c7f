"""The prefixes of the calls that a capture has just adopted. Each is copied out of its table on demand."""

import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.capture.snapshot import Snapshot
from rl_checkpoint.format.prefix import Chains, Prefix, note_origin


class Adopted(Mapping[str, Prefix]):
    """The calls as they were when admitted. Their tokens stay in memory for as long as it lives."""

    def __init__(self, calls: CallTable, place: object) -> None:
        self._unpin, self._place = calls.unpin_later.append, place
        self._groups: list[tuple[Snapshot, Chains | None]] = []

    def add(self, snapshot: Snapshot, chains: Chains | None) -> None:
        """It takes over the snapshot's pins. Add nothing after the first lookup."""
        self._groups.append((snapshot, chains))
        weakref.finalize(self, self._unpin, snapshot.rows).atexit = False

    @cached_property
    def _places(self) -> dict[str, tuple[int, int]]:
        return {
            call_id: (group, place)
            for group, (snapshot, _) in enumerate(self._groups)
            for place, call_id in enumerate(snapshot.call_ids)
        }

    def __len__(self) -> int:
        return sum(len(snapshot.rows) for snapshot, _ in self._groups)

    def __iter__(self) -> Iterator[str]:
        return (call_id for snapshot, _ in self._groups for call_id in snapshot.call_ids)

    def __contains__(self, call_id: object) -> bool:
        return call_id in self._places

    def __getitem__(self, call_id: str) -> Prefix:
        group, place = self._places[call_id]
        snapshot, chains = self._groups[group]
        prefix = snapshot.prefix(place)
        if chains and chains.depths[place]:
            first = chains.depths[:place].sum()
            its = slice(first, first + chains.depths[place])
            batches = [chains.batches[link] for link in chains.links[its].tolist()]
            note_origin(prefix, self._place, batches, chains.sizes[its].tolist())
        return prefix

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
