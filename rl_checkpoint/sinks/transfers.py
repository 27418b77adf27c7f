"""Moving a large object in parts, a few at a time, so that memory stays small whatever its size."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue

from rl_checkpoint.errors import StorageError
from rl_checkpoint.runtime.pool import Task, spawn, spawn_or_raise
from rl_checkpoint.sinks.files import copy_start

PART_BYTES = 8 << 20
PARTS_AT_ONCE = 4
_PIECE_BYTES = 1 << 20


class Upload:
    """Turns writes into the iterator that `send` consumes in a thread of its own.

    Nothing is sent until there is more than one part. Until then, the bytes are in `head`.
    """

    def __init__(self, send: Callable[[Iterator[bytes]], None]) -> None:
        self.head = bytearray()
        self._send = send
        self._task: Task[None] | None = None
        self._pieces: SimpleQueue[bytes | bool] = SimpleQueue()
        """After the last piece comes whether the object is whole."""
        self._room: SimpleQueue[bool] = SimpleQueue()
        """True for each piece that the sender asks for, and False once it has stopped."""

    @property
    def started(self) -> bool:
        return self._task is not None

    def take(self, data: memoryview) -> None:
        if self._task is None:
            if len(self.head) + len(data) <= PART_BYTES:
                self.head += data
                return
            self._task = spawn_or_raise(self._run)
            head, self.head = self.head, bytearray()
            self.take(memoryview(head))
        for start in range(0, len(data), _PIECE_BYTES):
            if not self._room.get():
                self._task.result()
                raise StorageError("the upload ended before its last byte")
            self._pieces.put(bytes(data[start : start + _PIECE_BYTES]))

    def finish(self) -> None:
        self._pieces.put(True)
        if self._task:
            self._task.result()

    def abandon(self) -> None:
        """The sender's iterator raises, so that the parts are discarded and the object never shows."""
        self._pieces.put(False)

    def wait(self) -> None:
        if self._task:
            self._task.wait()

    def _run(self) -> None:
        try:
            self._send(self._arriving())
        finally:
            self._room.put(False)

    def _arriving(self) -> Iterator[bytes]:
        self._room.put(True)
        while isinstance(piece := self._pieces.get(), bytes):
            self._room.put(True)
            yield piece
        if not piece:
            raise StorageError("the upload was abandoned")


class Ranges:
    """Reads an object in ranges of `PART_BYTES`, and ahead of a reader that goes through them in order."""

    def __init__(self, size: int, first: bytes, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._number, self._current = 0, first
        self._ahead: dict[int, Task[bytes]] = {}

    def read_at(self, position: int, target: memoryview) -> int:
        number, offset = divmod(position, PART_BYTES)
        if number != self._number:
            count = PARTS_AT_ONCE if number == self._number + 1 else 1
            wanted = range(number, min(number + count, -(-self._size // PART_BYTES)))
            self._ahead = {one: self._ahead.get(one) or spawn(self._range, one) for one in wanted}
            self._number, self._current = number, self._ahead.pop(number).result()
        return copy_start(self._current, offset, target)

    def _range(self, number: int) -> bytes:
        return self._fetch(number * PART_BYTES, min((number + 1) * PART_BYTES, self._size))
