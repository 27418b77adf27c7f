"""The rules for which stored call a request gets, and for which calls are dropped together.

`CallIndex` works on the rows of an `EntryTable`. It holds no tokens and does no I/O: `KeptCalls` does that.

A request gets a stored call with its key in one of two ways, and otherwise begins a new one:

- A *retry* gets the call of its own earlier try. It is recognised by the same `Idempotency-Key`, by the same
  seed, or, if it has no seed, by coming just after a call of that key was cut off.
- While *replay* is open, because the job has started over, each stored call goes to one request with its key.

A request *claims* its calls, *leaves* them if it ends early, and *settles* them once they have stopped.

Invariant: the choice never depends on how an answer turned out. It looks at keys, seeds, versions and the
order in which calls began, and never at lengths or finish reasons. Otherwise a restart would bias the lengths
that the trainer sees. For the same reason, all calls of a key expire together.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import config
from rl_checkpoint.engines.plan import derived_seed
from rl_checkpoint.gateway.entries import (
    CONTINUED,
    FORMS,
    WHOLE,
    AnswerExtent,
    EntryTable,
    IndexEntry,
    Mask,
    RowFinder,
    Rows,
    extent_columns,
    first_half,
    is_among,
    joined_number,
    map_distinct,
    pair_of,
    request_columns,
    second_half,
)
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.lent_seeds import LentSeeds
from rl_checkpoint.weights.versions import Versions

_MIN_WASTE_TO_COMPACT = 16_384
_MIN_LENT_SEEDS_KEPT = 200_000
_HEADROOM_DIVISOR = 64
"""A store that is over its limit frees 1/64 of the limit extra, so that it is not over it with each call."""


class Lookup(NamedTuple):
    """One sample that a request asks for."""

    key: str
    seed: int | None
    version: int
    """The version of the weights that would serve the request."""
    form: str = CONTINUED
    is_retry: bool = False
    """Whether a header of the client says that it has tried the request before."""


class CallChoice(NamedTuple):
    """Which call a lookup gets."""

    lookup: Lookup
    row: int | None
    """The row of a stored call, or None for a new call."""
    source: str
    """For the status: "retry" or "replay" for a stored call, and "new" or "weights_changed" for a new one."""


class IdempotencyKey(NamedTuple):
    """What a request's `Idempotency-Key` header binds together. The table's columns call it a *ticket*."""

    name: str
    """A hash of the header's value and the request's credential."""
    body: str
    """A hash of the request's route and body."""


class RequestEnding(NamedTuple):
    """How a request has ended. If both fields are false, the gateway or an upstream has ended it."""

    delivered: bool = False
    """Whether the client got the whole reply."""
    given_up: bool = False
    """Whether the client hung up."""


