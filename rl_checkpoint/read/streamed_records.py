"""Searches a sink for the records that a capture wrote after its last receipt.

The search is needed when the capture cannot be asked: a worker has died, or the whole job has restarted. A
*source* is one opening of one capture, and the batch keys show its batches and their order.

Each record names the batch of the record before it, so a call's newest record leads back to its prompt, or to
a chain of records that is already known. Any record in the sink is a true copy of its call, whether or not
the capture ever learnt that the put had succeeded.

When a capture compacts a chain, the new record's parent is an earlier link, and the links after that one are
no longer part of the call. The search follows parents alone, so this needs no special case.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import NamedTuple, cast

from rl_checkpoint.format import keys
from rl_checkpoint.format.arrays import numbers
from rl_checkpoint.format.batch import SavePass
from rl_checkpoint.format.receipt import DEADLINE, NO_LIMIT, ReceiptTable
from rl_checkpoint.format.records import UNCHANGED_CONTEXT
from rl_checkpoint.read import chains
from rl_checkpoint.read.chains import LoadedBatch
from rl_checkpoint.read.fetch import Damage, Fetcher
from rl_checkpoint.sinks.base import abilities_of, as_storage_error


class StreamedQuery(NamedTuple):
    """What to search for."""

    keys: Mapping[str, Sequence[str]]
    """The batches to search for each source, oldest first."""
    call_ids: Sequence[str] | None = None
    """The search of a source goes back only until each of these calls is found. None means every call."""
    known: ReceiptTable = ReceiptTable()
    """Chains that need not be read again. A call counts as found only if it has a newer record than these."""
    version: int | None = None
    """The search of a source stops before its first cut or background save with a newer policy version."""
    later_versions: Sequence[int] = ()
    """The search then goes on through each of these versions in turn, and reports each separately."""


class StreamedCalls(NamedTuple):
    """What a search found."""

    tables: dict[str, ReceiptTable]
    """For each source, the newest intact chain of each call that it has written."""
    problems: dict[str, str]
    """By call id, a message for each call that may have had newer tokens in a damaged batch."""
    passes: dict[str, SavePass]
    """If the query has a version, the pass of each batch that counts, by key. For each source, the first
    batch that does not count and the newest batch are included too."""
    first_left_out: dict[str, str]
    """For each source whose search stopped at a newer version, the key of the batch at which it stopped."""
    later: dict[str, list[tuple[int, ReceiptTable]]]
    """For each source and each of `later_versions`, the newest intact chain of each call written under it."""
    damage: dict[str, tuple[int, str]]
    """If the query has a version, each damaged batch's oldest possible version and its problem, by key."""

    @classmethod
    def nothing(cls) -> "StreamedCalls":
        """Returns an empty result."""
        return cls({}, {}, {}, {}, {}, {})


class _RecordSummary(NamedTuple):
    """The fields of one record that are needed to build a receipt's row."""

    batch: LoadedBatch
    tokens: int
    context: int
    spans: tuple[int, ...]
    finish_reason: str
    parent: str | None
    limit: int


class _FoundChain(NamedTuple):
    """A call's newly found records. Unless `known` is None, they continue that row of the known chains."""

    known: int | None
    records: list[_RecordSummary]


_Ancestors = dict[str, LoadedBatch | Damage]
"""The batches that a record's parents lead to, by key and newest first, not yet checked as a chain."""


def find_streamed(fetcher: Fetcher, query: StreamedQuery) -> StreamedCalls:
    """Searches the batches of each source. Raises `StorageError` if the sink is down."""
    found = StreamedCalls.nothing()
    for source, batch_keys in query.keys.items():
        _SourceSearch(fetcher, query, found).run(source, batch_keys)
    if any(table.call_ids for table in found.tables.values()) or any(found.later.values()):
        sync(fetcher)
    return found


def sync(fetcher: Fetcher) -> None:
    """Makes every listed batch durable, since a capture may have died between a write and its sync."""
    with as_storage_error("sync the sink"):
        fetcher.call(abilities_of(fetcher.sink).sync)


def _parent(batch: LoadedBatch | Damage, call_id: str) -> str | None:
    if isinstance(batch, Damage) or call_id not in batch.contents.rows:
        return None
    return cast(str | None, batch.contents.records.parents[batch.contents.rows[call_id]])


