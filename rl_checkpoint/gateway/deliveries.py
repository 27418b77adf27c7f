"""Remembers which calls have reached their clients, across a kill of the gateway.

The store learns that only with its next save. Until then, a call that was delivered looks like one that the
kill has cut, and would go to another request too. So each delivery is first appended to a plain file, which
outlives the process without a sync.
"""

import asyncio
import hashlib
import logging
import tempfile
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Self

from rl_checkpoint import config
from rl_checkpoint.runtime.pool import spawn_future

log = logging.getLogger("rl_checkpoint")

NAME = "deliveries"


class Deliveries:
    """Each line of the file is a call's id, after `+` if it was delivered, or `-` if it was claimed again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._delivered: set[str] = set()
        self._lines = 0
        self._unwritten: list[str] = []
        self._is_rewritten = False
        """Whether the unwritten lines are to replace the file."""
        self._writing: Future[None] | None = None
        self._is_late = False

    @classmethod
    def open(cls, store: str, salt: bytes) -> Self:
        """A bucket cannot be appended to, so its file lies on this machine."""
        if "://" in store:
            path = Path(
                tempfile.gettempdir(), f"rl-checkpoint-{NAME}-{hashlib.sha256(salt).hexdigest()[:24]}"
            )
        else:
            path = Path(store, NAME)
        deliveries = cls(path)
        with suppress(OSError):
            for line in path.read_text(errors="replace").split():
                deliveries._apply(line)
        return deliveries

    def __contains__(self, call_id: str) -> bool:
        return call_id in self._delivered

    def _apply(self, line: str) -> None:
        (self._delivered.add if line[0] == "+" else self._delivered.discard)(line[1:])
        self._lines += 1

    async def note(self, call_ids: Iterable[str], *, are_delivered: bool) -> None:
        """It waits for the file only briefly, and not at all once a write has been late."""
        changed = [call_id for call_id in call_ids if (call_id in self) != are_delivered]
        for line in (lines := [f"{'+' if are_delivered else '-'}{call_id}" for call_id in changed]):
            self._apply(line)
        self._unwritten += lines
        if lines:
            await self._flush()

    async def keep_only(self, call_ids: Container[str]) -> None:
        self._delivered = {call_id for call_id in self._delivered if call_id in call_ids}
        if self._lines > 2 * len(self._delivered):
            self._unwritten = [f"+{call_id}" for call_id in self._delivered]
            self._lines, self._is_rewritten = len(self._unwritten), True
            await self._flush()

    async def _flush(self) -> None:
        """One write is under way at a time, and takes all the lines that have come by its start."""
        while self._unwritten or self._is_rewritten or (self._writing and not self._writing.done()):
            if not self._writing or self._writing.done():
                text, write = "".join(f"{line}\n" for line in self._unwritten), self._writer()
                self._unwritten, self._is_rewritten, self._is_late = [], False, False
                self._writing = spawn_future(write, text)
            if not self._is_late:
                await asyncio.wait([asyncio.wrap_future(self._writing)], timeout=config.GRACE)
                self._is_late = not self._writing.done()
            if self._is_late:
                return

    def _writer(self) -> Callable[[str], None]:
        path, replaces = self._path, self._is_rewritten

        def write(text: str) -> None:
            with suppress(OSError):  # The store's own saves warn of a disk that fails.
                with (target := path.with_suffix(".new") if replaces else path).open(
                    "w" if replaces else "a"
                ) as file:
                    file.write(text)
                if replaces:
                    target.replace(path)

        return write
