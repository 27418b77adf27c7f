"""Stateless sampling of a whole batch: the next token is the argmax of the logits plus Gumbel noise.

This is the Gumbel-max trick, which draws exactly from the softmax. `TransformersEngine` samples through
`sample_step`, and `KeyedSampler` runs the same stages inside vLLM.

Invariant: the noise depends only on the seed, the call id, the position and the token id. So there is no
random generator state to checkpoint, and neither the batch nor earlier draws affect it. Changing the noise
would change how every stored call continues.

Logits are float32, with a row for each call. The stages run in this order: `add_bias`, `penalise`,
`hold_back_ends`, `temper`, `truncate`, `pick`. All but the last change the logits in place. Each runs the
same number of tensor operations for any number of rows, and none makes the host wait for a GPU.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from rl_checkpoint.engines.columns import mask_columns, top_columns
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.engines.sampling import PROCESSED, TEMPERED, Sampling, has_penalty
from rl_checkpoint.runtime import versions

versions.check("torch")

# SplitMix64's constants, converted to signed integers because the arithmetic is in torch's int64.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
# The top-p set usually fits in this many tokens, which saves a CPU from sorting the whole vocabulary.
_LIKELY_NUCLEUS = 512


class DrawInputs(NamedTuple):
    """What the stages need to know about one row's call. `TurnRequest` documents these fields."""

    call_id: str
    sampling: Sampling
    position: int
    min_tokens: int
    end_token_ids: Collection[int]


class SampledTokens(NamedTuple):
    """A token and its log-prob for each row, and the new column rows of each call that records any."""

    token_ids: list[int]
    logprobs: list[float]
    columns: dict[int, dict[str, np.ndarray]]


def sample_step(logits: torch.Tensor, requests: Sequence[TurnRequest]) -> SampledTokens:
    """Samples one token for each request, with the log-probs and columns that it asks for."""
    samplings = [request.sampling for request in requests]
    scores = logits.clone()
    recorded = logits  # Each row's logits at the stage whose log-probs its call records.
    add_bias(scores, requests)
    if any(map(has_penalty, samplings)):
        ids = padded([request.ids for request in requests], logits.device)
        starts = [request.turn_start for request in requests]
        lengths = [len(request.ids) for request in requests]
        penalise(scores, samplings, ids, starts, lengths)
    hold_back_ends(scores, requests)
    for stage, mode in ((temper, TEMPERED), (truncate, PROCESSED)):
        stage(scores, requests)
        wants_stage = [sampling.logprobs_mode == mode for sampling in samplings]
        if any(wants_stage):
            recorded = scores.where(to_device(wants_stage, bool, logits.device)[:, None], recorded)
    tokens = pick(scores, requests)
    logprobs = recorded.log_softmax(1)

    columns: dict[int, dict[str, np.ndarray]] = {}
    if width := max(sampling.top_logprobs for sampling in samplings):
        values, best = (part.cpu().numpy() for part in logprobs.topk(width))
        for row, sampling in enumerate(samplings):
            if count := sampling.top_logprobs:
                columns[row] = top_columns(best[row, None, :count], values[row, None, :count])
    if masked := [row for row, sampling in enumerate(samplings) if sampling.sampling_mask]:
        kept = scores[to_device(masked, np.int64, logits.device)] > -math.inf
        owners, kept_ids = kept.nonzero().cpu().numpy().T
        masks = np.split(kept_ids, np.searchsorted(owners, range(1, len(masked))))
        for row, mask in zip(masked, masks, strict=True):
            columns[row] = columns.get(row, {}) | mask_columns([mask])
    return SampledTokens(tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist(), columns)


def to_device(values: Any, dtype: type, device: torch.device) -> torch.Tensor:
    """Copies host values to a tensor on `device`, without waiting for the device."""
    return torch.from_numpy(np.asarray(values, dtype)).to(device, non_blocking=True)


