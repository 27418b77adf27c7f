"""Keeps the KV caches of the calls that are being decoded, and gives each step's logits.

Most models need one batch. With LongRoPE, transformers encodes all positions of a batch differently once its
longest row passes a certain length. So calls on either side of that length are kept in separate batches, and
a call that crosses it is prefilled again. Each token then has the logits of a plain forward pass over the
tokens before it, wherever the call was cut and whatever ran beside it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch

from rl_checkpoint.engines.kv_batch import KVBatch
from rl_checkpoint.engines.model_facts import rope_switches
from rl_checkpoint.engines.resume import Request


class KVGroups:
    """The batches of one model. If `next_logits` raises, call `clear`."""

    def __init__(self, model: Any) -> None:
        self._batches = [KVBatch(model)]
        self.model = self._batches[0].inner
        self.paddable = self._batches[0].paddable
        self._switches = rope_switches(self.model.config)
        self._batches += [KVBatch(model) for _ in self._switches]
        self.clear()

    def clear(self) -> None:
        self._rows: list[list[Request]] = [[] for _ in self._batches]
        for batch in self._batches:
            batch.clear()

    def next_logits(self, requests: Sequence[Request]) -> tuple[list[Request], torch.Tensor]:
        """The requests in a new order, and their next-token logits in that order.

        A request that was in the previous step must have grown by one token since.
        """
        parts = []
        for group, batch in enumerate(self._batches):
            wanted = dict.fromkeys(r for r in requests if bisect_left(self._switches, len(r.ids)) == group)
            rows = [row for row, request in enumerate(self._rows[group]) if request in wanted]
            if len(rows) < len(wanted) and not self.paddable:
                rows = []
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
