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
    """The token ids, as int64."""
    attention_mask: "torch.Tensor"
    """1 on the prompt and the response, and 0 on the padding."""
    loss_mask: "torch.Tensor"
    """True on generated tokens only, so False on a tool's output too."""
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
    """Converts prefixes to tensors, padded on the right to the length of the longest.

    Args:
        prefixes: The calls, as a list or by id. Each becomes one row, in the order given.
        pad_id: The token id that fills `input_ids` after each response.
        device: The torch device for the tensors. By default it is the CPU.

    Returns:
        A `PaddedBatch`.

    Raises:
        TypeError: `prefixes` holds something other than `Prefix` objects.
        ValueError: `pad_id` is not a whole number of at least 0.
    """
    import torch

    given = prefixes.values() if isinstance(prefixes, Mapping) else prefixes
    rows = list(given) if isinstance(given, Iterable) else [given]
    if not isinstance(given, Iterable) or not all(isinstance(prefix, Prefix) for prefix in rows):
        raise InvalidTypeError(f"padded_batch takes a list of Prefixes, not {checks.shown(prefixes)}")
    width = max((len(prefix.prompt_ids) + len(prefix.token_ids) for prefix in rows), default=0)
    shape = (len(rows), width)
    ids = np.full(shape, checks.whole_number("pad_id", pad_id), np.int64)
    attention = np.zeros(shape, np.int64)
    mask = np.zeros(shape, np.bool_)
    logprobs = np.zeros(shape, np.float32)
    versions = np.full(shape, -1, np.int64)
    for row, prefix in enumerate(rows):
        start = len(prefix.prompt_ids)
        end = start + len(prefix.token_ids)
        attention[row, :end] = 1
        ids[row, :start] = prefix.prompt_ids
        ids[row, start:end] = prefix.token_ids
        mask[row, start:end] = prefix.loss_mask
        logprobs[row, start:end] = prefix.logprobs
        versions[row, start:end] = prefix.policy_versions
    arrays = (ids, attention, mask, logprobs, versions)
    return PaddedBatch(*(torch.from_numpy(array).to(device) for array in arrays))
