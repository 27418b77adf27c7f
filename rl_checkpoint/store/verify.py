"""Checking every byte that the kept checkpoints need.

Invariant: only bytes that are absent or wrong are damage. Storage that is down, and a newer format, raise.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rl_checkpoint.format.manifest import Manifest, StateFile
from rl_checkpoint.read.damage import Damage, DamagedFileError
from rl_checkpoint.read.windows import calls_in
from rl_checkpoint.sinks.base import abilities_of
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import Kept, Reader, ReplacedError

_Also = Callable[[Manifest], Iterable[Damage]]
"""Checks the files that a step needs, and that only its writer knows of."""


@dataclass
class Finding:
    """What is wrong with one step."""

    step: int
    restores: bool = True
    """Whether `restore` returns, if perhaps without some tokens. For that it needs the manifest and state."""
    files: dict[str, str] = field(default_factory=dict)
    calls: dict[str, str] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return not self.files and not self.calls


@dataclass
class Verdict:
    """What is wrong with a store."""

    steps: list[Finding]
    files: dict[str, str]
    """Every damaged file, the newest manifest included, and what is wrong with it."""
    replaced: list[int]
    """Steps that a running job swept before they had been read."""


def verify_store(reader: Reader, step: int | None, also: _Also) -> Verdict:
    states: dict[StateFile, Damage | None] = {}

    def attempt(kept: Kept) -> Verdict:
        verdict = Verdict([], {}, [])
        if kept.error and step not in kept.steps:
            verdict.files = _described(kept.error.damage)
            if step is not None:
                return verdict
        for one in reader.chosen(kept, step):
            try:
                finding = _check(reader, kept, one, states, also)
                if not finding.whole:
                    reader.check_still_kept(kept.steps[one])
                verdict.steps.append(finding)
                verdict.files |= finding.files
            except ReplacedError:
                verdict.replaced.append(one)
        if verdict.replaced and not verdict.steps:
            raise ReplacedError
        return verdict

    return reader.retrying(attempt)


def _described(damage: Damage) -> dict[str, str]:
    return {damage.name: f"the {damage.kind} {damage.problem}"}


def _check(
    reader: Reader, kept: Kept, step: int, states: dict[StateFile, Damage | None], also: _Also
) -> Finding:
    try:
        manifest = reader.manifest(kept, step)
    except DamagedFileError as error:
        return Finding(step, False, _described(error.damage))
    finding = _check_tokens(reader, manifest)
    for entry, file in manifest.state.items():
        if file not in states:
            states[file] = state.damage_to(reader.store.state, file, reader.deadline.clock)
        if damage := states[file]:
            finding.restores = False
            finding.files[damage.name] = f"state {entry!r} {damage.problem}"
    for damage in also(manifest):
        finding.files |= _described(damage)
    return finding


def _check_tokens(reader: Reader, manifest: Manifest) -> Finding:
    finding, fetcher = Finding(manifest.step), reader.checked_tokens_of(manifest)
    for call in calls_in(fetcher, manifest.all_calls):
        if call.status == "damaged":
            finding.calls[call.call_id] = str(call.problem)
    # A call's problem names only the first bad batch of its chain, so check the others too.
    suspects, folder = manifest.all_calls.only(finding.calls), abilities_of(fetcher.sink).location
    for batch in fetcher.map(
        lambda wanted: fetcher.batch(*wanted), zip(suspects.keys, suspects.digests, strict=True)
    ):
        if isinstance(batch, Damage):
            finding.files |= _described(batch._replace(name=f"{folder}/{batch.name}"))
    return finding
