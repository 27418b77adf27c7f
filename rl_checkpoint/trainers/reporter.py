"""Tells the gateway of a trainer's steps, saves and restores. The TRL, slime and SkyRL adapters share it.

The gateway is an HTTP proxy that stores each generation (*call*) that passes through it. After a restart it
gives a repeated request its stored call. To do that safely, it must know which calls went into each step and
each checkpoint, so that none is trained twice.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rl_checkpoint.gateway import GatewayClient, GatewayError
from rl_checkpoint.gateway.settings import REPLY_FIELD

log = logging.getLogger("rl_checkpoint")

STEP_NOT_REPORTED = "a resume may not catch up with this step"
SAVE_NOT_REPORTED = "a resume from this checkpoint may generate its rollouts anew"


@contextmanager
def warn_if_unreported(consequence: str) -> Iterator[None]:
    """Turns a failed report into a warning, since it costs stored calls and must not stop the training."""
    try:
        yield
    except GatewayError as error:
        log.warning("%s: %s", consequence, error)


def call_ids_in(reply: object) -> list[str]:
    """Returns the call ids that the gateway has added to a reply. Any other reply has none."""
    calls = reply.get(REPLY_FIELD, ()) if isinstance(reply, Mapping) else ()
    return [call["call_id"] for call in calls]


class Reporter:
    """Collects the ids of the calls that a trainer has used, and reports them to the gateway at `url`.

    If the report of a step or a save fails, that is only a warning, and its calls are listed again in the
    next.
    """

    def __init__(self, url: str) -> None:
        self.client = GatewayClient(url)
        self._since_step: list[str] = []
        self._since_save: list[str] = []
        self._save_may_not_finish = False

    def used(self, call_ids: Iterable[str], *, is_trained: bool = True) -> None:
        """Notes calls that the trainer has consumed. Pass `is_trained=False` if they shape no weights."""
        call_ids = list(call_ids)
        self._since_save += call_ids
        if is_trained:
            self._since_step += call_ids

    def serving(self, step: int) -> None:
        """Reports that the servers have the weights of `step`, and what was trained since the last report."""
        with warn_if_unreported(STEP_NOT_REPORTED):
            self.client.serving(step, self._since_step)
            # If a save never finishes, the job resumes from the one before, and needs these calls again. The
            # gateway keeps a call for one more save as long as `saved` does not list it.
            if self._save_may_not_finish:
                listed = set(self._since_step)
                self._since_save = [call_id for call_id in self._since_save if call_id not in listed]
            self._since_step = []

    def saved(self, step: int, checkpoint: str | None) -> None:
        """Reports a checkpoint by its unique name, with the calls that a resume from it will not ask for."""
        with warn_if_unreported(SAVE_NOT_REPORTED):
            self.client.saved(step, self._since_save, checkpoint=checkpoint)
            self._since_save = []

    def restored(self, step: int, checkpoint: str | None, **options: Any) -> bool:
        """Reports the checkpoint that the trainer starts from. Returns whether it may have steps to catch up.

        The options are those of `GatewayClient.restored`. This raises `GatewayError` unless the gateway has
        taken note, because a gateway that missed a restore would give out the wrong calls.
        """
        self._since_step = []
        self._since_save = []
        self._save_may_not_finish = bool(options.get("catch_up"))
        try:
            answer = self.client.restored(step, checkpoint=checkpoint, **options)
        except GatewayError as error:
            # Status 503 means that the gateway has taken note, and only its store is down.
            if error.status != 503:
                raise
            log.warning("%s", error)
            return True
        log.info(
            "the gateway has %d calls for this run to go on with, and %d lost steps to catch up with",
            answer["calls"],
            answer["catch_up_steps_left"],
        )
        return bool(answer["catch_up_steps_left"])
