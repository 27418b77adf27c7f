"""Moves the calls that no request has out of the replicas' memory, and into packs.

Invariant: a replica lets go of a call only after a checkpoint has named a pack with its newest state. So a
kill leaves the call in one place or both, and a restart prefers the replica's. Packing changes where a call
lies and never whether it is kept, and its save cuts every running call too. So it favours no length.
"""

import asyncio
from collections import defaultdict

import numpy as np

from rl_checkpoint import config
from rl_checkpoint.gateway.entries import RECORD, Rows, mapped
from rl_checkpoint.gateway.kept_calls import KeptCalls
from rl_checkpoint.gateway.members import Members, ReplicaDiedError
from rl_checkpoint.gateway.storage import Storage

_SPARSE_AT_ONCE = 16


class Packer:
    """Call `run` from the event loop of the calls."""

    def __init__(self, calls: KeptCalls, members: Members, storage: Storage) -> None:
        self._calls, self._members, self._storage = calls, members, storage
        self._archive = storage.archive
        self._round = asyncio.Lock()
        self._encoding: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Each replica makes one pack at a time, since it copies that pack's calls."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(config.PACK_EVERY)
            await self.pack()

    async def pack(self) -> None:
        """Writes the packs that can be filled, and those that replace mostly empty ones."""
        async with self._round:
            if not self._storage.error:  # Otherwise packs would pile up in memory, beside their calls.
                await self._empty_sparse_packs()
                has_replays, groups = self._mark_replayed(), self._groups()
                await asyncio.gather(*(self._pack(name, call_ids) for name, call_ids in groups))
                if has_replays or groups:
                    await self._storage.save()
            await self._let_go()

    async def _empty_sparse_packs(self) -> None:
        calls, table = self._calls, self._calls.table
        for pack in self._archive.sparse[:_SPARSE_AT_ONCE]:
            rows = table.rows((table["pack"] == pack) & (table["holder"] == 0))
            prefixes = await calls.read(rows)
            async with calls.rearranging:
                await calls.bring_back(prefixes)

    def _mark_replayed(self) -> bool:
        """A call that was only replayed goes back to the pack that it came from. Returns whether any does."""
        table = self._calls.table
        rows = table.rows(table["is_as_packed"] & ~table["is_busy"] & (table["holder"] > 0))
        rows = rows[~np.isin(table["pack"][rows], self._archive.sparse)]
        table.set(rows, packing=table["pack"][rows])
        return bool(len(rows))

    def _groups(self) -> list[tuple[str, list[str]]]:
        """For each new pack, a replica and its calls."""
        table, sparse, groups = self._calls.table, self._archive.sparse, []
        if self._calls.index.bytes_in_memory < config.PACK_BYTES and not sparse:
            return []
        free = table.rows((table["holder"] > 0) & ~table["is_busy"] & (table["packing"] == 0))
        for holder in np.unique(table["holder"][free]).tolist():
            rows, first, nbytes = free[table["holder"][free] == holder], 0, 0
            for end, size in enumerate(table["nbytes"][rows].tolist(), 1):
                nbytes += size
                is_rest = end == len(rows) and np.isin(table["pack"][rows[first:]], sparse).any()
                if nbytes >= config.PACK_BYTES or is_rest:
                    groups.append((table.holders[holder], table.call_ids(rows[first:end])))
                    first, nbytes = end, 0
        return groups

    async def _pack(self, name: str, call_ids: list[str]) -> None:
        calls, table, number = self._calls, self._calls.table, self._archive.new_number()
        async with self._encoding[name]:
            # Whatever changes a call from now on takes this mark off it.
            rows = table.rows_of(call_ids)
            rows = rows[~table["is_busy"][rows] & (table["holder"][rows] == table.holder_number(name))]
            table.set(rows, packing=number)
            try:
                packed_ids, pack = await self._members[name].replica.pack(table.call_ids(rows))
            except (KeyError, ReplicaDiedError):
                return
        async with calls.rearranging:
            found = table.find(packed_ids)
            slots = np.flatnonzero(found >= 0)
            slots = slots[table["packing"][found[slots]] == number]
            if len(slots):
                records = np.zeros(len(found), RECORD)
                records[slots] = table.records(found[slots])
                self._archive.add(number, pack, records, slots)
                calls.index.repack(found[slots], number, slots)

    async def _let_go(self) -> None:
        calls, table = self._calls, self._calls.table
        async with calls.rearranging:
            rows: Rows = table.rows(table["packing"] > 0)
            rows = rows[table["packing"][rows] == table["pack"][rows]]
            rows = rows[mapped(table["pack"][rows], self._archive.is_written)]
            holders = [table.holders[holder] for holder in table["holder"][rows].tolist()]
            nbytes = table["tokens"][rows] * mapped(table["pack"][rows], self._archive.token_bytes)
            calls.index.resize(rows, holder=0, packing=0, nbytes=nbytes)
            await calls.release(zip(holders, table.call_ids(rows), strict=True))
