"""Which stored call a request gets, and when calls expire. It holds no tokens, and does no I/O.

Invariant: the choice never depends on how an answer turned out. It looks at keys, seeds, versions and the
order in which calls began, and never at lengths or finish reasons. All calls of a key expire together.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import config
from rl_checkpoint.engines.plan import derived_seed
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.entries import (
    CONTINUED,
    FORMS,
    WHOLE,
    Entry,
    EntryTable,
    Extent,
    Mask,
    RowFinder,
    Rows,
    extent_fields,
    first_half,
    mapped,
    pair_of,
    request_fields,
)
from rl_checkpoint.weights.versions import Versions

_LEAST_TO_TIDY = 16_384
_LEAST_LENT_SEEDS = 200_000
_HEADROOM = 64
"""A store that is over its limit frees this part of the limit too, so that it need not for each call."""


class Lookup(NamedTuple):
    """One sample that a request asks for, under weights of `version`."""

    key: str
    seed: int | None
    version: int
    form: str = CONTINUED
    is_retry: bool = False
    """Whether the client says that it has tried the request before."""


class Choice(NamedTuple):
    """The row of a lookup's call and the rule that gives it, or None and why it gets a new one."""

    lookup: Lookup
    row: int | None
    source: str


class IdempotencyKey(NamedTuple):
    """Hashes of a request's `Idempotency-Key` with its credential, and of its body."""

    name: str
    body: str


class Ending(NamedTuple):
    """How a request has ended. If it is neither, the gateway or an upstream has ended it."""

    delivered: bool = False
    given_up: bool = False
    """Whether its client has hung up."""


