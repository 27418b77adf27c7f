"""A reference model of a call, in plain lists, which tests compare the library's results with.

A *call* is one generation: a prompt, and the response so far. A test makes each change through a `ModelCall`,
which applies it to a real capture and to its own lists, and later asks whether a restored prefix `matches`.
"""

import struct
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.format.prefix import Prefix


def _float32_bytes(logprobs: list[float]) -> bytes:
    return struct.pack(f"<{len(logprobs)}f", *logprobs)


def _columns(routes: list[list[int]]) -> dict[str, Any] | None:
    return {"routes": np.array(routes, np.int16)} if routes else None


@dataclass(frozen=True)
class Turn:
    """The tokens that one `Capture.append` or `Capture.append_context` adds to a call.

    Args:
        token_ids: The new tokens.
        logprobs: A log-prob for each token. None makes them context, such as a tool's output.
        version_step: How far the policy version has risen since the call's last token.
        routes: Rows of two numbers, for an int16 column named "routes", as expert routes would be stored.
        metadata: Keys to set in the call's metadata.
    """

    token_ids: list[int]
    logprobs: list[float] | None
    version_step: int = 0
    routes: list[list[int]] = field(default_factory=list)
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class ModelCall:
    """The expected state of one call at one instant. It never changes.

    `begin`, `append`, `finish` and `rewind` each do their work on a real capture, and return the next state.
    `strategies.calls()` draws calls that have not begun. The fields after these are filled by those methods.

    Args:
        call_id: The call's id.
        prompt_ids: Its prompt.
        max_new_tokens: How many tokens it may generate, or None for no limit.
        sampling: Its sampling settings.
        first_metadata: The metadata that it begins with.
    """

    call_id: str
    prompt_ids: list[int]
    max_new_tokens: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    first_metadata: dict[str, Any] = field(default_factory=dict)
    updates: dict[str, Any] = field(default_factory=dict)
    """The metadata that has been set since the call began."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    policy_versions: list[int] = field(default_factory=list)
    routes: list[list[int]] = field(default_factory=list)
    finish_reason: str | None = None
    first_routes: list[list[int]] = field(default_factory=list)
    """The rows that `begin` brings. Once the call has begun, `routes` starts with them."""

    @property
    def version(self) -> int:
        """The policy version of the last token, or 0 if there is none."""
        return self.policy_versions[-1] if self.policy_versions else 0

    @property
    def remaining(self) -> int | None:
        """How many more tokens the call may generate, or None for no limit."""
        return None if self.max_new_tokens is None else self.max_new_tokens - sum(self.loss_mask)

    def takes(self, count: int) -> bool:
        """Tells whether a capture must accept more generated tokens for this call.

        Args:
            count: How many tokens would be appended.

        Returns:
            Whether the call is unfinished, and has room for that many.
        """
        return self.finish_reason is None and (self.remaining is None or count <= self.remaining)

    def begin(self, capture: Capture) -> "ModelCall":
        """Begins the call on a capture.

        Args:
            capture: The capture that is to hold the call.

        Returns:
            The call's state once it has begun.

        Raises:
            ValueError: The capture refuses the call, as it does if it holds one with this id.
        """
        capture.begin(
            self.call_id,
            self.prompt_ids,
            max_new_tokens=self.max_new_tokens,
            sampling=self.sampling,
            metadata=self.first_metadata,
            columns=_columns(self.first_routes),
        )
        return replace(self, routes=self.first_routes) if self.first_routes else self

    def append(self, capture: Capture, turn: Turn) -> "ModelCall":
        """Appends a turn to the call on a capture.

        Args:
            capture: The capture that holds the call.
            turn: The generated tokens or the context to append.

        Returns:
            The call's state with that turn.

        Raises:
            ValueError: The capture does not hold the call, or the call has no room for the turn.
        """
        version = self.version + turn.version_step
        columns = _columns(turn.routes)
        options: dict[str, Any] = {"policy_version": version, "columns": columns, "metadata": turn.metadata}
        if turn.logprobs is None:
            capture.append_context(self.call_id, turn.token_ids, **options)
        else:
            capture.append(self.call_id, turn.token_ids, turn.logprobs, **options)
        return self.after(turn)

    def after(self, turn: Turn) -> "ModelCall":
        """Returns the state that appending this turn would lead to, and touches no capture."""
        count = len(turn.token_ids)
        return replace(
            self,
            token_ids=self.token_ids + turn.token_ids,
            logprobs=self.logprobs + ([0.0] * count if turn.logprobs is None else turn.logprobs),
            loss_mask=self.loss_mask + [turn.logprobs is not None] * count,
            policy_versions=self.policy_versions + [self.version + turn.version_step] * count,
            routes=self.routes + turn.routes,
            updates=self.updates | (turn.metadata or {}),
        )

    def finish(self, capture: Capture, finish_reason: str) -> "ModelCall":
        """Finishes the call on a capture.

        Args:
            capture: The capture that holds the call.
            finish_reason: Why the call has ended, such as "stop".

        Returns:
            The finished call's state.

        Raises:
            ValueError: The capture does not hold the call, or it has finished for another reason.
        """
        capture.finish(self.call_id, finish_reason)
        return replace(self, finish_reason=finish_reason)

    def rewind(self, capture: Capture, tokens: int, rows: int | None = None) -> "ModelCall":
        """Takes back the end of the call's response on a capture.

        Args:
            capture: The capture that holds the call.
            tokens: How many tokens of the response to keep.
            rows: How many rows of the column "routes" to keep at most. None keeps them all.

        Returns:
            The shortened call's state.

        Raises:
            ValueError: The capture does not hold the call, the call has finished, or it has fewer
                tokens.
        """
        capture.rewind(self.call_id, tokens, rows=None if rows is None else {"routes": rows})
        return replace(
            self,
            token_ids=self.token_ids[:tokens],
            logprobs=self.logprobs[:tokens],
            loss_mask=self.loss_mask[:tokens],
            policy_versions=self.policy_versions[:tokens],
            routes=self.routes[:rows],
            first_routes=self.first_routes[:rows],
        )

    def as_begun(self) -> "ModelCall":
        """Returns the call as it began, which is what a restore leaves of a call that is too stale."""
        return ModelCall(
            self.call_id,
            self.prompt_ids,
            self.max_new_tokens,
            self.sampling,
            self.first_metadata,
            routes=self.first_routes,
            first_routes=self.first_routes,
        )

    def matches(self, prefix: Prefix) -> bool:
        """Compares a real prefix with this state.

        Args:
            prefix: A prefix from a capture, a restore or a checkpoint.

        Returns:
            Whether its tokens, log-probs, versions, columns, settings and metadata are these, bit for bit.
        """
        return (
            (prefix.call_id, prefix.finish_reason) == (self.call_id, self.finish_reason)
            and len(prefix.token_ids) == len(self.token_ids)
            and prefix.token_ids.tolist() == self.token_ids
            and prefix.prompt_ids.tolist() == self.prompt_ids
            and prefix.logprobs.tobytes() == _float32_bytes(self.logprobs)
            and prefix.loss_mask.tolist() == self.loss_mask
            and prefix.policy_versions.tolist() == self.policy_versions
            and {name: rows.tolist() for name, rows in prefix.columns.items()}
            == ({"routes": self.routes} if self.routes else {})
            and (prefix.remaining, prefix.sampling) == (self.remaining, self.sampling)
            and prefix.metadata == self.first_metadata | self.updates
        )
