"""The columns that the engines record beside a call's tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_checkpoint import Prefix
from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.errors import EngineError, InvalidValueError

ROUTES = "routes"
"""Expert routes. Row i belongs to token i, counted from the start of the prompt."""
TOP_IDS, TOP_LOGPROBS = "top_token_ids", "top_logprobs"
"""A row for each generated token: the likeliest tokens at its position, best first, and their log-probs."""
MASK_SIZES, MASK_IDS = "sampling_mask_sizes", "sampling_mask_ids"
"""How many tokens truncation left at each generated token's position, and all those tokens end to end."""


def top_columns(ids: Any, logprobs: Any) -> dict[str, np.ndarray]:
    """A token that cannot be drawn gets the id -1, because engines list any of them."""
    values = np.asarray(logprobs, dtype=np.float32)
    return {TOP_IDS: np.where(values == -math.inf, -1, ids).astype(np.int32), TOP_LOGPROBS: values}


def mask_columns(masks: Sequence[Any]) -> dict[str, np.ndarray]:
    return {
        MASK_SIZES: np.array([len(mask) for mask in masks], dtype=np.int32),
        MASK_IDS: np.concatenate([np.sort(mask) for mask in masks]).astype(np.int32),
    }


def token_columns(
    sampling: Sampling, count: int, top: Sequence[Mapping[int, float]], masks: Sequence[Sequence[int]]
) -> dict[str, np.ndarray]:
    """The rows that `sampling` asks for, for the first `count` tokens of an engine's reply."""
    columns: dict[str, np.ndarray] = {}
    if count and (width := sampling.top_logprobs):
        if len(top) < count or not all(top):
            raise EngineError("the engine gives no top log-probs, which top_logprobs asks for")
        padding = [(-1, -math.inf)] * width
        rows = [[*sorted(one.items(), key=lambda pair: -pair[1]), *padding][:width] for one in top[:count]]
        columns |= top_columns(*np.moveaxis(np.array(rows), -1, 0))
    if count and sampling.sampling_mask:
        if len(masks) < count or not all(masks):
            raise EngineError("the engine gives no sampling masks, which sampling_mask asks for")
        columns |= mask_columns(masks[:count])
    return columns


def check_rows(prefix: Prefix, sampling: Sampling) -> None:
    """Refuses a call to which new rows would be added out of step with their tokens."""
    for name, is_recorded in ((TOP_IDS, sampling.top_logprobs), (MASK_SIZES, sampling.sampling_mask)):
        if is_recorded and (rows := len(prefix.columns.get(name, ()))) != prefix.loss_mask.sum():
            raise InvalidValueError(
                f"its column {name!r} has {rows} rows for {prefix.loss_mask.sum()} generated tokens: "
                "when you append or rewind tokens yourself, do the same to their rows"
            )


def rows_to_keep(prefix: Prefix, sampling: Sampling, tokens: int) -> dict[str, int]:
    """How many rows of each of the engines' columns belong to the first `tokens` of the response."""
    generated = int(prefix.loss_mask[:tokens].sum())
    rows = {ROUTES: max(0, len(prefix.prompt_ids) + tokens - 1)}
    if sampling.top_logprobs:
        rows |= {TOP_IDS: generated, TOP_LOGPROBS: generated}
    if sampling.sampling_mask and MASK_SIZES in prefix.columns:
        rows |= {MASK_SIZES: generated, MASK_IDS: int(prefix.columns[MASK_SIZES][:generated].sum())}
    return {name: count for name, count in rows.items() if name in prefix.columns}


class Routes:
    """Picks the rows that a call lacks from an engine's routes. A stored row is never replaced."""

    def __init__(self, prefix: Prefix) -> None:
        stored = prefix.columns.get(ROUTES)
        self.rows = 0 if stored is None else len(stored)
        self._like = None if stored is None else stored[:0].copy()

    def take(self, routes: Any, first: int, tokens: int) -> dict[str, np.ndarray]:
        """The new rows of `routes`, which begin at row `first`, for a call of `tokens` tokens in all.

        The last token has no row, since it has not been through the model.
        """
        if routes is None or not len(new := np.asarray(routes)[self.rows - first : tokens - 1 - first]):
            return {}
        if self._like is not None:
            if new.shape[1:] != self._like.shape[1:]:
                raise EngineError(f"its routes have rows of {self._like.shape[1:]}, not {new.shape[1:]}")
            # Engines and their versions differ in the integer type that they use.
            if not np.array_equal(fitted := new.astype(self._like.dtype), new):
                raise EngineError(f"its routes are {self._like.dtype}, which the new {new.dtype} do not fit")
            new = fitted
        self._like = new[:0].copy()
        self.rows += len(new)
        return {ROUTES: new}
