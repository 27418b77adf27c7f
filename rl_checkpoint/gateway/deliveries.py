"""Remembers which calls have reached their clients, across a kill of the gateway.

The store learns that only with its next save. Until then, a call that was delivered looks like one that the
kill has cut, and would go to another request too. So each delivery is first appended to a plain file, which
outlives the process without a sync.
"""

import asyncio
import hashlib
import tempfile
import time
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Self

from rl_checkpoint import config
from rl_checkpoint.runtime.pool import spawn_future

NAME = "deliveries"


class Deliveries:
    """Each line of the file is a call's id, after `+` if it was delivered, or `-` if it was claimed again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._delivered: set[str] = set()
        self._lines = 0
        self._unwritten: list[str] = []
        self._writing: Future[None] | None = None
        self._hangs_at = 0.0
        self._turn = asyncio.Lock()
        """It is fair, so replies leave in the order in which they came here."""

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

    def __iter__(self) -> Iterator[str]:
        return iter(self._delivered)

    def _apply(self, line: str) -> None:
        (self._delivered.add if line[0] == "+" else self._delivered.discard)(line[1:])
        self._lines += 1

    async def note(self, call_ids: Iterable[str], *, are_delivered: bool) -> None:
        """It waits for the file only briefly, and not at all while an earlier write hangs."""
        changed = [call_id for call_id in call_ids if (call_id in self) != are_delivered]
        for line in (lines := [f"{'+' if are_delivered else '-'}{call_id}" for call_id in changed]):
            self._apply(line)
        self._unwritten += lines
        if lines:
            async with self._turn:
                await self._write(replaces=False)

    async def keep_only(self, call_ids: Container[str]) -> None:
        """It chooses before it waits, so that a call which is delivered meanwhile stays."""
        self._delivered = {call_id for call_id in self._delivered if call_id in call_ids}
        async with self._turn:
            if self._lines > 2 * len(self._delivered):
                self._lines = len(self._delivered)
                await self._write(replaces=True)

    async def _write(self, *, replaces: bool) -> None:
        await self._until_written()  # Its own writer may have been cancelled.
        if (self._unwritten or replaces) and not (self._writing and not self._writing.done()):
            lines = [f"+{call_id}" for call_id in self._delivered] if replaces else self._unwritten
            self._unwritten = []
            self._writing = spawn_future(_write, self._path, "".join(f"{line}\n" for line in lines), replaces)
            self._hangs_at = time.monotonic() + config.GRACE
            await self._until_written()

    async def _until_written(self) -> None:
        if self._writing and not self._writing.done():
            await asyncio.wait(
                [asyncio.wrap_future(self._writing)], timeout=self._hangs_at - time.monotonic()
            )


def _write(path: Path, text: str, replaces: bool) -> None:
    with suppress(OSError):  # The store's own saves warn of a disk that fails.
        if replaces:
            path.with_suffix(".new").write_text(text)
            path.with_suffix(".new").replace(path)
        else:
            with path.open("a") as file:
                file.write(text)
