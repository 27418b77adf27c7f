"""Finding what a capture had made durable when it fell silent.

Its last receipt covers everything below its mark. Each record that it streamed later names the
batch of the record before, so a call's newest record leads back to its prompt. Every record is a true
copy of the call, so it does not matter whether the capture ever learnt that the put had landed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rl_checkpoint.format.batch import contents_of, digest_of
from rl_checkpoint.format.receipt import DEADLINE, NO_LIMIT, Table, numbers
from rl_checkpoint.read.fetch import ahead, fetch
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import FolderSink, Sink


class Lead(NamedTuple):
    """What is known of one incarnation of a capture."""

    source: str
    table: Table
    """Its last receipt."""
    keys: list[str]
    """Its batches from that receipt's mark on, newest first."""


class Traced(NamedTuple):
    table: Table
    """The calls of which something is durable."""
    problems: dict[str, str]
    holders: list[str]
    """The sources that have held any of them."""


class _Link(NamedTuple):
    """A record, without its tokens."""

    key: str
    digest: int
    parent: str | None
    start: int
    end: int
    limit: int | None
    finished: bool


class _Index:
    """The wanted calls' records in each batch. A batch is read once."""

    def __init__(self, sink: Sink, wanted: set[str], clock: Clock) -> None:
        self._sink, self._wanted, self._clock = sink, wanted, clock
        self._started = clock.now()
        self.batches: dict[str, dict[str, _Link] | str] = {}

    def load(self, keys: Sequence[str]) -> None:
        unread = [key for key in dict.fromkeys(keys) if key not in self.batches]
        self.batches.update(zip(unread, ahead(self._links, unread), strict=True))

    def _links(self, key: str) -> dict[str, _Link] | str:
        batch = fetch(self._sink, key, None, self._clock, self._started)
        if isinstance(batch, str):
            return batch
        contents, links = contents_of(batch), {}
        for call_id in self._wanted.intersection(contents.rows):
            row = contents.rows[call_id]
            detail, start = contents.details.get(row), contents.starts[row]
            limit = detail.head.max_new_tokens if detail and detail.head else None
            finished = bool(detail and detail.finish_reason)
            end = start + contents.counts[row]
            links[call_id] = _Link(key, digest_of(batch), contents.parents[row], start, end, limit, finished)
        return links

    def chain(self, call_id: str, last: _Link) -> list[_Link] | str:
        """From the call's first record to this one, or what is wrong on the way."""
        chain = [last]
        while (parent := chain[-1].parent) is not None:
            if parent not in self.batches:
                self.load([parent])
            links = self.batches[parent]
            if isinstance(links, str):
                return links
            link = links.get(call_id)
            if link is None or link.end != chain[-1].start or len(chain) > len(self.batches):
                return f"batch {parent} does not lead up to its next record"
            chain.append(link)
        return chain[::-1]


def trace(sink: Sink, leads: Sequence[Lead], call_ids: Sequence[str], clock: Clock) -> Traced:
    """The last durable state of these calls. Of two incarnations that held one, the longer counts."""
    best: dict[str, Table] = {}
    problems: dict[str, str] = {}
    wanted, holders = set(call_ids), []
    for lead in leads:
        found = _follow(sink, lead, wanted, clock, problems)
        if found.call_ids or not wanted.isdisjoint(lead.table.call_ids):
            holders.append(lead.source)
        for call_id, row in found.rows.items():
            other = best.get(call_id)
            if other is None or other.tokens[other.rows[call_id]] < found.tokens[row]:
                best[call_id] = found
    if isinstance(sink, FolderSink) and any(lead.keys for lead in leads):
        sink.folder.sync()
    tables = dict.fromkeys(best.values())
    won = [table.only({call_id for call_id in table.call_ids if best[call_id] is table}) for table in tables]
    return Traced(Table.join(won), problems, holders)


def _follow(sink: Sink, lead: Lead, wanted: set[str], clock: Clock, problems: dict[str, str]) -> Table:
    index = _Index(sink, wanted, clock)
    index.load(lead.keys)
    chains: dict[str, list[_Link]] = {}
    for key in lead.keys:
        links = index.batches[key]
        if isinstance(links, str):
            for call_id in wanted - chains.keys():
                problems.setdefault(call_id, f"streamed {links}, and may have held its newest tokens")
            continue
        for call_id in links.keys() - chains.keys():
            chain = index.chain(call_id, links[call_id])
            if isinstance(chain, str):
                problems.setdefault(call_id, f"{chain}, so its newest streamed tokens are lost")
            else:
                chains[call_id] = chain
    known = lead.table
    earlier = known.take(
        [
            row
            for call_id, row in known.rows.items()
            if known.depths[row] and call_id in wanted and call_id not in chains
        ]
    )
    earlier.reasons[:] = DEADLINE
    return Table.join([earlier, _table(dict(sorted(chains.items())))])


def _table(chains: dict[str, list[_Link]]) -> Table:
    batches: dict[tuple[str, int], int] = {}
    links = [batches.setdefault(link[:2], len(batches)) for chain in chains.values() for link in chain]
    return Table(
        call_ids=list(chains),
        reasons=numbers([DEADLINE] * len(chains)),
        tokens=numbers([chain[-1].end for chain in chains.values()]),
        remaining=numbers([_remaining(chain) for chain in chains.values()]),
        depths=numbers([len(chain) for chain in chains.values()]),
        links=numbers(links),
        keys=[key for key, _ in batches],
        digests=[digest for _, digest in batches],
    )


def _remaining(chain: list[_Link]) -> int:
    """It only guides balancing, so context may count as generated."""
    if any(link.finished for link in chain):
        return 0
    limit = chain[0].limit
    return NO_LIMIT if limit is None else max(0, limit - chain[-1].end)
