"""Adapters that add rollout checkpoints to an RL trainer.

`trl.py`, `verl.py`, `slime.py` and `skyrl.py` have the names that users import, and the files whose names
begin alike have their parts. An adapter's library needs to be installed only if that adapter is used.

The adapters work in one of two ways. verl's, and TRL's `CheckpointedRollouts`, record tokens in the trainer's
own processes. The others leave that to the gateway, an HTTP proxy in front of the inference servers, and only
tell it of the trainer's steps, saves and restores (`reporter.py`).
"""

from rl_checkpoint.trainers.padding import PaddedBatch, padded_batch

__all__ = ["PaddedBatch", "padded_batch"]