class _SourceSearch:
    """The search of one source's batches. Each batch is read once, and kept without its tokens."""

    def __init__(self, fetcher: Fetcher, query: StreamedQuery, found: StreamedCalls) -> None:
        self._fetcher = fetcher
        self._known = query.known
        self._version = query.version
        self._found = found
        self._wanted = None if query.call_ids is None else set(query.call_ids)
        self._later_versions = query.later_versions
        self._batches: dict[str, LoadedBatch | Damage] = {}
        self._problems = found.problems

    def run(self, source: str, batch_keys: Sequence[str]) -> None:
        """Adds the source's results to `found`. `batch_keys` is oldest first."""
        found = self._found
        # The batches before index `at` are those of the versions that have been searched.
        at = len(batch_keys)
        if self._version is not None:
            at = self._count_up_to_version(batch_keys, self._version)
        if at < len(batch_keys):
            found.first_left_out[source] = batch_keys[at]
            self._load(batch_keys[-1:])
            if isinstance(newest := self._batches[batch_keys[-1]], LoadedBatch):
                found.passes[batch_keys[-1]] = newest.contents.save_pass
        found.tables[source] = self._newest_chains(source, batch_keys[:at])
        # Damage in a later version's batches takes nothing from the calls as they were before that version,
        # so their problems go to a dict that is not reported.
        self._problems = {}
        for version in self._later_versions:
            if count := self._count_up_to_version(batch_keys[at:], version):
                table = self._newest_chains(source, batch_keys[at : at + count])
                found.later.setdefault(source, []).append((version, table))
                at += count
        if at < len(batch_keys) and isinstance(uncounted := self._batches[batch_keys[at]], LoadedBatch):
            found.passes[batch_keys[at]] = uncounted.contents.save_pass

    def _newest_chains(self, source: str, batch_keys: Sequence[str]) -> ReceiptTable:
        """Returns each call's newest intact chain that ends in one of these batches."""
        found: dict[str, _FoundChain] = {}
        seen: set[str] = set()
        older = reversed(batch_keys)
        # The loop repeats only for calls whose newest chain is broken, to look for an older one.
        while scanned := self._scan_backwards(older, seen):
            newest = {call_id: key for key in reversed(scanned) for call_id in self._calls_in(key) - seen}
            checked = self._check_chains(
                {call_id: key for call_id, key in newest.items() if not self._is_known(call_id, source, key)}
            )
            for key in scanned:
                if isinstance(batch := self._batches[key], Damage):
                    for call_id in (self._known.rows.keys() if self._wanted is None else self._wanted) - seen:
                        self._note_problem(call_id, f"streamed {batch}, and may have held its newest tokens")
                for call_id in self._calls_in(key) - seen:
                    if self._is_known(call_id, source, key):
                        seen.add(call_id)
                        continue
                    chain = checked.pop(call_id, None) or self._check_chains({call_id: key})[call_id]
                    if isinstance(chain, Damage):
                        self._note_problem(call_id, f"{chain}, so its newest streamed tokens are lost")
                    else:
                        found[call_id] = chain
                        seen.add(call_id)
        return self._table(dict(sorted(found.items())))

    def _note_problem(self, call_id: str, problem: str) -> None:
        self._problems.setdefault(call_id, problem)

    def _count_up_to_version(self, batch_keys: Sequence[str], version: int) -> int:
        """Loads batches up to the first whose pass has a newer version, and returns how many precede it."""
        for count, key in enumerate(self._loading(batch_keys)):
            batch = self._batches[key]
            if isinstance(batch, Damage):
                self._found.damage[key] = version, str(batch)
            elif batch.contents.save_pass.version > version:
                return count
            else:
                self._found.passes[key] = batch.contents.save_pass
        return len(batch_keys)

    def _scan_backwards(self, older: Iterator[str], seen: set[str]) -> list[str]:
        """Loads older batches until each wanted call not in `seen` has turned up. Returns their keys."""
        missing = None if self._wanted is None else self._wanted - seen
        scanned: list[str] = []

        def keys_to_load() -> Iterator[str]:
            while (missing is None or missing) and (key := next(older, None)):
                scanned.append(key)
                if key not in self._batches:
                    yield key
                elif missing:
                    missing.difference_update(self._calls_in(key))

        for key in self._loading(keys_to_load()):
            if missing:
                missing.difference_update(self._calls_in(key))
        return scanned

    def _calls_in(self, key: str) -> AbstractSet[str]:
        batch = self._batches[key]
        return frozenset() if isinstance(batch, Damage) else batch.contents.rows.keys()

    def _loading(self, batch_keys: Iterable[str]) -> Iterator[str]:
        """Loads several batches at a time, and yields each key once its batch is loaded."""
        for key, batch in self._fetcher.map(lambda key: (key, self._read(key)), batch_keys):
            self._batches[key] = batch
            yield key

    def _read(self, key: str) -> LoadedBatch | Damage:
        if key in self._batches:
            return self._batches[key]
        batch = chains.load(self._fetcher, key)
        if isinstance(batch, Damage):
            return batch
        wanted = batch.contents.rows if self._wanted is None else self._wanted
        return batch._replace(contents=batch.contents.only(wanted, tokens=False))

    def _load(self, batch_keys: Iterable[str]) -> None:
        list(self._loading(sorted({key for key in batch_keys if key not in self._batches})))

    def _last_known(self, call_id: str) -> str | None:
        row = self._known.rows.get(call_id)
        return None if row is None else self._known.last_key(row)

    def _is_known(self, call_id: str, source: str, key: str) -> bool:
        """Returns whether the call's known chain ends in this batch, or a later one of the same source."""
        last = self._last_known(call_id)
        return (
            last is not None and last.startswith(source) and keys.sequence_of(last) >= keys.sequence_of(key)
        )

    def _trace_parents(self, records: Mapping[str, str]) -> dict[str, _Ancestors]:
        """Follows each call's record in the given batch back to its prompt or the end of its known chain.

        All calls go back together, so the number of round trips to the sink is the length of the longest
        chain.
        """
        ancestors_of: dict[str, _Ancestors] = {call_id: {} for call_id in records}
        while records:
            self._load(records.values())
            stops = {
                call_id: self._extend(ancestors_of[call_id], call_id, key) for call_id, key in records.items()
            }
            records = {call_id: key for call_id, key in stops.items() if key is not None}
        return ancestors_of

    def _extend(self, ancestors: _Ancestors, call_id: str, key: str | None) -> str | None:
        """Adds this batch and its parents, as far as they are loaded. Returns the next key to load."""
        known = self._last_known(call_id)
        while key is not None and key != known and key not in ancestors:
            if key not in self._batches:
                return key
            ancestors[key] = self._batches[key]
            key = _parent(ancestors[key], call_id)
        return None

    def _check_chains(self, newest: Mapping[str, str]) -> dict[str, _FoundChain | Damage]:
        """Returns the chain that ends in each call's record in the given batch, or what breaks it."""
        ancestors_of = self._trace_parents(newest)
        indices = dict[str, int]()
        found = list[_FoundChain]()
        links = []
        known_ends = []
        for call_id, ancestors in ancestors_of.items():
            known = self._last_known(call_id)
            oldest = next(reversed(ancestors.values()))
            continues_known = known is not None and _parent(oldest, call_id) == known
            row = self._known.rows[call_id] if continues_known else None
            found.append(_FoundChain(row, []))
            known_ends.append((0, None) if row is None else (int(self._known.tokens[row]), known))
            links += [indices.setdefault(key, len(indices)) for key in reversed(ancestors)]
        batches = {at: self._batches[key] for key, at in indices.items()}
        depths = numbers(list(map(len, ancestors_of.values())))
        walked, breaks = chains.walk(list(ancestors_of), depths, numbers(links), batches, known_ends)
        records = walked.records
        columns = (
            *(walked.owners, walked.links, records.counts, records.contexts, records.spans),
            *(records.finish_reasons, records.parents, records.heads.limits),
        )
        for index, link, *fields in zip(*(column.tolist() for column in columns), strict=True):
            found[index].records.append(_RecordSummary(cast(LoadedBatch, batches[link]), *fields))
        return {call_id: breaks.get(index, found[index]) for index, call_id in enumerate(ancestors_of)}

    def _table(self, found: dict[str, _FoundChain]) -> ReceiptTable:
        """Builds a receipt of the chains. Each call is "behind", since the capture may have held more."""
        known = self._known
        indices = dict[tuple[str, int], int]()
        links = []
        rows = []
        for row, records in found.values():
            earlier = [] if row is None else known.links[known.bounds[row] : known.bounds[row + 1]].tolist()
            batches = [(known.keys[at], known.digests[at]) for at in earlier]
            batches += [(record.batch.contents.key, record.batch.digest) for record in records]
            links += [indices.setdefault(batch, len(indices)) for batch in batches]
            rows.append((len(batches), *self._totals(_FoundChain(row, records))))
        depths, tokens, context, versions, remaining = numbers(rows).reshape(-1, 5).T
        return ReceiptTable(
            call_ids=list(found),
            reasons=numbers([DEADLINE] * len(found)),
            tokens=tokens,
            remaining=remaining,
            depths=depths,
            context=context,
            versions=versions,
            links=numbers(links),
            keys=[key for key, _ in indices],
            digests=[digest for _, digest in indices],
        )

    def _totals(self, chain: _FoundChain) -> tuple[int, int, int, int]:
        """Returns the chain's values for a receipt's `tokens`, `context`, `versions` and `remaining`."""
        tokens = context = version = 0
        limit = NO_LIMIT
        if (row := chain.known) is not None:
            columns = (self._known.tokens, self._known.context, self._known.versions, self._known.remaining)
            tokens, context, version, left = (int(column[row]) for column in columns)
            limit = NO_LIMIT if left == NO_LIMIT else tokens - context + left
        for record in chain.records:
            tokens += record.tokens
            context = context if record.context == UNCHANGED_CONTEXT else record.context
            version = record.spans[-2] if record.spans else version
            if record.finish_reason:
                limit = 0
            elif record.parent is None:
                limit = record.limit
        return tokens, context, version, NO_LIMIT if limit == NO_LIMIT else max(0, limit - tokens + context)
