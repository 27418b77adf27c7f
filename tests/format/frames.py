"""The frame as docs/format.md gives it, written without the library's codec."""

import struct

import msgpack
import xxhash


def framed(magic, packed, body=b"", version=1, length=None):
    """Any header bytes under a valid checksum."""
    data = struct.pack("<4sIQ", magic, version, len(packed) if length is None else length)
    data += packed + bytes(-len(packed) % 8) + body
    return data + struct.pack("<Q", xxhash.xxh3_64_intdigest(data))


def sealed(magic, header, body=b"", version=1):
    return framed(magic, msgpack.packb(header), body, version)


def opened(data):
    """Magic, header and body."""
    magic, version, length = struct.unpack_from("<4sIQ", data)
    assert version in (1, 2) and digest(data) == xxhash.xxh3_64_intdigest(data[:-8])
    return magic, msgpack.unpackb(data[16 : 16 + length]), data[16 + length + -length % 8 : -8]


def version_of(data):
    return int.from_bytes(data[4:8], "little")


def digest(data):
    return int.from_bytes(data[-8:], "little")
