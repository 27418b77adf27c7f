"""Rolling forward: adds to a checkpoint the tokens that its weights generated after the save.

Captures keep streaming after a save. Each background save or cut of a capture is a *pass*, and each batch
says which pass it belongs to and the newest policy version in that pass. `find_since` searches these batches,
and the other functions merge what it finds into the manifest. A *source* is one opening of a capture.

Invariants:

1. Tokens are kept or dropped by when they were written. A capture's passes count in order, up to the first
   that holds a newer policy version than the checkpoint's. So whether a token is kept never depends on how
   its answer turned out.
2. A call that was trained into the saved weights never comes back. Either the save lists it as left out, or
   it was released before the save, and then only a pass that began before the save can hold it.
3. Of a capture that a recovery has retired, only the batches that the sink listed at that time count. They
   are applied before those of the captures still in use, which may have taken its calls over.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rl_checkpoint.checkpoint.handles import CaptureHandle
from rl_checkpoint.checkpoint.search import find_through
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import SavePass
from rl_checkpoint.format.manifest import CLOSED, ForwardState, Manifest, Retirement
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.streamed_records import StreamedCalls, StreamedQuery

NO_PASS_COUNTS = -1
"""A policy version below all others. A search with it keeps nothing, and only finds how much there is."""


def with_retirement(
    forward: ForwardState, retired: Collection[str], listed: Iterable[keys.Key]
) -> ForwardState:
    """Returns `forward` with the `retired` sources closed: only their batches in `listed` still count."""
    sequences: dict[str, list[int]] = {}
    for key in sorted(listed):
        if key.source in retired and forward.precedes(key) and key not in forward.retired_batches:
            sequences.setdefault(key.source, []).append(key.sequence)
    positions = {source: forward.position(source) for source in sequences}
    new = [Retirement(sequences, positions, forward.suspicions)] if sequences else []
    closed = forward.positions | dict.fromkeys(retired, CLOSED)
    return replace(forward, positions=closed, retirements=forward.retirements + new)


def find_since(
    manifest: Manifest,
    version: int,
    fetcher: Fetcher,
    workers: Sequence[CaptureHandle],
    later_versions: Sequence[int] = (),
) -> StreamedCalls:
    """Searches the batches written since the checkpoint for tokens of policy versions up to `version`.

    Older batches are read only where a chain needs them. The tokens of each of `later_versions` are found
    too, and kept apart. The workers share the reading.
    """
    forward = manifest.forward
    listed = (key for key in map(keys.parse, fetcher.listing()) if key and forward.precedes(key))
    # The batches that a recovery has listed are searched even if they are gone, so that their loss is
    # noticed.
    later = forward.retired_batches.union(listed)
    known = ReceiptTable() if version == NO_PASS_COUNTS else manifest.all_calls
    return find_through(
        workers, fetcher, StreamedQuery(keys.by_source(later), None, known, version, later_versions)
    )


def apply_streamed(manifest: Manifest, streamed: StreamedCalls) -> Manifest:
    """Returns the checkpoint with all that a search has found, in the order of invariant 3."""
    forward = manifest.forward
    in_use = set(streamed.tables)
    for sequences, positions, suspicions in forward.retirements:
        at_recovery = replace(manifest.forward, positions=positions, suspicions=suspicions)
        manifest = _with_sources(replace(manifest, forward=at_recovery), streamed, sequences)
        in_use -= sequences.keys()
    at_end = replace(forward, later=manifest.forward.later, gains=manifest.forward.gains, retirements=[])
    return _with_sources(replace(manifest, forward=at_end), streamed, in_use)


def calls_by_version(manifest: Manifest, streamed: StreamedCalls) -> list[tuple[int, ReceiptTable]]:
    """Returns, for each later version in turn, the calls written under it as they were at its end."""
    tables = dict(streamed.tables)
    result = []
    for version in sorted({version for found in streamed.later.values() for version, _ in found}):
        call_ids: set[str] = set()
        for source, found in streamed.later.items():
            if table := dict(found).get(version):
                tables[source] = tables[source].overlaid(table)
                call_ids.update(table.call_ids)
        part = streamed._replace(tables={source: table.only(call_ids) for source, table in tables.items()})
        result.append((version, apply_streamed(manifest, part).all_calls.only(call_ids).behind()))
    return result


def with_newer_calls(manifest: Manifest, calls: ReceiptTable) -> Manifest:
    """Returns the checkpoint with newer chains. Calls that it does not have are added to its `later`."""
    if not calls.call_ids:
        return manifest
    table = manifest.table
    forward = manifest.forward
    later = calls.without(table.rows)
    later.versions[:] = forward.policy_version or 0
    forward = replace(forward, later=forward.later.overlaid(later).trimmed())
    return replace(manifest, table=table.overlaid(calls.only(table.rows)).trimmed(), forward=forward)


def _with_sources(manifest: Manifest, streamed: StreamedCalls, sources: Collection[str]) -> Manifest:
    """Returns the checkpoint with what these sources streamed, and counts each call's gain in tokens."""
    table = manifest.table
    forward = manifest.forward
    best: dict[str, tuple[tuple[bool, bool, int], str]] = {}
    for source in sorted(streamed.tables.keys() & sources):
        for call_id, rank in _candidates(manifest, streamed.tables[source], streamed.passes):
            best[call_id] = max((rank, source), best.get(call_id, (rank, source)))
    winners: dict[str, list[int]] = {}
    for call_id, (_, source) in best.items():
        winners.setdefault(source, []).append(streamed.tables[source].rows[call_id])
    found = ReceiptTable.join([streamed.tables[source].take(rows) for source, rows in winners.items()])
    saved_calls = found.only(table.rows)
    gains = Counter(forward.gains)
    before = table.generated[[table.rows[call_id] for call_id in saved_calls.call_ids]]
    gains.update(dict(zip(saved_calls.call_ids, (saved_calls.generated - before).tolist(), strict=True)))
    forward = replace(forward, gains={call_id: gain for call_id, gain in gains.items() if gain > 0})
    return with_newer_calls(replace(manifest, forward=forward), found)


