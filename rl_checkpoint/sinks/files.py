"""File objects that read and write a blob a piece at a time, for model weights and other large state.

A *blob* is a named byte string in storage. A backend supplies one function that moves bytes, and gets a
binary file that `torch.save` or NumPy can use. Such libraries catch a file's errors, and raise others that
hide the cause. So each file keeps its first failure, and raises that again when the `with` block of `opened`
ends.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, cast

from rl_checkpoint.errors import InvalidValueError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class _BlobFile(io.RawIOBase):
    """What a reader and a writer share: the position in the blob, and the storage's first failure."""

    def __init__(self) -> None:
        self._position = 0
        self._failures: list[BaseException] = []

    def tell(self) -> int:
        return self._position

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Yields this file, and closes it. A failure of the storage replaces any error of the block."""
        try:
            with self:
                yield cast(BinaryIO, self)
        except Exception:
            if not self._failures:
                raise
        if self._failures:
            # The error is popped, since keeping it would make a reference cycle through its traceback.
            raise self._failures.pop()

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


class BlobWriter(_BlobFile):
    """A file that passes each write to `consume`, which must use all of it and keep no reference to it."""

    def __init__(self, consume: Callable[[memoryview], object]) -> None:
        super().__init__()
        self._consume = consume

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer", /) -> int:
        with self._using_storage():
            view = memoryview(data)
            if view.nbytes:
                self._consume(view.cast("B"))
        self._position += view.nbytes
        return view.nbytes


class BlobReader(_BlobFile):
    """A seekable file of `size` bytes.

    `read_at(position, target)` must copy bytes from that position into `target`, and return how many. It need
    not fill `target`.
    """

    def __init__(self, size: int, read_at: Callable[[int, memoryview], int]) -> None:
        super().__init__()
        self._size = size
        self._read_at = read_at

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
        """Fills `target`. Unlike most raw files, this one reads less only at the end of the blob."""
        view = memoryview(target)
        start = self._position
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


def read_from_buffer(source: "ReadableBuffer", position: int, target: memoryview) -> int:
    """Copies as much of `source`, from `position` on, as fits into `target`.

    Returns how many bytes that is.
    """
    piece = memoryview(source)[position : position + len(target)]
    target[: len(piece)] = piece
    return len(piece)
