"""The KV caches of `TransformersEngine`: calls join and leave a batch, and each step gives their logits.

Most models need one batch. With LongRoPE, transformers encodes all positions of a batch differently once its
longest row passes a certain length. So calls on either side of that length are kept in separate batches, and
a call that crosses it is prefilled again. Each token then has the logits of a plain forward pass over the
tokens before it, wherever the call was interrupted and whatever ran beside it.
"""

import inspect
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from rl_checkpoint.engines.model_facts import rope_switches
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import versions

with versions.importing("transformers"):
    from transformers import PreTrainedModel
    from transformers.cache_utils import DynamicCache, DynamicLayer

# A prefill takes at most this many tokens, padding included, unless one sequence is longer.
_PREFILL_TOKENS = 16_384
# Up to this many tokens of padding cost less than another pass through the model.
_CHEAP_PADDING = 256


class KVGroups:
    """The batches of one model, one for each range of lengths. If `next_logits` raises, call `clear`."""

    def __init__(self, model: Any) -> None:
        self._batches = [KVBatch(model)]
        self.model = self._batches[0].inner
        self.paddable = self._batches[0].paddable
        self._switches = rope_switches(self.model.config)
        self._batches += [KVBatch(model) for _ in self._switches]
        self.clear()

    def clear(self) -> None:
        """Drops all caches, so that every request is prefilled again."""
        self._rows: list[list[TurnRequest]] = [[] for _ in self._batches]
        for batch in self._batches:
            batch.clear()

    def next_logits(self, requests: Sequence[TurnRequest]) -> tuple[list[TurnRequest], torch.Tensor]:
        """Runs one step, and returns the requests in a new order, with their next-token logits in that order.

        A request that was in the previous step must have grown by one token since. Any other is prefilled.
        """
        parts = []
        for group, batch in enumerate(self._batches):
            wanted = dict.fromkeys(
                request for request in requests if bisect_left(self._switches, len(request.ids)) == group
            )
            rows = [row for row, request in enumerate(self._rows[group]) if request in wanted]
            if len(rows) < len(wanted) and not self.paddable:
                rows = []  # No row can join a running batch of this model, so all are prefilled again.
            staying = dict.fromkeys(self._rows[group][row] for row in rows)
            joining = [request for request in wanted if request not in staying]
            batch.keep(rows)
            if staying:
                parts.append(batch.extend([request.ids[-1] for request in staying]))
            if joining:
                parts.append(batch.join([request.ids for request in joining]))
            self._rows[group] = [*staying, *joining]
        ordered = [request for rows_of_group in self._rows for request in rows_of_group]
        return ordered, parts[0] if len(parts) == 1 else torch.cat(parts)


