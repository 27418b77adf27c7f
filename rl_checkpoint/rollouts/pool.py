"""`RolloutPool`: draws groups from a dataset, has workers play them, and checkpoints its own position.

Each update and each `take` goes into the run's log of steps. After a restart the pool gives the logged
batches again, and plays nothing, for as long as the trainer keeps to the same path.
"""

import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from rl_checkpoint import UNCHANGED, Checkpointer, Prefix, Saved, config
from rl_checkpoint.checkpoint.checkpointer import report_step
from rl_checkpoint.checkpoint.hooks import catch_up_of, later_calls, renew_later_calls, start_of
from rl_checkpoint.checkpoint.identity import SourcesOf, parts_of
from rl_checkpoint.checkpoint.lost_steps import DEADLY
from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import (
    FormatVersionError,
    InvalidTypeError,
    InvalidValueError,
    SaveError,
    StorageError,
)
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.rollouts import journal, plain_data
from rl_checkpoint.rollouts.environment import Owner
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.evaluation import evaluation_key, weights_digest
from rl_checkpoint.rollouts.position import Drawn, Position, Tasks, call_ids_of, group_name
from rl_checkpoint.rollouts.scheduler import Scheduler
from rl_checkpoint.rollouts.worker_set import MakeWorker, WorkerSet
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
    """How many groups were drawn before it. In the first epoch and unshuffled, that is the task's index."""
    task: Any
    prefixes: list[Prefix]
    results: list[Any]
    """What each episode returned."""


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
        shuffle: int | None = None,
        retries: int = 0,
        stall_seconds: float | None = config.POOL_STALL_SECONDS,
    ) -> None:
        if not isinstance(workers, Sequence) or not workers or not all(map(callable, workers)):
            raise InvalidTypeError(
                "workers must be a list of callables that each make a worker from a spec, such as "
                f"[MyWorker] or [ray.remote(MyWorker).remote] * 4, not {checks.shown(workers)}"
            )
        _check_tasks("dataset", dataset, play, sampling)
        if not isinstance(catch_up, bool):
            raise InvalidTypeError(f"catch_up must be True or False, not {checks.shown(catch_up)}")
        if not (stall_seconds := checks.seconds("stall_seconds", stall_seconds)):
            raise InvalidValueError("stall_seconds must be above zero, or None for no limit")
        if isinstance(shuffle, bool):
            shuffle = 0 if shuffle else None
        shuffle = None if shuffle is None else checks.whole_number("shuffle", shuffle)
        samples = checks.whole_number("samples", samples, 1)
        end = math.inf if epochs is None else checks.whole_number("epochs", epochs, 1) * len(dataset)
        self._run, self._play = run, play
        self._catches_up = catch_up
        self._ahead = checks.whole_number("ahead", ahead)
        self._max_staleness = (
            None if max_staleness is None else checks.whole_number("max_staleness", max_staleness)
        )
        self.preemption, self._owns_preemption = preemption or Preemption(), preemption is None
        """The `Preemption` that tells when the job must stop."""
        self._exits = ExitStack()
        self.step = 0
        """The step that was last saved or restored."""
        self.state: dict[str, Any] = {}
        """The trainer's state as it was restored. It is empty at the start of a run."""
        self._restored_step = 0
        self._id = secrets.token_hex(8)
        self._weights: object = None
        """What the trainer last passed to `update_weights`."""
        self._reported = 0
        """The newest version that the run's log has with its fingerprint."""
        self._has_deadly_batch = False
        """Whether the lost steps end before a batch that the job has died on again and again."""
        self._has_taken_since_update = False
        self._saved_entries: list[str] | None = None
        """The names in the trainer's last state, while no group has been taken since that save."""
        self._saved_fingerprint: Mapping[str, Any] | None = None
        """That of the weights of `step`, if the checkpoint has it."""
        self._evaluations: Counter[str] = Counter()
        """How many evaluations with each key have ended. The next one's calls get other ids."""
        self._digest = plain_data.dataset_digest(dataset, _TASKS_IN_DIGEST)
        self._allows_new_dataset = allow_new_dataset
        self._sampling = Sampling.from_dict(sampling).to_dict()
        self._has_own_seed = (sampling or {}).get("seed") is None
        job = {
            "the tasks": [len(dataset), self._digest, shuffle],
            "sampling": dict(self._sampling),
            "play": SourcesOf(play),
            "identity": identity,
        }
        parts_of(identity)  # A bad one is refused before any worker starts.
        if self._has_own_seed:
            self._sampling["seed"] = secrets.randbits(63)
        self._owner = Owner(*start_of(run), "")
        self._workers = WorkerSet(run, play, self._owner, stall_seconds, self._sampling)
        self._scheduler = Scheduler(
            run, self._workers, checks.whole_number("retries", retries), has_new_tasks=allow_new_dataset
        )
        self._training = Position(
            Tasks(dataset, self._sampling, end, shuffle), samples, self._scheduler.release
        )
        self._scheduler.positions.append(self._training)
        self._waited_on = self._training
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

    def take(self, count: int, *, in_order: bool = True, timeout: float | None = None) -> list[Group]:
        """Waits for the next `count` groups, in the order they were drawn. Train on them before `save`.

        It returns fewer at the dataset's end, and none after that or when the job is `stopping`. Without
        `in_order` it takes those that end first, which puts short answers early. It raises `EpisodeError` if
        episodes have failed, and `EpisodeTimeoutError` after `timeout` seconds. It can then be called again.
        """
        count, seconds = checks.whole_number("count", count, 1), checks.seconds("timeout", timeout)
        training, wanted = self._training, max(count, self._ahead)

        def ready_groups() -> list[Drawn] | None:
            if lost := self._lost_batch(count):
                return lost
            self._hand_out(wanted)
            groups = training.next_groups(count if in_order else wanted)
            ready = [group for group in groups if group.is_finished][:count]
            return ready if len(ready) == min(count, len(groups)) else None

        was_catching_up = self.catching_up
        if not (groups := self._wait(training, ready_groups, count if in_order else wanted, seconds)):
            return []
        taken = _taken(training, groups)
        note = training.note(groups) | {"count": count}
        self._report(self._workers.version, [prefix for group in taken for prefix in group.prefixes], note)
        training.remove(groups)
        training.changed = {}
        self._has_taken_since_update = True
        self._saved_entries = None
        if was_catching_up and not self.catching_up:  # What was in flight goes on while this is trained.
            self._hand_out(max(0, self._ahead - len(groups)))
        return taken

    def evaluate(
        self,
        tasks: Sequence[Any],
        play: Play | None = None,
        *,
        samples: int = 1,
        sampling: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> list[Group]:
        """Plays each task with the weights of the last `update_weights`, and returns the groups in order.

        `play` defaults to the pool's, and `sampling` overrides keys of the pool's. After a restart, the same
        evaluation of the same weights goes on where it was. It returns none when the job is `stopping`, and
        raises as `take` does.
        """
        _check_tasks("tasks", tasks, play or self._play, sampling)
        samples, seconds = checks.whole_number("samples", samples, 1), checks.seconds("timeout", timeout)
        settings = Sampling.from_dict(self._sampling | dict(sampling or {})).to_dict()
        wanted = Tasks(tasks, settings, len(tasks), None, play)
        # The weights must be checked and reported first, since their fingerprint is a part of the key.
        if self._wait(self._training, list, 0, seconds) is None:
            return []
        version, fingerprint = self._workers.version, self._workers.fingerprint
        weights = [weights_digest(self._weights), fingerprint and fingerprint["logprobs"]]
        is_known = any(weights) or version == self.step  # Otherwise no other start can be sure to have them.
        others = [self._scheduler.drops, weights if is_known else self._owner.start]
        digest = evaluation_key(wanted, play or self._play, samples, others)
        key = f"evaluation-{version}-{digest}"
        evaluation = self._evaluation
        if evaluation is None or evaluation.label.rsplit("-", 2)[0] != key:
            self._end_evaluation()
            evaluation = Position(
                wanted, samples, self._scheduler.release, f"{key}-{self._evaluations[key]}-"
            )
            self._scheduler.positions.append(evaluation)
        evaluation.tasks = wanted
        deaths = len(self._workers.dead_ids)

        def ready_groups() -> list[Drawn] | None:
            groups = evaluation.next_groups(len(tasks))
            self._scheduler.hand_out(evaluation, groups, self._id)
            if len(self._workers.dead_ids) > deaths and not self.catching_up:
                self._hand_out(min(self._ahead, len(self._training.drawn)))
            return groups if all(group.is_finished for group in groups) else None

        if (groups := self._wait(evaluation, ready_groups, len(tasks), seconds)) is None:
            return []
        taken = _taken(evaluation, groups)
        self._end_evaluation()
        return taken

    def update_weights(self, step: int, weights: Any) -> None:
        """Pauses the workers, has each `load_weights(weights)`, and lets their episodes go on under them."""
        step, self._has_taken_since_update = self._checked_step(step), False
        # A restored evaluation has no tasks until it is asked for again, and waits for the saved weights.
        if self._evaluation and (len(self._evaluation.tasks.dataset) or step > self.step):
            self._end_evaluation()
        if self._workers.version < step and self.catching_up:  # Nothing was taken from the last weights.
            self._report(self._workers.version)
        if not self.catching_up:  # Otherwise the report needs their fingerprint, and servers may be asleep.
            self._report(step)
        self._weights = weights
        # No key of an evaluation of older weights can come again.
        if step > max(self._workers.version, self._restored_step):
            self._evaluations.clear()
        self._workers.update_weights(step, weights)

    def redraw(self, number: int, samples: Iterable[int] | None = None) -> None:
        """Has these samples of a group, or by default all, played again from their start with new ids."""
        group, size = self._waiting_group(number), self._waited_on.samples
        if not isinstance(samples, Iterable | None):
            raise InvalidTypeError(
                f"samples must be a list, such as error.samples, not {checks.shown(samples)}"
            )
        chosen = [checks.whole_number("a sample", at) for at in (range(size) if samples is None else samples)]
        if max(chosen, default=0) >= size:
            raise InvalidValueError(f"a group has the samples 0 to {size - 1}, and no sample {max(chosen)}")
        self._waited_on.redraw(group, chosen)

    def skip(self, number: int) -> None:
        """Drops a group that has not been taken, so that its task is not trained on in this epoch."""
        self._waited_on.skip(self._waiting_group(number))

    def save(self, step: int, state: Mapping[str, Any] | None = None) -> Saved:
        """Commits `state` with the pool's position. Train on all that was taken first."""
        step = self._checked_step(step)
        if _STATE_KEY in (state or {}):
            raise InvalidValueError(f"the entry {_STATE_KEY!r} of state is the pool's own")
        fingerprint = self._workers.fingerprint if step == self._workers.version else None
        fingerprint = fingerprint or (self._saved_fingerprint if step == self.step else None)
        tasks, evaluation = self._training.tasks, self._evaluation
        ours = self._training.to_stored() | {
            "format": _STATE_FORMAT,
            "id": self._id,
            "tasks": len(tasks.dataset),
            "digest": self._digest,
            "shuffle": tasks.shuffle,
            "seed": self._sampling["seed"],
            "weights": fingerprint,
            "evaluation": evaluation and evaluation.to_stored() | {"label": evaluation.label},
            "evaluations": dict(self._evaluations),
        }
        # With a lower `ahead` than before a restart, some groups are not asked for in a long time.
        renew_later_calls(self._run, self._training.may_want, step)
        saved = self._run.save(
            step,
            self._workers.captures,
            state={**(state or {}), _STATE_KEY: ours},
            calls=[call_id for group in self._scheduler.groups for call_id in group.held_call_ids],
            policy_version=step,
            timeout=self._timeout,
        )
        self.step = step
        self._training.changed = {}
        self._saved_entries = list(state or ())
        self._saved_fingerprint = fingerprint
        return saved

    def metrics(self) -> dict[str, float]:
        """The run's metrics, `workers`, `groups_drawn`, `groups_ready`, and the longest wait of each kind."""
        drawn = self._training.drawn.values()
        ready = sum(group.is_finished for group in drawn)
        ours = {"workers": len(self._workers.ready), "groups_drawn": len(drawn), "groups_ready": ready}
        return self._run.metrics(self._workers.captures) | ours | self._scheduler.wait_metrics()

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

    @property
    def _evaluation(self) -> Position | None:
        """The evaluation that has begun and not ended, if any."""
        return next(iter(self._scheduler.positions[1:]), None)

    def _end_evaluation(self) -> None:
        if evaluation := self._evaluation:
            evaluation.remove(list(evaluation.drawn.values()))
            key, count, _ = evaluation.label.rsplit("-", 2)
            self._evaluations[key] = int(count) + 1
            self._scheduler.positions.remove(evaluation)
            self._waited_on = self._training

    def _wait(
        self, position: Position, ready_groups: Callable[[], list[Drawn] | None], count: int, timeout: float
    ) -> list[Drawn] | None:
        """Returns what `ready_groups` does once that is not None, or None if the job must stop.

        A timeout's error is about one of the position's next `count` groups.
        """
        workers = self._workers
        if workers.version < self._restored_step:
            raise InvalidValueError(
                f"the workers have the weights of step {workers.version}, but the run is at "
                f"{self.step}: call update_weights({self.step}, ...) first"
            )
        if workers.is_updating:
            raise InvalidValueError("the last update_weights failed, so call it again first")
        self._waited_on = position
        began, warn_at, has_listened = time.monotonic(), workers.warn_every, False
        while not self.stopping:
            if workers.has_one():
                self._check_weights()
                self._report_weights()
                if (groups := ready_groups()) is not None:
                    return groups
                self._scheduler.raise_failure(list(position.drawn.values()))
            waited = time.monotonic() - began
            if waited >= timeout and has_listened:
                raise self._scheduler.timeout_error(position.next_groups(count), timeout)
            if waited > warn_at:
                self._scheduler.warn_of_waits(waited)
                warn_at += workers.warn_every
            self._scheduler.hear(min(Clock.poll, timeout))
            has_listened = True
        return None

    def _hand_out(self, count: int) -> None:
        """Has the workers play the next `count` groups of the training."""
        if self._has_deadly_batch:  # With the same seed and call ids, it would come out the same once more.
            self._has_deadly_batch = False
            self._training.start_over(self._scheduler.drops)
        groups = self._training.next_groups(count)
        for group in groups:
            if group.is_finished and self._is_stale(group.prefixes):
                log.info(
                    "group %d has older tokens than max_staleness allows, and is drawn again", group.number
                )
                self._training.redraw(group, range(self._training.samples))
        self._scheduler.hand_out(self._training, groups, self._id)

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
            self._report(version, fingerprint=self._workers.take_fingerprint)
            self._reported = version

    def _report(
        self, version: int, trained: Sequence[Prefix] = (), note: object = None, fingerprint: Any = None
    ) -> None:
        """Logs a version and a batch. If that version was lost, its calls roll forward."""
        if self._catches_up:
            captures, sources = self._workers.captures, self._workers.sources
            grown = report_step(
                self._run, version, captures, trained, fingerprint, note=note, sources=sources
            )
            if grown.call_ids:
                self._scheduler.roll_forward(grown.call_ids)

    def _lost_batch(self, count: int) -> list[Drawn]:
        """The next batch that was taken before the restart, if there is one and it can be given again."""
        lost, training = catch_up_of(self._run).steps.lost, self._training
        if not lost:
            return []
        note = lost[0].note
        is_same = note and note["count"] == count
        is_same = is_same and all(
            list(change) in map(list, note["changed"]) for change in training.changed.items()
        )
        if not is_same or max(number for number, _ in note["taken"]) >= training.tasks.end:
            self._run.stop_catching_up("the trainer takes other batches than before")
            return []
        groups = [training.new_group(at, attempts, note["generation"]) for at, attempts in note["taken"]]
        found = read_later(later_calls(self._run, with_saved=True), call_ids_of(groups))
        for group in groups:
            prefixes = [found[call_id] for call_id in group.call_ids if call_id in found]
            if objection := self._objection(group.number, prefixes):
                self._run.stop_catching_up(f"group {group.number}, which it was trained on, {objection}")
                return []
        training.follow(note)
        groups = [training.drawn[group.number] for group in groups]
        for group in groups:
            for sample, call_id in zip(group.samples, group.call_ids, strict=True):
                sample.finished = found[call_id]
        return groups

    def _objection(self, number: int, prefixes: list[Prefix]) -> str | None:
        """Why a group that was taken before the restart cannot be given again, if so."""
        if sum(prefix.finish_reason is not None for prefix in prefixes) < self._training.samples:
            return "is not whole in the store"
        if prefixes[0].metadata[journal.TASK] != journal.task_identity(self._training.tasks.of_group(number)):
            return "had another task"
        return "is older than max_staleness allows" if self._is_stale(prefixes) else None

    def _is_stale(self, prefixes: list[Prefix]) -> bool:
        if self._max_staleness is None:
            return False
        oldest = self._workers.version - self._max_staleness
        return any((call.policy_versions[call.loss_mask] < oldest).any() for call in prefixes)

    def _waiting_group(self, number: int) -> Drawn:
        if (group := self._waited_on.drawn.get(checks.whole_number("a group's number", number))) is None:
            raise InvalidValueError(f"group {number} has been taken or skipped, or is not yet drawn")
        return group

    def _restore(self, identity: Mapping[str, Any]) -> None:
        catch_up = None if self._catches_up else False
        last = self._run.restore(
            self._workers.captures, identity=identity, catch_up=catch_up, group_by=group_name
        )
        if last is None:
            self.save(0)  # What is generated before the trainer's first save then rolls forward too.
            return
        ours = last.state.pop(_STATE_KEY, None)
        if ours is None:
            raise InvalidValueError(f"step {last.step} was not saved by a RolloutPool: use another store")
        if ours["format"] > _STATE_FORMAT:
            raise FormatVersionError(f"the pool's state has format {ours['format']}, from a newer release")
        if ours["samples"] != (samples := self._training.samples):
            raise InvalidValueError(
                f"the run was saved with {ours['samples']} samples, and cannot go on with {samples}"
            )
        if not self._allows_new_dataset:
            self._check_dataset(ours)
        if self._has_own_seed:
            self._sampling["seed"] = ours.get("seed", 0)
        self._saved_entries = list(last.state)
        self._saved_fingerprint = ours.get("weights")
        self.step, self.state = last.step, last.state
        self._id, self._restored_step = ours["id"], last.step
        self._training.restore(ours)
        self._evaluations.update(ours.get("evaluations", {}))
        if stored := ours.get("evaluation"):
            evaluation = Position(Tasks((), {}), stored["samples"], self._scheduler.release, stored["label"])
            evaluation.restore(stored)
            self._scheduler.positions.append(evaluation)
        self._scheduler.place(list(self._scheduler.groups), last.assignment)
        restart = catch_up_of(self._run).restart
        self._has_deadly_batch = restart.cause == DEADLY
        if restart.steps.has_new_code:  # The saved weights' episodes too have the old code's results.
            self._training.start_over(self._scheduler.drops)
        elif restart.changed and (last.prefixes or last.later):
            log.warning(
                "the saved weights' episodes go on with the results they have, though this has changed: %s",
                ", ".join(restart.changed),
            )

    def _check_dataset(self, saved: Mapping[str, Any]) -> None:
        dataset, shuffle = self._training.tasks.dataset, self._training.tasks.shuffle
        if saved["tasks"] != len(dataset):
            change = f"the run was saved with {saved['tasks']} tasks, and the dataset now has {len(dataset)}"
        elif saved.get("shuffle") != shuffle:
            change = f"the run was saved with shuffle={saved.get('shuffle')}, and it is now {shuffle}"
        elif saved["format"] == 1:  # It has a digest of eight tasks.
            now = plain_data.task_digest([dataset[len(dataset) * at // 8] for at in range(8)])
            change = "" if saved["fingerprint"] == now else "the dataset or its order has changed"
        else:
            change = "" if saved["digest"] == self._digest else "the dataset or its order has changed"
        if change:
            raise InvalidValueError(
                f"{change}, so some tasks would be trained on twice and others never. Shuffle it with a "
                "fixed seed, or pass allow_new_dataset=True to go on from the same position in the new one"
            )


def _check_tasks(what: str, tasks: Any, play: object, sampling: object) -> None:
    if not callable(play):
        raise InvalidTypeError(f"play must be an async function, not {checks.shown(play)}")
    is_indexed = hasattr(tasks, "__getitem__") and hasattr(tasks, "__len__")
    if not is_indexed or isinstance(tasks, str | bytes | Mapping) or not len(tasks):
        raise InvalidTypeError(
            f"{what} must hold tasks by position, as a list does, not {checks.shown(tasks)}"
        )
    if not isinstance(sampling, Mapping | None):
        raise InvalidTypeError(f"sampling must be a dict, not {checks.shown(sampling)}")


def _taken(position: Position, groups: list[Drawn]) -> list[Group]:
    return [
        Group(
            group.number,
            position.tasks.of_group(group.number),
            group.prefixes,
            [plain_data.loaded(prefix.metadata[journal.RESULT]) for prefix in group.prefixes],
        )
        for group in groups
    ]
