"""A pool's workers: starts them, gives them weights, and replaces those that die or stall.

Invariants:

1. A worker is in `ready` only if its engine has the weights of `version`.
2. Every wait for a worker either has a time limit, or logs what it is waiting for.
"""

import dataclasses
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from rl_checkpoint import Checkpointer, Prefix, config
from rl_checkpoint.checkpoint.handles import CaptureSpec
from rl_checkpoint.checkpoint.identity import parts_of_modules
from rl_checkpoint.errors import CheckpointError, EngineError, EpisodeError, InvalidValueError, WeightsError
from rl_checkpoint.rollouts.environment import EnvironmentOwner
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.links import WorkerLink, link_to
from rl_checkpoint.rollouts.worker import WaitingEpisode
from rl_checkpoint.runtime.clock import Clock

log = logging.getLogger("rl_checkpoint")

MakeWorker = Callable[[CaptureSpec], object]

_SLOW_REQUESTS = ("load", "fingerprint", "take_fingerprint")
"""Requests whose time depends on the model's size. A worker's first answer to each may take any time."""


@dataclasses.dataclass(eq=False)
class PoolWorker:
    """The pool's record of one worker. A replacement gets a new record, with the same `make`."""

    name: str
    """The name of its capture."""
    id: str
    """A random id, which is part of the ids of its environments."""
    make: MakeWorker
    link: WorkerLink
    open_request: Future[Any]
    """The request that is always open: first "start", and then each "next_events"."""
    status: Future[Any] | None = None
    """A health check that has not been read yet."""
    last_contact: float = dataclasses.field(default_factory=time.monotonic)
    """When the worker was last sent a health check, or last answered another request."""
    waiting: Sequence[WaitingEpisode] = ()
    """The longest waits in its last status."""
    slowest: dict[str, float] = dataclasses.field(default_factory=dict)
    """The most seconds that it has taken for each kind of request."""
    was_compared: bool = False
    """Whether its server has ever passed a check of its weights."""


