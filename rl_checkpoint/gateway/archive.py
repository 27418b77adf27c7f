"""Keeps track of the packs in the gateway's store: which exist, which slots hold a call, and how to read one.

A *pack* is a compressed file of some hundreds of idle calls, each in a numbered *slot*. `Packer` fills packs,
`Storage` saves them, and `KeptCalls` reads them for requests. `packs.py` has their bytes.

A pack and its index are two entries of the checkpoint's state. So they are committed, checked, copied and
swept as any state is, and the first save that no longer names a pack frees its disk. A pack never changes
once it is written: removing a call only clears that slot's bit in the gateway's own state.
"""

import asyncio
import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import UNCHANGED, config
from rl_checkpoint.errors import CheckpointError, DamagedError, StorageError
from rl_checkpoint.format.manifest import StateFile
from rl_checkpoint.gateway.entries import RECORD, EntryTable, Records, Rows
from rl_checkpoint.gateway.packs import SPAN, Pack, PackIndex
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import in_thread, map_ahead
from rl_checkpoint.sinks.base import Folder
from rl_checkpoint.store import state

LAYOUT = 4
"""The format version of all that the gateway stores: its state, its packs, and each call's own fields."""
_CACHED_PACKS = 32
_READS_AT_ONCE = 16


def entry_names(pack: int) -> tuple[str, str]:
    """The names in the checkpoint's state of the pack itself, and of the separate copy of its index."""
    return f"pack-{pack}", f"pack-{pack}-index"


def read_entry(folder: Folder, files: Mapping[str, StateFile], name: str) -> dict[str, Any]:
    """Reads one entry of a checkpoint's state. Raises `DamagedError` if it is missing or damaged."""
    if name not in files:
        raise DamagedError(f"the checkpoint has no {name}")
    stored: dict[str, Any] = state.load(folder, {name: files[name]}, Clock())[name]
    return stored


def by_pack(table: EntryTable, rows: Rows) -> Iterator[tuple[int, Rows]]:
    """Groups these calls by pack. Yields each pack's number, and its rows in the order of their slots."""
    rows = rows[np.lexsort([table["slot"][rows], table["pack"][rows]])]
    packs, firsts = np.unique(table["pack"][rows], return_index=True)
    return zip(packs.tolist(), np.split(rows, firsts[1:]), strict=False)


@dataclasses.dataclass
class _PackUsage:
    """What the archive keeps in memory about one pack."""

    slot_tokens: NDArray[np.uint32]
    """How many tokens the call in each slot has, or 0 if the slot is empty."""
    spans: NDArray[np.void]
    """See `Pack.spans`."""
    bytes_per_token: float
    total_tokens: int
    """How many tokens the pack had when it was written."""
    unwritten: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The pack's entries of the state, by name, until a save has written them."""

    @classmethod
    def empty(cls, index: PackIndex) -> Self:
        """The usage of this pack with no slot filled yet."""
        total_tokens = int(index.records["tokens"].sum())
        nbytes = index.nbytes + len(index.records) * RECORD.itemsize
        return cls(np.zeros(len(index.records), np.uint32), index.spans, nbytes / total_tokens, total_tokens)


