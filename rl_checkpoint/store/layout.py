"""The folders of a store, and the small files in `id/`. docs/format.md has the layout."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from rl_checkpoint.errors import StorageError
from rl_checkpoint.runtime.pool import map_at_once
from rl_checkpoint.sinks import Location, open_folder
from rl_checkpoint.sinks.base import Folder, FolderSink
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.sinks.memory import MemoryFolder

USED = "used"
_RESERVE = "reserve"
_RESERVE_BYTES = 16_384
_WITNESS = re.compile(r"commit-([0-9]{1,19})")


def names_in(folder: Folder) -> list[str]:
    """A folder's names. It may be absent, if a writer died while it opened the store."""
    try:
        return folder.names()
    except StorageError:
        if folder.exists():
            raise
        return []


def witnessed(name: str) -> int | None:
    """The manifest number that a name in `id/` vouches for, if it is a witness."""
    found = _WITNESS.fullmatch(name)
    return int(found[1]) if found else None


def highest_witness(id_names: Iterable[str]) -> int:
    return max(filter(None, map(witnessed, id_names)), default=0)


class Store:
    """A store's folders. Making this object creates nothing."""

    def __init__(self, location: Location) -> None:
        self.root = open_folder(location)
        self.location = self.root.location
        self.manifests, self.state, self.ids, self.batch_folder = map(
            self.root.child, ("manifests", "state", "id", "batches")
        )
        self.batches = FolderSink(self.batch_folder)
        self.history = self.root.child("history")

    def make(self) -> None:
        for folder in (self.root, self.state, self.batch_folder, self.ids, self.manifests):
            folder.make()

    def take_removed_folders_for_empty(self) -> None:
        """For inspection, so that a removed folder shows as missing files and not as storage that is down."""
        self.state, self.batch_folder = self._or_empty(self.state), self._or_empty(self.batch_folder)
        self.batches = FolderSink(self.batch_folder)

    def _or_empty(self, folder: Folder) -> Folder:
        # A symbolic link that leads nowhere may be a lost mount, so it is left to fail.
        is_plain = isinstance(folder, DirectoryFolder) and os.path.dirname(folder.location) == self.location
        if not is_plain or folder.exists() or os.path.basename(folder.location) not in ("state", "batches"):
            return folder
        empty = MemoryFolder()
        empty.location = folder.location
        return empty

    def was_opened(self) -> bool:
        """Whether a manifest was ever written. It reads a fixed name, since a listing can be stale."""
        try:
            return self.ids.get(USED) is not None
        except KeyError:
            return False
        except StorageError:
            if self.ids.exists():
                raise
            return False

    def holds_data(self) -> bool:
        return any(map_at_once(names_in, (self.state, self.batch_folder)))

    def witness(self, number: int) -> None:
        """Note that a manifest was committed. Without this, its loss would look like a crash before it."""
        self.ids.put(f"commit-{number}", [b""])

    def keep_reserve(self, id_names: Collection[str] | None = None) -> bool:
        """Set a little space aside, if there is any. A writer must write its opening before it may sweep.

        `id_names` is a listing of `id/`, if the caller has one.
        """
        with suppress(StorageError):
            if _RESERVE not in (self.ids.names() if id_names is None else id_names):
                self.ids.put(_RESERVE, [os.urandom(_RESERVE_BYTES)])  # Zeros might be compressed away.
            return True
        return False

    def spend_reserve(self) -> None:
        """If the disk has stayed full since the reserve was spent, the history's oldest event goes."""
        if _RESERVE in self.ids.names():
            self.ids.delete([_RESERVE])
        else:
            self.history.delete(sorted(names_in(self.history))[:1])
