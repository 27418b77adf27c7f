"""Episodes and groups: write a multi-turn episode as straight code, and take finished groups from a pool."""

from rl_checkpoint.errors import (
    EpisodeError,
    EpisodeTimeoutError,
    InfrastructureError,
    ReplayError,
    StepError,
)
from rl_checkpoint.rollouts.chat import Chat
from rl_checkpoint.rollouts.episode import Episode, Turn
from rl_checkpoint.rollouts.pool import Group, RolloutPool
from rl_checkpoint.rollouts.worker import RolloutWorker

__all__ = [
    "Chat",
    "Episode",
    "EpisodeError",
    "EpisodeTimeoutError",
    "Group",
    "InfrastructureError",
    "ReplayError",
    "RolloutPool",
    "RolloutWorker",
    "StepError",
    "Turn",
]
