"""How a pool reaches a worker: on an event loop in this process, or as a Ray actor."""

import asyncio
from concurrent.futures import Future
from typing import Any, Protocol

from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.rollouts.worker import RolloutWorker
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.pool import spawn_or_raise


class Link(Protocol):
    """One worker. `capture` is what a `Checkpointer` takes for it."""

    capture: object

    def ask(self, request: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the worker's `EpisodeRunner`."""

    def has_died(self, error: BaseException | None) -> bool:
        """Whether this error of a request means that the worker is gone."""

    def frozen(self, weights: Any) -> Any:
        """The weights in a form that can be sent to many workers, now or later."""

    def end(self) -> None: ...


def link_to(worker: object) -> Link:
    if isinstance(worker, RolloutWorker):
        return _InProcess(worker)
    if hasattr(getattr(worker, "answer_pool", None), "remote"):
        return _OnRay(worker)
    raise InvalidTypeError(
        f"a worker must be a RolloutWorker, or the handle of an actor that is one, not {checks.shown(worker)}"
    )


class _InProcess:
    """The worker runs on an event loop of its own, so that it goes on while the trainer computes."""

    def __init__(self, worker: RolloutWorker) -> None:
        self._worker, self._loop = worker, asyncio.new_event_loop()
        self.capture: object = worker.capture
        spawn_or_raise(self._serve)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # It cancels the tasks that are left.
            runner.get_loop().run_forever()

    def ask(self, request: str, *arguments: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._worker.answer_pool(request, *arguments), self._loop)

    def has_died(self, error: BaseException | None) -> bool:
        return False

    def frozen(self, weights: Any) -> Any:
        return weights  # The trainer keeps them unchanged until its next update.

    def end(self) -> None:
        self._worker.capture.close()
        self._loop.call_soon_threadsafe(self._loop.stop)


class _OnRay:
    """The worker is an actor. Ray is imported only here, as a pool in one process does not need it."""

    def __init__(self, actor: Any) -> None:
        import ray

        import rl_checkpoint.cluster  # noqa: F401  It teaches the `Checkpointer` to reach actors.

        self._ray, self._actor = ray, actor
        self.capture: object = actor

    def ask(self, request: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = self._actor.answer_pool.remote(request, *arguments).future()
        return answer

    def has_died(self, error: BaseException | None) -> bool:
        """An episode's own errors come back as values, so this is never about an actor that a tool calls."""
        return isinstance(error, self._ray.exceptions.RayActorError)

    def frozen(self, weights: Any) -> Any:
        return weights if isinstance(weights, self._ray.ObjectRef) else self._ray.put(weights)

    def end(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)
