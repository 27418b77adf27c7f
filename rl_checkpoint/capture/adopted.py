"""The prefixes of the calls that a capture has just adopted. Each is copied out of its table on demand."""

import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.format.prefix import Prefix


class Adopted(Mapping[str, Prefix]):
    """The calls as they were when it was made. Their tokens stay in memory for as long as it lives."""

    def __init__(self, calls: CallTable, call_ids: list[str]) -> None:
        self._snapshot = calls.snapshot(call_ids)
        weakref.finalize(self, calls.unpin_later.append, self._snapshot.rows).atexit = False

    @cached_property
    def _places(self) -> dict[str, int]:
        return {call_id: place for place, call_id in enumerate(self)}

    def __len__(self) -> int:
        return len(self._snapshot.rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._snapshot.call_ids)

    def __contains__(self, call_id: object) -> bool:
        return call_id in self._places

    def __getitem__(self, call_id: str) -> Prefix:
        return self._snapshot.prefix(self._places[call_id])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
