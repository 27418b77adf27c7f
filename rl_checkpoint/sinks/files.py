"""The file objects through which a blob is written and read a piece at a time.

Libraries such as torch catch a file's errors, and raise others that hide the cause. So each file keeps
its first failure, and raises it again when its `with` block ends.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, cast

from rl_checkpoint.errors import InvalidValueError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class _File(io.RawIOBase):
    """A position in a blob, and the first failure of its storage."""

    def __init__(self) -> None:
        self._position = 0
        self._failures: list[BaseException] = []

    def tell(self) -> int:
        return self._position

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with self:
                yield cast(BinaryIO, self)
        except Exception:
            if not self._failures:
                raise
        if self._failures:
            raise self._failures.pop()  # Keeping it would make a reference cycle through its traceback.

    @contextmanager
    def _using_storage(self) -> Iterator[None]:
        if self.closed:
            raise InvalidValueError("the file is closed")
        if self._failures:
            raise self._failures[0]
        try:
            yield
        except BaseException as error:
            self._failures.append(error)
            raise


class Writer(_File):
    """Hands each write to `take`, which must use all of it, and keep no reference to it."""

    def __init__(self, take: Callable[[memoryview], object]) -> None:
        super().__init__()
        self._take = take

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer", /) -> int:
        with self._using_storage():
            view = memoryview(data)
            if view.nbytes:
                self._take(view.cast("B"))
        self._position += view.nbytes
        return view.nbytes


class Reader(_File):
    """`read_at(position, target)` fills the start of `target`, and returns how many bytes that took."""

    def __init__(self, size: int, read_at: Callable[[int, memoryview], int]) -> None:
        super().__init__()
        self._size, self._read_at = size, read_at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise InvalidValueError(f"cannot seek to {position}, before the start of the file")
        self._position = position
        return position

    def readinto(self, target: "WriteableBuffer", /) -> int:
        """Unlike most raw files, it stops short only at the end."""
        view, start = memoryview(target), self._position
        rest = view.cast("B")[: max(self._size - start, 0)] if view.nbytes else None
        with self._using_storage():
            while rest and (count := self._read_at(self._position, rest)):
                self._position += count
                rest = rest[count:]
        return self._position - start

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(self._size - self._position, 0)
        return super().read(left if size is None or size < 0 else min(size, left)) or b""

    def readall(self) -> bytes:
        return self.read()


def copy_start(source: "ReadableBuffer", position: int, target: memoryview) -> int:
    """A `read_at` for bytes that are in memory."""
    piece = memoryview(source)[position : position + len(target)]
    target[: len(piece)] = piece
    return len(piece)
