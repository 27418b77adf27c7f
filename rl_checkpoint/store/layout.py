"""The folders of a store."""

from rl_checkpoint.errors import StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.sinks import Location, open_folder
from rl_checkpoint.sinks.base import Folder, FolderSink

_USED = "used"


def names_in(folder: Folder) -> list[str]:
    """A writer that died while opening may not have made every folder."""
    try:
        return folder.names()
    except StorageError:
        if folder.exists():
            raise
        return []


class Store:
    def __init__(self, location: Location, *, writable: bool) -> None:
        root = open_folder(location)
        self.location = root.location
        self.manifests = root.child("manifests")
        self.state = root.child("state")
        self._batches = root.child("batches")
        self.batches = FolderSink(self._batches)
        self._ids = root.child("id")
        if writable:
            for folder in (root, self.state, self._batches, self._ids, self.manifests):
                folder.make()
        elif not root.exists():
            raise StorageError(f"there is no store at {self.location}")

    def run_ids(self) -> list[str]:
        """What tells this run's keys from others' in a shared sink. It is a name, so it cannot be damaged."""
        return sorted(name for name in self._ids.names() if keys.parse_source(keys.new_source(name)))

    def claim_run_id(self) -> str:
        found = self.run_ids()
        if found:
            return found[0]
        stored = filter(None, map(keys.parse, self.batches.keys()))  # Only the id may have been lost.
        run_id = next((key.run for key in stored if key.run != keys.NO_RUN), None) or keys.token()
        for name in (_USED, run_id):
            self._ids.put(name, [b""])
        return run_id

    def was_opened(self) -> bool:
        """Whether a manifest was ever written. It asks for a fixed name, since a listing can be stale."""
        try:
            return self._ids.exists() and self._ids.get(_USED) is not None
        except KeyError:
            return False

    def holds_data(self) -> bool:
        return any(names_in(folder) for folder in (self.state, self._batches))
