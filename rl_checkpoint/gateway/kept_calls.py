"""The calls that the gateway keeps: it hands them to requests, takes them back, and lets them expire.

`CallIndex` decides which call a request gets. This module does the I/O around that. It brings the call's
tokens to the request's replica, from another replica or from a pack in the store, and has the replicas
release removed calls. The replicas call the methods under "Requests", and the control calls the rest.

Invariant: the index has every call that a request may claim, and names the replica or the pack that has it.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from rl_checkpoint import Prefix, config
from rl_checkpoint.errors import CheckpointError, DamagedError, InvalidValueError
from rl_checkpoint.gateway.archive import by_pack
from rl_checkpoint.gateway.deliveries import Deliveries
from rl_checkpoint.gateway.entries import AnswerExtent, IndexEntry, Rows, extent_columns, map_distinct
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.index import CallChoice, CallIndex, IdempotencyKey, Lookup, RequestEnding
from rl_checkpoint.gateway.packs import prefixes_in
from rl_checkpoint.gateway.replica_set import ReplicaDiedError, ReplicaInterface, ReplicaSet
from rl_checkpoint.gateway.reply_order import ReplyOrder
from rl_checkpoint.gateway.settings import MAX_BYTES_IN_MEMORY, TRAFFIC_LOG, GatewaySettings
from rl_checkpoint.gateway.storage import RestoredGateway, Storage
from rl_checkpoint.runtime.threads import in_thread
from rl_checkpoint.weights.tracker import Tracker

log = logging.getLogger(TRAFFIC_LOG)


class ClaimedCall(NamedTuple):
    """The call that one sample of a request gets."""

    entry: IndexEntry
    """The call's entry, which has no extent if the call is new."""
    moved: Prefix | None = None
    """The call's tokens, if they come from a pack or another replica. The replica must resume them."""
    turn: int = 0
    """The call's place in the `ReplyOrder`, or 0 if its reply need not wait."""


