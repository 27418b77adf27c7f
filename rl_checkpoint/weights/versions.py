"""Numbers the sets of weights that the servers have held, and remembers which of them led to which.

The `Tracker` keeps the current `Versions`, which says whether the weights that drew a stored token have led
to the present ones, and how stale that token is.

A version is not a training step. If a trainer saves at version 3, serves 4 and 5, dies and restores its
checkpoint, the restored weights get version 6. Versions 4 and 5 are then *lost*: they did not lead to the
present weights. They are *pending* while the trainer may still train its way back to them, and *matched* to a
new version once it has.

Invariant: for each model name, a version number names one set of weights and is never given out again. A
stored token carries only that number, so a reused one would pass it off as a token of other weights.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

from rl_checkpoint.errors import InvalidValueError

_TRL_ADAPTER = re.compile(r"trl-policy-v\d+")
"""The names that TRL gives to its LoRA adapter. TRL counts from 1 again in each process."""


@lru_cache(maxsize=16)
def suffix_pattern(suffix: str) -> Any:
    """Compiles the user's pattern for the end of an adapter's name. Raises `InvalidValueError` if it is bad.

    Users choose both the pattern and the names, so it is matched by RE2, which always takes linear time.
    """
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        re2.compile(suffix, options)
        return re2.compile(f"(?:{suffix})$", options)
    except (re2.error, UnicodeError) as error:
        raise InvalidValueError(
            f"the adapter suffix must be a regular expression in RE2's syntax: {error}"
        ) from None


class SavedStep(NamedTuple):
    """A checkpoint that the trainer has reported, with the newest version that led to its weights."""

    step: int
    checkpoint: str | None
    """The trainer's own name for the checkpoint, if it gave one."""
    version: int

    def is_checkpoint(self, step: int, checkpoint: str | None) -> bool:
        """Whether this is the checkpoint of that step and name."""
        return self.step == step and self.checkpoint == checkpoint


