"""A writer's commits: which checkpoints each one keeps, and what may be swept afterwards.

Invariant: all that a manifest names is durable before it is committed, and stays for as long as that
manifest is kept, or may turn out to be the newest.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format.manifest import Forward, Manifest
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.pool import finish, map_at_once, spawn
from rl_checkpoint.store.garbage import Judgement, Needs
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import WritableLog

log = logging.getLogger("rl_checkpoint")


class Retention:
    """Commits manifests, and keeps the newest save of each of the last `keep` steps."""

    def __init__(self, store: Store, manifests: WritableLog, keep: int, clock: Clock) -> None:
        self._store, self._log, self.keep, self._clock = store, manifests, keep, clock
        self.steps: dict[int, int] | None = None
        """Step to manifest number, oldest first, of the checkpoints that are kept. None until it is known."""
        self._needs: dict[int, Needs] = {}
        self._logs: dict[int, Forward] = {}
        """By manifest number, what follows each checkpoint whose needs are known."""
        self._unconfirmed = Needs()
        """What the commits need that have raised since the last success, and may have landed all the same."""
        self._forwards: list[Forward] | None = None
        """Of the newest checkpoint, and of those commits. None until it is known."""

    def kept_beside(self, step: int) -> dict[int, int]:
        """The checkpoints that a commit of this step keeps. It reads what the commit must know of them."""
        assert self.steps is not None
        others = {other: number for other, number in self.steps.items() if other != step}
        while True:
            kept = dict(list(others.items())[max(len(others) - self.keep + 1, 0) :])
            if not (damage := self._read(kept.values())):
                return kept
            for other, number in kept.items():
                if number in damage:
                    log.warning("step %d is no longer kept: %s", other, damage[number])
                    del others[other]

    def commit(self, manifest: Manifest, *alongside: Callable[[], None]) -> Manifest:
        """Commit it as the newest checkpoint. Its `kept` must come from `kept_beside`.

        `alongside` starts once the manifest is durable, and shares a round trip with the check of the fence.
        """
        assert self._forwards is not None
        needs = Needs.of(manifest)
        try:
            manifest = self._log.commit(replace(manifest, time=self._clock.unix_time()))
            # The witness need not wait for the fence. If the number had been swept, a higher one outranks it.
            witness = spawn(self._witness, manifest.number)
            finish(spawn(self._log.check_fence), witness, *map(spawn, alongside))
        except BaseException as error:
            if self._log.may_have_landed(error):
                self._unconfirmed = Needs.union([self._unconfirmed, needs])
                self._forwards = [*self._forwards, manifest.forward]
            raise
        self._needs = {one: self._needs[one] for one in manifest.kept.values()} | {manifest.number: needs}
        self._logs = {one: self._logs[one] for one in manifest.kept.values()} | {
            manifest.number: manifest.forward
        }
        self.steps, self._unconfirmed, self._forwards = manifest.steps, Needs(), [manifest.forward]
        if cause := witness.result():
            log.warning(
                "step %d is saved, but a loss of its manifest would not show: %s", manifest.step, cause
            )
        return manifest

    def judge(self, in_use: Needs, marks: Mapping[str, float], state_mark: int) -> Judgement:
        """What may go, given what the writer itself still uses. Raises if a kept manifest cannot be read."""
        assert self.steps is not None
        kept = set(self.steps.values())
        if damage := self._read(kept):
            raise DamagedError(damage[min(damage)])
        assert self._forwards is not None
        needs = Needs.union([in_use, self._unconfirmed, *(self._needs[number] for number in kept)])
        earlier = {step for forward in self._forwards for step in forward.steps.earlier if step in self.steps}
        spared = [*self._forwards, *(self._logs[self.steps[step]] for step in earlier)]
        return Judgement(needs, self._log.epoch, marks, state_mark, max(kept, default=0), kept, spared)

    def _witness(self, number: int) -> str | None:
        """Why it could not be written, if so."""
        try:
            self._store.witness(number)
        except StorageError as error:
            return str(error)
        return None

    def _read(self, numbers: Iterable[int]) -> dict[int, str]:
        """Learn the needs of these manifests and what follows the newest, all at once. Returns the damage."""
        assert self.steps is not None
        unknown = set(numbers) - self._needs.keys()
        newest = {max(self.steps.values())} if self.steps and self._forwards is None else set()
        damage, forwards = {}, []

        def read(number: int) -> None:
            try:
                manifest = self._log.read(number)
            except DamagedError as error:
                damage[number] = str(error)
                return
            self._needs[number], self._logs[number] = Needs.of(manifest), manifest.forward
            if number in newest:  # Nothing can roll forward from one that is damaged.
                forwards.append(manifest.forward)

        map_at_once(read, unknown | newest)
        if self._forwards is None:
            self._forwards = forwards
        return {number: cause for number, cause in damage.items() if number in unknown}
