"""What the trainer's reports do to the kept calls: which go, which are cut, and when replay opens."""

import asyncio
import dataclasses
import logging

import numpy as np

from rl_checkpoint import config
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.catch_up import Checkpoint, Steps
from rl_checkpoint.gateway.entries import mapped
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.kept_calls import KeptCalls
from rl_checkpoint.gateway.settings import CONTROL, TRAFFIC_LOG, Settings
from rl_checkpoint.gateway.storage import Storage
from rl_checkpoint.gateway.trained import Trained
from rl_checkpoint.weights.versions import suffix_pattern
from rl_checkpoint.wire.streams import Json

log = logging.getLogger(TRAFFIC_LOG)


class Reports:
    """Each public method answers the route of its name. One report is taken at a time."""

    def __init__(
        self, settings: Settings, storage: Storage, fleet: Fleet, calls: KeptCalls, steps: Steps
    ) -> None:
        self._settings, self._storage, self._fleet = settings, storage, fleet
        self._calls, self._steps = calls, steps
        self._tracker, self._watcher = fleet.tracker, fleet.watcher
        self._reporting = asyncio.Lock()
        self._max_staleness: int | None = None
        self._may_have_lost_reports = True
        """Until the next save or restore: a `serving` that was never stored dies with its gateway."""

    def use_suffix(self, adapter_suffix: str | None) -> None:
        """None keeps the one that is stored."""
        versions = self._tracker.versions
        suffix = adapter_suffix or versions.adapter_suffix
        try:
            suffix_pattern(suffix or "")
        except InvalidValueError as error:  # An earlier release has stored it.
            log.warning("the stored adapter suffix is not used: %s", error)
            suffix = None
        self._tracker.versions = dataclasses.replace(versions, adapter_suffix=suffix)

    async def serving(self, step: int, trained: list[str] | None) -> Json:
        """The upstreams hold the weights of this step now."""
        index, steps = self._calls.index, self._steps
        async with self._reporting:
            saved = self._tracker.versions.saved
            if trained is None and saved and saved.step >= step:
                trained = []  # A save of this step has taken its calls, and later ones are not in it.
            calls = await self._calls_in(trained)
            await self._watcher.check_all()  # The update may have gone around us a moment ago.
            if step != steps.step:
                self._tracker.announced()
            if steps.has_missed_update(step):
                await self._fleet.updates.count_unseen()
            steps.serving(step, calls)
            index.spare(steps.used())
            await self._watcher.publish()
            # Otherwise an evaluation that the restart has skipped would answer the next one.
            if (limit := self._max_staleness) is not None:
                versions = self._tracker.versions
                index.close_replay(index.whose_first_version(lambda first: versions.age(first) > limit))
            await self._storage.save()
        return {"version": self._tracker.versions.version} | steps.status()

    async def _calls_in(self, trained: list[str] | None) -> Trained:
        """A trainer that lists no calls is taken to have trained all that it has had to their end."""
        await self._calls.until_settled(trained)
        table = self._calls.table
        if trained is not None:
            return Trained.of_ids(table, trained, self._calls.index.last_number)
        rows = table.rows(table["delivered"] & ~(table["is_replayable"] | np.isnan(table["ended"])))
        calls = Trained.of_rows(table, rows)
        return calls.only(~np.isin(calls.numbers, self._steps.trained_until()))

    async def saved(self, checkpoint: Checkpoint, trained: list[str] | None) -> Json:
        """The trainer has saved. Calls that only `serving` has listed stay until the next save."""
        index, table, steps = self._calls.index, self._calls.table, self._steps
        async with self._reporting:
            calls = await self._calls_in(trained)
            listed, previous = table.rows_with(calls.numbers), self._tracker.versions.saved
            first = table.entry(int(listed.min())).number if len(listed) else None
            keys = table["key"][np.append(listed, table.rows_with(steps.trained_until(checkpoint.step)))]
            earlier = table.rows_with(steps.trained_until(previous.step if previous else -1))
            released = index.remove(np.append(listed, earlier), "trained")
            index.remove_biased(keys)
            self._remove_unlisted(checkpoint.step, is_listed=trained is not None)
            self._may_have_lost_reports = False
            await self._calls.release()
            await self._watcher.check_all()  # The last update may have gone around us a moment ago.
            self._storage.reports += 1
            steps.saved(checkpoint, calls, first)
            await self._record()
        return {"version": self._tracker.versions.version, "released": released}

    def _remove_unlisted(self, step: int, *, is_listed: bool) -> None:
        """Removes the calls of which no list says whether the checkpoint of this step has them.

        Those that are still running go too, since alone they would be too long a sample.
        """
        index, table = self._calls.index, self._calls.table
        if not is_listed:
            index.remove(table.rows(~table["is_replayable"]), "unlisted")
        elif self._may_have_lost_reports and self._steps.lacks_a_report(step):
            is_earlier = table["number"] < np.uint64(index.start << 32)
            index.remove(table.rows(is_earlier & ~table["is_replayable"]), "unlisted")

    async def restored(
        self, checkpoint: Checkpoint, max_staleness: int | None, adapter_suffix: str | None, catch_up: bool
    ) -> Json:
        """The trainer has started over from a checkpoint, whose weights the upstreams hold now."""
        tracker, calls, steps = self._tracker, self._calls, self._steps
        index, table = calls.index, calls.table
        await self._fleet.updates.abandon()
        await self._watcher.check_all()
        await self._fleet.forget_departed()
        # A waiting retry must not claim a call before it has been cut.
        async with self._reporting, calls.rearranging:
            calls.order.end()
            await calls.end_requests("the trainer has restored a checkpoint")
            index.remove(table.rows_with(steps.trained_until(checkpoint.step)), "trained")
            if first := steps.spoiled_after(checkpoint):
                index.remove(table.rows(table["number"] > np.uint64(first[0] << 32 | first[1])), "trained")
            await calls.release()
            tokens = await calls.count_tokens()
            self.use_suffix(adapter_suffix)
            self._max_staleness = max_staleness
            tracker.announced()
            steps.restored(checkpoint, tokens, max_staleness or 0, catches_up=catch_up)
            index.needs_same_weights = index.doubts_restart = self._may_have_lost_reports = False
            index.spare(steps.used())
            await self._watcher.publish()
            cut = await calls.take_stock(replay=True)
            keep = self._settings.keep_versions
            await calls.expire(keep if max_staleness is None else min(max_staleness, keep))
            self._queue_finished_calls()
        await self._record()
        return {"version": tracker.versions.version, "calls": len(index), "tokens_cut": cut} | steps.status()

    def _queue_finished_calls(self) -> None:
        """In a catch-up they return in the order in which they ended, step after step."""
        if step_of := self._steps.pending_steps():
            table = self._calls.table
            rows = table.rows(~np.isnan(table["ended"]))
            steps = mapped(table["newest"][rows], lambda version: step_of.get(version, -1))
            table["turn"][:] = 0
            table.set(rows[np.lexsort([table["ended"][rows], steps])], turn=np.arange(1, len(rows) + 1))
            self._calls.order.begin()

    async def replay(self) -> Json:
        """The clients have started over, on the weights that the upstreams have had all along."""
        calls, index = self._calls, self._calls.index
        if self._tracker.versions.was_updated:
            raise refusal(
                409, f"the weights have been updated, so POST to {CONTROL}restored which they are now"
            )
        async with self._reporting, calls.rearranging:
            await calls.end_requests("the clients have started over")
            index.needs_same_weights = self._tracker.is_pinned = True
            index.doubts_restart = False
            await calls.take_stock(replay=True)
        await self._storage.save()  # The calls that it has dropped must not come back with a restart.
        log.info("%s", status.of_stored_calls(calls.table, replays=True))
        return {"calls": len(index)}

    async def _record(self) -> None:
        await self._watcher.publish()
        if not await self._storage.save(2 * config.DEFAULT_TIMEOUT):
            raise refusal(503, f"the gateway has taken note, but could not save: {self._storage.error}")
