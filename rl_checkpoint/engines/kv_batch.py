"""Sequences that go through a transformers model together, sharing one left-padded KV cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer

from rl_checkpoint.errors import InvalidValueError


class KVBatch:
    """A batch of sequences being decoded, with their KV cache.

    New rows are added at the end, and any row can be removed. If a method raises, call `clear`.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._accepted = set(inspect.signature(model.forward).parameters)
        # transformers renamed the argument between two 5.x releases.
        names = [name for name in ("cache", "past_key_values") if name in self._accepted]
        if not names or model.config.is_encoder_decoder:
            raise InvalidValueError(f"{type(model).__name__} is not a decoder-only model with a KV cache")
        self._cache_name = names[0]
        # Sliding windows and recurrent state cannot be padded later, so such rows must start together.
        self._paddable = all(
            type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers
        )
        self.clear()

    def clear(self) -> None:
        self._cache: Any = None
        self._mask = torch.empty(0, 0)

    @property
    def can_join(self) -> bool:
        return self._paddable or self._cache is None

    def join(self, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """Adds a row for each sequence, and returns their next-token logits."""
        if not self._paddable:
            logits, self._cache, self._mask = self._prefill(sequences)
            return logits
        # Each distinct sequence is prefilled alone. That spends no work or memory on padding, and the
        # samples of one prompt share a prefill.
        keys = [tuple(ids) for ids in sequences]
        filled = {key: self._prefill([key]) for key in dict.fromkeys(keys)}
        present = [] if self._cache is None else [(self._cache, self._mask)]
        self._merge(present + [filled[key][1:] for key in keys])
        return torch.cat([filled[key][0] for key in keys])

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
            if self._paddable:
                width = int(self._mask.sum(1).max())
                self._mask = self._mask[:, -width:]
                for layer in self._cache.layers:
                    layer.keys, layer.values = layer.keys[:, :, -width:], layer.values[:, :, -width:]

    def _prefill(self, sequences: Sequence[Sequence[int]]) -> tuple[torch.Tensor, Any, torch.Tensor]:
        rows = [torch.tensor([list(ids)], device=self._model.device) for ids in sequences]
        mask = _stack([torch.ones_like(row) for row in rows], axis=-1)
        return *self._forward(_stack(rows, axis=-1), mask, None), mask

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1, self._cache_name: cache}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        output = self._model(input_ids=ids, attention_mask=mask, use_cache=True, **arguments)
        return output.logits[:, -1].float(), output[self._cache_name]

    def _merge(self, parts: Sequence[tuple[Any, torch.Tensor]]) -> None:
        self._cache = parts[0][0]
        self._mask = _stack([mask for _, mask in parts], axis=-1)
        for layers in zip(*(cache.layers for cache, _ in parts), strict=True):
            layers[0].keys = _stack([layer.keys for layer in layers], axis=-2)
            layers[0].values = _stack([layer.values for layer in layers], axis=-2)


def _stack(tensors: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
    """Concatenates batches, after left-padding their time axis with zeros. `axis` must be negative."""
    width = max(tensor.shape[axis] for tensor in tensors)
    later_axes = (0, 0) * (-axis - 1)
    return torch.cat([pad(tensor, (*later_axes, width - tensor.shape[axis], 0)) for tensor in tensors])
