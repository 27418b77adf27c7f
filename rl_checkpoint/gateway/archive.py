"""The packs in the gateway's store, and which of their slots still hold a call.

A pack and its index are two entries of the checkpoint's state. So they are committed, checked, copied and
swept as any state is, and a save that no longer names a pack frees its disk.
"""

import asyncio
import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import UNCHANGED, config
from rl_checkpoint.errors import CheckpointError, DamagedError, StorageError
from rl_checkpoint.format.manifest import StateFile
from rl_checkpoint.gateway.entries import RECORD, EntryTable, Records, Rows
from rl_checkpoint.gateway.packs import SPAN, Pack, PackIndex
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import map_ahead, spawn_future
from rl_checkpoint.sinks.base import Folder
from rl_checkpoint.store import state

LAYOUT = 4
"""The version of the gateway's state and packs, of the calls' metadata, and of their column."""
_CACHED_PACKS = 32
_READS_AT_ONCE = 16


def entry_names(pack: int) -> tuple[str, str]:
    """Those of the pack's blocks and of its index."""
    return f"pack-{pack}", f"pack-{pack}-index"


def read_entry(folder: Folder, files: Mapping[str, StateFile], name: str) -> dict[str, Any]:
    if name not in files:
        raise DamagedError(f"the checkpoint has no {name}")
    stored: dict[str, Any] = state.load(folder, {name: files[name]}, Clock())[name]
    return stored


def by_pack(table: EntryTable, rows: Rows) -> Iterator[tuple[int, Rows]]:
    """Each pack that has some of these calls, with their rows in the order of their slots."""
    rows = rows[np.lexsort([table["slot"][rows], table["pack"][rows]])]
    packs, firsts = np.unique(table["pack"][rows], return_index=True)
    return zip(packs.tolist(), np.split(rows, firsts[1:]), strict=False)


