"""Numbers for the weights that a set of servers has held.

Invariant: for each model name, a version number names one set of weights, and is never given out again.
`depths` has the versions that led to the present weights. A token of any other is of weights that are lost,
unless the trainer has rebuilt them since, as `matched` says.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

from rl_checkpoint.errors import InvalidValueError

_TRL_ADAPTER = re.compile(r"trl-policy-v\d+")
"""The names that TRL gives to its adapter. It counts from 1 in each process."""


@lru_cache(maxsize=16)
def suffix_pattern(suffix: str) -> Any:
    """Users choose both the suffix and the names, so it is matched by RE2, which takes linear time."""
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
    """The trainer's newest checkpoint. `checkpoint` is the trainer's own name for it, if it has one."""

    step: int
    checkpoint: str | None
    version: int


@dataclass(frozen=True)
class Versions:
    """It is stored as a part of the gateway's state, so its fields' names are fixed."""

    version: int = 0
    """The newest."""
    depths: dict[int, int] = field(default_factory=lambda: {0: 0})
    """For each version, how many updates lie between the first weights and it."""
    base_version: int = 0
    """The version of the last update of the base model, or 0 if there was none."""
    adapters: dict[str, int] = field(default_factory=dict)
    """The version at which each LoRA adapter was loaded."""
    first_version: int = 0
    """Tokens of earlier versions are of another model, so no call may go on from them."""
    was_updated: bool = False
    """Whether a server that restarts comes back with other weights than the present ones."""
    saved: SavedStep | None = None
    adapter_suffix: str | None = None
    saved_before: SavedStep | None = None
    """The checkpoint before `saved`, from which a trainer that reports its steps can catch up too."""
    pending: list[int] = field(default_factory=list)
    """Versions of lost weights that the trainer may yet rebuild."""
    matched: dict[int, int] = field(default_factory=dict)
    """For each version of lost weights that the trainer has rebuilt, the number that they have now."""

    @property
    def depth(self) -> int:
        return self.depths[self.version]

    @property
    def has_first_base(self) -> bool:
        """Whether the base model is what the servers start with, so that at most adapters are trained."""
        return self.base_version == self.first_version

    @property
    def saved_depth(self) -> int:
        """That of the oldest checkpoint to which a restore can go back with its tokens."""
        saved = self.saved_before or self.saved
        return self.depths.get(saved.version, self.depth) if saved else self.depth

    @property
    def newest_adapter(self) -> str:
        """The adapter that the newest version has brought. It is empty if that was none."""
        return next((name for name, version in self.adapters.items() if version == self.version), "")

    @property
    def kept(self) -> set[int]:
        """The versions whose tokens can be used, now or later."""
        return {*self.depths, *self.matched, *self.pending}

    def now(self, version: int) -> int:
        return self.matched.get(version, version)

    def stands(self, version: int) -> bool:
        """Whether those weights led to the present ones."""
        return self.now(version) in self.depths

    def version_of(self, model: str | None) -> int:
        """A request that names an adapter is served by that adapter, even after newer ones are loaded."""
        return max(self.adapters.get(model or "", self.version), self.base_version)

    def age(self, version: int) -> int:
        """How many updates have passed since."""
        return 0 if version in self.pending else self.depth - self.depths.get(self.now(version), 0)

    def without_suffix(self, model: str | None) -> str | None:
        if model and self.adapter_suffix:
            found = suffix_pattern(self.adapter_suffix).search(model)
            return model[: found.start()] if found else model
        return model.rpartition("-")[0] if model and _TRL_ADAPTER.fullmatch(model) else model

    def successor(self, model: str | None, since: int) -> str | None:
        """The newest adapter of this one's name, if this one is gone, or older than version `since`."""
        if model in self.adapters and self.version_of(model) >= since:
            return model
        family = [name for name in self.adapters if self.without_suffix(name) == self.without_suffix(model)]
        return max(family, key=self.version_of, default=model)

    def renumbered(self, version: int) -> Self:
        """The same weights under a new number."""
        return replace(self, version=version, depths=self.depths | {version: self.depth})

    def updated(self, keep: int) -> Self:
        """The next weights. It forgets versions that are more than `keep` updates before the saved ones."""
        since = self.saved_depth - keep
        depths = {version: depth for version, depth in self.depths.items() if depth >= since}
        depths[self.version + 1] = self.depth + 1
        return replace(self._with(depths), version=self.version + 1, was_updated=True)

    def _with(self, depths: dict[int, int]) -> Self:
        matched = {old: new for old, new in self.matched.items() if new in depths}
        return replace(self, depths=depths, matched=matched)

    def rebuilt(self, lost: Collection[int], version: int) -> Self:
        """The weights of `version` are those of these pending versions."""
        pending = [old for old in self.pending if old not in lost]
        return replace(self, pending=pending, matched=self.matched | dict.fromkeys(lost, version))

    def replaced(self) -> Self:
        """Weights that did not come from the present ones, as far as we know."""
        version = self.version + 1
        depths = {version: self.depth + 1}
        return replace(
            self._with(depths),
            version=version,
            base_version=version,
            first_version=version,
            saved=None,
            saved_before=None,
        )

    def gone_back(self, step: int, checkpoint: str | None) -> Self:
        """The weights of a restored checkpoint. Unless that is the saved one, no earlier version stands.

        If adapters are trained, the restored one is the last that was loaded.
        """
        last = self.saved.version if self.saved and self.saved[:2] == (step, checkpoint) else -1
        depths = {version: depth for version, depth in self.depths.items() if version <= last}
        version = self.version + 1
        newest = max(map(self.version_of, self.adapters), default=None)
        restored = {name: version for name in self.adapters if self.version_of(name) == newest}
        return replace(
            self._with(depths | {version: depths.get(last, 0)}),
            version=version,
            adapters=self.adapters | restored,
            saved=SavedStep(step, checkpoint, version),
            saved_before=None,
        )

    def to_stored(self) -> dict[str, Any]:
        return vars(self) | {
            "depths": list(self.depths.items()),
            "matched": list(self.matched.items()),
            "saved": self.saved and list(self.saved),
            "saved_before": self.saved_before and list(self.saved_before),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        known = {entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored}
        known |= {name: dict(known.get(name, ())) for name in ("depths", "matched")}
        known |= {name: SavedStep(*known[name]) for name in ("saved", "saved_before") if known.get(name)}
        return cls(**known)
