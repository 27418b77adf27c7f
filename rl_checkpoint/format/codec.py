"""The frame around everything that is stored or sent.

Invariant: no byte is interpreted before the checksum over all of them has matched, and any input
ends in a value or in one of our errors, in time and memory linear in its length.

    magic (4) | format version (u32) | header length (u64) | msgpack header, padded to 8 | body | xxh3 (u64)

Magic, version and checksum keep their places in every format version, so that damage and a newer
format are never taken for each other.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import msgpack
import xxhash

from rl_checkpoint.errors import CheckpointError, DamagedError, FormatVersionError, InvalidTypeError

EMPTY_MAP = b"\x80"

Bytes = bytes | bytearray | memoryview
T = TypeVar("T")

FRONT = struct.Struct("<4sIQ")
CHECKSUM = struct.Struct("<Q")
_SMALL = 256


class Kind(NamedTuple):
    """A type of frame: its name in messages, its first four bytes, and the version in which it is written."""

    name: str
    magic: bytes
    version: int = 1


class Frame(NamedTuple):
    """A frame whose checksum is known to match."""

    parts: tuple[Bytes, ...]
    """The stored bytes, in pieces that nobody need join."""
    digest: int

    def to_bytes(self) -> bytes:
        return b"".join(self.parts)


class Opened(NamedTuple):
    """A frame that has been read and checked."""

    frame: Frame
    header: Bytes
    body: memoryview
    version: int


def pack(value: object, default: Any = None) -> bytes:
    packed: bytes = msgpack.packb(value, default=default, unicode_errors="surrogatepass")
    return packed


def unpack(data: Bytes) -> Any:
    if len(data) > _SMALL:
        # msgpack allocates a list at its stated length, so check first that the items are really there.
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        walker.skip()
    return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")


def front_of(kind: Kind, header: object) -> bytes:
    """All of a frame that comes before its body."""
    packed = pack(header)
    return FRONT.pack(kind.magic, kind.version, len(packed)) + packed + bytes(-len(packed) % 8)


def seal(kind: Kind, header: object, *body: Bytes) -> Frame:
    front = front_of(kind, header)
    checksum = xxhash.xxh3_64(front)
    for part in body:
        checksum.update(part)
    digest = checksum.intdigest()
    return Frame((front, *body, CHECKSUM.pack(digest)), digest)


def verify(kind: Kind, pieces: Iterable[Bytes]) -> int:
    """Check a frame's magic, checksum and version, one piece at a time, and return its digest."""
    checksum, front, tail, size = xxhash.xxh3_64(), b"", b"", 0
    for given in pieces:
        piece = memoryview(given)
        size += len(piece)
        front += piece[: FRONT.size - len(front)]
        if len(piece) < CHECKSUM.size:
            piece, tail = memoryview(tail + piece), b""
        checksum.update(tail)
        checksum.update(piece[: -CHECKSUM.size])
        tail = bytes(piece[-CHECKSUM.size :])
    if size < FRONT.size + CHECKSUM.size:
        raise DamagedError(f"damaged {kind.name}: only {size} bytes")
    magic, version, _ = FRONT.unpack(front)
    if magic != kind.magic:
        raise DamagedError(f"damaged {kind.name}, or none at all: it starts with {magic!r}")
    if tail != CHECKSUM.pack(checksum.intdigest()):
        raise DamagedError(f"damaged {kind.name}: its checksum does not match")
    if version > kind.version:
        raise FormatVersionError(
            f"this {kind.name} has format version {version}, and this release reads up to "
            f"version {kind.version}: upgrade rl-checkpoint"
        )
    return checksum.intdigest()


def unseal(kind: Kind, data: Bytes) -> Opened:
    if not isinstance(data, Bytes):
        raise InvalidTypeError(f"a {kind.name} is read from bytes, not from {type(data).__name__}")
    data = bytes(data)  # What was checked must not change afterwards.
    end = len(data) - CHECKSUM.size
    view = memoryview(data)
    digest = verify(kind, [view])
    _, version, length = FRONT.unpack_from(view)
    body_at = FRONT.size + length + -length % 8
    if version < 1 or body_at > end:
        raise DamagedError(f"damaged {kind.name}: its frame is impossible")
    return Opened(Frame((data,), digest), view[FRONT.size : FRONT.size + length], view[body_at:end], version)


MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError, msgpack.UnpackException)


def unreadable_maps(maps: Iterable[bytes]) -> dict[bytes, str]:
    """Those of these that are not one whole msgpack map, each with its fault."""
    faults = {}
    for packed in maps:
        try:
            if type(value := unpack(packed)) is not dict:
                typed(value, dict)
        except MALFORMED as error:
            faults[packed] = str(error)
    return faults


@contextmanager
def decoding(kind: Kind) -> Iterator[None]:
    """Turn whatever a header of the wrong shape raises into `DamagedError`."""
    try:
        yield
    except CheckpointError:
        raise
    except MALFORMED as error:
        raise DamagedError(f"damaged {kind.name}: malformed ({str(error)[:200]})") from error


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


def natural(value: object) -> int:
    number = typed(value, int)
    require(0 <= number < 2**63, "a number out of range")
    return number


def naturals(value: object) -> list[int]:
    numbers: list[int] = typed(value, list)
    require(not numbers or min(array("q", numbers)) >= 0, "a negative number")
    return numbers


def strings(value: object) -> list[str]:
    items: list[str] = typed(value, list)
    require(set(map(type, items)) <= {str}, "a name that is no string")
    return items
