"""The numbered manifests, which both commit checkpoints and lock out (*fence*) earlier writers.

There is no pointer to the newest checkpoint, and no lock file. A number is taken by create-if-absent, and a
writer always takes the one after its last. Opening the store for writing takes a number too, with an
*opening* file. That number is the writer's *epoch*, and an older writer then finds its own next number taken.

Invariant: the newest checkpoint is the highest number that is not an opening, and no number above it is ever
missing.

The fence holds even if the older writer's next number has since been deleted as garbage:

1. Writer A stalls just before it creates number 8.
2. Writer B opens as 8, commits 9, 10 and 11, and sweeps 8.
3. A wakes and creates 8. It then lists the folder, finds a higher number, and raises `FencedError`.
4. Readers start from the highest number, so they never meet A's file.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError, DamagedError, FencedError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.format.manifest import Manifest, is_opening, opening
from rl_checkpoint.read.fetch import Damage, DamagedFileError, read_expected
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import map_at_once, spawn, wait_all
from rl_checkpoint.sinks.base import is_out_of_space
from rl_checkpoint.store.layout import Store, highest_witness, names_in

_DIGITS = 12
_CREATE_TRIES = 3
_MAX_RACES = 1_000


def name_of(number: int) -> str:
    """Returns the file name of a manifest number."""
    return f"{number:0{_DIGITS}d}"


def number_of(name: str) -> int | None:
    """Returns the manifest number of a file name, or None if the name is not a manifest's."""
    return int(name) if len(name) == _DIGITS and name.isascii() and name.isdigit() else None


