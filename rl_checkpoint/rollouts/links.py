"""How a pool sends requests to a worker, which runs either in this process or as a Ray actor."""

import asyncio
from concurrent.futures import Future
from typing import Any, Protocol

from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.rollouts.worker import RolloutWorker
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.threads import spawn_or_raise


class WorkerLink(Protocol):
    """The pool's connection to one worker."""

    capture: object
    """What to pass to a `Checkpointer` for the worker's capture."""

    def ask(self, request: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the worker's `EpisodeRunner`, without waiting for it.

        Args:
            request: The method's name.
            *arguments: Its arguments.

        Returns:
            A future for its result or error.
        """

    def has_died(self, error: BaseException | None) -> bool:
        """Tells a dead worker from a failed request.

        Args:
            error: The exception of a future that `ask` has returned, or None.

        Returns:
            Whether the error means that the worker is gone.
        """

    def shareable(self, weights: Any) -> Any:
        """Prepares weights so that they can be sent to many workers, now or later.

        Args:
            weights: What the trainer passed to `update_weights`.

        Returns:
            The value to send in a "load" request.
        """

    def end(self) -> None:
        """Ends the worker at once, without saving anything."""


def link_to(worker: object) -> WorkerLink:
    """Returns the link for a `RolloutWorker` or a Ray actor's handle, or raises `InvalidTypeError`."""
    if isinstance(worker, RolloutWorker):
        return _LocalLink(worker)
    if hasattr(getattr(worker, "answer_pool", None), "remote"):
        return _RayLink(worker)
    raise InvalidTypeError(
        f"a worker must be a RolloutWorker, or the handle of an actor that is one, not {checks.shown(worker)}"
    )


class _LocalLink:
    """Runs the worker on an event loop in a thread of its own, so it decodes while the trainer trains."""

    def __init__(self, worker: RolloutWorker) -> None:
        self._worker = worker
        self._loop = asyncio.new_event_loop()
        self.capture: object = worker.capture
        spawn_or_raise(self._serve)

    def _serve(self) -> None:
        # On exit, the runner cancels the tasks that are left.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    def ask(self, request: str, *arguments: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._worker.answer_pool(request, *arguments), self._loop)

    def has_died(self, error: BaseException | None) -> bool:
        return False

    def shareable(self, weights: Any) -> Any:
        return weights  # The trainer keeps them unchanged until its next update.

    def end(self) -> None:
        self._worker.capture.close()
        self._loop.call_soon_threadsafe(self._loop.stop)


class _RayLink:
    """Reaches a worker that is a Ray actor. Ray is imported only here, since local workers do not need it."""

    def __init__(self, actor: Any) -> None:
        import ray

        # This import teaches the `Checkpointer` to reach actors.
        import rl_checkpoint.cluster  # noqa: F401

        self._ray = ray
        self._actor = actor
        self.capture: object = actor

    def ask(self, request: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = self._actor.answer_pool.remote(request, *arguments).future()
        return answer

    def has_died(self, error: BaseException | None) -> bool:
        """An episode's errors are returned as values, so an actor error is never that of a tool's actor."""
        return isinstance(error, self._ray.exceptions.RayActorError)

    def shareable(self, weights: Any) -> Any:
        return weights if isinstance(weights, self._ray.ObjectRef) else self._ray.put(weights)

    def end(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)
