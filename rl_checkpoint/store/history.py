"""Choosing the checkpoint to restore, and saying what is left when it is damaged."""

from rl_checkpoint.errors import DamagedError, InvalidValueError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import Sink, list_keys
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import Log
from rl_checkpoint.store.state import verified


class History:
    def __init__(self, store: Store, log: Log, sink: Sink, clock: Clock) -> None:
        self._store, self._log, self._sink, self._clock = store, log, sink, clock

    def steps(self) -> dict[int, int]:
        """Step to manifest number, oldest first, of the checkpoints that can be restored."""
        try:
            newest = self._log.newest()
        except DamagedError:
            return self._survivors()
        return newest.steps if newest else {}

    def find(self, step: int | None) -> Manifest | None:
        """The newest checkpoint, or the newest of a step."""
        if step is None:
            return self._log.newest()
        steps = self.steps()
        if step not in steps:
            raise InvalidValueError(f"step {step} cannot be restored. {_offer(list(steps))}")
        return self._log.read(steps[step])

    def explained(self, error: DamagedError) -> DamagedError:
        """The same error, with the way out."""
        steps = self.steps()
        others = [
            step
            for step, number in self._survivors().items()
            if steps.get(step) == number and self._state_is_whole(number)
        ]
        return DamagedError(f"{error}. {_offer(others)}")

    def _state_is_whole(self, number: int) -> bool:
        try:
            for file in self._log.read(number).state.values():
                verified(self._store.state, file, self._clock)
        except DamagedError:
            return False
        return True

    def _survivors(self) -> dict[int, int]:
        """Without the newest manifest's word, a checkpoint counts if all its files are still there."""
        state, batches = set(self._store.state.names()), set(self._store.batches.keys())
        outside = set(list_keys(self._sink))
        steps: dict[int, int] = {}
        for manifest in self._log.intact():
            has_state = state.issuperset(file.name for file in manifest.state.values())
            if has_state and (outside if manifest.external else batches).issuperset(manifest.table.keys):
                steps.pop(manifest.step, None)
                steps[manifest.step] = manifest.number
        return steps


def _offer(steps: list[int]) -> str:
    if not steps:
        return "No step can still be restored"
    return f"Steps that can still be restored, with restore(step=...): {', '.join(map(str, steps))}"
