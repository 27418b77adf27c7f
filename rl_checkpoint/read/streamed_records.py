"""Finding the records that a capture streamed after its last receipt, when it cannot be asked.

Each record names the batch of the record before it, so a call's newest record leads back to its prompt, or
to a chain that is already known. Every record is a true copy of the call, whether or not the capture ever
learnt that its put had landed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import Contents
from rl_checkpoint.format.progress import Pass
from rl_checkpoint.format.receipt import DEADLINE, NO_LIMIT, Table, numbers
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
    """None stands for every call."""
    known: Table = Table()
    """Chains that need not be read again. A call is found only if it has a newer record than its own here."""
    version: int | None = None
    """A source's search ends before its first pass that holds a newer policy version than this."""


class Streamed(NamedTuple):
    """What a search found."""

    tables: dict[str, Table]
    """For each source, the newest whole chain of each call that it has streamed."""
    problems: dict[str, str]
    """The calls that may have had newer tokens in a batch that is damaged."""
    passes: dict[str, Pass]
    """The pass of each batch that counts, and of each source's newest batch, by the batch's key."""
    first_left_out: dict[str, str]
    """For each source whose search ended at a newer version, the key of that batch."""


class _Chain(NamedTuple):
    """A call's records. They continue row `known` of the known chains, unless that is None."""

    known: int | None
    records: list[tuple[Contents, int]]


def find_streamed(fetcher: Fetcher, query: Query) -> Streamed:
    found = Streamed({}, {}, {}, {})
    for source, its_keys in query.keys.items():
        found.tables[source] = _Search(fetcher, query, found).run(source, its_keys)
    if any(table.call_ids for table in found.tables.values()):
        with reaching("sync the sink"):
            fetcher.call(abilities_of(fetcher.sink).sync)
    return found


class _Search:
    """A search of one source's batches. Each is read once, and kept without its tokens."""

    def __init__(self, fetcher: Fetcher, query: Query, found: Streamed) -> None:
        self._fetcher, self._known, self._version, self._found = fetcher, query.known, query.version, found
        self._wanted = None if query.call_ids is None else set(query.call_ids)
        self._batches: dict[str, Loaded | Damage] = {}

    def run(self, source: str, its_keys: Sequence[str]) -> Table:
        found: dict[str, _Chain] = {}
        seen: set[str] = set()
        for key in reversed(self._counting(source, its_keys)):
            batch = self._batches[key]
            if isinstance(batch, Damage):
                for call_id in (self._known.rows.keys() if self._wanted is None else self._wanted) - seen:
                    self._problem(call_id, f"streamed {batch}, and may have held its newest tokens")
                continue
            for call_id in batch.contents.rows.keys() - seen:
                if self._is_known(call_id, source, key):
                    seen.add(call_id)
                elif chain := self._chain(call_id, key):
                    found[call_id] = chain
                    seen.add(call_id)
        return self._table(dict(sorted(found.items())))

    def _problem(self, call_id: str, problem: str) -> None:
        self._found.problems.setdefault(call_id, problem)

    def _counting(self, source: str, its_keys: Sequence[str]) -> Sequence[str]:
        """Loads the batches that count, and returns their keys."""
        for count, (key, batch) in enumerate(
            zip(its_keys, self._fetcher.map(self._read, its_keys), strict=True)
        ):
            self._batches[key] = batch
            if isinstance(batch, Damage):
                continue
            if self._version is not None and batch.contents.its_pass.version > self._version:
                self._found.first_left_out[source] = key
                if isinstance(newest := self._load(its_keys[-1]), Loaded):
                    self._found.passes[its_keys[-1]] = newest.contents.its_pass
                return its_keys[:count]
            self._found.passes[key] = batch.contents.its_pass
        return its_keys

    def _read(self, key: str) -> Loaded | Damage:
        batch = chains.load(self._fetcher, key)
        if isinstance(batch, Damage):
            return batch
        wanted = batch.contents.rows if self._wanted is None else self._wanted
        return batch._replace(contents=batch.contents.only(wanted, tokens=False))

    def _load(self, key: str) -> Loaded | Damage:
        if key not in self._batches:
            self._batches[key] = self._fetcher.call(lambda: self._read(key))
        return self._batches[key]

    def _last_known(self, call_id: str) -> str | None:
        row = self._known.rows.get(call_id)
        return None if row is None else self._known.last_key(row)

    def _is_known(self, call_id: str, source: str, key: str) -> bool:
        """Whether the call's known chain ends in this batch, or in a later one of the same source."""
        last = self._last_known(call_id)
        return (
            last is not None and last.startswith(source) and keys.sequence_of(last) >= keys.sequence_of(key)
        )

    def _chain(self, call_id: str, last: str) -> _Chain | None:
        """Follows a record's parents back, and checks the chain. None if it is broken."""
        known, line = self._last_known(call_id), dict[str, Loaded | Damage]()
        key: str | None = last
        while key is not None and key != known and key not in line:
            batch = line[key] = self._load(key)
            if isinstance(batch, Damage) or call_id not in batch.contents.rows:
                break
            key = batch.contents.parents[batch.contents.rows[call_id]]
        row = self._known.rows[call_id] if known is not None and key == known else None
        after = (0, None) if row is None else (int(self._known.tokens[row]), known)
        records, _, damage = chains.walk(call_id, reversed(line.values()), *after)
        if damage:
            self._problem(call_id, f"{damage}, so its newest streamed tokens are lost")
            return None
        return _Chain(row, records)

    def _table(self, found: dict[str, _Chain]) -> Table:
        known, places = self._known, dict[tuple[str, int], int]()
        digests = {key: batch.digest for key, batch in self._batches.items() if isinstance(batch, Loaded)}
        links, rows = [], []
        for row, records in found.values():
            earlier = [] if row is None else known.links[known.bounds[row] : known.bounds[row + 1]].tolist()
            batches = [(known.keys[at], known.digests[at]) for at in earlier]
            batches += [(batch.key, digests[batch.key]) for batch, _ in records]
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
        limit: int | None = None
        if (row := chain.known) is not None:
            columns = (self._known.tokens, self._known.context, self._known.versions, self._known.remaining)
            tokens, context, version, left = (int(column[row]) for column in columns)
            limit = None if left == NO_LIMIT else tokens - context + left
        for batch, at in chain.records:
            tokens, context = tokens + batch.counts[at], batch.contexts.get(at, context)
            if detail := batch.details.get(at):
                version = detail.spans[-2] if detail.spans else version
                limit = 0 if detail.finish_reason else detail.head.max_new_tokens if detail.head else limit
        return tokens, context, version, NO_LIMIT if limit is None else max(0, limit - tokens + context)
