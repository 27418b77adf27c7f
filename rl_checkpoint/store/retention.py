"""A writer's commits: which checkpoints each one keeps, and what may be swept afterwards.

Invariant: all that a manifest names is durable before it is committed, and stays for as long as that
manifest is kept, or may turn out to be the newest.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format.forward import Forward
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.runtime.clock import Clock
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
        self._unconfirmed = Needs()
        """What the commits need that have raised since the last success, and may have landed all the same."""
        self._forwards: list[Forward] | None = None
        """Of the newest checkpoint, and of those commits. None until it is known."""

    def commit(self, manifest: Manifest) -> Manifest:
        """Commit it as the newest checkpoint. `steps` must be known."""
        assert self.steps is not None
        kept: list[tuple[int, int]] = []
        for step, number in reversed(self.steps.items()):
            if step != manifest.step and len(kept) < self.keep - 1:
                try:
                    self._needs_of(number)
                    kept.append((step, number))
                except DamagedError as error:
                    log.warning("step %d is no longer kept: %s", step, error)
        needs, forwards = Needs.of(manifest), self._newest_forwards()
        try:
            manifest = self._log.commit(
                replace(manifest, kept=dict(reversed(kept)), time=self._clock.unix_time())
            )
        except BaseException as error:
            if self._log.may_have_landed(error):
                self._unconfirmed = Needs.union([self._unconfirmed, needs])
                self._forwards = [*forwards, manifest.forward]
            raise
        self._needs = {number: self._needs[number] for _, number in kept} | {manifest.number: needs}
        self.steps, self._unconfirmed, self._forwards = manifest.steps, Needs(), [manifest.forward]
        try:
            self._store.witness(manifest.number)
        except StorageError as error:
            log.warning(
                "step %d is saved, but a loss of its manifest would not show: %s", manifest.step, error
            )
        return manifest

    def judge(self, in_use: Needs, marks: Mapping[str, float], state_mark: int) -> Judgement:
        """What may go, given what the writer itself still uses. Raises if a kept manifest cannot be read."""
        assert self.steps is not None
        kept = set(self.steps.values())
        needs = Needs.union([in_use, self._unconfirmed, *map(self._needs_of, kept)])
        return Judgement(
            needs, self._log.epoch, marks, state_mark, max(kept, default=0), kept, self._newest_forwards()
        )

    def _newest_forwards(self) -> list[Forward]:
        if self._forwards is None:
            try:
                self._forwards = [self._log.read(max(self.steps.values())).forward] if self.steps else []
            except DamagedError:  # Nothing can roll forward from it.
                self._forwards = []
        return self._forwards

    def _needs_of(self, number: int) -> Needs:
        if number not in self._needs:
            self._needs[number] = Needs.of(self._log.read(number))
        return self._needs[number]
