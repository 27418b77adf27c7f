"""`RolloutPool`: draws groups from a dataset, has workers play them, and checkpoints its own position.

Invariant: each task below the cursor is in `_drawn`, or was taken or skipped. A save commits the cursor,
`_drawn` and the trainer's state as one. So over any number of restarts, each task is trained exactly once.

Each update and each `take` goes into the run's log of steps. After a restart the pool gives the logged
batches again, and plays nothing, for as long as the trainer keeps to the same path.
"""

import logging
import math
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from rl_checkpoint import UNCHANGED, Checkpointer, Prefix, Saved, config
from rl_checkpoint.checkpoint.checkpointer import report_step
from rl_checkpoint.checkpoint.hooks import catch_up_of, drop_later_calls, later_calls
from rl_checkpoint.checkpoint.identity import SourcesOf, parts_of
from rl_checkpoint.checkpoint.lost_steps import DEADLY
from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import (
    CheckpointError,
    EpisodeError,
    FormatVersionError,
    InvalidTypeError,
    InvalidValueError,
    ReplayError,
    SaveError,
    StorageError,
)
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.rollouts import journal
from rl_checkpoint.rollouts.episode import Play, SpentError
from rl_checkpoint.rollouts.worker import Assignment
from rl_checkpoint.rollouts.worker_set import MakeWorker, Member, WorkerSet
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.site import Preemption

log = logging.getLogger("rl_checkpoint")

_STATE_KEY, _STATE_FORMAT = "rollout_pool", 2
_TASKS_IN_DIGEST = 256


@dataclass(frozen=True)
class Group:
    """The finished episodes of one task."""

    number: int
    """How many groups were drawn before it. In the first epoch, that is the task's index."""
    task: Any
    prefixes: list[Prefix]
    results: list[Any]
    """What each episode returned."""


@dataclass(eq=False)
class _Drawn:
    """A group that has been drawn and not yet taken."""

    number: int
    attempt: int = 0
    """How often it has been drawn again."""
    holder: Member | None = None
    is_playing: bool = False
    prefixes: list[Prefix] | None = field(default=None, repr=False)
    earlier: dict[str, Prefix] = field(default_factory=dict, repr=False)
    """Prefixes that no worker holds, for its next holder to resume."""
    deaths: int = 0

    def call_ids(self, samples: int) -> list[str]:
        name = f"{self.number}.{self.attempt}" if self.attempt else str(self.number)
        return [f"{name}/{sample}" for sample in range(samples)]


def _group_of(call_id: str) -> str:
    return call_id.partition("/")[0]