@dataclass(frozen=True)
class Versions:
    """The history of the weights. The gateway stores it by field name, so the fields cannot be renamed."""

    version: int = 0
    """The newest version."""
    depths: dict[int, int] = field(default_factory=lambda: {0: 0})
    """The versions that led to the present weights. Each has its *depth*: how many updates came before it."""
    base_version: int = 0
    """The version of the last update of the base model, or 0 if there was none."""
    adapters: dict[str, int] = field(default_factory=dict)
    """The version at which each LoRA adapter was loaded."""
    first_version: int = 0
    """Tokens of earlier versions are of another model, so no call may be continued from them."""
    was_updated: bool = False
    """Whether there has been an update. If so, a server that restarts comes back with outdated weights."""
    saved: SavedStep | None = None
    """The trainer's newest checkpoint."""
    adapter_suffix: str | None = None
    """A regular expression for the version suffix of an adapter's name, such as the "-v7" of "policy-v7"."""
    saved_before: SavedStep | None = None
    """The checkpoint before `saved`, from which a trainer that reports its steps can catch up too."""
    pending: list[int] = field(default_factory=list)
    """Versions of lost weights that the trainer may yet rebuild."""
    matched: dict[int, int] = field(default_factory=dict)
    """For each version of lost weights that the trainer has rebuilt, the version that they have now."""

    @property
    def depth(self) -> int:
        """How many updates have led to the present weights."""
        return self.depths[self.version]

    @property
    def has_initial_base(self) -> bool:
        """Whether the base model is still what the servers start with, so at most adapters are trained."""
        return self.base_version == self.first_version

    @property
    def saved_depth(self) -> int:
        """The depth of the oldest checkpoint that the trainer can restore without losing its tokens."""
        saved = self.saved_before or self.saved
        return self.depths.get(saved.version, self.depth) if saved else self.depth

    @property
    def newest_adapter(self) -> str:
        """The name of the adapter that was loaded at the newest version, or "" if none was."""
        return next((name for name, version in self.adapters.items() if version == self.version), "")

    @property
    def usable(self) -> set[int]:
        """The versions whose tokens can be used, now or after a catch-up."""
        return {*self.depths, *self.matched, *self.pending}

    def current_number(self, version: int) -> int:
        """The number that those weights have now. It differs only if they were lost and rebuilt."""
        return self.matched.get(version, version)

    def led_to_present(self, version: int) -> bool:
        """Whether the weights of `version` are the present ones, or were trained into them."""
        return self.current_number(version) in self.depths

    def version_of(self, model: str | None) -> int:
        """The version that serves a request for `model`. An adapter keeps its own when newer ones load."""
        return max(self.adapters.get(model or "", self.version), self.base_version)

    def age(self, version: int) -> int:
        """How many updates have passed since `version`. A pending one lies ahead, so its age is 0."""
        if version in self.pending:
            return 0
        return self.depth - self.depths.get(self.current_number(version), 0)

    def without_suffix(self, model: str | None) -> str | None:
        """The part of an adapter's name that all its versions share, such as "policy" of "policy-v7"."""
        if model and self.adapter_suffix:
            found = suffix_pattern(self.adapter_suffix).search(model)
            return model[: found.start()] if found else model
        return model.rpartition("-")[0] if model and _TRL_ADAPTER.fullmatch(model) else model

    def model_to_continue_on(self, model: str | None, since: int) -> str | None:
        """The model that can continue a call for `model` whose newest token is of version `since`.

        That is `model` itself, unless it is an adapter that was unloaded or is older than that token. It is
        then the newest adapter whose name differs only in the suffix.
        """
        if model in self.adapters and self.version_of(model) >= since:
            return model
        family = [name for name in self.adapters if self.without_suffix(name) == self.without_suffix(model)]
        return max(family, key=self.version_of, default=model)

    def renumbered(self, version: int) -> Self:
        """The history in which the present weights also have a new number, as after a gateway's restart."""
        return replace(self, version=version, depths=self.depths | {version: self.depth})

    def after_update(self, keep: int) -> Self:
        """The history after an update. It forgets versions whose depth is below `saved_depth - keep`."""
        oldest_depth = self.saved_depth - keep
        depths = {version: depth for version, depth in self.depths.items() if depth >= oldest_depth}
        depths[self.version + 1] = self.depth + 1
        return replace(self._with_depths(depths), version=self.version + 1, was_updated=True)

    def after_rebuild(self, lost: Collection[int], version: int) -> Self:
        """The history once the weights of `version` have turned out to be those of the pending `lost`."""
        pending = [old for old in self.pending if old not in lost]
        return replace(self, pending=pending, matched=self.matched | dict.fromkeys(lost, version))

    def after_new_model(self) -> Self:
        """The history once the servers hold weights that, as far as we know, did not come from ours."""
        version = self.version + 1
        return replace(
            self._with_depths({version: self.depth + 1}),
            version=version,
            base_version=version,
            first_version=version,
            saved=None,
            saved_before=None,
        )

    def after_restore(self, step: int, checkpoint: str | None) -> Self:
        """The history once the trainer has restored a checkpoint, whose weights get a new version.

        If that is the checkpoint in `saved`, the versions after it are lost. If it is any other, all are. A
        trainer of adapters has just loaded the restored one, so the newest adapter gets the new version.
        """
        last_kept = self.saved.version if self.saved and self.saved.is_checkpoint(step, checkpoint) else -1
        depths = {version: depth for version, depth in self.depths.items() if version <= last_kept}
        version = self.version + 1
        newest = max(map(self.version_of, self.adapters), default=None)
        restored_adapters = {name: version for name in self.adapters if self.version_of(name) == newest}
        return replace(
            self._with_depths(depths | {version: depths.get(last_kept, 0)}),
            version=version,
            adapters=self.adapters | restored_adapters,
            saved=SavedStep(step, checkpoint, version),
            saved_before=None,
        )

    def _with_depths(self, depths: dict[int, int]) -> Self:
        """Replaces `depths`, and forgets each match to a version that is no longer among them."""
        matched = {old: new for old, new in self.matched.items() if new in depths}
        return replace(self, depths=depths, matched=matched)

    def to_stored(self) -> dict[str, Any]:
        """The history as plain data, for the gateway's state."""
        return vars(self) | {
            "depths": list(self.depths.items()),
            "matched": list(self.matched.items()),
            "saved": self.saved and list(self.saved),
            "saved_before": self.saved_before and list(self.saved_before),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Reads what `to_stored` gave. A field that an earlier release did not store gets its default."""
        known = {entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored}
        known |= {name: dict(known.get(name, ())) for name in ("depths", "matched")}
        known |= {name: SavedStep(*known[name]) for name in ("saved", "saved_before") if known.get(name)}
        return cls(**known)
