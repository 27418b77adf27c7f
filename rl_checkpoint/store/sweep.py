"""Deleting the batches that nobody needs."""

from collections.abc import Callable, Iterable

from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import keys
from rl_checkpoint.format.receipt import Receipt
from rl_checkpoint.sinks.base import FolderSink, Sink, checked_sink, list_keys, reaching


def sweep(sink: Sink, keep: Iterable[Receipt], *, others: bool = False, dry_run: bool = False) -> list[str]:
    """Delete the batches of a bare sink that none of the receipts in `keep` needs, and return their keys.

    Captures may go on writing meanwhile, if `keep` has a receipt of each that was cut after its last
    `resume`. What other captures wrote is left alone, unless `others=True` says that they are all gone.
    A `Checkpointer`'s batches are never touched: it sweeps them itself.
    """
    receipts = list(keep) if isinstance(keep, Iterable) else [keep]
    if not all(isinstance(receipt, Receipt) for receipt in receipts):
        raise InvalidTypeError("keep must be a list of Receipts")
    tables = sorted((receipt._table for receipt in receipts), key=lambda table: table.mark)
    needed = {key for table in tables for key in table.keys}
    marks = {table.source: table.mark for table in tables}

    def is_garbage(name: str) -> bool:
        key = keys.parse(name)
        if key is None or key.run != keys.NO_RUN or name in needed:
            return False
        return key.sequence < marks[key.source] if key.source in marks else others

    return delete_garbage(checked_sink(sink), is_garbage, dry_run=dry_run)


def delete_garbage(sink: Sink, is_garbage: Callable[[str], bool], *, dry_run: bool = False) -> list[str]:
    garbage = list(filter(is_garbage, list_keys(sink)))
    if not dry_run:
        with reaching("delete from the sink"):
            if garbage:
                sink.delete(garbage)
            if isinstance(sink, FolderSink):
                sink.folder.discard_partial(is_garbage)
    return garbage
