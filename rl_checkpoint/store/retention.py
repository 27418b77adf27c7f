"""Commits a writer's checkpoints, decides which older ones stay, and says what may then be deleted.

Invariant: every file that a manifest names is durable before the manifest is committed. It stays for as long
as that manifest is kept, or may still turn out to be the newest.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format.manifest import ForwardState, Manifest
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import map_at_once, spawn, wait_all
from rl_checkpoint.store.garbage import GarbageCriteria, NeededFiles
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import WritableLog

log = logging.getLogger("rl_checkpoint")


class Retention:
    """Commits manifests, and keeps the newest save of each of the last `keep` steps."""

    def __init__(self, store: Store, manifests: WritableLog, keep: int, clock: Clock) -> None:
        self._store = store
        self._log = manifests
        self.keep = keep
        self._clock = clock
        self.steps: dict[int, int] | None = None
        """The manifest number of each kept step, oldest first, or None until the run has set it."""
        self._needs: dict[int, NeededFiles] = {}
        """By manifest number, the files that each checkpoint needs. It is filled as manifests are read."""
        self._forward_of: dict[int, ForwardState] = {}
        """By manifest number, which later batches a restart may add to each checkpoint."""
        self._unconfirmed = NeededFiles()
        """The files of the commits that raised since the last success, but may have been written."""
        self._newest_forwards: list[ForwardState] | None = None
        """The `forward` of the newest checkpoint and of those commits, or None until it has been read."""

    def kept_beside(self, step: int) -> dict[int, int]:
        """Returns the other steps that a commit of this step will keep, with their manifest numbers.

        Their manifests are read now, because the commit must know their files. A step whose manifest is
        damaged is dropped with a warning, and an older one is kept in its place.
        """
        assert self.steps is not None
        others = {other: number for other, number in self.steps.items() if other != step}
        while True:
            dropped = max(len(others) - (self.keep - 1), 0)
            kept = dict(list(others.items())[dropped:])
            if not (damage := self._load_manifests(kept.values())):
                return kept
            for other, number in kept.items():
                if number in damage:
                    log.warning("step %d is no longer kept: %s", other, damage[number])
                    del others[other]

    def commit(self, manifest: Manifest, *alongside: Callable[[], None]) -> Manifest:
        """Commits a manifest as the newest checkpoint, and returns it with its number and time filled in.

        The manifest's `kept` must come from `kept_beside`. The functions in `alongside` start once the
        manifest is durable, and run in parallel with the check for a newer writer.

        Raises:
            FencedError: A newer writer has opened the store.
            StorageError: The store is down or full. The manifest may have been written all the same.
        """
        assert self._newest_forwards is not None
        needs = NeededFiles.of(manifest)
        try:
            manifest = self._log.commit(replace(manifest, time=self._clock.unix_time()))
            # The witness need not wait for the fence check. If a newer writer has already used and deleted
            # this number, a higher witness exists, and only the highest counts.
            witness = spawn(self._witness, manifest.number)
            wait_all(spawn(self._log.check_fence), witness, *map(spawn, alongside))
        except BaseException as error:
            if self._log.may_have_landed(error):
                self._unconfirmed = NeededFiles.union([self._unconfirmed, needs])
                self._newest_forwards = [*self._newest_forwards, manifest.forward]
            raise
        kept = manifest.kept.values()
        self._needs = {number: self._needs[number] for number in kept}
        self._needs[manifest.number] = needs
        self._forward_of = {number: self._forward_of[number] for number in kept}
        self._forward_of[manifest.number] = manifest.forward
        self.steps = manifest.steps
        self._unconfirmed = NeededFiles()
        self._newest_forwards = [manifest.forward]
        if cause := witness.result():
            log.warning(
                "step %d is saved, but a loss of its manifest would not show: %s", manifest.step, cause
            )
        return manifest

    def judge(self, in_use: NeededFiles, marks: Mapping[str, float], state_mark: int) -> GarbageCriteria:
        """Returns the criteria for a sweep. Raises `DamagedError` if a kept manifest cannot be read.

        `in_use` has the files that the writer still needs beyond its checkpoints. `marks` and `state_mark`
        become the fields of `GarbageCriteria` with those names.
        """
        assert self.steps is not None
        kept = set(self.steps.values())
        if damage := self._load_manifests(kept):
            raise DamagedError(damage[min(damage)])
        assert self._newest_forwards is not None
        needs = NeededFiles.union([in_use, self._unconfirmed, *(self._needs[number] for number in kept)])
        earlier = {
            step for forward in self._newest_forwards for step in forward.steps.earlier if step in self.steps
        }
        spared = [*self._newest_forwards, *(self._forward_of[self.steps[step]] for step in earlier)]
        return GarbageCriteria(needs, self._log.epoch, marks, state_mark, max(kept, default=0), kept, spared)

    def _witness(self, number: int) -> str | None:
        """Writes the marker that shows a commit was made. Returns the error's text if that fails."""
        try:
            self._store.witness(number)
        except StorageError as error:
            return str(error)
        return None

    def _load_manifests(self, numbers: Iterable[int]) -> dict[int, str]:
        """Reads those of these manifests that are not cached, and returns any damage by manifest number.

        The first call also reads the newest checkpoint, in the same round trip, to set `_newest_forwards`.
        """
        assert self.steps is not None
        unknown = set(numbers) - self._needs.keys()
        newest = {max(self.steps.values())} if self.steps and self._newest_forwards is None else set()
        damage = {}
        forwards = []

        def read(number: int) -> None:
            try:
                manifest = self._log.read(number)
            except DamagedError as error:
                damage[number] = str(error)
                return
            self._needs[number] = NeededFiles.of(manifest)
            self._forward_of[number] = manifest.forward
            # A damaged newest manifest adds nothing here, since no restart can roll forward from it.
            if number in newest:
                forwards.append(manifest.forward)

        map_at_once(read, unknown | newest)
        if self._newest_forwards is None:
            self._newest_forwards = forwards
        return {number: cause for number, cause in damage.items() if number in unknown}