class CallIndex:
    """The kept calls, and the state of each.

    Args:
        table: The calls so far. The index owns it from now on.
        start: The number of this start of the gateway, which goes into the number of each new call.
        lent_seeds: What `LentSeeds.to_stored` gave at the last save.
        on_slots_freed: Is given an array of packs and one of slots, where those no longer hold a call.
    """

    def __init__(
        self,
        table: EntryTable,
        start: int,
        lent_seeds: NDArray[np.uint64],
        on_slots_freed: Callable[[NDArray[Any], NDArray[Any]], None],
    ) -> None:
        self.table = table
        self.start = start
        self._on_slots_freed = on_slots_freed
        self._calls_begun = 0
        self.lent_seeds = LentSeeds(lent_seeds)
        self.needs_same_weights = False
        """Whether replay was opened on the promise that the weights do not change."""
        self.is_restart_unproven = False
        """Whether only `--replay` says that the clients have started over, and no request has come yet."""
        self._trained_numbers = np.zeros(0, np.uint64)
        self.counts: Counter[tuple[str, str]] = Counter()
        """For the status: where requests' calls came from, and why calls were dropped."""
        self._to_release: list[tuple[str, str]] = []
        self._rebuild()

    def _rebuild(self) -> None:
        """Computes the row finders and the totals anew, after rows have moved or many have changed."""
        table = self.table
        self._by_key = RowFinder(table["key"], table.rows(table["is_findable"]))
        self._by_pair = RowFinder(table["pair"], table.rows(table["pair"] > 0))
        self._by_ticket = RowFinder(table["ticket"], table.rows(table["ticket"] > 0))
        self._count = int(np.count_nonzero(table["is_kept"]))
        self.nbytes = int(table["nbytes"].sum(where=table["is_kept"]))
        self.bytes_in_memory = int(table["nbytes"].sum(where=table["holder"] > 0))

    def compact(self) -> None:
        """Frees the memory of removed calls, if there are enough. Call it now and then. It moves rows."""
        additions = self._by_key.additions + self._by_pair.additions + self._by_ticket.additions
        waste = len(self.table) - len(self) + additions
        if waste > max(_MIN_WASTE_TO_COMPACT, len(self) // 16):
            self.table.compact()
            self._rebuild()

    def __len__(self) -> int:
        """How many calls are kept."""
        return self._count

    @property
    def last_number(self) -> int:
        """No call of this store has a higher joined number."""
        return joined_number(self.start, self._calls_begun)

    def _add_to_totals(self, rows: int | Rows, sign: int) -> None:
        nbytes = self.table["nbytes"][rows]
        self.nbytes += sign * int(nbytes.sum())
        self.bytes_in_memory += sign * int((nbytes * (self.table["holder"][rows] > 0)).sum())

    def update(self, rows: int | Rows, **columns: Any) -> None:
        """As `EntryTable.set`, but it keeps the totals right. Use it to change "nbytes" or "holder"."""
        self._add_to_totals(rows, -1)
        self.table.set(rows, **columns)
        self._add_to_totals(rows, 1)

    def set_pack(self, rows: Rows, pack: int, slots: int | Rows) -> None:
        """Notes that these calls are now in that pack, or with 0 in none, and frees their old slots."""
        packed = rows[self.table["pack"][rows] > 0]
        self._on_slots_freed(self.table["pack"][packed], self.table["slot"][packed])
        self.table.set(rows, pack=pack, slot=slots, matches_pack=False)

    def remove(self, rows: Rows, reason: str | None) -> int:
        """Removes these calls, and returns how many of them were still kept.

        `reason` is what the status counts them under. With None they are not counted, and their seeds stay
        lent. Afterwards, have the replicas release what `take_removed` returns.
        """
        table = self.table
        rows = np.unique(rows[table["is_kept"][rows]])
        if not len(rows):
            return 0
        held = rows[table["holder"][rows] > 0]
        self._to_release += zip(table.holder_names(held), table.call_ids(held), strict=True)
        if reason:
            # Replay has not given these calls to anyone, so their seeds can repeat no answer.
            self.lent_seeds.discard(table["pair"][rows[table["is_replayable"][rows]]])
            self.counts["calls_dropped", reason] += len(rows)
        self.set_pack(rows, 0, 0)
        self.update(
            rows, is_kept=False, is_findable=False, is_replayable=False, holder=0, nbytes=0, packing=0
        )
        self._count -= len(rows)
        return len(rows)

    def take_removed(self) -> list[tuple[str, str]]:
        """The holder and id of each call that was removed since the last time, and is still in memory."""
        removed = self._to_release
        self._to_release = []
        return removed

    # Choosing a request's calls

    def _rows_with_ticket(self, idempotency_key: IdempotencyKey | None) -> Rows:
        table = self.table
        ticket = first_half(idempotency_key.name) if idempotency_key else 0
        rows = self._by_ticket.find(ticket)
        return rows.compress(table["is_kept"][rows] & (table["ticket"][rows] == np.uint64(ticket)))

    def _findable_rows(self, key: str) -> Rows:
        rows = self._by_key.find(first_half(key))
        return rows.compress(self.table["is_findable"][rows])

    def calls_to_wait_for(self, lookups: list[Lookup], idempotency_key: IdempotencyKey | None) -> list[str]:
        """The calls that an earlier try of this request may still have. The request must wait for them.

        Raises a refusal with the status 422 if the idempotency key has come with another body before.
        """
        table = self.table
        earlier = self._rows_with_ticket(idempotency_key)
        if idempotency_key and (table["body"][earlier] != np.uint64(first_half(idempotency_key.body))).any():
            raise refusal(422, "this Idempotency-Key was used with another request")
        of_same_key = np.concatenate([self._findable_rows(key) for key in {lookup.key for lookup in lookups}])
        running = earlier[table["is_busy"][earlier]]
        leaving = of_same_key[table["is_leaving"][of_same_key]]
        return table.call_ids(np.append(running, leaving))

    def close_replay_if_clients_live(self, lookups: list[Lookup]) -> bool:
        """Closes replay if the first request shows that `--replay` was wrong, and returns whether it did.

        A retry of an interrupted call comes from a harness that has outlived the gateway. Replay would give
        that harness the samples that it has already had.
        """
        is_first_request = self.is_restart_unproven
        self.is_restart_unproven = False
        if not (is_first_request and lookups[0].is_retry):
            return False
        if not self.table["is_interrupted"][self._findable_rows(lookups[0].key)].any():
            return False
        self.close_replay(True)
        return True

    def close_replay(self, chosen: Mask | bool) -> None:
        """From now on, only a retry gets the chosen calls. True chooses all."""
        self._free(self.table.rows(self.table["is_replayable"] & chosen), replay=False)

    def choose(
        self, lookups: list[Lookup], idempotency_key: IdempotencyKey | None, versions: Versions, now: float
    ) -> list[CallChoice]:
        """Says which call each lookup would get. The table is left as it was, until `claim`."""
        table = self.table
        earlier = self._rows_with_ticket(idempotency_key)
        row_of_place = dict(zip(table["place"][earlier].tolist(), earlier.tolist(), strict=True))
        choices = []
        hidden: set[int] = set()  # Chosen calls are made unfindable meanwhile, so that none is chosen twice.
        for place, lookup in enumerate(lookups):
            row = row_of_place.get(place)
            is_free = row is not None and not table["is_busy"][row] and row not in hidden
            if is_free and self._usable(np.array([row]), lookup, versions).size:
                source = "retry"
            else:
                row, source = self._find_by_key(lookup, versions, now)
            if row is not None and table["is_findable"][row]:
                table.set(row, is_findable=False)
                hidden.add(row)
            choices.append(CallChoice(lookup, row, source))
        table.set(np.fromiter(hidden, np.intp), is_findable=True)
        return choices

    def _usable(self, rows: Rows, lookup: Lookup, versions: Versions) -> Rows:
        """The calls with the lookup's whole key, and with tokens of this model that are not ahead of it."""
        table = self.table
        has_key = table["key_rest"][rows] == np.uint64(second_half(lookup.key))
        is_of_this_model = table["oldest"][rows] >= versions.first_version
        is_not_ahead = table["newest"][rows] <= lookup.version
        return rows.compress(has_key & is_of_this_model & is_not_ahead & (table["tokens"][rows] > 0))

    def _retried(self, rows: Rows, lookup: Lookup, now: float) -> Rows:
        """The calls of which the lookup looks like a retry.

        A client may have hung up on a call for its length. To give that call to any request with its key
        would favour long answers, so the request must show some sign of being a retry.
        """
        table = self.table
        if lookup.seed is not None:
            return rows.compress(table["has_asked_seed"][rows] & (table["asked_seed"][rows] == lookup.seed))
        is_recent = lookup.is_retry & (now < table["left"][rows] + config.RETRY_WINDOW)
        return rows.compress(~table["has_asked_seed"][rows] & (table["is_interrupted"][rows] | is_recent))

    def _find_by_key(self, lookup: Lookup, versions: Versions, now: float) -> tuple[int | None, str]:
        """The row and the source of a `CallChoice`. Of equally good calls, the one that began first wins."""
        table = self.table
        findable = self._findable_rows(lookup.key)
        if not len(findable):
            return None, "new"
        is_replayable = table["is_replayable"][findable]
        replayable = findable[is_replayable]
        only_for_retries = findable[~is_replayable]

        usable = self._usable(only_for_retries, lookup, versions)
        retried = self._retried(usable, lookup, now)
        # After an update, an equal seed may as well come from a trainer that has started over unannounced.
        if len(found := retried[table["left_at"][retried] == versions.depth]):
            return int(found.min()), "retry"

        if len(replayable) and not (self.needs_same_weights and versions.was_updated):
            same_seed = self._by_pair.find(pair_of(lookup.key, lookup.seed))
            same_seed = same_seed[table["is_replayable"][same_seed] & table["is_findable"][same_seed]]
            # The oldest call is nearly always usable, so trying it alone first spares a look at all the rest.
            for candidates in (same_seed, replayable.min(keepdims=True), replayable):
                if len(found := self._usable(candidates, lookup, versions)):
                    return int(found.min()), "replay"

        has_unusable_call = len(retried) or len(replayable) or len(usable) < len(only_for_retries)
        return None, "weights_changed" if has_unusable_call else "new"

    # Claiming calls, and giving them back

    def claim(
        self,
        holder: str,
        choices: list[CallChoice],
        idempotency_key: IdempotencyKey | None,
        versions: Versions,
        now: float,
    ) -> list[IndexEntry]:
        """Gives a request on the replica `holder` the calls that `choose` has just returned.

        Each returned entry still names the call's previous holder, from which its tokens must be fetched. The
        entry of a new call has no extent.
        """
        table = self.table
        # A call of an earlier try that this one does not take must no longer answer to the idempotency key.
        not_taken = set(self._rows_with_ticket(idempotency_key).tolist()) - {choice.row for choice in choices}
        table.set(np.fromiter(not_taken, np.intp), ticket=0)
        claimed = []
        for place, (lookup, row, source) in enumerate(choices):
            if row is None:
                row = self._begin(lookup, now)
            elif table["is_replayable"][row] and table["pair"].item(row) == pair_of(lookup.key, lookup.seed):
                self.lent_seeds.discard(table["pair"][[row]])  # The call goes to its own seed after all.
            self.counts["calls", source] += 1
            ticket = [*idempotency_key, place] if idempotency_key else None
            claimed.append(self._hand_out(row, holder, lookup, ticket, versions, now))
        # Calls with one key and seed are the same sample, so each claimed call replaces any older one.
        for entry in claimed:
            if len(same_seed := self._by_pair.find(pair_of(entry.key, entry.seed))) > 1:
                is_older = table["number"][same_seed] < np.uint64(joined_number(*entry.number))
                self._remove_unless_needed(same_seed[is_older], None)
        return claimed

    def claim_anew(
        self, lost: IndexEntry, holder: str, lookup: Lookup, versions: Versions, now: float
    ) -> IndexEntry:
        """Claims a new call in the place of `lost`, which was removed while its request was fetching it."""
        return self._hand_out(self._begin(lookup, now), holder, lookup, lost.ticket, versions, now)

    def _begin(self, lookup: Lookup, now: float) -> int:
        """Adds a new call, and returns its row."""
        self._calls_begun += 1
        entry = IndexEntry(lookup.key, [self.start, self._calls_begun], now, lookup.seed, form=lookup.form)
        if lookup.seed is not None and pair_of(lookup.key, lookup.seed) in self.lent_seeds:
            entry.seed = derived_seed(lookup.seed, entry.call_id, 0)
        row = self.table.append(entry)
        self._count += 1
        if entry.seed is not None:
            self._by_pair.add(pair_of(entry.key, entry.seed), row)
        return row

    def _hand_out(
        self, row: int, holder: str, lookup: Lookup, ticket: list[Any] | None, versions: Versions, now: float
    ) -> IndexEntry:
        """Marks the call as this request's. The returned entry still names the previous holder."""
        table = self.table
        # Replaying a delivered call changes nothing that a restart needs, unless a ticket comes or goes.
        is_unchanged = table["matches_pack"][row] or (table["pack"][row] and not table["holder"][row])
        has_ticket = ticket or table["ticket"][row]
        table.set(
            row,
            matches_pack=is_unchanged and table["delivered"][row] and not has_ticket,
            packing=0,
            is_busy=True,
            is_findable=False,
            is_replayable=False,
            is_interrupted=False,
            delivered=False,
            given_up=False,
            left=math.nan,
            left_at=versions.depth,
            **request_columns(lookup.seed, ticket),
        )
        if FORMS[table["form"][row]] == WHOLE and table["tokens"][row] and math.isnan(table["ended"][row]):
            table.set(row, sent_start=self.start, sent=now)  # An unfinished whole call starts over now.
        if ticket:
            self._by_ticket.add(table["ticket"].item(row), row)
        entry = table.entry(row)
        self.update(row, holder=table.holder_number(holder))
        return entry

    def leave(self, row: int, ending: RequestEnding) -> None:
        """The call's request has ended early. A retry can now find the call, and waits for `settle`."""
        self.table.set(row, is_leaving=True, is_findable=True, given_up=ending.given_up)
        self._by_key.add(self.table["key"].item(row), row)

    def settle(
        self, row: int, extent: AnswerExtent, ending: RequestEnding, depth: int, now: float, *, replay: bool
    ) -> None:
        """Takes a call back from its request. `depth` is how many weight updates have passed so far.

        With `replay`, any request with the call's key may get it next, and not only a retry.
        """
        table = self.table
        table["matches_pack"][row] &= ending.delivered and extent.ended == table["ended"][row]
        self.update(row, **extent_columns(extent), **ending._asdict(), left_at=depth, left=now)
        self._free(np.array([row]), replay=replay)
        if table["is_findable"][row]:
            self._by_key.add(table["key"].item(row), row)

    def _free(self, rows: Rows, *, replay: bool) -> None:
        """Marks calls as having no request, and sets who may find them."""
        table = self.table
        # Outside replay, a delivered call has no retry, and an unseeded one with a ticket is found by that.
        is_only_for_its_ticket = (table["ticket"][rows] > 0) & ~table["has_asked_seed"][rows]
        is_findable = replay | ~(table["delivered"][rows] | is_only_for_its_ticket)
        table.set(rows, is_busy=False, is_leaving=False, is_replayable=replay, is_findable=is_findable)
        if replay:
            self.lent_seeds.add(table["pair"][rows], max(2 * len(self), _MIN_LENT_SEEDS_KEPT))

    # Restarts

    def put(self, entries: list[IndexEntry]) -> None:
        """Overwrites the rows of these idle calls with what their replicas report. Call `reopen` next."""
        rows = self.table.put(entries)
        self.table.set(rows, is_busy=False)
        self._rebuild()

    def reopen(self, rows: Rows, versions: Versions, *, replay: bool) -> None:
        """Frees these calls for retries, or for `replay`, after the gateway, a replica or a job restarted."""
        table = self.table

        def depth_of(version: int) -> int:
            return versions.depths.get(versions.current_number(version), 0)

        # A call that a kill has cut off still had its client when its newest token came.
        depths = map_distinct(table["newest"][rows], depth_of)
        table.set(rows, left_at=np.maximum(table["left_at"][rows], depths))
        table.set(rows, is_interrupted=~(table["delivered"][rows] | table["given_up"][rows]))
        self._free(rows, replay=replay)
        self._rebuild()

    def protect_trained(self, numbers: NDArray[np.uint64]) -> None:
        """Names the calls that the trainer has trained on. A catch-up needs each, even a duplicate."""
        self._trained_numbers = np.sort(numbers)

    def _remove_unless_needed(self, rows: Rows, reason: str | None) -> int:
        """Removes these calls, except those that a request has, or that `protect_trained` has named."""
        rows = rows[~self.table["is_busy"][rows]]
        return self.remove(rows[~is_among(self.table["number"][rows], self._trained_numbers)], reason)

    def remove_duplicates(self) -> None:
        """Keeps only the newest of the calls with one key and seed, since they are the same sample."""
        pairs = self.table["pair"]
        rows = self.table.rows(pairs > 0)
        rows = rows[np.argsort(pairs[rows], kind="stable")]
        has_newer_duplicate = pairs[rows[:-1]] == pairs[rows[1:]]
        self._remove_unless_needed(rows[:-1][has_newer_duplicate], None)

    def remove_begun_after_a_cut(self, is_cut: Mask) -> int:
        """Removes the whole calls that began during an older call that was later cut off. Returns how many.

        Those that finished in that time are the short ones. A replay that gave them, and drew the interrupted
        ones again, would favour short answers. So replay gives only the calls that began before the
        interrupted one.
        """
        table = self.table
        whole = table.rows(table["form"] == FORMS.index(WHOLE))
        removed = 0
        # A call that died with the gateway ran until the end of that start, so each start is taken alone.
        for start in np.unique(table["sent_start"][whole[is_cut[whole]]]):
            rows = whole[table["sent_start"][whole] == start]
            rows = rows[np.argsort(table["sent"][rows], kind="stable")]
            cut_at = np.where(is_cut[rows], np.nan_to_num(table["left"][rows], nan=math.inf), -math.inf)
            last_cut_of_older_calls = np.maximum.accumulate(cut_at)[:-1]
            is_biased = table["sent"][rows[1:]] <= last_cut_of_older_calls
            removed += self._remove_unless_needed(rows[1:][is_biased], "after_a_cut")
        return removed

    # Dropping calls without biasing the rest

    def remove_keys_of(self, rows: Rows, reason: str) -> int:
        """Removes these calls and all others with their keys. Returns how many that was."""
        keys = self.table["key"]
        return self.remove(self.table.rows(np.isin(keys, keys[rows])), reason) if len(rows) else 0

    def remove_pack(self, pack: int) -> int:
        """Removes a damaged pack's calls, and all that began between its first and last. Returns how many.

        A pack holds calls that had ended by some time. The others that began beside them are the long ones.
        """
        table = self.table
        rows = table.rows(table["pack"] == pack)
        return self.remove(np.arange(rows[0], rows[-1] + 1), "unreadable") if len(rows) else 0

    def remove_biased(self, trained_keys: NDArray[np.uint64]) -> None:
        """Removes the keys whose remaining calls are biased in length. Remove a save's trained calls first.

        A client may have hung up on a call for its length. Without that call the rest of its key would be too
        short, so all go. A call that was cut off beside a trained one is long, so its key goes too.
        """
        table = self.table
        has_no_client = table["is_leaving"] | ~table["is_busy"]
        cut_off = table.rows(has_no_client & ~(table["delivered"] | table["is_replayable"]))
        is_biased = table["given_up"][cut_off] | np.isin(table["key"][cut_off], trained_keys)
        self.remove_keys_of(cut_off[is_biased], "given_up")

    def began_under(self, is_chosen: Callable[[int], bool]) -> Mask:
        """For each row, whether the call has tokens and `is_chosen` is true of its first token's version."""
        chosen: Mask = (self.table["tokens"] > 0) & map_distinct(self.table["oldest"], is_chosen)
        return chosen

    def remove_begun_under(self, versions: Iterable[int]) -> None:
        """Removes the calls that began under these lost versions. One that a request has starts anew."""
        table = self.table
        lost = table.rows(self.began_under(set(versions).__contains__))
        self.set_pack(lost, 0, 0)
        self.update(lost, **extent_columns(None))
        self.remove(lost[~table["is_busy"][lost]], "lost_weights")

    def shrink(self, max_bytes: int, max_bytes_in_memory: int) -> None:
        """Removes the oldest keys until the remaining calls are within these limits."""
        if self.nbytes > max_bytes:
            excess = self.nbytes - max_bytes + max_bytes // _HEADROOM_DIVISOR
            self._remove_oldest_keys(self.table.rows(), excess)
        if self.bytes_in_memory > max_bytes_in_memory:
            excess = self.bytes_in_memory - max_bytes_in_memory + max_bytes_in_memory // _HEADROOM_DIVISOR
            self._remove_oldest_keys(self.table.rows(self.table["holder"] > 0), excess)

    def _remove_oldest_keys(self, rows: Rows, nbytes: int) -> None:
        """Removes the fewest keys, oldest first, that free `nbytes` among these rows."""
        keys = self.table["key"][rows]
        _, first_of_key, key_of_row = np.unique(keys, return_index=True, return_inverse=True)
        oldest_first = np.argsort(first_of_key)
        bytes_of_key = np.bincount(key_of_row, self.table["nbytes"][rows])
        keys_needed = np.searchsorted(np.cumsum(bytes_of_key[oldest_first]), nbytes) + 1
        self.remove_keys_of(rows[first_of_key[oldest_first[:keys_needed]]], "full")
