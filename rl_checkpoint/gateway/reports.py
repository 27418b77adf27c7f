"""Carries out the trainer's reports: which calls they drop or truncate, and when they open replay.

A trainer reports that it is `serving` a step's weights, has `saved` a checkpoint, or has `restored` one. A
harness whose weights never change asks for `replay` instead. `control_routes.py` parses these requests, and
`TrainerSteps` keeps what they say of steps and versions.

Invariant: a call that has gone into the trainer's checkpoint is never given out again, or it would be trained
on twice. So where the reports do not say which calls those are, all that could be among them are dropped.
"""

import asyncio
import dataclasses
import logging

import numpy as np

from rl_checkpoint import config
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.catch_up import TrainerCheckpoint, TrainerSteps
from rl_checkpoint.gateway.entries import joined_number, map_distinct
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.kept_calls import KeptCalls
from rl_checkpoint.gateway.settings import CONTROL, TRAFFIC_LOG, GatewaySettings
from rl_checkpoint.gateway.storage import Storage
from rl_checkpoint.gateway.trained import TrainedCalls
from rl_checkpoint.weights.versions import suffix_pattern
from rl_checkpoint.wire.streams import Json

log = logging.getLogger(TRAFFIC_LOG)


class ReportHandler:
    """Has a method for each report, which returns the JSON of the reply. It takes one report at a time."""

    def __init__(
        self, settings: GatewaySettings, storage: Storage, fleet: Fleet, calls: KeptCalls, steps: TrainerSteps
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._fleet = fleet
        self._calls = calls
        self._steps = steps
        self._tracker = fleet.tracker
        self._watcher = fleet.watcher
        self._report_lock = asyncio.Lock()
        self._max_staleness: int | None = None
        self._may_have_lost_reports = True
        """Whether the last gateway may have died with a `serving` unsaved. A save or a restore settles it."""

    def set_adapter_suffix(self, adapter_suffix: str | None) -> None:
        """Sets the pattern for the version suffix in an adapter's name. None keeps the stored pattern."""
        versions = self._tracker.versions
        suffix = adapter_suffix or versions.adapter_suffix
        try:
            suffix_pattern(suffix or "")
        except InvalidValueError as error:  # An earlier release has stored a pattern that RE2 does not take.
            log.warning("the stored adapter suffix is not used: %s", error)
            suffix = None
        self._tracker.versions = dataclasses.replace(versions, adapter_suffix=suffix)

    async def serving(self, step: int, trained: list[str] | None) -> Json:
        """The upstreams now hold the weights of `step`, which were trained on the calls with these ids.

        No call is dropped, since a catch-up needs them all. A step older than the last is refused with 409.
        """
        index = self._calls.index
        async with self._report_lock:
            saved = self._tracker.versions.saved
            if trained is None and saved and saved.step >= step:
                trained = []  # The save of this step has taken its calls, and later ones are not in it.
            trained_calls = await self._trained_calls(trained)
            await self._watcher.check_all()  # The update may have bypassed us a moment ago.
            if step != self._steps.step:
                self._tracker.announced()
            if self._steps.has_missed_update(step):
                await self._fleet.updates.count_unseen_update()
            self._steps.serving(step, trained_calls)
            index.protect_trained(self._steps.all_trained())
            await self._watcher.publish()
            # Replay closes for stale calls. Otherwise those of an evaluation that the restarted trainer has
            # skipped would answer its next evaluation.
            if (limit := self._max_staleness) is not None:
                versions = self._tracker.versions
                index.close_replay(index.began_under(lambda version: versions.age(version) > limit))
            await self._storage.save()
        return {"version": self._tracker.versions.version} | self._steps.status()

    async def _trained_calls(self, call_ids: list[str] | None) -> TrainedCalls:
        """The calls that a report lists. Without a list, all finished ones delivered since the last one."""
        await self._calls.until_settled(call_ids)
        table = self._calls.table
        if call_ids is not None:
            return TrainedCalls.of_ids(table, call_ids, self._calls.index.last_number)
        # A call that is still replayable was delivered before the restart, and not to this trainer.
        rows = table.rows(table["delivered"] & ~table["is_replayable"] & ~np.isnan(table["ended"]))
        return TrainedCalls.of_rows(table, rows).without(self._steps.trained_until())

    async def saved(self, checkpoint: TrainerCheckpoint, trained: list[str] | None) -> Json:
        """The trainer has written a checkpoint, so the calls with these ids are dropped.

        Calls that only `serving` has listed stay until the next save, since the trainer may yet go back to
        its previous checkpoint and catch up. The reply is 503 if the report could not be stored.
        """
        index = self._calls.index
        table = self._calls.table
        steps = self._steps
        async with self._report_lock:
            trained_calls = await self._trained_calls(trained)
            listed = table.rows_of_numbers(trained_calls.numbers)
            first_released = table.entry(int(listed.min())).number if len(listed) else None
            in_checkpoint = table.rows_of_numbers(steps.trained_until(checkpoint.step))
            trained_keys = table["key"][np.append(listed, in_checkpoint)]
            previous = self._tracker.versions.saved
            in_previous = table.rows_of_numbers(steps.trained_until(previous.step if previous else -1))

            released = index.remove(np.append(listed, in_previous), "trained")
            index.remove_biased(trained_keys)
            self._remove_unlisted(checkpoint.step, has_list=trained is not None)
            self._may_have_lost_reports = False
            await self._calls.release()

            await self._watcher.check_all()  # The last update may have bypassed us a moment ago.
            self._storage.trainer_saves += 1
            steps.saved(checkpoint, trained_calls, first_released)
            await self._publish_and_save()
        return {"version": self._tracker.versions.version, "released": released}

    def _remove_unlisted(self, step: int, *, has_list: bool) -> None:
        """Removes the calls of which no report says whether they went into the checkpoint of this step.

        Those that are still running go too, since keeping only those would favour long answers. Those that
        wait to be replayed stay, since this trainer has not had them.
        """
        index = self._calls.index
        table = self._calls.table
        if not has_list:
            index.remove(table.rows(~table["is_replayable"]), "unlisted")
        elif self._may_have_lost_reports and self._steps.lacks_a_report(step):
            is_of_an_earlier_start = table["number"] < np.uint64(joined_number(index.start, 0))
            index.remove(table.rows(is_of_an_earlier_start & ~table["is_replayable"]), "unlisted")

    async def restored(
        self,
        checkpoint: TrainerCheckpoint,
        max_staleness: int | None,
        adapter_suffix: str | None,
        catch_up: bool,
    ) -> Json:
        """The trainer has started over from a checkpoint, whose weights the upstreams now hold.

        Running requests end, tokens that can no longer be used are dropped, and replay opens. The arguments
        are those of `GatewayClient.restored`. The reply is 503 if the report could not be stored.
        """
        tracker = self._tracker
        steps = self._steps
        calls = self._calls
        index = calls.index
        table = calls.table
        await self._fleet.updates.abandon()
        await self._watcher.check_all()
        await self._fleet.forget_departed()
        # The second lock keeps a waiting retry from claiming a call before its lost tokens are dropped.
        async with self._report_lock, calls.placement_lock:
            calls.order.end()
            await calls.end_requests("the trainer has restored a checkpoint")
            index.remove(table.rows_of_numbers(steps.trained_until(checkpoint.step)), "trained")
            if number := steps.biased_after(checkpoint):
                index.remove(table.rows(table["number"] > np.uint64(joined_number(*number))), "trained")
            await calls.release()

            tokens = await calls.count_tokens()
            self.set_adapter_suffix(adapter_suffix)
            self._max_staleness = max_staleness
            tracker.announced()
            steps.restored(checkpoint, tokens, max_staleness or 0, catches_up=catch_up)
            self._may_have_lost_reports = False
            index.needs_same_weights = False
            index.is_restart_unproven = False
            index.protect_trained(steps.all_trained())
            await self._watcher.publish()

            tokens_cut = await calls.reconcile(replay=True)
            keep = self._settings.keep_versions
            await calls.expire(keep if max_staleness is None else min(max_staleness, keep))
            self._order_finished_calls()
        await self._publish_and_save()
        answer = {"version": tracker.versions.version, "calls": len(index), "tokens_cut": tokens_cut}
        return answer | steps.status()

    def _order_finished_calls(self) -> None:
        """If a catch-up begins, makes the finished calls return by step, and within it as they had ended."""
        step_of = self._steps.pending_steps()
        if not step_of:
            return
        table = self._calls.table
        rows = table.rows(~np.isnan(table["ended"]))
        steps = map_distinct(table["newest"][rows], lambda version: step_of.get(version, -1))
        table["reply_place"][:] = 0
        table.set(rows[np.lexsort([table["ended"][rows], steps])], reply_place=np.arange(1, len(rows) + 1))
        self._calls.order.begin()

    async def replay(self) -> Json:
        """The clients have started over, on the weights that the upstreams have had all along.

        Running requests end, and replay opens. It is refused with 409 if the weights were ever updated.
        """
        calls = self._calls
        if self._tracker.versions.was_updated:
            raise refusal(
                409, f"the weights have been updated, so POST to {CONTROL}restored which they are now"
            )
        async with self._report_lock, calls.placement_lock:
            await calls.end_requests("the clients have started over")
            self._tracker.is_pinned = True
            calls.index.needs_same_weights = True
            calls.index.is_restart_unproven = False
            await calls.reconcile(replay=True)
        await self._storage.save()  # The calls that were just dropped must not come back with a restart.
        log.info("%s", status.of_stored_calls(calls.table, replays=True))
        return {"calls": len(calls.index)}

    async def _publish_and_save(self) -> None:
        await self._watcher.publish()
        if not await self._storage.save(2 * config.DEFAULT_TIMEOUT):
            raise refusal(503, f"the gateway has taken note, but could not save: {self._storage.error}")