class ManifestLog:
    """Reads a store's manifests, and writes nothing."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._folder = store.manifests
        self._clock = clock

    def numbers(self) -> list[int]:
        """Returns the numbers of all listed manifests and openings, in rising order."""
        return sorted(filter(None, map(number_of, names_in(self._folder))))

    def _bytes(self, number: int) -> bytes | None:
        try:
            return self._folder.get(name_of(number))
        except KeyError:
            return None

    def _expected_bytes(self, number: int) -> bytes | None:
        return read_expected(lambda: self._folder.get(name_of(number)), self._clock)

    def _damaged(self, number: int, cause: str | None = None) -> DamagedFileError:
        return DamagedFileError(Damage("manifest", f"{self._folder.location}/{name_of(number)}", cause))

    def _decode(self, number: int, data: bytes) -> Manifest:
        try:
            manifest = Manifest.from_bytes(data)
        except DamagedError as error:
            raise self._damaged(number, str(error)) from None
        if manifest.number != number:
            raise self._damaged(number, f"it was written as number {manifest.number}")
        return manifest

    def read(self, number: int) -> Manifest:
        """Reads a checkpoint that should exist. Raises `DamagedFileError` if it is missing or damaged."""
        data = self._expected_bytes(number)
        if data is None:
            raise self._damaged(number)
        return self._decode(number, data)

    def _highest(self) -> int:
        """Returns the highest number taken. A listing can lag, so this also reads the files above it."""
        witnessed = highest_witness(names_in(self._store.ids))
        top = max(self.numbers(), default=0)
        while top and self._bytes(top + 1) is not None:
            top += 1
        return max(top, witnessed) if top else 0

    def _is_surely_empty(self, top: int) -> bool:
        """Returns whether finding no checkpoint from `top` down cannot be due to a stale listing."""
        return not self._store.holds_data() and (top > 0 or not self._store.was_opened())

    def newest(self) -> Manifest | None:
        """Returns the newest checkpoint, or None if there never was one.

        Raises:
            DamagedFileError: The newest checkpoint, or a number above it, is missing or damaged.
        """
        for _ in config.HIDDEN_FILE_BACKOFF.tries(self._clock):
            number = top = self._highest()
            while number and (data := self._bytes(number)) is not None:
                if not is_opening(data, number):
                    return self._decode(number, data)
                number -= 1
            if not number and self._is_surely_empty(top):
                return None
        if number or not top:
            raise self._damaged(number or 1)
        # The store has only openings, so its data is that of a run that has not committed yet.
        return None

    def intact(self) -> list[Manifest]:
        """Returns every manifest that can be read, oldest first, whether or not its data is still there."""

        def read(number: int) -> Manifest | None:
            with suppress(DamagedError):
                return self._decode(number, self._bytes(number) or b"")
            return None

        return list(filter(None, map_at_once(read, self.numbers())))


class WritableLog(ManifestLog):
    """Takes an epoch when it is constructed, and commits until another writer has taken one."""

    def __init__(self, store: Store, clock: Clock) -> None:
        super().__init__(store, clock)
        self._writer = keys.token()
        self.opened_on_full_disk = False
        try:
            self.epoch, id_names = self._take_epoch()
        except StorageError as error:
            if not is_out_of_space(error):
                raise
            store.spend_reserve()
            self.epoch, id_names = self._take_epoch()
            self.opened_on_full_disk = True
        self._last_taken = self._last_tried = self.epoch
        self._is_fenced = False
        self.is_first = self.epoch == 1
        """Whether the store is new, and held no data."""
        self.id_names = id_names if self.is_first else names_in(store.ids)
        """A listing of `id/` that was made after every earlier writer had opened the store."""

    def _take_epoch(self) -> tuple[int, list[str]]:
        """Writes this writer's opening. Returns its number, and the names that `id/` had before it."""
        survey = spawn(self._find_highest_taken)
        wait_all(survey, spawn(self._folder.check_can_create))
        top, id_names = survey.result()
        for number in range(top + 1, top + _MAX_RACES):
            if self._create(number, opening(self._writer, number)) is None:
                return number, id_names
        raise StorageError(f"could not take an epoch in {self._store.location}: others keep writing to it")

    def _find_highest_taken(self) -> tuple[int, list[str]]:
        """Returns the highest number that was ever taken, and the names in `id/`."""
        for _ in config.HIDDEN_FILE_BACKOFF.tries(self._clock):
            numbers = spawn(self.numbers)
            id_names = spawn(names_in, self._store.ids)
            wait_all(numbers, id_names)
            top = max(numbers.result(), default=0)
            # If another writer has opened the store since that listing, the next try finds its opening.
            if top or not self._was_used():
                # A number whose manifest was lost must not be taken again, or the loss would be hidden.
                return max(top, highest_witness(id_names.result())), id_names.result()
        raise DamagedError(f"{self._store.location} has been used, but its manifests are missing")

    def _was_used(self) -> bool:
        signs = spawn(self._store.was_opened), spawn(self._store.holds_data)
        wait_all(*signs)
        return any(sign.result() for sign in signs)

    def _highest(self) -> int:
        # This writer knows its own numbers, and starts the search below its own opening.
        return self._last_taken if self._last_taken > self.epoch else self.epoch - 1

    def _is_surely_empty(self, top: int) -> bool:
        # The listing was checked when this writer opened the store.
        return True

    def _create(self, number: int, parts: Sequence[Bytes]) -> bytes | None:
        """Tries to take a number, and returns None on success.

        If the number is already taken, it returns that file's bytes, or empty bytes if they cannot be read.
        """
        for tries_left in reversed(range(_CREATE_TRIES)):
            try:
                if self._folder.create(name_of(number), parts):
                    return None
                break
            except StorageError:
                # Perhaps only the reply was lost. Then the next try finds its own bytes there.
                if not tries_left:
                    raise
        found = self._expected_bytes(number) or b""
        return None if found == b"".join(parts) else found

    def check_fence(self) -> None:
        """Raises `FencedError` if another writer has opened the store since this one did."""
        if self._is_fenced or max(self.numbers(), default=0) > self._last_tried:
            raise self._fenced()

    @contextmanager
    def unfenced(self) -> Iterator[None]:
        """Guards an operation: raises `FencedError` at once if this writer is known to be fenced.

        If the block fails, the fence is checked, since a newer writer's deletions may be the real cause.
        """
        if self._is_fenced:
            raise self._fenced()
        try:
            yield
        except CheckpointError as error:
            if not isinstance(error, FencedError):
                with suppress(StorageError):
                    self.check_fence()
            raise

    def _fenced(self) -> FencedError:
        self._is_fenced = True
        return FencedError(
            f"another Checkpointer has opened {self._store.location} for writing since this one did "
            f"(epoch {self.epoch}). To look at a running job, open it with read_only=True"
        )

    def commit(self, manifest: Manifest) -> Manifest:
        """Writes the manifest under the next number, and returns it with that number filled in.

        The commit counts only once `check_fence` has passed afterwards. Raises `FencedError` if another
        writer has taken the number.
        """
        while True:
            numbered = replace(manifest, number=self._last_taken + 1, writer=self._writer)
            self._last_tried = numbered.number
            found = self._create(numbered.number, numbered.to_parts())
            if found is not None and not self._is_ours(found):
                raise self._fenced()
            self._last_taken = numbered.number
            if found is None:
                return numbered
            # An earlier commit of this writer raised, but was written all the same. Try the next number.

    def may_have_landed(self, error: BaseException) -> bool:
        """Returns whether the commit that has just raised this error may still turn up in the store."""
        with suppress(StorageError):
            return not is_out_of_space(error) or self._bytes(self._last_tried) is not None
        return True

    def _is_ours(self, data: bytes) -> bool:
        try:
            return Manifest.from_bytes(data).writer == self._writer
        except DamagedError:
            return False
