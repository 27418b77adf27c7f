"""Lets every Python process that has this folder on its path import and run SGLang without a GPU."""

from types import SimpleNamespace

import torch

# PyPI's torchvision is built for CUDA. Its import needs these operators, though nothing calls them.
_vision = torch.library.Library("torchvision", "FRAGMENT")
for _name in ("nms", "qnms"):
    _vision.define(f"{_name}(Tensor boxes, Tensor scores, float threshold) -> Tensor")

# SGLang pins the host memory that holds expert routes. Without a GPU, there is nothing to pin it for.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
