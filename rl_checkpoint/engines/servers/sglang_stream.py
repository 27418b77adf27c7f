"""Turns the events of one SGLang stream into deltas.

An event holds either all tokens so far or only the new ones, depending on a flag of the server's. We tell
which from the server's running count, so the same code reads both, and notices an event that went missing.
"""

import logging
import math
from typing import Any

from rl_checkpoint.engines.driver import BadStreamError, Delta, TransientError
from rl_checkpoint.engines.servers import replies
from rl_checkpoint.errors import EngineError

log = logging.getLogger("rl_checkpoint")


def new_entries(entries: list[Any], name: str, had: int, count: int) -> list[Any]:
    """The entries of an event's list that belong to its new tokens, from token `had` up to `count`.

    A cumulative list may run ahead of the count. The event that aborts a waiting request has a cumulative
    list even in an incremental stream.
    """
    if len(entries) >= count >= had:
        return entries[had:count]
    if len(entries) == count - had:
        return entries
    raise BadStreamError(
        f"the stream brought {had + len(entries)} of {name}, but the server counts {count}", had
    )


class Stream:
    """The reply to the request `body`.

    With `processed`, it takes the log-probs that come with the masks. `scale` then turns differences of the
    usual log-probs into differences of those. With `versions`, tokens get the server's weight version.
    """

    def __init__(self, body: dict[str, Any], *, processed: bool, scale: float, versions: bool) -> None:
        self._body, self._processed, self._scale, self._versions = body, processed, scale, versions
        self._count = 0
        self._label: str | None = None

    def read(self, event: dict[str, Any]) -> list[Delta]:
        meta = event["meta_info"]
        if meta.get("prompt_tokens") not in (None, len(self._body["input_ids"])):
            raise EngineError("the server truncated the prompt: start it without --allow-auto-truncate")
        reason = self._reason(meta.get("finish_reason"))
        triples = self._new(meta, "output_token_logprobs")
        ids, usual = [triple[1] for triple in triples], [triple[0] for triple in triples]
        top = [
            {token: replies.top_logprob(value) for value, token, _ in row}
            for row in (self._new(meta, "output_top_logprobs") if self._body.get("top_logprobs_num") else ())
        ]
        masks = (
            self._new(meta, "output_token_sampling_mask") if self._body.get("return_sampling_mask") else []
        )
        logprobs = self._new(meta, "output_token_sampling_logprobs") if self._processed else usual
        replies.check_tokens(ids, logprobs)
        if self._processed:
            top = [self._truncated(*one) for one in zip(top, masks, usual, logprobs, strict=False)]
        version = self._version(meta)
        self._count += len(ids)
        return [Delta(ids, logprobs, reason, policy_version=version, top_logprobs=top, masks=masks)]

    def _new(self, meta: dict[str, Any], name: str) -> list[Any]:
        return new_entries(meta.get(name) or [], name, self._count, meta["completion_tokens"])

    def _reason(self, finish: dict[str, Any] | None) -> str | None:
        if not finish:
            return None
        if finish.get("matched") == "NaN happened":  # The last token is then a made-up end token.
            raise TransientError("the server's logits are NaN")
        limit = self._body["sampling_params"]["max_new_tokens"]
        if finish["type"] == "length" and finish.get("length", limit) < (limit or 0):
            return None  # The server lowered this request's limit. The call goes on in another request.
        return str(finish["type"])

    def _truncated(
        self, top: dict[int, float], mask: list[int], usual: float, final: float
    ) -> dict[int, float]:
        kept = set(mask)
        return {
            token: final + (value - usual) * self._scale if token in kept else -math.inf
            for token, value in top.items()
        }

    def _version(self, meta: dict[str, Any]) -> int | None:
        """The policy version of the event's tokens, if we follow the server's.

        Invariant: all tokens that we keep of one request come from one version. The label of an event may
        run a token ahead of the weights, and after an update in mid-request the KV cache is of the old ones.
        So the request ends where the label changes, and the call goes on in another. Only the last event has
        the exact spans, and they get the last word.
        """
        label = str(meta.get("weight_version"))
        first, self._label = self._label or label, self._label or label
        spans = [span for span in meta.get("weight_versions") or () if span["end"] > span["start"]]
        others = [span["start"] for span in spans if str(span["version"]) != first]
        changed = bool(others) if spans else label != first and meta["completion_tokens"] > self._count
        if not self._versions:
            if changed and meta.get("finish_reason"):
                log.warning("the server's weights changed outside weight_update: pass server_versions=True")
            return None
        if changed:
            raise BadStreamError("the server's weights changed", min([self._count, *others]))
        if first == "default":  # Nobody has labelled the weights yet.
            return None
        if not first.isdecimal():
            raise EngineError(f"with server_versions, the weight version must be a number, not {first!r}")
        return int(first)
