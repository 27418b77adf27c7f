"""Puts drawn groups on workers, hears how their episodes end, and moves them when a worker is lost.

Invariant: a failure costs only its own episode. The others of its group are neither stopped nor drawn again.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from rl_checkpoint import Checkpointer, Prefix, config
from rl_checkpoint.checkpoint.hooks import catch_up_of, later_calls
from rl_checkpoint.errors import CheckpointError, EpisodeError, EpisodeTimeoutError, ReplayError
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.rollouts import episode
from rl_checkpoint.rollouts.episode import Assignment, DroppedWorkError, SpentError
from rl_checkpoint.rollouts.position import Drawn, Position, call_ids_of, group_name
from rl_checkpoint.rollouts.worker import LONGEST_WAITS, Waiting
from rl_checkpoint.rollouts.worker_set import Member, WorkerSet

log = logging.getLogger("rl_checkpoint")

_WAITS = {
    episode.TURN: "the end of a turn",
    episode.WEIGHTS: "its server to get the right weights",
    episode.SAVE: "a save before the step {}",
    episode.STEP: "the step {}",
    episode.ENVIRONMENT: "the environment {}",
    episode.CODE: "its own code",
}


class Scheduler:
    """`positions` are the training's, and after it that of an evaluation which is under way."""

    def __init__(self, run: Checkpointer, workers: WorkerSet, retries: int, *, has_new_tasks: bool) -> None:
        self._run, self._workers, self._retries, self._has_new_tasks = run, workers, retries, has_new_tasks
        self.positions: list[Position] = []

    @property
    def groups(self) -> Iterator[Drawn]:
        return (group for position in self.positions for group in position.drawn.values())

    @property
    def drops(self) -> int:
        return catch_up_of(self._run).steps.drops

    def release(self, holder: Member, call_ids: list[str]) -> None:
        self._workers.ask([holder], "release", call_ids)

    def place(self, groups: Sequence[Drawn], assignment: Mapping[str, str]) -> None:
        """Notes where a restore or a recovery has put these groups' calls."""
        members = {member.name: member for member in self._workers.ready}
        holders = {group_name(call_id): members[name] for call_id, name in assignment.items()}
        for group in groups:
            group.holder = holders.get(group.name)
            for sample, call_id in zip(group.samples, group.call_ids, strict=True):
                sample.is_held = call_id in assignment

    def hand_out(self, position: Position, groups: Sequence[Drawn], run_id: str) -> None:
        """Starts each episode of these groups that is waiting for a worker."""
        self.recover()
        groups = [group for group in groups if any(sample.is_idle for sample in group.samples)]
        if not (groups and self._workers.ready):
            return
        loads = Counter(group.holder for group in self.groups if not group.is_finished)
        idle = (
            group.call_id(at) for group in groups for at, sample in enumerate(group.samples) if sample.is_idle
        )
        later = read_later(later_calls(self._run), idle)
        tasks, assigned = position.tasks, dict[Member, list[Assignment]]()
        # An evaluation has the count of drops in its label, so no dropped work can be of its calls.
        follows_dropped_work = not position.label and position.generation < self.drops
        for group in groups:
            if group.holder is None:
                group.holder = min(self._workers.ready, key=loads.__getitem__)
                loads[group.holder] += 1
            task = tasks.of_group(group.number)
            assigned.setdefault(group.holder, []).extend(
                Assignment(
                    call_id,
                    at,
                    task,
                    sample.earlier or later.get(call_id),
                    tasks.sampling,
                    run_id,
                    follows_dropped_work,
                    tasks.play,
                )
                for at, (sample, call_id) in enumerate(zip(group.samples, group.call_ids, strict=True))
                if sample.is_idle
            )
        for member, assignments in assigned.items():
            self._workers.ask([member], "play", assignments, self._workers.dead_ids)
            for assignment in assignments:
                if found := position.find(assignment.call_id):
                    sample = found[0].samples[assignment.sample]
                    sample.is_held = sample.is_playing = True

    def roll_forward(self, call_ids: Collection[str]) -> None:
        """Replaces the workers' older copies of these calls, which a catch-up has brought back."""
        while self._workers.dead:
            self._workers.wait_for_one()
            self.recover()
        for member in {group.holder for group in self.groups if group.holder}:
            held = {
                call_id for group in self.groups if group.holder is member for call_id in group.held_call_ids
            }
            if prefixes := read_later(later_calls(self._run), held.intersection(call_ids)):
                self._workers.ask([member], "replace", list(prefixes.values()))

    def recover(self) -> None:
        """Moves the dead workers' groups to the others, if there are any."""
        while self._workers.dead and self._workers.ready:
            dead = self._workers.dead[0]
            groups = [group for group in self.groups if group.holder is dead]
            # An episode that has ended goes on from our own copy, which may be newer than the sink's.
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

    def _note_death(self, group: Drawn) -> None:
        group.deaths += any(sample.is_playing for sample in group.samples)
        for sample in group.samples:
            if sample.is_playing and group.deaths >= config.POOL_DEATHS_PER_GROUP:
                sample.failure = EpisodeError(
                    f"{group.deaths} workers have died or stalled while they played it"
                )
            sample.earlier, sample.finished = sample.finished or sample.earlier, None
            sample.is_playing = False
        group.deaths %= config.POOL_DEATHS_PER_GROUP

    def hear(self, timeout: float) -> None:
        """Waits a while for episodes to end."""
        for call_id, outcome in self._workers.poll(timeout):
            for position in self.positions:
                if found := position.find(call_id):
                    self._note_outcome(position, *found, outcome)

    def _note_outcome(
        self, position: Position, group: Drawn, at: int, outcome: Prefix | EpisodeError
    ) -> None:
        sample = group.samples[at]
        sample.is_playing = False
        if isinstance(outcome, Prefix):
            sample.finished = outcome
        elif isinstance(outcome, DroppedWorkError):
            # To keep the episodes that have ended, and not the others, would favour short ones.
            log.warning(
                "all groups that are not yet trained start over with new ids and keys, since steps with side "
                "effects may have run in the work that was dropped"
            )
            position.start_over(self.drops)
        elif isinstance(outcome, SpentError) or (self._has_new_tasks and isinstance(outcome, ReplayError)):
            log.warning("a replay would fail as before, so the episode is drawn again: %s", outcome)
            position.redraw(group, [at])
        elif sample.retries < self._retries:
            sample.retries += 1
            log.warning("retry %d of %d, since %s", sample.retries, self._retries, outcome)
            if sample.retries > 1 or isinstance(outcome, ReplayError):
                position.redraw(group, [at])
        else:
            sample.failure = outcome

    def raise_failure(self, groups: Sequence[Drawn]) -> None:
        """Raises for the first group with failures whose other episodes have ended, and clears them."""
        for group in groups:
            failures = {at: sample.failure for at, sample in enumerate(group.samples) if sample.failure}
            if failures and all(sample.failure or sample.finished for sample in group.samples):
                for sample in group.samples:
                    sample.failure, sample.retries = None, 0
                first = min(failures.values(), key=lambda failure: not isinstance(failure, ReplayError))
                error = type(first)(f"samples {list(failures)} of group {group.number} have failed: {first}")
                error.group, error.samples = group.number, list(failures)
                raise error from first.__cause__

    def timeout_error(self, groups: Sequence[Drawn], seconds: float) -> EpisodeTimeoutError:
        """It is about the one of these groups that has the longest wait."""
        unfinished = {group.name: group for group in groups if not group.is_finished}
        waiting = [wait for wait in self._workers.waiting() if group_name(wait.call_id) in unfinished]
        group = unfinished.get(group_name(waiting[0].call_id) if waiting else next(iter(unfinished), ""))
        samples = [at for at, sample in enumerate(group.samples) if not sample.finished] if group else []
        what = f"samples {samples} of group {group.number} have not ended" if group else "nothing was played"
        error = EpisodeTimeoutError(f"{what} within {seconds:g} s: {self._told(waiting)}")
        error.group, error.samples = group.number if group else -1, samples
        return error

    def warn_of_waits(self, seconds: float) -> None:
        log.warning(
            "the pool has waited %.0f s for its groups: %s", seconds, self._told(self._workers.waiting())
        )

    def wait_metrics(self) -> dict[str, float]:
        """For each kind of wait, the training episode that has waited longest, or else the group -1."""
        longest = dict.fromkeys(_WAITS, (0.0, -1, -1))
        for wait in reversed(self._workers.waiting()):
            if found := self.positions[0].find(wait.call_id):
                longest[wait.kind] = wait.seconds, found[0].number, found[1]
        return {
            f"longest_wait/{kind}/{name}": value
            for kind, values in longest.items()
            for name, value in zip(("seconds", "group", "sample"), values, strict=True)
        }

    def _told(self, waiting: Sequence[Waiting]) -> str:
        sentences = [
            f"episode {wait.call_id!r} has waited {wait.seconds:.1f} s for "
            + _WAITS[wait.kind].format(wait.name)
            for wait in waiting[:LONGEST_WAITS]
        ]
        return "; ".join(sentences) or (
            "no worker has answered" if self._workers.ready else "no worker is ready"
        )
