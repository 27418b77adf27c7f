"""The *frame*: the checksummed container in which every batch, receipt and manifest is stored or sent.

    magic (4) | format version (u32) | header length (u64) | msgpack header, padded to 8 | body | xxh3 (u64)

The checksum at the end is also the frame's *digest*, by which other files refer to it. This module also has
the checks with which decoders validate a header.

Invariant: no byte is interpreted until the checksum over all bytes has matched. Any input ends in a value or
in one of our errors, in time and memory linear in its length.

Magic, version and checksum keep their places in every format version, so that damage and a newer format are
never mistaken for each other.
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
"""An empty dict, as msgpack."""

Bytes = bytes | bytearray | memoryview
T = TypeVar("T")

FRONT = struct.Struct("<4sIQ")
CHECKSUM = struct.Struct("<Q")
_SMALL = 256
"""Up to this many bytes, msgpack cannot be made to allocate much, so `unpack` skips its first pass."""


class FrameType(NamedTuple):
    """A type of frame: its name in messages, its first four bytes, and the version in which it is written."""

    name: str
    magic: bytes
    version: int = 1


class Frame(NamedTuple):
    """A frame whose checksum is known to match."""

    parts: tuple[Bytes, ...]
    """The stored bytes. They stay in pieces so that a large body can be written without a copy."""
    digest: int

    def to_bytes(self) -> bytes:
        """Joins the pieces."""
        return b"".join(self.parts)


class DecodedFrame(NamedTuple):
    """A frame that has been verified and split into its packed header and its body."""

    frame: Frame
    header: Bytes
    body: memoryview
    version: int


def pack(value: object, default: Any = None) -> bytes:
    """Encodes a value as msgpack. `default` converts objects that msgpack does not know."""
    packed: bytes = msgpack.packb(value, default=default, unicode_errors="surrogatepass")
    return packed


def unpack(data: Bytes) -> Any:
    """Decodes msgpack. Bad input raises one of the errors in `MALFORMED`."""
    if len(data) > _SMALL:
        # msgpack allocates a list at its stated length, so check first that the items are really there.
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        walker.skip()
    return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")


def front_of(kind: FrameType, header: object) -> bytes:
    """Returns the bytes of a frame that come before its body."""
    packed = pack(header)
    return FRONT.pack(kind.magic, kind.version, len(packed)) + packed + bytes(-len(packed) % 8)


def encode_frame(kind: FrameType, header: object, *body: Bytes) -> Frame:
    """Builds a frame from a header and the pieces of its body."""
    front = front_of(kind, header)
    checksum = xxhash.xxh3_64(front)
    for part in body:
        checksum.update(part)
    digest = checksum.intdigest()
    return Frame((front, *body, CHECKSUM.pack(digest)), digest)


def verify(kind: FrameType, pieces: Iterable[Bytes]) -> int:
    """Checks a frame's magic, checksum and version, one piece at a time, and returns its digest.

    Raises:
        DamagedError: The frame is too short, or its magic or checksum is wrong.
        FormatVersionError: The frame is intact, and newer than this release can read.
    """
    # `tail` holds back the last eight bytes seen so far, since they may be the checksum itself.
    checksum = xxhash.xxh3_64()
    front = b""
    tail = b""
    size = 0
    for given in pieces:
        piece = memoryview(given)
        size += len(piece)
        front += piece[: FRONT.size - len(front)]
        if len(piece) < CHECKSUM.size:
            piece = memoryview(tail + piece)
            tail = b""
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


def decode_frame(kind: FrameType, data: Bytes) -> DecodedFrame:
    """Verifies a frame and splits it into header and body. It raises the same errors as `verify`."""
    if not isinstance(data, Bytes):
        raise InvalidTypeError(f"a {kind.name} is read from bytes, not from {type(data).__name__}")
    # The copy keeps a caller from changing the bytes after they have been checked.
    data = bytes(data)
    end = len(data) - CHECKSUM.size
    view = memoryview(data)
    digest = verify(kind, [view])
    _, version, length = FRONT.unpack_from(view)
    body_at = FRONT.size + length + -length % 8
    if version < 1 or body_at > end:
        raise DamagedError(f"damaged {kind.name}: its frame is impossible")
    return DecodedFrame(
        Frame((data,), digest), view[FRONT.size : FRONT.size + length], view[body_at:end], version
    )


MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError, msgpack.UnpackException)
"""The errors that decoding raises on data of the wrong shape."""


def unreadable_maps(maps: Iterable[bytes]) -> dict[bytes, str]:
    """Returns the items that are not exactly one msgpack map, each with what is wrong with it."""
    faults = {}
    for packed in maps:
        try:
            # The type is tested inline because a restore runs this for every map. `typed` only gives the
            # error.
            if type(value := unpack(packed)) is not dict:
                typed(value, dict)
        except MALFORMED as error:
            faults[packed] = str(error)
    return faults


@contextmanager
def decoding(kind: FrameType) -> Iterator[None]:
    """Turns whatever the block raises on a header of the wrong shape into `DamagedError`."""
    try:
        yield
    except CheckpointError:
        raise
    except MALFORMED as error:
        raise DamagedError(f"damaged {kind.name}: malformed ({str(error)[:200]})") from error


# The checks below raise plain Python errors, which `decoding` turns into `DamagedError`.
def require(holds: object, otherwise: str) -> None:
    """Raises `ValueError` with the message `otherwise` unless the condition holds."""
    if not holds:
        raise ValueError(otherwise)


def typed(value: object, expected: type[T]) -> T:
    """Returns the value if it has exactly the expected type."""
    if type(value) is not expected:
        raise TypeError(f"{type(value).__name__} in place of {expected.__name__}")
    return value


def natural(value: object) -> int:
    """Returns the value if it is a non-negative integer that fits into an int64."""
    number = typed(value, int)
    require(0 <= number < 2**63, "a number out of range")
    return number


def naturals(value: object) -> list[int]:
    """Returns the value if it is a list of non-negative integers that fit into an int64."""
    numbers: list[int] = typed(value, list)
    require(not numbers or min(array("q", numbers)) >= 0, "a negative number")
    return numbers


def strings(value: object) -> list[str]:
    """Returns the value if it is a list of strings."""
    items: list[str] = typed(value, list)
    require(set(map(type, items)) <= {str}, "a name that is no string")
    return items
