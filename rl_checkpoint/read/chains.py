"""Walking a call's chain of records.

Invariant: a record counts only if it names the batch before it as its parent, and starts where that
batch's record of the call ended. The walk stops at the first record that fails.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rl_checkpoint.format.batch import Contents, contents_of, frame_of
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher


class Loaded(NamedTuple):
    """A batch that has been verified and decoded."""

    contents: Contents
    digest: int
    nbytes: int


def load(fetcher: Fetcher, key: str, digest: int | None = None) -> Loaded | Damage:
    batch = fetcher.batch(key, digest)
    if isinstance(batch, Damage):
        return batch
    return Loaded(contents_of(batch), frame_of(batch).digest, batch.nbytes)


def walk(
    call_id: str, batches: Iterable[Loaded | Damage], length: int = 0, parent: str | None = None
) -> tuple[list[tuple[Contents, int]], int, Damage | None]:
    """Follow a call through its batches, oldest first, from its start or from the end of a known chain.

    Returns the records that count, each as a batch and a row in it; their tokens; and what ended the
    walk early, if anything did.
    """
    records: list[tuple[Contents, int]] = []
    for batch in batches:
        if isinstance(batch, Damage):
            return records, length, batch
        contents = batch.contents
        row = contents.rows.get(call_id)
        if row is None or contents.starts[row] != length or contents.parents[row] != parent:
            return records, length, Damage("batch", contents.key, "it does not continue the call")
        records.append((contents, row))
        length, parent = length + contents.counts[row], contents.key
    return records, length, None
