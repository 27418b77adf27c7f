"""Copying batches between the store and a sink that lies outside it."""

from rl_checkpoint.format.batch import Batch
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.sinks.base import Sink, reaching


def copy_out(sink: Fetcher, store: Sink, present: set[str], table: Table) -> dict[str, Damage]:
    """Give the store the batches that are not `present` in it, and return those that the sink has lost."""
    lacking = [batch for batch in zip(table.keys, table.digests, strict=True) if batch[0] not in present]
    lost = {}

    def store_it(batch: Batch | Damage) -> None:
        if isinstance(batch, Damage):
            lost[batch.name] = batch
        else:
            store.put(batch)

    # Only the reads are timed. Like all else that a save writes to the store, the puts take what they take.
    batches = sink.map(lambda wanted: sink.batch(*wanted), lacking)
    for _ in Fetcher(store, Deadline(sink.deadline.clock, parent=sink.deadline)).map(store_it, batches):
        pass
    return lost


def copy_in(store: Fetcher, sink: Fetcher, table: Table) -> None:
    """Give the sink the batches that it lacks or has spoilt, so that workers need no way to the store."""
    present = set(sink.listing())

    def copy(wanted: tuple[str, int]) -> None:
        key = wanted[0]
        if key in present and isinstance(sink.batch(*wanted), Batch):
            return
        batch = store.batch(*wanted)
        if isinstance(batch, Batch):  # Else whoever reads the sink names the calls.
            with reaching(f"copy batch {key} into the sink"):
                if key in present:
                    sink.sink.delete([key])
                sink.sink.put(batch)

    for _ in sink.map(copy, zip(table.keys, table.digests, strict=True)):
        pass
