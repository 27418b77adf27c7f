"""Remembers which calls have reached their clients, across a kill of the gateway. `KeptCalls` uses it.

The store learns of a delivery only with its next save. After a kill in between, the delivered call would look
like one that was cut off, and another request would get the same answer as a retry. So each delivery is first
appended to a plain file. The operating system keeps that write when the process dies, so it needs no sync.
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
from rl_checkpoint.runtime.threads import spawn_future

FILE_NAME = "deliveries"


class Deliveries:
    """The set of the delivered calls' ids, and the file that logs each change to it.

    A line of the file is a call's id, after `+` if the call was delivered, or `-` if it was claimed again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._delivered: set[str] = set()
        self._line_count = 0
        self._unwritten: list[str] = []
        self._last_write: Future[None] | None = None
        self._write_deadline = 0.0
        """When the last write counts as hung, so that replies no longer wait for it."""
        self._write_lock = asyncio.Lock()
        """An asyncio lock is fair, so replies leave in the order in which they came here."""

    @classmethod
    def open(cls, store: str, salt: bytes) -> Self:
        """Reads the file of that store, if there is one. It blocks, so call it from a thread.

        An object in a bucket cannot be appended to, so a bucket's file lies in the temporary folder, under a
        name that is made from the store's `salt`.
        """
        if "://" in store:
            name = f"rl-checkpoint-{FILE_NAME}-{hashlib.sha256(salt).hexdigest()[:24]}"
            path = Path(tempfile.gettempdir(), name)
        else:
            path = Path(store, FILE_NAME)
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
        if line[0] == "+":
            self._delivered.add(line[1:])
        else:
            self._delivered.discard(line[1:])
        self._line_count += 1

    async def note(self, call_ids: Iterable[str], *, are_delivered: bool) -> None:
        """Records whether these calls are delivered.

        A slow disk must not stop the replies. So this waits for the file only briefly, and not at all while
        an earlier write hangs.
        """
        sign = "+" if are_delivered else "-"
        lines = [sign + call_id for call_id in call_ids if (call_id in self) != are_delivered]
        for line in lines:
            self._apply(line)
        self._unwritten += lines
        if lines:
            async with self._write_lock:
                await self._flush(rewrite=False)

    async def keep_only(self, call_ids: Container[str]) -> None:
        """Forgets all other calls, and rewrites the file if most of its lines are no longer needed."""
        # The set is filtered before any wait, so that a call which is delivered during the wait stays.
        self._delivered = {call_id for call_id in self._delivered if call_id in call_ids}
        async with self._write_lock:
            if self._line_count > 2 * len(self._delivered):
                self._line_count = len(self._delivered)
                await self._flush(rewrite=True)

    @property
    def _is_writing(self) -> bool:
        return self._last_write is not None and not self._last_write.done()

    async def _flush(self, *, rewrite: bool) -> None:
        await self._wait_for_write()  # A write may still be running, if the task that began it was cancelled.
        if (self._unwritten or rewrite) and not self._is_writing:
            lines = [f"+{call_id}" for call_id in self._delivered] if rewrite else self._unwritten
            self._unwritten = []
            text = "".join(f"{line}\n" for line in lines)
            self._last_write = spawn_future(_write, self._path, text, rewrite)
            self._write_deadline = time.monotonic() + config.GRACE
            await self._wait_for_write()

    async def _wait_for_write(self) -> None:
        if self._last_write and self._is_writing:
            timeout = self._write_deadline - time.monotonic()
            await asyncio.wait([asyncio.wrap_future(self._last_write)], timeout=timeout)


def _write(path: Path, text: str, rewrite: bool) -> None:
    with suppress(OSError):  # The store's own saves warn of a disk that fails.
        if rewrite:
            path.with_suffix(".new").write_text(text)
            path.with_suffix(".new").replace(path)
        else:
            with path.open("a") as file:
                file.write(text)
