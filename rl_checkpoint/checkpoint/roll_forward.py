"""Adding to a checkpoint what its captures made durable afterwards, as far as the saved weights made it.

Invariants:

1. Calls are cut by time. A capture's passes count in order, up to the first that holds a newer policy
   version than the checkpoint's. So whether a token is kept never depends on how its answer turned out.
2. A call that was trained into the saved weights never comes back. It was left out of the save, or
   released before it, and then only a pass that began before the save can hold it.
3. Of a capture that a recovery has retired, only the batches count that the sink listed at that time. They
   come before those of any capture that was still in use, since that may have taken its calls over.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rl_checkpoint.checkpoint.handles import Handle
from rl_checkpoint.checkpoint.search import find_through
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import Pass
from rl_checkpoint.format.manifest import CLOSED, Forward, Manifest, Retirement
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.streamed_records import Query, Streamed

NO_PASS_COUNTS = -1
"""As a policy version: search only to see how much there is."""


def retiring(forward: Forward, retired: Collection[str], listed: Iterable[keys.Key]) -> Forward:
    """With these sources closed, but for their batches in `listed` that follow the checkpoint."""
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
    workers: Sequence[Handle],
    later_versions: Sequence[int] = (),
) -> Streamed:
    """Search the batches that were written since the checkpoint, and no others if that will do."""
    forward = manifest.forward
    listed = (key for key in map(keys.parse, fetcher.listing()) if key and forward.precedes(key))
    later = forward.retired_batches.union(listed)  # So the loss of one that a recovery has seen is noticed.
    known = Table() if version == NO_PASS_COUNTS else manifest.all_calls
    return find_through(workers, fetcher, Query(keys.by_source(later), None, known, version, later_versions))


def rolled(manifest: Manifest, streamed: Streamed) -> Manifest:
    """The checkpoint with all that was found: first what each recovery has retired, and then the rest."""
    forward, in_use = manifest.forward, set(streamed.tables)
    for sequences, positions, suspicions in forward.retirements:
        then = replace(manifest.forward, positions=positions, suspicions=suspicions)
        manifest = _with_sources(replace(manifest, forward=then), streamed, sequences)
        in_use -= sequences.keys()
    now = replace(forward, later=manifest.forward.later, gains=manifest.forward.gains, retirements=[])
    return _with_sources(replace(manifest, forward=now), streamed, in_use)


def grown(manifest: Manifest, streamed: Streamed) -> list[tuple[int, Table]]:
    """For each later version, oldest first: the calls that its passes hold, rolled forward through it."""
    tables, result = dict(streamed.tables), []
    for version in sorted({version for found in streamed.later.values() for version, _ in found}):
        call_ids: set[str] = set()
        for source, found in streamed.later.items():
            if table := dict(found).get(version):
                tables[source] = tables[source].overlaid(table)
                call_ids.update(table.call_ids)
        part = streamed._replace(tables={source: table.only(call_ids) for source, table in tables.items()})
        result.append((version, rolled(manifest, part).all_calls.only(call_ids).behind()))
    return result


def advanced(manifest: Manifest, calls: Table) -> Manifest:
    """The checkpoint with these newer chains, of its own calls and of later ones."""
    if not calls.call_ids:
        return manifest
    table, forward = manifest.table, manifest.forward
    later = calls.without(table.rows)
    later.versions[:] = forward.policy_version or 0
    forward = replace(forward, later=forward.later.overlaid(later).trimmed())
    return replace(manifest, table=table.overlaid(calls.only(table.rows)).trimmed(), forward=forward)


def _with_sources(manifest: Manifest, streamed: Streamed, sources: Collection[str]) -> Manifest:
    """The checkpoint with what these sources streamed."""
    table, forward = manifest.table, manifest.forward
    best: dict[str, tuple[tuple[bool, bool, int], str]] = {}
    for source in sorted(streamed.tables.keys() & sources):
        for call_id, rank in _candidates(manifest, streamed.tables[source], streamed.passes):
            best[call_id] = max((rank, source), best.get(call_id, (rank, source)))
    winners: dict[str, list[int]] = {}
    for call_id, (_, source) in best.items():
        winners.setdefault(source, []).append(streamed.tables[source].rows[call_id])
    found = Table.join([streamed.tables[source].take(rows) for source, rows in winners.items()])
    ours, gains = found.only(table.rows), Counter(forward.gains)
    before = table.generated[[table.rows[call_id] for call_id in ours.call_ids]]
    gains.update(dict(zip(ours.call_ids, (ours.generated - before).tolist(), strict=True)))
    return advanced(replace(manifest, forward=replace(forward, gains=dict(+gains))), found)


def _candidates(
    manifest: Manifest, found: Table, passes: dict[str, Pass]
) -> Iterator[tuple[str, tuple[bool, bool, int]]]:
    """The calls of one source that count, each with its rank, in case another source has written it too.

    Two hosts' clocks cannot say which wrote last. But a capture writes a first record when a call is begun
    or resumed there, so such a chain is newer than one that merely goes on from the checkpoint.
    """
    forward, known, trained = manifest.forward, manifest.all_calls, set(manifest.forward.trained)
    suspected = [(suspicion, set(suspicion.call_ids)) for suspicion in forward.suspicions]
    parsed = {key: keys.parse(key) for key in found.keys}
    for row, call_id in enumerate(found.call_ids):
        name = found.last_key(row) or ""
        key, at = parsed[name], known.rows.get(call_id)
        assert key is not None
        is_since = passes[name].number >= forward.position(key.source).first_pass
        is_suspect = any(call_id in ids and one.covers(key, passes[name]) for one, ids in suspected)
        last = None if at is None else known.last_key(at)
        goes_on = at is not None and known.first_key(at) == found.first_key(row)
        if at is None:
            counts = is_since and call_id not in trained
        else:  # The call may have moved from this source to another, before the save or by a recovery.
            counts = (is_since and not is_suspect) or goes_on or last is None or last.startswith(key.source)
        if counts:
            yield call_id, (not is_suspect, not goes_on, int(found.tokens[row]))


class Extent(NamedTuple):
    """How much the captures had generated since a checkpoint, by their own counts."""

    counted: int
    """The tokens up to each capture's last pass that counts."""
    left_out: int
    """The tokens after that, as far as they had been seen by a pass."""
    has_left_out: bool
    last_time: float
    """When a capture last wrote, as Unix time."""


def extent(forward: Forward, streamed: Streamed) -> Extent:
    counted, seen, has_left_out = Counter[str](), Counter[str](), False
    retired = {source: at for one in forward.retirements for source, at in one.positions.items()}
    forward = replace(forward, positions=forward.positions | retired)
    for name, its_pass in streamed.passes.items():
        source = keys.source_of(name)
        position, end = forward.position(source), streamed.first_left_out.get(source)
        tokens = its_pass.generated - position.generated
        seen[source] = max(seen[source], tokens)
        if end is None or keys.sequence_of(name) < keys.sequence_of(end):
            counted[source] = max(counted[source], tokens)
        else:
            has_left_out |= its_pass.number >= position.first_pass
    last_time = max((one.time for one in streamed.passes.values()), default=0) / 1000
    return Extent(counted.total(), seen.total() - counted.total(), has_left_out, last_time)


def tokens_beyond_the_save(forward: Forward, call_ids: Iterable[str]) -> int:
    """The generated tokens that rolling forward has kept of these calls, and of all the later ones."""
    return sum(forward.gains.get(call_id, 0) for call_id in call_ids) + int(np.sum(forward.later.generated))