class WorkerSet:
    """The workers of one pool.

    This class does not know which calls a worker holds. The scheduler moves the calls of each worker in
    `dead`, and removes it from that list. `sampling` is for the test token that the replacement of a stalled
    worker must generate before it gets work.
    """

    def __init__(
        self,
        run: Checkpointer,
        play: Play,
        owner: EnvironmentOwner,
        stall_seconds: float,
        sampling: Mapping[str, Any],
    ) -> None:
        self._run = run
        self._play = play
        self._owner = owner
        self._stall_seconds = stall_seconds
        self._sampling = sampling
        self.warn_every = config.POOL_STALL_SECONDS if math.isinf(stall_seconds) else stall_seconds
        self.ready: list[PoolWorker] = []
        self.dead: list[PoolWorker] = []
        self.dead_ids: list[str] = []
        """The ids of all workers that have died or were given up."""
        self._starting: list[PoolWorker] = []
        self._made = 0
        self._is_stopped = False
        self.is_updating = False
        """Stays true after an update that failed. The workers' calls are then paused."""
        self.version = 0
        self._weights: list[Any] = []
        """The argument of `load_weights` for `version`, in a list. It is empty until the first update."""
        self.fingerprint: Mapping[str, Any] | None = None
        """The fingerprint of those weights, once it is known."""
        self._are_compared = False
        """Whether all servers have passed a check of their weights since anything last changed."""
        self._needs_reload = False
        self.sources: dict[str, str] = {}
        """The source files that the workers have found in use, as parts of the job's identity."""

    @property
    def captures(self) -> list[object]:
        return [worker.link.capture for worker in self.ready]

    def start(self, makers: Sequence[MakeWorker]) -> None:
        """Makes all workers, and waits until each has opened its engine. A worker's error is raised."""
        for make in makers:
            self._make(make)
        for worker in list(self._starting):
            while not wait([worker.open_request], Clock.poll).done:
                self._warn_if_slow_to_start(worker)
            worker.open_request.result()
            self._join(worker)

    def _make(self, make: MakeWorker, *, must_give_a_token: bool = False) -> None:
        spec = self._run.capture_spec(f"worker-{self._made}")
        self._made += 1
        if spec.config.stream_every is None:
            streaming = dataclasses.replace(spec.config, stream_every=config.STREAM_EVERY)
            spec = dataclasses.replace(spec, config=streaming)
        link = link_to(make(spec))
        owner = self._owner._replace(worker=secrets.token_hex(4))
        starting = link.ask("start", self._play, owner, self._sampling if must_give_a_token else None)
        self._starting.append(PoolWorker(spec.name, owner.worker, make, link, starting))

    def _warn_if_slow_to_start(self, worker: PoolWorker) -> None:
        if time.monotonic() > worker.last_contact + self.warn_every:
            worker.last_contact = time.monotonic()
            log.warning("%s has not started yet, or its engine has not given its first token", worker.name)

    def _join(self, worker: PoolWorker) -> None:
        """Makes a worker that has started ready, and gives it the present weights."""
        self._starting.remove(worker)
        self.ready.append(worker)
        worker.open_request = worker.link.ask("next_events")
        self._are_compared = False
        if self._weights:
            self._update([worker])

    def ask(self, workers: Iterable[PoolWorker], request: str, *arguments: Any) -> list[Any]:
        """Sends a request to these workers, and returns the answers of those that were ready, in order.

        A worker that dies or stalls is replaced, and its answer is None. Any other error is raised.
        """
        answers = {worker: worker.link.ask(request, *arguments) for worker in workers if worker in self.ready}
        pending = dict(answers)
        began = time.monotonic()
        warn_at = self.warn_every
        while pending:
            wait(pending.values(), Clock.poll)
            waited = time.monotonic() - began
            for worker, answer in list(pending.items()):
                if answer.done():
                    worker.last_contact = time.monotonic()
                    worker.slowest[request] = max(waited, worker.slowest.get(request, 0))
                elif self._has_stalled_in(request, worker, waited, is_checked=waited > warn_at):
                    self._replace(
                        worker, f"has not answered {request!r} for {waited:.0f} s", has_stalled=True
                    )
                else:
                    continue
                del pending[worker]
            if pending and waited > warn_at:
                names = ", ".join(worker.name for worker in pending)
                log.warning("the pool has waited %.0f s for the answer of %s to %r", waited, names, request)
                warn_at += self.warn_every
        return [self._result(worker, answer) for worker, answer in answers.items()]

    def _has_stalled_in(self, request: str, worker: PoolWorker, waited: float, *, is_checked: bool) -> bool:
        """Whether a worker that has not answered for `waited` seconds should be given up.

        A request such as "load" may block the worker's event loop for long. Its capture has threads of its
        own, which answer while the process lives, so with `is_checked` they are asked too.
        """
        usual = worker.slowest.get(request, math.inf if request in _SLOW_REQUESTS else 0)
        if waited > self._stall_seconds + 3 * usual:
            return True
        is_checked &= waited > self._stall_seconds
        return is_checked and bool(self._run.metrics([worker.link.capture])["silent_captures"])

    def _result(self, worker: PoolWorker, answer: Future[Any]) -> Any:
        """Returns the result of a finished request, or None if the worker is gone. A dead one is replaced."""
        if worker in self.ready and worker.link.has_died(answer.exception()):
            self._replace(worker, f"has died ({str(answer.exception()).strip()})")
        return answer.result() if worker in self.ready else None

    def _replace(self, worker: PoolWorker, why: str, *, has_stalled: bool = False) -> None:
        log.warning("%s %s. It is being replaced, and its episodes go on elsewhere", worker.name, why)
        self._give_up(worker)
        self.dead.append(worker)
        self._make(worker.make, must_give_a_token=has_stalled)

    def _give_up(self, worker: PoolWorker) -> None:
        (self.ready if worker in self.ready else self._starting).remove(worker)
        self.dead_ids = [*self.dead_ids, worker.id]
        worker.link.end()

    def update_weights(self, version: int, weights: Any) -> None:
        """Loads the weights on every ready worker. A worker that is starting gets them when it joins."""
        worker = (self.ready if self.has_ready_worker() else self._starting)[0]
        self.version = version
        self._weights = [worker.link.shareable(weights)]
        self.fingerprint = None
        self._are_compared = False
        self._needs_reload = False
        self.is_updating = True
        self._update(list(self.ready))
        self.is_updating = False

    def check_weights(self) -> None:
        """Checks that all servers have the weights of `version`, and reloads them if a server has restarted.

        Raises `WeightsError` if a server has other weights, and `EngineError` if one does not answer its
        first check. The workers' episodes wait until the weights are right.
        """
        for reloads_left in reversed(range(config.POOL_RELOADS + 1)):
            if self._needs_reload:
                self._update(list(self.ready))
                self._needs_reload = False
            errors = [] if self._are_compared else self._compare()
            self._are_compared = not errors
            if not errors:
                return
            for error in errors:
                has_restarted = isinstance(error, WeightsError) and error.is_restart
                if not (has_restarted and self._weights and reloads_left):
                    raise error
            log.warning("the weights are loaded again: %s", errors[0])
            self._needs_reload = True

    def _compare(self) -> list[EngineError]:
        """Has each worker compare its server's weights with `fingerprint`, and returns the errors.

        Until there is a fingerprint, workers are asked one at a time, since all must score the same probe.
        """
        waiting = list(self.ready)
        errors = []
        while waiting:
            count = len(waiting) if self.fingerprint else 1
            asked = waiting[:count]
            waiting = waiting[count:]
            for worker, answer in zip(asked, self.ask(asked, "fingerprint", self.fingerprint), strict=True):
                if not isinstance(answer, EngineError):
                    self.fingerprint = self.fingerprint or answer
                    worker.was_compared = True
                # If a server that passed before has merely gone down, its episodes will report that.
                elif isinstance(answer, WeightsError) or not worker.was_compared:
                    errors.append(answer)
        return errors

    def take_fingerprint(self, like: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """Returns the fingerprint of the present weights, if any. Call `check_weights` first."""
        return self.fingerprint or next(iter(self.ask(self.ready[:1], "take_fingerprint", like)), None)

    def _update(self, workers: list[PoolWorker]) -> None:
        """All workers pause before any of them loads, because several may share one server."""
        self.ask(workers, "pause", self.version)
        self.ask(workers, "load", *self._weights)
        self.ask(workers, "resume")

    def poll(self, timeout: float) -> list[tuple[str, Prefix | EpisodeError]]:
        """Waits up to `timeout` seconds for events, checks workers' health, and returns ended episodes."""
        wait([worker.open_request for worker in (*self.ready, *self._starting)], timeout, FIRST_COMPLETED)
        for worker in list(self._starting):
            self._poll_start(worker)
        outcomes = []
        for worker in list(self.ready):
            if worker.open_request.done() and (events := self._result(worker, worker.open_request)):
                outcomes += events.outcomes
                self._are_compared &= not events.needs_weights
                # The first digest of a file is kept, because the file may be edited while the job runs.
                if events.modules:
                    self.sources = parts_of_modules(events.modules) | self.sources
                worker.open_request = worker.link.ask("next_events")
            if worker in self.ready:
                self._poll_status(worker)
        return outcomes

    def _poll_start(self, worker: PoolWorker) -> None:
        if not worker.open_request.done():
            return self._warn_if_slow_to_start(worker)
        try:
            worker.open_request.result()
            self._join(worker)
        except Exception as error:
            self._give_up(worker)
            log.warning("%s could not be started, so there is one worker fewer: %s", worker.name, error)

    def _poll_status(self, worker: PoolWorker) -> None:
        """Sends a health check when one is due, and replaces the worker if it is silent or has stalled."""
        silent_for = time.monotonic() - worker.last_contact
        if worker.status is None:
            if silent_for > min(config.POOL_STATUS_EVERY, self._stall_seconds / 4):
                worker.status = worker.link.ask("status")
                worker.last_contact = time.monotonic()
        elif not worker.status.done():
            if silent_for > self._stall_seconds:
                self._replace(worker, f"has not answered for {silent_for:.0f} s", has_stalled=True)
        elif status := self._result(worker, worker.status):
            worker.status = None
            worker.waiting = status.waiting
            if status.stalled_for > self._stall_seconds:
                # The worker still answers, so it can close its sandboxes, and end an engine that would
                # outlive it.
                wait([worker.link.ask("stop", config.CLOSE_TIMEOUT)], config.STALLED_STOP_TIMEOUT)
                why = f"has got no token from its engine for {status.stalled_for:.0f} s"
                self._replace(worker, why, has_stalled=True)

    def waiting(self) -> list[WaitingEpisode]:
        """Returns the waiting episodes, longest wait first. A silent worker's are from its last status."""
        answers = [worker.link.ask("status") for worker in self.ready]
        wait(answers, config.GRACE)
        for worker, answer in zip(self.ready, answers, strict=True):
            if answer.done() and not answer.exception():
                worker.waiting = answer.result().waiting
        return sorted((waiting for worker in self.ready for waiting in worker.waiting), reverse=True)

    def check_open(self) -> None:
        """Raises `InvalidValueError` if the pool is closed."""
        if self._is_stopped:
            raise InvalidValueError("the pool is closed")

    def has_ready_worker(self) -> bool:
        """Whether a worker is ready. Raises `CheckpointError` if none is ready or starting."""
        self.check_open()
        if not (self.ready or self._starting):
            raise CheckpointError("every worker has died, and none could be started in their place")
        return bool(self.ready)

    def wait_for_worker(self) -> None:
        """Waits until a worker is ready."""
        while not self.has_ready_worker():
            self.poll(Clock.poll)

    def stop(self, timeout: float) -> None:
        """Lets the workers save for `timeout` seconds, and ends them."""
        ready = self.ready
        workers = [*self.ready, *self._starting]
        self.ready = []
        self._starting = []
        self._is_stopped = True
        try:
            limit = timeout + config.CLOSE_TIMEOUT
            began = time.monotonic()
            asked = [(worker.link.ask("status"), worker.link.ask("stop", timeout)) for worker in ready]
            if wait([status for status, _ in asked], min(limit, self._stall_seconds)).not_done:
                log.warning("a worker does not answer, and is ended without saving its last tokens")
            wait([stop for status, stop in asked if status.done()], began + limit - time.monotonic())
        finally:
            for worker in workers:
                worker.link.end()
