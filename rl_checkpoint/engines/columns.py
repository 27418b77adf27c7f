"""Builds the columns that engines record beside a call's tokens.

A *column* is an array that grows with a call. Engines record three kinds: top log-probs, sampling masks, and
the expert routes of a mixture-of-experts model. This file converts an engine's output into their rows, and
keeps the rows in step with the tokens when a call is resumed or rewound.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_checkpoint import Prefix
from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.errors import EngineError, InvalidValueError

ROUTES = "routes"
"""The experts chosen for each token. Row i belongs to token i, counted from the start of the prompt."""
TOP_IDS = "top_token_ids"
"""A row for each generated token: the likeliest tokens at its position, best first."""
TOP_LOGPROBS = "top_logprobs"
"""The log-probs of those tokens."""
MASK_SIZES = "sampling_mask_sizes"
"""For each generated token, how many tokens min-p, top-k and top-p left to draw from."""
MASK_IDS = "sampling_mask_ids"
"""The ids of those tokens, one mask after another."""


def top_columns(ids: Any, logprobs: Any) -> dict[str, np.ndarray]:
    """Returns rows of top log-probs. Where one is -inf, engines give an arbitrary id, so it becomes -1."""
    values = np.asarray(logprobs, dtype=np.float32)
    return {TOP_IDS: np.where(values == -math.inf, -1, ids).astype(np.int32), TOP_LOGPROBS: values}


def mask_columns(masks: Sequence[Any]) -> dict[str, np.ndarray]:
    """Returns the rows for these sampling masks, each of which lists token ids."""
    return {
        MASK_SIZES: np.array([len(mask) for mask in masks], dtype=np.int32),
        MASK_IDS: np.concatenate([np.sort(mask) for mask in masks]).astype(np.int32),
    }


def token_columns(
    sampling: Sampling, count: int, top: Sequence[Mapping[int, float]], masks: Sequence[Sequence[int]]
) -> dict[str, np.ndarray]:
    """Returns the rows that `sampling` asks for, for the first `count` tokens of an engine's reply.

    Raises `EngineError` if the reply lacks them.
    """
    columns: dict[str, np.ndarray] = {}
    if count and (width := sampling.top_logprobs):
        if len(top) < count or not all(top):
            raise EngineError("the engine gives no top log-probs, which top_logprobs asks for")
        padding = [(-1, -math.inf)] * width
        best_first = (sorted(by_id.items(), key=lambda pair: -pair[1]) for by_id in top[:count])
        table = np.array([[*pairs, *padding][:width] for pairs in best_first])
        columns |= top_columns(table[..., 0], table[..., 1])
    if count and sampling.sampling_mask:
        if len(masks) < count or not all(masks):
            raise EngineError("the engine gives no sampling masks, which sampling_mask asks for")
        columns |= mask_columns(masks[:count])
    return columns


def check_rows(prefix: Prefix, sampling: Sampling) -> None:
    """Raises `InvalidValueError` unless each generated token has the rows that `sampling` asks for.

    Otherwise new rows would be out of step with their tokens.
    """
    for name, is_recorded in ((TOP_IDS, sampling.top_logprobs), (MASK_SIZES, sampling.sampling_mask)):
        if is_recorded and (rows := len(prefix.columns.get(name, ()))) != prefix.loss_mask.sum():
            raise InvalidValueError(
                f"its column {name!r} has {rows} rows for {prefix.loss_mask.sum()} generated tokens: "
                "when you append or rewind tokens yourself, do the same to their rows"
            )


def rows_to_keep(prefix: Prefix, sampling: Sampling, tokens: int) -> dict[str, int]:
    """Returns how many rows of each of these columns belong to the first `tokens` of the response."""
    generated = int(prefix.loss_mask[:tokens].sum())
    rows = {ROUTES: max(0, len(prefix.prompt_ids) + tokens - 1)}
    if sampling.top_logprobs:
        rows |= {TOP_IDS: generated, TOP_LOGPROBS: generated}
    if sampling.sampling_mask and MASK_SIZES in prefix.columns:
        rows |= {MASK_SIZES: generated, MASK_IDS: int(prefix.columns[MASK_SIZES][:generated].sum())}
    return {name: count for name, count in rows.items() if name in prefix.columns}


class RouteCollector:
    """Picks from an engine's expert routes the rows that a call still lacks.

    A resumed request gives routes for its whole prompt again, perhaps under newer weights. A stored row is
    never replaced, since it is the one under which the next token was drawn.
    """

    def __init__(self, prefix: Prefix) -> None:
        stored = prefix.columns.get(ROUTES)
        self.rows = 0 if stored is None else len(stored)
        """How many rows the call has."""
        self._empty_rows = None if stored is None else stored[:0].copy()
        """An empty array with the dtype and row shape of the stored routes."""

    def take(self, routes: Any, first: int, tokens: int) -> dict[str, np.ndarray]:
        """Returns the new rows as a column. `routes` begin at row `first`, and the call has `tokens` in all.

        The last token has no row, since it has not been through the model. Raises `EngineError` if the rows
        do not fit the stored ones.
        """
        if routes is None:
            return {}
        new = np.asarray(routes)[self.rows - first : tokens - 1 - first]
        if not len(new):
            return {}
        if self._empty_rows is not None:
            if new.shape[1:] != self._empty_rows.shape[1:]:
                raise EngineError(
                    f"its routes have rows of {self._empty_rows.shape[1:]}, not {new.shape[1:]}"
                )
            # Engines and their versions differ in the integer type that they use.
            if not np.array_equal(fitted := new.astype(self._empty_rows.dtype), new):
                raise EngineError(
                    f"its routes are {self._empty_rows.dtype}, which the new {new.dtype} do not fit"
                )
            new = fitted
        self._empty_rows = new[:0].copy()
        self.rows += len(new)
        return {ROUTES: new}
