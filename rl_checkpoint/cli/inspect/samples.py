"""What the inspecting commands know of the finished samples that `generate` keeps outside checkpoints."""

import sys
from collections.abc import Mapping
from contextlib import suppress

from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.generate.identity import STATE_KEY, files_in
from rl_checkpoint.generate.samples import read_files
from rl_checkpoint.read.damage import Damage, DamagedFileError
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import Reader


def _sample_files(reader: Reader, manifest: Manifest) -> Mapping[str, int]:
    file = manifest.state.get(STATE_KEY)
    folder = reader.store.state
    clock = reader.deadline.clock
    with suppress(DamagedFileError):  # `verify` names a damaged state, and the calls can be read without it.
        # A state of version 1 is older than `samples/`.
        if file and state.version_of(folder, file, clock) > 1:
            return files_in(state.load(folder, {STATE_KEY: file}, clock))
    return {}


class SampleCheck:
    """Checks `generate`'s files of samples, oldest step first. Steps share most, and each is read once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._checked: Mapping[str, int] = {}
        self._damage: list[Damage] = []

    def damage_to(self, manifest: Manifest) -> list[Damage]:
        files = _sample_files(self._reader, manifest)
        if any(files.get(writer, 0) < count for writer, count in self._checked.items()):
            self._checked = {}
            self._damage = []
        results = read_files(self._reader.store.root, files, skip=self._checked)
        self._damage += (result for result in results if isinstance(result, Damage))
        self._checked = files
        return list(self._damage)


def warn_of_samples(reader: Reader, manifest: Manifest) -> None:
    """Says so if the checkpoint's calls are only a part of what its run has generated."""
    if _sample_files(reader, manifest):
        print(
            "rl-checkpoint: warning: this leaves out the finished samples that `generate` has moved to "
            "samples/. They are in its --out, or in OUT.partial until it is done",
            file=sys.stderr,
        )
