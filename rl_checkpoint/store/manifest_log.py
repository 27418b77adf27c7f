"""The numbered manifests: the one commit point, and the fence.

Invariant: a number is taken by create-if-absent, and each writer goes on from the last that it took.
Opening for writing takes a number too, which is the writer's epoch; so an older writer finds its next
number taken. Retention deletes only numbers below a later checkpoint, so a stalled writer that takes
a deleted number finds a higher one when it looks afterwards, and no reader ever starts from its file.
The newest checkpoint is the highest number that is no opening, and none above it is ever missing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from rl_checkpoint.errors import CheckpointError, DamagedError, FencedError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.format.manifest import Manifest, is_opening, opening
from rl_checkpoint.runtime.clock import Clock, looks
from rl_checkpoint.store.layout import Store, names_in

_DIGITS = 12
_CREATE_TRIES = 3
_MAX_RACES = 1_000


def name_of(number: int) -> str:
    return f"{number:0{_DIGITS}d}"


def number_of(name: str) -> int | None:
    return int(name) if len(name) == _DIGITS and name.isascii() and name.isdigit() else None


class Log:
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

    def _where(self, number: int) -> str:
        return f"{self._folder.location}/{name_of(number)}"

    def _decode(self, number: int, data: bytes) -> Manifest:
        try:
            manifest = Manifest.from_bytes(data)
        except DamagedError as error:
            raise DamagedError(f"{self._where(number)}: {error}") from None
        if manifest.number != number:
            raise DamagedError(
                f"{self._where(number)}: damaged manifest: it was written as number {manifest.number}"
            )
        return manifest

    def read(self, number: int) -> Manifest:
        """A checkpoint that should exist."""
        for _ in looks(self._clock):
            data = self._bytes(number)
            if data is not None:
                return self._decode(number, data)
        raise DamagedError(f"{self._where(number)}: the manifest is missing")

    def _top(self) -> int:
        """The number to look down from. A listing can lag behind the files."""
        top = max(self.numbers(), default=0)
        while top and self._bytes(top + 1) is not None:
            top += 1
        return top

    def _is_surely_empty(self, top: int) -> bool:
        return not self._store.holds_data() and (top > 0 or not self._store.was_opened())

    def newest(self) -> Manifest | None:
        """The newest checkpoint, or None if there never was one."""
        for _ in looks(self._clock):
            number = top = self._top()
            while number and (data := self._bytes(number)) is not None:
                if not is_opening(data, number):
                    return self._decode(number, data)
                number -= 1
            if not number and self._is_surely_empty(top):
                return None
        if number or not top:
            raise DamagedError(f"{self._where(number or 1)}: the manifest is missing")
        return None  # The data is that of a run that has not committed yet.

    def intact(self) -> list[Manifest]:
        """Every checkpoint that can be read, oldest first, whether or not its data is still there."""
        found = []
        for number in self.numbers():
            try:
                found.append(self._decode(number, self._bytes(number) or b""))
            except DamagedError:
                continue
        return found


class WritableLog(Log):
    """Takes an epoch on opening, and commits until another has."""

    def __init__(self, store: Store, clock: Clock) -> None:
        super().__init__(store, clock)
        self.writer = keys.token()
        self.epoch = self._taken = self._take_epoch()
        self._tried = self._taken
        self._is_fenced = False

    def _take_epoch(self) -> int:
        for _ in looks(self._clock):
            # Data comes only after an opening, so look at the data first.
            used = self._store.was_opened() or self._store.holds_data()
            top = max(self.numbers(), default=0)
            if top or not used:
                break
        else:
            raise DamagedError(f"{self._store.location} has been used, but its manifests are missing")
        for number in range(top + 1, top + _MAX_RACES):
            if self._create(number, opening(self.writer, number)) is None:
                return number
        raise StorageError(f"could not take an epoch in {self._store.location}: others keep writing to it")

    def _top(self) -> int:
        return self._taken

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
                # Only the reply may have been lost. Then the next try meets its own success.
                if not tries_left:
                    raise
        for _ in looks(self._clock):
            found = self._bytes(number)
            if found is not None:
                return None if found == b"".join(parts) else found
        return b""

    def check_fence(self) -> None:
        if self._is_fenced or max(self.numbers(), default=0) > self._tried:
            raise self._fenced()

    @contextmanager
    def unfenced(self) -> Iterator[None]:
        """Work that needs the fence intact. A newer writer's sweep must not pass for another error."""
        self.check_fence()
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
        """Give the manifest the next number and make it durable."""
        while True:
            numbered = replace(manifest, number=self._taken + 1, writer=self.writer)
            self._tried = numbered.number
            found = self._create(numbered.number, numbered.to_parts())
            if found is not None and not self._is_ours(found):
                raise self._fenced()
            self._taken = numbered.number
            if found is None:
                self.check_fence()
                return numbered
            # An earlier commit of ours raised, and landed all the same. This one goes on top of it.

    def _is_ours(self, data: bytes) -> bool:
        try:
            return Manifest.from_bytes(data).writer == self.writer
        except DamagedError:
            return False

    def delete(self, is_garbage: Callable[[int], bool]) -> None:
        self._folder.delete([name_of(number) for number in self.numbers() if is_garbage(number)])
        self._folder.discard_partial(lambda name: 0 < (number_of(name) or 0) <= self._taken)
