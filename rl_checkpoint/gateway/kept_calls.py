"""The calls that the gateway keeps: it lends them to requests, takes them back, and lets them expire.

Invariant: the index has every call that a request may claim, and names the replica or the pack that has it.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Container, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from rl_checkpoint import Prefix, config
from rl_checkpoint.errors import CheckpointError, DamagedError, InvalidValueError
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.archive import by_pack
from rl_checkpoint.gateway.deliveries import Deliveries
from rl_checkpoint.gateway.entries import Entry, Extent, Rows, extent_fields, mapped
from rl_checkpoint.gateway.index import Ending, IdempotencyKey, Index, Lookup
from rl_checkpoint.gateway.members import Members, ReplicaDiedError, ReplicaInterface
from rl_checkpoint.gateway.packs import prefixes_in
from rl_checkpoint.gateway.reply_order import ReplyOrder
from rl_checkpoint.gateway.settings import MAX_BYTES_IN_MEMORY, TRAFFIC_LOG, Settings
from rl_checkpoint.gateway.storage import Restored, Storage, in_thread
from rl_checkpoint.weights.tracker import Tracker

log = logging.getLogger(TRAFFIC_LOG)


class Claimed(NamedTuple):
    """A call for one sample. A new one has no extent. `moved` brings it from a pack or another replica."""

    entry: Entry
    moved: Prefix | None = None
    turn: int = 0
    """Its place in the order of replies, if it must wait for that."""


class KeptCalls:
    """Use it from one event loop, and `start` it first."""

    def __init__(self, settings: Settings, storage: Storage, members: Members, tracker: Tracker) -> None:
        self._settings, self._storage, self._members, self._tracker = settings, storage, members, tracker
        self._archive = storage.archive
        self.rearranging = asyncio.Lock()
        """Held while calls are cut or moved."""
        self.order = ReplyOrder()
        self._freed = asyncio.Event()
        self._restarts = 0
        """How often the clients have started over."""
        self._is_unreadable = False
        self._were_in_memory: set[str] = set()

    async def start(self, restored: Restored) -> None:
        """Gives the replicas the calls that were not in packs. Call `take_stock` next."""
        table = self.table = restored.table
        self._deliveries = await in_thread(Deliveries.open, self._settings.store, restored.state.salt)
        holders = dict(restored.holders)
        for at, (name, member) in enumerate(self._members.items()):
            await member.replica.take(later := restored.later[at :: len(self._members)])
            holders |= dict.fromkeys((prefix.call_id for prefix in later), name)
        for row, name in zip(table.find(holders).tolist(), holders.values(), strict=True):
            if row >= 0:
                table.set(row, holder=table.holder_number(name))
        self.index = Index(table, restored.state.start, restored.lent_seeds, self._archive.vacate)
        self._were_in_memory = set(holders)

    # Requests

    async def claim(self, name: str, lookups: list[Lookup], ticket: IdempotencyKey | None) -> list[Claimed]:
        """A call for each lookup, for the replica `name`."""
        index = self.index
        if index.close_replay_if_clients_live(lookups):
            log.warning(
                "replay is closed again: the first request is a retry, so its harness has not started over"
            )
        blocks: dict[int, list[bytes]] = {}
        while True:
            async with self.rearranging:
                freed, versions, now = self._freed, self._tracker.versions, time.time()
                awaited = index.awaited(lookups, ticket)
                choices = [] if awaited else index.choose(lookups, ticket, versions, now)
                chosen = [self.table.entry(choice.row) for choice in choices if choice.row is not None]
                packs = {entry.pack for entry in chosen if not entry.holder}
                blocks = {
                    pack: found for pack in packs if (found := blocks.get(pack) or self._archive.cached(pack))
                }
                is_recovering = any(entry.holder and entry.holder not in self._members for entry in chosen)
                if not (awaited or is_recovering or packs - blocks.keys()):
                    entries = index.claim(name, choices, ticket, versions, now)
                    await self.release()
                    moved = await self._fetch(name, entries, blocks)
                    break
            if awaited or is_recovering:
                await self._members.ask_all(partial(_show_retry, awaited))
                await freed.wait()
            else:  # A slow store must hold up only the requests that need it.
                blocks |= await self._read_for_a_request(packs - blocks.keys())
        claimed = list(map(partial(self._claimed, name, moved), entries, lookups))
        await self.release()
        await self._deliveries.note((one.entry.call_id for one in claimed), are_delivered=False)
        return claimed

    async def _read_for_a_request(self, packs: set[int]) -> dict[int, list[bytes]]:
        """To draw a call anew while its pack cannot be read would favour the long ones that are in none."""
        restarts = self._restarts
        try:
            found = await asyncio.gather(*map(self._blocks_of, packs))
        except CheckpointError as error:
            raise refusal(503, f"the store has this request's call, and cannot be read: {error}") from None
        if restarts != self._restarts:
            raise refusal(409, "the clients have started over")
        return {pack: blocks for pack, blocks in zip(packs, found, strict=True) if blocks}

    async def _fetch(
        self, name: str, entries: list[Entry], blocks: dict[int, list[bytes]]
    ) -> dict[str, Prefix]:
        """The claimed calls that the replica does not have yet."""
        moved = {}
        for entry in entries:
            if entry.extent and not entry.holder:
                (moved[entry.call_id],) = prefixes_in(blocks[entry.pack], [entry])
            elif entry.holder not in ("", name):
                try:
                    moved[entry.call_id] = await self._members[entry.holder].replica.give(entry.call_id)
                except (KeyError, InvalidValueError, ReplicaDiedError):
                    self.index.remove(self.table.rows_of([entry.call_id]), "replica_died")
        return moved

    def _claimed(self, name: str, moved: dict[str, Prefix], entry: Entry, lookup: Lookup) -> Claimed:
        if entry.extent is None:
            return Claimed(entry)
        if not len(rows := self.table.rows_of([entry.call_id])):  # It has just expired, or died.
            return Claimed(self.index.claim_anew(entry, name, lookup, self._tracker.versions, time.time()))
        turn = self.table["turn"].item(rows[0])
        return Claimed(entry, moved.get(entry.call_id), turn if turn in self.order else 0)

    async def turn(self, place: int) -> None:
        await self.order.turn(place)

    async def delivering(self, call_ids: list[str]) -> None:
        await self._deliveries.note(call_ids, are_delivered=True)

    async def leave(self, call_ids: list[str], ending: Ending) -> None:
        for row in self.table.rows_of(call_ids).tolist():
            self.index.leave(row, ending)

    async def settle(
        self, name: str, extents: dict[str, Extent | None], ending: Ending, replays: bool
    ) -> None:
        """A request on the replica `name` is over. It has released the calls that have no extent.

        With `replays`, its client has seen nothing of them, and replay gives them to the next request.
        """
        index, strays = self.index, []
        for (call_id, extent), row in zip(extents.items(), self.table.find(extents).tolist(), strict=True):
            if row < 0:
                strays += [call_id] if extent else []
            elif extent is None:
                index.remove(np.array([row]), None)
            else:
                index.settle(row, extent, ending, self._tracker.versions.depth, time.time(), replay=replays)
        self._tell_freed()
        index.shrink(self._settings.keep_bytes, MAX_BYTES_IN_MEMORY)
        await self.release([(name, call_id) for call_id in strays])

    def _tell_freed(self) -> None:
        self._freed.set()
        self._freed = asyncio.Event()

    async def until_settled(self, call_ids: Iterable[str] | None = None) -> None:
        """A trainer can have its reply a moment before the replica has told us how that call ended."""
        table = self.table
        rows = table.rows() if call_ids is None else table.rows_of(call_ids)
        with suppress(TimeoutError):
            async with asyncio.timeout(config.GRACE):
                for call_id in table.call_ids(rows[table["is_busy"][rows]]):
                    while table["is_busy"][table.rows_of([call_id])].any():
                        await self._freed.wait()

    async def end_requests(self, why: str) -> None:
        """Ends every running request with an error. Hold `rearranging`, and call `take_stock` next."""
        self._restarts += 1
        await self._members.ask_all(lambda replica: replica.end_requests(why))

    # Moving calls

    async def release(self, others: Iterable[tuple[str, str]] = ()) -> None:
        """Has the replicas let go of the calls that were removed, and of `others`, by holder and id."""
        held = defaultdict(list)
        for name, call_id in (*self.index.take_removed(), *others):
            held[name].append(call_id)
        if held:
            self._tell_freed()
            members = self._members
            releases = [members[name].replica.release(ids) for name, ids in held.items() if name in members]
            await asyncio.gather(*releases, return_exceptions=True)

    async def _blocks_of(self, pack: int) -> list[bytes] | None:
        """None if the pack is gone, or damaged. It then has no call any more."""
        try:
            blocks = await self._archive.read(pack)
        except DamagedError as error:
            if count := self.index.remove_pack(pack):
                log.warning("%d calls are generated again: %s", count, error)
            await self.release()
            return None
        except CheckpointError as error:
            if not self._is_unreadable:
                log.warning("requests for packed calls get 503 until the store can be read: %s", error)
            self._is_unreadable = True
            raise
        self._is_unreadable = False
        return blocks

    async def read(self, rows: Rows) -> list[Prefix]:
        """Reads these calls from their packs, as far as the store lets it."""
        table, prefixes = self.table, []
        for pack, entries in [
            (pack, list(map(table.entry, some.tolist()))) for pack, some in by_pack(table, rows)
        ]:
            try:
                blocks = await self._blocks_of(pack)
            except CheckpointError:
                break
            prefixes += prefixes_in(blocks, entries) if blocks else []
        return prefixes

    async def bring_back(self, prefixes: Iterable[Prefix]) -> None:
        """Gives a replica those of these calls that are still only in their packs. Hold `rearranging`."""
        table, prefixes = self.table, list(prefixes)
        rows = table.find(prefix.call_id for prefix in prefixes).tolist()
        found = [(row, one) for row, one in zip(rows, prefixes, strict=True) if row >= 0]
        found = [(row, prefix) for row, prefix in found if not table["holder"][row]]
        if found and self._members:
            name, member = next(iter(self._members.items()))
            for row, prefix in found:
                self.index.resize(row, holder=table.holder_number(name), **extent_fields(Extent.of(prefix)))
            with suppress(ReplicaDiedError):
                await member.replica.take([prefix for _, prefix in found])

    async def take_stock(self, *, replay: bool) -> int:
        """Makes the index agree with the replicas. It cuts the tokens of lost weights, and counts them."""
        index, table, versions = self.index, self.table, self._tracker.versions
        kept = versions.kept
        lost = table.rows((table["holder"] == 0) & index.whose_first_version(lambda first: first not in kept))
        cut = int(table["tokens"][lost].sum())
        index.remove(lost, "lost_weights")
        # Only a replica can cut a call, or store that it was delivered after its pack was written.
        delivered = table.rows_of(self._deliveries)
        delivered = delivered[~table["delivered"][delivered] & (table["holder"][delivered] == 0)]
        table.set(delivered, delivered=True)
        owners, drawn_by, _ = self._archive.spans(table)
        # One that cannot be read now is cut when a request gets it.
        await self.bring_back(
            await self.read(np.union1d(owners[~mapped(drawn_by, kept.__contains__)], delivered))
        )

        found = await self._members.ask_all(lambda replica: replica.inventory(kept))
        entries = [entry for one in found for entry in one.entries]
        is_missing = np.isin(table["holder"], [table.holder_number(one.holder) for one in found])
        is_missing[table.rows_of(entry.call_id for entry in entries)] = False
        index.remove(table.rows(is_missing), "lost_weights")
        self._put(entries)
        index.reopen(table.rows(), versions, replay=replay)
        self._tell_freed()
        index.remove_older_twins()
        if replay and (biased := index.remove_begun_after_a_cut(np.isnan(table["ended"]))):
            log.warning("%d whole calls are generated again: they began beside one that was cut", biased)
        await self.release()
        index.counts["tokens", "of_lost_weights"] += (cut := cut + sum(one.tokens_cut for one in found))
        return cut

    def _put(self, entries: list[Entry]) -> None:
        for entry in entries:
            entry.delivered |= entry.call_id in self._deliveries
        self.index.put(entries)

    async def recover(self, name: str, *, is_last_try: bool) -> bool:
        """Hands what is durable of a dead replica's calls to the others. Returns whether that is done."""
        index, table, versions = self.index, self.table, self._tracker.versions
        async with self.rearranging:
            dead = table.holder_number(name)
            lost = table.call_ids(table.rows(table["holder"] == dead))
            try:
                assignment = await self._storage.recover(name, self._members.captures, lost)
            except CheckpointError as error:  # Another replica may have died with this one.
                if not is_last_try:
                    return False
                log.warning("the calls of %s could not be recovered: %s", name, error)
                assignment = {}
            for row, holder in zip(table.find(assignment).tolist(), assignment.values(), strict=True):
                if row >= 0:
                    table.set(row, holder=table.holder_number(holder))
            rows = table.rows(table["holder"] == dead)
            index.resize(packed := rows[table["pack"][rows] > 0], holder=0, packing=0)
            await self.bring_back(await self.read(packed))
            found = await self._members.ask_all(lambda replica: replica.inventory(versions.kept, lost))
            entries = {entry.call_id: entry for one in found for entry in one.entries}
            # A call whose new holder has died too waits for the recovery of that one.
            settled = [0, dead, *(table.holder_number(one.holder) for one in found)]
            rows = table.rows_of(set(lost) - entries.keys())
            index.remove(rows[np.isin(table["holder"][rows], settled)], None)
            # A report may have removed some meanwhile, and those must not come back.
            rows = table.rows_of(entries)
            self._put([entries.pop(call_id) for call_id in table.call_ids(rows)])
            is_replayable = table["is_replayable"][rows]
            index.reopen(rows[is_replayable], versions, replay=True)
            index.reopen(rows[~is_replayable], versions, replay=False)
            self._tell_freed()
            await self.release((entry.holder, call_id) for call_id, entry in entries.items())
        return True

    # Expiry

    async def count_tokens(self) -> Counter[int]:
        """How many tokens of each version the calls have."""
        _, drawn_by, tokens = self._archive.spans(self.table)
        counts = Counter(dict(enumerate(np.bincount(drawn_by, tokens).astype(int).tolist())))
        return sum(await self._members.ask_all(lambda replica: replica.count_tokens()), +counts)

    def forget(self, versions: set[int]) -> None:
        """These versions are lost for good. Call `release` once the replicas know that."""
        table = self.table
        self.index.remove_begun_after_a_cut((table["tokens"] > 0) & np.isin(table["newest"], list(versions)))
        self.index.forget(versions)
        self.order.end()

    async def expire(self, updates: int, spared: Container[int] = ()) -> None:
        """Removes the keys that are too old, or began over `updates` ago in a version that is not spared."""
        index, table, versions = self.index, self.table, self._tracker.versions
        index.remove_keys_of(
            table.rows(table["began"] < time.time() - self._settings.keep_seconds), "seconds"
        )
        is_lost = index.whose_first_version(lambda first: first < versions.first_version)
        index.remove_keys_of(table.rows(is_lost), "lost_weights")
        is_old = index.whose_first_version(
            lambda first: versions.age(first) > updates and first not in spared
        )
        index.remove_keys_of(table.rows(is_old), "versions")
        index.shrink(self._settings.keep_bytes, MAX_BYTES_IN_MEMORY)
        index.tidy()
        await self.release()

    async def forget_deliveries(self) -> None:
        """Call it now and then while saves succeed. A pack says itself which of its calls were delivered."""
        in_memory = set(self.table.call_ids(self.table.rows(self.table["holder"] > 0)))
        await self._deliveries.keep_only(self._were_in_memory | in_memory)
        self._were_in_memory = in_memory


def _show_retry(call_ids: list[str], replica: ReplicaInterface) -> Awaitable[None]:
    return replica.show_retry(call_ids)
