"""Batch keys. A key is never used twice, and tells retention who wrote it and in what order.

    <run>-<epoch>-<tag of the capture's name>-<incarnation>-<sequence>

All but the sequence is the *source*: one opening of one capture. The incarnation starts with the
time of that opening, only so that a listing reads in order.
"""

import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

NO_RUN = "0"
_KEY = re.compile(r"(([0-9a-f]+)-([0-9]{1,19})-([0-9a-f]+)-[0-9a-f]+)-([0-9]{1,19})")


class Key(NamedTuple):
    """The parts of a batch's key."""

    source: str
    run: str
    epoch: int
    tag: str
    sequence: int


def token() -> str:
    """A random name. It ignores `random.seed`, which trainers set alike in every process."""
    return secrets.token_hex(6)


def tag_of(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(name.encode("utf-8", "surrogatepass"))[:12]


def new_source(unix_time: float, run: str = NO_RUN, epoch: int = 0, name: str = "") -> str:
    return f"{run}-{epoch}-{tag_of(name)}-{max(0, int(unix_time * 1e6)):014x}{secrets.token_hex(4)}"


def key_of(source: str, sequence: int) -> str:
    return f"{source}-{sequence:06d}"


def parse(key: str) -> Key | None:
    """The parts of a key, or None for a name that is not one of ours."""
    found = _KEY.fullmatch(key) if isinstance(key, str) else None
    return Key(found[1], found[2], int(found[3]), found[4], int(found[5])) if found else None


def source_of(key: str) -> str:
    return key.rpartition("-")[0]


def sequence_of(key: str) -> int:
    return int(key.rpartition("-")[2])


def by_source(batches: Iterable[Key]) -> dict[str, list[str]]:
    """Each source's keys, oldest first."""
    found: dict[str, list[str]] = {}
    for key in sorted(batches):
        found.setdefault(key.source, []).append(key_of(key.source, key.sequence))
    return found


def parse_source(source: str) -> Key | None:
    return parse(key_of(source, 0))
