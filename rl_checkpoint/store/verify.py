"""Reads and checks every byte that a store's kept checkpoints need, for the `verify` command.

Invariant: only bytes that are missing or wrong are reported as damage. Storage that is down, and a newer
format, raise an error instead, since the data may be intact.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rl_checkpoint.format.manifest import Manifest, StateFile
from rl_checkpoint.read.fetch import Damage, DamagedFileError
from rl_checkpoint.read.prefixes import calls_in
from rl_checkpoint.sinks.base import abilities_of
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import KeptSteps, ReplacedError, StoreReader

_ExtraCheck = Callable[[Manifest], Iterable[Damage]]
"""Checks further files that a step needs and its manifest does not list, such as `generate`'s samples."""


@dataclass
class StepVerdict:
    """What is wrong with one step, if anything."""

    step: int
    restores: bool = True
    """Whether `restore` would return, if perhaps without some tokens. It needs the manifest and the state."""
    files: dict[str, str] = field(default_factory=dict)
    """What is wrong with each damaged file, by its path."""
    calls: dict[str, str] = field(default_factory=dict)
    """What is wrong with each damaged call, by its id."""

    @property
    def whole(self) -> bool:
        return not self.files and not self.calls


@dataclass
class StoreVerdict:
    """What is wrong with a store, if anything."""

    steps: list[StepVerdict]
    files: dict[str, str]
    """Every damaged file, the newest manifest included, and what is wrong with it."""
    replaced: list[int]
    """The steps that a running job deleted before they had been checked."""


def verify_store(reader: StoreReader, step: int | None, extra_check: _ExtraCheck) -> StoreVerdict:
    """Checks one step, or for None every kept step. Raises if the given step is not kept."""
    # Steps can share a state file, which is then read only once.
    states: dict[StateFile, Damage | None] = {}

    def attempt(kept: KeptSteps) -> StoreVerdict:
        verdict = StoreVerdict([], {}, [])
        if kept.error and step not in kept.steps:
            verdict.files = _describe(kept.error.damage)
            if step is not None:
                return verdict
        for checked_step in reader.chosen(kept, step):
            try:
                result = _check_step(reader, kept, checked_step, states, extra_check)
                if not result.whole:
                    reader.check_still_kept(kept.steps[checked_step])
                verdict.steps.append(result)
                verdict.files |= result.files
            except ReplacedError:
                verdict.replaced.append(checked_step)
        if verdict.replaced and not verdict.steps:
            raise ReplacedError
        return verdict

    return reader.retrying(attempt)


def _describe(damage: Damage) -> dict[str, str]:
    return {damage.name: f"the {damage.kind} {damage.problem}"}


def _check_step(
    reader: StoreReader,
    kept: KeptSteps,
    step: int,
    states: dict[StateFile, Damage | None],
    extra_check: _ExtraCheck,
) -> StepVerdict:
    try:
        manifest = reader.manifest(kept, step)
    except DamagedFileError as error:
        return StepVerdict(step, False, _describe(error.damage))
    result = _check_tokens(reader, manifest)
    for entry, file in manifest.state.items():
        if file not in states:
            states[file] = state.damage_to(reader.store.state, file, reader.deadline.clock)
        if damage := states[file]:
            result.restores = False
            result.files[damage.name] = f"state {entry!r} {damage.problem}"
    for damage in extra_check(manifest):
        result.files |= _describe(damage)
    return result


def _check_tokens(reader: StoreReader, manifest: Manifest) -> StepVerdict:
    result = StepVerdict(manifest.step)
    fetcher = reader.checked_tokens_of(manifest)
    for call in calls_in(fetcher, manifest.all_calls):
        if call.status == "damaged":
            result.calls[call.call_id] = str(call.problem)
    # A call's problem names only the first bad batch of its chain, so the rest of the chain is checked too.
    damaged_calls = manifest.all_calls.only(result.calls)
    folder = abilities_of(fetcher.sink).location
    for batch in fetcher.map(
        lambda wanted: fetcher.batch(*wanted), zip(damaged_calls.keys, damaged_calls.digests, strict=True)
    ):
        if isinstance(batch, Damage):
            result.files |= _describe(batch._replace(name=f"{folder}/{batch.name}"))
    return result
