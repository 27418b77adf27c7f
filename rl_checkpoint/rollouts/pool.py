"""`RolloutPool`: draws tasks from a dataset, has workers play them, and checkpoints its place in the data.

The pool runs in the trainer, on the trainer's thread, and acts only while one of its methods is being called.
`position.py` tracks which groups are drawn, `scheduler.py` assigns them to workers, and `worker_set.py` keeps
the workers alive and gives them weights.

Every weight update and every batch taken is reported to the run's *step log*. A kill loses the training
steps since the last save. After the restart the pool *catches up*: it returns the logged batches of those
lost steps again, and generates nothing, for as long as the trainer asks for the same batches.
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
from rl_checkpoint.checkpoint.hooks import catch_up_of, later_calls, renew_later_calls, run_name_and_epoch
from rl_checkpoint.checkpoint.identity import TASKS, SourcesOf, parts_of
from rl_checkpoint.checkpoint.lost_steps import REPEATED_CRASH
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
from rl_checkpoint.rollouts.environment import EnvironmentOwner
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.evaluation import bound_settings, evaluation_key, weights_digest
from rl_checkpoint.rollouts.position import DatasetPosition, DrawnGroup, TaskSource, call_ids_of, group_name
from rl_checkpoint.rollouts.scheduler import GroupScheduler
from rl_checkpoint.rollouts.worker_set import MakeWorker, WorkerSet
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.site import Preemption

log = logging.getLogger("rl_checkpoint")

_STATE_KEY = "rollout_pool"
"""The entry of the checkpoint's state in which the pool keeps its own state."""
_STATE_FORMAT = 2
_TASKS_IN_DIGEST = 256


@dataclass(frozen=True)
class Group:
    """The finished episodes of one task.

    Attributes:
        number: How many groups were drawn before this one. In the first epoch and without `shuffle`, that is
            the task's index in the dataset.
        task: The dataset's item.
        prefixes: For each episode, its tokens, log-probs, loss mask and policy versions.
        results: For each episode, what `play` returned, such as a reward.
    """

    number: int
    task: Any
    prefixes: list[Prefix]
    results: list[Any]


