"""vLLM's protocol: its two routes that stream tokens, and its requests for expert routes and scores.

This module only builds requests and parses replies. `streams.py` explains pieces, and `vllm_chat.py` has the
chat route.
"""

import base64
import io
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from rl_checkpoint.wire.streams import ErrorEventError, Json, NoTokenIdsError, Piece, Stream, logprob

ONE_TOKEN = {"max_tokens": 1, "temperature": 1.0, "top_k": 1}
"""Greedy settings, in the form that an engine with `return_sampling_mask` accepts too."""
RESET_CACHE = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
"""The route that resets the prefix cache. `reset_external` also drops KV that was offloaded."""
ABORT_PATHS = ("/inference/v1/abort_requests", "/abort_requests")
"""The routes that abort requests. The first needs `--enable-scale-out`, and the second development mode."""

_STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
"""Asks for a stream with the server's own count of the tokens so far in every event."""
_ENDING = ("finish_reason", "stop_reason", "routed_experts", "weight_versions")
_DETAILS = ("prompt_tokens_details", "completion_tokens_details")


class Fields(NamedTuple):
    """A typed view of the `fields` of a vLLM piece. A call's first piece has only the model."""

    model: str | None
    finish_reason: str | None
    stop_reason: str | int | None
    routed_experts: str | None
    system_fingerprint: str | None
    prompt_tokens_details: Json | None
    completion_tokens_details: Json | None
    metrics: Json | None

    @classmethod
    def of(cls, fields: Json | None) -> Self:
        return cls._make(map((fields or {}).get, cls._fields))


class _ChoicesStream(Stream):
    """A stream in OpenAI's form, in which each event has one choice, or only the token counts."""

    def __init__(self, body: Json, limit: int | None, *, is_first: bool = True) -> None:
        super().__init__(body | _STREAM, limit, is_first=is_first)
        self.events = 0
        """How many events have brought tokens."""

    def _request_id(self, event: Json) -> str | None:
        return event.get("request_id") or event.get("id")

    @abstractmethod
    def _rows(self, choice: Json) -> list[Any]:
        """Returns the choice's per-token lists, in the order of `ROWS`."""

    def _has_rows(self, choice: Json) -> bool:
        return bool(choice.get("logprobs") or choice.get("sampling_mask"))

    def read(self, event: Json) -> Piece:
        (choice,) = event.get("choices") or [{}]
        usage = event.get("usage") or {}
        has_rows = self._has_rows(choice)
        reason = choice.get("finish_reason")
        if reason == "error":
            raise ErrorEventError(
                {"error": {"message": "the engine ended the request with an error", "code": 500}}
            )
        ids = choice.get("token_ids")
        if ids is None and not reason and (has_rows or choice.get("text")):
            raise NoTokenIdsError("the server gives no token ids: it must support return_token_ids")
        fields = {"model": event.get("model")} if self.is_first and not self.count else {}
        self.request_id = self.request_id or self._request_id(event)
        self.events += bool(ids)
        self._add(len(ids or ()), usage.get("completion_tokens") or None)
        if reason:
            fields |= {name: choice[name] for name in _ENDING if name in choice}
            self.is_over = True
            self.has_ended_with_a_token = bool(ids) and reason == "stop"
        if self.is_over:
            fields |= {name: event[name] for name in ("system_fingerprint", "metrics") if event.get(name)}
            fields |= {name: usage[name] for name in _DETAILS if usage.get(name)}
        rows = [row or [] for row in self._rows(choice)] if has_rows else []
        return Piece(ids or [], (choice["text"] or "") if "text" in choice else None, rows, fields or None)

    @staticmethod
    def ending(fields: Json | None) -> tuple[str | None, str | int | None]:
        return (fields.get("finish_reason"), fields.get("stop_reason")) if fields else (None, None)

    @staticmethod
    def ended(reason: str, stop: str | None = None) -> Json:
        return {"finish_reason": reason, "stop_reason": stop}


