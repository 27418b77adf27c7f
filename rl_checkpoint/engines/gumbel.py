"""Stateless sampling: the next token is the argmax of the logits plus Gumbel noise.

Invariant: the noise depends only on the seed, the call id, the position and the token id. So there is no
random generator state to checkpoint, and neither the batch nor earlier draws affect it. Changing the noise
would change how every stored call continues.
"""

import math
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
import torch
import xxhash

from rl_checkpoint.engines.sampling import Sampling

# SplitMix64's constants, converted to signed integers because the arithmetic is in torch's int64.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
# The top-p set usually fits in this many tokens, which avoids sorting the whole vocabulary.
_LIKELY_NUCLEUS = 512


class Draw(Protocol):
    """What the sampler needs to know about a call. `Request` implements it, and documents the fields."""

    @property
    def call_id(self) -> str: ...
    @property
    def sampling(self) -> Sampling: ...
    @property
    def ids(self) -> Sequence[int]: ...
    @property
    def turn_start(self) -> int: ...
    @property
    def position(self) -> int: ...
    @property
    def min_tokens(self) -> int: ...
    @property
    def end_token_ids(self) -> Collection[int]: ...


def scores(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    """Turns one call's logits into new float32 scores whose argmax is a sample of its next token.

    The order is penalties, `min_tokens`, temperature, top-k, top-p, noise. When this is used as a logits
    processor, the engine must sample greedily from the result.
    """
    sampling = draw.sampling
    row = logits.to(torch.float32, copy=True)
    _penalise(row, draw)
    if draw.min_tokens:
        row[list(draw.end_token_ids)] = -math.inf
    if sampling.temperature == 0:
        return row
    row = (row - row.max()) / max(sampling.temperature, torch.finfo(torch.float32).tiny)
    if 0 < sampling.top_k < len(row):
        row.masked_fill_(row < row.topk(sampling.top_k).values[-1], -math.inf)
    if sampling.top_p < 1:
        row.masked_fill_(row < _nucleus_floor(row, sampling.top_p), -math.inf)
    return row + gumbel_noise(sampling.seed, draw.call_id, draw.position, len(row), row.device)


def gumbel_noise(seed: int, call_id: str, position: int, size: int, device: torch.device) -> torch.Tensor:
    """One standard Gumbel value for each token id below `size`. Its bits are the same on any device."""
    name = position.to_bytes(8, "little") + call_id.encode("utf-8", "surrogatepass")
    key = int.from_bytes(xxhash.xxh3_64_digest(name, seed), signed=True)
    bits = torch.arange(size, dtype=torch.int64, device=device).mul_(_INCREMENT).add_(key)
    for shift, multiplier in _ROUNDS:
        bits.bitwise_xor_(_shift_right(bits, shift)).mul_(multiplier)
    # The large noise that lets an unlikely token win comes from uniforms near 0, where float32 is precise.
    uniform = _shift_right(bits, 1).to(torch.float32).mul_(2.0**-63).clamp_(2.0**-64, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _shift_right(bits: torch.Tensor, shift: int) -> torch.Tensor:
    """An unsigned right shift, which torch lacks for int64."""
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)


def _penalise(row: torch.Tensor, draw: Draw) -> None:
    sampling = draw.sampling
    if sampling.repetition_penalty != 1:
        seen = torch.tensor(np.array(draw.ids, dtype=np.int64), device=row.device)
        old = row[seen]
        row[seen] = torch.where(old > 0, old / sampling.repetition_penalty, old * sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        turn = torch.tensor(np.array(draw.ids[draw.turn_start :], dtype=np.int64), device=row.device)
        counts = torch.bincount(turn, minlength=len(row))
        row -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)


def _nucleus_floor(row: torch.Tensor, top_p: float) -> torch.Tensor:
    """The lowest score in the smallest set of best tokens that holds `top_p` of the probability."""
    total = row.logsumexp(0)
    for size in (min(_LIKELY_NUCLEUS, len(row)), len(row)):
        best = row.topk(size).values
        short = int(((best - total).exp().cumsum(0) < top_p).sum())
        if short < size:
            return best[short]
    return best[-1]