class RolloutPool:
    """Supplies a trainer with finished groups of episodes, and resumes them after a restart.

    The constructor starts the workers, and restores the run or begins it. Use the pool from one thread, in a
    `with` block. A step's number is also the policy version of its weights, and step 0 is the weights that
    the workers start with.

    Over any number of restarts, each task is trained on exactly once in each epoch. The batches of steps that
    were trained but not saved are returned again as they were, provided that the tasks, `sampling`,
    `identity` and the source files of `play` and its steps are unchanged.

    Args:
        run: The `Checkpointer` that stores the run.
        workers: For each worker, a callable that makes a `RolloutWorker`, or a Ray actor of one, from a
            capture's spec. Examples are `[MyWorker]` and `[ray.remote(MyWorker).remote] * 8`.
        play: `async def play(episode, task)`, which plays one episode and returns plain data, such as a
            reward.
        dataset: The tasks. Anything with a length and an index will do.
        samples: How many episodes are played for each task. They form its group. A run cannot change it.
        ahead: How many groups `take` keeps drawn, counting those that it waits for. If this is above its
            `count`, the workers decode while you train.
        epochs: How many passes are made over the dataset. None repeats it for ever.
        sampling: The `Sampling` settings of every episode, as a dict. Without a `seed`, a new run draws its
            own, and keeps it across restarts.
        max_staleness: A group is played again if it has a token from more than this many steps before the
            last `update_weights`. None is no limit.
        preemption: A `Preemption` that you have entered yourself. By default the pool has its own.
        allow_new_dataset: Whether to go on from the same position though the dataset has changed.
        identity: Plain data that says which training this is, such as the learning rate. If it changes, the
            batches of unsaved steps are generated anew.
        catch_up: Whether the batches of unsaved steps are kept, and returned again after a restart.
        shuffle: A seed, from which each epoch gets an order of its own. True is 0. None keeps the order.
        retries: How often a failed episode is tried again before `take` raises. The first retry is a replay,
            and each further one starts the episode over.
        stall_seconds: After how long a worker that gives no answer or no token is replaced. None is never.

    Attributes:
        step: The step that was last saved or restored.
        state: The trainer's state as it was restored. It is empty at the start of a run.
        preemption: The `Preemption` that tells when the job must stop.

    Raises:
        TypeError: An argument has the wrong type, or a worker's engine was not made with its own capture.
        ValueError: An argument is out of range, the store was not saved by a pool, or `samples`, `shuffle` or
            the dataset differ from the saved run's.
        FormatVersionError: A newer release has saved the run.
        CheckpointError: The run cannot be restored or first saved, as in `Checkpointer.restore` and `save`.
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
        self._run = run
        self._play = play
        self._catches_up = catch_up
        self._ahead = checks.whole_number("ahead", ahead)
        self._max_staleness = (
            None if max_staleness is None else checks.whole_number("max_staleness", max_staleness)
        )
        self.preemption = preemption or Preemption()
        self._owns_preemption = preemption is None
        self._exits = ExitStack()
        self.step = 0
        self.state: dict[str, Any] = {}
        self._restored_step = 0
        self._id = secrets.token_hex(8)
        self._weights: object = None
        """What the trainer last passed to `update_weights`."""
        self._reported = 0
        """The newest policy version that has been reported to the step log together with its fingerprint.
        """
        self._has_crashing_batch = False
        """Whether catching up stops before a batch on which the job has died several times in a row."""
        self._has_taken_since_update = False
        self._saved_entries: list[str] | None = None
        """The keys of the trainer's last saved state, or None once a group has been taken since that save."""
        self._saved_fingerprint: Mapping[str, Any] | None = None
        """The fingerprint of the weights of `step`, if the checkpoint has one."""
        self._evaluations: Counter[str] = Counter()
        """How many evaluations with each key have ended. The count gives the next one's calls new ids."""
        self._bound_settings: list[str] | None = None
        """What the `play` of the newest evaluation had closed over when that began."""
        self._digest = plain_data.dataset_digest(dataset, _TASKS_IN_DIGEST)
        self._allows_new_dataset = allow_new_dataset
        self._sampling = Sampling.from_dict(sampling).to_dict()
        self._has_own_seed = (sampling or {}).get("seed") is None
        job_identity = {
            TASKS: [len(dataset), self._digest, shuffle],
            "sampling": dict(self._sampling),
            "play": SourcesOf(play),
            "identity": identity,
        }
        parts_of(identity)  # This refuses a bad identity before any worker starts.
        if self._has_own_seed:
            self._sampling["seed"] = secrets.randbits(63)
        self._owner = EnvironmentOwner(*run_name_and_epoch(run), "")
        self._workers = WorkerSet(run, play, self._owner, stall_seconds, self._sampling)
        self._scheduler = GroupScheduler(
            run, self._workers, checks.whole_number("retries", retries), has_new_tasks=allow_new_dataset
        )
        self._training = DatasetPosition(
            TaskSource(dataset, self._sampling, end, shuffle), samples, self._scheduler.release
        )
        self._scheduler.positions.append(self._training)
        self._active_position = self._training
        """The position of the last `take` or `evaluate`, to which `redraw` and `skip` apply."""
        try:
            self._workers.start(workers)
            self._restore(job_identity)
        except BaseException:
            self._workers.stop(0)
            raise

    @property
    def stopping(self) -> bool:
        """Whether the job has been told to stop, or is near its time limit."""
        return self.preemption.requested

    @property
    def catching_up(self) -> bool:
        """Whether `take` has yet to return batches of steps that were lost in a restart."""
        return self._run.catching_up

    def take(self, count: int, *, in_order: bool = True, timeout: float | None = None) -> list[Group]:
        """Waits for the next finished groups. Train on all of them before the next `save`.

        After an `EpisodeError` or an `EngineError`, `take` can be called again.

        Args:
            count: How many groups to return.
            in_order: Whether to return groups in the order they were drawn. Otherwise those that end first
                are returned, which puts short answers early.
            timeout: The most seconds to wait. None is no limit.

        Returns:
            `count` groups, or fewer at the dataset's end. The list is empty after that, and when the job is
            `stopping`.

        Raises:
            EpisodeError: Episodes of a group have failed. The error's `group` and `samples` name them, for
                `redraw` or `skip`. It is a `ReplayError` if a replay took another path.
            EpisodeTimeoutError: The groups have not ended within `timeout`. Their episodes play on.
            WeightsError: A worker's server has other weights than those of the last `update_weights`.
            EngineError: A worker's server does not answer when its weights are first checked.
            ValueError: An argument is out of range, the pool is closed, or `update_weights` must be called
                first, because the run was restored or the last update failed.
            CheckpointError: Every worker has died, and none could be replaced.
        """
        count = checks.whole_number("count", count, 1)
        seconds = checks.seconds("timeout", timeout)
        training = self._training
        wanted = max(count, self._ahead)

        def ready_groups() -> list[DrawnGroup] | None:
            if lost := self._lost_batch(count):
                return lost
            self._hand_out(wanted)
            groups = training.next_groups(count if in_order else wanted)
            ready = [group for group in groups if group.is_finished][:count]
            return ready if len(ready) == min(count, len(groups)) else None

        was_catching_up = self.catching_up
        if not (groups := self._wait(training, ready_groups, count if in_order else wanted, seconds)):
            return []
        taken = _as_groups(training, groups)
        note = training.note(groups) | {"count": count}
        self._report(self._workers.version, [prefix for group in taken for prefix in group.prefixes], note)
        training.remove(groups)
        training.changed = {}
        self._has_taken_since_update = True
        self._saved_entries = None
        if was_catching_up and not self.catching_up:
            # The episodes that the restart interrupted go on while the last lost batch is trained.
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
        """Plays held-out tasks with the weights of the last `update_weights`.

        Training episodes go on meanwhile. After a restart, the same evaluation of the same weights continues
        where it was.

        Args:
            tasks: The tasks. Anything with a length and an index will do.
            play: The function that plays an episode. By default it is the pool's.
            samples: How many episodes are played for each task.
            sampling: Settings that override keys of the pool's `sampling`.
            timeout: The most seconds to wait. None is no limit.

        Returns:
            A group for each task, in order. The list is empty when the job is `stopping`.

        Raises:
            TypeError: An argument has the wrong type.
            CheckpointError: Any error of `take`, for the same causes. After an `EpisodeError`, `redraw` and
                `skip` apply to the evaluation's groups until the next `take`.
        """
        _check_tasks("tasks", tasks, play or self._play, sampling)
        samples = checks.whole_number("samples", samples, 1)
        seconds = checks.seconds("timeout", timeout)
        settings = Sampling.from_dict(self._sampling | dict(sampling or {})).to_dict()
        wanted = TaskSource(tasks, settings, len(tasks), None, play)
        # The weights must be checked and reported first, since their fingerprint is a part of the key.
        if self._wait(self._training, list, 0, seconds) is None:
            return []
        version = self._workers.version
        fingerprint = self._workers.fingerprint
        weights = [weights_digest(self._weights), fingerprint and fingerprint["logprobs"]]
        # Unsaved weights with no digest or fingerprint cannot be recognised after a restart. Their key then
        # includes the number of this start of the job, so that no later start reuses the results.
        is_known = any(weights) or version == self.step
        if not (
            self._evaluation and self._evaluation.tasks.play is play and self._bound_settings is not None
        ):
            self._bound_settings = bound_settings(play or self._play)
        others = [self._scheduler.drops, weights if is_known else self._owner.start, *self._bound_settings]
        digest = evaluation_key(wanted, play or self._play, samples, others)
        key = f"evaluation-{version}-{digest}"
        evaluation = self._evaluation
        if evaluation is None or evaluation.label.rsplit("-", 2)[0] != key:
            self._end_evaluation()
            evaluation = DatasetPosition(
                wanted, samples, self._scheduler.release, f"{key}-{self._evaluations[key]}-"
            )
            self._scheduler.positions.append(evaluation)
        evaluation.tasks = wanted
        deaths = len(self._workers.dead_ids)

        def ready_groups() -> list[DrawnGroup] | None:
            groups = evaluation.next_groups(len(tasks))
            self._scheduler.hand_out(evaluation, groups, self._id)
            # A worker's death has stopped its training episodes too, so they are handed out again.
            if len(self._workers.dead_ids) > deaths and not self.catching_up:
                self._hand_out(min(self._ahead, len(self._training.drawn)))
            return groups if all(group.is_finished for group in groups) else None

        if (groups := self._wait(evaluation, ready_groups, len(tasks), seconds)) is None:
            return []
        taken = _as_groups(evaluation, groups)
        self._end_evaluation()
        return taken

    def update_weights(self, step: int, weights: Any) -> None:
        """Gives all workers new weights. Their episodes pause, and then continue in mid-turn under them.

        After a restart, call it before `take`. If it raises, call it again. An error of a worker's
        `load_weights` is passed on.

        Args:
            step: The training step that produced the weights, which becomes their policy version.
            weights: What each worker's `load_weights` gets, such as a state dict or a path. Keep it valid and
                unchanged until the next update, since a restarted worker or server loads it again.

        Raises:
            ValueError: `step` is before the last saved or loaded step, or equals the last loaded one though
                groups have been taken since; or the pool is closed.
            CheckpointError: Every worker has died, and none could be replaced.
        """
        step = self._checked_step(step)
        self._has_taken_since_update = False
        # A restored evaluation has no tasks until `evaluate` is called again. It survives the update that
        # loads the saved weights, and any other evaluation ends here.
        if self._evaluation and (len(self._evaluation.tasks.dataset) or step > self.step):
            self._end_evaluation()
        # If no batch was taken from the outgoing weights, they have not been reported yet.
        if self._workers.version < step and self.catching_up:
            self._report(self._workers.version)
        # While catching up, the report needs a fingerprint, and servers may be asleep now. So `take` reports
        # then.
        if not self.catching_up:
            self._report(step)
        self._weights = weights
        # No evaluation of older weights can be asked for again, so their counts are not needed.
        if step > max(self._workers.version, self._restored_step):
            self._evaluations.clear()
        self._workers.update_weights(step, weights)

    def redraw(self, number: int, samples: Iterable[int] | None = None) -> None:
        """Has episodes of a group played again from their start, with new ids and idempotency keys.

        Args:
            number: The number of a group that is drawn and not yet taken, such as `error.group`.
            samples: The indices of the episodes, such as `error.samples`. By default it is all of them.

        Raises:
            ValueError: The group has been taken or skipped, is not yet drawn, or has no such sample.
            TypeError: `samples` is not a list of integers.
        """
        group = self._waiting_group(number)
        size = self._active_position.samples
        if not isinstance(samples, Iterable | None):
            raise InvalidTypeError(
                f"samples must be a list, such as error.samples, not {checks.shown(samples)}"
            )
        if samples is None:
            samples = range(size)
        chosen = [checks.whole_number("a sample", index) for index in samples]
        if max(chosen, default=0) >= size:
            raise InvalidValueError(f"a group has the samples 0 to {size - 1}, and no sample {max(chosen)}")
        self._active_position.redraw(group, chosen)

    def skip(self, number: int) -> None:
        """Drops a group, so that its task is not trained on in this epoch.

        Args:
            number: The number of a group that is drawn and not yet taken, such as `error.group`.

        Raises:
            ValueError: The group has been taken or skipped, or is not yet drawn.
        """
        self._active_position.skip(self._waiting_group(number))

    def save(self, step: int, state: Mapping[str, Any] | None = None) -> Saved:
        """Commits the trainer's state, the pool's position and the unfinished episodes as one checkpoint.

        Train on every group that you have taken first, since the checkpoint counts them as trained.

        Args:
            step: The training step of the weights in `state`.
            state: The trainer's state, as named entries of plain data, arrays and tensors.

        Returns:
            What was saved, as `Checkpointer.save` reports it.

        Raises:
            ValueError: `step` is before the last saved or loaded step, or equals the last loaded one though
                groups have been taken since; `state` has an entry "rollout_pool"; or the pool is closed.
            CheckpointError: The commit has failed, as in `Checkpointer.save`. The last checkpoint stands.
        """
        step = self._checked_step(step)
        if _STATE_KEY in (state or {}):
            raise InvalidValueError(f"the entry {_STATE_KEY!r} of state is the pool's own")
        fingerprint = self._workers.fingerprint if step == self._workers.version else None
        fingerprint = fingerprint or (self._saved_fingerprint if step == self.step else None)
        tasks = self._training.tasks
        evaluation = self._evaluation
        pool_state = self._training.to_stored() | {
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
        # If `ahead` is lower than before a restart, some stored calls are not asked for in a long time. Saves
        # would drop them for their age unless they are renewed.
        renew_later_calls(self._run, self._training.may_want, step)
        saved = self._run.save(
            step,
            self._workers.captures,
            state={**(state or {}), _STATE_KEY: pool_state},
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
        """Reports the state of the run and of the pool.

        Returns:
            The metrics of `Checkpointer.metrics`, with `workers`, `groups_drawn` and `groups_ready`. For each
            kind of wait, `longest_wait/KIND/seconds`, `/group` and `/sample` name the episode that has waited
            longest.
        """
        drawn = self._training.drawn.values()
        ready = sum(group.is_finished for group in drawn)
        counts = {"workers": len(self._workers.ready), "groups_drawn": len(drawn), "groups_ready": ready}
        return self._run.metrics(self._workers.captures) | counts | self._scheduler.wait_metrics()

    def close(self) -> None:
        """Stops the episodes, makes their last tokens durable, and ends the workers. `with` calls it."""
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
    def _evaluation(self) -> DatasetPosition | None:
        """The evaluation that has begun and not ended, if any."""
        return next(iter(self._scheduler.positions[1:]), None)

    def _end_evaluation(self) -> None:
        if evaluation := self._evaluation:
            evaluation.remove(list(evaluation.drawn.values()))
            key, count, _ = evaluation.label.rsplit("-", 2)
            self._evaluations[key] = int(count) + 1
            self._scheduler.positions.remove(evaluation)
            self._active_position = self._training

    def _wait(
        self,
        position: DatasetPosition,
        ready_groups: Callable[[], list[DrawnGroup] | None],
        count: int,
        timeout: float,
    ) -> list[DrawnGroup] | None:
        """Polls the workers until `ready_groups` returns groups, and returns those. None means `stopping`.

        An error of a timeout names one of the next `count` groups of `position`.
        """
        workers = self._workers
        if workers.version < self._restored_step:
            raise InvalidValueError(
                f"the workers have the weights of step {workers.version}, but the run is at "
                f"{self.step}: call update_weights({self.step}, ...) first"
            )
        if workers.is_updating:
            raise InvalidValueError("the last update_weights failed, so call it again first")
        self._active_position = position
        began = time.monotonic()
        warn_at = workers.warn_every
        has_polled = False
        while not self.stopping:
            if workers.has_ready_worker():
                self._check_weights()
                self._report_weights()
                if (groups := ready_groups()) is not None:
                    return groups
                self._scheduler.raise_failure(list(position.drawn.values()))
            waited = time.monotonic() - began
            if waited >= timeout and has_polled:
                raise self._scheduler.timeout_error(position.next_groups(count), timeout)
            if waited > warn_at:
                self._scheduler.warn_of_waits(waited)
                warn_at += workers.warn_every
            self._scheduler.collect_outcomes(min(Clock.poll, timeout))
            has_polled = True
        return None

    def _hand_out(self, count: int) -> None:
        """Draws the next `count` training groups, redraws stale ones, and has the workers play them."""
        # With the same seed and call ids, the batch that killed the job would be generated again.
        if self._has_crashing_batch:
            self._has_crashing_batch = False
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
        step = checks.whole_number("step", step)
        version = self._workers.version
        if step < self.step:
            raise InvalidValueError(f"step {step} is before step {self.step}, which is saved")
        if step < version + self._has_taken_since_update:
            raise InvalidValueError(
                f"the workers have the weights of step {version}, so the step must be at least that, and "
                f"higher once groups have been taken from them, not {step}"
            )
        return step

    def _check_weights(self) -> None:
        """Checks the servers' weights, and adds their fingerprint to the last checkpoint if it lacks one.

        A server can give a fingerprint only while it is awake, which it may not be during `save`. So the step
        is saved again here, with the trainer's state unchanged.
        """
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
        """Reports unsaved weights to the step log with their fingerprint, once for each version."""
        version = self._workers.version
        if self._catches_up and self._reported < version and (version > self.step or self.catching_up):
            self._report(version, fingerprint=self._workers.take_fingerprint)
            self._reported = version

    def _report(
        self, version: int, trained: Sequence[Prefix] = (), note: object = None, fingerprint: Any = None
    ) -> None:
        """Adds a policy version, and any batch taken from it, to the step log.

        If that version was lost in a restart, the workers get back the tokens that it had generated.
        """
        if self._catches_up:
            captures = self._workers.captures
            sources = self._workers.sources
            grown = report_step(
                self._run, version, captures, trained, fingerprint, note=note, sources=sources
            )
            if grown.call_ids:
                self._scheduler.roll_forward(grown.call_ids)

    def _lost_batch(self, count: int) -> list[DrawnGroup]:
        """Returns the next batch that was taken before the restart, or [] if there is none to give again.

        If the batch no longer fits what the trainer asks for, catching up ends here.
        """
        lost = catch_up_of(self._run).steps.lost
        training = self._training
        if not lost:
            return []
        note = lost[0].note
        is_same_batch = (
            note
            and note["count"] == count
            # Each redraw and skip since the last take must have been made before the restart too.
            and all(list(change) in map(list, note["changed"]) for change in training.changed.items())
            and all(number < training.tasks.end for number, _ in note["taken"])
        )
        if not is_same_batch:
            self._run.stop_catching_up("the trainer takes other batches than before")
            return []
        groups = [
            training.new_group(number, attempts, note["generation"]) for number, attempts in note["taken"]
        ]
        found = read_later(later_calls(self._run, with_saved=True), call_ids_of(groups))
        for group in groups:
            prefixes = [found[call_id] for call_id in group.call_ids if call_id in found]
            if reason := self._why_not_reusable(group.number, prefixes):
                self._run.stop_catching_up(f"group {group.number}, which it was trained on, {reason}")
                return []
        training.follow(note)
        groups = [training.drawn[group.number] for group in groups]
        for group in groups:
            for sample, call_id in zip(group.samples, group.call_ids, strict=True):
                sample.finished = found[call_id]
        return groups

    def _why_not_reusable(self, number: int, prefixes: list[Prefix]) -> str | None:
        """Returns why a group that was taken before the restart cannot be given again, or None if it can."""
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

    def _waiting_group(self, number: int) -> DrawnGroup:
        if (
            group := self._active_position.drawn.get(checks.whole_number("a group's number", number))
        ) is None:
            raise InvalidValueError(f"group {number} has been taken or skipped, or is not yet drawn")
        return group

    def _restore(self, identity: Mapping[str, Any]) -> None:
        """Restores the last checkpoint onto the workers, or saves step 0 if the run is new."""
        catch_up = None if self._catches_up else False
        last = self._run.restore(
            self._workers.captures, identity=identity, catch_up=catch_up, group_by=group_name
        )
        if last is None:
            self.save(0)  # With this checkpoint, a restart keeps what is generated before the first save.
            return
        pool_state = last.state.pop(_STATE_KEY, None)
        if pool_state is None:
            raise InvalidValueError(f"step {last.step} was not saved by a RolloutPool: use another store")
        if pool_state["format"] > _STATE_FORMAT:
            raise FormatVersionError(
                f"the pool's state has format {pool_state['format']}, from a newer release"
            )
        if pool_state["samples"] != (samples := self._training.samples):
            raise InvalidValueError(
                f"the run was saved with {pool_state['samples']} samples, and cannot go on with {samples}"
            )
        if not self._allows_new_dataset:
            self._check_dataset(pool_state)
        if self._has_own_seed:
            self._sampling["seed"] = pool_state.get("seed", 0)
        self._saved_entries = list(last.state)
        self._saved_fingerprint = pool_state.get("weights")
        self.step = last.step
        self.state = last.state
        self._id = pool_state["id"]
        self._restored_step = last.step
        self._training.restore(pool_state)
        self._evaluations.update(pool_state.get("evaluations", {}))
        if stored := pool_state.get("evaluation"):
            evaluation = DatasetPosition(
                TaskSource((), {}), stored["samples"], self._scheduler.release, stored["label"]
            )
            evaluation.restore(stored)
            self._scheduler.positions.append(evaluation)
        self._scheduler.place(list(self._scheduler.groups), last.assignment)
        restart = catch_up_of(self._run).restart
        self._has_crashing_batch = restart.cause == REPEATED_CRASH
        # Even the episodes of the saved weights have the rewards and the settings of the old job.
        if restart.steps.has_new_code:
            self._training.start_over(self._scheduler.drops)
        if restart.changed:
            changed = ", ".join(restart.changed)
            log.warning("all groups that are not trained start over, since this has changed: %s", changed)

    def _check_dataset(self, saved: Mapping[str, Any]) -> None:
        """Raises if the dataset or its order differs from that of the saved run."""
        dataset = self._training.tasks.dataset
        shuffle = self._training.tasks.shuffle
        if saved["tasks"] != len(dataset):
            change = f"the run was saved with {saved['tasks']} tasks, and the dataset now has {len(dataset)}"
        elif saved.get("shuffle") != shuffle:
            change = f"the run was saved with shuffle={saved.get('shuffle')}, and it is now {shuffle}"
        elif saved["format"] == 1:  # Format 1 of the pool's state stored a digest of eight tasks.
            now = plain_data.task_digest([dataset[len(dataset) * index // 8] for index in range(8)])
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


def _as_groups(position: DatasetPosition, groups: list[DrawnGroup]) -> list[Group]:
    """Converts finished groups to the form that the trainer gets."""
    return [
        Group(
            group.number,
            position.tasks.of_group(group.number),
            group.prefixes,
            [plain_data.loaded(prefix.metadata[journal.RESULT]) for prefix in group.prefixes],
        )
        for group in groups
    ]
