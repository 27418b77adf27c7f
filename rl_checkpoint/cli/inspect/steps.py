"""Reads one step of a store for `show`, `export` and `verify`, with all that a restart would get from it.

That is more than the step's save holds. Tokens that were written after the save *roll forward* into it. The
tokens of later steps whose weights were never saved are kept so that a restarted trainer can *catch up*. And
`generate` keeps its finished samples in files outside its checkpoints.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from rl_checkpoint.checkpoint.load import LoadedCheckpoint, RestoreOptions, load
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import SAVED, ReceiptTable
from rl_checkpoint.generate.identity import STATE_KEY, sample_file_counts
from rl_checkpoint.generate.samples import read_files
from rl_checkpoint.read import chains
from rl_checkpoint.read.fetch import Damage, DamagedFileError
from rl_checkpoint.sinks.base import abilities_of
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import StoreReader

T = TypeVar("T")


def read_step(reader: StoreReader, step: int | None, read: Callable[[Manifest], T]) -> T:
    """Returns `read(manifest)` for a step, by default the newest. Raises if the store has no checkpoint.

    `read` is called again if a running job deletes the checkpoint while it is being read.
    """
    found = reader.read_step(step, read)
    if found is None:
        raise InvalidValueError(f"{reader.store.location} has no checkpoint yet")
    return found


def _load_as_restart(reader: StoreReader, manifest: Manifest) -> LoadedCheckpoint | None:
    """Searches for later tokens as a restart does. Returns None if there can be none, or none in reach."""
    if not manifest.forward.rolls or (manifest.external and reader.outside is None):
        return None
    return load(reader, manifest, RestoreOptions(manifest.step))


def as_restored(reader: StoreReader, manifest: Manifest) -> Manifest:
    """Returns the manifest with every call that rolls forward, or that the same job would catch up with."""
    if (loaded := _load_as_restart(reader, manifest)) is None:
        return manifest
    if loaded.damage:  # The batches may only be missing because a running job has saved again since.
        reader.check_still_kept(manifest.number)
    saved = manifest.table
    calls = loaded.all_calls
    changed_rows = [
        row
        for row, call_id in enumerate(calls.call_ids)
        if call_id not in saved.rows or calls.last_key(row) != saved.last_key(saved.rows[call_id])
    ]
    newer = calls.take(changed_rows)
    newer.reasons[:] = SAVED
    return replace(manifest, table=saved.overlaid(newer))


def damage_after(reader: StoreReader, manifest: Manifest) -> list[Damage]:
    """Returns the damage in the batches that a restart would roll forward from, or catch up with."""
    if (loaded := _load_as_restart(reader, manifest)) is None or loaded.why_not_rolled:
        return []
    fetcher = reader.sink_of(manifest)
    lost = ReceiptTable.join([entry.calls for entry in manifest.forward.steps.entries])
    batches = fetcher.map(lambda wanted: fetcher.batch(*wanted), zip(lost.keys, lost.digests, strict=True))
    found = [batch for batch in batches if isinstance(batch, Damage)]
    found += [batch for key in loaded.damage if isinstance(batch := chains.load(fetcher, key), Damage)]
    return [damage._replace(name=f"{abilities_of(fetcher.sink).location}/{damage.name}") for damage in found]


def _sample_files(reader: StoreReader, manifest: Manifest) -> Mapping[str, int]:
    """Returns the counts of `generate`'s files of samples. A checkpoint of any other job has none."""
    file = manifest.state.get(STATE_KEY)
    folder = reader.store.state
    clock = reader.deadline.clock
    with suppress(DamagedFileError):  # `verify` names a damaged state, and the calls can be read without it.
        # A state of format version 1 was written before `samples/` existed, so it names no such file.
        if file and state.version_of(folder, file, clock) > 1:
            return sample_file_counts(state.load(folder, {STATE_KEY: file}, clock))
    return {}


class SampleFileChecker:
    """Checks `generate`'s files of samples. Steps share most files, so each is read only once."""

    def __init__(self, reader: StoreReader) -> None:
        self._reader = reader
        self._checked: Mapping[str, int] = {}
        self._damage: list[Damage] = []

    def damage_to(self, manifest: Manifest) -> list[Damage]:
        """Returns the damage in the files that this step names. Call it for the oldest step first."""
        files = _sample_files(self._reader, manifest)
        if any(files.get(writer, 0) < count for writer, count in self._checked.items()):
            # This step lacks files of the one before, so the earlier results do not apply.
            self._checked = {}
            self._damage = []
        results = read_files(self._reader.store.root, files, skip=self._checked)
        self._damage += (result for result in results if isinstance(result, Damage))
        self._checked = files
        return list(self._damage)


def warn_of_samples(reader: StoreReader, manifest: Manifest) -> None:
    """Prints a warning if the checkpoint's calls are only a part of what its run has generated."""
    if _sample_files(reader, manifest):
        print(
            "rl-checkpoint: warning: this leaves out the finished samples that `generate` has moved to "
            "samples/. They are in its --out, or in OUT.partial until it is done",
            file=sys.stderr,
        )
