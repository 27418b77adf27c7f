"""A pool's workers: starting them, giving them weights, and replacing those that die or stall.

Invariants:

1. A worker is in `ready` only if its engine has the weights of `version`.
2. Every wait for a worker has a limit, or else says in the log what it is waiting for.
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
from rl_checkpoint.checkpoint.identity import parts_of_modules
from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.errors import CheckpointError, EngineError, EpisodeError, InvalidValueError, WeightsError
from rl_checkpoint.rollouts.environment import Owner
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.links import Link, link_to
from rl_checkpoint.rollouts.worker import Waiting
from rl_checkpoint.runtime.clock import Clock

log = logging.getLogger("rl_checkpoint")

MakeWorker = Callable[[CaptureSpec], object]

_SLOW_REQUESTS = ("load", "fingerprint", "take_fingerprint")
"""Their time depends on the model, so a worker's first answer to each may take any time."""


@dataclasses.dataclass(eq=False)
class Member:
    """One worker. A replacement is another member, with the same `make` and a name of its own."""

    name: str
    id: str
    """It is in the ids of its environments."""
    make: MakeWorker
    link: Link
    listening: Future[Any]
    """Its start, and once it is ready, the wait for its next episodes to end."""
    status: Future[Any] | None = None
    heard_at: float = dataclasses.field(default_factory=time.monotonic)
    """When it was last asked for its status, or answered another request."""
    waiting: Sequence[Waiting] = ()
    slowest: dict[str, float] = dataclasses.field(default_factory=dict)
    """The longest that it has taken for each kind of request."""
    was_compared: bool = False


