"""Decides which weights each server holds. It is a state machine, with no I/O and no clock.

The `Watcher`, and whoever passes weight updates on, call it with evidence. A `View` comes out.

| evidence                                     | what it shows                                     |
| an update through us succeeded on the server | a new version; after any failure, unknown weights |
| the same connection, or the same start time  | the same process, which still has its weights     |
| another label, or another checkpoint's path  | an update that bypassed us                        |
| another fingerprint                          | other weights                                     |

An update *bypasses* us if the trainer sends it straight to the server. A *label* is the server's own
`weight_version`. A *fingerprint* is the log-probs that the weights give to fixed tokens, the *probe*.

Invariant: a server serves only while the evidence says which weights it holds, since its tokens would
otherwise be stored under the wrong version. When we cannot know, the server has a `problem` until an update
reaches it or the user confirms it.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.weights import view
from rl_checkpoint.weights.versions import SavedStep, Versions
from rl_checkpoint.weights.view import BASE_MODEL, ServerState, View
from rl_checkpoint.wire.admin import SLEEP
from rl_checkpoint.wire.monitor import PollReport
from rl_checkpoint.wire.streams import UNLABELLED

log = logging.getLogger("rl_checkpoint")


@dataclass
class _UpdateInProgress:
    """A weight update that is passing through us. It may take several requests."""

    before: Versions
    """The versions as they were when the update began."""
    missed_by: set[str] = field(default_factory=set)
    """The servers that have not had all of the update."""
    adapters: set[str] = field(default_factory=set)
    """The adapters that the update has loaded."""
    has_changed_weights: bool = False
    is_whole: bool = False
    """Whether it replaces all that earlier updates changed, so that it also repairs a restarted server."""


class Tracker:
    """The state of a set of servers, and the versions of their weights.

    Args:
        roots: The servers' URLs.
        versions: The history of the weights so far.
        keep: How many updates before the trainer's checkpoint a version is remembered for.
        is_pinned: What happens when no server has the present weights any more. By default, the weights that
            the servers do have count as a new model, and no stored token is used again. If the user expects
            the present weights, as in a replay, the servers serve nothing instead.
    """

    def __init__(
        self, roots: Iterable[str], versions: Versions, *, keep: int = 0, is_pinned: bool = False
    ) -> None:
        self.versions = versions
        self.servers = {root: ServerState(versions.version, versions.base_version) for root in roots}
        self.fingerprints: dict[str, Fingerprint] = {}
        """The fingerprints of the present weights, by adapter."""
        self.template: Fingerprint | None = None
        """The last fingerprint that was taken. Later ones use its probe, so that they can be compared."""
        self.has_admin_request = False
        self._keep = keep
        self.is_pinned = is_pinned
        self._initial_checkpoints: set[str] = set()
        """The paths that the servers were started on, alone and with their adapters."""
        self._label_versions: dict[object, int] = {}
        """The version of each update that bypassed us, by label and path, for servers that get it later."""
        self._adapter_paths: dict[str, str] = {}
        self._update: _UpdateInProgress | None = None
        self._serial = 0

    @property
    def is_updating(self) -> bool:
        return self._update is not None

    def view(self) -> View:
        """A snapshot of the present state, which later evidence does not change."""
        self._serial += 1
        servers = {root: copy(server) for root, server in self.servers.items()}
        paths = dict(self._adapter_paths)
        return View(self._serial, self.versions, servers, paths, self.is_updating, self.has_admin_request)

    # Servers that join or pause

    def add(self, root: str) -> None:
        """Adds a server. If the weights were ever updated, it serves nothing until it is given them."""
        versions = self._update.before if self._update else self.versions
        self.servers[root] = ServerState(versions.version, versions.base_version, has_joined=True)
        self.servers[root].problem = view.JOINED_LATE if versions.was_updated else None
        if self._update:
            self._update.missed_by.add(root)

    def set_open(self, roots: Iterable[str], kind: str, *, is_open: bool) -> None:
        """Notes that a pause, sleep or transfer (`kind`) has begun or ended. Removed servers are skipped."""
        for server in filter(None, map(self.servers.get, roots)):
            server.opened = server.opened | {kind} if is_open else server.opened - {kind}

    # What a server says of itself

    def observed(self, root: str, report: PollReport | None) -> bool:
        """Takes a server's report, or None if it is down. Returns whether its state has changed."""
        server = self.servers[root]
        before = copy(server)
        server.is_up = report is not None
        if report is None:
            return before.is_up
        server.is_locked = report.is_locked
        if report.is_locked:  # The report is empty, so the server is judged once a request brings its key.
            if not report.is_same_connection:
                server.connection_broke = True
                self._reset_process_state(root, has_restarted=before.is_up or bool(server.compared))
            return server != before

        is_same_process = _is_same_process(before, report)
        server.connection_broke = False
        server.started = report.started
        # A busy server may leave out its label. The old one then holds, unless it may have been replaced.
        server.label = report.label or (server.label if is_same_process and not self._update else None)
        server.first_label = server.first_label or server.label
        server.path = report.path or server.path
        server.adapters = server.adapters if report.adapters is None else report.adapters

        has_new_label = _differs(before.label, report.label)
        if is_same_process:
            was_updated = has_new_label or _differs(before.path, report.path)
        else:
            # A label that a restart has reset came from an update, even if that was before we were watching.
            if has_new_label and before.label != UNLABELLED:
                self.versions = replace(self.versions, was_updated=True)
            self._note_new_process(root)
            # The new process may have been updated between its start and our first look at it.
            was_updated = has_new_label and report.label not in (UNLABELLED, server.first_label)
        if was_updated and not self._update:
            self._note_bypassing_update(root, by_label=has_new_label)

        for name, path in server.adapters.items():
            if is_same_process and before.path and before.adapters.get(name) != path:
                self._note_adapter_load(root, name, path)
            elif name not in self.versions.adapters:
                self._note_new_weights(name)
        if server.path and not server.problem and self.versions.has_initial_base:
            self._initial_checkpoints.add(server.path)
            if not self.versions.was_updated:
                self._initial_checkpoints.add(server.checkpoint)
        return server != before

    def _reset_process_state(self, root: str, *, has_restarted: bool) -> None:
        """Forgets what was true only of the last process at this address."""
        server = self.servers[root]
        server.needs_comparison = True
        server.compared = {}
        if has_restarted:
            server.restarts += 1
            server.unmatched_update = None
            server.opened = frozenset()
            server.is_stalled = False
            server.says_paused = False
            if self._update:
                self._update.missed_by.add(root)

    def _note_new_process(self, root: str) -> None:
        """Judges a process that we have not seen before, which has the weights that it was started on."""
        server = self.servers[root]
        is_restart = server.was_seen
        has_peers = any(
            peer.is_up and not peer.problem for peer in self.servers.values() if peer is not server
        )
        versions = self._update.before if self._update else self.versions
        checkpoint = server.path if versions.was_updated else server.checkpoint
        has_other_checkpoint = bool(
            self._initial_checkpoints
            and server.path
            and checkpoint not in self._initial_checkpoints
            and versions.has_initial_base
            # A server that joins beside others may have their checkpoint under a path of its own.
            and (is_restart or not has_peers)
        )
        self._reset_process_state(root, has_restarted=is_restart)
        server.was_seen = True
        server.is_confirmed = False
        if has_other_checkpoint:
            if has_peers or self.is_pinned or self._update:
                self._set_problem(root, view.OTHER_CHECKPOINT)
                return
            self._adopt_new_model([root])
        if not versions.was_updated:
            self._set_problem(root, None)
        elif is_restart:
            self._set_problem(root, view.RESTARTED)

    def _note_bypassing_update(self, root: str, *, by_label: bool, is_announced: bool = False) -> None:
        """Gives a version to an update that went straight to the server, and showed in its label or path.

        The server shares the version of a peer that has had the same update, unless that would move it back.
        Otherwise the update is a new version. But an unconfirmed server may only have been given the weights
        that its peers have already. Its update is left unmatched until a peer gets the same one, or the
        trainer announces new weights.
        """

        def update_of(server: ServerState) -> tuple[str | None, str | None]:
            return server.label, None if by_label else server.path

        server = self.servers[root]
        update = update_of(server)
        peers = [peer for peer in self.servers.values() if peer is not server and not peer.problem]
        version = max(
            (peer.base_version for peer in peers if update_of(peer) == update),
            default=self._label_versions.get(update, -1),
        )
        newest_of_peers = max((peer.base_version for peer in peers), default=-1)
        if not server.base_version <= version <= newest_of_peers:
            if server.problem and any(peer.is_up for peer in peers) and not is_announced:
                server.unmatched_update = update
                return
            self.versions = self.versions.after_update(self._keep)
            self._note_new_weights(BASE_MODEL)
            version = self.versions.version
            recent = {
                label: old for label, old in self._label_versions.items() if old in self.versions.depths
            }
            self._label_versions = recent | {update: version}
            log.info("%s has had a weight update that did not pass through us", root)
        server.base_version = version
        server.version = self.versions.version if version == self.versions.base_version else version
        server.unexpected_updates += 1
        server.updates_pass_us = False
        server.needs_comparison = False
        server.compared = {}
        server.unmatched_update = None
        self._set_problem(root, None)
        for other_root, other in self.servers.items():
            if other.unmatched_update == update:
                self._note_bypassing_update(other_root, by_label=by_label)

    def announced(self) -> None:
        """The trainer says that it has sent new weights, so each unmatched update gets a version.

        Have the servers observed first.
        """
        for root, server in self.servers.items():
            if server.unmatched_update and not self._update:
                _, path = server.unmatched_update
                self._note_bypassing_update(root, by_label=path is None, is_announced=True)

    def _note_adapter_load(self, root: str, name: str, path: str) -> None:
        """A report shows a new adapter. Servers that have loaded it from the same path share its version."""
        if not self._update:
            server = self.servers[root]
            server.updates_pass_us = False
            if self._adapter_paths.get(name) != path:
                # The first adapter of its name replaces no weights, so loading it is no update.
                family_of = self.versions.without_suffix
                if family_of(name) in map(family_of, self.versions.adapters):
                    self._renumber(self.versions.after_update(self._keep))
                self._note_new_weights(name)
            if server.problem in (view.RESTARTED, view.JOINED_LATE) and self.versions.has_initial_base:
                self._set_problem(root, None)  # Only adapters are trained, so the server lacks nothing else.
        self._adapter_paths[name] = path

    # Updates that pass through us

    def begin_update(self) -> None:
        """Takes the next version for an update, unless one is under way. No server serves until its end."""
        if self._update is None:
            self._update = _UpdateInProgress(self.versions)
            self._label_versions = {}
            self.versions = self.versions.after_update(self._keep)
            for server in self.servers.values():
                server.unmatched_update = None

    def updated(self, took: Collection[str], adapter: str = BASE_MODEL, *, is_whole: bool = True) -> None:
        """Notes a request of the update that has changed weights.

        Args:
            took: The servers on which it has succeeded. The others may have had a part of it, or nothing.
            adapter: The adapter that it has loaded, or `BASE_MODEL`.
            is_whole: Whether it has replaced all the weights of that model.
        """
        assert self._update is not None
        self._update.has_changed_weights = True
        self._update.adapters |= {adapter} - {BASE_MODEL}
        self._update.missed_by |= self.servers.keys() - set(took)
        self._update.is_whole |= is_whole and (not adapter or self.versions.has_initial_base)
        self._note_new_weights(adapter)

    def forget_misses(self, roots: Iterable[str]) -> None:
        """These servers have just loaded all the weights, which makes good what they missed before."""
        assert self._update is not None
        self._update.missed_by -= set(roots)

    def call_off_update(self, reached: Iterable[str]) -> None:
        """Ends the update without new weights. The servers that it has `reached` have unknown ones."""
        assert self._update is not None
        self._update.has_changed_weights = False
        self.end_update()
        # Without this, a reached server that is removed and added again would be trusted as a fresh one.
        self.versions = replace(self.versions, was_updated=True)
        for root in self.servers.keys() & reached:
            self._set_problem(root, self.servers[root].problem or view.NOT_UPDATED)

    def end_update(self, behind: Collection[str] = ()) -> None:
        """Ends the update, and lets the servers that have had all of it serve. Those in `behind` have not.

        Have each server observed first. Its new label would otherwise look like an update that bypassed us.
        """
        update = self._update
        assert update is not None
        self._update = None
        newest = self.versions
        if not update.has_changed_weights:
            # The old weights take over the update's number. The trainer's reports meanwhile still count.
            self.versions = replace(
                update.before,
                saved=newest.saved,
                saved_before=newest.saved_before,
                pending=newest.pending,
                matched=newest.matched,
            )
            self._renumber(self.versions.renumbered(newest.version))
            return
        update.missed_by.update(behind)
        for root, server in self.servers.items():
            has_missed_it = root in update.missed_by
            stale = set(server.missed_adapters) & server.adapters.keys() & newest.adapters.keys()
            stale = stale | update.adapters if has_missed_it else stale - update.adapters
            server.missed_adapters = sorted(stale)
            lacks_an_earlier_update = server.version < update.before.version and not update.is_whole
            # An adapter does not repair a server that has the wrong base model.
            has_wrong_base = server.problem == view.OTHER_CHECKPOINT and newest.has_initial_base
            if has_missed_it or stale or lacks_an_earlier_update:
                self._set_problem(root, server.problem or view.NOT_UPDATED)
            elif update.is_whole and not has_wrong_base:
                self._trust(root)
            server.version = newest.version
            server.base_version = newest.base_version
            if server.updates_pass_us is None:
                server.updates_pass_us = True

    def unloaded(self, adapter: str) -> None:
        """Forgets an adapter that the servers have unloaded."""
        adapters = {name: version for name, version in self.versions.adapters.items() if name != adapter}
        self.versions = replace(self.versions, adapters=adapters)
        self.fingerprints.pop(adapter, None)
        self._adapter_paths.pop(adapter, None)

    # Fingerprints

    def all_agree(self, adapter: str, found: Collection[Fingerprint]) -> bool:
        """Whether these fingerprints all agree with the stored one, or without that with their first."""
        every = [self.fingerprints[adapter], *found] if adapter in self.fingerprints else list(found)
        return not any(every[0].differs(other) for other in every[1:])

    def compared(self, adapter: str, found: Mapping[str, Fingerprint | str]) -> None:
        """Judges servers by their fingerprints. `found` has each one's, or the reason why it has none.

        The servers that agree with the stored fingerprint serve. If none does, the largest group that agrees
        within itself serves. If two groups are as large, nothing says which is right, and neither serves.
        """
        scored = {root: result for root, result in found.items() if not isinstance(result, str)}
        judged = {root: result for root, result in scored.items() if not self.servers[root].is_confirmed}
        stored = self.fingerprints.get(adapter)
        right = [root for root, result in judged.items() if stored and not result.differs(stored)]
        # A server that was not judged may still hold the stored weights, so those are not given up.
        keeps_stored = stored and (self.is_pinned or len(judged) < len(found))
        if not (right or keeps_stored):
            right = _largest_group(judged)
            if right and stored:
                # If the same process agreed before, it has been updated since, and a restart would undo that.
                if any(self.servers[root].compared.get(adapter) == view.AGREES for root in right):
                    self.versions = replace(self.versions, was_updated=True)
                self._adopt_new_model(right)
        trusted = right or list(scored.keys() - judged.keys())
        if trusted and adapter not in self.fingerprints:
            self.fingerprints[adapter] = scored[trusted[0]]
            self.template = scored[trusted[0]]

        for root, result in found.items():
            server = self.servers[root]
            if root in judged and root not in right:
                outcome = view.OTHER_FINGERPRINT
                if not server.problem:
                    server.unexpected_updates += 1
            else:
                outcome = result if isinstance(result, str) else view.AGREES
            server.compared = {**server.compared, adapter: outcome}
            if root in judged:
                has_wrong_weights = view.OTHER_FINGERPRINT in server.compared.values()
                self._set_problem(root, view.OTHER_FINGERPRINT if has_wrong_weights else None)

    def expect(self, adapter: str, fingerprint: Fingerprint) -> None:
        """Sets the fingerprint that the present weights should have, such as one from a store."""
        self.fingerprints[adapter] = fingerprint
        self.template = fingerprint
        self._forget_comparisons([adapter])

    def require(self, fingerprint: Fingerprint) -> None:
        """As `expect` for the base model, but no server serves before it has been compared."""
        self.expect(BASE_MODEL, fingerprint)
        for server in self.servers.values():
            server.needs_comparison = True

    # What the user and the trainer say

    def confirm(self, root: str) -> None:
        """Takes the user's word that the server has the newest weights."""
        server = self.servers[root]
        server.version = self.versions.version
        server.base_version = self.versions.base_version
        server.is_confirmed = True
        server.missed_adapters = ()
        server.unmatched_update = None
        self._trust(root)

    def saved(self, step: int, checkpoint: str | None, version: int | None = None) -> None:
        """Notes that the trainer has saved a checkpoint.

        `version` is the newest that led to the checkpoint, which is known only if the trainer reports its
        steps. Without it, the checkpoint is taken to hold the present weights.
        """
        saved = SavedStep(step, checkpoint, self.versions.version if version is None else version)
        before = None if version is None else self.versions.saved
        self.versions = replace(self.versions, saved=saved, saved_before=before)

    def restored(self, step: int, checkpoint: str | None) -> None:
        """Notes that the servers now hold this checkpoint. It may be newer than their weights at its save."""
        for root, server in self.servers.items():
            if server.base_version < self.versions.base_version:  # The trainer's last update left it out.
                self._set_problem(root, server.problem or view.NOT_UPDATED)
        self._renumber(self.versions.after_restore(step, checkpoint))
        self._label_versions = {}

    # Storing

    def to_stored(self) -> dict[str, Any]:
        """The state as plain data, for the gateway's store."""
        # After a death in the middle of an update, nobody knows which servers have taken it.
        unknown = {"problem": view.NOT_UPDATED} if self._update else {}
        return {
            "versions": self.versions.to_stored(),
            "servers": {
                root: {name: getattr(server, name) for name in view.STORED_FIELDS}
                | unknown
                | {"is_asleep": SLEEP in server.opened}
                for root, server in self.servers.items()
            },
            "checkpoints": sorted(self._initial_checkpoints),
            "adapter_paths": dict(self._adapter_paths),
            "fingerprints": {name: known.to_stored() for name, known in self.fingerprints.items()},
        }

    def load(self, stored: Mapping[str, Any]) -> None:
        """Goes on from what `to_stored` gave. The servers need not be the same as then."""
        versions = Versions.from_stored(stored["versions"])
        self.versions = versions
        stored_servers = stored.get("servers", {})
        fields_if_new = {
            "version": versions.version,
            "base_version": versions.base_version,
            "problem": view.NOT_UPDATED if versions.was_updated else None,
        }
        named = list(self.servers)
        joined = [root for root, fields in stored_servers.items() if fields.get("has_joined")]
        for root in dict.fromkeys(named + joined):
            fields = dict(stored_servers.get(root, fields_if_new))
            opened = frozenset([SLEEP] if fields.pop("is_asleep", False) else [])
            server = ServerState(**fields, opened=opened)
            server.has_joined = root not in named
            # These two verdicts are reached anew: one as after a restart, and one by the next comparison.
            if server.problem == view.OTHER_CHECKPOINT:
                server.started = None
            elif server.problem == view.OTHER_FINGERPRINT:
                server.problem = None
            self.servers[root] = server
        self._initial_checkpoints = set(stored.get("checkpoints", ()))
        self._adapter_paths = dict(stored.get("adapter_paths", {}))
        for adapter, fingerprint in stored.get("fingerprints", {}).items():
            self.expect(adapter, Fingerprint.from_stored(fingerprint))
        # An update may have passed while the store was down, so the weights get a number of their own.
        self._renumber(versions.renumbered(versions.version + 1))

    # Steps that several kinds of evidence share

    def _renumber(self, versions: Versions) -> None:
        """Replaces the history. The servers that had its newest version get the new newest one."""
        for server in self.servers.values():
            if server.version == self.versions.version:
                server.version = versions.version
        self.versions = versions

    def _note_new_weights(self, adapter: str) -> None:
        """Gives the newest version to an adapter or the base model, and drops the fingerprints it affects."""
        versions = self.versions
        if adapter:
            self.versions = replace(versions, adapters=versions.adapters | {adapter: versions.version})
        else:
            self.versions = replace(versions, base_version=versions.version)
        # A new base model changes the log-probs of every adapter on it.
        affected = [name for name in (BASE_MODEL, *versions.adapters) if not adapter or name == adapter]
        for name in affected:
            self.fingerprints.pop(name, None)
        self._forget_comparisons(affected)

    def _forget_comparisons(self, adapters: Collection[str]) -> None:
        for server in self.servers.values():
            server.compared = {
                name: outcome for name, outcome in server.compared.items() if name not in adapters
            }

    def _adopt_new_model(self, roots: list[str]) -> None:
        """Takes the weights of these servers for a new model, which no stored token belongs to."""
        log.warning("%s has other weights than those of the stored tokens, which are dropped", roots[0])
        self.versions = self.versions.after_new_model()
        self._note_new_weights(BASE_MODEL)
        self._initial_checkpoints = set()
        for root in roots:
            self._initial_checkpoints |= {self.servers[root].path or "", self.servers[root].checkpoint}
        for server in self.servers.values():
            server.version = self.versions.version
            server.base_version = self.versions.version
            server.needs_comparison = True

    def _trust(self, root: str) -> None:
        """Lets the process that is now at this address serve, since it has the newest weights."""
        server = self.servers[root]
        if server.is_locked:  # We cannot examine this process, and all that we know may be of an earlier one.
            server.started = None
            server.label = None
            server.path = None
            server.connection_broke = False
            server.was_seen = True
        server.needs_comparison = False
        self._set_problem(root, None)

    def _set_problem(self, root: str, problem: str | None) -> None:
        if problem and problem != self.servers[root].problem:
            log.warning("%s serves nothing until it is given the right weights: %s", root, problem)
        self.servers[root].problem = problem


def _is_same_process(server: ServerState, report: PollReport) -> bool:
    """Whether the report comes from the process that `server` describes."""
    if report.started is not None and server.started is not None:
        return report.started == server.started
    # vLLM with several API servers gives no start time. But a restart would have reset an update's label.
    is_label_of_an_update = report.label not in (None, UNLABELLED, server.first_label)
    if is_label_of_an_update and report.label == server.label:
        return True
    return report.is_same_connection and not server.connection_broke


def _differs(old: str | None, new: str | None) -> bool:
    """Whether both values are known, and are not the same."""
    return old is not None and new is not None and old != new


def _largest_group(fingerprints: Mapping[str, Fingerprint]) -> list[str]:
    """The most servers that agree among themselves, or none if another group is as large."""
    groups: list[list[str]] = []
    for root, fingerprint in fingerprints.items():
        for group in groups:
            if not fingerprints[group[0]].differs(fingerprint):
                group.append(root)
                break
        else:
            groups.append([root])
    groups.sort(key=len, reverse=True)
    is_tie = len(groups) > 1 and len(groups[0]) == len(groups[1])
    return groups[0] if groups and not is_tie else []
