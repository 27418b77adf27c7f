"""The folders of a store, and the marker files in its `id/` folder.

`manifests/` has the commits, `batches/` the tokens, `state/` the trainer's state, and `history/` a log for
people. Beside the run's id (see `sharing.py`), `id/` holds:

- `used`, which shows that the store has been opened even if a listing of `manifests/` is stale.
- `commit-<number>`, a *witness*, written after each commit so that the loss of that manifest is noticed.
- `reserve`, some bytes that are deleted to make room for opening the store on a full disk.
"""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from rl_checkpoint.errors import StorageError
from rl_checkpoint.runtime.threads import map_at_once
from rl_checkpoint.sinks import Location, open_folder
from rl_checkpoint.sinks.base import Folder, FolderSink
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.sinks.memory import MemoryFolder

USED = "used"
_RESERVE = "reserve"
_RESERVE_BYTES = 16_384
_WITNESS = re.compile(r"commit-([0-9]{1,19})")


def names_in(folder: Folder) -> list[str]:
    """Lists a folder. An absent one counts as empty, since a writer may have died while creating it."""
    try:
        return folder.names()
    except StorageError:
        if folder.exists():
            raise
        return []


def witnessed(name: str) -> int | None:
    """Returns the manifest number of a witness in `id/`, or None if the name is not a witness's."""
    found = _WITNESS.fullmatch(name)
    return int(found[1]) if found else None


def highest_witness(id_names: Iterable[str]) -> int:
    """Returns the highest manifest number that a listing of `id/` shows to have been committed, or 0."""
    return max(filter(None, map(witnessed, id_names)), default=0)


class Store:
    """A store's folders. Constructing this object creates nothing in storage."""

    def __init__(self, location: Location) -> None:
        self.root = open_folder(location)
        self.location = self.root.location
        self.manifests = self.root.child("manifests")
        self.state = self.root.child("state")
        self.ids = self.root.child("id")
        self.batch_folder = self.root.child("batches")
        self.batches = FolderSink(self.batch_folder)
        self.history = self.root.child("history")

    def make(self) -> None:
        """Creates the folders that a writer needs."""
        for folder in (self.root, self.state, self.batch_folder, self.ids, self.manifests):
            folder.make()

    def treat_removed_folders_as_empty(self) -> None:
        """Makes a removed folder show as missing files, and not as storage that is down, for inspection."""
        self.state = self._or_empty(self.state)
        self.batch_folder = self._or_empty(self.batch_folder)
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
        """Returns whether a writer has ever opened the store. It reads a file, as a listing can be stale."""
        try:
            return self.ids.get(USED) is not None
        except KeyError:
            return False
        except StorageError:
            if self.ids.exists():
                raise
            return False

    def holds_data(self) -> bool:
        """Returns whether the store has any batch or state file."""
        return any(map_at_once(names_in, (self.state, self.batch_folder)))

    def witness(self, number: int) -> None:
        """Records that a manifest was committed. Otherwise its loss would look like a crash before it."""
        self.ids.put(f"commit-{number}", [b""])

    def keep_reserve(self, id_names: Collection[str] | None = None) -> bool:
        """Writes the reserve file if it is absent, and returns whether it now exists.

        A new writer must write its opening before it may delete garbage, so on a full disk it needs this
        space. `id_names` is a listing of `id/`, if the caller has one.
        """
        with suppress(StorageError):
            if _RESERVE not in (self.ids.names() if id_names is None else id_names):
                self.ids.put(_RESERVE, [os.urandom(_RESERVE_BYTES)])  # Zeros might be compressed away.
            return True
        return False

    def spend_reserve(self) -> None:
        """Frees a little space by deleting the reserve file, or if that is gone, the oldest history event."""
        if _RESERVE in self.ids.names():
            self.ids.delete([_RESERVE])
        else:
            self.history.delete(sorted(names_in(self.history))[:1])