class KeptCalls:
    """All stored calls, wherever they lie. Use it from one event loop, and `start` it first."""

    def __init__(
        self, settings: GatewaySettings, storage: Storage, replicas: ReplicaSet, tracker: Tracker
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._archive = storage.archive
        self._replicas = replicas
        self._tracker = tracker
        self.placement_lock = asyncio.Lock()
        """Held while calls are claimed, moved or truncated, so that no request gets one in transit.
        """
        self.order = ReplyOrder()
        self._calls_freed = asyncio.Event()
        """An event that is set, and replaced by a new one, whenever a call may have become free."""
        self._client_restarts = 0
        """How often the clients have started over."""
        self._has_warned_of_store = False
        self._were_in_memory: set[str] = set()
        """The calls that replicas held at the last `forget_deliveries`."""

    async def start(self, restored: RestoredGateway) -> None:
        """Builds the index, and gives replicas the calls begun after the save. Call `reconcile` next."""
        self.table = restored.table
        self._deliveries = await in_thread(Deliveries.open, self._settings.store, restored.state.salt)
        holders = dict(restored.holders)
        for position, (name, handle) in enumerate(self._replicas.items()):
            share = restored.later[position :: len(self._replicas)]
            await handle.replica.take(share)
            holders |= dict.fromkeys((prefix.call_id for prefix in share), name)
        self._set_holders(holders)
        self.index = CallIndex(
            self.table, restored.state.start, restored.lent_seeds, self._archive.free_slots
        )
        self._were_in_memory = set(holders)

    def _set_holders(self, holders: Mapping[str, str]) -> None:
        """Notes the replica of each of these calls, by id. A call that is not in the table is skipped."""
        for row, name in zip(self.table.find(holders).tolist(), holders.values(), strict=True):
            if row >= 0:
                self.table.set(row, holder=self.table.holder_number(name))

    # Requests

    async def claim(
        self, replica: str, lookups: list[Lookup], idempotency_key: IdempotencyKey | None
    ) -> list[ClaimedCall]:
        """Gives a request on that replica a stored or a new call for each lookup, which it must `settle`.

        It waits while an earlier try of the request still has its calls, while a dead replica's calls are
        being recovered, and for packs to be read. After each wait it chooses anew.

        Raises:
            HTTPStatusError: With the status 422 for a reused idempotency key, 503 if a call's pack cannot be
                read, and 409 if the clients have started over while it was being read.
        """
        index = self.index
        if index.close_replay_if_clients_live(lookups):
            log.warning(
                "replay is closed again: the first request is a retry, so its harness has not started over"
            )
        blocks: dict[int, list[bytes]] = {}
        while True:
            async with self.placement_lock:
                calls_freed = self._calls_freed
                versions = self._tracker.versions
                now = time.time()
                awaited = index.calls_to_wait_for(lookups, idempotency_key)
                choices = [] if awaited else index.choose(lookups, idempotency_key, versions, now)
                holders, packs = self._locate(choices)
                blocks = {
                    pack: found for pack in packs if (found := blocks.get(pack) or self._archive.cached(pack))
                }
                unread_packs = packs - blocks.keys()
                has_dead_holder = any(holder not in self._replicas for holder in holders)
                if not (awaited or has_dead_holder or unread_packs):
                    entries = index.claim(replica, choices, idempotency_key, versions, now)
                    await self.release()
                    moved = await self._fetch(replica, entries, blocks)
                    break
            if awaited or has_dead_holder:
                await self._replicas.ask_all(partial(_announce_retry, awaited))
                await calls_freed.wait()
            else:  # The packs are read outside the lock, so a slow store holds up only those who need it.
                blocks |= await self._read_for_a_request(unread_packs)
        claimed = [
            self._claimed_call(replica, entry, lookup, moved.get(entry.call_id))
            for entry, lookup in zip(entries, lookups, strict=True)
        ]
        await self.release()
        await self._deliveries.note((call.entry.call_id for call in claimed), are_delivered=False)
        return claimed

    def _locate(self, choices: list[CallChoice]) -> tuple[set[str], set[int]]:
        """The replicas that hold the chosen calls, and the packs of those that no replica holds."""
        table = self.table
        holders = set()
        packs = set()
        for choice in choices:
            if choice.row is None:
                continue
            if holder := table["holder"].item(choice.row):
                holders.add(table.holders[holder])
            else:
                packs.add(table["pack"].item(choice.row))
        return holders, packs

    async def _read_for_a_request(self, packs: set[int]) -> dict[int, list[bytes]]:
        """The blocks of these packs, less any that is damaged. If the store is down, the request is refused.

        Drawing its call anew instead would favour long answers, since those are not in a pack yet.
        """
        client_restarts = self._client_restarts
        try:
            found = await asyncio.gather(*map(self._blocks_of, packs))
        except CheckpointError as error:
            raise refusal(503, f"the store has this request's call, and cannot be read: {error}") from None
        if client_restarts != self._client_restarts:
            raise refusal(409, "the clients have started over")
        return {pack: blocks for pack, blocks in zip(packs, found, strict=True) if blocks}

    async def _fetch(
        self, replica: str, entries: list[IndexEntry], blocks: dict[int, list[bytes]]
    ) -> dict[str, Prefix]:
        """Gets the claimed calls that this replica does not hold from their packs or their last holders."""
        moved = {}
        for entry in entries:
            if entry.extent and not entry.holder:
                (moved[entry.call_id],) = prefixes_in(blocks[entry.pack], [entry])
            elif entry.holder not in ("", replica):
                try:
                    moved[entry.call_id] = await self._replicas[entry.holder].replica.give(entry.call_id)
                except (KeyError, InvalidValueError, ReplicaDiedError):
                    self.index.remove(self.table.rows_of([entry.call_id]), "replica_died")
        return moved

    def _claimed_call(
        self, replica: str, entry: IndexEntry, lookup: Lookup, moved: Prefix | None
    ) -> ClaimedCall:
        if entry.extent is None:
            return ClaimedCall(entry)
        rows = self.table.rows_of([entry.call_id])
        if not len(rows):  # While the call was being fetched, it has expired or its holder has died.
            versions = self._tracker.versions
            return ClaimedCall(self.index.claim_anew(entry, replica, lookup, versions, time.time()))
        place = self.table["reply_place"].item(rows[0])
        return ClaimedCall(entry, moved, place if place in self.order else 0)

    async def turn(self, place: int) -> None:
        """Waits until the reply with this `ClaimedCall.turn` may be sent."""
        await self.order.turn(place)

    async def delivering(self, call_ids: list[str]) -> None:
        """Notes that these calls' reply is about to be sent, so that no request gets them after a kill."""
        await self._deliveries.note(call_ids, are_delivered=True)

    async def leave(self, call_ids: list[str], ending: RequestEnding) -> None:
        """Notes that a request has ended early. While its calls stop, a retry waits for them."""
        for row in self.table.rows_of(call_ids).tolist():
            self.index.leave(row, ending)

    async def settle(
        self, replica: str, extents: dict[str, AnswerExtent | None], ending: RequestEnding, replays: bool
    ) -> None:
        """Takes back the calls of a request that is over.

        Args:
            replica: The replica that has served the request, and holds its calls.
            extents: Each call's extent by id, or None if the replica has released the call.
            ending: How the request has ended.
            replays: Whether the client has seen nothing of the calls, so that replay is to give them again.
        """
        index = self.index
        depth = self._tracker.versions.depth
        removed_meanwhile = []
        for (call_id, extent), row in zip(extents.items(), self.table.find(extents).tolist(), strict=True):
            if row < 0:
                if extent:
                    removed_meanwhile.append((replica, call_id))
            elif extent is None:
                index.remove(np.array([row]), None)
            else:
                index.settle(row, extent, ending, depth, time.time(), replay=replays)
        self._wake_waiters()
        index.shrink(self._settings.keep_bytes, MAX_BYTES_IN_MEMORY)
        await self.release(removed_meanwhile)

    def _wake_waiters(self) -> None:
        self._calls_freed.set()
        self._calls_freed = asyncio.Event()

    # What the trainer's reports need

    async def until_settled(self, call_ids: Iterable[str] | None = None) -> None:
        """Waits briefly until no request has these calls, or by default any of those that are busy now.

        A trainer can have its reply, and report it, a moment before the replica has settled that call.
        """
        table = self.table
        rows = table.rows() if call_ids is None else table.rows_of(call_ids)
        with suppress(TimeoutError):
            async with asyncio.timeout(config.GRACE):
                for call_id in table.call_ids(rows[table["is_busy"][rows]]):
                    while table["is_busy"][table.rows_of([call_id])].any():
                        await self._calls_freed.wait()

    async def end_requests(self, why: str) -> None:
        """Ends every running request with an error. Hold `placement_lock`, and call `reconcile` next."""
        self._client_restarts += 1
        await self._replicas.ask_all(lambda replica: replica.end_requests(why))

    async def count_tokens(self) -> Counter[int]:
        """How many tokens of each version the calls have, in packs and on the replicas together."""
        _, versions, tokens = self._archive.tokens_by_version(self.table)
        totals = np.bincount(versions, tokens).astype(int).tolist()
        in_packs = Counter({version: total for version, total in enumerate(totals) if total})
        return sum(await self._replicas.ask_all(lambda replica: replica.count_tokens()), in_packs)

    # Moving calls

    async def release(self, others: Iterable[tuple[str, str]] = ()) -> None:
        """Has the replicas forget the calls that the index has removed, and `others`, by holder and id."""
        by_holder = defaultdict(list)
        for holder, call_id in (*self.index.take_removed(), *others):
            by_holder[holder].append(call_id)
        if by_holder:
            self._wake_waiters()
            releases = [
                self._replicas[holder].replica.release(call_ids)
                for holder, call_ids in by_holder.items()
                if holder in self._replicas
            ]
            await asyncio.gather(*releases, return_exceptions=True)

    async def _blocks_of(self, pack: int) -> list[bytes] | None:
        """Reads a pack. If it is missing or damaged, its calls are removed, and the result is None."""
        try:
            blocks = await self._archive.read(pack)
        except DamagedError as error:
            if count := self.index.remove_pack(pack):
                log.warning("%d calls are generated again: %s", count, error)
            await self.release()
            return None
        except CheckpointError as error:
            if not self._has_warned_of_store:
                log.warning("requests for packed calls get 503 until the store can be read: %s", error)
            self._has_warned_of_store = True
            raise
        self._has_warned_of_store = False
        return blocks

    async def read_packed(self, rows: Rows) -> list[Prefix]:
        """Reads these calls from their packs. If the store is down, it returns those that it has so far."""
        table = self.table
        # The entries are copied before the first wait, during which rows may move.
        entries_of_pack = {
            pack: list(map(table.entry, pack_rows.tolist())) for pack, pack_rows in by_pack(table, rows)
        }
        prefixes = []
        for pack, entries in entries_of_pack.items():
            try:
                blocks = await self._blocks_of(pack)
            except CheckpointError:
                break
            if blocks:
                prefixes += prefixes_in(blocks, entries)
        return prefixes

    async def give_to_a_replica(self, prefixes: list[Prefix]) -> None:
        """Resumes those of these calls that are still only in their packs. Hold `placement_lock`."""
        table = self.table
        rows = table.find(prefix.call_id for prefix in prefixes).tolist()
        unheld = [
            (row, prefix)
            for row, prefix in zip(rows, prefixes, strict=True)
            if row >= 0 and not table["holder"][row]
        ]
        if unheld and self._replicas:
            name, handle = next(iter(self._replicas.items()))
            for row, prefix in unheld:
                extent = AnswerExtent.of(prefix)
                self.index.update(row, holder=table.holder_number(name), **extent_columns(extent))
            with suppress(ReplicaDiedError):
                await handle.replica.take([prefix for _, prefix in unheld])

    # Restarts

    async def reconcile(self, *, replay: bool) -> int:
        """Prepares all calls for a restart of the gateway or its clients. Returns how many tokens it drops.

        It drops the tokens of lost weights, rebuilds the index from what the replicas hold, and frees each
        call for a retry, or with `replay` for any request with its key. No request may be running.
        """
        index = self.index
        table = self.table
        versions = self._tracker.versions
        usable = versions.usable
        tokens_cut = await self._prepare_packed_calls(usable)

        inventories = await self._replicas.ask_all(lambda replica: replica.inventory(usable))
        entries = [entry for inventory in inventories for entry in inventory.entries]
        # A call that its holder has not listed has no token left.
        answered = [table.holder_number(inventory.holder) for inventory in inventories]
        is_missing = np.isin(table["holder"], answered)
        is_missing[table.rows_of(entry.call_id for entry in entries)] = False
        index.remove(table.rows(is_missing), "lost_weights")
        self._put(entries)
        index.reopen(table.rows(), versions, replay=replay)
        self._wake_waiters()

        index.remove_duplicates()
        if replay and (biased := index.remove_begun_after_a_cut(np.isnan(table["ended"]))):
            log.warning("%d whole calls are generated again: they began beside one that was cut", biased)
        await self.release()
        tokens_cut += sum(inventory.tokens_cut for inventory in inventories)
        index.counts["tokens", "of_lost_weights"] += tokens_cut
        return tokens_cut

    async def _prepare_packed_calls(self, usable: set[int]) -> int:
        """Removes the packed calls that began under lost weights, and returns how many tokens they had.

        A pack never changes. So a replica is given each packed call that must be truncated, or that was
        delivered after its pack was written. A call that cannot be read now is truncated when a request gets
        it.
        """
        table = self.table
        is_lost = self.index.began_under(lambda version: version not in usable)
        lost = table.rows((table["holder"] == 0) & is_lost)
        tokens = int(table["tokens"][lost].sum())
        self.index.remove(lost, "lost_weights")

        delivered = table.rows_of(self._deliveries)
        newly_delivered = delivered[~table["delivered"][delivered] & (table["holder"][delivered] == 0)]
        table.set(newly_delivered, delivered=True)
        rows, versions, _ = self._archive.tokens_by_version(table)
        to_be_cut = rows[~map_distinct(versions, usable.__contains__)]
        await self.give_to_a_replica(await self.read_packed(np.union1d(to_be_cut, newly_delivered)))
        return tokens

    def _put(self, entries: list[IndexEntry]) -> None:
        """Puts replicas' entries into the index, with the deliveries that the store has not heard of."""
        for entry in entries:
            entry.delivered |= entry.call_id in self._deliveries
        self.index.put(entries)

    async def recover(self, name: str, *, is_last_try: bool) -> bool:
        """Gives the live replicas what is durable of the calls of the dead replica `name`.

        Returns False, with nothing changed, if that fails and is to be tried again. On the last try, a
        failure instead drops the calls that are in no pack.
        """
        index = self.index
        table = self.table
        versions = self._tracker.versions
        async with self.placement_lock:
            dead = table.holder_number(name)
            call_ids = table.call_ids(table.rows(table["holder"] == dead))
            try:
                assignment = await self._storage.recover(name, self._replicas.captures, call_ids)
            except CheckpointError as error:  # Another replica may have died with this one.
                if not is_last_try:
                    return False
                log.warning("the calls of %s could not be recovered: %s", name, error)
                assignment = {}
            self._set_holders(assignment)

            # A call that the dead replica had not saved may still be in the pack that it came from.
            unassigned = table.rows(table["holder"] == dead)
            packed = unassigned[table["pack"][unassigned] > 0]
            index.update(packed, holder=0, packing=0)
            await self.give_to_a_replica(await self.read_packed(packed))

            inventories = await self._replicas.ask_all(
                lambda replica: replica.inventory(versions.usable, call_ids)
            )
            recovered = {entry.call_id: entry for inventory in inventories for entry in inventory.entries}
            # The other calls are gone, unless their new holder has died too, and so has its own recovery.
            answered = [table.holder_number(inventory.holder) for inventory in inventories]
            missing = table.rows_of(set(call_ids) - recovered.keys())
            index.remove(missing[np.isin(table["holder"][missing], [0, dead, *answered])], None)

            # A trainer's report may have removed some calls meanwhile. Those are released, and not put back.
            rows = table.rows_of(recovered)
            self._put([recovered.pop(call_id) for call_id in table.call_ids(rows)])
            is_replayable = table["is_replayable"][rows]
            index.reopen(rows[is_replayable], versions, replay=True)
            index.reopen(rows[~is_replayable], versions, replay=False)
            self._wake_waiters()
            await self.release((entry.holder, call_id) for call_id, entry in recovered.items())
        return True

    # Expiry

    def drop_versions(self, versions: set[int]) -> None:
        """Drops the calls of versions that a catch-up has given up. Tell the replicas, and then `release`."""
        table = self.table
        # A whole call that ended under such a version must be sent again, so it counts as cut off.
        self.index.remove_begun_after_a_cut((table["tokens"] > 0) & np.isin(table["newest"], list(versions)))
        self.index.remove_begun_under(versions)
        self.order.end()

    async def expire(self, max_age: int, exempt: Container[int] = ()) -> None:
        """Removes the keys of the calls that are past the user's limits, or are of another model.

        Args:
            max_age: A call expires if more weight updates than this have passed since its first token.
            exempt: The versions whose calls do not expire for that reason.
        """
        index = self.index
        table = self.table
        versions = self._tracker.versions
        is_too_old = table["began"] < time.time() - self._settings.keep_seconds
        index.remove_keys_of(table.rows(is_too_old), "seconds")
        is_of_another_model = index.began_under(lambda version: version < versions.first_version)
        index.remove_keys_of(table.rows(is_of_another_model), "lost_weights")
        is_stale = index.began_under(
            lambda version: versions.age(version) > max_age and version not in exempt
        )
        index.remove_keys_of(table.rows(is_stale), "versions")
        index.shrink(self._settings.keep_bytes, MAX_BYTES_IN_MEMORY)
        index.compact()
        await self.release()

    async def forget_deliveries(self) -> None:
        """Shortens the file of deliveries. Call it now and then, but only while saves succeed.

        A pack records which of its calls were delivered, so the file is needed only for calls in memory. Each
        stays until the next use of this method, since the last checkpoint may still hold a call that has just
        left memory.
        """
        in_memory = set(self.table.call_ids(self.table.rows(self.table["holder"] > 0)))
        await self._deliveries.keep_only(self._were_in_memory | in_memory)
        self._were_in_memory = in_memory


def _announce_retry(call_ids: list[str], replica: ReplicaInterface) -> Awaitable[None]:
    return replica.notify_of_retry(call_ids)
