"""A pool's workers: starting them, giving them weights, noticing their deaths and replacing them.

Invariant: a worker is in `ready` only if its engine has the weights of `version`.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from rl_checkpoint import Checkpointer, config
from rl_checkpoint.checkpoint.identity import parts_of_modules
from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.errors import CheckpointError, EngineError, InvalidValueError, WeightsError
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.links import Link, link_to
from rl_checkpoint.rollouts.worker import Outcome
from rl_checkpoint.runtime.clock import Clock

log = logging.getLogger("rl_checkpoint")

MakeWorker = Callable[[CaptureSpec], object]


@dataclasses.dataclass(eq=False)
class Member:
    """One worker. A replacement is another member, with the same `make` and a name of its own."""

    name: str
    make: MakeWorker
    link: Link
    listening: Future[Any]
    """Its start, and once it is ready, the wait for its next groups to end."""
    was_compared: bool = False


class WorkerSet:
    """It does not know the workers' calls. Whoever does must move those of each member in `dead`."""

    def __init__(self, run: Checkpointer, play: Play) -> None:
        self._run = run
        self._play = play
        self.ready: list[Member] = []
        self.dead: list[Member] = []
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
            member.listening.result()
            self._join(member)

    def _make(self, make: MakeWorker) -> None:
        spec = self._run.capture_spec(f"worker-{self._made}")
        self._made += 1
        if spec.config.stream_every is None:
            streaming = dataclasses.replace(spec.config, stream_every=config.STREAM_EVERY)
            spec = dataclasses.replace(spec, config=streaming)
        link = link_to(make(spec))
        self._starting.append(Member(spec.name, make, link, link.ask("start", self._play)))

    def _join(self, member: Member) -> None:
        self._starting.remove(member)
        self.ready.append(member)
        member.listening = member.link.ask("news")
        self._are_compared = False
        if self._weights:
            self._update([member])

    def ask(self, members: Iterable[Member], request: str, *arguments: Any) -> list[Any]:
        """Waits for all their answers. A member that has died moves to `dead`, and any other error raises."""
        answers = [
            (member, member.link.ask(request, *arguments)) for member in members if member in self.ready
        ]
        wait([answer for _, answer in answers])
        return [self._result(member, answer) for member, answer in answers]

    def _result(self, member: Member, answer: Future[Any]) -> Any:
        if not member.link.has_died(answer.exception()):
            return answer.result()
        log.warning("%s has died, and is being replaced: %s", member.name, str(answer.exception()).strip())
        self.ready.remove(member)
        self.dead.append(member)
        member.link.end()
        self._make(member.make)
        return None

    def update_weights(self, version: int, weights: Any) -> None:
        self.wait_for_one()
        self.version, self._weights = version, [self.ready[0].link.frozen(weights)]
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

    def poll(self, timeout: float) -> list[Outcome]:
        """Waits a while for anything to happen, and returns the groups that have ended."""
        members, outcomes = [*self.ready, *self._starting], []
        wait([member.listening for member in members], timeout, FIRST_COMPLETED)
        for member in [member for member in members if member.listening.done()]:
            if member in self.ready:
                if news := self._result(member, member.listening):
                    outcomes += news.outcomes
                    self._are_compared &= not news.needs_weights
                    if news.modules:  # A file stays as it was first read, since it may be edited meanwhile.
                        self.sources = parts_of_modules(news.modules) | self.sources
                    member.listening = member.link.ask("news")
            elif error := member.listening.exception():
                self._starting.remove(member)
                member.link.end()
                log.warning("%s could not be started, so there is one worker fewer: %s", member.name, error)
            else:
                self._join(member)
        return outcomes

    def check_open(self) -> None:
        if self._is_stopped:
            raise InvalidValueError("the pool is closed")

    def wait_for_one(self) -> None:
        self.check_open()
        while not self.ready:
            if not self._starting:
                raise CheckpointError("every worker has died, and none could be started in their place")
            self.poll(Clock.poll)

    def stop(self, timeout: float) -> None:
        """Lets the workers save for `timeout` seconds, and ends them."""
        ready, members = self.ready, [*self.ready, *self._starting]
        self.ready, self._starting, self._is_stopped = [], [], True
        try:
            wait([member.link.ask("stop", timeout) for member in ready], timeout + config.CLOSE_TIMEOUT)
        finally:
            for member in members:
                member.link.end()
