"""A store's short history of starts, saves and recoveries, one small file for each.

It is only for people to read. So a failure to write it fails nothing, and a damaged event is passed over.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rl_checkpoint.config import HISTORY_EVENTS
from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format import event
from rl_checkpoint.format.event import Event
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.pool import finish, spawn
from rl_checkpoint.store.layout import Store, names_in

log = logging.getLogger("rl_checkpoint")

_NAME = re.compile(rf"[0-9]{{12}}-[0-9]{{12}}-({'|'.join(event.KINDS)})")


class History:
    """Writes the events of one epoch. Each kind has a limit of its own, so saves never push out a start."""

    def __init__(self, store: Store, epoch: int, clock: Clock) -> None:
        self._folder, self._epoch, self._clock = store.history, epoch, clock
        self._names: list[str] | None = None
        self._count = 0

    def prepare(self) -> None:
        """List the earlier events, so that the first new one takes only one round trip."""
        with suppress(StorageError):
            self._listed()

    def add(self, kind: str, **fields: object) -> None:
        with self.adding(kind, **fields) as write:
            write()

    @contextmanager
    def adding(self, kind: str, **fields: object) -> Iterator[Callable[[], None]]:
        """Gives what writes the event before its outcome is certain. If the block raises, it is deleted."""
        self._count += 1
        name = f"{self._epoch:012d}-{self._count:012d}-{kind}"
        try:
            yield lambda: self._write(name, kind, fields)
        except Exception:
            if self._names and name in self._names:
                with suppress(StorageError):
                    self._delete([name])
            raise

    def _listed(self) -> list[str]:
        if self._names is None:
            self._folder.make()
            self._folder.discard_unfinished(self._folder.unfinished())
            self._names = sorted(filter(_NAME.fullmatch, self._folder.names()))
        return self._names

    def _write(self, name: str, kind: str, fields: dict[str, object]) -> None:
        try:
            names = self._listed()
            names.append(name)
            parts = event.to_parts({"event": kind, "time": self._clock.unix_time(), **fields})
            old = [one for one in names if one.endswith(kind)][:-HISTORY_EVENTS]
            finish(spawn(self._folder.put, name, parts), spawn(self._delete, old))
        except StorageError as error:
            log.info("the store's history may lack a %s: %s", kind, error)

    def _delete(self, names: list[str]) -> None:
        self._folder.delete(names)
        self._names = [one for one in self._listed() if one not in names]


def read_history(store: Store) -> list[Event]:
    """The events, oldest first."""
    events = []
    for name in sorted(filter(_NAME.fullmatch, names_in(store.history))):
        with suppress(KeyError, DamagedError):
            events.append(event.from_bytes(store.history.get(name)))
    return events
