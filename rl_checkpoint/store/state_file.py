"""The container of a state file, with a checksum for each block, so that it can be read as a stream.

A state file may be larger than memory, so it cannot be verified as a whole before it is decoded, as other
frames are (see `format/codec.py`). Instead a file of version 2 ends with a table of block checksums:

    front | body | a checksum for each block of those two | their length | the table's checksum | digest

A file of version 1 has no table, so a first pass checks the whole file and builds one.

Invariant: no block is passed to a decoder until its own checksum has matched.
"""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO

import xxhash

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import codec
from rl_checkpoint.sinks.files import BlobReader, BlobWriter, read_from_buffer

STATE = codec.FrameType("state file", b"RLCS", version=2)
BLOCK_BYTES = 1 << 20
_END = struct.Struct("<QQQ")


def write(file: BinaryIO, write_body: Callable[[BinaryIO], None], header: object) -> int:
    """Writes a state file whose body comes from `write_body`, and returns the file's digest."""
    frame = xxhash.xxh3_64()
    block = xxhash.xxh3_64()
    table = bytearray()
    length = 0

    def write_checksummed(data: memoryview) -> None:
        nonlocal length
        while piece := data[: BLOCK_BYTES - length % BLOCK_BYTES]:
            # With a copy, the checksums match the file even if another thread changes a tensor meanwhile.
            copied = bytes(piece)
            frame.update(copied)
            block.update(copied)
            file.write(copied)
            data = data[len(copied) :]
            length = length + len(copied)
            if length % BLOCK_BYTES == 0:
                table.extend(codec.CHECKSUM.pack(block.intdigest()))
                block.reset()

    with BlobWriter(write_checksummed).opened() as body:
        body.write(codec.front_of(STATE, header))
        write_body(body)
    if length % BLOCK_BYTES:
        table += codec.CHECKSUM.pack(block.intdigest())
    table += codec.CHECKSUM.pack(length)
    table += codec.CHECKSUM.pack(xxhash.xxh3_64_intdigest(table))
    frame.update(table)
    file.write(table + codec.CHECKSUM.pack(frame.intdigest()))
    return frame.intdigest()


def _damaged(why: str) -> DamagedError:
    return DamagedError(f"damaged {STATE.name}: {why}")


class StateFileReader:
    """Reads a state file, and checks each block as it is read. Damage raises `DamagedError`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        self._block_number = -1
        self._block = b""
        start = self._read_unchecked(0, codec.FRONT.size)
        # The first eight bytes are the magic and the format version.
        has_table = start[:8] == codec.front_of(STATE, {})[:8]
        self._length, self._table, self.digest = self._read_table() if has_table else self._make_table()
        with codec.decoding(STATE), self._span(0, self._length) as checked:
            _, self.version, length = codec.FRONT.unpack(checked.read(codec.FRONT.size))
            self._body_at = codec.FRONT.size + length + -length % 8
            codec.require(self.version >= 1 and self._body_at <= self._length, "its frame is impossible")
            self.header = codec.typed(codec.unpack(checked.read(length)), dict)
        self.body_bytes = self._length - self._body_at

    def body(self, start: int, stop: int) -> AbstractContextManager[BinaryIO]:
        """Opens a range of the body as a file of its own."""
        if not 0 <= start <= stop <= self.body_bytes:
            raise _damaged("its parts do not fit in it")
        return self._span(self._body_at + start, self._body_at + stop)

    def _span(self, start: int, stop: int) -> AbstractContextManager[BinaryIO]:
        return BlobReader(
            stop - start, lambda position, target: self._read_at(start + position, target)
        ).opened()

    def _read_unchecked(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def _read_table(self) -> tuple[int, bytes, int]:
        """Returns the length of the checksummed part, the table of checksums, and the file's digest."""
        end = self._size - _END.size
        if end < codec.FRONT.size:
            raise _damaged(f"only {self._size} bytes")
        length, checksum, digest = _END.unpack(self._read_unchecked(end, self._size))
        blocks = (length + BLOCK_BYTES - 1) // BLOCK_BYTES
        if length >= codec.FRONT.size and length + codec.CHECKSUM.size * blocks == end:
            table = self._read_unchecked(length, end + codec.CHECKSUM.size)
            if xxhash.xxh3_64_intdigest(table) == checksum:
                return length, table, digest
        raise _damaged("its checksum does not match")

    def _make_table(self) -> tuple[int, bytes, int]:
        """Verifies a whole file that has no table, and returns the same values as `_read_table`."""
        length = max(self._size - codec.CHECKSUM.size, 0)
        table = bytearray()

        def blocks() -> Iterator[bytes]:
            for start in range(0, length, BLOCK_BYTES):
                block = self._read_unchecked(start, min(start + BLOCK_BYTES, length))
                table.extend(codec.CHECKSUM.pack(xxhash.xxh3_64_intdigest(block)))
                yield block
            yield self._read_unchecked(length, self._size)

        digest = codec.verify(STATE, blocks())
        return length, bytes(table), digest

    def _read_at(self, position: int, target: memoryview) -> int:
        number, offset = divmod(position, BLOCK_BYTES)
        if number != self._block_number:
            block = self._read_unchecked(number * BLOCK_BYTES, min((number + 1) * BLOCK_BYTES, self._length))
            [checksum] = codec.CHECKSUM.unpack_from(self._table, number * codec.CHECKSUM.size)
            if xxhash.xxh3_64_intdigest(block) != checksum:
                raise _damaged("its checksum does not match")
            self._block_number = number
            self._block = block
        return read_from_buffer(self._block, offset, target)
