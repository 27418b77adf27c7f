"""The digest of a torch model's weights: a hash of their bytes, which is equal only for identical weights.

Stores hold these digests, and a job uses stored tokens only if its own digest is the same. So the value
for given weights must never change. This is a module of its own because it imports torch, which the rest of
the package must not need.
"""

from collections.abc import Iterable

import torch
import xxhash


def tensors_digest(tensors: Iterable[object], label: bytes = b"") -> str:
    """Hashes `label` and then the tensors, in order. They may have any dtype and be on any device."""
    digest = xxhash.xxh3_128(label)
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):  # A state dict may hold other values too.
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def model_digest(model: torch.nn.Module, extra: bytes = b"") -> str:
    """Hashes a model's parameters, whatever their names and order, and `extra`, such as its vocabulary."""
    parts = sorted(tensors_digest([parameter]) for parameter in model.parameters())
    return xxhash.xxh3_64_hexdigest(bytes.fromhex("".join(parts)) + extra)
