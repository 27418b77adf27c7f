"""Checking every byte that the kept checkpoints need.

Invariant: only bytes that are absent or wrong are damage. Storage that is down, and a newer format, raise.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import xxhash

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import codec
from rl_checkpoint.format.manifest import Manifest, StateFile
from rl_checkpoint.read.fetch import fetch
from rl_checkpoint.read.windows import calls_in
from rl_checkpoint.runtime.clock import looks
from rl_checkpoint.sinks.base import FolderSink
from rl_checkpoint.store import state
from rl_checkpoint.store.manifest_log import name_of
from rl_checkpoint.store.reader import MAX_OVERTAKINGS, Kept, View


@dataclass
class Finding:
    """What is wrong with one step."""

    step: int
    restores: bool = True
    """Whether `restore` returns, if perhaps without some tokens. It takes the manifest and the state."""
    files: dict[str, str] = field(default_factory=dict)
    calls: dict[str, str] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return not self.files and not self.calls


@dataclass
class Audit:
    steps: list[Finding]
    files: dict[str, str]
    """Every damaged file, the newest manifest included, and what is wrong with it."""
    replaced: list[int]
    """Steps that a running job swept before they had been read."""


def audit(view: View, step: int | None) -> Audit:
    states: dict[StateFile, str | None] = {}
    for _ in range(MAX_OVERTAKINGS):
        kept = view.kept()
        result = Audit([], {}, [])
        is_lost = kept.damage and step not in kept.steps
        if kept.damage and is_lost:
            result.files = _newest_damage(view, kept.damage)
        for one in [] if is_lost and step is not None else view.chosen(kept, step):
            finding = _check(view, kept, one, states)
            if finding.whole or view.is_kept(kept.steps[one]):
                result.steps.append(finding)
                result.files |= finding.files
            else:
                result.replaced.append(one)
        if result.steps or not result.replaced:
            return result
    raise view.overtaken()


def _newest_damage(view: View, error: str) -> dict[str, str]:
    found = re.match(rf"({re.escape(view.store.manifests.location)}/\d+): (.*)", error, re.DOTALL)
    return {found[1]: found[2]} if found else {view.store.manifests.location: error}


def _check(view: View, kept: Kept, step: int, states: dict[StateFile, str | None]) -> Finding:
    try:
        manifest = view.manifest(kept, step)
    except DamagedError as error:
        path = f"{view.store.manifests.location}/{name_of(kept.steps[step])}"
        return Finding(step, False, {path: str(error).removeprefix(f"{path}: ")})
    finding = _check_tokens(view, manifest)
    for entry, file in manifest.state.items():
        if file not in states:
            states[file] = _state_problem(view, file)
        if states[file]:
            finding.restores = False
            finding.files[f"{view.store.state.location}/{file.name}"] = f"state {entry!r} {states[file]}"
    return finding


def _check_tokens(view: View, manifest: Manifest) -> Finding:
    finding, folder, started = Finding(manifest.step), view.tokens_of(manifest), view.clock.now()
    for call in calls_in(folder, manifest.table, view.clock):
        if call.status == "damaged":
            finding.calls[call.call_id] = str(call.problem)
    # A call's problem names only the first bad batch of its chain.
    suspects = manifest.table.only(finding.calls)
    for key, digest in zip(suspects.keys, suspects.digests, strict=True):
        batch = fetch(FolderSink(folder), key, digest, view.clock, started)
        if isinstance(batch, str):
            finding.files[f"{folder.location}/{key}"] = batch.replace(f"batch {key}", "the batch", 1)
    return finding


def _state_problem(view: View, file: StateFile) -> str | None:
    """By checksum, a piece at a time: weights may be larger than this machine's memory."""
    for _ in looks(view.clock):
        checksum, front, rest = xxhash.xxh3_64(), b"", b""
        with suppress(KeyError):
            for piece in view.store.state.stream(file.name):
                front, rest = front + piece[: 8 - len(front)], rest + piece
                checksum.update(rest[:-8])
                rest = rest[-8:]
            if rest != checksum.intdigest().to_bytes(8, "little"):
                return "is damaged (its checksum does not match)"
            if int.from_bytes(front[4:], "little") > codec.FORMAT_VERSION:
                with suppress(DamagedError):
                    state.verified(view.store.state, file, view.clock)  # It raises, naming both versions.
            is_ours = checksum.intdigest() == file.digest
            return None if is_ours else "is damaged (it is not the file that was written)"
    return "is missing"
