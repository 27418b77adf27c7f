"""The gateway's one owner of the store and the index of calls. It takes the trainer's reports.

Invariant: the index has every call that a request may claim, and names the replica that holds it. Only a
timer, news of the weights and the trainer's own reports cause a save. No reply does.
"""

import asyncio
import dataclasses
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rl_checkpoint import Prefix, config
from rl_checkpoint.errors import InvalidValueError, SaveError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.catch_up import Checkpoint, Steps, logged_names
from rl_checkpoint.gateway.deliveries import Deliveries
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.index import Ending, Entry, Extent, IdempotencyKey, Index, Lookup
from rl_checkpoint.gateway.members import Member, Members, ReplicaDiedError, ReplicaInterface
from rl_checkpoint.gateway.reply_order import ReplyOrder
from rl_checkpoint.gateway.settings import CONTROL, MAX_KEPT, TRAFFIC_LOG, Settings
from rl_checkpoint.gateway.storage import State, Storage, in_thread
from rl_checkpoint.weights.versions import Versions, suffix_pattern
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire.streams import VLLM, Json

log = logging.getLogger(TRAFFIC_LOG)


class Claimed(NamedTuple):
    """A call for one sample. `moved` brings it from another replica."""

    entry: Entry
    moved: Prefix | None
    is_new: bool
    is_queued: bool = False
    """Whether it must wait for its `turn`."""


