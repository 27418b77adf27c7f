"""Reading batches back from a sink.

Invariant: absent, damaged and unreachable stay apart. The first two are a batch's own problem;
the last raises.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from rl_checkpoint.errors import DamagedError, InvalidTypeError
from rl_checkpoint.format.batch import Batch, digest_of
from rl_checkpoint.runtime.clock import Clock, looks
from rl_checkpoint.sinks.base import Sink, reaching

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 8


def fetch(sink: Sink, key: str, digest: int | None, clock: Clock, since: float) -> Batch | str:
    """The batch, or what is wrong with it."""
    for _ in looks(clock, since):
        with reaching(f"read batch {key}"):
            try:
                batch = sink.get(key)
            except KeyError:
                continue
            except DamagedError as error:
                return f"batch {key} is damaged ({error})"
        if not isinstance(batch, Batch):
            raise InvalidTypeError(f"a sink's get must return a Batch, not {type(batch).__name__}")
        if batch.key != key or digest not in (None, digest_of(batch)):
            return f"batch {key} is damaged (it is not the batch that was written)"
        return batch
    return f"batch {key} is missing"


def ahead(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, in threads that run only a few items ahead of the consumer, so that memory stays bounded."""
    pool = ThreadPoolExecutor(_AT_ONCE, "rl-checkpoint-read")
    try:
        upcoming = (pool.submit(function, item) for item in items)
        pending = list(islice(upcoming, _AT_ONCE))
        while pending:
            result = pending.pop(0).result()
            pending += islice(upcoming, 1)
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
