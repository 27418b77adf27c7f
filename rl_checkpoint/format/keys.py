"""The keys under which batches are stored.

    <run>-<epoch>-<tag>-<incarnation>-<sequence>

A key is never used twice, and tells the garbage collector who wrote the batch and in what order:

- `run` is the id of the store, or `NO_RUN` for a capture that has no `Checkpointer`.
- `epoch` rises each time that the store is opened for writing.
- `tag` is a hash of the capture's name.
- `incarnation` tells apart captures with the same name, such as a dead worker and its replacement. It starts
  with the time of opening, only so that a listing reads in order.
- `sequence` counts the puts of that capture.

Everything before the sequence is called the *source*: it identifies one opening of one capture.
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
    """Returns a random name. It ignores `random.seed`, which trainers set alike in every process."""
    return secrets.token_hex(6)


def tag_of(name: str) -> str:
    """Returns the short hash that stands for a name in a key."""
    return xxhash.xxh3_64_hexdigest(name.encode("utf-8", "surrogatepass"))[:12]


def new_source(unix_time: float, run: str = NO_RUN, epoch: int = 0, name: str = "") -> str:
    """Returns a unique source for a capture that is being opened."""
    return f"{run}-{epoch}-{tag_of(name)}-{max(0, int(unix_time * 1e6)):014x}{secrets.token_hex(4)}"


def key_of(source: str, sequence: int) -> str:
    """Returns the key of a source's put with this sequence number."""
    return f"{source}-{sequence:06d}"


def parse(key: str) -> Key | None:
    """Returns the parts of a key, or None for a name that is not a batch's key."""
    found = _KEY.fullmatch(key) if isinstance(key, str) else None
    return Key(found[1], found[2], int(found[3]), found[4], int(found[5])) if found else None


def source_of(key: str) -> str:
    """Returns the source of a valid key."""
    return key.rpartition("-")[0]


def sequence_of(key: str) -> int:
    """Returns the sequence number of a valid key."""
    return int(key.rpartition("-")[2])


def by_source(batches: Iterable[Key]) -> dict[str, list[str]]:
    """Groups keys by their source, oldest first within each."""
    found: dict[str, list[str]] = {}
    for key in sorted(batches):
        found.setdefault(key.source, []).append(key_of(key.source, key.sequence))
    return found


def parse_source(source: str) -> Key | None:
    """Returns the parts of a source, as a key with sequence 0, or None if it is not a source."""
    return parse(key_of(source, 0))
