"""Finding the records that a capture streamed after its last receipt, when it cannot be asked.

Each record names the batch of the record before it, so a call's newest record leads back to its prompt, or
to a chain that is already known. Every record is a true copy of the call, whether or not the capture ever
learnt that its put had landed.

After a rewrite, a record may name any earlier link of its call's chain. The links after that one are then no
part of the call. A search goes by the parents alone, so it needs no case for this.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import NamedTuple, cast

from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import Pass
from rl_checkpoint.format.receipt import DEADLINE, NO_LIMIT, Table, numbers
from rl_checkpoint.format.records import UNCHANGED_CONTEXT
from rl_checkpoint.read import chains
from rl_checkpoint.read.chains import Loaded
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.sinks.base import abilities_of, reaching


class Query(NamedTuple):
    """What to search for."""

    keys: Mapping[str, Sequence[str]]
    """The batches to search for each source, oldest first."""
    call_ids: Sequence[str] | None = None
    """A source's search goes back only until each of these has been found. None stands for every call."""
    known: Table = Table()
    """Chains that need not be read again. A call is found only if it has a newer record than its own here."""
    version: int | None = None
    """A source's search ends before its first pass that holds a newer policy version than this."""
    later_versions: Sequence[int] = ()
    """The search then goes on through each of these in the same way, and keeps their results apart."""


class Streamed(NamedTuple):
    """What a search found."""

    tables: dict[str, Table]
    """For each source, the newest whole chain of each call that it has streamed."""
    problems: dict[str, str]
    """The calls that may have had newer tokens in a batch that is damaged."""
    passes: dict[str, Pass]
    """Given a version, by key: the pass of each batch that counts, of the next, and of a source's newest."""
    first_left_out: dict[str, str]
    """For each source whose search ended at a newer version, the key of that batch."""
    later: dict[str, list[tuple[int, Table]]]
    """For each source and later version, the newest whole chain of each call in that version's passes."""
    damage: dict[str, tuple[int, str]]
    """Given a version: each damaged batch, with the oldest version that it may be of, and its problem."""

    @classmethod
    def nothing(cls) -> "Streamed":
        return cls({}, {}, {}, {}, {}, {})


class _Record(NamedTuple):
    """What a table needs of one record."""

    batch: Loaded
    tokens: int
    context: int
    spans: tuple[int, ...]
    finish_reason: str
    parent: str | None
    limit: int


class _Chain(NamedTuple):
    """A call's records. They continue row `known` of the known chains, unless that is None."""

    known: int | None
    records: list[_Record]


_Line = dict[str, Loaded | Damage]
"""The batches that a record's parents lead to, newest first. They have not been checked as a chain."""


def find_streamed(fetcher: Fetcher, query: Query) -> Streamed:
    found = Streamed.nothing()
    for source, its_keys in query.keys.items():
        _Search(fetcher, query, found).run(source, its_keys)
    if any(table.call_ids for table in found.tables.values()) or any(found.later.values()):
        sync(fetcher)
    return found


def sync(fetcher: Fetcher) -> None:
    """Make durable what the sink has listed. A capture may have died before its last put had done that."""
    with reaching("sync the sink"):
        fetcher.call(abilities_of(fetcher.sink).sync)


def _parent(batch: Loaded | Damage, call_id: str) -> str | None:
    if isinstance(batch, Damage) or call_id not in batch.contents.rows:
        return None
    return cast(str | None, batch.contents.records.parents[batch.contents.rows[call_id]])


