"""Decides how the gateway protects a generation request, and tells the user in the log and the counts.

`GatewayServer` handles each such request in the first of these ways that is right for it:

- *Continued*: the tokens are saved as they come, and after a failure the answer goes on from them.
- *Recorded whole*: only the finished reply is saved, and after a failure the request is sent again.
- *Passed through*: nothing is saved.
"""

import logging
from collections import Counter

import msgspec

from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.entries import CONTINUED, WHOLE
from rl_checkpoint.gateway.error_replies import HTTPStatusError, refusal
from rl_checkpoint.gateway.routes.base import ContinuedHandler, NotContinuedError
from rl_checkpoint.gateway.routes.chat import ChatHandler
from rl_checkpoint.gateway.routes.sglang import SGLangHandler
from rl_checkpoint.gateway.routes.skyrl import SkyRLHandler
from rl_checkpoint.gateway.routes.vllm import CompletionsHandler, TokensHandler
from rl_checkpoint.gateway.routes.whole import WholeHandler
from rl_checkpoint.gateway.settings import TRAFFIC_LOG
from rl_checkpoint.wire import settings
from rl_checkpoint.wire.streams import Json

log = logging.getLogger(TRAFFIC_LOG)

_CONTINUED_HANDLERS: dict[str, type[ContinuedHandler]] = {
    handler.path: handler
    for handler in (CompletionsHandler, ChatHandler, TokensHandler, SGLangHandler, SkyRLHandler)
}
_MAX_LOG_LINES = 100
"""The lines name paths and fields that clients choose, so their number needs a limit."""


class TrafficClassifier:
    """Counts each request under the way in which it is handled, and logs each route and cause once.

    Args:
        counts: The replica's counts, which the status shows.
        requires_recording: Whether to refuse a generation that would pass through.
    """

    def __init__(self, counts: Counter[tuple[str, str]], *, requires_recording: bool) -> None:
        self._counts = counts
        self._requires_recording = requires_recording
        self._logged: set[str] = set()

    def can_record(self, path: str, body: Json | None) -> bool:
        """Returns whether the request can be recorded, and calls `admit_pass_through` if not.

        `body` is None if the request's body is not a JSON object.
        """
        if body is None:
            self.admit_pass_through(path, "not_understood", "a body that is not a JSON object")
            return False
        if name := next(filter(body.get, settings.STATEFUL), None):
            self.admit_pass_through(path, "stateful", f"{name!r}, which depends on the server's own state,")
            return False
        return True

    async def prepare_continued(self, path: str, body: Json, caller: UpstreamCaller) -> ContinuedHandler:
        """Returns the prepared handler. It raises `NotContinuedError` for a request to record whole."""
        handler = await _prepared_handler(path, body, caller)
        self._counts["requests", CONTINUED] += 1
        self._log_once(logging.INFO, f"{path}: calls go on from their tokens after a break")
        return handler

    async def prepare_whole(self, handler: WholeHandler, reason: str, cause: str) -> None:
        """Prepares a request to be recorded whole, for the `reason` and `cause` of a `NotContinuedError`."""
        await handler.prepare()
        self._counts.update([("requests", WHOLE), ("recorded_whole", reason)])
        calls = f"calls with {cause}" if cause else "calls"
        self._log_once(
            logging.WARNING, f"{handler.path}: {calls} are recorded whole, and start over after a break"
        )

    def admit_pass_through(self, path: str, reason: str, cause: str) -> None:
        """Counts and logs a generation that is not recorded, or raises a 400 under `--require-recorded`."""
        if self._requires_recording:
            raise refusal(
                400,
                f"the gateway has --require-recorded, and cannot record a request with {cause.rstrip(',')}",
            )
        self._counts.update([("requests", "passed_through"), ("passed_through", reason)])
        self._log_once(logging.WARNING, f"{path}: requests with {cause} pass through unrecorded")

    def _log_once(self, level: int, line: str) -> None:
        if line not in self._logged and len(self._logged) < _MAX_LOG_LINES:
            self._logged.add(line)
            log.log(level, "%s", line.encode("unicode_escape").decode()[:300])


async def _prepared_handler(path: str, body: Json, caller: UpstreamCaller) -> ContinuedHandler:
    """A request that we cannot read is recorded whole, so the upstream answers it or says what is wrong."""
    if path not in _CONTINUED_HANDLERS:
        raise NotContinuedError("route", "")
    try:
        handler = _CONTINUED_HANDLERS[path](body, caller)
        await handler.prepare()
        handler.default_headers = await handler.traits.default_headers()
        return handler
    except HTTPStatusError as error:
        # A temporary fault must not make this a whole call, which has another key and so would not find the
        # tokens that are stored for the request.
        if error.from_gateway or error.answer.status in (429, 502, 503, 504):
            raise
        cause = f"the upstream answers {error.answer.status} when asked for its prompt's ids"
    except msgspec.ValidationError as error:
        cause = str(error)
    except KeyError as error:
        cause = f"it has no {error}"
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, CheckpointError):
        # The text of these errors could quote the prompt, which must not reach the log.
        cause = "its prompt, its messages or its options do not have the form that the route takes"
    raise NotContinuedError("not_understood", f"a body that the gateway cannot read ({cause})")