@dataclasses.dataclass
class _Slots:
    """What memory holds of a pack."""

    tokens: NDArray[np.uint32]
    """Those of the call in each slot, or 0 if that is empty."""
    spans: NDArray[np.void]
    token_bytes: float
    total: int
    unwritten: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Its entries, until a save has written them."""

    @classmethod
    def of(cls, index: PackIndex) -> "_Slots":
        total = int(index.records["tokens"].sum())
        nbytes = index.nbytes + len(index.records) * RECORD.itemsize
        return cls(np.zeros(len(index.records), np.uint32), index.spans, nbytes / total, total)


class Archive:
    """Use it from one event loop. Only `load`, `contents` and `saved` are called from other threads."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: Mapping[str, StateFile] = {}
        self._packs: dict[int, _Slots] = {}
        self._last_number = 0
        self._sparse: set[int] = set()
        self._cache: OrderedDict[int, asyncio.Future[list[bytes]]] = OrderedDict()
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)

    def load(
        self, files: Mapping[str, StateFile], stored: Mapping[int, bytes]
    ) -> tuple[EntryTable, list[DamagedError]]:
        """The calls in packs, and why any pack is left out. It reads their indexes, and no token."""
        self._files, self._last_number = files, max(stored, default=0)
        table, errors = EntryTable(), []
        packs = sorted(stored) if files else []
        found = map_ahead(self._read_index, packs, _READS_AT_ONCE, Deadline(Clock(), config.DEFAULT_TIMEOUT))
        for pack, outcome in zip(packs, found, strict=True):
            if isinstance(outcome, DamagedError):
                errors.append(outcome)
                continue
            index, damage = outcome
            held = self._packs[pack] = _Slots.of(index)
            if damage:  # The next save mends it.
                held.unwritten[entry_names(pack)[1]] = index.to_stored() | {"layout": LAYOUT}
            slots = np.flatnonzero(np.unpackbits(np.frombuffer(stored[pack], np.uint8)))
            table.extend(records := index.records[slots], pack, slots, records["tokens"] * held.token_bytes)
        table.tidy()  # A call that was being packed again at the save is in two packs.
        for pack, rows in by_pack(table, table.rows()):
            self._packs[pack].tokens[table["slot"][rows]] = table["tokens"][rows]
        for pack in list(self._packs):
            self._review(pack)
        return table, errors

    def _read_index(self, pack: int) -> tuple[PackIndex, DamagedError | None] | DamagedError:
        """The pack's own entry has its index too. The error is that of the small one, if it is damaged."""
        whole, small = entry_names(pack)
        try:
            return PackIndex.from_stored(read_entry(self._folder, self._files, small)), None
        except DamagedError as error:
            with suppress(DamagedError):
                return PackIndex.from_stored(read_entry(self._folder, self._files, whole)), error
            return error

    def __contains__(self, pack: int) -> bool:
        return pack in self._packs

    def new_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def add(self, number: int, pack: Pack, records: Records, slots: Rows) -> None:
        """The next save writes the pack. Only these slots count."""
        index = PackIndex(records, pack.spans, pack.nbytes)
        held = _Slots.of(index)
        held.tokens[slots] = records["tokens"][slots]
        stored, (whole, small) = index.to_stored() | {"layout": LAYOUT}, entry_names(number)
        held.unwritten = {whole: stored | {"blocks": pack.blocks}, small: stored}
        self._packs[number] = held
        self._review(number)

    def vacate(self, packs: NDArray[Any], slots: NDArray[Any]) -> None:
        for pack, slot in zip(packs.tolist(), slots.tolist(), strict=True):
            self._packs[pack].tokens[slot] = 0
        for pack in np.unique(packs).tolist():
            self._review(pack)

    def _review(self, pack: int) -> None:
        held = self._packs[pack]
        if not (tokens := int(held.tokens.sum())):
            del self._packs[pack]
            self._sparse.discard(pack)
            self._cache.pop(pack, None)
        elif 2 * tokens < held.total:
            self._sparse.add(pack)

    @property
    def sparse(self) -> list[int]:
        """The packs that are more than half empty, oldest first."""
        return sorted(self._sparse)

    def is_written(self, pack: int) -> bool:
        return entry_names(pack)[0] not in self._packs[pack].unwritten

    def token_bytes(self, pack: int) -> float:
        """What a token of that pack takes on disk, and in the table."""
        return self._packs[pack].token_bytes

    def spans(self, table: EntryTable) -> tuple[Rows, NDArray[Any], NDArray[Any]]:
        """For each version in each call that is only in a pack: its row, the version and its tokens."""
        rows = table.rows((table["holder"] == 0) & (table["pack"] > 0))
        is_mixed = table["oldest"][rows] != table["newest"][rows]
        plain, mixed = rows[~is_mixed], rows[is_mixed]
        packs = np.unique(table["pack"][mixed]).tolist()
        spans = np.concatenate([np.zeros(0, SPAN), *(self._packs[pack].spans for pack in packs)])
        of_pack = np.repeat(np.array(packs, np.int64), [len(self._packs[pack].spans) for pack in packs])
        places = table["pack"][mixed].astype(np.int64) << 32 | table["slot"][mixed]
        is_wanted = np.isin(wanted := of_pack << 32 | spans["slot"], places)
        order = np.argsort(places)
        owners = mixed[order[np.searchsorted(places, wanted[is_wanted], sorter=order)]]
        return (
            np.append(plain, owners),
            np.append(table["oldest"][plain], spans["version"][is_wanted]),
            np.append(table["tokens"][plain], spans["tokens"][is_wanted]),
        )

    def cached(self, pack: int) -> list[bytes] | None:
        """A pack's blocks, if they are at hand."""
        if (reading := self._cache.get(pack)) and reading.done() and not reading.exception():
            self._cache.move_to_end(pack)
            return reading.result()
        return None

    async def read(self, pack: int) -> list[bytes]:
        """A pack's blocks, whose checksums have been compared. It raises a `CheckpointError`."""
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
        if not (pack in self and (stored := self._packs[pack].unwritten.get(name))):
            try:
                async with asyncio.timeout(config.DEFAULT_TIMEOUT), self._reading:
                    stored = await asyncio.wrap_future(
                        spawn_future(read_entry, self._folder, self._files, name)
                    )
            except TimeoutError:
                raise StorageError(f"{name} was not read within {config.DEFAULT_TIMEOUT:g} s") from None
        return list(stored["blocks"])

    def contents(self) -> tuple[dict[int, bytes], dict[str, Any]]:
        """For a save: which slots of each pack hold a call, and the packs' entries."""
        packs = dict(self._packs)
        entries = {
            name: held.unwritten.get(name, UNCHANGED)
            for pack, held in packs.items()
            for name in entry_names(pack)
        }
        return {pack: np.packbits(held.tokens).tobytes() for pack, held in packs.items()}, entries

    def saved(self, files: Mapping[str, StateFile]) -> None:
        """A checkpoint with these files is committed."""
        self._files = files
        for held in list(self._packs.values()):
            if held.unwritten and held.unwritten.keys() <= files.keys():
                held.unwritten = {}
