"""A replica's calls: what the control asks of its capture."""

import dataclasses
from collections.abc import Iterable

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.gateway import pieces
from rl_checkpoint.gateway.index import Entry

STATE_CALL = "gateway"
"""The call whose metadata is the gateway's own state. As a call, it needs no torch and it rolls forward."""


def cut_back(capture: Capture, prefix: Prefix, tokens: int) -> None:
    """Keeps the first `tokens` of a call, finished or not, with their pieces."""
    if prefix.finish_reason is not None:
        capture.release(prefix.call_id)
        capture.resume(dataclasses.replace(prefix, finish_reason=None))
    _, nbytes = pieces.first_tokens(pieces.pieces_of(prefix), tokens)
    capture.rewind(prefix.call_id, tokens, rows={pieces.COLUMN: nbytes})


def without_lost_tokens(
    capture: Capture, call_ids: Iterable[str], versions: set[int]
) -> tuple[list[Entry], int]:
    """Cuts each call at its first token of any other version, and releases those that have none left.

    Returns the entries of the rest, and how many tokens were cut.
    """
    entries, cut = [], 0
    for call_id in call_ids:
        prefix = capture.prefix(call_id)
        drawn = prefix.policy_versions.tolist()
        if lost := set(drawn) - versions:
            cut_back(capture, prefix, tokens := drawn.index(min(lost)))
            prefix, cut = capture.prefix(call_id), cut + len(drawn) - tokens
        if call_id != STATE_CALL and (entry := Entry.of(prefix, capture.name)).extent:
            entries.append(entry)
        else:
            capture.release(call_id)
    return entries, cut
