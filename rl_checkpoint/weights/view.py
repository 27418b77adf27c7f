"""What is known of each server at one moment, and so which of them may take a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_checkpoint.weights.versions import Versions

BASE_MODEL = ""
"""Stands for the base model where adapters go by their names."""

AGREES = "compared"
RESTARTED = "it has restarted, or may have, since its weights were updated"
NOT_UPDATED = "it has missed a weight update, or the update failed on it"
JOINED_LATE = "it has joined after the weights were updated"
OTHER_CHECKPOINT = "it has come back with another checkpoint"
OTHER_FINGERPRINT = "its weights give other log-probs than those of the stored tokens or of the other servers"
STORED = (
    "version",
    "base_version",
    "started",
    "label",
    "first_label",
    "path",
    "adapters",
    "problem",
    "was_seen",
    "is_confirmed",
    "has_joined",
    "is_draining",
    "missed_adapters",
    "updates_pass_us",
)
"""The fields of a `Server` that the gateway stores."""


@dataclass
class Server:
    """One server. Its dicts are replaced, and never changed, so that a shallow copy is a snapshot."""

    version: int
    base_version: int
    """These two lag behind the newest while an update that goes around us has not reached it."""
    started: str | None = None
    label: str | None = None
    first_label: str | None = None
    """The label that it had when we first saw it. A restart may bring that back."""
    path: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)
    problem: str | None = None
    """Why its weights are unknown, so that it serves nothing."""
    was_seen: bool = False
    is_confirmed: bool = False
    """Whether the user has vouched for this process, so that no fingerprint takes it out."""
    missed_adapters: Sequence[str] = ()
    """The adapters whose last update it has missed. It may have older weights under their names."""
    updates_pass_us: bool | None = None
    """Whether all its updates so far have passed through us. It is None before the first."""
    unmatched: tuple[str | None, str | None] | None = None
    """The label and path of weights that it got around us while it was unconfirmed, and that no peer has."""
    has_joined: bool = False
    """Whether it was added while the gateway ran, and is named by no flag."""
    is_draining: bool = False
    """Whether it is only to finish the requests that it has."""
    is_stalled: bool = False
    opened: frozenset[str] = frozenset()
    """The pauses, sleeps and transfers that have begun through us, and have not ended."""
    says_paused: bool = False
    """Whether it was found in a pause that went around us."""
    is_up: bool = False
    is_locked: bool = False
    """Whether it wants a key that no request has brought yet."""
    was_unwatched: bool = False
    """Whether our connection to it has broken while it was locked."""
    restarts: int = 0
    surprises: int = 0
    """How often its weights were found to have changed without our knowledge."""
    is_new: bool = True
    """Whether it serves a model only once that is compared, as from its joining until an update."""
    compared: Mapping[str, str] = field(default_factory=dict)
    """For each model whose present weights it was asked to score: `AGREES`, or what went wrong."""

    @property
    def is_paused(self) -> bool:
        return bool(self.opened) or self.says_paused

    @property
    def checkpoint(self) -> str:
        return str([self.path, *sorted(self.adapters.items())])


class View(NamedTuple):
    """A copy of a `Tracker`'s state. It replaces only a view with a lower `serial`."""

    serial: int
    versions: Versions
    servers: Mapping[str, Server]
    adapter_paths: Mapping[str, str]
    """Where the newest version of each adapter came from, if we saw it being loaded."""
    is_updating: bool
    is_administered: bool
    """Whether an admin request is under way, which a probe might make fail."""

    def adapter_of(self, model: str | None) -> str:
        return model if model is not None and model in self.versions.adapters else BASE_MODEL

    def version_on(self, root: str, model: str | None) -> int:
        server = self.servers[root]
        return max(self.versions.adapters.get(model or "", server.version), server.base_version)

    def known(self) -> list[str]:
        """The servers that are up, and whose weights are known."""
        return [root for root, server in self.servers.items() if server.is_up and not server.problem]

    def responsive(self) -> list[str]:
        """Those of the `known` servers that are not stalled."""
        return [root for root in self.known() if not self.servers[root].is_stalled]

    def awake(self) -> list[str]:
        """Those of the `responsive` servers that are not paused."""
        return [root for root in self.responsive() if not self.servers[root].is_paused]

    def serving(self, model: str | None, since: int = 0) -> list[str]:
        """The servers on which a call of this model may go on from tokens of version `since`."""
        adapter = self.adapter_of(model)
        path = self.adapter_paths.get(adapter)
        since = min(since, self.versions.version_of(model))
        return [
            root
            for root in ([] if self.is_updating else self.awake())
            if not (server := self.servers[root]).is_draining
            and (adapter in server.compared or not server.is_new)
            and (path is None or server.adapters.get(adapter, path) == path)
            and self.version_on(root, model) >= since
        ]

    def uncompared(self, model: str | None) -> list[str]:
        adapter = self.adapter_of(model)
        return [root for root in self.awake() if adapter not in self.servers[root].compared]

    def locked(self) -> list[str]:
        return [root for root, server in self.servers.items() if server.is_up and server.is_locked]

    def is_comparison_due(self, model: str | None, *, again: bool) -> bool:
        """With `again`, servers that have been compared count too."""
        is_wanted = again or bool(self.uncompared(model) or self.locked())
        return is_wanted and not (self.is_updating or self.is_administered)

    def refusal(self) -> str | None:
        """Why waiting for a server is of no use: some are up, and none of those has known weights."""
        problems = [f"{root}: {server.problem}" for root, server in self.servers.items() if server.is_up]
        return "; ".join(problems[:3]) if problems and not self.is_updating and not self.known() else None