class Control:
    """Use it from one event loop: add the `members`, `start` it, and `run` it."""

    def __init__(self, settings: Settings, storage: Storage) -> None:
        self._settings, self._storage = settings, storage
        self.members = Members()
        self.fleet = Fleet(settings, self.members, self._announce, self.save)
        self._tracker = self.fleet.tracker
        self._watcher = self.fleet.watcher
        self._freed = asyncio.Event()
        self._rearranging = asyncio.Lock()
        """Held while calls are cut or moved."""
        self._reporting = asyncio.Lock()
        """Held for each of the trainer's reports."""
        self._order = ReplyOrder()
        self._max_staleness: int | None = None
        self._may_have_lost_reports = True
        """Until the next save or restore: a `serving` that was never stored dies with its gateway."""

    async def start(self) -> None:
        """Restores the calls onto the members, and begins to watch the upstreams and to save."""
        settings = self._settings
        self._state, later = await self._storage.restore(self._captures)
        self._deliveries = await in_thread(Deliveries.open, settings.store, self._state.salt)
        if self._state.weights:
            self._tracker.load(self._state.weights)
        replays = settings.replay or (bool(settings.command) and not self._tracker.versions.was_updated)
        self._tracker.is_pinned = replays
        self._steps = Steps(self._tracker, self._storage.record_catch_up, settings.catch_up_steps)
        if self._state.steps:
            self._steps.load(self._state.steps)
        self._use_suffix(settings.adapter_suffix)
        self._index = Index(self._state.start, self._state.lent_seeds)
        self._index.needs_same_weights = replays
        self._index.doubts_restart = replays and not settings.command
        self._index.used = self._steps.used()
        for at, member in enumerate(self.members.values()):
            await member.replica.take(later[at :: len(self.members)])
        await self.fleet.start()
        await self._take_stock(replay=replays)
        await self._expire()
        await self._storage.start_saving(self._contents)
        log.info("%s", status.of_stored_calls(self._index.entries.values(), replays=replays))

    async def run(self) -> None:
        """Watches the upstreams, and lets calls expire. It ends only if another writer takes the store."""
        tasks = [asyncio.create_task(self.fleet.run()), asyncio.create_task(self._keep_store())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _keep_store(self) -> None:
        due = time.monotonic() + config.GATEWAY_SAVE_EVERY
        was_kept = dict.fromkeys(self._index.entries)
        while True:
            await asyncio.sleep(config.UPSTREAM_POLL_DOWN)
            self._storage.saver.check()
            if time.monotonic() > due:
                due = time.monotonic() + config.GATEWAY_SAVE_EVERY
                await self._expire()
                if not self._storage.error:  # Until then, the store may still have calls that have expired.
                    await self._deliveries.keep_only(was_kept.keys() | self._index.entries.keys())
                    was_kept = dict.fromkeys(self._index.entries)

    async def warm_up(self) -> None:
        """Call it before a harness starts. SGLang is left alone: it may sleep, and would then crash."""
        view = self._tracker.view()
        if view.known() and not view.locked() and self._watcher.kinds == {VLLM}:
            await self.members.ask_all(lambda replica: replica.warm_up())

    async def save(self) -> None:
        await self._storage.save()

    async def last_save(self) -> None:
        if not await self._storage.save(2 * config.DEFAULT_TIMEOUT, is_last=True):
            raise SaveError(f"the last save failed: {self._storage.error}")

    async def close(self) -> None:
        await self.fleet.close()

    def _contents(self) -> tuple[State, list[object]]:
        return self._state._replace(lent_seeds=list(self._index.lent_seeds)), self._captures

    def _use_suffix(self, adapter_suffix: str | None) -> None:
        versions = self._tracker.versions
        suffix = adapter_suffix or versions.adapter_suffix
        try:
            suffix_pattern(suffix or "")
        except InvalidValueError as error:  # An earlier release has stored it.
            log.warning("the stored adapter suffix is not used: %s", error)
            suffix = None
        self._tracker.versions = dataclasses.replace(versions, adapter_suffix=suffix)

    @property
    def _captures(self) -> list[object]:
        return [member.capture for member in list(self.members.values())]

    async def _announce(self, _: View) -> None:
        """The news may settle a lost step, so the replicas get a newer view than the one that has come."""
        gone = []
        if dropped := self._steps.judge():
            index = self._index
            biased = index.begun_after_a_cut(lambda call: bool(call.extent and call.extent.newest in dropped))
            gone = index.remove(biased, "after_a_cut") + index.forget(dropped)
            self._order.reset()
        state = self._state._replace(weights=self._tracker.to_stored(), steps=self._steps.to_stored())
        if state != self._state:
            self._state = state
            self._storage.saver.request()
        self.fleet.updates.review()
        view = self._tracker.view()
        await self.members.ask_all(lambda replica: replica.show(view, state.salt))
        await self._release(gone)

    async def _take_stock(self, *, replay: bool) -> int:
        """Makes the index agree with the replicas, once they have cut the tokens of lost weights."""
        index, versions = self._index, self._tracker.versions
        found = await self.members.ask_all(lambda replica: replica.inventory(versions.kept))
        entries = sorted((entry for some, _ in found for entry in some), key=lambda entry: entry.number)
        kept = {entry.call_id for entry in entries}
        index.remove(
            [entry for call_id, entry in index.entries.items() if call_id not in kept], "lost_weights"
        )
        index.remove(index.entries.values(), None)
        self._admit(entries, replay=replay)
        await self._release(index.remove_older_twins(entries))
        if replay and (biased := index.begun_after_a_cut(lambda call: call.is_cut)):
            log.warning("%d whole calls are generated again: they began beside one that was cut", len(biased))
            await self._release(index.remove(biased, "after_a_cut"))
        index.counts["tokens", "of_lost_weights"] += (cut := sum(tokens for _, tokens in found))
        return cut

    def _admit(self, entries: list[Entry], *, replay: bool) -> None:
        versions = self._tracker.versions
        for entry in entries:
            assert entry.extent is not None
            self._index.add(entry)
            entry.delivered |= entry.call_id in self._deliveries
            entry.is_orphan = not (entry.delivered or entry.given_up)
            # A call that a kill has cut still had its client when its newest token came.
            newest = versions.depths.get(versions.now(entry.extent.newest), 0)
            entry.left_at = max(entry.left_at or 0, newest)
            self._index.free(entry, entry.extent, replay=replay)
        self._tell_freed()

    def _tell_freed(self) -> None:
        self._freed.set()
        self._freed = asyncio.Event()

    async def _release(self, entries: Iterable[Entry]) -> None:
        held = defaultdict(list)
        for entry in entries:
            held[entry.holder].append(entry.call_id)
        if held:
            self._tell_freed()
            releases = [
                self.members[name].replica.release(ids) for name, ids in held.items() if name in self.members
            ]
            await asyncio.gather(*releases, return_exceptions=True)

    async def _expire(self, versions: int | None = None) -> None:
        settings, index, weights = self._settings, self._index, self._tracker.versions
        limit = settings.keep_versions if versions is None else versions
        since = time.time() - settings.keep_seconds
        gone = index.expire(lambda entry: entry.began < since, "seconds")
        gone += index.expire(lambda entry: _oldest(entry, weights) < weights.first_version, "lost_weights")
        spared = self._steps.needed(limit) if versions is None else set()
        gone += index.expire(
            lambda entry: weights.age(oldest := _oldest(entry, weights)) > limit and oldest not in spared,
            "versions",
        )
        await self._release(gone + index.shrink(MAX_KEPT, settings.keep_bytes))

    async def claim(self, name: str, lookups: list[Lookup], ticket: IdempotencyKey | None) -> list[Claimed]:
        """A call for each lookup, for the replica `name`."""
        index = self._index
        if index.close_replay_if_clients_live(lookups):
            log.warning(
                "replay is closed again: the first request is a retry, so its harness has not started over"
            )
        while True:
            freed = self._freed
            if awaited := [entry.call_id for entry in index.awaited(lookups, ticket)]:
                await self.members.ask_all(partial(_show_retry, awaited))
                await freed.wait()
                continue
            async with self._rearranging:
                if not index.awaited(lookups, ticket):
                    entries = index.claim(lookups, ticket, self._tracker.versions, time.time())
                    await self._release(index.remove_older_twins(entries))
                    claimed = [await self._hand_to(name, entry) for entry in entries]
                    break
        await self._deliveries.note((entry.call_id for entry in entries), are_delivered=False)
        return claimed

    async def _hand_to(self, name: str, entry: Entry) -> Claimed:
        holder, entry.holder = entry.holder, name
        is_queued = entry.call_id in self._order
        if holder in ("", name):
            return Claimed(entry, None, not holder, is_queued)
        try:
            return Claimed(entry, await self.members[holder].replica.give(entry.call_id), False, is_queued)
        except (KeyError, InvalidValueError, ReplicaDiedError):
            self._index.counts["calls_dropped", "replica_died"] += 1
            return Claimed(entry, None, True)

    async def turn(self, call_id: str) -> None:
        await self._order.turn(call_id)

    async def delivering(self, call_ids: list[str]) -> None:
        await self._deliveries.note(call_ids, are_delivered=True)

    async def leave(self, call_ids: list[str], ending: Ending) -> None:
        for call_id in call_ids:
            if entry := self._index.entries.get(call_id):
                entry.given_up = ending.given_up
                self._index.leave(entry)

    async def settle(
        self, name: str, extents: dict[str, Extent | None], ending: Ending, replays: bool
    ) -> None:
        """A request on the replica `name` is over. It has released the calls that have no extent.

        With `replays`, its client has seen nothing of them, and replay gives them to the next request.
        """
        index, strays = self._index, []
        for call_id, extent in extents.items():
            if (entry := index.entries.get(call_id)) is None:
                strays += [call_id] if extent else []
            elif extent is None:
                index.remove([entry], None)
            else:
                entry.delivered, entry.given_up = ending
                entry.left_at = self._tracker.versions.depth
                entry.left = time.time()
                index.free(entry, extent, replay=replays)
        self._tell_freed()
        if strays and name in self.members:
            await self.members[name].replica.release(strays)
        await self._release(index.shrink(MAX_KEPT, self._settings.keep_bytes))

    async def replace(self, name: str, opening: Awaitable[tuple[str, Member]]) -> None:
        """Hands what is durable of a dead replica's calls to the others, and then takes in its successor."""
        del self.members[name]
        self.fleet.quarantine.forget(name)
        if self.members:
            await self._recover(name)
        has_survivors = bool(self.members)
        self.members |= [await opening]
        await self._watcher.publish()
        if not has_survivors:
            await self._recover(name)

    async def _recover(self, name: str) -> None:
        async with self._rearranging:
            lost = self._index.remove(
                [one for one in self._index.entries.values() if one.holder == name], None
            )
            assignment = await self._storage.recover(name, self._captures, [entry.call_id for entry in lost])
            versions = self._tracker.versions.kept
            was_replayable = {entry.call_id for entry in lost if entry.is_replayable}
            for survivor in set(assignment.values()):
                call_ids = [call_id for call_id, holder in assignment.items() if holder == survivor]
                entries, _ = await self.members[survivor].replica.inventory(versions, call_ids)
                for entry in entries:
                    self._admit([entry], replay=entry.call_id in was_replayable)
            self._tell_freed()

    async def serving(self, step: int, trained: list[str] | None) -> Json:
        """The upstreams hold the weights of this step now."""
        async with self._reporting:
            if trained is None:  # A save of this step has taken its calls, and later ones are not in it.
                saved = self._tracker.versions.saved
                trained = [] if saved and saved.step >= step else await self._delivered()
            names = await self._names_of(trained)
            await self._watcher.check_all()  # The update may have gone around us a moment ago.
            if step != self._steps.step:
                self._tracker.announced()
            if self._steps.has_missed_update(step):
                await self.fleet.updates.count_unseen()
            self._steps.serving(step, names)
            self._index.used = self._steps.used()
            await self._watcher.publish()
            # Otherwise an evaluation that the restart has skipped would answer the next one.
            if (limit := self._max_staleness) is not None:
                versions = self._tracker.versions
                self._index.close_replay(lambda entry: versions.age(_oldest(entry, versions)) > limit)
            await self.save()
        return {"version": self._tracker.versions.version} | self._steps.status()

    async def _until_settled(self, call_ids: Iterable[str]) -> None:
        """A trainer can have its reply a moment before the replica has told us how that call ended."""
        entries = self._index.entries
        with suppress(TimeoutError):
            async with asyncio.timeout(config.GRACE):
                for call_id in call_ids:
                    while call_id in entries and entries[call_id].is_busy:
                        await self._freed.wait()

    async def _delivered(self) -> list[str]:
        """What a trainer that lists no calls is taken to have trained: all that it has had to their end."""
        entries = self._index.entries
        await self._until_settled(list(entries))
        return [
            call_id
            for call_id, entry in entries.items()
            if entry.delivered
            and not (entry.is_replayable or entry.is_cut or call_id in self._steps.trained_by)
        ]

    async def _names_of(self, trained: list[str]) -> dict[str, str]:
        entries = self._index.entries
        await self._until_settled(trained)
        extents = {call_id: entries[call_id].extent if call_id in entries else None for call_id in trained}
        return logged_names(
            (call_id, extent.newest if extent else None) for call_id, extent in extents.items()
        )

    def _entries_of(self, call_ids: Iterable[str]) -> list[Entry]:
        return [self._index.entries[call_id] for call_id in self._index.entries.keys() & call_ids]

    async def saved(self, checkpoint: Checkpoint, trained: list[str] | None) -> Json:
        """The trainer has saved. Calls that only `serving` has listed stay until the next save."""
        index, steps = self._index, self._steps
        async with self._reporting:
            is_listed = trained is not None
            trained = await self._delivered() if trained is None else trained
            names = await self._names_of(trained)
            covered = self._entries_of([*trained, *steps.trained_until(checkpoint.step)])
            previous = self._tracker.versions.saved
            spent = [*trained, *(steps.trained_until(previous.step) if previous else ())]
            gone = index.remove(self._entries_of(spent), "trained")
            biased = index.remove(index.biased_by(covered), "given_up")
            biased += index.remove(self._perhaps_trained(checkpoint.step, is_listed=is_listed), "unlisted")
            self._may_have_lost_reports = False
            await self._release(gone + biased)
            await self._watcher.check_all()  # The last update may have gone around us a moment ago.
            self._storage.reports += 1
            steps.saved(checkpoint, names, gone)
            await self._record()
        return {"version": self._tracker.versions.version, "released": len(gone)}

    def _perhaps_trained(self, step: int, *, is_listed: bool) -> list[Entry]:
        """The calls of which no list says whether the checkpoint of this step has them.

        Those that are still running go too, since alone they would be too long a sample.
        """
        asked_for = (entry for entry in self._index.entries.values() if not entry.is_replayable)
        if not is_listed:
            return list(asked_for)
        if self._may_have_lost_reports and self._steps.lacks_a_report(step):
            return [entry for entry in asked_for if entry.number[0] < self._state.start]
        return []

    async def restored(
        self, checkpoint: Checkpoint, max_staleness: int | None, adapter_suffix: str | None, catch_up: bool
    ) -> Json:
        """The trainer has started over from a checkpoint, whose weights the upstreams hold now."""
        tracker, index, steps = self._tracker, self._index, self._steps
        await self.fleet.updates.abandon()
        await self._watcher.check_all()
        await self.fleet.forget_departed()
        # A waiting retry must not claim a call before it has been cut.
        async with self._reporting, self._rearranging:
            self._order.reset()
            await self.members.ask_all(
                lambda replica: replica.end_requests("the trainer has restored a checkpoint")
            )
            await self._release(index.remove(steps.spent(checkpoint, index.entries.values()), "trained"))
            tokens = sum(await self.members.ask_all(lambda replica: replica.count_tokens()), Counter[int]())
            self._use_suffix(adapter_suffix)
            self._max_staleness = max_staleness
            tracker.announced()
            steps.restored(checkpoint, tokens, max_staleness or 0, catches_up=catch_up)
            index.needs_same_weights = index.doubts_restart = self._may_have_lost_reports = False
            index.used = steps.used()
            await self._watcher.publish()
            cut = await self._take_stock(replay=True)
            keep = self._settings.keep_versions
            await self._expire(keep if max_staleness is None else min(max_staleness, keep))
            self._order.reset(steps.in_order_of_ending(index.entries.values()))
        await self._record()
        answer = {"version": tracker.versions.version, "calls": len(index.entries), "tokens_cut": cut}
        return answer | steps.status()

    async def replay(self) -> Json:
        """The clients have started over, on the weights that the upstreams have had all along."""
        index = self._index
        if self._tracker.versions.was_updated:
            raise refusal(
                409, f"the weights have been updated, so POST to {CONTROL}restored which they are now"
            )
        async with self._reporting, self._rearranging:
            await self.members.ask_all(lambda replica: replica.end_requests("the clients have started over"))
            index.needs_same_weights = self._tracker.is_pinned = True
            index.doubts_restart = False
            await self._take_stock(replay=True)
        await self.save()  # The calls that it has dropped must not come back with a restart.
        log.info("%s", status.of_stored_calls(index.entries.values(), replays=True))
        return {"calls": len(index.entries)}

    async def _record(self) -> None:
        await self._watcher.publish()
        if not await self._storage.save(2 * config.DEFAULT_TIMEOUT):
            raise refusal(503, f"the gateway has taken note, but could not save: {self._storage.error}")

    async def status(self) -> Json:
        tracker, index = self._tracker, self._index
        reports = await self.members.ask_all(lambda replica: replica.report())
        counts: dict[str, Any] = {}
        for (name, kind), count in sorted(sum(reports, index.counts + Counter(self.fleet.counts)).items()):
            counts.setdefault(name, {})[kind] = count
        return {
            "version": tracker.versions.version,
            "updating": tracker.is_updating,
            "saved_step": tracker.versions.saved and tracker.versions.saved.step,
            "step": self._steps.step,
            **self._steps.status(),
            **await self.fleet.status(),
            "replicas": len(reports),
            "replayable": sum(entry.is_replayable for entry in index.entries.values()),
            "kept": {"calls": len(index.entries), "bytes": index.nbytes},
            "counts": counts,
            "store": {"error": self._storage.error} | await self._storage.metrics(self._captures),
        }


def _show_retry(call_ids: list[str], replica: ReplicaInterface) -> Awaitable[None]:
    return replica.show_retry(call_ids)


def _oldest(entry: Entry, versions: Versions) -> int:
    return entry.extent.oldest if entry.extent else versions.version
