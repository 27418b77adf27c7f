"""Adapters that wire checkpoints into an RL trainer. Each needs its library only if it is used."""

from rl_checkpoint.trainers.padding import PaddedBatch, padded_batch

__all__ = ["PaddedBatch", "padded_batch"]
