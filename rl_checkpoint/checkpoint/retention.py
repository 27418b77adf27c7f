"""Which checkpoints are kept, and deleting what none needs.

Invariant: a file is deleted only after a commit, with the fence seen intact, whose manifest does not
keep it. A later writer starts from that manifest, and all its own files carry a later epoch. So a
sweep may stall for any time, and still deletes nothing that anyone needs.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from rl_checkpoint.checkpoint.incarnations import Roster
from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.runtime.threads import in_thread, result_of
from rl_checkpoint.sinks.base import Sink
from rl_checkpoint.store import state
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import WritableLog
from rl_checkpoint.store.sweep import delete_garbage

log = logging.getLogger("rl_checkpoint")


class Needs(NamedTuple):
    batches: frozenset[str]
    state: frozenset[str]

    @classmethod
    def of(cls, manifest: Manifest) -> "Needs":
        return cls(frozenset(manifest.table.keys), frozenset(file.name for file in manifest.state.values()))


class Garbage(NamedTuple):
    """Tests of a manifest's number, a state file's name and a batch's key."""

    manifest: Callable[[int], bool]
    state: Callable[[str], bool]
    batch: Callable[[str], bool]


def garbage_after(
    newest: Manifest,
    needs: Iterable[Needs],
    run_ids: Collection[str],
    last_epoch: int,
    is_spare: Callable[[keys.Key, str], bool],
) -> Garbage:
    """What no kept checkpoint needs, of state up to `last_epoch` and of batches that no capture needs."""
    kept = set(newest.steps.values())
    batches, files = (frozenset[str]().union(*names) for names in zip(*needs, strict=True))

    def is_batch(name: str) -> bool:
        key = None if name in batches else keys.parse(name)
        return key is not None and key.run in run_ids and is_spare(key, name)

    return Garbage(
        # The number before the newest stays, so that a reader who cannot see the newest yet is next to it.
        lambda number: number < newest.number - 1 and number not in kept,
        lambda name: name not in files and 0 < (state.epoch_of(name) or 0) <= last_epoch,
        is_batch,
    )


class Retention:
    def __init__(self, store: Store, writable_log: WritableLog, sinks: list[Sink], keep: int) -> None:
        self._store, self._log, self._sinks, self._keep = store, writable_log, sinks, keep
        self._run_ids = store.run_ids()
        self._needs: dict[int, Needs] = {}
        self._sweeps: dict[int, Future[list[str]]] = {}

    def kept_beside(self, step: int, steps: dict[int, int]) -> dict[int, int]:
        """Which of `steps` stay when `step` is saved. Call it before the commit: it reads their manifests."""
        kept: list[tuple[int, int]] = []
        for other, number in reversed(steps.items()):
            if other != step and len(kept) < self._keep - 1:
                try:
                    self._needs[number] = self._needs.get(number) or Needs.of(self._log.read(number))
                    kept.append((other, number))
                except DamagedError as error:
                    log.warning("step %d is no longer kept: %s", other, error)
        return dict(reversed(kept))

    def committed(self, newest: Manifest) -> None:
        self._needs = {number: self._needs[number] for number in newest.kept.values()}
        self._needs[newest.number] = Needs.of(newest)

    def sweep(self, newest: Manifest, roster: Roster, patience: float) -> None:
        """The sweep of a sink that outlasts `patience` goes on in the background."""
        garbage = garbage_after(newest, self._needs.values(), self._run_ids, self._log.epoch, roster.spare())
        self._log.delete(garbage.manifest)
        self._store.state.delete(filter(garbage.state, self._store.state.names()))
        self._store.state.discard_partial(garbage.state)
        for at, sink in enumerate(self._sinks):
            if at not in self._sweeps or self._sweeps[at].done():
                self._sweeps[at] = in_thread(delete_garbage, sink, garbage.batch)
                result_of(self._sweeps[at], patience)
