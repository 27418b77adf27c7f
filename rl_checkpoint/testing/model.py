"""A call as plain lists: what the real thing is compared with."""

import struct
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.format.prefix import Prefix


def _bits(logprobs: list[float]) -> bytes:
    return struct.pack(f"<{len(logprobs)}f", *logprobs)


def _columns(routes: list[list[int]]) -> dict[str, Any] | None:
    return {"routes": np.array(routes, np.int16)} if routes else None


@dataclass(frozen=True)
class Turn:
    """What one `append` brings, or with `logprobs=None` one `append_context`."""

    token_ids: list[int]
    logprobs: list[float] | None
    version_step: int = 0
    """How far the policy version has risen since the call's last token."""
    routes: list[list[int]] = field(default_factory=list)
    """Rows of two, for the int16 column "routes"."""
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One call as of one instant. A method does its work on a capture too, and returns the next one."""

    call_id: str
    prompt_ids: list[int]
    max_new_tokens: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    first_metadata: dict[str, Any] = field(default_factory=dict)
    updates: dict[str, Any] = field(default_factory=dict)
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
        return self.policy_versions[-1] if self.policy_versions else 0

    @property
    def remaining(self) -> int | None:
        return None if self.max_new_tokens is None else self.max_new_tokens - sum(self.loss_mask)

    def takes(self, count: int) -> bool:
        return self.finish_reason is None and (self.remaining is None or count <= self.remaining)

    def begin(self, capture: Capture) -> "ModelCall":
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
        version = self.version + turn.version_step
        columns = _columns(turn.routes)
        rest: dict[str, Any] = {"policy_version": version, "columns": columns, "metadata": turn.metadata}
        if turn.logprobs is None:
            capture.append_context(self.call_id, turn.token_ids, **rest)
        else:
            capture.append(self.call_id, turn.token_ids, turn.logprobs, **rest)
        return self.after(turn)

    def after(self, turn: Turn) -> "ModelCall":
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
        capture.finish(self.call_id, finish_reason)
        return replace(self, finish_reason=finish_reason)

    def rewind(self, capture: Capture, tokens: int, rows: int | None = None) -> "ModelCall":
        """Keep the first `tokens` of the response, and at most `rows` routes."""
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

    def at_its_prompt(self) -> "ModelCall":
        """The call as it began, which is what a staleness bound leaves of it."""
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
        """Whether the prefix is this, bit for bit."""
        return (
            (prefix.call_id, prefix.finish_reason) == (self.call_id, self.finish_reason)
            and len(prefix.token_ids) == len(self.token_ids)
            and prefix.token_ids.tolist() == self.token_ids
            and prefix.prompt_ids.tolist() == self.prompt_ids
            and prefix.logprobs.tobytes() == _bits(self.logprobs)
            and prefix.loss_mask.tolist() == self.loss_mask
            and prefix.policy_versions.tolist() == self.policy_versions
            and {name: rows.tolist() for name, rows in prefix.columns.items()}
            == ({"routes": self.routes} if self.routes else {})
            and (prefix.remaining, prefix.sampling) == (self.remaining, self.sampling)
            and prefix.metadata == self.first_metadata | self.updates
        )
