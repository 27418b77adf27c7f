"""SGLang's protocol: its `/generate` stream, the `meta_info` of a reply, its settings page, and scoring.

This module only builds requests and parses replies. `streams.py` explains pieces and labels.
"""

import base64
import json
import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rl_checkpoint.errors import BadStreamError, EngineError, TransientError, WeightsChangedError
from rl_checkpoint.wire.streams import ErrorEventError, Json, Piece, Stream, joined, labelled_spans, logprob

SERVER_INFO = "/server_info"
ONE_TOKEN = {"max_new_tokens": 1, "temperature": 1.0, "top_k": -1}
"""Settings for a request that needs no real answer.

They do not truncate, because that would change the seeded draws of other requests in the same batch.
"""
_SEED_STRIDE = 0x9E3779B97F4A7C15


def seed_of_sample(seed: int, index: int) -> int:
    """Returns the seed that SGLang gives one of a request's `n` samples, as a signed 64-bit number."""
    return (seed + index * _SEED_STRIDE + 2**63) % 2**64 - 2**63


class GenerateStream(Stream):
    """A streamed request to `/generate`.

    Depending on how the server was started, an event holds all tokens so far or only the new ones. The
    server's running count tells which. `longest_prompt` is the longest that the server accepts.

    Invariant: all tokens of one stream come from weights with one label. `read` raises `WeightsChangedError`
    when the label changes.
    """

    path = "/generate"
    PROMPT = "input_ids"
    is_labelled = True
    ROWS = (
        "output_token_logprobs",
        "output_top_logprobs",
        "output_token_sampling_mask",
        "output_token_sampling_logprobs",
    )

    def __init__(self, body: Json, *, is_first: bool = True, longest_prompt: int | None = None) -> None:
        # An abort hits every request whose id begins with the given one, and may arrive late. So each request
        # gets a new id, which begins with the caller's own.
        body = body | {"stream": True, "rid": (body.get("rid") or "") + uuid.uuid4().hex}
        super().__init__(body, body["sampling_params"]["max_new_tokens"], is_first=is_first)
        self.abort = "/abort_request", {"rid": body["rid"]}
        self._room = (longest_prompt or math.inf) - len(body["input_ids"])
        """How many tokens can be added before the call is too long to be sent as a prompt."""
        self._characters = 0
        """How many characters of text have come."""
        self._label: str | None = None

    def read(self, event: Json) -> Piece:
        meta = event["meta_info"]
        count_before = self.count
        count = meta["completion_tokens"]
        finish = meta.get("finish_reason") or {}
        self.is_over = bool(finish)
        self._check(meta, finish)
        given = event.get("output_ids") or []
        # An abort in an incremental stream repeats the last id and all text.
        is_repeat = finish.get("type") == "abort" and count == count_before
        ids = [] if is_repeat else self._new(given, count)
        rows = [self._new(meta[name], count) if ids and meta.get(name) else [] for name in self.ROWS]
        if (text := event.get("text")) is not None:
            text = text[self._characters :] if is_repeat or len(given) >= count else text
            self._characters += len(text)
        self._add(len(ids), count)
        fields: Json | None = None
        if finish or (self.is_first and not count_before):
            fields = {name: [] if name in self.ROWS else value for name, value in meta.items()}
            # A later request's "input_" fields describe its own prompt, which ends in generated tokens.
            if not self.is_first:
                fields = {name: value for name, value in fields.items() if not name.startswith("input_")}
            if finish.get("length", math.inf) < (self.limit or 0) and 0 < count < self._room:
                # The server has lowered this request's limit, so the call goes on in another.
                fields |= {"finish_reason": None, "routed_experts": None}
        return Piece(ids, text, rows, fields, label=self._label)

    def _check(self, meta: Json, finish: Json) -> None:
        """Raises if the event reports an error, or if its tokens cannot be trusted."""
        if finish.get("status_code"):
            raise ErrorEventError({"error": finish})
        if finish.get("matched") == "NaN happened":  # The last token is then a made-up end token.
            raise TransientError("the server's logits are NaN")
        if meta.get("prompt_tokens") not in (None, len(self.body["input_ids"])):
            raise EngineError("the server truncated the prompt: start it without --allow-auto-truncate")
        # After an update in mid-request, the KV cache is of the old weights, so the request must end. An
        # event's label may run a token ahead of the weights. Only the last event has exact spans of tokens
        # and labels, so those decide where they are given.
        label = meta.get("weight_version")
        self._label = label if self._label is None else self._label
        spans = [span for span in meta.get("weight_versions") or () if span["end"] > span["start"]]
        other_starts = [span["start"] for span in spans if str(span["version"]) != str(self._label)]
        if spans:
            has_changed = bool(other_starts)
        else:
            has_changed = label != self._label and meta["completion_tokens"] > self.count
        if has_changed:
            raise WeightsChangedError("the server's weights changed", min([self.count, *other_starts]))

    def _new(self, entries: list[Any], count: int) -> list[Any]:
        """Returns the entries of an event's list that belong to its new tokens.

        A cumulative list may run ahead of the count. The event that aborts a waiting request has a cumulative
        list even in an incremental stream.
        """
        if len(entries) >= count >= self.count:
            return entries[self.count : count]
        if len(entries) == count - self.count:
            return entries
        brought = self.count + len(entries)
        raise BadStreamError(
            f"the stream brought {brought} tokens, but the server counts {count}", self.count
        )

    @staticmethod
    def logprobs(piece: Piece) -> Sequence[float]:
        return [logprob(value) for value, _, _ in piece.rows[0]]

    @staticmethod
    def processed_logprobs(piece: Piece) -> Sequence[float]:
        """The log-probs after truncation, which come with the masks."""
        return piece.rows[3]

    @staticmethod
    def top_logprobs(piece: Piece) -> list[dict[int, float]]:
        return [{token: logprob(value) for value, token, _ in row or ()} for row in piece.rows[1]]

    @staticmethod
    def masks(piece: Piece) -> Sequence[Sequence[int]]:
        return piece.rows[2]

    @staticmethod
    def routes(piece: Piece) -> np.ndarray | None:
        """The expert routes that come with a request's end. They are flat, as SGLang omits their shape."""
        encoded = encoded_routes(piece.fields)
        return np.frombuffer(base64.b64decode(encoded), np.int32) if encoded else None

    @staticmethod
    def ending(fields: Json | None) -> tuple[str | None, str | int | None]:
        finish = (fields or {}).get("finish_reason") or {}
        return finish.get("type"), finish.get("matched")

    @staticmethod
    def ended(reason: str, stop: str | None = None) -> Json:
        finish = {"type": reason} if stop is None else {"type": reason, "matched": stop}
        return {"finish_reason": finish}