class KVBatch:
    """Sequences that go through a transformers model together, sharing one left-padded KV cache.

    New rows are added at the end, and any row can be removed. If a method raises, call `clear`.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.inner: Any = next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)
        """The model inside a wrapper, such as `torch.compile`'s, which hides its arguments."""
        self._accepted = set(inspect.signature(self.inner.forward).parameters)
        # transformers renamed the argument between two 5.x releases.
        names = [name for name in ("cache", "past_key_values") if name in self._accepted]
        if not names or self.inner.config.is_encoder_decoder:
            raise InvalidValueError(f"{type(model).__name__} is not a decoder-only model with a KV cache")
        self._cache_name = names[0]
        layers = DynamicCache(config=self.inner.config).layers
        # In transformers 5.0 a hybrid model has a cache class of its own, and only its config tells.
        kinds = set(getattr(self.inner.config, "layer_types", None) or ())
        is_hybrid = getattr(self.inner, "_is_stateful", False) or kinds - {"full_attention"}
        self.paddable = not is_hybrid and all(type(layer) is DynamicLayer for layer in layers)
        """Whether rows can join a running batch. Sliding windows and recurrent state cannot be padded later.
        """
        self.clear()

    def clear(self) -> None:
        """Removes all rows."""
        self._cache: Any = None
        self._mask = torch.empty(0, 0)

    def join(self, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """Adds a row for each sequence, and returns their next-token logits. Equal ones share a prefill."""
        keys = [tuple(ids) for ids in sequences]
        distinct = sorted(dict.fromkeys(keys), key=len, reverse=True)
        groups = _prefill_groups(distinct) if self.paddable else [distinct]
        prefilled = [self._prefill(group) for group in groups]
        logits = torch.cat([group_logits for group_logits, _, _ in prefilled])
        cache, mask = _merged([(group_cache, group_mask) for _, group_cache, group_mask in prefilled])
        if keys != distinct:
            rows = {key: row for row, key in enumerate(distinct)}
            index = torch.tensor([rows[key] for key in keys], device=mask.device)
            cache.reorder_cache(index)
            logits = logits[index]
            mask = mask[index]
        present = [] if self._cache is None else [(self._cache, self._mask)]
        self._cache, self._mask = _merged([*present, (cache, mask)])
        return logits

    def extend(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Adds one token to each row, and returns the next-token logits."""
        self._mask = pad(self._mask, (0, 1), value=1)
        ids = torch.tensor(token_ids, device=self._mask.device)[:, None]
        logits, self._cache = self._forward(ids, self._mask, self._cache)
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps only these rows, and trims the padding that they do not need."""
        if not rows:
            self.clear()
        elif len(rows) < len(self._mask):
            index = torch.tensor(rows, device=self._mask.device)
            self._cache.reorder_cache(index)
            self._mask = self._mask[index]
            if self.paddable:
                width = int(self._mask.sum(1).max())
                self._mask = self._mask[:, -width:]
                for layer in self._cache.layers:
                    layer.keys = layer.keys[:, :, -width:]
                    layer.values = layer.values[:, :, -width:]

    def _prefill(self, sequences: Sequence[Sequence[int]]) -> tuple[torch.Tensor, Any, torch.Tensor]:
        """Runs sequences through the model, left-padded. Returns the next-token logits, cache and mask."""
        table = np.zeros((2, len(sequences), max(map(len, sequences))), np.int64)
        for row, sequence in enumerate(sequences):
            table[0, row, -len(sequence) :] = sequence
            table[1, row, -len(sequence) :] = 1
        ids, mask = torch.from_numpy(table).to(self.inner.device)
        return *self._forward(ids, mask, None), mask

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1, self._cache_name: cache}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        output = self._model(input_ids=ids, attention_mask=mask, use_cache=True, **arguments)
        return output.logits[:, -1].float(), output[self._cache_name]


def _prefill_groups(sequences: Sequence[Sequence[int]]) -> list[list[Sequence[int]]]:
    """Splits sequences, which come longest first, into groups that are worth prefilling together."""
    groups: list[list[Sequence[int]]] = []
    padding = 0
    for ids in sequences:
        width = len(groups[-1][0]) if groups else 0
        size = width * (len(groups[-1]) + 1) if groups else 0
        padding += width - len(ids)
        if not groups or size > _PREFILL_TOKENS or padding > max(_CHEAP_PADDING, size // 8):
            groups.append([])
            padding = 0
        groups[-1].append(ids)
    return groups


def _merged(parts: Sequence[tuple[Any, torch.Tensor]]) -> tuple[Any, torch.Tensor]:
    """Makes one cache and mask of several. The first cache is reused."""
    if len(parts) == 1:
        return parts[0]
    for layers in zip(*(cache.layers for cache, _ in parts), strict=True):
        layers[0].keys = _stack([layer.keys for layer in layers], axis=-2)
        layers[0].values = _stack([layer.values for layer in layers], axis=-2)
    return parts[0][0], _stack([mask for _, mask in parts], axis=-1)


def _stack(tensors: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
    """Concatenates batches, after left-padding their time axis with zeros. `axis` must be negative."""
    width = max(tensor.shape[axis] for tensor in tensors)
    later_axes = (0, 0) * (-axis - 1)
    return torch.cat([pad(tensor, (*later_axes, width - tensor.shape[axis], 0)) for tensor in tensors])
