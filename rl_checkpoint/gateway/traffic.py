"""Decides whether a generation is continued, is recorded whole or passes through, and tells the user."""

import logging
from collections import Counter

import msgspec

from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.caller import Caller
from rl_checkpoint.gateway.entries import CONTINUED, WHOLE
from rl_checkpoint.gateway.routes.chat import Chat
from rl_checkpoint.gateway.routes.exchange import Exchange, NotContinuedError
from rl_checkpoint.gateway.routes.sglang import Generate
from rl_checkpoint.gateway.routes.skyrl import SkyRLGenerate
from rl_checkpoint.gateway.routes.vllm import Completions, Tokens
from rl_checkpoint.gateway.routes.whole import Whole
from rl_checkpoint.gateway.settings import TRAFFIC_LOG
from rl_checkpoint.wire import settings
from rl_checkpoint.wire.streams import Json

log = logging.getLogger(TRAFFIC_LOG)

_CONTINUED: dict[str, type[Exchange]] = {
    route.path: route for route in (Completions, Chat, Tokens, Generate, SkyRLGenerate)
}
_MOST_LINES = 100


class Traffic:
    """It adds to `counts`, and logs each route and cause once."""

    def __init__(self, counts: Counter[tuple[str, str]], *, requires_recording: bool) -> None:
        self._counts = counts
        self._requires_recording = requires_recording
        self._logged: set[str] = set()

    def can_record(self, path: str, body: Json | None) -> bool:
        """`body` is None if it is no JSON object."""
        if body is None:
            self.passes(path, "not_understood", "a body that is not a JSON object")
        elif name := next(filter(body.get, settings.STATEFUL), None):
            self.passes(path, "stateful", f"{name!r}, which depends on the server's own state,")
        else:
            return True
        return False

    async def continued(self, path: str, body: Json, caller: Caller) -> Exchange:
        """The prepared request. It raises `NotContinuedError` if that must be recorded whole."""
        exchange = await _prepared(path, body, caller)
        self._counts["requests", CONTINUED] += 1
        self._say(logging.INFO, f"{path}: calls go on from their tokens after a break")
        return exchange

    async def whole(self, exchange: Whole, reason: str, cause: str) -> Whole:
        await exchange.prepare()
        self._counts.update([("requests", WHOLE), ("recorded_whole", reason)])
        which = f"calls with {cause}" if cause else "calls"
        self._say(
            logging.WARNING, f"{exchange.path}: {which} are recorded whole, and start over after a break"
        )
        return exchange

    def passes(self, path: str, reason: str, cause: str) -> None:
        if self._requires_recording:
            raise refusal(
                400,
                f"the gateway has --require-recorded, and cannot record a request with {cause.rstrip(',')}",
            )
        self._counts.update([("requests", "passed_through"), ("passed_through", reason)])
        self._say(logging.WARNING, f"{path}: requests with {cause} pass through unrecorded")

    def _say(self, level: int, line: str) -> None:
        if line not in self._logged and len(self._logged) < _MOST_LINES:
            self._logged.add(line)
            log.log(level, "%s", line.encode("unicode_escape").decode()[:300])


async def _prepared(path: str, body: Json, caller: Caller) -> Exchange:
    """A request that we cannot read is recorded whole. The upstream answers it, or says what is wrong."""
    if path not in _CONTINUED:
        raise NotContinuedError("route", "")
    try:
        exchange = _CONTINUED[path](body, caller)
        await exchange.prepare()
        exchange.usual_headers = await exchange.traits.usual_headers()
        return exchange
    except AnswerError as error:
        # A passing fault must not make it a whole call, which has another key than its stored one.
        if error.is_ours or error.answer.status in (429, 502, 503, 504):
            raise
        cause = f"the upstream answers {error.answer.status} when asked for its prompt's ids"
    except (msgspec.ValidationError, KeyError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, CheckpointError):
        # The text of these errors could quote the prompt.
        cause = "its prompt, its messages or its options do not have the form that the route takes"
    raise NotContinuedError("not_understood", f"a body that the gateway cannot read ({cause})")