def meta_info(
    pieces: Sequence[Piece], shown: Piece, counts: tuple[int, int], newest_version: int, *, is_last: bool
) -> Json:
    """Builds the `meta_info` of an event for the gateway's client, as if one request had made all `pieces`.

    Args:
        pieces: The call's pieces so far, which may come from several requests.
        shown: The tokens that the event carries.
        counts: The number of tokens in the prompt, and in the answer up to the end of `shown`.
        newest_version: The policy version of the weights that the server has now.
        is_last: Whether the event ends the answer.
    """
    prompt_tokens, tokens = counts
    meta = dict(joined([*pieces[:1], *(pieces[-2:] if is_last else ())]).fields or {})
    meta = {name: value for name, value in meta.items() if name != "routed_experts" or value is not None}
    meta |= {name: row for name, row in zip(GenerateStream.ROWS, shown.rows, strict=False) if name in meta}
    meta |= {name: tokens for name in meta if name.startswith("output_") and name.endswith("_length")}
    meta |= {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    if not is_last:
        return meta | {"finish_reason": None, "weight_version": pieces[-1].label}
    if GenerateStream.ending(meta)[0] == "length":
        meta["finish_reason"] = meta["finish_reason"] | {"length": tokens}
    if "cached_tokens" in meta:
        meta["cached_tokens"] = min(meta["cached_tokens"] or 0, prompt_tokens)
    if spans := labelled_spans(pieces, meta, newest_version):
        meta["weight_versions"] = spans
    return meta


def encoded_routes(fields: Json | None) -> str | None:
    """Returns the expert routes in a `meta_info`, in base64, if it has any."""
    return (fields or {}).get("routed_experts")


def routes_of(reply: Json) -> str | None:
    """Returns the encoded expert routes of a reply that was not streamed."""
    return encoded_routes(reply["meta_info"])


class ServerInfo(NamedTuple):
    """What the page `SERVER_INFO` says about how the server was started."""

    longest_prompt: int | None
    """The longest prompt that SGLang accepts. It generates a few tokens more, but cannot resume from those.
    """
    is_incremental: bool
    """Whether an event holds only the new tokens."""
    lacks_routes: bool
    """Whether the server is known to give no expert routes."""
    started: str | None
    """How long each part of the server's start took, which differs between any two starts."""
    sampling_defaults: Json
    """The sampling settings that the server uses where a request gives none."""

    @classmethod
    def of(cls, page: Json) -> Self:
        longest = page.get("max_req_input_len")
        defaults = page.get("preferred_sampling_params") or {}
        return cls(
            longest_prompt=longest if isinstance(longest, int) else None,
            is_incremental=bool(page.get("incremental_streaming_output")),
            lacks_routes=page.get("enable_return_routed_experts") is False,
            started=str(page["startup_time"]) if page.get("startup_time") else None,
            sampling_defaults=json.loads(defaults) if isinstance(defaults, str) else defaults,
        )


def scoring_request(ids: list[int]) -> Json:
    """Returns the body of a request for the log-probs of `ids`."""
    return {"input_ids": ids, "sampling_params": ONE_TOKEN, "return_logprob": True, "logprob_start_len": 0}


def scores_of(reply: Json, ids: list[int]) -> list[float]:
    """Returns the log-prob of each of `ids` but the first, from the reply to `scoring_request`."""
    triples = reply["meta_info"]["input_token_logprobs"]
    return [logprob(triple[0]) for _, triple in zip(ids[1:], triples[1:], strict=True)]
