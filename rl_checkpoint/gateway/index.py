"""Which stored call a request gets, and when calls expire. It holds no tokens, and does no I/O.

Invariant: the choice never depends on how an answer turned out. It looks at keys, seeds, versions and the
order in which calls began, and never at lengths or finish reasons. All calls of a key expire together.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, Self

from rl_checkpoint import Prefix
from rl_checkpoint.engines.plan import derived_seed
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.weights.versions import Versions

_CALL_BYTES = 2_048
"""About the memory that a call takes beside its tokens."""


class Lookup(NamedTuple):
    """One sample that a request asks for, under weights of `version`."""

    key: str
    seed: int | None
    version: int


class IdempotencyKey(NamedTuple):
    """Hashes of a request's `Idempotency-Key` with its credential, and of its body."""

    name: str
    body: str


class Ending(NamedTuple):
    """How a request has ended. If it is neither, the gateway or an upstream has ended it."""

    delivered: bool = False
    given_up: bool = False
    """Whether its client has hung up."""


class Extent(NamedTuple):
    """A call's size, and the versions of its first and last tokens."""

    nbytes: int
    oldest: int
    newest: int
    ended: float | None
    """The time at which it first ended, if it has."""

    @classmethod
    def of(cls, prefix: Prefix) -> Self | None:
        """None for a call that is not worth keeping."""
        if not len(versions := prefix.policy_versions) or prefix.metadata.get("expired"):
            return None
        nbytes = 8 * len(versions) + sum(rows.nbytes for rows in prefix.columns.values())
        ended = prefix.metadata.get("ended") if prefix.finish_reason else None
        return cls(nbytes + _CALL_BYTES, int(versions[0]), int(versions[-1]), ended)


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """One call. The fields up to `left_at` are stored as its metadata."""

    key: str
    number: list[int]
    """The gateway's start and a count within it. They give the order in which calls began."""
    began: float
    seed: int | None
    """The seed that draws its tokens."""
    asked_seed: int | None = None
    """The seed of the last request that had it."""
    ticket: list[Any] | None = None
    """That request's `IdempotencyKey`, and the call's place among its samples."""
    delivered: bool = False
    given_up: bool = False
    """These two are that request's `Ending`."""
    left_at: int | None = None
    """How many updates had passed when it was last known to have a client."""
    holder: str = ""
    extent: Extent | None = None
    is_busy: bool = False
    is_leaving: bool = False
    """Whether its client has gone, so that it will be free in a moment."""
    is_replayable: bool = False

    @property
    def call_id(self) -> str:
        return f"{self.key[:16]}-{self.number[0]}-{self.number[1]}"

    def metadata(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    @classmethod
    def of(cls, prefix: Prefix, holder: str) -> Self:
        return cls(
            **{name: prefix.metadata[name] for name in _STORED if name in prefix.metadata},
            holder=holder,
            extent=Extent.of(prefix),
        )


_STORED = ("key", "number", "began", "seed", "asked_seed", "ticket", "delivered", "given_up", "left_at")


@dataclasses.dataclass
class _Key:
    """The calls of one key."""

    calls: dict[str, Entry] = dataclasses.field(default_factory=dict)
    open_to_claims: dict[str, Entry] = dataclasses.field(default_factory=dict)


class Index:
    """`start` numbers this start of the gateway. `counts` says where calls came from, and why they went."""

    def __init__(self, start: int, lent_seeds: Iterable[Iterable[Any]]) -> None:
        self._start = start
        self._begun = 0
        self._keys: dict[str, _Key] = {}
        self._tickets: dict[str, dict[int, Entry]] = {}
        self.lent_seeds: dict[Any, None] = dict.fromkeys(map(tuple, lent_seeds))
        """The key and seed of each call that replay may give, or has given, to a request with another seed.

        A new call with that key and seed would be the same answer again, so it draws with a derived seed.
        """
        self.needs_same_weights = False
        """Whether replay was opened on the promise that the weights do not change."""
        self.used: Container[str] = ()
        """The calls that a trainer has used. A catch-up needs each, even if a later one has its seed."""
        self.entries: dict[str, Entry] = {}
        self.nbytes = 0
        self.counts: Counter[tuple[str, str]] = Counter()

    def add(self, entry: Entry) -> None:
        self.entries[entry.call_id] = self._keys.setdefault(entry.key, _Key()).calls[entry.call_id] = entry
        self.nbytes += entry.extent.nbytes if entry.extent else 0
        if entry.ticket:
            self._tickets.setdefault(entry.ticket[0], {})[entry.ticket[2]] = entry

    def remove(self, entries: Iterable[Entry], why: str | None) -> list[Entry]:
        removed = list(entries)
        for entry in removed:
            key = self._keys[entry.key]
            del self.entries[entry.call_id], key.calls[entry.call_id]
            key.open_to_claims.pop(entry.call_id, None)
            if not key.calls:
                del self._keys[entry.key]
            self._drop_ticket(entry)
            if why and entry.is_replayable:
                self.lent_seeds.pop((entry.key, entry.seed), None)
            self.nbytes -= entry.extent.nbytes if entry.extent else 0
        if why and removed:
            self.counts["calls_dropped", why] += len(removed)
        return removed

    def _drop_ticket(self, entry: Entry) -> None:
        if entry.ticket and (places := self._tickets.get(entry.ticket[0], {})).get(entry.ticket[2]) is entry:
            del places[entry.ticket[2]]
            if not places:
                del self._tickets[entry.ticket[0]]

    def must_wait(self, lookups: list[Lookup], ticket: IdempotencyKey | None) -> bool:
        """Whether the request may be a retry of one that has not let go of its calls yet."""
        held = list(self._tickets.get(ticket.name, {}).values()) if ticket else []
        if ticket and any(entry.ticket and entry.ticket[1] != ticket.body for entry in held):
            raise refusal(422, "this Idempotency-Key was used with another request")
        keys = [self._keys[key] for key in {lookup.key for lookup in lookups} if key in self._keys]
        return any(one.is_busy for one in held) or any(
            one.is_leaving for key in keys for one in key.open_to_claims.values()
        )

    def claim(
        self, lookups: list[Lookup], ticket: IdempotencyKey | None, versions: Versions, now: float
    ) -> list[Entry]:
        """A call for each lookup. A new one has no `holder` yet."""
        held = dict(self._tickets.get(ticket.name, {})) if ticket else {}
        claimed = []
        for place, lookup in enumerate(lookups):
            key = self._keys.setdefault(lookup.key, _Key())
            entry, source = held.get(place), "retry"
            if (
                entry is None
                or entry.is_busy
                or entry.key != lookup.key
                or not _fits(entry, lookup, versions)
            ):
                entry, source = self._find(key, lookup, versions)
            if entry is None:
                entry = self._begin(lookup, now)
            elif entry.is_replayable and entry.seed == lookup.seed:
                self.lent_seeds.pop((entry.key, entry.seed), None)
            key.open_to_claims.pop(entry.call_id, None)
            self._drop_ticket(entry)
            entry.is_busy = True
            entry.is_replayable = entry.delivered = entry.given_up = False
            entry.left_at = versions.depth
            entry.asked_seed = lookup.seed
            entry.ticket = [*ticket, place] if ticket else None
            if ticket:
                self._tickets.setdefault(ticket.name, {})[place] = entry
            self.counts["calls", source] += 1
            claimed.append(entry)
        return claimed

    def _begin(self, lookup: Lookup, now: float) -> Entry:
        self._begun += 1
        entry = Entry(lookup.key, [self._start, self._begun], now, lookup.seed)
        if lookup.seed is not None and (lookup.key, lookup.seed) in self.lent_seeds:
            entry.seed = derived_seed(lookup.seed, entry.call_id, 0)
        self.add(entry)
        return entry

    def _find(self, key: _Key, lookup: Lookup, versions: Versions) -> tuple[Entry | None, str]:
        """A stored call and the rule that gives it, or None and the reason for a new one."""
        free = key.open_to_claims.values()
        usable = [entry for entry in free if _fits(entry, lookup, versions)]
        retried = [entry for entry in usable if not entry.is_replayable and entry.asked_seed == lookup.seed]
        # After an update, an equal seed may as well come from a trainer that has started over unannounced.
        if found := next((entry for entry in retried if entry.left_at == versions.depth), None):
            return found, "retry"
        stored = [entry for entry in usable if entry.is_replayable]
        if stored and not (self.needs_same_weights and versions.was_updated):
            return min(
                stored, key=lambda call: (lookup.seed is None or call.seed != lookup.seed, call.number)
            ), "replay"
        return None, "weights_changed" if retried or stored or len(usable) < len(free) else "new"

    def remove_older_twins(self, entries: list[Entry]) -> list[Entry]:
        """Calls with one key and seed are one sample, so replay must find only the last of them."""
        seeded = [entry for entry in entries if entry.seed is not None]
        last = {(entry.key, entry.seed): entry.number for entry in seeded}
        calls = [call for key in {entry.key for entry in seeded} for call in self._keys[key].calls.values()]
        older = [call for call in calls if call.number < last.get((call.key, call.seed), call.number)]
        return self.remove([call for call in older if not (call.is_busy or call.call_id in self.used)], None)

    def leave(self, entry: Entry) -> None:
        entry.is_leaving = True
        self._keys[entry.key].open_to_claims[entry.call_id] = entry

    def free(self, entry: Entry, extent: Extent, *, replay: bool = False) -> None:
        """No request has the call now."""
        self.nbytes += extent.nbytes - (entry.extent.nbytes if entry.extent else 0)
        entry.extent = extent
        entry.is_busy = entry.is_leaving = False
        entry.is_replayable |= replay
        if replay and entry.seed is not None:
            self.lent_seeds[entry.key, entry.seed] = None
        claimable = self._keys[entry.key].open_to_claims
        if entry.is_replayable or (entry.asked_seed is not None and not entry.delivered):
            claimable[entry.call_id] = entry
        else:
            claimable.pop(entry.call_id, None)

    def biased_by(self, trained: list[Entry]) -> list[Entry]:
        """The calls that a save leaves as a biased sample of their key, once `trained` are removed.

        A client may hang up on a call for its length. Without it, the rest of its key would be short, so all
        go. A call that was cut off beside a trained one is long, so the rest of that key goes too.
        """
        trained_keys = {entry.key for entry in trained}
        keys = {
            entry.key
            for entry in self.entries.values()
            if (entry.is_leaving or not entry.is_busy) and not (entry.delivered or entry.is_replayable)
            if entry.given_up or entry.key in trained_keys
        }
        return [entry for key in keys for entry in self._keys[key].calls.values()]

    def expire(self, is_old: Callable[[Entry], bool], why: str) -> list[Entry]:
        """Removes every key that has an old call."""
        keys = [key for key in self._keys.values() if any(map(is_old, key.calls.values()))]
        return self.remove([entry for key in keys for entry in key.calls.values()], why)

    def forget(self, versions: Container[int]) -> list[Entry]:
        """Removes the calls that began in these lost versions. One that a request has starts anew."""
        lost = [entry for entry in self.entries.values() if entry.extent and entry.extent.oldest in versions]
        for entry in lost:
            self.nbytes -= entry.extent.nbytes if entry.extent else 0
            entry.extent = None
        return self.remove([entry for entry in lost if not entry.is_busy], "lost_weights")

    def shrink(self, calls: int, nbytes: int) -> list[Entry]:
        """Removes the oldest keys until the rest are within these limits."""
        removed = []
        while len(self.lent_seeds) > 2 * calls:
            del self.lent_seeds[next(iter(self.lent_seeds))]
        while len(self.entries) > calls or self.nbytes > nbytes:
            removed += self.remove(next(iter(self._keys.values())).calls.values(), "full")
        return removed


def _fits(entry: Entry, lookup: Lookup, versions: Versions) -> bool:
    """Whether the weights that would serve the request come after those of the call's tokens."""
    extent = entry.extent
    return extent is not None and versions.first_version <= extent.oldest and extent.newest <= lookup.version
