"""Which stored call a request gets, and when calls expire. It holds no tokens, and does no I/O.

Invariant: the choice never depends on how an answer turned out. It looks at keys, seeds, versions and the
order in which calls began, and never at lengths or finish reasons. All calls of a key expire together.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, Self

from rl_checkpoint import Prefix, config
from rl_checkpoint.engines.plan import derived_seed
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.weights.versions import Versions

CONTINUED, WHOLE = "continued", "whole"
"""The forms of a call: it goes on from its tokens, or it is recorded whole."""
_CALL_BYTES = 2_048
"""About the memory that a call takes beside its tokens."""


class Lookup(NamedTuple):
    """One sample that a request asks for, under weights of `version`."""

    key: str
    seed: int | None
    version: int
    form: str = CONTINUED
    is_retry: bool = False
    """Whether the client says that it has tried the request before."""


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
    tokens: int = 0

    @classmethod
    def of(cls, prefix: Prefix) -> Self | None:
        """None for a call that is not worth keeping."""
        if not len(versions := prefix.policy_versions) or prefix.metadata.get("expired"):
            return None
        nbytes = 8 * len(versions) + sum(rows.nbytes for rows in prefix.columns.values())
        ended = prefix.metadata.get("ended") if prefix.finish_reason else None
        return cls(nbytes + _CALL_BYTES, int(versions[0]), int(versions[-1]), ended, len(versions))


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """One call. The fields up to `form` are stored as its metadata."""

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
    left: float | None = None
    """The time at which its last request ended. It is None if the gateway's death ended that."""
    sent: list[Any] | None = None
    """The gateway's start and the time at which a whole call last started over, if it has."""
    form: str | None = None
    """It is None in the calls of layouts 1 and 2, which are continued."""
    holder: str = ""
    extent: Extent | None = None
    is_busy: bool = False
    is_leaving: bool = False
    """Whether its client has gone, so that it will be free in a moment."""
    is_replayable: bool = False
    is_orphan: bool = False
    """Whether the death of its gateway or replica has cut it, so that its client will ask again."""

    @property
    def call_id(self) -> str:
        return f"{self.key[:16]}-{self.number[0]}-{self.number[1]}"

    @property
    def is_cut(self) -> bool:
        return self.extent is None or self.extent.ended is None

    def metadata(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    @classmethod
    def of(cls, prefix: Prefix, holder: str) -> Self:
        return cls(
            **{name: prefix.metadata[name] for name in _STORED if name in prefix.metadata},
            holder=holder,
            extent=Extent.of(prefix),
        )


_STORED = (
    *("key", "number", "began", "seed", "asked_seed", "ticket"),
    *("delivered", "given_up", "left_at", "left", "sent", "form"),
)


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
        self.doubts_restart = False
        """Whether only a flag says that the clients have started over, and no request has borne that out."""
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

    def awaited(self, lookups: list[Lookup], ticket: IdempotencyKey | None) -> list[Entry]:
        """The calls of an earlier try of the request, if that may not have let go of them yet."""
        held = list(self._tickets.get(ticket.name, {}).values()) if ticket else []
        if ticket and any(entry.ticket and entry.ticket[1] != ticket.body for entry in held):
            raise refusal(422, "this Idempotency-Key was used with another request")
        keys = [self._keys[key] for key in {lookup.key for lookup in lookups} if key in self._keys]
        leaving = [entry for key in keys for entry in key.open_to_claims.values() if entry.is_leaving]
        return [entry for entry in held if entry.is_busy] + leaving

    def close_replay_if_clients_live(self, lookups: list[Lookup]) -> bool:
        """A first request that retries a cut call comes from a harness that has outlived the gateway."""
        doubts, self.doubts_restart = self.doubts_restart, False
        calls = self._keys[lookups[0].key].calls.values() if lookups[0].key in self._keys else ()
        if not (doubts and lookups[0].is_retry and any(entry.is_orphan for entry in calls)):
            return False
        self.close_replay(lambda _: True)
        return True

    def close_replay(self, is_closed: Callable[[Entry], bool]) -> None:
        """From now on, only a retry gets these calls."""
        for entry in self.entries.values():
            if entry.is_replayable and is_closed(entry):
                entry.is_replayable = False
                self._open(entry)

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
                entry, source = self._find(key, lookup, versions, now)
            if entry is None:
                entry = self._begin(lookup, now)
            elif entry.is_replayable and entry.seed == lookup.seed:
                self.lent_seeds.pop((entry.key, entry.seed), None)
            key.open_to_claims.pop(entry.call_id, None)
            self._drop_ticket(entry)
            entry.is_busy = True
            entry.is_replayable = entry.is_orphan = entry.delivered = entry.given_up = False
            entry.left = None
            if entry.form == WHOLE and entry.is_cut and entry.extent:
                entry.sent = [self._start, now]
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
        entry = Entry(lookup.key, [self._start, self._begun], now, lookup.seed, form=lookup.form)
        if lookup.seed is not None and (lookup.key, lookup.seed) in self.lent_seeds:
            entry.seed = derived_seed(lookup.seed, entry.call_id, 0)
        self.add(entry)
        return entry

    def _find(self, key: _Key, lookup: Lookup, versions: Versions, now: float) -> tuple[Entry | None, str]:
        """A stored call and the rule that gives it, or None and the reason for a new one."""
        free = key.open_to_claims.values()
        usable = [entry for entry in free if _fits(entry, lookup, versions)]
        retried = [entry for entry in usable if not entry.is_replayable and _is_retried(entry, lookup, now)]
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
        self._open(entry)

    def _open(self, entry: Entry) -> None:
        claimable = self._keys[entry.key].open_to_claims
        if entry.is_replayable or not (entry.delivered or (entry.ticket and entry.asked_seed is None)):
            claimable[entry.call_id] = entry
        else:
            claimable.pop(entry.call_id, None)

    def begun_after_a_cut(self, is_cut: Callable[[Entry], bool]) -> list[Entry]:
        """The whole calls that began while an older one ran that was then cut.

        Those of them that have finished are the short ones. A replay that gave them, and drew the cut ones
        again, would favour short answers. So it gives only those that began before.
        """
        biased, until = [], (-1, 0.0)
        for entry in sorted((call for call in self.entries.values() if call.form == WHOLE), key=_order):
            start, sent_at = _order(entry)
            if (start, sent_at) <= until:
                biased += [] if entry.is_busy or entry.call_id in self.used else [entry]
            if is_cut(entry):
                until = max(until, (start, math.inf if entry.left is None else entry.left))
        return biased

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


def _order(entry: Entry) -> tuple[int, float]:
    start, sent_at = entry.sent or (entry.number[0], entry.began)
    return start, sent_at


def _is_retried(entry: Entry, lookup: Lookup, now: float) -> bool:
    """A client may have hung up on a call for its length, so only a sign of a retry brings that call back."""
    if entry.asked_seed is not None or lookup.seed is not None:
        return entry.asked_seed == lookup.seed
    return entry.is_orphan or (lookup.is_retry and now < (entry.left or 0) + config.RETRY_WINDOW)


def _fits(entry: Entry, lookup: Lookup, versions: Versions) -> bool:
    """Whether the weights that would serve the request come after those of the call's tokens."""
    extent = entry.extent
    return extent is not None and versions.first_version <= extent.oldest and extent.newest <= lookup.version
