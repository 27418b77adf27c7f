"""A key-value table in a temporary SQLite file.

`generate` keeps its prompts and its finished samples in such tables, so that its memory does not grow with
the length of the job. Nothing here is durable: a restart fills the tables again.
"""

import sqlite3
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from rl_checkpoint.errors import StorageError

_ROWS_AT_ONCE = 64


class ScratchTable:
    """Values by key, in the order in which they were added. Any thread may use the table."""

    def __init__(self) -> None:
        # SQLite unlinks the file of a nameless database at once, so not even a kill leaves it behind.
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close).atexit = False
        self._lock = threading.RLock()
        self._count = 0
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("CREATE TABLE items (key TEXT UNIQUE, value BLOB)")

    def __len__(self) -> int:
        return self._count

    def add(self, key: str, value: bytes) -> bool:
        """Adds a value and returns True. Returns False, and changes nothing, if the key is taken."""
        with self._lock:
            self._execute("INSERT OR IGNORE INTO items VALUES (?, ?)", key, value)
            before = self._count
            self._count = self._database.total_changes
            return self._count > before

    def get(self, key: str) -> bytes | None:
        """Returns the key's value, or None if the table lacks the key."""
        found = self._execute("SELECT value FROM items WHERE key = ?", key)
        return found[0][0] if found else None

    def values(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """Yields the values from position `start` up to `stop`, which by default is the end."""
        stop = self._count if stop is None else stop
        for first in range(start, stop, _ROWS_AT_ONCE):
            query = "SELECT value FROM items WHERE rowid > ? AND rowid <= ? ORDER BY rowid"
            yield from (value for (value,) in self._execute(query, first, min(first + _ROWS_AT_ONCE, stop)))

    def _execute(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            try:
                return self._database.execute(query, values).fetchall()
            except sqlite3.OperationalError as error:
                raise StorageError(
                    f"cannot use a temporary file ({error}): set TMPDIR to a disk with room"
                ) from None