def padded(sequences: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Returns token ids as one tensor, with zeros after each sequence's end."""
    table = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for row, ids in zip(table, sequences, strict=True):
        row[: len(ids)] = ids
    return to_device(table, np.int64, device)


def add_bias(logits: torch.Tensor, draws: Sequence[DrawInputs | TurnRequest]) -> None:
    """Adds each call's `logit_bias` to its row."""
    biases = (draw.sampling.logit_bias or {} for draw in draws)
    _add_at(logits, [(row, token, value) for row, bias in enumerate(biases) for token, value in bias.items()])


def hold_back_ends(logits: torch.Tensor, draws: Sequence[DrawInputs | TurnRequest]) -> None:
    """Bars the tokens that would end a turn before its `min_tokens`."""
    early = [(row, draw) for row, draw in enumerate(draws) if draw.min_tokens]
    _add_at(logits, [(row, token, -math.inf) for row, draw in early for token in draw.end_token_ids])


def penalise(
    logits: torch.Tensor,
    samplings: Sequence[Sampling],
    ids: torch.Tensor,
    turn_starts: Sequence[int],
    lengths: Sequence[int],
) -> None:
    """Applies the repetition penalty to all of a row's tokens, and the other two to its current turn.

    Row i has the tokens `ids[i, : lengths[i]]`, and its turn begins at `turn_starts[i]`. The rest of `ids` is
    padding.
    """
    index = torch.arange(ids.shape[1], device=logits.device)
    present = index < _column(lengths, logits, np.int64)
    ids = ids.long().where(present, 0)

    def counts(counted: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_add_(1, ids, counted.float())

    if any(sampling.repetition_penalty != 1 for sampling in samplings):
        factor = _column([sampling.repetition_penalty for sampling in samplings], logits)
        seen = logits.gather(1, ids)
        lowered = torch.where(seen > 0, seen / factor, seen * factor)
        # The padding stands for token 0, and must write the same value as a real token 0 does.
        logits.scatter_(1, ids, torch.where(counts(present).gather(1, ids) > 0, lowered, seen))
    if any(sampling.penalises_turn for sampling in samplings):
        times = counts(present & (index >= _column(turn_starts, logits, np.int64))).gather(1, ids)
        frequency = _column([sampling.frequency_penalty for sampling in samplings], logits)
        presence = _column([sampling.presence_penalty for sampling in samplings], logits)
        logits.scatter_(1, ids, logits.gather(1, ids) - (frequency * times + presence * (times > 0)))


def temper(logits: torch.Tensor, draws: Sequence[DrawInputs | TurnRequest]) -> None:
    """Divides by the temperature, and makes each row's best score 0. A greedy row is not divided."""
    smallest = torch.finfo(torch.float32).tiny
    temperatures = [max(draw.sampling.temperature or 1.0, smallest) for draw in draws]
    logits.sub_(logits.amax(1, keepdim=True)).div_(_column(temperatures, logits))


def truncate(logits: torch.Tensor, draws: Sequence[DrawInputs | TurnRequest]) -> None:
    """Applies min-p, top-k and top-p in this order, as vLLM does. It needs the scores that `temper` left."""
    size = logits.shape[1]
    untruncated = Sampling()
    samplings = [draw.sampling if draw.sampling.truncates else untruncated for draw in draws]
    if any(sampling.min_p for sampling in samplings):
        _drop_below(logits, _column([sampling.min_p for sampling in samplings], logits).log())
    top_k = [sampling.top_k if sampling.top_k < size else 0 for sampling in samplings]
    if any(top_k):
        k = _column(top_k, logits, np.int64)
        floor = logits.topk(max(top_k)).values.gather(1, (k - 1).clamp(min=0))
        _drop_below(logits, floor.where(k > 0, -math.inf))
    bounds = [k or size for k, sampling in zip(top_k, samplings, strict=True) if sampling.top_p < 1]
    if bounds:
        top_p = _column([sampling.top_p for sampling in samplings], logits)
        _drop_below(logits, _nucleus_floor(logits, top_p, max(bounds)).where(top_p < 1, -math.inf))


def pick(logits: torch.Tensor, draws: Sequence[DrawInputs | TurnRequest]) -> torch.Tensor:
    """Draws each row's token, without changing `logits`. A greedy row gets no noise."""
    if not any(draw.sampling.temperature for draw in draws):
        return logits.argmax(1)
    noise = gumbel_noise(draws, logits.shape[1], logits.device)
    sampled = _column([draw.sampling.temperature > 0 for draw in draws], logits)
    return noise.mul_(sampled).add_(logits).argmax(1)


def gumbel_noise(draws: Sequence[DrawInputs | TurnRequest], size: int, device: torch.device) -> torch.Tensor:
    """Standard Gumbel noise for each draw and token id below `size`. Its bits are the same on any device."""
    keys = to_device([_key(draw) for draw in draws], np.int64, device)
    bits = torch.arange(size, dtype=torch.int64, device=device).mul_(_INCREMENT) + keys[:, None]
    shifted = torch.empty_like(bits)
    for shift, multiplier in _ROUNDS:
        bits.bitwise_xor_(_shift_right(bits, shift, shifted)).mul_(multiplier)
    # The large noise that lets an unlikely token win comes from uniforms near 0, where float32 is precise.
    uniform = _shift_right(bits, 1, shifted).to(torch.float32).mul_(2.0**-63).clamp_(2.0**-64, 1 - 2.0**-24)
    # This computes -log(-log(1 - uniform)) in place.
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _key(draw: DrawInputs | TurnRequest) -> int:
    name = draw.position.to_bytes(8, "little") + draw.call_id.encode("utf-8", "surrogatepass")
    return int.from_bytes(xxhash.xxh3_64_digest(name, draw.sampling.seed), signed=True)


def _shift_right(bits: torch.Tensor, shift: int, out: torch.Tensor) -> torch.Tensor:
    """An unsigned right shift, which torch lacks for int64."""
    return torch.bitwise_right_shift(bits, shift, out=out).bitwise_and_(2 ** (64 - shift) - 1)


def _column(values: Sequence[Any], logits: torch.Tensor, dtype: type = np.float32) -> torch.Tensor:
    """Returns one value for each row, in a shape that broadcasts over `logits`."""
    with np.errstate(over="ignore"):
        return to_device(values, dtype, logits.device)[:, None]


def _add_at(logits: torch.Tensor, entries: Sequence[tuple[int, int, float]]) -> None:
    """Adds to single logits. Each entry is a row, a token id and the value to add."""
    if entries:
        rows, tokens, values = zip(*entries, strict=True)
        index = to_device([rows, tokens], np.int64, logits.device)
        logits.index_put_(tuple(index), to_device(values, np.float32, logits.device), accumulate=True)


def _drop_below(logits: torch.Tensor, floor: torch.Tensor) -> None:
    logits.masked_fill_(logits < floor, -math.inf)


def _nucleus_floor(logits: torch.Tensor, top_p: torch.Tensor, bound: int) -> torch.Tensor:
    """Returns the lowest score in each row's smallest set of best tokens with `top_p` of the probability.

    No row needs more than its `bound` best tokens.
    """
    total = logits.logsumexp(1, keepdim=True)
    # On a GPU, checking whether the guess was enough would cost more than sorting does.
    guesses = [_LIKELY_NUCLEUS] if logits.is_cpu and bound > _LIKELY_NUCLEUS else []
    for size in (*guesses, bound):
        best = logits.topk(size).values
        short = ((best - total).exp_().cumsum(1) < top_p).sum(1, keepdim=True)
        if size == bound or bool(((short < size) | (top_p == 1)).all()):
            break
    return best.gather(1, short.clamp(max=size - 1))
