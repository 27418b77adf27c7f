"""Numbers for the weights that a set of servers has held.

Invariant: for each model name, a version number names one set of weights, and is never given out again.
`depths` has the versions that led to the present weights. A token of any other is of weights that are lost.
"""

import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self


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

    @property
    def depth(self) -> int:
        return self.depths[self.version]

    @property
    def has_first_base(self) -> bool:
        """Whether the base model is what the servers start with, so that at most adapters are trained."""
        return self.base_version == self.first_version

    def version_of(self, model: str | None) -> int:
        """A request that names an adapter is served by that adapter, even after newer ones are loaded."""
        return max(self.adapters.get(model or "", self.version), self.base_version)

    def age(self, version: int) -> int:
        """How many updates have passed since."""
        return self.depth - self.depths.get(version, 0)

    def without_suffix(self, model: str | None) -> str | None:
        return re.sub(f"(?:{self.adapter_suffix})$", "", model) if model and self.adapter_suffix else model

    def renumbered(self, version: int) -> Self:
        """The same weights under a new number."""
        return replace(self, version=version, depths=self.depths | {version: self.depth})

    def updated(self, keep: int) -> Self:
        """The next weights. It forgets versions that are more than `keep` updates before the saved ones."""
        since = self.depths.get(self.saved.version, self.depth) if self.saved else self.depth
        depths = {version: depth for version, depth in self.depths.items() if depth >= since - keep}
        depths[self.version + 1] = self.depth + 1
        return replace(self, version=self.version + 1, depths=depths, was_updated=True)

    def replaced(self) -> Self:
        """Weights that did not come from the present ones, as far as we know."""
        version = self.version + 1
        depths = {version: self.depth + 1}
        return replace(
            self, version=version, depths=depths, base_version=version, first_version=version, saved=None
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
            self,
            version=version,
            depths=depths | {version: depths.get(last, 0)},
            adapters=self.adapters | restored,
            saved=SavedStep(step, checkpoint, version),
        )

    def to_stored(self) -> dict[str, Any]:
        return vars(self) | {"depths": list(self.depths.items()), "saved": self.saved and list(self.saved)}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        known = {entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored}
        saved = stored["saved"] and SavedStep(*stored["saved"])
        return replace(cls(**known), depths=dict(stored["depths"]), saved=saved)
