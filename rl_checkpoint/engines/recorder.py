"""Writes one request's deltas into the capture.

Invariant: a token is appended together with its rows of every column, and with the finish reason if it ends
the call. So no checkpoint holds one without the others.
"""

from typing import Any

from rl_checkpoint import Capture
from rl_checkpoint.engines.columns import Routes, token_columns
from rl_checkpoint.engines.driver import ABORT, Delta
from rl_checkpoint.engines.resume import TURN_END, Request
from rl_checkpoint.errors import EngineError, TransientError


class Recorder:
    """Appends deltas to a call. `notes` is metadata about the new tokens, and is stored with the first."""

    def __init__(
        self, capture: Capture, request: Request, routes: Routes, notes: dict[str, Any], *, keep_open: bool
    ) -> None:
        self._capture, self._request, self._routes = capture, request, routes
        self._notes, self._keep_open = notes, keep_open
        self.ended: str | None = None
        """Why the request is over, once it is."""

    def take(self, delta: Delta, policy_version: int) -> int:
        """Appends a delta, less any tokens past the end of the turn. Returns how many tokens it appended."""
        if len(delta.token_ids) != len(delta.logprobs):
            raise EngineError(f"got {len(delta.token_ids)} tokens with {len(delta.logprobs)} log-probs")
        if delta.finish_reason == "error":
            raise TransientError("the engine ended the request with an error")
        request, count, reason = self._request, 0, None
        while reason is None and count < len(delta.token_ids):
            reason = request.advance(delta.token_ids[count])
            count += 1
        metadata: dict[str, Any] = {}
        if count:
            metadata, self._notes = self._notes, {}
        # Only the engine may know that the token which reached the limit was also an end token.
        is_end_token = (reason, count, delta.finish_reason) == ("length", len(delta.token_ids), "stop")
        if is_end_token or (reason is None and delta.finish_reason not in (None, ABORT)):
            reason = delta.finish_reason
            if self._keep_open:  # The tokens do not show that this turn is over, so record it for a resume.
                metadata[TURN_END] = [request.position, reason]
        columns = token_columns(request.sampling, count, delta.top_logprobs, delta.masks)
        columns |= self._routes.take(delta.routes, delta.first_route, len(request.ids))
        self._capture.append(
            request.call_id,
            list(delta.token_ids[:count]),
            list(delta.logprobs[:count]),
            policy_version if delta.policy_version is None else delta.policy_version,
            columns or None,
            None if self._keep_open else reason,
            metadata or None,
        )
        self.ended = reason or delta.finish_reason
        return count
