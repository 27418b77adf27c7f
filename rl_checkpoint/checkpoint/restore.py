"""`Checkpointer.restore`: for a writer, onto its captures; for a reader, only to look."""

from contextlib import ExitStack

import numpy as np

from rl_checkpoint.checkpoint import copy_batches
from rl_checkpoint.checkpoint.handles import Handle
from rl_checkpoint.checkpoint.handover import Handover
from rl_checkpoint.checkpoint.results import Checkpoint
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.prefixes import read_all
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.undo import set_undoably
from rl_checkpoint.sinks.base import place_of
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import Reader


def restore(
    run: Run,
    handles: list[Handle],
    step: int | None,
    freshness: Freshness,
    deadline: Deadline,
    undo: ExitStack,
) -> Checkpoint | None:
    handover, reader = Handover(run, handles, deadline, undo), run.reader(deadline)

    def load(manifest: Manifest) -> tuple[Manifest, Fetcher, dict[str, object]]:
        table, tokens = manifest.table, reader.tokens_of(manifest)
        handover.check_can_take([table.call_ids[row] for row in np.flatnonzero(table.depths).tolist()])
        return manifest, tokens, state.load(run.store.state, manifest.state, run.clock)

    if (found := reader.read_step(step, load)) is None:
        handover.note_hosts()
        return None
    manifest, tokens, entries = found
    sink = Fetcher(run.sink, deadline)
    if place_of(tokens.sink) != place_of(run.sink):
        copy_batches.copy_in(tokens, sink, manifest.table)
    incarnations = run.incarnations
    incarnations.note_writers(sink.listing())
    others = incarnations.select(lambda one: one.source not in handover.sources)
    # What was known belongs to the history that ends here, and no adopted call may fall back to it.
    incarnations.go_on_from(Table(), undo)
    given = handover.give(manifest.table, freshness, tokens.sink)
    run.log.check_fence()  # A newer writer's sweep must not pass for damage.
    deadline.check_not_cancelled()
    if step is None:
        run.retention.steps = manifest.steps
    else:
        run.retention.steps = reader.steps()
        run.retention.commit(manifest)
    # A call that was damaged or too stale must not fall back to the checkpoint's version of it.
    table = manifest.table
    whole = table.only(table.rows.keys() - given.problems.keys()) if given.problems else table
    incarnations.go_on_from(whole, undo)
    set_undoably(run, "state_files", manifest.state, undo)
    set_undoably(run, "has_begun", True, undo)
    incarnations.supersede(others, undo)
    handover.note_hosts()
    return Checkpoint(given.prefixes, given.problems, given.assignment, manifest.step, entries)


def look(reader: Reader, step: int | None, freshness: Freshness) -> Checkpoint | None:
    """Read a checkpoint without taking part in the run."""

    def read(manifest: Manifest) -> Checkpoint:
        found = read_all(reader.tokens_of(manifest), manifest.table, freshness)
        entries = state.load(reader.store.state, manifest.state, reader.deadline.clock)
        if found.problems:
            reader.check_still_kept(manifest.number)
        return Checkpoint(found.prefixes, found.problems, {}, manifest.step, entries)

    return reader.read_step(step, read)
