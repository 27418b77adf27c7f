"""Copying batches between the store and a sink that lies outside it."""

from rl_checkpoint.format.batch import Batch
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.fetch import ahead, fetch
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import in_thread, result_of
from rl_checkpoint.sinks.base import Sink, list_keys, reaching


def copy_out(sink: Sink, store: Sink, table: Table, patience: float, clock: Clock) -> dict[str, str]:
    """Give the store the batches that it lacks. Returns those that the sink has lost, and how."""
    present, started = set(list_keys(store)), clock.now()
    lacking = [batch for batch in zip(table.keys, table.digests, strict=True) if batch[0] not in present]

    def copy(wanted: tuple[str, int]) -> str | None:
        batch = result_of(in_thread(fetch, sink, *wanted, clock, started), patience)
        if isinstance(batch, str):
            return batch
        store.put(batch)
        return None

    return {key: problem for (key, _), problem in zip(lacking, ahead(copy, lacking), strict=True) if problem}


def copy_in(store: Sink, sink: Sink, table: Table, clock: Clock) -> None:
    """Give the sink the batches that it lacks or has spoilt, so that workers need no way to the store."""
    present, started = set(list_keys(sink)), clock.now()

    def copy(wanted: tuple[str, int]) -> None:
        key = wanted[0]
        if key in present and isinstance(fetch(sink, *wanted, clock, started), Batch):
            return
        batch = fetch(store, *wanted, clock, started)
        if isinstance(batch, Batch):  # Else whoever reads the sink names the calls.
            with reaching(f"copy batch {key} into the sink"):
                if key in present:
                    sink.delete([key])
                sink.put(batch)

    for _ in ahead(copy, list(zip(table.keys, table.digests, strict=True))):
        pass
