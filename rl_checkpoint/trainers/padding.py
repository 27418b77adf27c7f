"""Converts prefixes to the padded tensors that a training step takes."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rl_checkpoint import Prefix
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.runtime import checks

if TYPE_CHECKING:
    import torch


class PaddedBatch(NamedTuple):
    """Tensors with one row for each prefix: its prompt, then its response, then padding.

    Column `t` of every tensor describes token `t`, which the logits at `t - 1` predict.
    """

    input_ids: "torch.Tensor"
    attention_mask: "torch.Tensor"
    loss_mask: "torch.Tensor"
    """True on generated tokens only."""
    logprobs: "torch.Tensor"
    """Each generated token's log-prob at the time that it was sampled, and 0 elsewhere."""
    policy_versions: "torch.Tensor"
    """Each response token's policy version, and -1 on the prompt and the padding."""


def padded_batch(
    prefixes: Iterable[Prefix] | Mapping[str, Prefix],
    *,
    pad_id: int = 0,
    device: "torch.device | str | None" = None,
) -> PaddedBatch:
    """Pads the prefixes on the right to the length of the longest. The rows are in the order given."""
    import torch

    given = prefixes.values() if isinstance(prefixes, Mapping) else prefixes
    rows = list(given) if isinstance(given, Iterable) else [given]
    if not isinstance(given, Iterable) or not all(isinstance(prefix, Prefix) for prefix in rows):
        raise InvalidTypeError(f"padded_batch takes a list of Prefixes, not {checks.shown(prefixes)}")
    shape = len(rows), max((len(prefix.prompt_ids) + len(prefix.token_ids) for prefix in rows), default=0)
    ids = np.full(shape, checks.whole_number("pad_id", pad_id), np.int64)
    attention, mask = np.zeros(shape, np.int64), np.zeros(shape, np.bool_)
    logprobs, versions = np.zeros(shape, np.float32), np.full(shape, -1, np.int64)
    for row, prefix in enumerate(rows):
        start = len(prefix.prompt_ids)
        response = row, slice(start, start + len(prefix.token_ids))
        ids[row, :start], attention[row, : response[1].stop] = prefix.prompt_ids, 1
        ids[response], mask[response] = prefix.token_ids, prefix.loss_mask
        logprobs[response], versions[response] = prefix.logprobs, prefix.policy_versions
    arrays = (ids, attention, mask, logprobs, versions)
    return PaddedBatch(*(torch.from_numpy(array).to(device) for array in arrays))
