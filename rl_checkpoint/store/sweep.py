"""The public `sweep`, for a sink that no `Checkpointer` looks after."""

import math
from collections.abc import Iterable

from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import keys
from rl_checkpoint.format.receipt import Receipt, table_of
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink, checked_sink
from rl_checkpoint.store import garbage


def sweep(sink: Sink, keep: Iterable[Receipt], *, others: bool = False, dry_run: bool = False) -> list[str]:
    """Delete the batches of a bare sink that none of the receipts in `keep` needs, and return their keys.

    Captures may go on writing meanwhile, if `keep` has a receipt of each that was cut after its last
    `resume`. What other captures wrote is left alone, unless `others=True` says that they are all gone.
    A `Checkpointer`'s batches are never touched: it sweeps them itself.
    """
    receipts = list(keep) if isinstance(keep, Iterable) else [keep]
    if not all(isinstance(receipt, Receipt) for receipt in receipts):
        raise InvalidTypeError("keep must be a list of Receipts")
    tables = sorted(map(table_of, receipts), key=lambda table: table.mark)
    judgement = garbage.Judgement(
        garbage.Needs(frozenset(key for table in tables for key in table.keys)),
        epoch=math.inf if others else 0,
        marks={table.source: table.mark for table in tables},
    )
    target = garbage.Target(checked_sink(sink), lambda name: judgement.is_batch(name, [keys.NO_RUN]))
    no_limit = Deadline(Clock())
    pile = garbage.find(target, no_limit)
    if not dry_run:
        garbage.delete(pile, no_limit)
    return pile.names