class Archive:
    """The packs of the store whose state files lie in `folder`.

    Use it from one event loop. Only `load`, `contents` and `saved` may be called from other threads.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: Mapping[str, StateFile] = {}
        """The state files of the newest checkpoint, by the entry's name."""
        self._packs: dict[int, _PackUsage] = {}
        self._last_number = 0
        self._sparse: set[int] = set()
        self._cache: OrderedDict[int, asyncio.Future[list[bytes]]] = OrderedDict()
        """The reads of the packs that were used last, finished or not, with the most recent at the end."""
        self._read_limit = asyncio.Semaphore(_READS_AT_ONCE)

    def load(
        self, files: Mapping[str, StateFile], filled_slots: Mapping[int, bytes]
    ) -> tuple[EntryTable, list[DamagedError]]:
        """Reads the indexes of a checkpoint's packs, and none of their tokens.

        Args:
            files: The checkpoint's state files.
            filled_slots: Each pack's bitmap, as `contents` gave it for that checkpoint.

        Returns:
            A table of the packed calls, and an error for each pack that is left out because both copies of
            its index are damaged.

        Raises:
            StorageError: The store cannot be read.
        """
        self._files = files
        self._last_number = max(filled_slots, default=0)
        table = EntryTable()
        errors = []
        packs = sorted(filled_slots) if files else []
        found = map_ahead(self._read_index, packs, _READS_AT_ONCE, Deadline(Clock(), config.DEFAULT_TIMEOUT))
        for pack, outcome in zip(packs, found, strict=True):
            if isinstance(outcome, DamagedError):
                errors.append(outcome)
                continue
            index, is_copy_damaged = outcome
            usage = _PackUsage.empty(index)
            self._packs[pack] = usage
            if is_copy_damaged:  # The next save writes the copy again.
                _, index_name = entry_names(pack)
                usage.unwritten[index_name] = index.to_stored() | {"layout": LAYOUT}
            slots = np.flatnonzero(np.unpackbits(np.frombuffer(filled_slots[pack], np.uint8)))
            records = index.records[slots]
            table.extend(records, pack, slots, records["tokens"] * usage.bytes_per_token)
        table.compact()  # A call that was moving to a new pack at the save is in both. The later one counts.
        for pack, rows in by_pack(table, table.rows()):
            self._packs[pack].slot_tokens[table["slot"][rows]] = table["tokens"][rows]
        for pack in list(self._packs):
            self._note_if_empty_or_sparse(pack)
        return table, errors

    def _read_index(self, pack: int) -> tuple[PackIndex, bool] | DamagedError:
        """The pack's index, and whether its small copy is damaged, so that the pack itself had to be read."""
        pack_name, index_name = entry_names(pack)
        try:
            return PackIndex.from_stored(read_entry(self._folder, self._files, index_name)), False
        except DamagedError as error:
            try:
                return PackIndex.from_stored(read_entry(self._folder, self._files, pack_name)), True
            except DamagedError:
                return error

    def __contains__(self, pack: int) -> bool:
        return pack in self._packs

    def new_number(self) -> int:
        """A number for a new pack, higher than those of all present ones."""
        self._last_number += 1
        return self._last_number

    def add(self, number: int, pack: Pack, records: Records, slots: Rows) -> None:
        """Adds a pack for the next save to write. `records` has one for each slot, but only `slots` count."""
        index = PackIndex(records, pack.spans, pack.nbytes)
        usage = _PackUsage.empty(index)
        usage.slot_tokens[slots] = records["tokens"][slots]
        stored_index = index.to_stored() | {"layout": LAYOUT}
        pack_name, index_name = entry_names(number)
        usage.unwritten = {pack_name: stored_index | {"blocks": pack.blocks}, index_name: stored_index}
        self._packs[number] = usage
        self._note_if_empty_or_sparse(number)

    def free_slots(self, packs: NDArray[Any], slots: NDArray[Any]) -> None:
        """Empties slot `slots[i]` of pack `packs[i]`, for each i. A pack with no call left is dropped."""
        for pack, slot in zip(packs.tolist(), slots.tolist(), strict=True):
            self._packs[pack].slot_tokens[slot] = 0
        for pack in np.unique(packs).tolist():
            self._note_if_empty_or_sparse(pack)

    def _note_if_empty_or_sparse(self, pack: int) -> None:
        usage = self._packs[pack]
        tokens = int(usage.slot_tokens.sum())
        if not tokens:
            del self._packs[pack]
            self._sparse.discard(pack)
            self._cache.pop(pack, None)
        elif 2 * tokens < usage.total_tokens:
            self._sparse.add(pack)

    @property
    def sparse(self) -> list[int]:
        """The packs that are more than half empty, oldest first."""
        return sorted(self._sparse)

    def is_written(self, pack: int) -> bool:
        """Whether a committed checkpoint has the pack."""
        pack_name, _ = entry_names(pack)
        return pack_name not in self._packs[pack].unwritten

    def bytes_per_token(self, pack: int) -> float:
        """The size of the pack and of its records, shared out evenly over its tokens."""
        return self._packs[pack].bytes_per_token

    def tokens_by_version(self, table: EntryTable) -> tuple[Rows, NDArray[Any], NDArray[Any]]:
        """Counts the tokens of each version in the calls that are only in packs, without reading a pack.

        Returns three arrays with an item for each version in each such call: the call's row, the version, and
        how many of the call's tokens have that version.
        """
        rows = table.rows((table["holder"] == 0) & (table["pack"] > 0))
        is_mixed = table["oldest"][rows] != table["newest"][rows]
        plain = rows[~is_mixed]  # The table says all there is to say of a call with one version.
        mixed = rows[is_mixed]

        # The other calls are joined with their packs' spans, on an address that is made of pack and slot.
        packs = np.unique(table["pack"][mixed]).tolist()
        spans = np.concatenate([np.zeros(0, SPAN), *(self._packs[pack].spans for pack in packs)])
        pack_of_span = np.repeat(np.array(packs, np.int64), [len(self._packs[pack].spans) for pack in packs])
        span_addresses = pack_of_span << 32 | spans["slot"]
        call_addresses = table["pack"][mixed].astype(np.int64) << 32 | table["slot"][mixed]
        is_wanted = np.isin(span_addresses, call_addresses)
        order = np.argsort(call_addresses)
        row_of_span = mixed[order[np.searchsorted(call_addresses, span_addresses[is_wanted], sorter=order)]]
        return (
            np.append(plain, row_of_span),
            np.append(table["oldest"][plain], spans["version"][is_wanted]),
            np.append(table["tokens"][plain], spans["tokens"][is_wanted]),
        )

    def cached(self, pack: int) -> list[bytes] | None:
        """A pack's blocks if they are in the cache, and otherwise None."""
        reading = self._cache.get(pack)
        if reading and reading.done() and not reading.exception():
            self._cache.move_to_end(pack)
            return reading.result()
        return None

    async def read(self, pack: int) -> list[bytes]:
        """A pack's blocks, from the cache or the store. Callers that want one pack together share a read.

        Raises:
            DamagedError: The pack's file is missing, or its checksum is wrong.
            StorageError: The store cannot be read, or does not answer in time.
        """
        reading = self._cache.pop(pack, None) or asyncio.ensure_future(self._read(pack))
        self._cache[pack] = reading
        if len(self._cache) > _CACHED_PACKS:
            self._cache.popitem(last=False)
        try:
            return await asyncio.shield(reading)
        except CheckpointError:
            self._cache.pop(pack, None)
            raise

    async def _read(self, pack: int) -> list[bytes]:
        name, _ = entry_names(pack)
        if pack in self and (unwritten := self._packs[pack].unwritten.get(name)):
            return list(unwritten["blocks"])
        try:
            async with asyncio.timeout(config.DEFAULT_TIMEOUT), self._read_limit:
                stored = await in_thread(read_entry, self._folder, self._files, name)
        except TimeoutError:
            raise StorageError(f"{name} was not read within {config.DEFAULT_TIMEOUT:g} s") from None
        return list(stored["blocks"])

    def contents(self) -> tuple[dict[int, bytes], dict[str, Any]]:
        """What a save must store: a bitmap of each pack's filled slots, and the packs' state entries."""
        packs = dict(self._packs)  # The event loop may change the dict while this thread reads it.
        entries = {
            name: usage.unwritten.get(name, UNCHANGED)
            for pack, usage in packs.items()
            for name in entry_names(pack)
        }
        return {pack: np.packbits(usage.slot_tokens).tobytes() for pack, usage in packs.items()}, entries

    def saved(self, files: Mapping[str, StateFile]) -> None:
        """Notes that a checkpoint with these state files is committed, so its new packs can leave memory."""
        self._files = files
        for usage in list(self._packs.values()):
            if usage.unwritten and usage.unwritten.keys() <= files.keys():
                usage.unwritten = {}