class RolloutPool:
    """Restores the run, or starts it, and then supplies finished groups. Use it from one thread, in `with`.

    Each of `workers` makes a `RolloutWorker`, or an actor that is one, from a capture's spec. `play(episode,
    task)` is run `samples` times for each task of `dataset`. `ahead` groups are kept drawn, counting those
    that `take` is waiting for. A step's number is also the policy version of its weights.

    After a restart it catches up: the groups of the steps that were not saved are given again as they were,
    if the tasks, `sampling`, the source files of `play` and its steps, and `identity` are the same.
    """

    def __init__(
        self,
        run: Checkpointer,
        workers: Sequence[MakeWorker],
        play: Play,
        dataset: Sequence[Any],
        *,
        samples: int = 1,
        ahead: int = 0,
        epochs: int | None = 1,
        sampling: Mapping[str, Any] | None = None,
        max_staleness: int | None = None,
        preemption: Preemption | None = None,
        allow_new_dataset: bool = False,
        identity: object = None,
        catch_up: bool = True,
    ) -> None:
        if not isinstance(workers, Sequence) or not workers or not all(map(callable, workers)):
            raise InvalidTypeError(
                "workers must be a list of callables that each make a worker from a spec, such as "
                f"[MyWorker] or [ray.remote(MyWorker).remote] * 4, not {checks.shown(workers)}"
            )
        if not callable(play):
            raise InvalidTypeError(f"play must be an async function, not {checks.shown(play)}")
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not is_indexed or isinstance(dataset, str | bytes | Mapping) or not len(dataset):
            raise InvalidTypeError(
                f"dataset must hold tasks by position, as a list does, not {checks.shown(dataset)}"
            )
        if not isinstance(sampling, Mapping | None):
            raise InvalidTypeError(f"sampling must be a dict, not {checks.shown(sampling)}")
        if not isinstance(catch_up, bool):
            raise InvalidTypeError(f"catch_up must be True or False, not {checks.shown(catch_up)}")
        self._run, self._dataset = run, dataset
        self._catches_up = catch_up
        self._samples, self._ahead = (
            checks.whole_number("samples", samples, 1),
            checks.whole_number("ahead", ahead),
        )
        self._end = math.inf if epochs is None else checks.whole_number("epochs", epochs, 1) * len(dataset)
        self._max_staleness = (
            None if max_staleness is None else checks.whole_number("max_staleness", max_staleness)
        )
        self.preemption, self._owns_preemption = preemption or Preemption(), preemption is None
        """Pass it on to a second pool."""
        self._exits = ExitStack()
        self.step = 0
        """The step that was last saved or restored."""
        self.state: dict[str, Any] = {}
        """The trainer's state as it was restored. It is empty at the start of a run."""
        self._restored_step = 0
        self._cursor, self._id = 0, secrets.token_hex(8)
        self._drawn: dict[int, _Drawn] = {}
        self._reported = 0
        """The newest version that the run's log has with its fingerprint."""
        self._deadly: dict[int, int] = {}
        """The attempt of each group in a batch that the job has died on again and again."""
        self._changed: dict[int, int | None] = {}
        """The groups that were drawn again or skipped since the last `take` or save, as for `_change`."""
        self._has_taken_since_update = False
        self._saved_entries: list[str] | None = None
        """The names in the trainer's last state, while no group has been taken since that save."""
        self._saved_fingerprint: Mapping[str, Any] | None = None
        """That of the weights of `step`, if the checkpoint has it."""
        self._digest = journal.dataset_digest(dataset, _TASKS_IN_DIGEST)
        self._allows_new_dataset = allow_new_dataset
        self._sampling = Sampling.from_dict(sampling).to_dict()
        self._has_own_seed = (sampling or {}).get("seed") is None
        job = {
            "the tasks": [len(dataset), self._digest],
            "sampling": dict(self._sampling),
            "play": SourcesOf(play),
        }
        parts_of(job := job | {"identity": identity})  # A bad identity is refused before any worker starts.
        if self._has_own_seed:
            self._sampling["seed"] = secrets.randbits(63)
        self._workers = WorkerSet(run, play)
        try:
            self._workers.start(workers)
            self._restore(job)
        except BaseException:
            self._workers.stop(0)
            raise

    @property
    def stopping(self) -> bool:
        """Whether the job has been told to stop, or is near its time limit."""
        return self.preemption.requested

    @property
    def catching_up(self) -> bool:
        """Whether steps that were lost in a restart are still ahead."""
        return self._run.catching_up

    def take(self, count: int, *, in_order: bool = True) -> list[Group]:
        """Waits for the next `count` groups, in the order they were drawn. Train on them before `save`.

        It returns fewer at the dataset's end, and none after that or when the job is `stopping`. Without
        `in_order` it takes those that end first, which puts short answers early.
        """
        count = checks.whole_number("count", count, 1)
        if self._workers.version < self._restored_step:
            raise InvalidValueError(
                f"the workers have the weights of step {self._workers.version}, but the run is at "
                f"{self.step}: call update_weights({self.step}, ...) first"
            )
        if self._workers.is_updating:
            raise InvalidValueError("the last update_weights failed, so call it again first")
        if not self.stopping:
            self._check_weights()
            self._report_weights()
            if lost := self._take_lost(count):
                if not self.catching_up:  # The workers go on with what was in flight while that is trained.
                    self._draw(self._ahead - len(lost))
                    self._hand_out()
                return lost
            self._draw(max(count, self._ahead))
        while not self.stopping:
            self._check_weights()
            self._draw_stale_again()
            self._hand_out()
            waited_for = list(self._drawn.values())[: count if in_order else None]
            ready = [group for group in waited_for if group.prefixes is not None][:count]
            if len(ready) == min(count, len(self._drawn)):
                return self._taken(ready, count)
            self._hear(Clock.poll)
        return []

    def update_weights(self, step: int, weights: Any) -> None:
        """Pauses the workers, has each `load_weights(weights)`, and lets their episodes go on under them."""
        step, self._has_taken_since_update = self._checked_step(step), False
        if self._workers.version < step and self.catching_up:  # Nothing was taken from the last weights.
            self._report()
        self._workers.update_weights(step, weights)
        if not self.catching_up:  # Otherwise the report needs their fingerprint, and servers may be asleep.
            self._report()

    def redraw(self, number: int) -> None:
        """Drops all that a group which has failed had done. The next `take` plays it from its start."""
        group = self._failed(number)
        self._change(group.number, group.attempt + 1)

    def skip(self, number: int) -> None:
        """Drops a group which has failed, so that its task is not trained on in this epoch."""
        self._change(self._failed(number).number, None)

    def save(self, step: int, state: Mapping[str, Any] | None = None) -> Saved:
        """Commits `state` with the pool's position. Train on all that was taken first."""
        step = self._checked_step(step)
        if _STATE_KEY in (state or {}):
            raise InvalidValueError(f"the entry {_STATE_KEY!r} of state is the pool's own")
        fingerprint = self._workers.fingerprint if step == self._workers.version else None
        fingerprint = fingerprint or (self._saved_fingerprint if step == self.step else None)
        ours = {
            "format": _STATE_FORMAT,
            "id": self._id,
            "samples": self._samples,
            "tasks": len(self._dataset),
            "digest": self._digest,
            "seed": self._sampling["seed"],
            "weights": fingerprint,
            "cursor": self._cursor,
            "drawn": {group.number: group.attempt for group in self._drawn.values()},
        }
        saved = self._run.save(
            step,
            self._workers.captures,
            state={**(state or {}), _STATE_KEY: ours},
            # A group that waits for the end of a catch-up is on no worker, and the run carries its calls.
            calls=self._call_ids(group for group in self._drawn.values() if group.holder or group.earlier),
            policy_version=step,
            timeout=self._timeout,
        )
        self.step = step
        self._changed = {}
        self._saved_entries = list(state or ())
        self._saved_fingerprint = fingerprint
        return saved

    def metrics(self) -> dict[str, float]:
        """The run's metrics, and `workers`, `groups_drawn` and `groups_ready`."""
        ready = sum(group.prefixes is not None for group in self._drawn.values())
        ours = {"workers": len(self._workers.ready), "groups_drawn": len(self._drawn), "groups_ready": ready}
        return self._run.metrics(self._workers.captures) | ours

    def close(self) -> None:
        """Stops the episodes, writes their last tokens to the sink, and ends the workers."""
        self._workers.stop(self._timeout)

    def __enter__(self) -> Self:
        if self._owns_preemption:
            self._exits.enter_context(self.preemption)
        self._exits.callback(self.close)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.__exit__(*exception)

    @property
    def _timeout(self) -> float:
        return self.preemption.timeout if self.stopping else config.DEFAULT_TIMEOUT

    def _checked_step(self, step: int) -> int:
        self._workers.check_open()
        step, version = checks.whole_number("step", step), self._workers.version
        if step < self.step:
            raise InvalidValueError(f"step {step} is before step {self.step}, which is saved")
        if step < version + self._has_taken_since_update:
            raise InvalidValueError(
                f"the workers have the weights of step {version}, so the step must be at least that, and "
                f"higher once groups have been taken from them, not {step}"
            )
        return step

    def _check_weights(self) -> None:
        """A fingerprint can be taken only while the servers are awake, so it joins its checkpoint here."""
        is_saved_step = self._workers.version == self.step
        if is_saved_step and self._saved_fingerprint:
            self._workers.fingerprint = self._saved_fingerprint
        self._workers.wait_for_one()
        self._workers.check_weights()
        is_missing = is_saved_step and self._workers.fingerprint and not self._saved_fingerprint
        if is_missing and (entries := self._saved_entries) is not None:
            self._saved_entries = None
            try:
                self.save(self.step, dict.fromkeys(entries, UNCHANGED))
            except (SaveError, StorageError) as error:
                log.warning(
                    "a restart will not compare its weights with those of step %d: %s", self.step, error
                )

    def _report_weights(self) -> None:
        version = self._workers.version
        if self._catches_up and self._reported < version and (version > self.step or self.catching_up):
            self._report(fingerprint=self._workers.take_fingerprint)
            self._reported = version

    def _report(self, trained: Sequence[Prefix] = (), note: object = None, fingerprint: Any = None) -> None:
        """Logs the workers' version and a batch. If that version was lost, its calls roll forward."""
        workers = self._workers
        if not self._catches_up:
            return
        grown = report_step(
            self._run,
            workers.version,
            workers.captures,
            trained,
            fingerprint,
            note=note,
            sources=workers.sources,
        )
        if not grown.call_ids:
            return
        while workers.dead:
            self._recover(workers.dead[0])
        for member in {group.holder for group in self._drawn.values() if group.holder}:
            held = self._call_ids(group for group in self._drawn.values() if group.holder is member)
            if prefixes := read_later(later_calls(self._run), grown.rows.keys() & held):
                workers.ask([member], "replace", list(prefixes.values()))

    def _take_lost(self, count: int) -> list[Group]:
        """The next batch that was taken before the restart, if there is one and it can be given again."""
        lost = catch_up_of(self._run).steps.lost
        if not lost:
            return []
        note = lost[0].note
        is_same = note and not self._changed and note["count"] == count
        if not is_same or max(number for number, _ in note["taken"]) >= self._end:
            self._run.stop_catching_up("the trainer takes other batches than before")
            return []
        groups = [_Drawn(number, attempt) for number, attempt in note["taken"]]
        found = read_later(later_calls(self._run, with_saved=True), self._call_ids(groups))
        for group in groups:
            group.prefixes = [found[call_id] for call_id in group.call_ids(self._samples) if call_id in found]
            if objection := self._objection(group):
                self._run.stop_catching_up(f"group {group.number}, which it was trained on, {objection}")
                return []
        self._draw_up_to(note["cursor"])
        for number, attempt in note["changed"]:
            self._change(number, attempt)
        for group in groups:
            group.holder = self._drawn[group.number].holder
        return self._taken(groups, count)

    def _objection(self, group: _Drawn) -> str | None:
        """Why a group that was taken before the restart cannot be given again, if so."""
        prefixes = [prefix for prefix in group.prefixes or () if prefix.finish_reason]
        if len(prefixes) < self._samples:
            return "is not whole in the store"
        if prefixes[0].metadata[journal.TASK] != journal.first_metadata(self._task_of(group))[journal.TASK]:
            return "had another task"
        return "is older than max_staleness allows" if self._is_stale(group) else None

    def _draw(self, count: int) -> None:
        """Draws until that many groups are waiting to be taken."""
        self._draw_up_to(int(min(self._cursor + count - len(self._drawn), self._end)))
        # With the same seed and call ids, a batch that kills the job would come out the same once more.
        for number in self._drawn.keys() & self._deadly.keys():
            self._change(number, max(self._deadly.pop(number), self._drawn[number].attempt) + 1)

    def _draw_up_to(self, cursor: int) -> None:
        self._drawn |= {number: _Drawn(number) for number in range(self._cursor, cursor)}
        self._cursor = max(self._cursor, cursor)

    def _change(self, number: int, attempt: int | None) -> None:
        """Drops what a group has done. It is played again as that attempt, or with None not at all."""
        if group := self._drawn.get(number):
            self._release([group])
            self._changed[number] = attempt
            if attempt is None:
                del self._drawn[number]
            else:
                self._drawn[number] = _Drawn(number, attempt)

    def _failed(self, number: int) -> _Drawn:
        group = self._drawn.get(checks.whole_number("a group's number", number))
        if group is None or group.is_playing:
            raise InvalidValueError(f"group {number} has not failed since the last take began")
        return group

    def _restore(self, identity: Mapping[str, Any]) -> None:
        catch_up = None if self._catches_up else False
        last = self._run.restore(
            self._workers.captures, identity=identity, catch_up=catch_up, group_by=_group_of
        )
        if last is None:
            self.save(0)  # What is generated before the trainer's first save then rolls forward too.
            return
        ours = last.state.pop(_STATE_KEY, None)
        if ours is None:
            raise InvalidValueError(f"step {last.step} was not saved by a RolloutPool: use another store")
        if ours["format"] > _STATE_FORMAT:
            raise FormatVersionError(f"the pool's state has format {ours['format']}, from a newer release")
        if ours["samples"] != self._samples:
            raise InvalidValueError(
                f"the run was saved with {ours['samples']} samples, and cannot go on with {self._samples}"
            )
        if not self._allows_new_dataset:
            self._check_dataset(ours)
        if self._has_own_seed:
            self._sampling["seed"] = ours.get("seed", 0)
        self._saved_entries = list(last.state)
        self._saved_fingerprint = ours.get("weights")
        self.step, self.state = last.step, last.state
        self._cursor, self._id, self._restored_step = ours["cursor"], ours["id"], last.step
        self._drawn = {number: _Drawn(number, attempt) for number, attempt in ours["drawn"].items()}
        self._place(list(self._drawn.values()), last.assignment)
        restart = catch_up_of(self._run).restart
        if restart.cause == DEADLY:
            self._deadly = dict(
                taken for entry in restart.dropped if entry.note for taken in entry.note["taken"]
            )
        if restart.steps.has_new_code:
            self._draw_all_again()
        elif restart.changed and (last.prefixes or last.later):
            log.warning(
                "the saved weights' episodes go on with the results they have, though this has changed: %s",
                ", ".join(restart.changed),
            )

    def _draw_all_again(self) -> None:
        """The saved weights' episodes belong to the lost steps too, and have the old code's results."""
        for number in list(self._drawn):
            self.redraw(number)
        drop_later_calls(self._run)
        self.save(self.step, dict.fromkeys(self.state, UNCHANGED))

    def _check_dataset(self, saved: Mapping[str, Any]) -> None:
        dataset = self._dataset
        if saved["tasks"] != len(dataset):
            change = f"the run was saved with {saved['tasks']} tasks, and the dataset now has {len(dataset)}"
        elif saved["format"] == 1:  # It has a digest of eight tasks.
            now = journal.task_digest([dataset[len(dataset) * at // 8] for at in range(8)])
            change = "" if saved["fingerprint"] == now else "the dataset or its order has changed"
        else:
            change = "" if saved["digest"] == self._digest else "the dataset or its order has changed"
        if change:
            raise InvalidValueError(
                f"{change}, so some tasks would be trained on twice and others never. Shuffle it with a "
                "fixed seed, or pass allow_new_dataset=True to go on from the same position in the new one"
            )

    def _place(self, groups: list[_Drawn], assignment: Mapping[str, str]) -> None:
        """Notes where a restore or a recovery has put these groups' calls."""
        members = {member.name: member for member in self._workers.ready}
        holders = {_group_of(call_id): members[name] for call_id, name in assignment.items()}
        for group in groups:
            group.holder, group.is_playing = holders.get(_group_of(group.call_ids(1)[0])), False

    def _hand_out(self) -> None:
        """Moves dead workers' groups, and starts every group that is neither finished nor being played."""
        while self._workers.dead:
            self._recover(self._workers.dead[0])
        self._workers.wait_for_one()
        loads = Counter(group.holder for group in self._drawn.values() if group.prefixes is None)
        assigned: dict[Member, list[Assignment]] = {}
        waiting = [group for group in self._drawn.values() if group.prefixes is None and not group.is_playing]
        later = read_later(later_calls(self._run), self._call_ids(waiting)) if waiting else {}
        for group in waiting:
            if group.holder is None:
                group.holder = min(self._workers.ready, key=loads.__getitem__)
                loads[group.holder] += 1
            call_ids = group.call_ids(self._samples)
            earlier = group.earlier or {call_id: later[call_id] for call_id in call_ids if call_id in later}
            assignment = Assignment(group.number, self._task_of(group), call_ids, earlier)
            assigned.setdefault(group.holder, []).append(assignment)
        for member, assignments in assigned.items():
            self._workers.ask([member], "play", assignments, self._id, self._sampling)
            for assignment in assignments:
                self._drawn[assignment.number].is_playing = True

    def _task_of(self, group: _Drawn) -> Any:
        return self._dataset[group.number % len(self._dataset)]

    def _recover(self, dead: Member) -> None:
        self._workers.wait_for_one()
        groups = [group for group in self._drawn.values() if group.holder is dead]
        # A group that has ended goes on from our own copy, which may be newer than the sink's.
        calls = self._call_ids(group for group in groups if not group.prefixes)
        try:
            moved = self._run.recover(dead.name, self._workers.captures, calls=calls, group_by=_group_of)
        except CheckpointError:
            known = len(self._workers.dead)
            self._workers.ask(list(self._workers.ready), "ping")
            if len(self._workers.dead) == known:
                raise
            return  # A survivor has died too, so the caller tries again.
        self._workers.dead.remove(dead)
        for group in groups:
            group.deaths += group.is_playing
            group.earlier |= {prefix.call_id: prefix for prefix in group.prefixes or ()}
            group.prefixes = None
        self._place(groups, moved.assignment)
        for group in groups:
            if group.deaths >= config.POOL_DEATHS_PER_GROUP:
                error = EpisodeError(
                    f"{group.deaths} workers have died while they played group {group.number}"
                )
                error.group, group.deaths = group.number, 0
                raise error

    def _hear(self, timeout: float) -> None:
        errors = []
        for number, outcome in self._workers.poll(timeout):
            group = self._drawn[number]
            group.is_playing = False
            if isinstance(outcome, list):
                group.prefixes = outcome
            elif isinstance(outcome, SpentError) or (
                self._allows_new_dataset and isinstance(outcome, ReplayError)
            ):
                log.warning("group %d would fail as before, and is drawn again: %s", number, outcome)
                self.redraw(number)
            else:
                if isinstance(outcome, EpisodeError):
                    outcome.group = number
                errors.append(outcome)
        if errors:
            raise errors[0]

    def _is_stale(self, group: _Drawn) -> bool:
        if self._max_staleness is None:
            return False
        oldest = self._workers.version - self._max_staleness
        return any((call.policy_versions[call.loss_mask] < oldest).any() for call in group.prefixes or ())

    def _draw_stale_again(self) -> None:
        for group in list(filter(self._is_stale, self._drawn.values())):
            log.info("group %d has older tokens than max_staleness allows, and is drawn again", group.number)
            self.redraw(group.number)

    def _taken(self, groups: list[_Drawn], count: int) -> list[Group]:
        taken = []
        for group in groups:
            assert group.prefixes is not None
            results = [prefix.metadata[journal.RESULT] for prefix in group.prefixes]
            taken.append(Group(group.number, self._task_of(group), group.prefixes, results))
        if groups:  # If this raises, they are not taken.
            note = {
                "count": count,
                "cursor": self._cursor,
                "changed": list(self._changed.items()),
                "taken": [(group.number, group.attempt) for group in groups],
            }
            self._report([prefix for group in taken for prefix in group.prefixes], note)
        self._release(groups)
        for group in groups:
            del self._drawn[group.number]
        if groups:
            self._has_taken_since_update = True
            self._changed = {}
            self._saved_entries = None
        return taken

    def _release(self, groups: list[_Drawn]) -> None:
        for member in {group.holder for group in groups if group.holder}:
            held = [group for group in groups if group.holder is member]
            self._workers.ask([member], "release", self._call_ids(held))

    def _call_ids(self, groups: Iterable[_Drawn]) -> list[str]:
        return [call_id for group in groups for call_id in group.call_ids(self._samples)]