class _Search:
    """A search of one source's batches. Each is read once, and kept without its tokens."""

    def __init__(self, fetcher: Fetcher, query: Query, found: Streamed) -> None:
        self._fetcher, self._known, self._version, self._found = fetcher, query.known, query.version, found
        self._wanted = None if query.call_ids is None else set(query.call_ids)
        self._later_versions = query.later_versions
        self._batches: dict[str, Loaded | Damage] = {}
        self._problems = found.problems

    def run(self, source: str, its_keys: Sequence[str]) -> None:
        found, at = self._found, len(its_keys)
        if self._version is not None and (at := self._count(its_keys, self._version)) < len(its_keys):
            found.first_left_out[source] = its_keys[at]
            self._load(its_keys[-1:])
            if isinstance(newest := self._batches[its_keys[-1]], Loaded):
                found.passes[its_keys[-1]] = newest.contents.its_pass
        found.tables[source] = self._newest_chains(source, its_keys[:at])
        self._problems = {}  # A later version's damage takes nothing from the calls as they were before it.
        for version in self._later_versions:
            if count := self._count(its_keys[at:], version):
                table = self._newest_chains(source, its_keys[at : at + count])
                found.later.setdefault(source, []).append((version, table))
                at += count
        if at < len(its_keys) and isinstance(uncounted := self._batches[its_keys[at]], Loaded):
            found.passes[its_keys[at]] = uncounted.contents.its_pass

    def _newest_chains(self, source: str, its_keys: Sequence[str]) -> Table:
        found: dict[str, _Chain] = {}
        seen: set[str] = set()
        older = reversed(its_keys)
        while stretch := self._go_back(older, seen):  # It goes on only for calls whose chains are broken.
            newest = {call_id: key for key in reversed(stretch) for call_id in self._calls_in(key) - seen}
            checked = self._chains(
                {call_id: key for call_id, key in newest.items() if not self._is_known(call_id, source, key)}
            )
            for key in stretch:
                if isinstance(batch := self._batches[key], Damage):
                    for call_id in (self._known.rows.keys() if self._wanted is None else self._wanted) - seen:
                        self._problem(call_id, f"streamed {batch}, and may have held its newest tokens")
                for call_id in self._calls_in(key) - seen:
                    if self._is_known(call_id, source, key):
                        seen.add(call_id)
                        continue
                    chain = checked.pop(call_id, None) or self._chains({call_id: key})[call_id]
                    if isinstance(chain, Damage):
                        self._problem(call_id, f"{chain}, so its newest streamed tokens are lost")
                    else:
                        found[call_id] = chain
                        seen.add(call_id)
        return self._table(dict(sorted(found.items())))

    def _problem(self, call_id: str, problem: str) -> None:
        self._problems.setdefault(call_id, problem)

    def _count(self, its_keys: Sequence[str], version: int) -> int:
        """How many of these batches come before the first pass of a newer version. It loads them."""
        for count, key in enumerate(self._loading(its_keys)):
            batch = self._batches[key]
            if isinstance(batch, Damage):
                self._found.damage[key] = version, str(batch)
            elif batch.contents.its_pass.version > version:
                return count
            else:
                self._found.passes[key] = batch.contents.its_pass
        return len(its_keys)

    def _go_back(self, older: Iterator[str], seen: set[str]) -> list[str]:
        """Take keys until each wanted call that is not yet seen has a record in one, and load them."""
        unmet = None if self._wanted is None else self._wanted - seen
        stretch: list[str] = []

        def taken() -> Iterator[str]:
            while (unmet is None or unmet) and (key := next(older, None)):
                stretch.append(key)
                if key not in self._batches:
                    yield key
                elif unmet:
                    unmet.difference_update(self._calls_in(key))

        for key in self._loading(taken()):
            if unmet:
                unmet.difference_update(self._calls_in(key))
        return stretch

    def _calls_in(self, key: str) -> AbstractSet[str]:
        batch = self._batches[key]
        return frozenset() if isinstance(batch, Damage) else batch.contents.rows.keys()

    def _loading(self, its_keys: Iterable[str]) -> Iterator[str]:
        """Loads several batches at a time, and gives each one's key in turn."""
        for key, batch in self._fetcher.map(lambda key: (key, self._read(key)), its_keys):
            self._batches[key] = batch
            yield key

    def _read(self, key: str) -> Loaded | Damage:
        if key in self._batches:
            return self._batches[key]
        batch = chains.load(self._fetcher, key)
        if isinstance(batch, Damage):
            return batch
        wanted = batch.contents.rows if self._wanted is None else self._wanted
        return batch._replace(contents=batch.contents.only(wanted, tokens=False))

    def _load(self, its_keys: Iterable[str]) -> None:
        list(self._loading(sorted({key for key in its_keys if key not in self._batches})))

    def _last_known(self, call_id: str) -> str | None:
        row = self._known.rows.get(call_id)
        return None if row is None else self._known.last_key(row)

    def _is_known(self, call_id: str, source: str, key: str) -> bool:
        """Whether the call's known chain ends in this batch, or in a later one of the same source."""
        last = self._last_known(call_id)
        return (
            last is not None and last.startswith(source) and keys.sequence_of(last) >= keys.sequence_of(key)
        )

    def _lines(self, records: Mapping[str, str]) -> dict[str, _Line]:
        """Follow each call's record in the given batch back, to its prompt or the end of its known chain.

        All calls go back together, so the sink is waited for once for each link of the longest chain.
        """
        lines: dict[str, _Line] = {call_id: {} for call_id in records}
        while records:
            self._load(records.values())
            stops = {call_id: self._extend(lines[call_id], call_id, key) for call_id, key in records.items()}
            records = {call_id: key for call_id, key in stops.items() if key is not None}
        return lines

    def _extend(self, line: _Line, call_id: str, key: str | None) -> str | None:
        """Add this batch and its parents, as far as they are loaded. Returns the one to load next, if any."""
        known = self._last_known(call_id)
        while key is not None and key != known and key not in line:
            if key not in self._batches:
                return key
            line[key] = self._batches[key]
            key = _parent(line[key], call_id)
        return None

    def _chains(self, newest: Mapping[str, str]) -> dict[str, _Chain | Damage]:
        """The chain that ends in each call's record in the given batch, or what has broken it."""
        lines, places, found = self._lines(newest), dict[str, int](), list[_Chain]()
        links, known_ends = [], []
        for call_id, line in lines.items():
            known, oldest = self._last_known(call_id), next(reversed(line.values()))
            row = (
                self._known.rows[call_id] if known is not None and _parent(oldest, call_id) == known else None
            )
            found.append(_Chain(row, []))
            known_ends.append((0, None) if row is None else (int(self._known.tokens[row]), known))
            links += [places.setdefault(key, len(places)) for key in reversed(line)]
        batches = {at: self._batches[key] for key, at in places.items()}
        depths = numbers(list(map(len, lines.values())))
        sound, breaks = chains.walk(list(lines), depths, numbers(links), batches, known_ends)
        records = sound.records
        columns = (
            *(sound.owners, sound.links, records.counts, records.contexts, records.spans),
            *(records.finish_reasons, records.parents, records.heads.limits),
        )
        for place, link, *fields in zip(*(column.tolist() for column in columns), strict=True):
            found[place].records.append(_Record(cast(Loaded, batches[link]), *fields))
        return {call_id: breaks.get(place, found[place]) for place, call_id in enumerate(lines)}

    def _table(self, found: dict[str, _Chain]) -> Table:
        known, places = self._known, dict[tuple[str, int], int]()
        links, rows = [], []
        for row, records in found.values():
            earlier = [] if row is None else known.links[known.bounds[row] : known.bounds[row + 1]].tolist()
            batches = [(known.keys[at], known.digests[at]) for at in earlier]
            batches += [(record.batch.contents.key, record.batch.digest) for record in records]
            links += [places.setdefault(batch, len(places)) for batch in batches]
            rows.append((len(batches), *self._totals(_Chain(row, records))))
        depths, tokens, context, versions, remaining = numbers(rows).reshape(-1, 5).T
        return Table(
            call_ids=list(found),
            reasons=numbers([DEADLINE] * len(found)),
            tokens=tokens,
            remaining=remaining,
            depths=depths,
            context=context,
            versions=versions,
            links=numbers(links),
            keys=[key for key, _ in places],
            digests=[digest for _, digest in places],
        )

    def _totals(self, chain: _Chain) -> tuple[int, int, int, int]:
        """The chain's entries for a table's `tokens`, `context`, `versions` and `remaining`."""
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
            limit = 0 if record.finish_reason else record.limit if record.parent is None else limit
        return tokens, context, version, NO_LIMIT if limit == NO_LIMIT else max(0, limit - tokens + context)