def _is_among(values: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> Mask:
    """As `np.isin`, in a time that hardly grows with the sorted array."""
    return np.less(np.searchsorted(ordered, values), np.searchsorted(ordered, values, "right"))


class LentSeeds:
    """The `pair_of` each call that replay may give, or has given, to a request with another seed.

    A new call with that key and seed would be the same answer again, so it draws with a derived seed.
    """

    def __init__(self, pairs: NDArray[np.uint64]) -> None:
        self._lend(np.zeros(0, np.uint64), np.zeros(0, np.int32), pairs)

    def _lend(self, old: NDArray[np.uint64], rounds: NDArray[np.int32], new: NDArray[np.uint64]) -> None:
        pairs, first = np.unique(np.concatenate([new, old]), return_index=True)
        newest = np.full(len(new), rounds.max(initial=0) + 1, np.int32)
        # The pairs are sorted, and each has the round in which it was lent, or 0 if it is no longer. A save
        # reads both from another thread, so they are replaced as one.
        self._lent = pairs, np.concatenate([newest, rounds])[first]

    def _places(self, wanted: NDArray[np.uint64]) -> Rows:
        pairs, _ = self._lent
        return np.searchsorted(pairs, wanted[_is_among(wanted, pairs)])

    def __contains__(self, pair: int) -> bool:
        return bool(self._lent[1][self._places(np.array([pair], np.uint64))].any())

    def add(self, new: NDArray[np.uint64], limit: int) -> None:
        """The oldest pairs go if there are more than `limit`."""
        (pairs, rounds), new = self._lent, new[new > 0]
        if len(new) == 1 and len(places := self._places(new)):
            rounds[places] = rounds.max() + 1
        elif len(new):
            kept = np.argsort(rounds, kind="stable")[-limit:]
            kept = kept[rounds[kept] > 0]
            self._lend(pairs[kept], rounds[kept], new)

    def discard(self, pairs: NDArray[np.uint64]) -> None:
        self._lent[1][self._places(pairs)] = 0

    def to_stored(self) -> NDArray[np.uint64]:
        pairs, rounds = self._lent
        return pairs[rounds > 0]


class Index:
    """`start` numbers this start of the gateway. `counts` says where calls came from, and why they went.

    `on_unpacked` is given the packs and slots that no longer hold a call.
    """

    def __init__(
        self,
        table: EntryTable,
        start: int,
        lent_seeds: NDArray[np.uint64],
        on_unpacked: Callable[[NDArray[Any], NDArray[Any]], None],
    ) -> None:
        self.table = table
        self.start = start
        self._on_unpacked = on_unpacked
        self._begun = 0
        self.lent_seeds = LentSeeds(lent_seeds)
        self.needs_same_weights = False
        """Whether replay was opened on the promise that the weights do not change."""
        self.doubts_restart = False
        """Whether only a flag says that the clients have started over, and no request has borne that out."""
        self._used = np.zeros(0, np.uint64)
        self.counts: Counter[tuple[str, str]] = Counter()
        self._removed: list[tuple[str, str]] = []
        self._rebuild()

    def _rebuild(self) -> None:
        table = self.table
        self._open = RowFinder(table["key"], table.rows(table["is_open"]))
        self._pairs = RowFinder(table["pair"], table.rows(table["pair"] > 0))
        self._tickets = RowFinder(table["ticket"], table.rows(table["ticket"] > 0))
        self._count = int(np.count_nonzero(table["is_kept"]))
        self.nbytes = int(table["nbytes"].sum(where=table["is_kept"]))
        self.bytes_in_memory = int(table["nbytes"].sum(where=table["holder"] > 0))

    def tidy(self) -> None:
        """Call it now and then. It frees the memory of the calls that were removed."""
        waste = len(self.table) - len(self) + self._open.additions + self._pairs.additions
        if waste + self._tickets.additions > max(_LEAST_TO_TIDY, len(self) // 16):
            self.table.tidy()
            self._rebuild()

    def __len__(self) -> int:
        return self._count

    @property
    def last_number(self) -> int:
        return self.start << 32 | self._begun

    def _count_bytes(self, rows: int | Rows, sign: int) -> None:
        nbytes = self.table["nbytes"][rows]
        self.nbytes += sign * int(nbytes.sum())
        self.bytes_in_memory += sign * int((nbytes * (self.table["holder"][rows] > 0)).sum())

    def resize(self, rows: int | Rows, **fields: Any) -> None:
        """Sets columns, of which `nbytes` and `holder` count towards the totals."""
        self._count_bytes(rows, -1)
        self.table.set(rows, **fields)
        self._count_bytes(rows, 1)

    def repack(self, rows: Rows, pack: int, slots: int | Rows) -> None:
        """These calls are in another pack now, or with 0 in none."""
        packed = rows[self.table["pack"][rows] > 0]
        self._on_unpacked(self.table["pack"][packed], self.table["slot"][packed])
        self.table.set(rows, pack=pack, slot=slots, is_as_packed=False)

    def remove(self, rows: Rows, why: str | None) -> int:
        """Returns how many of them were kept. Have their holders release what `take_removed` gives."""
        table = self.table
        if not len(rows := np.unique(rows[table["is_kept"][rows]])):
            return 0
        held = rows[table["holder"][rows] > 0]
        holders = [table.holders[number] for number in table["holder"][held].tolist()]
        self._removed += zip(holders, table.call_ids(held), strict=True)
        if why:
            self.lent_seeds.discard(table["pair"][rows[table["is_replayable"][rows]]])
            self.counts["calls_dropped", why] += len(rows)
        self.repack(rows, 0, 0)
        self.resize(rows, is_kept=False, is_open=False, is_replayable=False, holder=0, nbytes=0, packing=0)
        self._count -= len(rows)
        return len(rows)

    def take_removed(self) -> list[tuple[str, str]]:
        """The holder and the id of each call that was removed since, and is still in memory."""
        removed, self._removed = self._removed, []
        return removed

    # Requests

    def _with_ticket(self, ticket: IdempotencyKey | None) -> Rows:
        table, name = self.table, first_half(ticket.name) if ticket else 0
        rows = self._tickets.find(name)
        return rows.compress(table["is_kept"][rows] & (table["ticket"][rows] == np.uint64(name)))

    def _open_rows(self, key: str) -> Rows:
        rows = self._open.find(first_half(key))
        return rows.compress(self.table["is_open"][rows])

    def awaited(self, lookups: list[Lookup], ticket: IdempotencyKey | None) -> list[str]:
        """The calls of an earlier try of the request, if that may not have let go of them yet."""
        table, held = self.table, self._with_ticket(ticket)
        if ticket and (table["body"][held] != np.uint64(first_half(ticket.body))).any():
            raise refusal(422, "this Idempotency-Key was used with another request")
        rows = np.concatenate([self._open_rows(key) for key in {lookup.key for lookup in lookups}])
        return table.call_ids(np.append(held[table["is_busy"][held]], rows[table["is_leaving"][rows]]))

    def close_replay_if_clients_live(self, lookups: list[Lookup]) -> bool:
        """A first request that retries a cut call comes from a harness that has outlived the gateway."""
        doubts, self.doubts_restart = self.doubts_restart, False
        if not (doubts and lookups[0].is_retry):
            return False
        if is_live := bool(self.table["is_orphan"][self._open_rows(lookups[0].key)].any()):
            self.close_replay(True)
        return is_live

    def close_replay(self, is_closed: Mask | bool) -> None:
        """From now on, only a retry gets these calls."""
        self._free(self.table.rows(self.table["is_replayable"] & is_closed), replay=False)

    def choose(
        self, lookups: list[Lookup], ticket: IdempotencyKey | None, versions: Versions, now: float
    ) -> list[Choice]:
        """Which call each lookup would get. It changes nothing."""
        table, held, choices, were_open = self.table, self._with_ticket(ticket), [], set()
        of_place = dict(zip(table["place"][held].tolist(), held.tolist(), strict=True))
        for place, lookup in enumerate(lookups):
            row, source = of_place.get(place), "retry"
            is_free = row is not None and not table["is_busy"][row] and row not in were_open
            if not (is_free and self._fit(np.array([row]), lookup, versions).size):
                row, source = self._find(lookup, versions, now)
            if row is not None and table["is_open"][row]:  # No later lookup may find it.
                table.set(row, is_open=False)
                were_open.add(row)
            choices.append(Choice(lookup, row, source))
        table.set(np.fromiter(were_open, np.intp), is_open=True)
        return choices

    def claim(
        self,
        holder: str,
        choices: list[Choice],
        ticket: IdempotencyKey | None,
        versions: Versions,
        now: float,
    ) -> list[Entry]:
        """Takes what was just chosen. An entry names its earlier holder, and a new one has no extent."""
        table, claimed = self.table, []
        passing = set(self._with_ticket(ticket).tolist()) - {choice.row for choice in choices}
        table.set(np.fromiter(passing, np.intp), ticket=0)
        for place, (lookup, row, source) in enumerate(choices):
            if row is None:
                row = self._begin(lookup, now)
            elif table["is_replayable"][row] and table["pair"].item(row) == pair_of(lookup.key, lookup.seed):
                self.lent_seeds.discard(table["pair"][[row]])
            self.counts["calls", source] += 1
            its_ticket = [*ticket, place] if ticket else None
            claimed.append(self._lend(row, holder, lookup, its_ticket, versions, now))
        for entry in claimed:
            if len(twins := self._pairs.find(pair_of(entry.key, entry.seed))) > 1:
                number = np.uint64(entry.number[0] << 32 | entry.number[1])
                self._remove_unused(twins[table["number"][twins] < number], None)
        return claimed

    def claim_anew(self, lost: Entry, holder: str, lookup: Lookup, versions: Versions, now: float) -> Entry:
        """A new call in the place of a claimed one that has just been removed."""
        return self._lend(self._begin(lookup, now), holder, lookup, lost.ticket, versions, now)

    def _lend(
        self, row: int, holder: str, lookup: Lookup, ticket: list[Any] | None, versions: Versions, now: float
    ) -> Entry:
        table = self.table
        is_as_packed = table["is_as_packed"][row] or (table["pack"][row] and not table["holder"][row])
        has_ticket = ticket or table["ticket"][row]
        table.set(row, is_as_packed=is_as_packed and table["delivered"][row] and not has_ticket)
        table.set(row, is_busy=True, is_open=False, is_replayable=False, is_orphan=False, packing=0)
        table.set(row, delivered=False, given_up=False, left=math.nan, left_at=versions.depth)
        table.set(row, **request_fields(lookup.seed, ticket))
        if FORMS[table["form"][row]] == WHOLE and table["tokens"][row] and math.isnan(table["ended"][row]):
            table.set(row, sent_start=self.start, sent=now)
        if ticket:
            self._tickets.add(table["ticket"].item(row), row)
        entry = table.entry(row)
        self.resize(row, holder=table.holder_number(holder))
        return entry

    def _begin(self, lookup: Lookup, now: float) -> int:
        self._begun += 1
        entry = Entry(lookup.key, [self.start, self._begun], now, lookup.seed, form=lookup.form)
        if lookup.seed is not None and pair_of(lookup.key, lookup.seed) in self.lent_seeds:
            entry.seed = derived_seed(lookup.seed, entry.call_id, 0)
        row = self.table.append(entry)
        self._count += 1
        if entry.seed is not None:
            self._pairs.add(pair_of(entry.key, entry.seed), row)
        return row

    def _fit(self, rows: Rows, lookup: Lookup, versions: Versions) -> Rows:
        """Those calls of the lookup's key whose tokens' weights have led to those that would serve it."""
        table = self.table
        has_key = table["key_rest"][rows] == np.uint64(int(lookup.key[16:], 16))
        stands = (versions.first_version <= table["oldest"][rows]) & (table["newest"][rows] <= lookup.version)
        return rows.compress(has_key & stands & (table["tokens"][rows] > 0))

    def _retried(self, rows: Rows, lookup: Lookup, now: float) -> Rows:
        """A client may have hung up on a call for its length, so only a sign of a retry brings it back."""
        table = self.table
        if lookup.seed is not None:
            return rows.compress(table["has_asked_seed"][rows] & (table["asked_seed"][rows] == lookup.seed))
        is_recent = lookup.is_retry & (now < table["left"][rows] + config.RETRY_WINDOW)
        return rows.compress(~table["has_asked_seed"][rows] & (table["is_orphan"][rows] | is_recent))

    def _find(self, lookup: Lookup, versions: Versions, now: float) -> tuple[int | None, str]:
        table = self.table
        if not len(free := self._open_rows(lookup.key)):
            return None, "new"
        is_stored = table["is_replayable"][free]
        stored, others = free[is_stored], free[~is_stored]
        retried = self._retried(usable := self._fit(others, lookup, versions), lookup, now)
        # After an update, an equal seed may as well come from a trainer that has started over unannounced.
        if len(found := retried[table["left_at"][retried] == versions.depth]):
            return int(found.min()), "retry"
        if len(stored) and not (self.needs_same_weights and versions.was_updated):
            twins = self._pairs.find(pair_of(lookup.key, lookup.seed))
            twins = twins[table["is_replayable"][twins] & table["is_open"][twins]]
            # The first call nearly always fits, so it is tried before all the others are looked at.
            for some in (twins, stored.min(keepdims=True), stored):
                if len(found := self._fit(some, lookup, versions)):
                    return int(found.min()), "replay"
        return None, "weights_changed" if len(retried) or len(stored) or len(usable) < len(others) else "new"

    def leave(self, row: int, ending: Ending) -> None:
        self.table.set(row, is_leaving=True, is_open=True, given_up=ending.given_up)
        self._open.add(self.table["key"].item(row), row)

    def settle(
        self, row: int, extent: Extent, ending: Ending, depth: int, now: float, *, replay: bool
    ) -> None:
        """No request has the call now."""
        self.table["is_as_packed"][row] &= ending.delivered and extent.ended == self.table["ended"][row]
        self.resize(row, **extent_fields(extent), **ending._asdict(), left_at=depth, left=now)
        self._free(np.array([row]), replay=replay)
        if self.table["is_open"][row]:
            self._open.add(self.table["key"].item(row), row)

    def _free(self, rows: Rows, *, replay: bool) -> None:
        table = self.table
        is_spoken_for = table["delivered"][rows] | (
            (table["ticket"][rows] > 0) & ~table["has_asked_seed"][rows]
        )
        table.set(
            rows, is_busy=False, is_leaving=False, is_replayable=replay, is_open=replay | ~is_spoken_for
        )
        if replay:
            self.lent_seeds.add(table["pair"][rows], max(2 * len(self), _LEAST_LENT_SEEDS))

    # Restarts

    def put(self, entries: list[Entry]) -> None:
        """Takes the replicas' word for these calls, which no request has. Call `reopen` next."""
        rows = self.table.put(entries)
        self.table.set(rows, is_busy=False)
        self._rebuild()

    def reopen(self, rows: Rows, versions: Versions, *, replay: bool) -> None:
        """The gateway, a replica or the clients have started over, and left these calls."""
        table = self.table
        # A call that a kill has cut still had its client when its newest token came.
        depths = mapped(table["newest"][rows], lambda version: versions.depths.get(versions.now(version), 0))
        table.set(rows, left_at=np.maximum(table["left_at"][rows], depths))
        table.set(rows, is_orphan=~(table["delivered"][rows] | table["given_up"][rows]))
        self._free(rows, replay=replay)
        self._rebuild()

    def spare(self, used: NDArray[np.uint64]) -> None:
        """A trainer has used the calls with these numbers. A catch-up needs each, even an older twin."""
        self._used = np.sort(used)

    def _remove_unused(self, rows: Rows, why: str | None) -> int:
        rows = rows[~self.table["is_busy"][rows]]
        return self.remove(rows[~_is_among(self.table["number"][rows], self._used)], why)

    def remove_older_twins(self) -> None:
        """Calls with one key and seed are one sample, so replay must find only the last of them."""
        pairs = self.table["pair"]
        rows = self.table.rows(pairs > 0)
        rows = rows[np.argsort(pairs[rows], kind="stable")]
        self._remove_unused(rows[:-1][pairs[rows[:-1]] == pairs[rows[1:]]], None)

    def remove_begun_after_a_cut(self, is_cut: Mask) -> int:
        """Removes the whole calls that began while an older one ran that was then cut.

        Those of them that have finished are the short ones. A replay that gave them, and drew the cut ones
        again, would favour short answers. So it gives only those that began before.
        """
        table, removed = self.table, 0
        whole = table.rows(table["form"] == FORMS.index(WHOLE))
        for start in np.unique(table["sent_start"][whole[is_cut[whole]]]):
            rows = whole[table["sent_start"][whole] == start]
            rows = rows[np.argsort(table["sent"][rows], kind="stable")]
            ends = np.where(is_cut[rows], np.nan_to_num(table["left"][rows], nan=math.inf), -math.inf)
            is_biased = table["sent"][rows[1:]] <= np.maximum.accumulate(ends)[:-1]
            removed += self._remove_unused(rows[1:][is_biased], "after_a_cut")
        return removed

    # Expiry

    def remove_keys_of(self, rows: Rows, why: str) -> int:
        """Removes all calls of these calls' keys."""
        keys = self.table["key"]
        return self.remove(self.table.rows(np.isin(keys, keys[rows])), why) if len(rows) else 0

    def remove_pack(self, pack: int) -> int:
        """Removes a lost pack's calls, and all that began among them.

        A pack has calls that had ended by some time. Any other that began beside them is longer.
        """
        table = self.table
        rows = table.rows(table["pack"] == pack)
        return self.remove(np.arange(rows[0], rows[-1] + 1), "unreadable") if len(rows) else 0

    def remove_biased(self, trained_keys: NDArray[np.uint64]) -> None:
        """Removes the calls that a save leaves as a biased sample of their key. Remove its own first.

        A client may hang up on a call for its length. Without it, the rest of its key would be short, so all
        go. A call that was cut off beside a trained one is long, so the rest of that key goes too.
        """
        table = self.table
        is_left = table["is_leaving"] | ~table["is_busy"]
        rows = table.rows(is_left & ~(table["delivered"] | table["is_replayable"]))
        is_biased = table["given_up"][rows] | np.isin(table["key"][rows], trained_keys)
        self.remove_keys_of(rows[is_biased], "given_up")

    def whose_first_version(self, is_chosen: Callable[[int], bool]) -> Mask:
        """A call without tokens is never chosen."""
        chosen: Mask = (self.table["tokens"] > 0) & mapped(self.table["oldest"], is_chosen)
        return chosen

    def forget(self, versions: Iterable[int]) -> None:
        """Removes the calls that began in these lost versions. One that a request has starts anew."""
        table = self.table
        lost = table.rows(self.whose_first_version(set(versions).__contains__))
        self.repack(lost, 0, 0)
        self.resize(lost, **extent_fields(None))
        self.remove(lost[~table["is_busy"][lost]], "lost_weights")

    def shrink(self, nbytes: int, bytes_in_memory: int) -> None:
        """Removes the oldest keys until the rest are within these limits."""
        if self.nbytes > nbytes:
            self._remove_oldest(self.table.rows(), self.nbytes - nbytes + nbytes // _HEADROOM)
        if self.bytes_in_memory > bytes_in_memory:
            excess = self.bytes_in_memory - bytes_in_memory + bytes_in_memory // _HEADROOM
            self._remove_oldest(self.table.rows(self.table["holder"] > 0), excess)

    def _remove_oldest(self, rows: Rows, nbytes: int) -> None:
        _, firsts, keys = np.unique(self.table["key"][rows], return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        freed = np.cumsum(np.bincount(keys, self.table["nbytes"][rows])[order])
        self.remove_keys_of(rows[firsts[order[: np.searchsorted(freed, nbytes) + 1]]], "full")
