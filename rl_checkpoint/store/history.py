"""A store's log of its recent starts, saves, recoveries and catch-ups, for `rl-checkpoint history`.

Each event is one small file. The log is only for people to read, so a failure to write an event fails
nothing, and a damaged event is skipped.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rl_checkpoint.config import HISTORY_EVENTS
from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format import codec
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import spawn, wait_all
from rl_checkpoint.store.layout import Store, names_in

log = logging.getLogger("rl_checkpoint")

START = "start"
SAVE = "save"
RECOVERY = "recovery"
CATCH_UP = "catch_up"
KINDS = (START, SAVE, RECOVERY, CATCH_UP)

Event = dict[str, Any]
"""An event's kind under "event", its Unix time under "time", and the fields of that kind."""

EVENT = codec.FrameType("history event", b"RLCH")
_NAME = re.compile(rf"[0-9]{{12}}-[0-9]{{12}}-({'|'.join(KINDS)})")


class HistoryWriter:
    """Writes one epoch's events, and deletes old ones by kind, so that saves never push out a start."""

    def __init__(self, store: Store, epoch: int, clock: Clock) -> None:
        self._folder = store.history
        self._epoch = epoch
        self._clock = clock
        self._names: list[str] | None = None
        self._count = 0

    def prepare(self) -> None:
        """Lists the earlier events ahead of time, so that the first new one takes only one round trip."""
        with suppress(StorageError):
            self._listed()

    def add(self, kind: str, **fields: object) -> None:
        """Writes an event of one of the `KINDS`, whose fields are plain data."""
        with self.adding(kind, **fields) as write:
            write()

    @contextmanager
    def adding(self, kind: str, **fields: object) -> Iterator[Callable[[], None]]:
        """Yields a function that writes the event, for use before the outcome is certain.

        If the block then raises, the event is deleted again.
        """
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
            parts = codec.encode_frame(
                EVENT, {"event": kind, "time": self._clock.unix_time(), **fields}
            ).parts
            old = [other for other in names if other.endswith(kind)][:-HISTORY_EVENTS]
            wait_all(spawn(self._folder.put, name, parts), spawn(self._delete, old))
        except StorageError as error:
            log.info("the store's history may lack a %s: %s", kind, error)

    def _delete(self, names: list[str]) -> None:
        self._folder.delete(names)
        self._names = [other for other in self._listed() if other not in names]


def read_history(store: Store) -> list[Event]:
    """Returns the events, oldest first."""
    events = []
    for name in sorted(filter(_NAME.fullmatch, names_in(store.history))):
        with suppress(KeyError, DamagedError):
            events.append(_decode_event(store.history.get(name)))
    return events


def _decode_event(data: codec.Bytes) -> Event:
    frame = codec.decode_frame(EVENT, data)
    with codec.decoding(EVENT):
        event = codec.typed(codec.unpack(frame.header), dict)
        codec.require(event["event"] in KINDS and type(event["time"]) is float, "an unknown event")
        return event
