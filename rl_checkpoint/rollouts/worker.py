"""`RolloutWorker`: the user's base class for an engine and the episodes that it plays."""

import sys
from typing import Any

from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.rollouts.runner import GroupRunner


class RolloutWorker:
    """Derive from this, and write `open_engine` and `load_weights`. The class may also be a Ray actor's."""

    tokenizer: Any = None
    """Set it, and turns get their text."""
    engine: Any = None
    """What `open_engine` returned."""

    def __init__(self, spec: CaptureSpec) -> None:
        if "ray" in sys.modules:  # It may be an actor, whose capture must answer the driver.
            from rl_checkpoint.cluster import CaptureActor

            self.capture = CaptureActor(spec).capture
        else:
            self.capture = spec.open()
        self.__runner = GroupRunner(self)

    async def open_engine(self) -> Any:
        """Returns an engine on `self.capture` with the weights of step 0, or a context that gives one."""
        raise NotImplementedError(f"{type(self).__name__} must define open_engine")

    async def load_weights(self, weights: Any) -> None:
        """Gives the engine what was passed to `RolloutPool.update_weights`. Its calls wait meanwhile."""
        raise NotImplementedError(f"{type(self).__name__} must define load_weights")

    async def answer_pool(self, request: str, *arguments: Any) -> Any:
        """How the pool reaches this worker. It is not for users."""
        try:
            runner = self.__runner
        except AttributeError:
            raise InvalidValueError(f"{type(self).__name__} must call super().__init__(spec)") from None
        return await getattr(runner, request)(*arguments)
