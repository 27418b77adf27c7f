"""The file in which finished samples can be read while `generate` runs."""

import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn

_CATCH_UP_SECONDS = 1.0
"""How long the rows that are still to be written may hold up an exit."""

Rows = Callable[[int], Iterator[dict[str, Any]]]


def partial_path(out: Path) -> Path:
    return Path(f"{out}.partial")


class PartialOutput:
    """Appends rows from a thread while its block runs. `rows(n)` gives those ready after the first n.

    Each run writes the file anew from the store, so a line that a kill has torn does not stay.
    """

    def __init__(self, out: Path, rows: Rows, warn: Callable[[str], None]) -> None:
        self._path, self._rows, self._warn = partial_path(out), rows, warn
        self._stop = threading.Event()
        self._end = Deadline(Clock())

    def __enter__(self) -> Self:
        self._writing = spawn(self._write)
        return self

    def __exit__(self, *_: object) -> None:
        self._end = Deadline(Clock(), _CATCH_UP_SECONDS)
        self._stop.set()
        self._writing.result()

    def _write(self) -> None:
        written, poll = 0, Clock().poll
        try:
            self._path.unlink(missing_ok=True)  # An earlier run may still have it open.
            with self._path.open("xb") as file:
                while True:
                    is_last = self._stop.wait(poll)
                    for row in self._rows(written):
                        file.write(f"{json.dumps(row)}\n".encode())
                        file.flush()
                        written += 1
                        if self._end.expired:
                            return
                    if is_last:
                        return
        except OSError as error:
            self._warn(f"cannot write {self._path}, and goes on without it: {error.strerror or error}")
