"""A stand-in for SGLang's compiled kernels, which are built for a GPU.

SGLang imports many names from it, and on its native PyTorch paths calls only the hash behind seeded sampling.
Our hash is not SGLang's, so a real build draws other tokens from the same seeds.
"""

import numpy as np
import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*_arguments, **_options):
        raise NotImplementedError(f"the kernel {name} has no stand-in")

    return absent


def _seeded_bits(seeds, positions, columns):
    """32 random bits for each row and column, from a counter-based generator keyed by seed and position."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    size = int(columns.max()) + 1
    rows = [np.random.Philox(key=seed % 2**64 + (at << 64)).random_raw(size) for seed, at in keys]
    return torch.from_numpy(np.stack(rows)[:, columns.numpy()].astype(np.uint32))


_operators = torch.library.Library("sgl_kernel", "FRAGMENT")
_operators.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor columns) -> Tensor")
_operators.impl("murmur_hash32_cpu", _seeded_bits, "CPU")
