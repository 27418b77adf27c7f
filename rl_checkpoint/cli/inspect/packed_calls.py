"""Reads the calls that a gateway keeps in packs, for `ls`, `show` and `export`.

A gateway compresses the calls that no request is using into *packs*. A pack and its index are entries of the
checkpoint's state, so these calls are not in the checkpoint's own table of calls.
"""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rl_checkpoint.cli.inspect.values import escaped
from rl_checkpoint.cli.terminal import require
from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.read.prefixes import StoredCall
from rl_checkpoint.store.reader import StoreReader

if TYPE_CHECKING:
    from rl_checkpoint.gateway.entries import EntryTable, Rows


def pack_entries(manifest: Manifest) -> list[str]:
    """Returns the names of the entries of the checkpoint's state that belong to a gateway's packs."""
    return [name for name in manifest.state if name.startswith("pack-") and "gateway" in manifest.state]


class PackedCalls:
    """The calls of a checkpoint that are in packs and not in its table. Any other job's store has none.

    If a pack's index is damaged, even the ids of its calls are unknown. The constructor then raises
    DamagedError, or with `skips_damage` warns and leaves that pack out.
    """

    def __init__(self, reader: StoreReader, manifest: Manifest, *, skips_damage: bool = False) -> None:
        self._reader = reader
        self._manifest = manifest
        self._found: tuple[EntryTable, Rows] | None = None
        self.calls = 0
        self.tokens = 0
        self.newest_version: int | None = None
        if pack_entries(manifest):
            require("gateway", "zstandard")
            from rl_checkpoint.gateway.archive import Archive, read_entry

            folder = reader.store.state
            try:
                stored = read_entry(folder, manifest.state, "gateway")
            except DamagedError:  # The gateway stores its list of packs twice.
                stored = read_entry(folder, manifest.state, "gateway_copy")
            table, errors = Archive(folder).load(manifest.state, stored["packs"])
            for error in errors:
                if not skips_damage:
                    raise error
                print(
                    escaped(f"rl-checkpoint: warning: a pack's calls are left out: {error}"), file=sys.stderr
                )
            # A call that is also in the checkpoint's table is shown from there, where it is newer.
            table.set(table.rows_of(manifest.table.call_ids), is_kept=False)
            rows = table.rows()
            self._found = (table, rows)
            self.calls = len(rows)
            self.tokens = int(table["tokens"][rows].sum())
            self.newest_version = int(table["newest"].max(initial=0))

    def __contains__(self, call_id: str) -> bool:
        return bool(self._found and len(self._found[0].rows_of([call_id])))

    def read(self, only: str | None = None) -> Iterator[StoredCall]:
        """Yields every call, one pack at a time, or only the call whose id is `only`."""
        if self._found is None:
            return
        from rl_checkpoint.gateway.archive import by_pack, entry_names, read_entry
        from rl_checkpoint.gateway.packs import prefixes_in

        table, rows = self._found
        for pack, pack_rows in by_pack(table, rows if only is None else table.rows_of([only])):
            entries = list(map(table.entry, pack_rows.tolist()))
            lengths = table["tokens"][pack_rows].tolist()
            try:
                stored = read_entry(self._reader.store.state, self._manifest.state, entry_names(pack)[0])
            except DamagedError as error:
                for entry, tokens in zip(entries, lengths, strict=True):
                    yield StoredCall(entry.call_id, "damaged", None, tokens, None, str(error))
                continue
            for prefix, tokens in zip(prefixes_in(stored["blocks"], entries), lengths, strict=True):
                yield StoredCall(prefix.call_id, "saved", None, tokens, prefix, None)