class CompletionsStream(_ChoicesStream):
    """A streamed request to `/v1/completions`, which other servers offer too."""

    path = "/v1/completions"
    PROMPT = "prompt"
    SETTINGS = None
    ROWS = ("token_logprobs", "tokens", "top_logprobs")
    IDS_ONLY = {"return_token_ids": True, "return_tokens_as_token_ids": True}  # noqa: RUF012
    """Fields that ask for token ids, also in place of the tokens' text, which `top_logprobs` needs."""

    def _request_id(self, event: Json) -> str | None:
        """vLLM's engine has a request for each prompt of a completion, and appends its index to the id."""
        return f"{event['id']}-0" if event.get("id") else None

    def _rows(self, choice: Json) -> list[Any]:
        return [choice["logprobs"].get(name) for name in self.ROWS]

    @staticmethod
    def logprobs(piece: Piece) -> Sequence[float]:
        return piece.rows[0] if piece.rows else ()

    @staticmethod
    def top_logprobs(piece: Piece) -> list[dict[int, float]]:
        return [
            {
                int(token.removeprefix("token_id:")): logprob(value)
                for token, value in (row or {}).items()
                if token.startswith("token_id:")
            }
            for row in (piece.rows[2] if piece.rows else ())
        ]

    @classmethod
    def logprobs_object(cls, piece: Piece, offset: int) -> tuple[Json, int]:
        """Builds a choice's `logprobs` for a piece whose text begins at `offset`. Also returns the next
        offset.
        """
        rows = dict(zip(cls.ROWS, piece.rows or ([], [], []), strict=True))
        *offsets, end = accumulate(map(len, rows["tokens"]), initial=offset)
        return rows | {"text_offset": offsets}, end


class TokenIdStream(_ChoicesStream):
    """A streamed request to vLLM's *token route*, which takes and gives ids. Only it has sampling masks."""

    path = "/inference/v1/generate"
    PROMPT = "token_ids"
    ROWS = ("logprobs", "sampling_mask")

    def _rows(self, choice: Json) -> list[Any]:
        return [(choice.get("logprobs") or {}).get("content"), choice.get("sampling_mask")]

    @staticmethod
    def logprobs(piece: Piece) -> Sequence[float]:
        return [entry["logprob"] for entry in piece.rows[0]] if piece.rows else ()

    @staticmethod
    def top_logprobs(piece: Piece) -> list[dict[int, float]]:
        return [
            {top["token_id"]: logprob(top["logprob"]) for top in entry.get("top_logprobs") or ()}
            for entry in (piece.rows[0] if piece.rows else ())
        ]

    @staticmethod
    def masks(piece: Piece) -> Sequence[Sequence[int]]:
        return piece.rows[1] if piece.rows else ()


def routes_request(ids: Any, first: int) -> Json:
    """Returns the body that asks `/v1/completions` for the expert routes of `ids` from row `first` on.

    vLLM gives routes only in a reply that is not streamed.
    """
    return ONE_TOKEN | {"prompt": ids, "routed_experts_prompt_start": first}


def routes_of(reply: Json) -> tuple[str | None, str | None]:
    """Returns the encoded routes in the reply to `routes_request`, and the request's finish reason."""
    (choice,) = reply["choices"]
    return choice.get("routed_experts"), choice.get("finish_reason")


def decoded_routes(encoded: str) -> np.ndarray:
    """Decodes expert routes, which vLLM sends as a NumPy file in base64."""
    routes: np.ndarray = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    return routes


def was_reset(reply: Json) -> bool:
    """Whether the reply to `RESET_CACHE` reports success. An empty reply does."""
    return reply != {"success": False}


def scoring_request(ids: list[int]) -> Json:
    """Returns the body that asks `/v1/completions` for the log-probs of `ids`."""
    return ONE_TOKEN | {"prompt": ids, "prompt_logprobs": 0}


def scores_of(reply: Json, ids: list[int]) -> list[float]:
    """Returns the log-prob of each of `ids` but the first, from the reply to `scoring_request`."""
    rows = reply["choices"][0]["prompt_logprobs"]
    return [logprob(row[str(token)]["logprob"]) for token, row in zip(ids[1:], rows[1:], strict=True)]