def _candidates(
    manifest: Manifest, found: ReceiptTable, passes: dict[str, SavePass]
) -> Iterator[tuple[str, tuple[bool, bool, int]]]:
    """Yields the calls of one source that may roll forward, each with a rank.

    If two sources have written the same call, the higher rank wins, since two hosts' clocks cannot say which
    wrote last. The rank compares three things in turn:

    1. A source wins over one that a recovery may have taken for dead.
    2. A new chain wins over one that extends the checkpoint's, because a capture starts a new chain when a
       call is begun or resumed there.
    3. The longer chain wins.
    """
    forward = manifest.forward
    known = manifest.all_calls
    trained = set(manifest.forward.trained)
    suspected = [(suspicion, set(suspicion.call_ids)) for suspicion in forward.suspicions]
    parsed = {key: keys.parse(key) for key in found.keys}
    for row, call_id in enumerate(found.call_ids):
        last_key = found.last_key(row) or ""
        key = parsed[last_key]
        saved_row = known.rows.get(call_id)
        assert key is not None
        is_after_save = passes[last_key].number >= forward.position(key.source).first_pass
        is_suspect = any(
            call_id in ids and suspicion.covers(key, passes[last_key]) for suspicion, ids in suspected
        )
        saved_key = None if saved_row is None else known.last_key(saved_row)
        extends_saved = saved_row is not None and known.first_key(saved_row) == found.first_key(row)
        if saved_row is None:  # The call began after the save, unless the save dropped it as trained.
            counts = is_after_save and call_id not in trained
        else:  # The call may have moved from this source to another, before the save or by a recovery.
            counts = (
                (is_after_save and not is_suspect)
                or extends_saved
                or saved_key is None
                or saved_key.startswith(key.source)
            )
        if counts:
            yield call_id, (not is_suspect, not extends_saved, int(found.tokens[row]))


class TokensSinceSave(NamedTuple):
    """How many tokens the captures had generated since a checkpoint, by the counters in their batches."""

    counted: int
    """The tokens up to each capture's last pass that rolls forward."""
    left_out: int
    """The tokens in the passes after that."""
    has_left_out: bool
    """Whether any pass that began after the save does not roll forward."""
    last_time: float
    """When a capture last wrote, as Unix time."""


def count_since_save(forward: ForwardState, streamed: StreamedCalls) -> TokensSinceSave:
    """Counts the tokens that a search has kept and left out, for the history and for warnings."""
    counted = Counter[str]()
    seen = Counter[str]()
    has_left_out = False
    retired = {
        source: position
        for retirement in forward.retirements
        for source, position in retirement.positions.items()
    }
    forward = replace(forward, positions=forward.positions | retired)
    for name, batch_pass in streamed.passes.items():
        source = keys.source_of(name)
        position = forward.position(source)
        end = streamed.first_left_out.get(source)
        tokens = batch_pass.generated - position.generated
        seen[source] = max(seen[source], tokens)
        if end is None or keys.sequence_of(name) < keys.sequence_of(end):
            counted[source] = max(counted[source], tokens)
        else:
            has_left_out |= batch_pass.number >= position.first_pass
    last_time = max((batch_pass.time for batch_pass in streamed.passes.values()), default=0) / 1000
    return TokensSinceSave(counted.total(), seen.total() - counted.total(), has_left_out, last_time)


def tokens_beyond_the_save(forward: ForwardState, call_ids: Iterable[str]) -> int:
    """Counts the generated tokens that rolling forward has added to these calls and to all later ones."""
    return sum(forward.gains.get(call_id, 0) for call_id in call_ids) + int(np.sum(forward.later.generated))
