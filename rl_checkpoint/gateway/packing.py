"""Moves idle calls out of the replicas' memory into *packs*, which are compressed files in the store.

This is what lets a gateway keep millions of calls. The control runs one round every few seconds:

1. The calls of packs that are mostly empty go back to a replica, so that they are packed anew.
2. Each replica encodes its idle calls, as far as they fill a pack. Their rows are marked in "packing".
3. A save writes the new packs.
4. The replicas release the calls that are still marked. A request that claims a call takes its mark off.

Invariant: a replica releases a call only after a checkpoint has named a pack with the call's newest state. So
a kill leaves the call in one place or in both, and a restart prefers the replica's. Packing changes where a
call lies and never whether it is kept, and its save covers every running call too. So packing does not bias
the lengths of the stored answers.
"""

import asyncio
from collections import defaultdict

import numpy as np

from rl_checkpoint import config
from rl_checkpoint.gateway.entries import RECORD, Rows, map_distinct
from rl_checkpoint.gateway.kept_calls import KeptCalls
from rl_checkpoint.gateway.replica_set import ReplicaDiedError, ReplicaSet
from rl_checkpoint.gateway.storage import Storage

_SPARSE_PACKS_PER_ROUND = 16
"""The most packs that a round empties, since their calls pass through a replica's memory."""


class Packer:
    """Runs the rounds of packing, on the event loop of the `KeptCalls`."""

    def __init__(self, calls: KeptCalls, replicas: ReplicaSet, storage: Storage) -> None:
        self._calls = calls
        self._replicas = replicas
        self._storage = storage
        self._archive = storage.archive
        self._round_lock = asyncio.Lock()
        self._encoding_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Each replica encodes one pack at a time, since it holds a copy of that pack's calls meanwhile."""

    async def run(self) -> None:
        """Runs a round every few seconds, until it is cancelled."""
        while True:
            await asyncio.sleep(config.PACK_EVERY)
            await self.pack()

    async def pack(self) -> None:
        """Runs one round."""
        async with self._round_lock:
            # While saves fail, new packs would only pile up in memory beside their calls.
            if not self._storage.error:
                await self._empty_sparse_packs()
                has_replayed_calls = self._mark_replayed_calls()
                plans = self._plan_packs()
                await asyncio.gather(*(self._make_pack(holder, call_ids) for holder, call_ids in plans))
                if has_replayed_calls or plans:
                    await self._storage.save()
            await self._release_packed_calls()

    async def _empty_sparse_packs(self) -> None:
        """Gives a replica the calls of mostly empty packs. Such a pack goes once they are in a new one."""
        table = self._calls.table
        for pack in self._archive.sparse[:_SPARSE_PACKS_PER_ROUND]:
            rows = table.rows((table["pack"] == pack) & (table["holder"] == 0))
            prefixes = await self._calls.read_packed(rows)
            async with self._calls.placement_lock:
                await self._calls.give_to_a_replica(prefixes)

    def _mark_replayed_calls(self) -> bool:
        """Marks each call that was only replayed for the pack that it came from. Returns whether any was."""
        table = self._calls.table
        rows = table.rows(table["matches_pack"] & ~table["is_busy"] & (table["holder"] > 0))
        rows = rows[~np.isin(table["pack"][rows], self._archive.sparse)]
        table.set(rows, packing=table["pack"][rows])
        return bool(len(rows))

    def _plan_packs(self) -> list[tuple[str, list[str]]]:
        """For each new pack, a replica and the ids of the calls that it is to encode."""
        table = self._calls.table
        sparse = self._archive.sparse
        if self._calls.index.bytes_in_memory < config.PACK_BYTES and not sparse:
            return []
        idle = table.rows((table["holder"] > 0) & ~table["is_busy"] & (table["packing"] == 0))
        return [
            (table.holders[holder], table.call_ids(rows))
            for holder in np.unique(table["holder"][idle]).tolist()
            for rows in self._split_into_packs(idle[table["holder"][idle] == holder], sparse)
        ]

    def _split_into_packs(self, rows: Rows, sparse: list[int]) -> list[Rows]:
        """Splits one replica's idle calls into full packs.

        The rest stay in memory for a later round, unless one of them keeps a sparse pack from being deleted.
        """
        table = self._calls.table
        packs = []
        first = 0
        nbytes = 0
        for end, size in enumerate(table["nbytes"][rows].tolist(), 1):
            nbytes += size
            if nbytes >= config.PACK_BYTES:
                packs.append(rows[first:end])
                first = end
                nbytes = 0
        rest = rows[first:]
        if np.isin(table["pack"][rest], sparse).any():
            packs.append(rest)
        return packs

    async def _make_pack(self, holder: str, call_ids: list[str]) -> None:
        """Has the replica encode these calls, and adds the pack to the archive for the next save."""
        table = self._calls.table
        number = self._archive.new_number()
        async with self._encoding_locks[holder]:
            rows = table.rows_of(call_ids)
            rows = rows[~table["is_busy"][rows] & (table["holder"][rows] == table.holder_number(holder))]
            table.set(rows, packing=number)  # Whatever changes a call from now on takes this mark off it.
            try:
                packed_ids, pack = await self._replicas[holder].replica.pack(table.call_ids(rows))
            except (KeyError, ReplicaDiedError):  # The replica has died, and its calls are being recovered.
                return
        async with self._calls.placement_lock:
            # A slot counts only if its call was neither removed nor changed during the encoding.
            row_of_slot = table.find(packed_ids)
            slots = np.flatnonzero(row_of_slot >= 0)
            slots = slots[table["packing"][row_of_slot[slots]] == number]
            if len(slots):
                records = np.zeros(len(row_of_slot), RECORD)
                records[slots] = table.records(row_of_slot[slots])
                self._archive.add(number, pack, records, slots)
                self._calls.index.set_pack(row_of_slot[slots], number, slots)

    async def _release_packed_calls(self) -> None:
        """Has the replicas release the marked calls whose packs are now in a checkpoint."""
        table = self._calls.table
        async with self._calls.placement_lock:
            rows = table.rows(table["packing"] > 0)
            rows = rows[table["packing"][rows] == table["pack"][rows]]
            rows = rows[map_distinct(table["pack"][rows], self._archive.is_written)]
            holders = table.holder_names(rows)
            nbytes = table["tokens"][rows] * map_distinct(table["pack"][rows], self._archive.bytes_per_token)
            self._calls.index.update(rows, holder=0, packing=0, nbytes=nbytes)
            await self._calls.release(zip(holders, table.call_ids(rows), strict=True))
