"""The numbered manifests, which are both the commit point and the fence against earlier writers.

Invariant: the newest checkpoint is the highest number that is not an opening, and no number above it is
ever missing.

A number is taken by create-if-absent, and a writer always takes the one after its last. Opening for
writing takes a number too, which is the writer's epoch, so an older writer finds its next number taken.
That still holds if the number has since been swept:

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
from rl_checkpoint.read.damage import Damage, DamagedFileError
from rl_checkpoint.read.fetch import expected
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.pool import finish, map_at_once, spawn
from rl_checkpoint.sinks.base import is_out_of_space
from rl_checkpoint.store.layout import Store, highest_witness, names_in

_DIGITS = 12
_CREATE_TRIES = 3
_MAX_RACES = 1_000


def name_of(number: int) -> str:
    return f"{number:0{_DIGITS}d}"


def number_of(name: str) -> int | None:
    return int(name) if len(name) == _DIGITS and name.isascii() and name.isdigit() else None


class ManifestLog:
    """Reads manifests. It writes nothing."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._folder, self._clock = store, store.manifests, clock

    def numbers(self) -> list[int]:
        return sorted(filter(None, map(number_of, names_in(self._folder))))

    def _bytes(self, number: int) -> bytes | None:
        try:
            return self._folder.get(name_of(number))
        except KeyError:
            return None

    def _expected_bytes(self, number: int) -> bytes | None:
        return expected(lambda: self._folder.get(name_of(number)), self._clock)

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
        """A checkpoint that should exist."""
        data = self._expected_bytes(number)
        if data is None:
            raise self._damaged(number)
        return self._decode(number, data)

    def _highest(self) -> int:
        """The number to search down from. A listing can lag behind the files, so this also reads upwards."""
        witnessed, top = highest_witness(names_in(self._store.ids)), max(self.numbers(), default=0)
        while top and self._bytes(top + 1) is not None:
            top += 1
        return max(top, witnessed) if top else 0

    def _is_surely_empty(self, top: int) -> bool:
        return not self._store.holds_data() and (top > 0 or not self._store.was_opened())

    def newest(self) -> Manifest | None:
        """The newest checkpoint, or None if there never was one."""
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
        return None  # The data is that of a run that has not committed yet.

    def intact(self) -> list[Manifest]:
        """Every checkpoint that can be read, oldest first, whether or not its data is still there."""

        def read(number: int) -> Manifest | None:
            with suppress(DamagedError):
                return self._decode(number, self._bytes(number) or b"")
            return None

        return list(filter(None, map_at_once(read, self.numbers())))


class WritableLog(ManifestLog):
    """Takes an epoch on opening, and commits until another writer has taken one."""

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
            (self.epoch, id_names), self.opened_on_full_disk = self._take_epoch(), True
        self._taken = self._tried = self.epoch
        self._is_fenced = False
        self.is_first = self.epoch == 1
        """Whether the store is new, and held no data."""
        self.id_names = id_names if self.is_first else names_in(store.ids)
        """A listing of `id/` that is newer than the opening of each earlier writer."""

    def _take_epoch(self) -> tuple[int, list[str]]:
        """The epoch, and the names that `id/` had before it."""
        survey = spawn(self._survey)
        finish(survey, spawn(self._folder.check_can_create))
        top, id_names = survey.result()
        for number in range(top + 1, top + _MAX_RACES):
            if self._create(number, opening(self._writer, number)) is None:
                return number, id_names
        raise StorageError(f"could not take an epoch in {self._store.location}: others keep writing to it")

    def _survey(self) -> tuple[int, list[str]]:
        """The highest number that was ever taken, and the names in `id/`."""
        for _ in config.HIDDEN_FILE_BACKOFF.tries(self._clock):
            numbers, id_names = spawn(self.numbers), spawn(names_in, self._store.ids)
            finish(numbers, id_names)
            top = max(numbers.result(), default=0)
            # If a rival has opened the store since that listing, the next try finds its opening.
            if top or not self._was_used():
                # A lost manifest must stay a gap.
                return max(top, highest_witness(id_names.result())), id_names.result()
        raise DamagedError(f"{self._store.location} has been used, but its manifests are missing")

    def _was_used(self) -> bool:
        signs = spawn(self._store.was_opened), spawn(self._store.holds_data)
        finish(*signs)
        return any(sign.result() for sign in signs)

    def _highest(self) -> int:
        return self._taken if self._taken > self.epoch else self.epoch - 1  # Our opening needs no reading.

    def _is_surely_empty(self, top: int) -> bool:
        return True  # Every number below ours was an opening.

    def _create(self, number: int, parts: Sequence[Bytes]) -> bytes | None:
        """None once the number is ours. Else what another write left there, if it can be seen."""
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
        if self._is_fenced or max(self.numbers(), default=0) > self._tried:
            raise self._fenced()

    @contextmanager
    def unfenced(self) -> Iterator[None]:
        """Refuse work once the fence is known, and check it if the work fails, since it may be the cause."""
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
        """Give the manifest the next number and make it durable. It counts once `check_fence` has passed."""
        while True:
            numbered = replace(manifest, number=self._taken + 1, writer=self._writer)
            self._tried = numbered.number
            found = self._create(numbered.number, numbered.to_parts())
            if found is not None and not self._is_ours(found):
                raise self._fenced()
            self._taken = numbered.number
            if found is None:
                return numbered
            # An earlier commit of ours raised, and landed all the same. This one goes on top of it.

    def may_have_landed(self, error: BaseException) -> bool:
        """Whether the commit that has just raised this error may yet turn out to be in the store."""
        with suppress(StorageError):
            return not is_out_of_space(error) or self._bytes(self._tried) is not None
        return True

    def _is_ours(self, data: bytes) -> bool:
        try:
            return Manifest.from_bytes(data).writer == self._writer
        except DamagedError:
            return False
