"""What every adapter of a trainer that generates through the gateway does with its reports."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from rl_checkpoint.gateway import GatewayClient, GatewayError
from rl_checkpoint.gateway.settings import REPLY_FIELD

log = logging.getLogger("rl_checkpoint")


def call_ids_in(reply: object) -> list[str]:
    """The ids of the calls in a reply of the gateway. Any other reply has none."""
    calls = reply.get(REPLY_FIELD, ()) if isinstance(reply, Mapping) else ()
    return [call["call_id"] for call in calls]


class Reporter:
    """Collects the ids of the calls that a trainer has used, and reports them to the gateway at `url`.

    A report of a step or a save that fails only warns, since it costs stored calls and never the training.
    Its calls are listed again in the next one.
    """

    def __init__(self, url: str) -> None:
        self.client = GatewayClient(url)
        self._since_step: list[str] = []
        self._since_save: list[str] = []
        self._may_lose_a_save = False

    def used(self, call_ids: Iterable[str], *, is_trained: bool = True) -> None:
        """The trainer has these calls. Those of an evaluation are not trained: they shape no weights."""
        call_ids = list(call_ids)
        self._since_save += call_ids
        if is_trained:
            self._since_step += call_ids

    def serving(self, step: int) -> None:
        try:
            self.client.serving(step, self._since_step)
            if self._may_lose_a_save:  # The gateway keeps a call for one more save unless `saved` lists it.
                listed = set(self._since_step)
                self._since_save = [call_id for call_id in self._since_save if call_id not in listed]
            self._since_step = []
        except GatewayError as error:
            log.warning("a resume may not catch up with this step: %s", error)

    def saved(self, step: int, checkpoint: str | None) -> None:
        try:
            self.client.saved(step, self._since_save, checkpoint=checkpoint)
            self._since_save = []
        except GatewayError as error:
            log.warning("a resume from this checkpoint may generate its rollouts anew: %s", error)

    def restored(self, step: int, checkpoint: str | None, **options: Any) -> bool:
        """Returns whether there may be steps to catch up with. The options are `GatewayClient.restored`'s.

        It raises `GatewayError` unless the gateway has taken note, since that would then give wrong calls.
        """
        self._since_step = []
        self._since_save = []
        self._may_lose_a_save = bool(options.get("catch_up"))
        try:
            answer = self.client.restored(step, checkpoint=checkpoint, **options)
        except GatewayError as error:
            if error.status != 503:  # With that status it has taken note, and only its store is down.
                raise
            log.warning("%s", error)
            return True
        log.info(
            "the gateway has %d calls for this run to go on with, and %d lost steps to catch up with",
            answer["calls"],
            answer["catch_up_steps_left"],
        )
        return bool(answer["catch_up_steps_left"])