class WorkerSet:
    """It does not know the workers' calls. Whoever does must move those of each member in `dead`.

    `sampling` is for the token that the replacement of a stalled worker must give before it gets work.
    """

    def __init__(
        self, run: Checkpointer, play: Play, owner: Owner, stall_seconds: float, sampling: Mapping[str, Any]
    ) -> None:
        self._run = run
        self._play = play
        self._owner = owner
        self._stall_seconds = stall_seconds
        self._sampling = sampling
        self.warn_every = config.POOL_STALL_SECONDS if math.isinf(stall_seconds) else stall_seconds
        self.ready: list[Member] = []
        self.dead: list[Member] = []
        self.dead_ids: list[str] = []
        """Those of all members that have died or were given up."""
        self._starting: list[Member] = []
        self._made, self._is_stopped = 0, False
        self.is_updating = False
        """It stays true after an update that failed. The workers' calls are then paused."""
        self.version = 0
        self._weights: list[Any] = []
        """What `load_weights` needs for that version. It is empty for the weights that workers start with."""
        self.fingerprint: Mapping[str, Any] | None = None
        """That of those weights, once it is known."""
        self._are_compared = False
        self._needs_reload = False
        self.sources: dict[str, str] = {}
        """The source files that the workers have found in use, as parts of the job's identity."""

    @property
    def captures(self) -> list[object]:
        return [member.link.capture for member in self.ready]

    def start(self, makers: Sequence[MakeWorker]) -> None:
        for make in makers:
            self._make(make)
        for member in list(self._starting):
            while not wait([member.listening], Clock.poll).done:
                self._warn_if_slow_to_start(member)
            member.listening.result()
            self._join(member)

    def _make(self, make: MakeWorker, *, must_give_a_token: bool = False) -> None:
        spec = self._run.capture_spec(f"worker-{self._made}")
        self._made += 1
        if spec.config.stream_every is None:
            streaming = dataclasses.replace(spec.config, stream_every=config.STREAM_EVERY)
            spec = dataclasses.replace(spec, config=streaming)
        link, owner = link_to(make(spec)), self._owner._replace(worker=secrets.token_hex(4))
        starting = link.ask("start", self._play, owner, self._sampling if must_give_a_token else None)
        self._starting.append(Member(spec.name, owner.worker, make, link, starting))

    def _warn_if_slow_to_start(self, member: Member) -> None:
        if time.monotonic() > member.heard_at + self.warn_every:
            member.heard_at = time.monotonic()
            log.warning("%s has not started yet, or its engine has not given its first token", member.name)

    def _join(self, member: Member) -> None:
        self._starting.remove(member)
        self.ready.append(member)
        member.listening = member.link.ask("news")
        self._are_compared = False
        if self._weights:
            self._update([member])

    def ask(self, members: Iterable[Member], request: str, *arguments: Any) -> list[Any]:
        """Waits for all their answers. A member that dies or stalls moves to `dead`, and any error raises."""
        answers = {member: member.link.ask(request, *arguments) for member in members if member in self.ready}
        pending, began, warn_at = dict(answers), time.monotonic(), self.warn_every
        while pending:
            wait(pending.values(), Clock.poll)
            waited = time.monotonic() - began
            for member, answer in list(pending.items()):
                if answer.done():
                    member.heard_at = time.monotonic()
                    member.slowest[request] = max(waited, member.slowest.get(request, 0))
                elif self._has_stalled_in(request, member, waited, is_checked=waited > warn_at):
                    self._replace(
                        member, f"has not answered {request!r} for {waited:.0f} s", has_stalled=True
                    )
                else:
                    continue
                del pending[member]
            if pending and waited > warn_at:
                names = ", ".join(member.name for member in pending)
                log.warning("the pool has waited %.0f s for the answer of %s to %r", waited, names, request)
                warn_at += self.warn_every
        return [self._result(member, answer) for member, answer in answers.items()]

    def _has_stalled_in(self, request: str, member: Member, waited: float, *, is_checked: bool) -> bool:
        """A request may block the worker's event loop. But its capture's threads answer while it lives."""
        usual = member.slowest.get(request, math.inf if request in _SLOW_REQUESTS else 0)
        if waited > self._stall_seconds + 3 * usual:
            return True
        is_checked &= waited > self._stall_seconds
        return is_checked and bool(self._run.metrics([member.link.capture])["silent_captures"])

    def _result(self, member: Member, answer: Future[Any]) -> Any:
        if member in self.ready and member.link.has_died(answer.exception()):
            self._replace(member, f"has died ({str(answer.exception()).strip()})")
        return answer.result() if member in self.ready else None

    def _replace(self, member: Member, why: str, *, has_stalled: bool = False) -> None:
        log.warning("%s %s. It is being replaced, and its episodes go on elsewhere", member.name, why)
        self._give_up(member)
        self.dead.append(member)
        self._make(member.make, must_give_a_token=has_stalled)

    def _give_up(self, member: Member) -> None:
        (self.ready if member in self.ready else self._starting).remove(member)
        self.dead_ids = [*self.dead_ids, member.id]
        member.link.end()

    def update_weights(self, version: int, weights: Any) -> None:
        """It waits for no worker that is still starting. That gets the weights when it joins."""
        member = (self.ready if self.has_one() else self._starting)[0]
        self.version, self._weights = version, [member.link.frozen(weights)]
        self.fingerprint = None
        self._are_compared = self._needs_reload = False
        self.is_updating = True
        self._update(list(self.ready))
        self.is_updating = False

    def check_weights(self) -> None:
        """Sees that all servers have the weights of `version`, and loads them again where one has restarted.

        It raises `WeightsError` if a server has others. The workers' episodes wait until that is mended.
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
                if not (
                    isinstance(error, WeightsError) and error.is_restart and self._weights and reloads_left
                ):
                    raise error
            log.warning("the weights are loaded again: %s", errors[0])
            self._needs_reload = True

    def _compare(self) -> list[EngineError]:
        """Until there is a fingerprint, workers are asked one by one, since all must score the same probe."""
        waiting, errors = list(self.ready), []
        while waiting:
            count = len(waiting) if self.fingerprint else 1
            asked, waiting = waiting[:count], waiting[count:]
            for member, answer in zip(asked, self.ask(asked, "fingerprint", self.fingerprint), strict=True):
                if not isinstance(answer, EngineError):
                    self.fingerprint = self.fingerprint or answer
                    member.was_compared = True
                elif isinstance(answer, WeightsError) or not member.was_compared:
                    errors.append(answer)  # Otherwise its server is down, and its episodes will say so.
        return errors

    def take_fingerprint(self, like: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """That of the present weights, on servers or in the workers' own processes. Check them first."""
        return self.fingerprint or next(iter(self.ask(self.ready[:1], "take_fingerprint", like)), None)

    def _update(self, members: list[Member]) -> None:
        """All pause before any loads, since several workers may use one server."""
        self.ask(members, "pause", self.version)
        self.ask(members, "load", *self._weights)
        self.ask(members, "go_on")

    def poll(self, timeout: float) -> list[tuple[str, Prefix | EpisodeError]]:
        """Waits a while for anything to happen, and returns the episodes that have ended."""
        wait([member.listening for member in (*self.ready, *self._starting)], timeout, FIRST_COMPLETED)
        for member in list(self._starting):
            self._poll_start(member)
        outcomes = []
        for member in list(self.ready):
            if member.listening.done() and (news := self._result(member, member.listening)):
                outcomes += news.outcomes
                self._are_compared &= not news.needs_weights
                if news.modules:  # A file stays as it was first read, since it may be edited meanwhile.
                    self.sources = parts_of_modules(news.modules) | self.sources
                member.listening = member.link.ask("news")
            if member in self.ready:
                self._poll_status(member)
        return outcomes

    def _poll_start(self, member: Member) -> None:
        if not member.listening.done():
            return self._warn_if_slow_to_start(member)
        try:
            member.listening.result()
            self._join(member)
        except Exception as error:
            self._give_up(member)
            log.warning("%s could not be started, so there is one worker fewer: %s", member.name, error)

    def _poll_status(self, member: Member) -> None:
        silent_for = time.monotonic() - member.heard_at
        if member.status is None:
            if silent_for > min(config.POOL_STATUS_EVERY, self._stall_seconds / 4):
                member.status, member.heard_at = member.link.ask("status"), time.monotonic()
        elif not member.status.done():
            if silent_for > self._stall_seconds:
                self._replace(member, f"has not answered for {silent_for:.0f} s", has_stalled=True)
        elif status := self._result(member, member.status):
            member.status, member.waiting = None, status.waiting
            if status.stalled_for > self._stall_seconds:
                # It still answers, so it can close its sandboxes, and end an engine that would outlive it.
                wait([member.link.ask("stop", config.CLOSE_TIMEOUT)], config.STALLED_STOP_TIMEOUT)
                why = f"has got no token from its engine for {status.stalled_for:.0f} s"
                self._replace(member, why, has_stalled=True)

    def waiting(self) -> list[Waiting]:
        """The episodes that have waited longest, in order. A silent worker's are as it last told them."""
        answers = [member.link.ask("status") for member in self.ready]
        wait(answers, config.GRACE)
        for member, answer in zip(self.ready, answers, strict=True):
            if answer.done() and not answer.exception():
                member.waiting = answer.result().waiting
        return sorted((waiting for member in self.ready for waiting in member.waiting), reverse=True)

    def check_open(self) -> None:
        if self._is_stopped:
            raise InvalidValueError("the pool is closed")

    def has_one(self) -> bool:
        """Whether a worker is ready. It raises if none ever will be."""
        self.check_open()
        if not (self.ready or self._starting):
            raise CheckpointError("every worker has died, and none could be started in their place")
        return bool(self.ready)

    def wait_for_one(self) -> None:
        while not self.has_one():
            self.poll(Clock.poll)

    def stop(self, timeout: float) -> None:
        """Lets the workers save for `timeout` seconds, and ends them."""
        ready, members = self.ready, [*self.ready, *self._starting]
        self.ready, self._starting, self._is_stopped = [], [], True
        try:
            limit, began = timeout + config.CLOSE_TIMEOUT, time.monotonic()
            asked = [(member.link.ask("status"), member.link.ask("stop", timeout)) for member in ready]
            if wait([status for status, _ in asked], min(limit, self._stall_seconds)).not_done:
                log.warning("a worker does not answer, and is ended without saving its last tokens")
            wait([stop for status, stop in asked if status.done()], began + limit - time.monotonic())
        finally:
            for member in members:
                member.link.end()
