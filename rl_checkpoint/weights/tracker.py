"""Which weights each server has. Evidence goes in and a `View` comes out, with no I/O and no clock.

Invariant: a server has a version only while the evidence says which weights it holds. When we cannot know,
it has a `problem`, and serves nothing until an update reaches it or the user confirms it.

| evidence                                      | what it shows                                     |
| an update through us succeeded on the server  | a new version; after any failure, unknown weights |
| the same connection, or the same start time   | the same process, which has what it had           |
| another label, or another checkpoint's path   | an update that went around us                     |
| another fingerprint                           | other weights                                     |
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.weights import view
from rl_checkpoint.weights.versions import SavedStep, Versions
from rl_checkpoint.weights.view import BASE_MODEL, Server, View
from rl_checkpoint.wire.admin import SLEEP
from rl_checkpoint.wire.monitor import Report
from rl_checkpoint.wire.streams import UNLABELLED

log = logging.getLogger("rl_checkpoint")


@dataclass
class _Update:
    """An update that is passing through us. It may take several requests."""

    before: Versions
    missed: set[str] = field(default_factory=set)
    adapters: set[str] = field(default_factory=set)
    has_changed: bool = False
    is_whole: bool = False
    """Whether it replaces all that earlier updates have changed."""


class Tracker:
    """Tracks the servers at `roots`, and remembers the versions of the last `keep` updates before a save.

    Where no server has the present weights any more, those that are there become a new model, and no stored
    token is used. With `is_pinned` they serve nothing instead, since the user expects the present weights.
    """

    def __init__(
        self, roots: Iterable[str], versions: Versions, *, keep: int = 0, is_pinned: bool = False
    ) -> None:
        self.versions = versions
        self.servers = {root: Server(versions.version, versions.base_version) for root in roots}
        self.fingerprints: dict[str, Fingerprint] = {}
        """Those of the present weights, by adapter."""
        self.template: Fingerprint | None = None
        """The last fingerprint that was taken. Later ones use its probe."""
        self.is_administered = False
        self._keep = keep
        self.is_pinned = is_pinned
        self._checkpoints: set[str] = set()
        """The paths that the servers were started on, alone and with their adapters."""
        self._label_versions: dict[object, int] = {}
        """The version of each label that has gone around us, for the servers that get it later."""
        self._adapter_paths: dict[str, str] = {}
        self._update: _Update | None = None
        self._serial = 0

    @property
    def is_updating(self) -> bool:
        return self._update is not None

    def view(self) -> View:
        self._serial += 1
        servers = {root: copy(server) for root, server in self.servers.items()}
        paths = dict(self._adapter_paths)
        return View(self._serial, self.versions, servers, paths, self.is_updating, self.is_administered)

    # Servers that come and go

    def add(self, root: str) -> None:
        """A server joins. Unless the weights were never updated, it serves nothing until it is given them."""
        versions = self._update.before if self._update else self.versions
        self.servers[root] = Server(versions.version, versions.base_version, has_joined=True)
        self.servers[root].problem = view.JOINED_LATE if versions.was_updated else None
        if self._update:
            self._update.missed.add(root)

    def set_open(self, roots: Iterable[str], kind: str, *, is_open: bool) -> None:
        """A pause, a sleep or a transfer begins or ends on those of these servers that are still there."""
        for server in filter(None, map(self.servers.get, roots)):
            server.opened = server.opened | {kind} if is_open else server.opened - {kind}

    # What a server says of itself

    def observed(self, root: str, report: Report | None) -> bool:
        """Takes a server's report, or None if it is down. Returns whether anything has changed."""
        server = self.servers[root]
        before = copy(server)
        server.is_up = report is not None
        if report is None:
            return before.is_up
        server.is_locked = report.is_locked
        if report.is_locked:  # It is judged once a request has brought its key.
            if not report.is_same_connection:
                server.was_unwatched = True
                self._rejoin(root, has_restarted=before.is_up or bool(server.compared))
            return server != before
        is_same_process = _is_same_process(before, report)
        server.was_unwatched = False
        server.started = report.started
        server.label = report.label or (server.label if is_same_process and not self._update else None)
        server.first_label = server.first_label or server.label
        server.path = report.path or server.path
        server.adapters = server.adapters if report.adapters is None else report.adapters
        has_new_label = _differs(before.label, report.label)
        if not is_same_process:
            # A label that a restart has reset came from an update, even if that was before our time.
            if has_new_label and before.label != UNLABELLED:
                self.versions = replace(self.versions, was_updated=True)
            self._joined(root)
        was_updated = has_new_label or _differs(before.path, report.path)
        if not is_same_process:  # It may have been updated between its start and our first look.
            was_updated = has_new_label and report.label not in (UNLABELLED, server.first_label)
        if was_updated and not self._update:
            self._updated_around_us(root, by_label=has_new_label)
        for name, path in server.adapters.items():
            if is_same_process and before.path and before.adapters.get(name) != path:
                self._adapter_loaded(root, name, path)
            elif name not in self.versions.adapters:
                self._note_weights(name)
        if server.path and not server.problem and self.versions.has_first_base:
            self._checkpoints |= (
                {server.path} if self.versions.was_updated else {server.path, server.checkpoint}
            )
        return server != before

    def _rejoin(self, root: str, *, has_restarted: bool) -> None:
        server = self.servers[root]
        server.restarts += has_restarted
        server.is_new = True
        server.compared = {}
        if has_restarted:
            server.unmatched = None
            server.opened = frozenset()
            server.is_stalled = server.says_paused = False
        if self._update and has_restarted:
            self._update.missed.add(root)

    def _joined(self, root: str) -> None:
        """The server is a process that we have not seen before."""
        server = self.servers[root]
        is_restart = server.was_seen
        has_peers = any(
            peer.is_up and not peer.problem for peer in self.servers.values() if peer is not server
        )
        versions = self._update.before if self._update else self.versions
        checkpoint = server.path if versions.was_updated else server.checkpoint
        is_other = bool(self._checkpoints and server.path) and checkpoint not in self._checkpoints
        # A newcomer beside others may have their checkpoint under a path of its own.
        is_other &= versions.has_first_base and (is_restart or not has_peers)
        self._rejoin(root, has_restarted=is_restart)
        server.was_seen = True
        server.is_confirmed = False
        if is_other and (has_peers or self.is_pinned or self._update):
            return self._set_problem(root, view.OTHER_CHECKPOINT)
        if is_other:
            self._replace_model([root])
        self._set_problem(
            root, (view.RESTARTED if is_restart else server.problem) if versions.was_updated else None
        )

    def _updated_around_us(self, root: str, *, by_label: bool, is_announced: bool = False) -> None:
        """It shares the version of a server that has had the same label, unless that would take it back.

        An unconfirmed server may only have been given what the others have. So it makes no new version
        before one of them follows it, or the trainer announces new weights.
        """
        server = self.servers[root]
        peers = [peer for peer in self.servers.values() if peer is not server and not peer.problem]
        name = server.label, None if by_label else server.path
        alike = (peer.base_version for peer in peers if name == (peer.label, None if by_label else peer.path))
        version = max(alike, default=self._label_versions.get(name, -1))
        if not server.base_version <= version <= max((peer.base_version for peer in peers), default=-1):
            if server.problem and any(peer.is_up for peer in peers) and not is_announced:
                server.unmatched = name
                return
            self.versions = self.versions.updated(self._keep)
            self._note_weights(BASE_MODEL)
            version = self.versions.version
            recent = {
                label: old for label, old in self._label_versions.items() if old in self.versions.depths
            }
            self._label_versions = recent | {name: version}
            log.info("%s has had a weight update that did not pass through us", root)
        server.base_version = version
        server.version = self.versions.version if version == self.versions.base_version else version
        server.surprises += 1
        server.updates_pass_us = False
        server.is_new = False
        server.compared = {}
        server.unmatched = None
        self._set_problem(root, None)
        for other, follower in self.servers.items():
            if follower.unmatched == name:
                self._updated_around_us(other, by_label=by_label)

    def announced(self) -> None:
        """The trainer says that it has sent new weights. Call it once the servers have been observed."""
        for root, server in self.servers.items():
            if server.unmatched and not self._update:
                self._updated_around_us(root, by_label=server.unmatched[1] is None, is_announced=True)

    def _adapter_loaded(self, root: str, name: str, path: str) -> None:
        """Servers that have an adapter from the same path share its version."""
        if not self._update:
            family = self.versions.without_suffix
            self.servers[root].updates_pass_us = False
            if self._adapter_paths.get(name) != path:
                # The first adapter of its name replaces no weights, so it is no update.
                if family(name) in map(family, self.versions.adapters):
                    self._renumber(self.versions.updated(self._keep))
                self._note_weights(name)
            if (
                self.servers[root].problem in (view.RESTARTED, view.JOINED_LATE)
                and self.versions.has_first_base
            ):
                self._set_problem(root, None)  # Only adapters are trained, so it lacks nothing else.
        self._adapter_paths[name] = path

    # Updates that pass through us

    def begin_update(self) -> None:
        """No request may be sent until `end_update`."""
        if self._update is None:
            self._update = _Update(self.versions)
            self._label_versions = {}
            self.versions = self.versions.updated(self._keep)
            for server in self.servers.values():
                server.unmatched = None

    def updated(self, took: Collection[str], adapter: str = BASE_MODEL, *, is_whole: bool = True) -> None:
        """A request of the update has succeeded on the servers in `took`, and perhaps in part on others."""
        assert self._update is not None
        self._update.has_changed = True
        self._update.adapters |= {adapter} - {BASE_MODEL}
        self._update.missed |= self.servers.keys() - set(took)
        self._update.is_whole |= is_whole and (not adapter or self.versions.has_first_base)
        self._note_weights(adapter)

    def forget_misses(self, roots: Iterable[str]) -> None:
        """These servers have just loaded all the weights, whatever befell them earlier in this update."""
        assert self._update is not None
        self._update.missed -= set(roots)

    def call_off_update(self, reached: Iterable[str]) -> None:
        """Ends an update that makes no version. The servers that it has reached have unknown weights."""
        assert self._update is not None
        self._update.has_changed = False
        self.end_update()
        self.versions = replace(self.versions, was_updated=True)  # Or it could rejoin as a fresh server.
        for root in self.servers.keys() & reached:
            self._set_problem(root, self.servers[root].problem or view.NOT_UPDATED)

    def end_update(self, behind: Collection[str] = ()) -> None:
        """Have each server observed first, since its new label is a part of this update.

        The servers that are `behind` have not had all of it.
        """
        update, self._update = self._update, None
        assert update is not None
        newest = self.versions
        if not update.has_changed:
            self.versions = replace(
                update.before,
                saved=newest.saved,
                saved_before=newest.saved_before,
                pending=newest.pending,
                matched=newest.matched,
            )
            return self._renumber(self.versions.renumbered(newest.version))
        update.missed.update(behind)
        for root, server in self.servers.items():
            old = {
                name for name in server.missed_adapters if name in server.adapters
            } & newest.adapters.keys()
            missed = old | update.adapters if root in update.missed else old - update.adapters
            server.missed_adapters = sorted(missed)
            is_behind = server.version < update.before.version and not update.is_whole
            if root in update.missed or missed or is_behind:
                self._set_problem(root, server.problem or view.NOT_UPDATED)
            elif update.is_whole and not (server.problem == view.OTHER_CHECKPOINT and newest.has_first_base):
                self._trust(root)
            server.version, server.base_version = newest.version, newest.base_version
            server.updates_pass_us = server.updates_pass_us is not False

    def unloaded(self, adapter: str) -> None:
        adapters = {name: version for name, version in self.versions.adapters.items() if name != adapter}
        self.versions = replace(self.versions, adapters=adapters)
        self.fingerprints.pop(adapter, None)
        self._adapter_paths.pop(adapter, None)

    # Fingerprints

    def all_agree(self, adapter: str, found: Collection[Fingerprint]) -> bool:
        every = [self.fingerprints[adapter], *found] if adapter in self.fingerprints else list(found)
        return not any(every[0].differs(other) for other in every[1:])

    def compared(self, adapter: str, found: Mapping[str, Fingerprint | str]) -> None:
        """Takes the fingerprints of servers with the newest version, or the reasons why they have none.

        Those that agree with the stored fingerprint serve. If none does, the largest group of servers that
        agree among themselves serves. If two groups are as large, nothing says which is right.
        """
        scored = {root: result for root, result in found.items() if not isinstance(result, str)}
        judged = {root: result for root, result in scored.items() if not self.servers[root].is_confirmed}
        stored = self.fingerprints.get(adapter)
        right = [root for root, result in judged.items() if stored and not result.differs(stored)]
        if not right and not (stored and (self.is_pinned or len(judged) < len(found))):
            right = _largest_group(judged)
            if right and stored:
                # If the same process agreed before, it was updated, and a restart would undo that.
                is_drift = any(self.servers[root].compared.get(adapter) == view.AGREES for root in right)
                self.versions = replace(self.versions, was_updated=self.versions.was_updated or is_drift)
                self._replace_model(right)
        if adapter not in self.fingerprints and (first := right or list(scored.keys() - judged.keys())):
            self.template = self.fingerprints[adapter] = scored[first[0]]
        for root, result in found.items():
            server = self.servers[root]
            is_wrong = root in judged and root not in right
            outcome = (
                view.OTHER_FINGERPRINT if is_wrong else result if isinstance(result, str) else view.AGREES
            )
            server.compared = {**server.compared, adapter: outcome}
            server.surprises += is_wrong and not server.problem
            if root in judged:
                is_out = view.OTHER_FINGERPRINT in server.compared.values()
                self._set_problem(root, view.OTHER_FINGERPRINT if is_out else None)

    def expect(self, adapter: str, fingerprint: Fingerprint) -> None:
        """The present weights are known to have this fingerprint, as from a store."""
        self.template = self.fingerprints[adapter] = fingerprint
        for server in self.servers.values():
            server.compared = {name: why for name, why in server.compared.items() if name != adapter}

    def require(self, fingerprint: Fingerprint) -> None:
        """The base model should have this fingerprint, and no server serves it before it is compared."""
        self.expect(BASE_MODEL, fingerprint)
        for server in self.servers.values():
            server.is_new = True

    # What the user says

    def confirm(self, root: str) -> None:
        """The user vouches that the server has the newest weights."""
        server = self.servers[root]
        server.version, server.base_version = self.versions.version, self.versions.base_version
        server.is_confirmed = True
        server.missed_adapters = ()
        server.unmatched = None
        self._trust(root)

    def saved(self, step: int, checkpoint: str | None, version: int | None = None) -> None:
        """A trainer that reports its steps has `version` as the newest that led to this checkpoint."""
        saved = SavedStep(step, checkpoint, self.versions.version if version is None else version)
        before = None if version is None else self.versions.saved
        self.versions = replace(self.versions, saved=saved, saved_before=before)

    def restored(self, step: int, checkpoint: str | None) -> None:
        """The servers hold this checkpoint now. It may be newer than what they held at its save."""
        for root, server in self.servers.items():
            if server.base_version < self.versions.base_version:  # The trainer has left it out.
                self._set_problem(root, server.problem or view.NOT_UPDATED)
        self._renumber(self.versions.gone_back(step, checkpoint))
        self._label_versions = {}

    # Storing

    def to_stored(self) -> dict[str, Any]:
        """If we die during an update, nobody knows which servers have taken it."""
        unknown = {"problem": view.NOT_UPDATED} if self._update else {}
        return {
            "versions": self.versions.to_stored(),
            "servers": {
                root: {name: getattr(server, name) for name in view.STORED}
                | unknown
                | {"is_asleep": SLEEP in server.opened}
                for root, server in self.servers.items()
            },
            "checkpoints": sorted(self._checkpoints),
            "adapter_paths": dict(self._adapter_paths),
            "fingerprints": {name: known.to_stored() for name, known in self.fingerprints.items()},
        }

    def load(self, stored: Mapping[str, Any]) -> None:
        """Goes on from what `to_stored` gave. The servers need not be the same."""
        self.versions = versions = Versions.from_stored(stored["versions"])
        unknown = view.NOT_UPDATED if versions.was_updated else None
        named = list(self.servers)
        joined = [root for root, fields in stored.get("servers", {}).items() if fields.get("has_joined")]
        for root in dict.fromkeys(named + joined):
            new = {"version": versions.version, "base_version": versions.base_version, "problem": unknown}
            fields = dict(stored.get("servers", {}).get(root, new))
            opened = frozenset([SLEEP] if fields.pop("is_asleep", False) else [])
            server = self.servers[root] = Server(**fields, opened=opened)
            server.has_joined = root not in named
            if server.problem == view.OTHER_CHECKPOINT:  # It is judged again, as if it had restarted.
                server.started = None
            elif server.problem == view.OTHER_FINGERPRINT:
                server.problem = None
        self._checkpoints = set(stored.get("checkpoints", ()))
        self._adapter_paths = dict(stored.get("adapter_paths", {}))
        for adapter, fingerprint in stored.get("fingerprints", {}).items():
            self.expect(adapter, Fingerprint.from_stored(fingerprint))
        # An update may have passed while the store was down, so the weights get a number of their own.
        self._renumber(versions.renumbered(versions.version + 1))

    def _renumber(self, versions: Versions) -> None:
        """The servers that had the newest version have the new number."""
        for server in self.servers.values():
            if server.version == self.versions.version:
                server.version = versions.version
        self.versions = versions

    def _note_weights(self, adapter: str) -> None:
        """The base model, or that adapter, is of the newest version, so what was known of it is void."""
        versions = self.versions
        if adapter:
            self.versions = replace(versions, adapters=versions.adapters | {adapter: versions.version})
        else:
            self.versions = replace(versions, base_version=versions.version)
        is_void = [name for name in (BASE_MODEL, *versions.adapters) if not adapter or name == adapter]
        for name in is_void:
            self.fingerprints.pop(name, None)
        for server in self.servers.values():
            server.compared = {name: why for name, why in server.compared.items() if name not in is_void}

    def _replace_model(self, roots: list[str]) -> None:
        log.warning("%s has other weights than those of the stored tokens, which are dropped", roots[0])
        self.versions = self.versions.replaced()
        self._note_weights(BASE_MODEL)
        servers = [self.servers[root] for root in roots]
        self._checkpoints = {name for server in servers for name in (server.path or "", server.checkpoint)}
        for server in self.servers.values():
            server.version = server.base_version = self.versions.version
            server.is_new = True

    def _trust(self, root: str) -> None:
        """The process that is there now has the newest weights."""
        server = self.servers[root]
        if server.is_locked:  # All that we knew may be of an earlier process.
            server.started = server.label = server.path = None
            server.was_unwatched = False
            server.was_seen = True
        server.is_new = False
        self._set_problem(root, None)

    def _set_problem(self, root: str, problem: str | None) -> None:
        if problem and problem != self.servers[root].problem:
            log.warning("%s serves nothing until it is given the right weights: %s", root, problem)
        self.servers[root].problem = problem


def _is_same_process(server: Server, report: Report) -> bool:
    if report.started is not None and server.started is not None:
        return report.started == server.started
    # vLLM with several API servers gives no start time. Its label is reset by a restart, though.
    has_kept_label = report.label == server.label and report.label not in (
        None,
        UNLABELLED,
        server.first_label,
    )
    return has_kept_label or (report.is_same_connection and not server.was_unwatched)


def _differs(old: str | None, new: str | None) -> bool:
    return old is not None and new is not None and old != new


def _largest_group(fingerprints: Mapping[str, Fingerprint]) -> list[str]:
    """The most servers that agree among themselves, or none if another group is as large."""
    groups: list[list[str]] = []
    for root, fingerprint in fingerprints.items():
        if group := next(
            (group for group in groups if not fingerprints[group[0]].differs(fingerprint)), None
        ):
            group.append(root)
        else:
            groups.append([root])
    groups.sort(key=len, reverse=True)
    is_tie = len(groups) > 1 and len(groups[0]) == len(groups[1])
    return groups[0] if groups and not is_tie else []
