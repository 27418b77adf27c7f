"""Assigns a pool's groups to workers, collects the episodes' outcomes, and moves a dead worker's groups.

Invariant: a failure costs only its own episode. The others of its group are neither stopped nor redrawn.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from rl_checkpoint import Checkpointer, Prefix, config
from rl_checkpoint.checkpoint.hooks import catch_up_of, later_calls
from rl_checkpoint.errors import CheckpointError, EpisodeError, EpisodeTimeoutError, ReplayError
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.rollouts import episode
from rl_checkpoint.rollouts.episode import DroppedWorkError, EpisodeAssignment, RecordedFailureError
from rl_checkpoint.rollouts.position import DatasetPosition, DrawnGroup, call_ids_of, group_name
from rl_checkpoint.rollouts.worker import LONGEST_WAITS, WaitingEpisode
from rl_checkpoint.rollouts.worker_set import PoolWorker, WorkerSet

log = logging.getLogger("rl_checkpoint")

_WAITS = {
    episode.TURN: "the end of a turn",
    episode.WEIGHTS: "its server to get the right weights",
    episode.SAVE: "a save before the step {}",
    episode.STEP: "the step {}",
    episode.ENVIRONMENT: "the environment {}",
    episode.CODE: "its own code",
}
"""How a message names each kind of wait."""


class GroupScheduler:
    """Runs the drawn groups of a pool on its workers.

    `retries` is how often a failed episode is tried again. `has_new_tasks` says that the dataset may have
    changed, so that a replay which takes another path starts over and does not fail.
    """

    def __init__(self, run: Checkpointer, workers: WorkerSet, retries: int, *, has_new_tasks: bool) -> None:
        self._run = run
        self._workers = workers
        self._retries = retries
        self._has_new_tasks = has_new_tasks
        self.positions: list[DatasetPosition] = []
        """The training's position, followed by that of an evaluation if one is under way."""

    @property
    def groups(self) -> Iterator[DrawnGroup]:
        """All drawn groups, of training and of an evaluation."""
        return (group for position in self.positions for group in position.drawn.values())

    @property
    def drops(self) -> int:
        """How many times a restart has dropped stored work of this run. It serves as the next generation."""
        return catch_up_of(self._run).steps.drops

    def release(self, worker: PoolWorker, call_ids: list[str]) -> None:
        """Has a worker stop and forget these calls."""
        self._workers.ask([worker], "release", call_ids)

    def place(self, groups: Sequence[DrawnGroup], assignment: Mapping[str, str]) -> None:
        """Notes which worker holds each group, from the `assignment` of a restore or a recovery."""
        workers = {worker.name: worker for worker in self._workers.ready}
        workers_by_group = {group_name(call_id): workers[name] for call_id, name in assignment.items()}
        for group in groups:
            group.worker = workers_by_group.get(group.name)
            for sample, call_id in zip(group.samples, group.call_ids, strict=True):
                sample.is_held = call_id in assignment

    def hand_out(self, position: DatasetPosition, groups: Sequence[DrawnGroup], run_id: str) -> None:
        """Starts each idle episode of these groups. A group with no worker goes to the least loaded one."""
        self.recover()
        groups = [group for group in groups if any(sample.is_idle for sample in group.samples)]
        if not (groups and self._workers.ready):
            return
        loads = Counter(group.worker for group in self.groups if not group.is_finished)
        idle = (
            group.call_id(index)
            for group in groups
            for index, sample in enumerate(group.samples)
            if sample.is_idle
        )
        later = read_later(later_calls(self._run), idle)
        tasks = position.tasks
        assigned: dict[PoolWorker, list[EpisodeAssignment]] = {}
        # An evaluation's label depends on the count of drops, so none of its calls can have lost any work.
        follows_dropped_work = not position.label and position.generation < self.drops
        for group in groups:
            if group.worker is None:
                group.worker = min(self._workers.ready, key=loads.__getitem__)
                loads[group.worker] += 1
            task = tasks.of_group(group.number)
            assignments = assigned.setdefault(group.worker, [])
            for index, (sample, call_id) in enumerate(zip(group.samples, group.call_ids, strict=True)):
                if sample.is_idle:
                    assignments.append(
                        EpisodeAssignment(
                            call_id=call_id,
                            sample=index,
                            task=task,
                            earlier=sample.earlier or later.get(call_id),
                            sampling=tasks.sampling,
                            run_id=run_id,
                            follows_dropped_work=follows_dropped_work,
                            play=tasks.play,
                        )
                    )
        for worker, assignments in assigned.items():
            self._workers.ask([worker], "play", assignments, self._workers.dead_ids)
            for assignment in assignments:
                if found := position.find(assignment.call_id):
                    sample = found[0].samples[assignment.sample]
                    sample.is_held = True
                    sample.is_playing = True

    def roll_forward(self, call_ids: Collection[str]) -> None:
        """Replaces the workers' copies of these calls by the longer ones that catching up has found."""
        while self._workers.dead:
            self._workers.wait_for_worker()
            self.recover()
        for worker in {group.worker for group in self.groups if group.worker}:
            held = {
                call_id for group in self.groups if group.worker is worker for call_id in group.held_call_ids
            }
            if prefixes := read_later(later_calls(self._run), held.intersection(call_ids)):
                self._workers.ask([worker], "replace", list(prefixes.values()))

    def recover(self) -> None:
        """Moves the groups of dead workers to the living ones, if there are any."""
        while self._workers.dead and self._workers.ready:
            dead = self._workers.dead[0]
            groups = [group for group in self.groups if group.worker is dead]
            # A finished episode is resumed from the pool's own copy, which may be newer than the sink's.
            finished = {prefix.call_id for group in groups for prefix in group.prefixes}
            calls = [call_id for call_id in call_ids_of(groups) if call_id not in finished]
            try:
                moved = self._run.recover(dead.name, self._workers.captures, calls=calls, group_by=group_name)
            except CheckpointError:
                known = len(self._workers.dead)
                self._workers.ask(list(self._workers.ready), "status")
                if len(self._workers.dead) == known:
                    raise
                continue  # A survivor has died too.
            self._workers.dead.remove(dead)
            self.place(groups, moved.assignment)
            for group in groups:
                self._note_death(group)

    def _note_death(self, group: DrawnGroup) -> None:
        """Makes a dead worker's group idle again, or fails it if too many workers have died playing it."""
        group.deaths += any(sample.is_playing for sample in group.samples)
        for sample in group.samples:
            if sample.is_playing and group.deaths >= config.POOL_DEATHS_PER_GROUP:
                sample.failure = EpisodeError(
                    f"{group.deaths} workers have died or stalled while they played it"
                )
            sample.earlier = sample.finished or sample.earlier
            sample.finished = None
            sample.is_playing = False
        group.deaths %= config.POOL_DEATHS_PER_GROUP

    def collect_outcomes(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for episodes to end, and notes their outcomes."""
        for call_id, outcome in self._workers.poll(timeout):
            for position in self.positions:
                if found := position.find(call_id):
                    self._note_outcome(position, *found, outcome)

    def _note_outcome(
        self, position: DatasetPosition, group: DrawnGroup, index: int, outcome: Prefix | EpisodeError
    ) -> None:
        """Keeps a finished episode. A failed one is replayed, redrawn, or left for `take` to raise."""
        sample = group.samples[index]
        sample.is_playing = False
        if isinstance(outcome, Prefix):
            sample.finished = outcome
        elif isinstance(outcome, DroppedWorkError):
            # The finished episodes start over too, because keeping only those would favour short ones.
            log.warning(
                "all groups that are not yet trained start over with new ids and keys, since steps with side "
                "effects may have run in the work that was dropped"
            )
            position.start_over(self.drops)
        elif isinstance(outcome, RecordedFailureError) or (
            self._has_new_tasks and isinstance(outcome, ReplayError)
        ):
            log.warning("a replay would fail as before, so the episode is drawn again: %s", outcome)
            position.redraw(group, [index])
        elif sample.retries < self._retries:
            sample.retries += 1
            log.warning("retry %d of %d, since %s", sample.retries, self._retries, outcome)
            if sample.retries > 1 or isinstance(outcome, ReplayError):
                position.redraw(group, [index])
        else:
            sample.failure = outcome

    def raise_failure(self, groups: Sequence[DrawnGroup]) -> None:
        """Raises the error of the first group that has failed episodes and none still playing.

        The failures are cleared, so that the next `take` replays those episodes.
        """
        for group in groups:
            failures = {index: sample.failure for index, sample in enumerate(group.samples) if sample.failure}
            if failures and all(sample.failure or sample.finished for sample in group.samples):
                for sample in group.samples:
                    sample.failure = None
                    sample.retries = 0
                # A `ReplayError` comes first, because it needs a redraw and another `take` would not help.
                first = min(failures.values(), key=lambda failure: not isinstance(failure, ReplayError))
                error = type(first)(f"samples {list(failures)} of group {group.number} have failed: {first}")
                error.group = group.number
                error.samples = list(failures)
                raise error from first.__cause__

    def timeout_error(self, groups: Sequence[DrawnGroup], seconds: float) -> EpisodeTimeoutError:
        """Returns the error for a timeout. It names the unfinished group whose episode has waited longest."""
        unfinished = {group.name: group for group in groups if not group.is_finished}
        waiting = [wait for wait in self._workers.waiting() if group_name(wait.call_id) in unfinished]
        first_name = group_name(waiting[0].call_id) if waiting else next(iter(unfinished), "")
        if group := unfinished.get(first_name):
            samples = [index for index, sample in enumerate(group.samples) if not sample.finished]
            what = f"samples {samples} of group {group.number} have not ended"
        else:
            samples = []
            what = "nothing was played"
        error = EpisodeTimeoutError(f"{what} within {seconds:g} s: {self._describe_waits(waiting)}")
        error.group = group.number if group else -1
        error.samples = samples
        return error

    def warn_of_waits(self, seconds: float) -> None:
        """Logs which episodes have waited longest, after the pool has waited `seconds` for its groups."""
        log.warning(
            "the pool has waited %.0f s for its groups: %s",
            seconds,
            self._describe_waits(self._workers.waiting()),
        )

    def wait_metrics(self) -> dict[str, float]:
        """For each kind of wait, names the training episode that has waited longest. Group -1 means none."""
        longest = dict.fromkeys(_WAITS, (0.0, -1, -1))
        for wait in reversed(self._workers.waiting()):
            if found := self.positions[0].find(wait.call_id):
                longest[wait.kind] = wait.seconds, found[0].number, found[1]
        return {
            f"longest_wait/{kind}/{name}": value
            for kind, values in longest.items()
            for name, value in zip(("seconds", "group", "sample"), values, strict=True)
        }

    def _describe_waits(self, waiting: Sequence[WaitingEpisode]) -> str:
        sentences = [
            f"episode {wait.call_id!r} has waited {wait.seconds:.1f} s for "
            + _WAITS[wait.kind].format(wait.name)
            for wait in waiting[:LONGEST_WAITS]
        ]
        return "; ".join(sentences) or (
            "no worker has answered" if self._workers.ready else "no worker is ready"
        )
