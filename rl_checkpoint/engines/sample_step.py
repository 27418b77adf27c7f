"""Samples one token for each call of a batch, with the log-probs and columns that each call asks for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rl_checkpoint.engines import gumbel
from rl_checkpoint.engines.columns import mask_columns, top_columns
from rl_checkpoint.engines.logprobs import PROCESSED, TEMPERED
from rl_checkpoint.engines.resume import Request


class Step(NamedTuple):
    """A token and its log-prob for each row, and the columns of those rows that record any."""

    token_ids: list[int]
    logprobs: list[float]
    columns: dict[int, dict[str, np.ndarray]]


def sample_step(logits: torch.Tensor, requests: Sequence[Request]) -> Step:
    """`logits` are float32, and have a row for each request."""
    samplings = [request.sampling for request in requests]
    scores, recorded = logits.clone(), logits
    gumbel.add_bias(scores, requests)
    if any(map(gumbel.has_penalty, samplings)):
        ids = gumbel.padded([request.ids for request in requests], logits.device)
        starts, lengths = [r.turn_start for r in requests], [len(r.ids) for r in requests]
        gumbel.penalise(scores, samplings, ids, starts, lengths)
    gumbel.hold_back_ends(scores, requests)
    for stage, mode in ((gumbel.temper, TEMPERED), (gumbel.truncate, PROCESSED)):
        stage(scores, requests)
        if any(here := [sampling.logprobs_mode == mode for sampling in samplings]):
            recorded = scores.where(gumbel.to_device(here, bool, logits.device)[:, None], recorded)
    tokens = gumbel.pick(scores, requests)
    logprobs = recorded.log_softmax(1)

    columns: dict[int, dict[str, np.ndarray]] = {}
    if width := max(sampling.top_logprobs for sampling in samplings):
        values, best = (part.cpu().numpy() for part in logprobs.topk(width))
        for row, sampling in enumerate(samplings):
            if count := sampling.top_logprobs:
                columns[row] = top_columns(best[row, None, :count], values[row, None, :count])
    if masked := [row for row, sampling in enumerate(samplings) if sampling.sampling_mask]:
        kept = scores[gumbel.to_device(masked, np.int64, logits.device)] > -math.inf
        owners, kept_ids = kept.nonzero().cpu().numpy().T
        masks = np.split(kept_ids, np.searchsorted(owners, range(1, len(masked))))
        for row, mask in zip(masked, masks, strict=True):
            columns[row] = columns.get(row, {}) | mask_columns([mask])
    return Step(tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist(), columns)
