"""Finding the records that a capture streamed after its last receipt, when it cannot be asked.

Each record names the batch of the record before it, so a call's newest record leads back to its prompt.
Every record is a true copy of the call, whether or not the capture ever learnt that its put had landed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_checkpoint.format.batch import Contents
from rl_checkpoint.format.receipt import DEADLINE, NO_LIMIT, Table, numbers
from rl_checkpoint.read import chains
from rl_checkpoint.read.chains import Loaded
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.sinks.base import abilities_of, reaching


class Streamed(NamedTuple):
    """What a search found."""

    tables: dict[str, Table]
    """For each source, the newest whole chain of each call that it has streamed."""
    problems: dict[str, str]
    """The calls that may have had newer tokens in a batch that is damaged."""


def find_streamed(fetcher: Fetcher, keys: Mapping[str, Sequence[str]], call_ids: Sequence[str]) -> Streamed:
    """Search for these calls. `keys` gives the batches to search for each source, newest first."""
    found = Streamed({}, {})
    for source, its_keys in keys.items():
        found.tables[source] = _Search(fetcher, set(call_ids), found.problems).run(its_keys)
    if any(keys.values()):
        with reaching("sync the sink"):
            fetcher.call(abilities_of(fetcher.sink).sync)
    return found


class _Search:
    """A search of one source's batches. Each is read once, and kept without its tokens."""

    def __init__(self, fetcher: Fetcher, wanted: set[str], problems: dict[str, str]) -> None:
        self._fetcher, self._wanted, self._problems = fetcher, wanted, problems
        self._batches: dict[str, Loaded | Damage] = {}

    def run(self, keys: Sequence[str]) -> Table:
        self._load(keys)
        found: dict[str, list[tuple[Contents, int]]] = {}
        for key in keys:
            batch = self._batches[key]
            if isinstance(batch, Damage):
                for call_id in self._wanted - found.keys():
                    self._problems.setdefault(
                        call_id, f"streamed {batch}, and may have held its newest tokens"
                    )
                continue
            for call_id in batch.contents.rows.keys() - found.keys():
                records, _, damage = chains.walk(call_id, self._ancestry(call_id, key))
                if damage:
                    self._problems.setdefault(call_id, f"{damage}, so its newest streamed tokens are lost")
                else:
                    found[call_id] = records
        return self._table(dict(sorted(found.items())))

    def _load(self, keys: Sequence[str]) -> None:
        def load(key: str) -> Loaded | Damage:
            batch = chains.load(self._fetcher, key)
            if isinstance(batch, Damage):
                return batch
            return batch._replace(contents=batch.contents.only(self._wanted, tokens=False))

        self._batches.update(zip(keys, self._fetcher.map(load, keys), strict=True))

    def _ancestry(self, call_id: str, last: str) -> list[Loaded | Damage]:
        """The batches that a record's parents name, oldest first, as far back as they can be followed."""
        line: dict[str, Loaded | Damage] = {}
        key: str | None = last
        while key is not None and key not in line:
            if key not in self._batches:
                self._load([key])
            batch = line[key] = self._batches[key]
            if isinstance(batch, Damage) or call_id not in batch.contents.rows:
                break
            key = batch.contents.parents[batch.contents.rows[call_id]]
        return list(line.values())[::-1]

    def _table(self, found: dict[str, list[tuple[Contents, int]]]) -> Table:
        places: dict[str, int] = {}
        links = [places.setdefault(batch.key, len(places)) for chain in found.values() for batch, _ in chain]
        digests = {key: batch.digest for key, batch in self._batches.items() if isinstance(batch, Loaded)}
        tokens = [sum(batch.counts[row] for batch, row in chain) for chain in found.values()]
        return Table(
            call_ids=list(found),
            reasons=numbers([DEADLINE] * len(found)),
            tokens=numbers(tokens),
            remaining=numbers(list(map(_remaining, found.values(), tokens))),
            depths=numbers(list(map(len, found.values()))),
            links=numbers(links),
            keys=list(places),
            digests=[digests[key] for key in places],
        )


def _remaining(chain: list[tuple[Contents, int]], tokens: int) -> int:
    """The tokens left to generate. It only guides balancing, so context may count as generated."""
    details = [batch.details[row] for batch, row in chain if row in batch.details]
    if any(detail.finish_reason for detail in details):
        return 0
    limit = details[0].head.max_new_tokens if details[0].head else None
    return NO_LIMIT if limit is None else max(0, limit - tokens)
