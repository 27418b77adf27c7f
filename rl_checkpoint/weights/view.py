"""A snapshot of what the `Tracker` knows of each server, and so of which servers may take a request.

The tracker may be in another process than the code that sends requests, so that code reads only a `View`.
A server is named by its `root`, which is its URL without `/v1`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_checkpoint.weights.versions import Versions

BASE_MODEL = ""
"""Stands for the base model wherever the name of a LoRA adapter is expected."""

AGREES = "compared"
"""The outcome in `ServerState.compared` of a fingerprint that has passed."""

# The values of `ServerState.problem`. They are stored, and are shown to the user after the server's URL.
RESTARTED = "it has restarted, or may have, since its weights were updated"
NOT_UPDATED = "it has missed a weight update, or the update failed on it"
JOINED_LATE = "it has joined after the weights were updated"
OTHER_CHECKPOINT = "it has come back with another checkpoint"
OTHER_FINGERPRINT = "its weights give other log-probs than those of the stored tokens or of the other servers"

STORED_FIELDS = (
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
"""The fields of a `ServerState` that the gateway stores by name, and that therefore cannot be renamed."""


@dataclass
class ServerState:
    """What is known of one server. Replace its dicts and never change them: a view is a shallow copy."""

    version: int
    """The server's newest version. It lags while an update that bypasses us has not reached this server."""
    base_version: int
    """The version of the server's base model, which can lag in the same way."""
    started: str | None = None
    """The start time that the server reports, which tells one process from the next."""
    label: str | None = None
    """The server's own name for its weights, its `weight_version`."""
    first_label: str | None = None
    """The first label that we saw on the server. A restart may bring that one back."""
    path: str | None = None
    """The checkpoint from which the server has loaded its base model."""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """The path of each LoRA adapter that the server has loaded, by name."""
    problem: str | None = None
    """Why the server's weights are unknown, if they are. It is then *unconfirmed*, and serves nothing."""
    was_seen: bool = False
    """Whether any process at this address has been seen, so that an unknown one means a restart."""
    is_confirmed: bool = False
    """Whether the user has vouched for this process, so that no fingerprint takes it out of service."""
    missed_adapters: Sequence[str] = ()
    """The adapters whose last update the server has missed. It may hold older weights under their names."""
    updates_pass_us: bool | None = None
    """Whether all the server's updates so far were sent through us. It is None before the first."""
    unmatched_update: tuple[str | None, str | None] | None = None
    """The label and path of an update that bypassed us while it was unconfirmed, and that no peer has had."""
    has_joined: bool = False
    """Whether the server was added while the gateway ran, and is not named by `--upstream`."""
    is_draining: bool = False
    """Whether the server is only to finish the requests that it has."""
    is_stalled: bool = False
    """Whether the server has held requests for too long without making progress."""
    opened: frozenset[str] = frozenset()
    """The pauses, sleeps and weight transfers that were begun through us, and have not ended."""
    says_paused: bool = False
    """Whether the server was found in a pause that bypassed us."""
    is_up: bool = False
    is_locked: bool = False
    """Whether the server wants an API key that no request has brought yet, so that we cannot examine it."""
    connection_broke: bool = False
    """Whether our connection broke while the server was locked, so that it may have restarted unseen."""
    restarts: int = 0
    unexpected_updates: int = 0
    """How often the server's weights were found to have changed without our knowledge."""
    needs_comparison: bool = True
    """Whether it serves a model only after a fingerprint check. That holds from joining until an update."""
    compared: Mapping[str, str] = field(default_factory=dict)
    """By adapter, how the fingerprint check of the present weights ended: `AGREES`, or what went wrong."""

    @property
    def is_paused(self) -> bool:
        return bool(self.opened) or self.says_paused

    @property
    def checkpoint(self) -> str:
        """The paths of the base model and of all adapters, as one string that can be compared."""
        return str([self.path, *sorted(self.adapters.items())])


class View(NamedTuple):
    """A copy of a `Tracker`'s state."""

    serial: int
    """Views may arrive out of order, so a view replaces only one with a lower serial number."""
    versions: Versions
    servers: Mapping[str, ServerState]
    adapter_paths: Mapping[str, str]
    """Where the newest version of each adapter came from, if we saw it being loaded."""
    is_updating: bool
    """Whether a weight update is passing through us. No server takes a request meanwhile."""
    has_admin_request: bool
    """Whether an admin request, such as a cache flush, is under way. A probe could make it fail."""

    def adapter_of(self, model: str | None) -> str:
        """The adapter that a request's `model` names, or `BASE_MODEL` if it names none that we know."""
        return model if model is not None and model in self.versions.adapters else BASE_MODEL

    def version_on(self, root: str, model: str | None) -> int:
        """The version of the tokens that this server would now generate for `model`."""
        server = self.servers[root]
        return max(self.versions.adapters.get(model or "", server.version), server.base_version)

    def known(self) -> list[str]:
        """The servers that are up, and whose weights are known."""
        return [root for root, server in self.servers.items() if server.is_up and not server.problem]

    def responsive(self) -> list[str]:
        """The `known` servers that are not stalled."""
        return [root for root in self.known() if not self.servers[root].is_stalled]

    def awake(self) -> list[str]:
        """The `responsive` servers that are not paused."""
        return [root for root in self.responsive() if not self.servers[root].is_paused]

    def serving(self, model: str | None, since: int = 0) -> list[str]:
        """The servers that may take a call for `model` whose newest token so far is of version `since`."""
        if self.is_updating:
            return []
        adapter = self.adapter_of(model)
        path = self.adapter_paths.get(adapter)
        since = min(since, self.versions.version_of(model))
        return [
            root
            for root in self.awake()
            if not (server := self.servers[root]).is_draining
            and (adapter in server.compared or not server.needs_comparison)
            and (path is None or server.adapters.get(adapter, path) == path)
            and self.version_on(root, model) >= since
        ]

    def uncompared(self, model: str | None) -> list[str]:
        """The `awake` servers whose present weights for `model` have had no fingerprint check."""
        adapter = self.adapter_of(model)
        return [root for root in self.awake() if adapter not in self.servers[root].compared]

    def locked(self) -> list[str]:
        """The servers that are up, and want an API key that we do not have."""
        return [root for root, server in self.servers.items() if server.is_up and server.is_locked]

    def is_comparison_due(self, model: str | None, *, again: bool) -> bool:
        """Whether fingerprints should be taken now. With `again`, servers that have passed count too."""
        is_wanted = again or bool(self.uncompared(model) or self.locked())
        return is_wanted and not (self.is_updating or self.has_admin_request)

    def refusal(self) -> str | None:
        """Why a request should fail rather than wait: servers are up, but none has known weights."""
        problems = [f"{root}: {server.problem}" for root, server in self.servers.items() if server.is_up]
        return "; ".join(problems[:3]) if problems and not self.is_updating and not self.known() else None
