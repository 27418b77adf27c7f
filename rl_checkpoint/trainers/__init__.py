"""Adapters that add rollout checkpoints to an RL trainer.

An adapter's library needs to be installed only if that adapter is used.
"""

from rl_checkpoint.trainers.padding import PaddedBatch, padded_batch

__all__ = ["PaddedBatch", "padded_batch"]
