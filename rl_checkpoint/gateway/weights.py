"""The gateway's count of the weights that its upstreams hold.

Invariant: a version number names one set of weights, and is never given out again. `depths` has the versions
that led to the present weights. A token of any other version came from weights that are lost.
"""

import dataclasses
import re
from typing import Any, NamedTuple, Self


class SavedStep(NamedTuple):
    """The trainer's newest checkpoint. `checkpoint` is the trainer's own name for it, if it has one."""

    step: int
    checkpoint: str | None
    version: int


@dataclasses.dataclass(frozen=True)
class Weights:
    """It is stored as a part of the gateway's state, so its fields' names are fixed."""

    version: int = 0
    depths: dict[int, int] = dataclasses.field(default_factory=lambda: {0: 0})
    """For each version, how many updates lie between the first weights and it."""
    base_version: int = 0
    """The version of the last update of the base model, or 0 if there was none."""
    adapters: dict[str, int] = dataclasses.field(default_factory=dict)
    """The version at which each LoRA adapter was loaded."""
    was_updated: bool = False
    label: str | None = None
    """The name that the trainer last gave the weights on the servers."""
    saved: SavedStep | None = None
    adapter_suffix: str | None = None

    @property
    def depth(self) -> int:
        return self.depths[self.version]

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
        return dataclasses.replace(self, version=version, depths=self.depths | {version: self.depth})

    def updated(self, keep: int) -> Self:
        """The next weights. It forgets versions that are more than `keep` updates before the saved ones."""
        since = self.depths.get(self.saved.version, self.depth) if self.saved else self.depth
        depths = {version: depth for version, depth in self.depths.items() if depth >= since - keep}
        depths[self.version + 1] = self.depth + 1
        return dataclasses.replace(self, version=self.version + 1, depths=depths, was_updated=True)

    def gone_back(self, step: int, checkpoint: str | None) -> Self:
        """The weights of a restored checkpoint. Unless that is the saved one, no earlier version stands."""
        last = self.saved.version if self.saved and self.saved[:2] == (step, checkpoint) else -1
        depths = {version: depth for version, depth in self.depths.items() if version <= last}
        version = self.version + 1
        return dataclasses.replace(
            self,
            version=version,
            depths=depths | {version: depths.get(last, 0)},
            adapters={},
            saved=SavedStep(step, checkpoint, version),
        )

    def to_stored(self) -> dict[str, Any]:
        return vars(self) | {"depths": list(self.depths.items())}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        saved = stored["saved"] and SavedStep(*stored["saved"])
        return dataclasses.replace(cls(**stored), depths=dict(stored["depths"]), saved=saved)


class View(NamedTuple):
    """What the replicas are told. A view replaces only one with a lower `serial`."""

    serial: int
    salt: bytes
    """The store's secret for its hashes, since credentials go into them."""
    weights: Weights
    reachable: tuple[str, ...]
    serving: tuple[str, ...]
    """The upstreams that are reachable, and known to hold `weights`."""
    is_updating: bool
